"""The device pipeline without a GPU: a stand-in for the encoder sleeps for a set time (Linux)."""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import export_predictor, print_header, print_row
from benchmarks.image_jobs import (
    ImageFiles,
    create_data_loader,
    list_crops,
    repeat_paths,
    write_frames,
)
from zsl_runtime.backends.decoders import ParallelDecoder
from zsl_runtime.backends.device_encoder import SLOT_COUNT, DeviceEncoder
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.utils.concurrency import count_usable_cores
from zsl_train import train

IMAGE_SIZE = 224
FEATURE_DIM = 384
BATCH_SIZE = 32
ROUND_COUNT = 3
PREPROCESSOR = ImagePreprocessor(IMAGE_SIZE)
STAND_IN_SPEEDS = (4.0, 1.0, 0.5)  # relative to decoding alone
_IMAGES_PER_TASK = 8


class Timing(NamedTuple):
    """A job's images a second, and its CPU time for each image in all processes."""

    throughput: float
    cpu_ms: float


class StandInSession:
    """Takes a set time for each image on one thread, without the GIL, as a GPU session does."""

    def __init__(self, throughput: float) -> None:
        self._throughput = throughput
        self._executor = ThreadPoolExecutor(1)
        self._slots = np.ones((SLOT_COUNT, BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self._features = np.random.default_rng(0).standard_normal((BATCH_SIZE, FEATURE_DIM), "f4")

    def run(self, pixels: np.ndarray, slot_index: int) -> np.ndarray:
        """Copy `pixels`, as an upload does, and return arbitrary features."""
        self._slots[slot_index, : len(pixels)] = pixels
        self._executor.submit(time.sleep, len(pixels) / self._throughput).result()
        return self._features[: len(pixels)]


def _read_cpu_seconds() -> float:
    """Return the CPU time of this process and of its running workers."""
    ticks = 0
    for child in multiprocessing.active_children():
        fields = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()
        ticks += int(fields[11]) + int(fields[12])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def _read_resident_mb() -> float:
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6


def _time_job(
    start_job: Callable[[], Iterable[object]], image_count: int, round_count: int = ROUND_COUNT
) -> Timing:
    """Return the best of several complete passes, including filling and draining the queues."""
    timings = []
    for _ in range(round_count):
        start_cpu_seconds = _read_cpu_seconds()
        start_time = time.perf_counter()
        deque(start_job(), maxlen=0)
        seconds = time.perf_counter() - start_time
        cpu_seconds = _read_cpu_seconds() - start_cpu_seconds
        timings.append(Timing(image_count / seconds, 1000 * cpu_seconds / image_count))
    return Timing(max(item.throughput for item in timings), min(item.cpu_ms for item in timings))


def _time_beside_decoding(
    start_job: Callable[[], Iterable[object]], paths: Sequence[Path]
) -> tuple[Timing, Timing]:
    """Return the best timings of a job and of decoding alone. They alternate, as CPUs drift."""
    batches = list(PREPROCESSOR.batch_samples(paths, _IMAGES_PER_TASK))
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        jobs = (start_job, partial(pool.map, PREPROCESSOR.decode, batches))
        rounds = [[_time_job(job, len(paths), 1) for job in jobs] for _ in range(ROUND_COUNT)]
    job_timing, decoding_timing = map(max, zip(*rounds, strict=True))
    return job_timing, decoding_timing


def _train_head() -> Pipeline:
    """Return a pipeline with a real head, of DINOv2-S's feature dimension and 200 classes."""
    random = np.random.default_rng(0)
    attributes = random.random((200, 32))
    labels = np.repeat(np.arange(150), 6)
    means = attributes @ random.normal(size=(32, FEATURE_DIM))
    features = means[labels] + random.normal(size=(len(labels), FEATURE_DIM))
    classes = {str(index): vector for index, vector in enumerate(attributes)}
    run = train((features, labels.astype(str)), classes, method="prototype", device="cpu")
    return export_predictor(run).pipeline


def _create_job(
    pipeline: Pipeline, throughput: float, paths: Sequence[Path]
) -> Callable[[], Iterable[object]]:
    threads = count_usable_cores()
    pipeline = replace(
        pipeline,
        decoder=ParallelDecoder(PREPROCESSOR, IMAGE_SIZE, BATCH_SIZE, threads),
        encoder=DeviceEncoder(lambda _: StandInSession(throughput), BATCH_SIZE),
    )
    return lambda: pipeline.predict_batches(
        PREPROCESSOR.batch_samples(paths, BATCH_SIZE), PredictionOptions(), threads
    )


def _compare_decoders(name: str, paths: Sequence[Path]) -> tuple[Timing, Timing]:
    """Print three ways to decode alone. Return the timings of the faster pool and the loader."""
    core_count = count_usable_cores()
    batches = list(PREPROCESSOR.batch_samples(paths, _IMAGES_PER_TASK))
    pools = {
        "worker processes": partial(
            ProcessPoolExecutor, core_count, multiprocessing.get_context("fork")
        ),
        "threads": partial(ThreadPoolExecutor, core_count),
    }
    timings = {}
    for label, create_pool in pools.items():
        with create_pool() as pool:
            timings[label] = _time_job(partial(pool.map, PREPROCESSOR.decode, batches), len(paths))
    dataset = ImageFiles(paths[: max(len(paths) // 3, BATCH_SIZE * core_count)], IMAGE_SIZE)
    loader = create_data_loader(dataset, _IMAGES_PER_TASK, core_count)
    loader_timing = _time_job(lambda: loader, len(dataset))
    for label, timing in [*timings.items(), ("DataLoader", loader_timing)]:
        print_row(name, f"Decoding alone: {label}", timing.throughput, timing.cpu_ms, None, None)
    return max(timings.values()), loader_timing


def main() -> None:
    """Print the throughput of decoding and of the pipeline, then the memory of a long job."""
    pipeline = _train_head()
    crops = list_crops()
    core_count = count_usable_cores()
    print_header(
        f"Images, on {core_count} cores",
        "Job",
        "Images a second",
        "CPU ms an image",
        "% of the slower stage",
        "× DataLoader",
    )
    for name, paths, count in [("Crops", crops, 1536), ("1080p", write_frames(crops), 320)]:
        paths = repeat_paths(paths, count * max(2, core_count))
        decoding, loader = _compare_decoders(name, paths)
        for speed in STAND_IN_SPEEDS:
            throughput = speed * decoding.throughput
            timing, alone = _time_beside_decoding(_create_job(pipeline, throughput, paths), paths)
            print_row(
                name,
                f"Pipeline, stand-in at {speed:g} × decoding",
                *timing,
                100 * timing.throughput / min(throughput, alone.throughput),
                timing.throughput / loader.throughput,
            )
    print_header("Crops predicted", "Resident memory, MB")
    job = _create_job(pipeline, np.inf, repeat_paths(crops, 400 * BATCH_SIZE))
    for batch_count, _ in enumerate(job(), 1):
        if batch_count in (25, 100, 400):
            print_row(batch_count * BATCH_SIZE, _read_resident_mb())


if __name__ == "__main__":
    main()
