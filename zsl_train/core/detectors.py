"""Scores that do not depend on the list of classes: `ood_score` and the gates' `seen_score`."""

import math

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from zsl_train.core.linalg import (
    compute_squared_distances,
    select_representatives,
)
from zsl_train.core.tensor_module import TensorModule
from zsl_train.data.class_means import compute_class_means
from zsl_train.devices import fork_seeded_rng

_MAX_PCA_RANK = 64
_VARIANCE_FLOOR = 0.05
_NEIGHBOR_COUNT = 20
_LOOP_LAMBDA = 3  # λ of LoOP, in standard deviations of the outlier factor
_MAX_LOOP_POINTS = 8000
_MAX_LOOP_SAMPLES_PER_CLASS = 500
_MAX_LOOP_CENTERS_PER_CLASS = 50
_MAX_LOOP_QUERIES = 2000


class MahalanobisDetector(TensorModule):
    """The log Mahalanobis distance from all the training data, under probabilistic PCA.

    It detects out-of-distribution samples that class scores can miss: a car among birds, or a
    sensor far outside its range.
    """

    mean: Tensor
    scale: Tensor
    directions: Tensor  # principal axes, scaled by the root of the fraction to subtract along each

    @classmethod
    def fit(cls, features: Tensor, seed: int) -> Self:
        """Fit to `features`, (samples, feature_dim). `seed` fixes the randomised SVD."""
        sample_count, feature_dim = features.shape
        mean = features.mean(0)
        deviation = features.std(0, correction=0).clamp(min=1e-6) + 1e-6 * mean.abs()
        standardized = (features - mean) / deviation
        rank = max(1, min(_MAX_PCA_RANK, feature_dim // 2, sample_count // 10))
        with fork_seeded_rng(seed, features.device):
            _, singular_values, directions = torch.svd_lowrank(standardized, rank)
        variances = singular_values**2 / sample_count
        residual_variance = standardized.square().sum(1).mean() - variances.sum()
        noise_variance = (residual_variance / max(feature_dim - rank, 1)).clamp(min=0)
        noise_variance = noise_variance + _VARIANCE_FLOOR
        shrinkage = (1 - noise_variance / variances.clamp(min=1e-12)).clamp(0, 0.999).sqrt()
        scale = 1 / (deviation * noise_variance.sqrt())
        return cls({"mean": mean, "scale": scale, "directions": directions * shrinkage})

    @classmethod
    def create_unfitted(cls, features: Tensor) -> Self:
        """Return a detector with a constant output, for `features` that have no rows."""
        zeros = features.new_zeros(features.shape[1])
        return cls({"mean": zeros, "scale": zeros, "directions": zeros[:, None]})

    def forward(self, features: Tensor) -> Tensor:
        """Return the log squared distances, (samples,)."""
        scaled = ((features - self.mean) * self.scale).clamp(-1e9, 1e9)
        projected = scaled @ self.directions
        return ((scaled * scaled).sum(1) - (projected * projected).sum(1) + 1e-6).log()


class GaussianGate(TensorModule):
    """The highest log density among isotropic Gaussians, one on each seen class's centre."""

    STORED_KEYS = {"centers": "centres"}
    centers: Tensor
    variances: Tensor

    @classmethod
    def fit(cls, points: Tensor, labels: Tensor, centers: Tensor | None) -> Self:
        """Fit each class's variance around `centers`, or around its mean if that is None."""
        if centers is None:
            centers = compute_class_means(points, labels)
        squared_errors = (points - centers[labels]).square().mean(1)
        variances = compute_class_means(squared_errors[:, None], labels)[:, 0]
        min_variance = 1e-3 * squared_errors.mean() + 1e-12
        return cls({"centers": centers, "variances": variances.clamp(min=min_variance)})

    def forward(self, points: Tensor) -> Tensor:
        """Return the log density in units of squared distance, (samples,).

        The training samples' variance differs from fold to fold, so a threshold on the density
        itself would not transfer to the final fit.
        """
        mean_variance = self.variances.mean()
        peak_log_density = -self.centers.shape[1] * (2 * math.pi * mean_variance).log() / 2
        return (self.compute_log_density(points) - peak_log_density) * mean_variance

    def compute_log_density(self, points: Tensor) -> Tensor:
        """Return the highest of the classes' log densities, (samples,)."""
        log_normalizers = self.centers.shape[1] * (2 * math.pi * self.variances).log()
        squared_distances = compute_squared_distances(points, self.centers)
        return (-(squared_distances / self.variances + log_normalizers) / 2).amax(1)


class LocalOutlierProbability(TensorModule):
    """Local outlier probabilities (LoOP): how much more isolated a point is than its neighbours."""

    STORED_KEYS = {"normalizer": "normaliser"}
    points: Tensor  # the reference points
    distances: Tensor  # each one's root mean square distance to its neighbours
    normalizer: Tensor

    @classmethod
    def fit(cls, points: Tensor, labels: Tensor, seed: int, *, keep_samples: bool) -> Self:
        """Fit to a subsample of `points` if `keep_samples`, and else to their cluster centres."""
        class_count = int(labels.max()) + 1
        limit = _MAX_LOOP_SAMPLES_PER_CLASS if keep_samples else _MAX_LOOP_CENTERS_PER_CLASS
        max_per_class = int(np.clip(_MAX_LOOP_POINTS // class_count, 2, limit))
        references, _ = select_representatives(
            points, labels, max_per_class, seed, keep_samples=keep_samples
        )
        squared_distances = compute_squared_distances(references, references)
        squared_distances.fill_diagonal_(math.inf)  # a point is not its own neighbour
        distances, neighbors = _find_neighbors(squared_distances, len(references))
        tensors = {"points": references, "distances": distances}
        unnormalized = cls(tensors)
        if keep_samples:
            factors = unnormalized._compare_with_neighbors(distances, neighbors)
        else:
            # Centres lie closer together than samples do, so their factors are not typical.
            queries = points[:: len(points) // _MAX_LOOP_QUERIES + 1]
            factors = unnormalized.compute_outlier_factor(queries)
        normalizer = (_LOOP_LAMBDA * factors.square().mean().sqrt()).clamp(min=1e-12)
        return cls(tensors | {"normalizer": normalizer})

    def _compare_with_neighbors(self, distances: Tensor, neighbors: Tensor) -> Tensor:
        return distances / self.distances[neighbors].mean(1).clamp(min=1e-12) - 1

    def compute_outlier_factor(self, points: Tensor) -> Tensor:
        """Return the local outlier factors, (samples,): 0 if as isolated as the neighbours."""
        squared_distances = compute_squared_distances(points, self.points)
        distances, neighbors = _find_neighbors(squared_distances, len(self.points))
        return self._compare_with_neighbors(distances, neighbors)

    def compute_probability(self, points: Tensor) -> Tensor:
        """Return the probability that each point is an outlier, (samples,)."""
        return torch.erf(self.compute_outlier_factor(points) / self.normalizer).clamp(min=0)

    def forward(self, points: Tensor) -> Tensor:
        """Return minus the outlier factor in units of distance, which transfer between fits."""
        return -self.compute_outlier_factor(points) * self.distances.mean()


class BayesianGate(LocalOutlierProbability):
    """The gate of the Bayesian pipeline, which weights seen and unseen classes by LoOP."""

    def forward(self, points: Tensor) -> Tensor:
        """Return the log odds that each point belongs to a seen class, (samples,)."""
        probability = self.compute_probability(points)
        return (1 - probability).clamp(min=1e-12).log() - probability.clamp(min=1e-12).log()


def _find_neighbors(squared_distances: Tensor, reference_count: int) -> tuple[Tensor, Tensor]:
    """Return each row's root mean square distance to its nearest neighbours, and their indices."""
    nearest = squared_distances.topk(min(_NEIGHBOR_COUNT, reference_count - 1), largest=False)
    return nearest.values.mean(1).clamp(min=0).sqrt(), nearest.indices


# The values of the `gate` setting that need a fitted module.
GATES: dict[str, type[TensorModule]] = {
    "gaussian": GaussianGate,
    "loop": LocalOutlierProbability,
    "bayes": BayesianGate,
}
