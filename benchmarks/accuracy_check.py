"""The candidate that `--optimize cpu` selects on other jobs, and its drop in H on test samples."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import (
    CIFAR_DIRECTORY,
    CIFAR_WORD_VECTORS,
    CUB_SAMPLES,
    GROCERY_DIRECTORY,
    WORK_DIRECTORY,
    create_stock_loop,
    filter_by_class,
    print_header,
    print_row,
    read_cub_attributes,
)
from zsl_export import export
from zsl_runtime import Predictor
from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.evaluation import timing
from zsl_runtime.inference.pipeline import ScoredBatch
from zsl_runtime.metrics import compute_harmonic_mean, compute_sample_weights
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_train import train
from zsl_train.analysis.baselines import create_siglip_loop
from zsl_train.data.synthetic import write_digits_dataset
from zsl_train.encoders.extraction import extract_features
from zsl_train.encoders.image import DEFAULT_VISION_LANGUAGE_ENCODER

SPECIES_COUNTS = (12, 25, 50)
JOBS_PER_SPECIES_COUNT = 6
TIMED_IMAGE_COUNT = 96
OPTIMIZED_BUNDLE = WORK_DIRECTORY / "accuracy-check-optimized.zsl"
MAX_DROP = 1  # the default of `--max-drop`, in points of H


class JobResult(NamedTuple):
    """The optimised bundle's drop in test H, and its speed relative to stock onnxruntime."""

    test_drop: float
    speedup: float


def _compute_test_drop(
    baseline: Predictor, optimized: Predictor, test_samples: Samples, features: np.ndarray
) -> tuple[float, float, float]:
    """Return the baseline's H, the drop, and the drop's standard error over the test samples.

    `features` are the float encoder's. They come from the cache, so `baseline` encodes nothing.
    """
    pipeline = baseline.pipeline
    bank = pipeline.bank
    labels = np.array([bank.index[label] for label in test_samples.labels])
    # Row 0 weights the samples of seen classes, and row 1 those of unseen classes.
    weights = np.stack(
        [compute_sample_weights(labels, mask[labels]) for mask in (bank.seen, ~bank.seen)]
    )
    embeddings, signals = pipeline.head.embed(features)
    scored = ScoredBatch(
        EmbeddedBatch(embeddings, signals, {}), pipeline.head.score(embeddings, bank)
    )
    baseline_correct = (pipeline.decide(scored).nearest == labels).astype(float)
    optimized_correct = (optimized.predict_batch(test_samples.paths).nearest == labels).astype(
        float
    )
    baseline_h = 100 * compute_harmonic_mean(*weights @ baseline_correct)
    optimized_h = 100 * compute_harmonic_mean(*weights @ optimized_correct)
    standard_error = 50 * np.linalg.norm(weights.sum(0) * (baseline_correct - optimized_correct))
    return float(baseline_h), float(baseline_h - optimized_h), float(standard_error)


