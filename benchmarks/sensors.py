"""Tennessee Eastman: three faults at a time are unseen, and each row is classified alone."""

from itertools import combinations
from typing import Any

import numpy as np
import torch

from benchmarks.common import (
    TEP_ATTRIBUTES,
    TEP_SAMPLES,
    compute_metrics,
    export_predictor,
    print_header,
    print_row,
)
from zsl_runtime.readers.datasets import read_samples
from zsl_train import train
from zsl_train.data.loading import build_dataset
from zsl_train.data.splits import Fold
from zsl_train.data.statistics import FitData
from zsl_train.methods import get_method
from zsl_train.model_selection.fold_evaluation import FoldEvaluator

FAULT_COUNT = 15
PUBLISHED_GROUPS = {"A": (1, 6, 14), "B": (4, 7, 10), "C": (8, 11, 12), "D": (2, 3, 5)}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("fdat", {"rule": "hard"}),
    ("auto", {}),
    ("sensor", {}),
    ("prototype", {}),
    ("fdat", {}),
    ("fdat", {"classifier": "svm", "rule": "hard", "folds": 1}),
    ("fdat", {"classifier": "forest", "rule": "hard", "folds": 1}),
]


def published_groups() -> None:
    """Print each case's ZSL accuracy on the four published groups of unseen faults."""
    samples = read_samples(TEP_SAMPLES)
    print_header("ZSL accuracy", *PUBLISHED_GROUPS, "Mean")
    for method, settings in CASES:
        accuracies = []
        for faults in PUBLISHED_GROUPS.values():
            unseen = [f"fault_{fault}" for fault in faults]
            run = train(samples, TEP_ATTRIBUTES, method=method, settings=settings, unseen=unseen)
            accuracies.append(compute_metrics(export_predictor(run), samples)["zsl"])
        setting_labels = [f"{key}={value}" for key, value in settings.items() if key != "folds"]
        label = " ".join([method, *setting_labels])
        print_row(f"`{label}`", *accuracies, np.mean(accuracies))


@torch.no_grad()
def every_group() -> None:
    """Print the ZSL accuracy over all 455 groups, of which the published four are a small part."""
    dataset = build_dataset(TEP_SAMPLES, TEP_ATTRIBUTES, device=torch.device("cpu"))
    settings_by_method: dict[str, dict[str, Any]] = {
        "fdat": {"rule": "hard"},
        "sensor": {},
        "signature": {},
    }
    accuracies: dict[str, list[float]] = {name: [] for name in settings_by_method}
    for unseen_classes in combinations(range(FAULT_COUNT), 3):
        is_unseen = np.isin(dataset.labels, unseen_classes)
        fold = Fold(
            train_indices=np.flatnonzero(~is_unseen),
            validation_indices=np.flatnonzero(is_unseen),
            seen_classes=np.setdiff1d(np.arange(FAULT_COUNT), unseen_classes),
            unseen_classes=np.array(unseen_classes),
        )
        evaluator = FoldEvaluator(FitData(dataset, fold))
        for name, settings in settings_by_method.items():
            method_type = get_method(name)
            method = method_type.fit(evaluator.data, method_type.config_type(**settings))
            accuracies[name].append(evaluator.compute_margins(method).compute_accuracies(0)["zsl"])
    print_header("All 455 groups of three", "Mean ZSL accuracy", "Deviation")
    for name, values in accuracies.items():
        print_row(f"`{name}`", np.mean(values), np.std(values))


def main() -> None:
    """Run every part."""
    published_groups()
    every_group()
