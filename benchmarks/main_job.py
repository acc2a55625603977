"""From CUB's photos to labels, by the commands that a user types.

`accuracy` writes the bundles that the other parts read.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import (
    ACCURACY_COLUMNS,
    CUB_ATTRIBUTES,
    CUB_SAMPLES,
    WORK_DIRECTORY,
    create_stock_loop,
    measure_seconds,
    print_header,
    print_row,
    run_zsl,
)
from zsl_runtime import Predictor, evaluate
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.evaluation import timing
from zsl_runtime.metrics import compute_harmonic_mean, compute_sample_weights
from zsl_runtime.preprocessing.images import load_pixels
from zsl_runtime.readers.datasets import read_samples
from zsl_train.analysis.baselines import create_siglip_loop
from zsl_train.encoders.image import DEFAULT_ENCODER
from zsl_train.report import write_evaluation

BASELINE_BUNDLE = WORK_DIRECTORY / "plain.zsl"
OPTIMIZED_BUNDLE = WORK_DIRECTORY / "fast.zsl"


def _run_timed_command(*arguments: object) -> None:
    seconds = measure_seconds(lambda: print(run_zsl(*arguments)))
    print(f"{seconds:.0f} s")


def _sample_test_paths(count: int) -> list[Path]:
    paths = read_samples(CUB_SAMPLES, "test").paths
    return [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:count]]


def _write_large_photos(count: int) -> list[Path]:
    """Enlarge test photos to 12 megapixels, with noise so that they compress as a camera's do."""
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    paths = [WORK_DIRECTORY / f"large-{index}.jpg" for index in range(count)]
    for source_path, path in zip(_sample_test_paths(count), paths, strict=True):
        image = Image.open(source_path).convert("RGB")
        pixels = np.asarray(image.resize((4000, 3000), Image.Resampling.BICUBIC))
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def accuracy() -> None:
    """Train, export with and without `--optimize cpu`, and print both bundles' test metrics."""
    run_directory = WORK_DIRECTORY / "run"
    _run_timed_command("train", CUB_SAMPLES, "--classes", CUB_ATTRIBUTES, "--out", run_directory)
    _run_timed_command("export", run_directory, "--out", BASELINE_BUNDLE)
    _run_timed_command("export", run_directory, "--out", OPTIMIZED_BUNDLE, "--optimize", "cpu")
    columns = ACCURACY_COLUMNS | {
        "rejected_seen": "Unknown, seen",
        "rejected_unseen": "Unknown, unseen",
        "calibration_error": "Calibration error",
    }
    print_header("Bundle", *columns.values(), "MB")
    for path in (BASELINE_BUNDLE, OPTIMIZED_BUNDLE):
        metrics = json.loads(run_zsl("evaluate", path, CUB_SAMPLES, "--json"))
        print_row(path.name, *(metrics[key] for key in columns), path.stat().st_size / 1e6)


def throughput() -> None:
    """Print the time for each photo, at CUB's size and at 12 megapixels."""
    paths = _sample_test_paths(96)
    print(run_zsl("bench", OPTIMIZED_BUNDLE, *paths, "--against", BASELINE_BUNDLE, "--with-torch"))
    loops = {
        f"stock onnxruntime, batch {size}": create_stock_loop(
            BASELINE_BUNDLE, DEFAULT_ENCODER, size
        )
        for size in (1, 8)
    }
    for path in (BASELINE_BUNDLE, OPTIMIZED_BUNDLE):
        loops[path.name] = Predictor(path, "cpu").predict_batch
    small, large = (
        timing.time_interleaved(loops, part) for part in (paths, _write_large_photos(24))
    )
    print_header("From file to label", "ms per photo", "ms at 12 megapixels")
    for label in loops:
        print_row(label, small[label], large[label])


def single_graph() -> None:
    """Print how often the single ONNX graph agrees with its bundle."""
    graph_path = WORK_DIRECTORY / "fast.onnx"
    run_zsl("export", OPTIMIZED_BUNDLE, "--out", graph_path)
    session = OnnxSession(graph_path.read_bytes(), "graph", threads=2)
    predictor = Predictor(OPTIMIZED_BUNDLE)
    samples = read_samples(CUB_SAMPLES, "test")
    image_size = predictor.info()["input"]["image_size"]
    graph_labels = [
        session(pixels=load_pixels(ref, image_size)[None])[1][0] for ref in samples.refs
    ]
    agreement = np.mean(predictor.predict_batch(samples.paths).nearest == graph_labels)
    print_header("Output", "Result")
    print_row("Single graph, % of labels as the bundle's", 100 * agreement)


def report() -> None:
    """Print the time and the size of the HTML report."""
    evaluation = evaluate(OPTIMIZED_BUNDLE, CUB_SAMPLES)
    report_path = WORK_DIRECTORY / "cub.html"
    print_header("Output", "Result")
    print_row("Report, seconds", measure_seconds(lambda: write_evaluation(evaluation, report_path)))
    print_row("Report, MB", report_path.stat().st_size / 1e6)


def siglip() -> None:
    """Print H of the bundle and of SigLIP, on the first 3 test photos of each class."""
    predictor = Predictor(OPTIMIZED_BUNDLE)
    samples = read_samples(CUB_SAMPLES, "test")
    bank = predictor.pipeline.bank
    all_labels = np.array([bank.index[label] for label in samples.labels])
    indices = np.concatenate(
        [np.flatnonzero(all_labels == label)[:3] for label in np.unique(all_labels)]
    )
    paths = samples.take(indices).paths
    labels = all_labels[indices]
    predictions = {
        OPTIMIZED_BUNDLE.name: predictor.predict_batch(paths).nearest,
        "SigLIP": np.array(create_siglip_loop(bank.names)(paths)),
    }
    print_header("600 test photos", "H")
    for model_name, predicted_labels in predictions.items():
        is_correct = labels == predicted_labels
        seen_accuracy = compute_sample_weights(labels, bank.seen[labels]) @ is_correct
        unseen_accuracy = compute_sample_weights(labels, ~bank.seen[labels]) @ is_correct
        print_row(model_name, 100 * compute_harmonic_mean(seen_accuracy, unseen_accuracy))


def main() -> None:
    """Run every part."""
    for run_part in (accuracy, throughput, siglip, single_graph, report):
        run_part()