def _run_job(
    label: str,
    train_samples: Samples | Path,
    classes: Mapping[str, Any] | Path,
    test_samples: Samples,
    *,
    unseen: Iterable[str] = (),
    encoder: str | None = None,
    image_size: int | None = None,
) -> JobResult:
    """Train, export with and without `--optimize cpu`, and print the job's row."""
    run = train(train_samples, classes, unseen=list(unseen), encoder=encoder, image_size=image_size)
    baseline_path = export(run, WORK_DIRECTORY / "accuracy-check-baseline.zsl").path
    start_time = time.perf_counter()
    result = export(run, OPTIMIZED_BUNDLE, optimize="cpu")
    search_seconds = time.perf_counter() - start_time

    encoder = run.encoder.spec.name
    features = extract_features(test_samples, encoder=encoder, image_size=image_size).features
    baseline_h, test_drop, standard_error = _compute_test_drop(
        Predictor(baseline_path), Predictor(result.path), test_samples, features
    )
    loops = {
        "stock": create_stock_loop(baseline_path, encoder),
        "zsl": Predictor(result.path).predict_batch,
    }
    timed_paths = test_samples.paths[:: len(test_samples) // TIMED_IMAGE_COUNT]
    milliseconds = timing.time_interleaved(loops, timed_paths)
    speedup = milliseconds["stock"] / milliseconds["zsl"]

    candidate_cells: list[object] = ["fp32", 0, 0, 0]
    if candidate := result.selected:
        drop = candidate.drop
        candidate_cells = [candidate.name, drop.measured, drop.expected, drop.upper_bound]
    print_row(
        label, *candidate_cells, baseline_h, test_drop, standard_error, speedup, search_seconds
    )
    return JobResult(test_drop, speedup)


def _run_cub_job(label: str, indices: Iterable[int], encoder: str | None = None) -> JobResult:
    """Run a job on the CUB classes at `indices`."""
    all_classes = list(read_cub_attributes().items())
    classes = dict(all_classes[index] for index in indices)
    train_samples = filter_by_class(read_samples(CUB_SAMPLES, "train"), classes)
    test_samples = filter_by_class(read_samples(CUB_SAMPLES, "test"), classes)
    return _run_job(label, train_samples, classes, test_samples, encoder=encoder)


def _run_cifar_job(label: str, unseen: Iterable[str] = ()) -> None:
    test_samples = read_samples(CIFAR_DIRECTORY / "test")
    _run_job(label, CIFAR_DIRECTORY / "train", CIFAR_WORD_VECTORS, test_samples, unseen=unseen)


def _print_job_header() -> None:
    drop_columns = ("Measured", "Expected", "Upper bound", "Baseline H", "Test drop", "Std. error")
    print_header("Job", "Selected", *drop_columns, "Speedup", "Search, s")


def cifar() -> None:
    """Run on CIFAR-10, with cat and truck unseen."""
    _run_cifar_job("CIFAR-10")


def cifar_with_four_unseen() -> None:
    """Run on CIFAR-10, with deer and ship unseen too."""
    _run_cifar_job("CIFAR-10, deer and ship unseen too", unseen=("deer", "ship"))


def fewer_birds() -> None:
    """Run on a quarter of CUB's species."""
    _run_cub_job("Every fourth bird", range(0, 200, 4))


def resnet() -> None:
    """Run on half of CUB's species, with a convolutional encoder."""
    _run_cub_job("Every other bird, ResNet-18", range(0, 200, 2), encoder="resnet18.a1_in1k")


def grocery() -> None:
    """Run on the shop products by name, and time the bundle beside transformers."""
    samples_path, names_path = GROCERY_DIRECTORY / "samples.csv", GROCERY_DIRECTORY / "names.txt"
    test_samples = read_samples(samples_path, "test")
    _run_job("Grocery, SigLIP 2", samples_path, names_path, test_samples)
    predictor = Predictor(OPTIMIZED_BUNDLE)
    loops = {
        "transformers": create_siglip_loop(predictor.classes, DEFAULT_VISION_LANGUAGE_ENCODER),
        "zsl": predictor.predict_batch,
    }
    print_header("Grocery", "ms per photo")
    for label, milliseconds in timing.time_interleaved(loops, test_samples.paths[::15]).items():
        print_row(label, milliseconds)


def digits() -> None:
    """Run on the demo's digits at 112 px."""
    directory = WORK_DIRECTORY / "digits"
    write_digits_dataset(directory)
    _run_job(
        "The demo's digits",
        directory / "train",
        directory / "classes.csv",
        read_samples(directory / "test"),
        image_size=112,
    )


def drawn() -> None:
    """Run on random subsets of CUB. As in the whole set, a quarter of the species are unseen."""
    is_seen = np.isin(list(read_cub_attributes()), read_samples(CUB_SAMPLES, "train").labels)
    rng = np.random.default_rng(0)
    results: dict[int, list[JobResult]] = {count: [] for count in SPECIES_COUNTS}
    _print_job_header()
    for species_count, job_results in results.items():
        unseen_count = species_count // 4
        for _ in range(JOBS_PER_SPECIES_COUNT):
            seen_indices = rng.permutation(np.flatnonzero(is_seen))[: species_count - unseen_count]
            unseen_indices = rng.permutation(np.flatnonzero(~is_seen))[:unseen_count]
            indices = [*seen_indices, *unseen_indices]
            job_results.append(_run_cub_job(f"{species_count} species", indices))
    print_header(
        "Species", "Jobs", "Within max_drop", "Mean test drop", "Largest", "Median speedup"
    )
    for species_count, job_results in results.items():
        drops, speedups = np.array(job_results).T
        print_row(
            species_count,
            len(job_results),
            (drops <= MAX_DROP).sum(),
            drops.mean(),
            drops.max(),
            np.median(speedups),
        )


def others() -> None:
    """Run every fixed job, in one table."""
    _print_job_header()
    for run_part in (cifar, cifar_with_four_unseen, fewer_birds, resnet, digits, grocery):
        run_part()


def main() -> None:
    """Run every part."""
    others()
    drawn()
