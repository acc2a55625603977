"""The training data of one fold, with the statistics that all candidate configs share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from zsl_train.data.dataset import Memoized, TrainingDataset
from zsl_train.data.splits import Fold

_CHUNK_SIZE = 8192


@dataclass(frozen=True)
class FitData(Memoized):
    """The training samples of one fold, whose seen classes are numbered from 0.

    Statistics are float64, and are computed in chunks to bound memory.

    Attributes:
        validation_fn: Returns the validation metric of a fitted `Method`, for early stopping.
            It is None in the final fit.
        transform: Applied to the features before every use.
    """

    dataset: TrainingDataset
    fold: Fold
    seed: int = 0
    validation_fn: Callable[[Any], float] | None = None
    transform: Callable[[Tensor], Tensor] = lambda features: features

    @property
    def features(self) -> Tensor:
        """(samples, feature_dim), gathered on each access so that folds hold no copies."""
        return self.transform(self.dataset.features[self.fold.train_indices])

    @property
    def device(self) -> torch.device:
        """The device of all tensors."""
        return self.dataset.features.device

    @cached_property
    def labels(self) -> Tensor:
        """Each sample's row in `descriptions`, (samples,)."""
        labels = self.fold.to_local_labels(self.dataset.labels[self.fold.train_indices])
        return torch.from_numpy(labels).to(self.device)

    @cached_property
    def descriptions(self) -> Tensor:
        """The unscaled descriptions of the seen classes, (classes, description_dim)."""
        return self.dataset.descriptions[self.fold.seen_classes]

    @cached_property
    def unseen_descriptions(self) -> Tensor:
        """The unscaled descriptions of the fold's unseen classes."""
        return self.dataset.descriptions[self.fold.unseen_classes]

    def map_features(self, transform: Callable[[Tensor], Tensor]) -> "FitData":
        """Return the same samples with `transform` applied after the current transform."""
        return replace(self, transform=lambda features: transform(self.transform(features)))

    @cached_property
    def normalized(self) -> "FitData":
        """The same samples with L2-normalised features."""
        return self.map_features(normalize)

    def iter_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the float64 features and the labels of consecutive chunks of samples."""
        for start in range(0, len(self.fold.train_indices), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            features = self.transform(self.dataset.features[self.fold.train_indices[chunk]])
            yield features.double(), self.labels[chunk]

    @cached_property
    def counts(self) -> Tensor:
        """The number of samples in each class, (classes,)."""
        return torch.bincount(self.labels).double()

    @cached_property
    def sums(self) -> Tensor:
        """Y'X, the sum of each class's features, (classes, feature_dim)."""
        chunk_sums = (
            features.new_zeros(len(self.counts), features.shape[1]).index_put_(
                (labels,), features, accumulate=True
            )
            for features, labels in self.iter_chunks()
        )
        return sum(chunk_sums, next(chunk_sums))

    @cached_property
    def means(self) -> Tensor:
        """The class means, (classes, feature_dim)."""
        return self.sums / self.counts[:, None]

    @cached_property
    def mean(self) -> Tensor:
        """The mean of all samples, (feature_dim,)."""
        return self.sums.sum(0) / self.counts.sum()

    @cached_property
    def variances(self) -> Tensor:
        """The variance of each feature within each class, (classes, feature_dim)."""
        squared_sums = torch.zeros_like(self.means)
        for features, labels in self.iter_chunks():
            squared_sums.index_put_(
                (labels,), (features - self.means[labels]) ** 2, accumulate=True
            )
        return squared_sums / self.counts[:, None]

    @cached_property
    def deviation(self) -> Tensor:
        """The standard deviation of each feature over all samples; 1 for a constant feature."""
        second_moments = self.variances + (self.means - self.mean) ** 2
        variance = self.counts @ second_moments / self.counts.sum()
        return torch.where(variance > 1e-12 * self.mean**2, variance.sqrt(), 1)

    @cached_property
    def within_scatter(self) -> Tensor:
        """The within-class scatter matrix, (feature_dim, feature_dim)."""
        residuals = (features - self.means[labels] for features, labels in self.iter_chunks())
        return sum((chunk.T @ chunk for chunk in residuals), torch.zeros_like(self.mean.diag()))

    def compute_scatter(self, *, centered: bool) -> Tensor:
        """Return the total scatter matrix X'X, about the mean or about the origin."""
        means = self.means - self.mean if centered else self.means
        return self.within_scatter + means.T @ (self.counts[:, None] * means)

    def compute_spectrum(self, *, centered: bool) -> tuple[Tensor, Tensor]:
        """Return the ascending eigenvalues and the eigenvectors of `compute_scatter`, memoised."""
        eigenvalues, eigenvectors = self.get_or_compute(
            ("spectrum", centered),
            lambda: torch.linalg.eigh(self.compute_scatter(centered=centered)),
        )
        return eigenvalues.clamp(min=0), eigenvectors
