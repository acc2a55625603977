"""GAZSL from Wikipedia articles, with ablations of its noise suppression and its pivot loss."""

from typing import Any

from benchmarks.common import (
    ACCURACY_COLUMNS,
    CUB_ARTICLES,
    compute_metrics,
    export_predictor,
    get_accuracies,
    load_text_split,
    print_header,
    print_row,
)
from zsl_train import train

CASES: list[tuple[str, dict[str, Any]]] = [
    ("easy", {}),
    ("hard", {}),
    ("easy", {"suppress_noise": False}),
    ("easy", {"pivot": 0}),
]


def main() -> None:
    """Print the accuracies and the training time of each case."""
    print_header("`gazsl`", *ACCURACY_COLUMNS.values(), "Fit, s")
    for split, settings in CASES:
        train_samples, test_samples = load_text_split(split)
        run = train(train_samples, CUB_ARTICLES, method="gazsl", settings=settings)
        metrics = compute_metrics(export_predictor(run), test_samples)
        setting_labels = [f"`{key}={value}`".lower() for key, value in settings.items()]
        label = ", ".join([f"{split} split", *setting_labels])
        print_row(label, *get_accuracies(metrics), run.seconds)
