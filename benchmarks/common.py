"""Directories, Markdown output and the steps that several benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from zsl_export import export
from zsl_export.graphs.tracing import trace_encoder
from zsl_runtime import Predictor, evaluate
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.evaluation.timing import BenchmarkLoop, create_baseline_loop
from zsl_runtime.readers.class_descriptions import read_classes
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_train import Run
from zsl_train.encoders.extraction import extract_features
from zsl_train.encoders.fusion import load_image_encoder

DATA_DIRECTORY = Path(os.environ.get("ZSL_DATA", "data")).absolute()
WORK_DIRECTORY = Path(os.environ.get("ZSL_WORK", Path(__file__).parent / "work"))
WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
CUB_DIRECTORY = DATA_DIRECTORY / "cub"
CUB_SAMPLES = CUB_DIRECTORY / "samples.csv"
CUB_ATTRIBUTES = CUB_DIRECTORY / "attributes.csv"
CUB_ARTICLES = CUB_DIRECTORY / "wikipedia"
CIFAR_DIRECTORY = DATA_DIRECTORY / "cifar10"
CIFAR_WORD_VECTORS = CIFAR_DIRECTORY / "word_vectors.txt"
GROCERY_DIRECTORY = DATA_DIRECTORY / "grocery"
TEP_DIRECTORY = DATA_DIRECTORY / "tep"
TEP_SAMPLES = TEP_DIRECTORY / "samples.csv"
TEP_ATTRIBUTES = TEP_DIRECTORY / "attributes.csv"
ACCURACY_COLUMNS = {"zsl": "ZSL", "unseen": "U", "seen": "S", "h": "H", "ausuc": "AUSUC"}


def print_header(*columns: str) -> None:
    """Start a Markdown table."""
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)


def print_row(*cells: object) -> None:
    """Print a table row. A float gets one decimal or, below 3, three significant digits."""
    print("| " + " | ".join(map(_format_cell, cells)) + " |", flush=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float | np.floating):
        return f"{cell:.1f}" if abs(float(cell)) >= 3 else f"{cell:.3g}"
    return "" if cell is None else str(cell)


def get_accuracies(metrics: Mapping[str, float]) -> list[float]:
    """Return the values of `ACCURACY_COLUMNS`."""
    return [metrics[key] for key in ACCURACY_COLUMNS]


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the minimum wall time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_zsl(*arguments: object) -> str:
    """Run the `zsl` command in a new process, and return its standard output."""
    command = [sys.executable, "-m", "zsl_cli", "--quiet", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@cache
def load_features(path: Path, split: Literal["train", "test"] | None = None) -> Samples:
    """Return images as the default encoder's features, which training on them would compute."""
    samples = extract_features(read_samples(path, split))
    return Samples.from_arrays(samples.features, samples.labels)


def load_run_features(run: Run, samples: Samples) -> Samples:
    """Return images as the features of the encoder of `run`."""
    assert run.encoder is not None
    features = extract_features(samples, encoder=run.encoder.spec.name).features
    return Samples.from_arrays(features, samples.labels)


def read_cub_attributes() -> dict[str, Any]:
    """Return each CUB class's attributes by its name, in the file's order."""
    (descriptions,) = read_classes([CUB_ATTRIBUTES])
    return dict(zip(descriptions.names, descriptions.values, strict=True))


def filter_by_class(samples: Samples, names: Iterable[str], *, invert: bool = False) -> Samples:
    """Return the samples whose label is in `names` or, if `invert`, is not."""
    return samples.take(np.flatnonzero(np.isin(samples.labels, list(names), invert=invert)))


def export_predictor(run: Run) -> Predictor:
    """Export `run` without optimisation, and load it on the CPU."""
    return Predictor(export(run, WORK_DIRECTORY / f"latest-{os.getpid()}.zsl").path, "cpu")


def create_stock_loop(bundle_path: Path, encoder_name: str, batch_size: int = 1) -> BenchmarkLoop:
    """Return a stock onnxruntime loop over the encoder as PyTorch exports it.

    A bundle's own fp32 graph does less work, so it is no baseline.
    """
    bundle = Bundle.load(bundle_path)
    graph = _trace_stock_encoder(encoder_name, bundle.manifest.input.image_size)
    return create_baseline_loop(replace(bundle, files={"encoder.onnx": graph}), batch_size)


@cache
def _trace_stock_encoder(encoder_name: str, image_size: int) -> bytes:
    return trace_encoder(load_image_encoder(encoder_name, image_size))


def compute_metrics(predictor: Predictor, samples: Samples | Path) -> dict[str, Any]:
    """Return the metrics that `zsl evaluate --json` prints."""
    return evaluate(predictor, samples).to_dict()


def load_text_split(name: str) -> tuple[Samples, Samples]:
    """Return the training and test features of CUB's "easy" or "hard" split.

    A fifth of each seen class's photos is held out for testing.
    """
    samples = load_features(CUB_SAMPLES)
    unseen_names = (CUB_DIRECTORY / f"unseen_{name}.txt").read_text().split()
    is_test = np.isin(samples.labels, unseen_names) | (np.arange(len(samples)) % 5 == 0)
    return samples.take(np.flatnonzero(~is_test)), samples.take(np.flatnonzero(is_test))
