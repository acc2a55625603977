"""A fitted method with its detectors: the four functions that a bundle's graphs are traced from."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_train.core.config import Config
from zsl_train.core.detectors import (
    GATES,
    GaussianGate,
    LocalOutlierProbability,
    MahalanobisDetector,
)
from zsl_train.core.linalg import add_ridge
from zsl_train.core.method import Method
from zsl_train.core.scoring import apply_in_chunks, compute_entries
from zsl_train.core.tensor_module import TensorModule, add_prefix, select_by_prefix
from zsl_train.core.text_prior import TextPrior, remove_text_prior
from zsl_train.data.class_means import compute_class_means
from zsl_train.data.statistics import FitData

_MAX_DETECTOR_SAMPLES = 20_000
_EXEMPLAR_RIDGE = 0.03  # relative to the mean squared norm of the centred class means
# Of the method, its text prior, the OOD detector, the gate and the exemplar map.
_STORED_PREFIXES = ("method.", "prior.", "strangeness.", "gate.", "exemplar.")


class ExemplarMap(TensorModule):
    """Ridge regression from a class's mean embedding to its row, where the two spaces differ."""

    weights: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, embeddings: Tensor, labels: Tensor, class_rows: Tensor) -> Self:
        """Regress `class_rows`, (classes, row_dim), on the class means of `embeddings`."""
        means = compute_class_means(embeddings, labels).double()
        targets = class_rows.double()
        centered_means = means - means.mean(0)
        gram = centered_means @ centered_means.T
        ridge = _EXEMPLAR_RIDGE * gram.diagonal().mean() + 1e-12
        coefficients = torch.linalg.solve(add_ridge(gram, ridge), targets - targets.mean(0))
        weights = centered_means.T @ coefficients
        return cls({"weights": weights, "bias": targets.mean(0) - means.mean(0) @ weights})

    def forward(self, means: Tensor) -> Tensor:
        """Map (classes, embedding_dim) to (classes, row_dim)."""
        return means @ self.weights + self.bias


class Head(nn.Module):
    """Everything after the encoder.

    Attributes:
        method: The fitted method.
        ood_detector: Computes `ood_score` from features.
        gate: Computes `seen_score`, if the `gate` setting is in `GATES`.
        exemplar_map: Maps mean embeddings to rows, unless `method.rows_are_embeddings`.
    """

    def __init__(
        self,
        method: Method,
        ood_detector: MahalanobisDetector,
        gate: TensorModule | None,
        exemplar_map: ExemplarMap | None,
    ) -> None:
        super().__init__()
        self.method = method
        self.ood_detector = ood_detector
        self.gate = gate
        self.exemplar_map = exemplar_map

    @classmethod
    def fit(cls, data: FitData, method: Method) -> Self:
        """Fit the detectors and the exemplar map for a `method` that was fitted on `data`."""
        if not len(data.labels):
            return cls(method, MahalanobisDetector.create_unfitted(data.features), None, None)
        indices = _subsample_by_class(data.labels.cpu().numpy(), data.seed)
        features = data.dataset.get_features(
            data.fold.train_indices[indices], method.encoder_weights
        )
        labels = data.labels[indices]
        gate = None
        exemplar_map = None
        if method.config.gate in GATES or not method.rows_are_embeddings:
            embeddings = apply_in_chunks(method.embed, features)
            gate = _fit_gate(method, embeddings, labels, data.seed)
            if not method.rows_are_embeddings:
                class_rows = compute_entries(method, data.descriptions).mean(1)
                exemplar_map = ExemplarMap.fit(embeddings, labels, class_rows)
        return cls(method, MahalanobisDetector.fit(features, data.seed), gate, exemplar_map)

    @classmethod
    def from_stored(
        cls,
        method_type: type[Method],
        config: Config,
        sources: Sequence[DescriptionSource],
        state: Mapping[str, Tensor],
    ) -> Self:
        """Return the head whose `to_stored` gave `state`."""
        method_state, prior_state, detector_state, gate_state, exemplar_state = (
            select_by_prefix(state, prefix) for prefix in _STORED_PREFIXES
        )
        gate_type = GATES.get(config.gate)
        method = method_type(config, sources, method_type.rename_stored(method_state))
        return cls(
            TextPrior(method, prior_state) if prior_state else method,
            MahalanobisDetector(MahalanobisDetector.rename_stored(detector_state)),
            gate_type(gate_type.rename_stored(gate_state)) if gate_type else None,
            ExemplarMap(ExemplarMap.rename_stored(exemplar_state)) if exemplar_state else None,
        )

    def to_stored(self) -> dict[str, Tensor]:
        """Return all tensors by their stored keys."""
        method = remove_text_prior(self.method)
        prior = None if method is self.method else self.method
        modules = (method, prior, self.ood_detector, self.gate, self.exemplar_map)
        stored: dict[str, Tensor] = {}
        for prefix, module in zip(_STORED_PREFIXES, modules, strict=True):
            if module is not None:
                stored |= add_prefix(module.to_stored(), prefix)
        return stored

    def embed(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings, and the (samples, 2) signals that `zsl_runtime.decision` reads."""
        embeddings = self.method.embed(features)
        ood_score = self.ood_detector(features)
        if self.gate is None:
            seen_score = -ood_score
        else:
            seen_score = self.gate(self.method.to_gate_space(embeddings))
        return embeddings, torch.stack([ood_score, seen_score], dim=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Map raw descriptions to bank rows, (classes, rows, row_dim)."""
        return compute_entries(self.method, descriptions)

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return the scores, (samples, rows). See `Method.score`."""
        return self.method.score(embeddings, bank, class_indices, seen)

    def teach(self, rows: Tensor, means: Tensor, weights: Tensor) -> Tensor:
        """Blend each class's rows with the mean embedding of its examples.

        Args:
            rows: (classes, rows, row_dim).
            means: (classes, embedding_dim).
            weights: The weight of the examples from 0 to 1, (classes,).
        """
        targets = means if self.exemplar_map is None else self.exemplar_map(means)
        return self.method.blend(rows, targets[:, None], weights[:, None, None])


def _fit_gate(method: Method, embeddings: Tensor, labels: Tensor, seed: int) -> TensorModule | None:
    """Return the gate that the method's settings name, or None if that gate has no module."""
    gate_type = GATES.get(method.config.gate)
    if gate_type is None:
        return None
    points = method.to_gate_space(embeddings)
    if issubclass(gate_type, LocalOutlierProbability):
        return gate_type.fit(points, labels, seed, keep_samples=method.config.keep_samples)
    return GaussianGate.fit(points, labels, method.gate_centers)


def _subsample_by_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return at most about `_MAX_DETECTOR_SAMPLES` ascending indices that include every class."""
    if len(labels) <= _MAX_DETECTOR_SAMPLES:
        return np.arange(len(labels))
    probabilities = _MAX_DETECTOR_SAMPLES / (labels.max() + 1) / np.bincount(labels)[labels]
    is_selected = np.random.default_rng(seed).random(len(labels)) < probabilities
    first_indices = np.unique(labels, return_index=True)[1]
    return np.union1d(np.flatnonzero(is_selected), first_indices)
