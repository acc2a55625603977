"""SAE's supervised clustering: k-means in a projection that is learned from labelled classes."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.nn.functional import normalize

from zsl_runtime.errors import InputError
from zsl_runtime.readers.arrays import find_invalid_rows
from zsl_runtime.readers.datasets import Samples
from zsl_train.data.dataset import MIN_SEEN_CLASSES, TrainingDataset
from zsl_train.data.splits import create_class_folds, create_full_fold
from zsl_train.data.statistics import FitData
from zsl_train.methods.sae import SylvesterSolver

_SAE_WEIGHTS = [4.0**exponent for exponent in range(-4, 5)]  # λ
_FOLD_COUNT = 3


@dataclass(frozen=True)
class Clustering:
    """The result of `cluster_samples`.

    Attributes:
        clusters: The cluster index of each new sample.
        weight: SAE's λ, as selected by validation.
        adjusted_rand_index: The agreement with the new samples' labels; None without labels.
    """

    clusters: np.ndarray
    weight: float
    adjusted_rand_index: float | None


def cluster_samples(
    labeled_samples: Samples, new_samples: Samples, cluster_count: int, seed: int = 0
) -> Clustering:
    """Cluster `new_samples` in a space learned from `labeled_samples`. Both need features."""
    names, labels = np.unique(labeled_samples.labels, return_inverse=True)
    if len(names) <= MIN_SEEN_CLASSES or not 2 <= cluster_count <= len(new_samples):
        raise InputError(
            f"Clustering needs at least {MIN_SEEN_CLASSES + 1} labelled classes, and k from 2 to "
            f"the number of new samples ({len(new_samples)})."
        )
    if labeled_samples.features.shape[1] != new_samples.features.shape[1]:
        raise InputError("The labelled and the new samples have different numbers of features.")
    for name, samples in (("labelled", labeled_samples), ("new", new_samples)):
        for index, cause in find_invalid_rows(samples.features).items():
            raise InputError(
                f"Sample {index + 1} of the {name} ones: {cause}. Fill it in, or remove the sample."
            )
    dataset = TrainingDataset(
        samples=labeled_samples,
        fingerprints=np.empty(0),
        labels=labels,
        features=torch.tensor(labeled_samples.features),
        names=names.tolist(),
        sources=[],
        descriptions=torch.empty(0),
    )
    weight = _select_weight(dataset, seed)
    projection = _create_equation(FitData(dataset, create_full_fold(dataset))).solve(weight)
    features = torch.tensor(new_samples.features)
    clusters = _run_k_means(features, projection, cluster_count, seed, restart_count=10)
    has_labels = all(new_samples.labels)
    rand_index = adjusted_rand_score(new_samples.labels, clusters) if has_labels else None
    return Clustering(clusters, weight, rand_index)


def _select_weight(dataset: TrainingDataset, seed: int) -> float:
    """Return the λ with the highest adjusted Rand index on held-out classes."""
    scores = np.zeros(len(_SAE_WEIGHTS))
    for fold in create_class_folds(dataset, _FOLD_COUNT, seed):
        is_unseen = np.isin(dataset.labels[fold.validation_indices], fold.unseen_classes)
        indices = fold.validation_indices[is_unseen]
        features = dataset.features[indices]
        labels = dataset.labels[indices]
        class_count = len(np.unique(labels))
        equation = _create_equation(FitData(dataset, fold))
        for index, weight in enumerate(_SAE_WEIGHTS):
            projection = equation.solve(weight)
            clusters = _run_k_means(features, projection, class_count, seed, restart_count=2)
            scores[index] += adjusted_rand_score(labels, clusters)
    return _SAE_WEIGHTS[scores.argmax()]


def _create_equation(data: FitData) -> SylvesterSolver:
    """Return SAE's equation with one-hot descriptions, scaled by 1 / √(class size)."""
    return SylvesterSolver(data.normalized, data.counts.rsqrt().diag())


def _run_k_means(
    features: Tensor, projection: Tensor, cluster_count: int, seed: int, restart_count: int
) -> np.ndarray:
    points = normalize(normalize(features).double() @ projection).float().numpy()
    return KMeans(cluster_count, n_init=restart_count, random_state=seed).fit_predict(points)
