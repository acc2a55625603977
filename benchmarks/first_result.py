"""The wait before a first result: training's image encoding, and the demo."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.common import (
    CUB_SAMPLES,
    WORK_DIRECTORY,
    export_predictor,
    print_header,
    print_row,
    run_zsl,
)
from zsl_runtime import evaluate
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_train import train
from zsl_train.encoders.extraction import encode_images
from zsl_train.encoders.image import DEFAULT_ENCODER, DEFAULT_VISION_LANGUAGE_ENCODER

IMAGE_COUNT = 32
ROUND_COUNT = 2


def use_cache(directory: str | Path) -> AbstractContextManager[object]:
    """Return a context in which `directory` is the cache, also for new processes."""
    return patch.dict(os.environ, ZSL_CACHE=os.path.abspath(directory))


def _measure(function: Callable[[], object]) -> np.ndarray:
    """Return the wall and the CPU seconds of a call, with those of its child processes."""

    def read_clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(os.times()[:4])])

    start_times = read_clocks()
    function()
    return read_clocks() - start_times


def _print_encoding_row(name: str, samples: Samples) -> None:
    labels = np.repeat(["a", "b", "c"], 2)
    classes = {label: {"index": index} for index, label in enumerate("abcd")}
    run = train((samples.paths[-len(labels) :], labels), classes, encoder=name, device="cpu")
    assert run.encoder is not None
    encoder, predictor = run.encoder.load(), export_predictor(run)
    images = Samples.from_arrays(samples.paths[:IMAGE_COUNT], ["a"] * IMAGE_COUNT)
    predictor.predict_batch(images.paths[:1])  # creates the sessions
    functions = [
        lambda: encode_images(encoder, images.refs, images.compute_fingerprints()),
        lambda: predictor.predict_batch(images.paths),
    ]
    rounds = []
    for _ in range(ROUND_COUNT):
        with tempfile.TemporaryDirectory() as directory, use_cache(directory):
            rounds.append(list(map(_measure, functions)))
    with tempfile.TemporaryDirectory() as directory, use_cache(directory):
        evaluate(predictor, images)
        cached_seconds, _ = _measure(lambda: evaluate(predictor, images))
    training_ms, bundle_ms = 1000 * np.min(rounds, axis=0) / IMAGE_COUNT
    print_row(f"`{name}`", *training_ms, *bundle_ms, 1000 * cached_seconds / IMAGE_COUNT)


def encoding() -> None:
    """Print the milliseconds for a photo in training and in the fp32 bundle, side by side."""
    samples = read_samples(CUB_SAMPLES, "train")
    print_header(
        "Encoder", "Training, ms", "CPU ms", "Bundle, ms", "CPU ms", "`evaluate` again, ms"
    )
    for name in (DEFAULT_ENCODER, DEFAULT_VISION_LANGUAGE_ENCODER):
        _print_encoding_row(name, samples)


def demo() -> None:
    """Print the time of `zsl demo`, with an empty cache and the encoder already downloaded."""
    print_header("Command", "Seconds", "CPU seconds")
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory, use_cache(directory):
        print_row("`zsl demo`", *_measure(lambda: run_zsl("demo", "--out", Path(directory, "out"))))


def main() -> None:
    """Run every part."""
    encoding()
    demo()
