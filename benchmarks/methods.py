"""Every method on each data set that is present in the xlsa17 layout.

`ZSL_METHODS`, a comma-separated list, restricts the methods and skips the clustering.
"""

import os
from typing import Any

from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import (
    ACCURACY_COLUMNS,
    DATA_DIRECTORY,
    compute_metrics,
    export_predictor,
    filter_by_class,
    get_accuracies,
    print_header,
    print_row,
)
from zsl_runtime.preprocessing.text import l2_normalize
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_train import train
from zsl_train.analysis.clustering import cluster_samples

CASES: list[tuple[str, dict[str, Any]]] = [
    ("auto", {}),
    ("sae", {}),
    ("sae", {"direction": "encoder"}),
    ("sae", {"direction": "encoder", "reconstruct": False}),
    ("sae", {"direction": "decoder", "reconstruct": False}),
    ("eszsl", {}),
    ("ridge", {}),
    ("ridge", {"direction": "forward"}),
    ("rkt", {}),
    ("rkt", {"rule": "regression"}),
    ("transfer-increment", {}),
    ("transfer-increment", {"increment": "iom"}),
    ("dmap", {}),
    ("dap", {}),
    ("cmt", {}),
    ("fdat", {}),
    ("vit-zsl", {}),
    ("relation", {}),
    ("gdan", {}),
    ("gazsl", {}),
]


def compare_clusterings(train_samples: Samples, test_samples: Samples) -> None:
    """Print the adjusted Rand index of k-means and of `zsl cluster` on the unseen classes."""
    unseen_samples = filter_by_class(test_samples, set(train_samples.labels), invert=True)
    cluster_count = len(set(unseen_samples.labels))
    kmeans = KMeans(cluster_count, n_init=10, random_state=0)
    kmeans_labels = kmeans.fit_predict(l2_normalize(unseen_samples.features))
    print_header("Clustering the unseen classes", "Adjusted Rand index")
    print_row("k-means on the features", adjusted_rand_score(unseen_samples.labels, kmeans_labels))
    clustering = cluster_samples(train_samples, unseen_samples, cluster_count)
    print_row("`zsl cluster`", clustering.adjusted_rand_index)


def main() -> None:
    """Print each case's accuracies, hubness and training time."""
    method_filter = os.environ.get("ZSL_METHODS")
    for splits_path in sorted(DATA_DIRECTORY.glob("*/xlsa17/att_splits.mat")):
        mat_paths = sorted(splits_path.parent.glob("*.mat"))
        features_path = next(path for path in mat_paths if "splits" not in path.name)
        train_samples = read_samples(features_path, "train")
        test_samples = read_samples(features_path, "test")
        title = f"{splits_path.parent.parent.name}, {features_path.name}"
        print_header(title, *ACCURACY_COLUMNS.values(), "Hubness", "Fit, s")
        for method, settings in CASES:
            if method_filter and method not in method_filter.split(","):
                continue
            run = train(train_samples, splits_path, method=method, settings=settings)
            metrics = compute_metrics(export_predictor(run), test_samples)
            setting_labels = [f"{key}={value}".lower() for key, value in settings.items()]
            label = " ".join([method, *setting_labels])
            hubness = run.manifest.validation["hubness"]
            print_row(f"`{label}`", *get_accuracies(metrics), hubness, run.seconds)
        if not method_filter:
            compare_clusterings(train_samples, test_samples)
