"""`zsl serve` on loopback: its cost over the library, against FastAPI, and across reloads.

`images` reads the bundles that `main_job.accuracy` writes. It needs Linux.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import uvloop

from benchmarks.common import (
    CUB_SAMPLES,
    TEP_ATTRIBUTES,
    TEP_SAMPLES,
    WORK_DIRECTORY,
    export_predictor,
    print_header,
    print_row,
)
from benchmarks.main_job import BASELINE_BUNDLE, OPTIMIZED_BUNDLE
from zsl_runtime import Predictor
from zsl_runtime.readers.datasets import read_samples
from zsl_train import train

CLIENT_COUNTS = (1, 8, 64)
IMAGE_COUNT = 64
ROW_REQUEST_COUNT = 640
ROUND_COUNT = 8
RELOAD_COUNT = 20
RELOAD_TIMEOUT_SECONDS = 60
SERVE_ARGUMENTS = ("zsl_cli", "--quiet", "serve", "--port", 0, "--device", "cpu")


class Reply(NamedTuple):
    """The response to the request with the body at `index`."""

    index: int
    status_code: int
    body: bytes
    seconds: float


class LoadResult(NamedTuple):
    """All replies, the wall time, and the CPU time of the server's process."""

    replies: list[Reply]
    seconds: float
    cpu_seconds: float


class ServerProcess(NamedTuple):
    """A server on 127.0.0.1."""

    pid: int
    port: int

    def read_cpu_seconds(self) -> float:
        """Return the user and system time of all its threads."""
        return time.clock_gettime(~self.pid << 3 | 2)  # the ID that clock_getcpuclockid(3) gives


@contextmanager
def start_server(*arguments: object) -> Iterator[ServerProcess]:
    """Run a module whose first line of output ends with its URL."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"ZSL_TOKEN": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield ServerProcess(process.pid, int(process.stdout.readline().rpartition(":")[2]))
        finally:
            process.terminate()


def generate_load(
    server: ServerProcess,
    bodies: Sequence[bytes],
    indices: Iterator[int],
    client_count: int,
    path: str = "/predict",
    on_reply: Callable[[Reply], None] | None = None,
) -> LoadResult:
    """Post `bodies` cyclically, from clients that each wait for a reply on one open connection.

    The client is minimal, as it shares the cores with the server. A reset connection raises.
    """
    media_type = "application/json" if bodies[0].startswith(b"{") else "image/jpeg"
    header = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {media_type}\r\n".encode()
    requests = [b"%sContent-Length: %d\r\n\r\n%s" % (header, len(body), body) for body in bodies]
    replies: list[Reply] = []

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        for index in indices:
            start_time = time.perf_counter()
            writer.write(requests[index % len(requests)])
            head = await reader.readuntil(b"\r\n\r\n")
            size = int(head.partition(b"content-length:")[2].partition(b"\r")[0])
            body = await reader.readexactly(size)
            seconds = time.perf_counter() - start_time
            replies.append(Reply(index % len(requests), int(head[9:12]), body, seconds))
            if on_reply:
                on_reply(replies[-1])
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    start_cpu_seconds = server.read_cpu_seconds()
    start_time = time.perf_counter()
    uvloop.run(run_clients())
    seconds = time.perf_counter() - start_time
    return LoadResult(replies, seconds, server.read_cpu_seconds() - start_cpu_seconds)


def is_expected_reply(reply: Reply, expected: dict[str, Any]) -> bool:
    """Return whether `reply` is a 200 with the library's record, its floats to within 1e-4."""
    if reply.status_code != 200:
        return False
    (record,) = json.loads(reply.body)
    return record.keys() == expected.keys() and all(
        abs(record[key] - value) <= 1e-4 if isinstance(value, float) else record[key] == value
        for key, value in expected.items()
        if key != "input"
    )


