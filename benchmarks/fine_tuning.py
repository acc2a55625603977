"""ViT-ZSL against the same head on the frozen encoder, on CUB at 112 px."""

from benchmarks.common import (
    ACCURACY_COLUMNS,
    CUB_SAMPLES,
    compute_metrics,
    export_predictor,
    filter_by_class,
    get_accuracies,
    print_header,
    print_row,
    read_cub_attributes,
)
from zsl_runtime.readers.datasets import read_samples
from zsl_train import train


def species(class_stride: int = 1) -> None:
    """Print the accuracies and the training time on one species in every `class_stride`."""
    classes = dict(list(read_cub_attributes().items())[::class_stride])
    train_samples = filter_by_class(read_samples(CUB_SAMPLES, "train"), classes)
    test_samples = filter_by_class(read_samples(CUB_SAMPLES, "test"), classes)
    print_header(f"`vit-zsl`, {len(classes)} species", *ACCURACY_COLUMNS.values(), "Fit, s")
    for label, block_count in (("frozen encoder", 0), ("last 4 blocks tuned", 4)):
        settings = {"blocks": block_count}
        run = train(train_samples, classes, method="vit-zsl", image_size=112, settings=settings)
        metrics = compute_metrics(export_predictor(run), test_samples)
        print_row(label, *get_accuracies(metrics), run.seconds)


def main() -> None:
    """Run on all species, and on a third of them."""
    species()
    species(class_stride=3)
