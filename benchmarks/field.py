"""Changing a model without PyTorch: classes, examples, adaptation, rejection and calibration."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from benchmarks.common import (
    CIFAR_DIRECTORY,
    CUB_SAMPLES,
    GROCERY_DIRECTORY,
    WORK_DIRECTORY,
    compute_metrics,
    export_predictor,
    filter_by_class,
    load_features,
    load_run_features,
    measure_seconds,
    print_header,
    print_row,
    read_cub_attributes,
)
from zsl_export.comparison import create_head_bundle
from zsl_runtime import InputError, Predictor
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.evaluation import timing
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_train import train
from zsl_train.analysis import transduction

FEW_SHOT_SEEDS = range(3)
ADDED_CLASS_COUNT = 9800

CALIBRATION_DRAW_COUNT = 100
CALIBRATION_SAMPLE_COUNT = 200
EDIT_COLUMNS = {
    "h": "H",
    "calibration_error": "Calibration error",
    "rejected_seen": "Seen rejected",
}


def _print_few_shot_rows(
    bundle: Bundle, test_samples: Samples, unseen_names: Sequence[str]
) -> None:
    labels = np.array(test_samples.labels)
    indices_by_class = [np.flatnonzero(labels == name) for name in unseen_names]
    for shot_count in (1, 5):
        h_values = []
        for seed in FEW_SHOT_SEEDS:
            rng = np.random.default_rng(seed)
            example_indices = np.concatenate(
                [rng.permutation(indices)[:shot_count] for indices in indices_by_class]
            )
            examples = test_samples.take(example_indices)
            remaining = test_samples.take(np.setdiff1d(np.arange(len(labels)), example_indices))
            predictor = Predictor(bundle)
            predictor.add_examples(examples.features, examples.labels)
            h_values.append(compute_metrics(predictor, remaining)["h"])
        print_row(f"With {shot_count} example(s) of each unseen class", np.mean(h_values))


def _print_adaptation_rows(
    bundle: Bundle, test_samples: Samples, unseen_names: Sequence[str]
) -> None:
    pools = {
        "the test pool": test_samples,
        "seen classes only": filter_by_class(test_samples, unseen_names, invert=True),
        "CIFAR's images": load_features(CIFAR_DIRECTORY / "test"),
    }
    for label, pool in pools.items():
        predictor = Predictor(bundle)
        predictor.adapt_to(predictor.embed(predictor.batch_samples(pool.features), strict=True))
        metrics = compute_metrics(predictor, test_samples)
        error = metrics["calibration_error"]
        print_row(f"Adapted to {label} (calibration error {error:.3f})", metrics["h"])
    for adapt in (transduction.adapt_by_dmap, transduction.adapt_by_hypergraph):
        predictor = Predictor(bundle)
        embedded = predictor.embed(predictor.batch_samples(test_samples.features), strict=True)
        predictor.adapt_to(embedded, adapt)
        metrics = compute_metrics(predictor, test_samples)
        print_row(f"Adapted to the test pool by `{adapt.__name__}`", metrics["h"])


def _print_unknown_table(
    bundle: Bundle, test_samples: Samples, unseen_names: Sequence[str]
) -> None:
    vehicles = filter_by_class(
        load_features(CIFAR_DIRECTORY / "test"), ["airplane", "automobile", "ship", "truck"]
    )
    mixed_samples = Samples.from_arrays(
        np.vstack([test_samples.features, vehicles.features]), test_samples.labels + vehicles.labels
    )
    predictor = Predictor(bundle)
    metrics = compute_metrics(predictor, mixed_samples)
    print_header("Unknown", "Result")
    print_row("% of CIFAR's vehicles called unknown", metrics["rejected_unlisted"])
    print_row("% of seen birds called unknown", metrics["rejected_seen"])
    print_row("% of unseen birds called unknown", metrics["rejected_unseen"])
    print_row("Expected calibration error", metrics["calibration_error"])

    predictor.remove_classes(*unseen_names[::2])
    metrics = compute_metrics(predictor, test_samples)
    print_row("ROC area with 25 unseen species removed", metrics["novelty_roc_area"])

    predictor.remove_classes(*predictor.classes[1:])
    is_listed = np.array(test_samples.labels) == predictor.classes[0]
    confidence = predictor.predict_batch(test_samples.features).confidence
    print_row("With one class listed, mean confidence on its photos", confidence[is_listed].mean())
    print_row("With one class listed, mean confidence on all others", confidence[~is_listed].mean())


def accuracy() -> None:
    """Print H after each kind of edit, and the rates at which samples are called unknown."""
    train_samples = load_features(CUB_SAMPLES, "train")
    test_samples = load_features(CUB_SAMPLES, "test")
    classes = read_cub_attributes()
    seen_names = set(train_samples.labels)
    seen_classes = {name: value for name, value in classes.items() if name in seen_names}
    unseen_names = [name for name in classes if name not in seen_names]
    bundle = export_predictor(train(train_samples, classes)).bundle
    extended_predictor = export_predictor(train(train_samples, seen_classes))
    add_seconds = [
        measure_seconds(partial(extended_predictor.add_class, name, classes[name]))
        for name in unseen_names
    ]
    print_header("Model", "H")
    print_row(
        "Exported with all 200 classes", compute_metrics(Predictor(bundle), test_samples)["h"]
    )
    print_row(
        f"Exported with 150, and 50 added at {1000 * np.mean(add_seconds):.1f} ms each",
        compute_metrics(extended_predictor, test_samples)["h"],
    )
    _print_few_shot_rows(bundle, test_samples, unseen_names)
    _print_adaptation_rows(bundle, test_samples, unseen_names)
    _print_unknown_table(bundle, test_samples, unseen_names)


def _print_edit_table(bundle: Bundle, test_samples: Samples, examples: Samples) -> None:
    unseen_names = np.array(bundle.bank.names)[~bundle.bank.seen].tolist()
    edits: dict[str, Callable[[Predictor], object]] = {
        "As trained": lambda _: None,
        "With 5 examples of each unseen class": lambda model: model.add_examples(
            examples.features, examples.labels
        ),
        "Adapted to the test pool": lambda model: model.adapt(test_samples.features),
        "Without half of the unseen classes": lambda model: model.remove_classes(unseen_names[::2]),
        "Without any unseen class": lambda model: model.remove_classes(unseen_names),
        "Without half of all classes": lambda model: model.remove_classes(model.classes[::2]),
    }
    print_header("Grocery's model", *EDIT_COLUMNS.values())
    for label, edit in edits.items():
        predictor = Predictor(bundle)
        edit(predictor)
        metrics = compute_metrics(predictor, test_samples)
        print_row(label, *(metrics[key] for key in EDIT_COLUMNS))


def _print_precision_table(bundle: Bundle, test_samples: Samples) -> None:
    results = []
    for seed in range(CALIBRATION_DRAW_COUNT):
        indices = np.random.default_rng(seed).permutation(len(test_samples))
        field_samples = test_samples.take(indices[:CALIBRATION_SAMPLE_COUNT])
        predictor = Predictor(bundle)
        with suppress(InputError):  # an unreachable precision, which the header counts
            predictor.calibrate(field_samples.features, field_samples.labels, precision=0.95)
            results.append(compute_metrics(predictor, test_samples))  # it skips `field_samples`
    title = f"`--precision 0.95`, reached in {len(results)} of {CALIBRATION_DRAW_COUNT} draws"
    print_header(title, "Mean", "Minimum")
    for key in ("precision", "coverage"):
        values = [metrics[key] for metrics in results]
        print_row(f"{key.title()} on the other photos", np.mean(values), np.min(values))


def grocery() -> None:
    """Print the calibration of the default model of shop photos, after edits and `calibrate`."""
    samples_path = GROCERY_DIRECTORY / "samples.csv"
    run = train(samples_path, GROCERY_DIRECTORY / "names.txt")
    bundle = create_head_bundle(run)

    test_samples = load_run_features(run, read_samples(samples_path, "test"))
    _print_edit_table(
        bundle, test_samples, load_run_features(run, read_samples(GROCERY_DIRECTORY / "examples"))
    )
    _print_precision_table(bundle, test_samples)


def large_bank() -> None:
    """Print the cost of 10,000 classes. It needs the bundles that `main_job.accuracy` writes."""
    paths = read_samples(CUB_SAMPLES, "test").paths[::16]
    small_predictor = Predictor(WORK_DIRECTORY / "fast.zsl", "cpu")
    large_predictor = Predictor(WORK_DIRECTORY / "fast.zsl", "cpu")
    bundle = small_predictor.bundle
    descriptions = np.stack([entry.description for entry in bundle.bank.classes])
    attribute_names = bundle.manifest.sources[0].names
    # Each attribute of a synthetic class is copied from a random real class.
    shape = (ADDED_CLASS_COUNT, len(attribute_names))
    source_indices = np.random.default_rng(0).integers(len(descriptions), size=shape)
    synthetic_descriptions = np.take_along_axis(descriptions, source_indices, axis=0)
    rows = [["class", *attribute_names]]
    rows += [[f"synthetic {index}", *values] for index, values in enumerate(synthetic_descriptions)]
    table_path = WORK_DIRECTORY / "many.csv"
    table_path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    seconds = measure_seconds(partial(large_predictor.add_classes, table_path))
    print(f"\nAdding {ADDED_CLASS_COUNT:,} classes from a table took {seconds:.1f} s.")
    print_header("Classes", "ms a photo")
    loops = {"200": small_predictor.predict_batch, "10,000": large_predictor.predict_batch}
    for label, milliseconds in timing.time_interleaved(loops, paths).items():
        print_row(label, milliseconds)


def main() -> None:
    """Run every part."""
    accuracy()
    grocery()
    large_bank()