def _count_failures(results: Sequence[LoadResult], records: Sequence[dict[str, Any]]) -> int:
    replies = (reply for result in results for reply in result.replies)
    return sum(not is_expected_reply(reply, records[reply.index]) for reply in replies)


def _compute_median_ms(results: Sequence[LoadResult]) -> float:
    return 1000 * np.median([reply.seconds for result in results for reply in result.replies])


def _read_photos() -> list[bytes]:
    paths = read_samples(CUB_SAMPLES, "test").paths
    return [path.read_bytes() for path in paths[:: len(paths) // IMAGE_COUNT][:IMAGE_COUNT]]


def _print_image_rows(bundle_path: Path, photos: list[bytes]) -> None:
    predictor = Predictor(bundle_path, "cpu")
    predictor.predict_batch(photos[:4])  # creates the sessions
    library_seconds = []
    with (
        start_server(*SERVE_ARGUMENTS, bundle_path) as server,
        start_server(*SERVE_ARGUMENTS, bundle_path, "--low-latency") as low_latency_server,
    ):
        targets = {str(client_count): (server, client_count) for client_count in CLIENT_COUNTS}
        targets["1, `--low-latency`"] = (low_latency_server, 1)
        results: dict[str, list[LoadResult]] = {name: [] for name in targets}
        for _ in range(2):
            start_time = time.process_time()
            records = [prediction.to_dict() for prediction in predictor.predict_many(photos)]
            library_seconds.append(time.process_time() - start_time)
            for name, (process, client_count) in targets.items():
                indices = iter(range(len(photos)))
                results[name].append(generate_load(process, photos, indices, client_count))
    for name, rounds in results.items():
        cpu_seconds = min(result.cpu_seconds for result in rounds)
        print_row(
            bundle_path.name,
            name,
            1000 * min(library_seconds) / len(photos),
            1000 * cpu_seconds / len(photos),
            100 * min(library_seconds) / cpu_seconds,
            _compute_median_ms(rounds),
            _count_failures(rounds, records),
        )


def images() -> None:
    """Print the CPU time for each photo, through `predict_many` and one a request."""
    bundle_paths = [path for path in (BASELINE_BUNDLE, OPTIMIZED_BUNDLE) if path.exists()]
    if not bundle_paths:
        sys.exit(f"{BASELINE_BUNDLE} is missing. Run `python -m benchmarks main_job.accuracy`.")
    print_header(
        "Bundle",
        "Clients",
        "`predict_many`, CPU ms",
        "Server, CPU ms",
        "Throughput, %",
        "Median latency, ms",
        "Failed or different",
    )
    for bundle_path in bundle_paths:
        _print_image_rows(bundle_path, _read_photos())


@cache
def _load_sensor_job() -> tuple[Path, list[bytes]]:
    """Return a bundle of the Tennessee Eastman process, and rows as JSON objects."""
    samples = read_samples(TEP_SAMPLES)
    bundle_path = WORK_DIRECTORY / "serving-tep.zsl"
    run = train(samples, TEP_ATTRIBUTES, unseen="fault_1,fault_6,fault_14")
    export_predictor(run).save(bundle_path)
    rows = (dict(zip(samples.columns, row, strict=True)) for row in samples.features[::20].tolist())
    return bundle_path, [json.dumps(row).encode() for row in rows]


def _predict_rows(predictor: Predictor, bodies: Sequence[bytes]) -> list[dict[str, Any]]:
    return [predictor.predict(json.loads(body)).to_dict() for body in bodies]


def rows() -> None:
    """Print the requests a second with one sensor row in each, for zsl and for FastAPI."""
    bundle_path, bodies = _load_sensor_job()
    records = _predict_rows(Predictor(bundle_path, "cpu"), bodies)
    print_header(
        "Clients", "Server", "Requests/s", "CPU µs", "Median latency, ms", "Failed or different"
    )
    with (
        start_server(*SERVE_ARGUMENTS, bundle_path) as server,
        start_server("benchmarks.serving_baseline", bundle_path) as baseline,
    ):
        targets = {
            "`zsl serve`": (server, "/predict"),
            "FastAPI, `def`": (baseline, "/predict"),
            "FastAPI, `async def`": (baseline, "/predict-async"),
        }
        for client_count in CLIENT_COUNTS:
            results: dict[str, list[LoadResult]] = {name: [] for name in targets}
            for name, (process, path) in [*targets.items()] * ROUND_COUNT:
                indices = iter(range(ROW_REQUEST_COUNT))
                results[name].append(generate_load(process, bodies, indices, client_count, path))
            for name, rounds in results.items():
                print_row(
                    client_count,
                    name,
                    round(ROW_REQUEST_COUNT / min(result.seconds for result in rounds)),
                    round(1e6 * min(result.cpu_seconds for result in rounds) / ROW_REQUEST_COUNT),
                    _compute_median_ms(rounds),
                    _count_failures(rounds, records),
                )


def _print_reload_row(name: str, bundle_path: Path, bodies: Sequence[bytes]) -> None:
    """Alternate two bundles. Each replacement follows the first answer of the previous one."""
    predictor = Predictor(bundle_path, "cpu")
    version_paths = [WORK_DIRECTORY / f"serving-{index}.zsl" for index in range(2)]
    samples = list(map(json.loads, bodies)) if bodies[0].startswith(b"{") else bodies
    records = []
    for path, min_confidence in zip(version_paths, (0, 1), strict=True):  # 1 answers "unknown"
        version = Predictor(predictor.bundle, "cpu", min_confidence=min_confidence)
        version.save(path)
        records.append([version.predict(sample).to_dict() for sample in samples])
    served_path = WORK_DIRECTORY / "serving.zsl"
    reload_count = 0

    def replace_bundle(index: int) -> None:
        staging_path = served_path.with_suffix(".new")
        staging_path.unlink(missing_ok=True)
        staging_path.symlink_to(version_paths[index % 2].absolute())
        staging_path.replace(served_path)

    def on_reply(reply: Reply) -> None:
        nonlocal reload_count
        previous, pending = (records[(reload_count + step) % 2][reply.index] for step in (0, 1))
        is_new = is_expected_reply(reply, pending) and not is_expected_reply(reply, previous)
        # A reply that began before the last reload has the version before it.
        if is_new and time.perf_counter() - reply.seconds > reload_times[-1]:
            reload_count += 1
            reload_times.append(time.perf_counter())
            replace_bundle(reload_count + 1)

    def is_running(_: int) -> bool:
        has_timed_out = time.perf_counter() - reload_times[-1] > RELOAD_TIMEOUT_SECONDS
        return reload_count < RELOAD_COUNT and not has_timed_out

    replace_bundle(0)
    with start_server(*SERVE_ARGUMENTS, served_path, "--reload-interval", 0.05) as server:
        replace_bundle(1)
        reload_times = [time.perf_counter()]
        result = generate_load(server, bodies, takewhile(is_running, count()), 8, on_reply=on_reply)
    failure_count = sum(
        not any(is_expected_reply(reply, version[reply.index]) for version in records)
        for reply in result.replies
    )
    max_ms = 1000 * max(reply.seconds for reply in result.replies)
    print_row(
        name, reload_count, len(result.replies), failure_count, _compute_median_ms([result]), max_ms
    )


def reloads() -> None:
    """Print the requests of 8 clients that fail while the bundle is replaced 20 times."""
    print_header(
        "Samples", "Reloads", "Requests", "Failed or different", "Median latency, ms", "Maximum"
    )
    _print_reload_row("Sensor rows", *_load_sensor_job())
    if OPTIMIZED_BUNDLE.exists():
        _print_reload_row("Photos", OPTIMIZED_BUNDLE, list(islice(_read_photos(), 8)))


def main() -> None:
    """Run every part."""
    for run_part in (images, rows, reloads):
        run_part()


if __name__ == "__main__":
    main()
