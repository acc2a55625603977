"""Sensor rows: the runtime's overhead over its bare graphs, and its memory on a long table."""

from collections.abc import Callable
from itertools import cycle, islice

import numpy as np

from benchmarks.common import (
    TEP_ATTRIBUTES,
    TEP_SAMPLES,
    WORK_DIRECTORY,
    export_predictor,
    print_header,
    print_row,
)
from zsl_cli.commands.bench import CLI_CODE
from zsl_runtime import Predictor
from zsl_runtime.backends.sessions import import_onnxruntime
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.evaluation import timing
from zsl_runtime.readers.datasets import read_samples
from zsl_train import train

BARE_BATCH_SIZE = 4096
TIMED_ROW_COUNT = 300_000
TABLE_ROW_COUNTS = (100_000, 1_000_000)


def _create_bare_loop(bundle: Bundle) -> Callable[[np.ndarray], None]:
    """Return a loop over only the embed and score graphs, in default onnxruntime sessions."""
    onnxruntime = import_onnxruntime()
    embed_session = onnxruntime.InferenceSession(bundle.files["embed.onnx"])
    score_session = onnxruntime.InferenceSession(bundle.files["score.onnx"])
    input_names = [value.name for value in score_session.get_inputs()[1:]]
    bank_inputs = {name: bundle.bank.graph_inputs[name] for name in input_names}

    def run_graphs(rows: np.ndarray) -> None:
        for start in range(0, len(rows), BARE_BATCH_SIZE):
            batch = rows[start : start + BARE_BATCH_SIZE]
            embeddings, _ = embed_session.run(None, {"features": batch})
            score_session.run(None, {"embeddings": embeddings} | bank_inputs)

    return run_graphs


def _print_overhead_row(method: str, predictor: Predictor, features: np.ndarray) -> None:
    loops: dict[str, timing.BenchmarkLoop] = {
        "bare": _create_bare_loop(predictor.bundle),
        "batch": predictor.predict_batch,
        "many": lambda rows: sum(1 for _ in predictor.predict_many(rows)),
    }
    timed_rows = np.resize(features, (TIMED_ROW_COUNT, features.shape[1]))
    milliseconds = timing.time_interleaved(loops, timed_rows)
    latency_ms = timing.measure_latency(predictor, features)["latency_median_ms"]
    print_row(
        f"`{method}`",
        1000 * milliseconds["bare"],
        1000 * milliseconds["batch"],
        milliseconds["batch"] / milliseconds["bare"],
        1000 * milliseconds["many"],
        1000 * latency_ms,
    )


def _print_memory_table(predictor: Predictor) -> None:
    bundle_path = WORK_DIRECTORY / "tep.zsl"
    table_path = WORK_DIRECTORY / "rows.csv"
    predictor.save(bundle_path)
    header, *lines = TEP_SAMPLES.read_text().splitlines(keepends=True)
    print_header("Rows of a CSV, through `zsl predict`", "Seconds", "Peak MB")
    for row_count in TABLE_ROW_COUNTS:
        with table_path.open("w") as file:
            file.write(header)
            file.writelines(islice(cycle(lines), row_count))
        seconds, peak_megabytes = timing.measure_cold_start(
            CLI_CODE, "predict", bundle_path, table_path, "--out", WORK_DIRECTORY / "out.csv"
        )
        print_row(f"{row_count:,}", seconds, peak_megabytes)
    table_path.unlink()


def main() -> None:
    """Print the time for each row by each API, then the default method's peak memory."""
    samples = read_samples(TEP_SAMPLES)
    print_header(
        "Method",
        "Bare graphs, µs a row",
        "`predict_batch`",
        "Ratio",
        "`predict_many`",
        "One `predict`",
    )
    for method in ("fdat", "auto"):
        run = train(samples, TEP_ATTRIBUTES, method=method, unseen="fault_1,fault_6,fault_14")
        predictor = export_predictor(run)
        _print_overhead_row(method, predictor, samples.features)
    _print_memory_table(predictor)
