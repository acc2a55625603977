"""Prototypes in a whitened feature space: the default for images and features.

A seen class's prototype is the unit-length mean of its samples. An unseen class's is predicted from
its description by kernel ridge regression. Predictions cluster around the seen prototypes that they
combine, so each gets a score penalty in proportion to its similarity to the nearest of those.
Most terms of an article say nothing about appearance, so a term's weight grows with the similarity
of the classes that have it. With a vision-language encoder, a prototype starts from the class's
whitened text embedding, and the regression predicts only the residual.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from msgspec import UNSET, UnsetType
from torch import Tensor
from torch.nn.functional import normalize, pad
from typing_extensions import Self

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_train.core.linalg import add_ridge, compute_squared_distances, compute_whitened_prototypes
from zsl_train.data.alignment import embed_texts
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Fraction, Grid, Method, NonNegative, Positive


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Prototype`."""

    SEARCH: ClassVar[list[Grid]] = [
        {"ridge": (0.003, 0.01, 0.03, 0.1, 0.3), "sharpness": (0.25, 0.5, 1.0)},
        {"text_share": (0.0, 0.2, 0.4, 0.8)},
        {"power": (0.5, 0.75, 1.0)},
        {"handicap": (0.0, 0.1, 0.2, 0.3)},
        {"between": (0.0, 0.1, 0.3), "shrinkage": (0.1, 0.3, 0.6, 0.8)},
    ]
    TEXT_DEFAULTS: ClassVar[dict[str, float]] = {**base.Config.TEXT_DEFAULTS, "text_share": 0.4}
    power: Positive = 0.75
    shrinkage: Fraction = 0.6  # of the covariance, towards a multiple of the identity
    between: NonNegative = 0.1  # the weight of the between-class covariance in the whitening
    ridge: Positive = 0.03
    sharpness: Positive = 0.5  # g in the kernel exp(-g d² / mean d²)
    handicap: NonNegative = 0.2  # the weight of the score penalty
    # The length of a whitened text embedding in a prototype; unset if texts are not aligned.
    text_share: NonNegative | UnsetType = UNSET


def _compute_term_weights(descriptions: Tensor, prototypes: Tensor) -> Tensor:
    """Return each column's weight, at least 1, from the similarity of the classes that have it."""
    centered_descriptions = descriptions - descriptions.mean(0)
    centered_prototypes = prototypes - prototypes.mean(0)
    # A class resembles itself whatever its description says, so only pairs of two classes count.
    similarities = (centered_prototypes @ centered_prototypes.T).fill_diagonal_(0)
    alignment = (similarities @ centered_descriptions * centered_descriptions).sum(0)
    squared_norms = (centered_descriptions**2).sum(0).clamp(min=1e-12)
    return (1 + alignment.clamp(min=0) / squared_norms).sqrt()


def _apply_term_weights(
    descriptions: Tensor, term_weights: Tensor, sources: Sequence[DescriptionSource]
) -> Tensor:
    """Weight the columns of the TF-IDF sources, preserving each source's norm."""
    dims = [source.dim for source in sources]
    blocks = []
    for source, block, weights in zip(
        sources, descriptions.split(dims, dim=1), term_weights.split(dims), strict=True
    ):
        if source.kind == "tfidf":
            block = normalize(block * weights) * block.norm(dim=1, keepdim=True)
        blocks.append(block)
    return torch.cat(blocks, dim=1)


def _get_text_tensors(data: FitData, config: Config) -> dict[str, Tensor]:
    alignment = data.dataset.text_alignment
    if alignment is None or not config.text_share:
        return {}
    return {
        "feature_columns": alignment.feature_columns,
        "text_columns": alignment.text_columns,
        "text_center": embed_texts(data.descriptions, alignment.text_columns).mean(0),
    }


class Prototype(Method):
    """Cosine similarity to class prototypes, minus a penalty for predicted ones.

    A row is a prototype, then minus its penalty. An embedding ends with a constant 1, so that the
    dot product applies the penalty.
    """

    config_type = Config
    STORED_KEYS = {
        **Method.STORED_KEYS,
        "term_weights": "relevance",
        "seen_descriptions": "basis",
        "kernel_precision": "precision",
    }
    OPTIONAL_TENSORS = (*Method.OPTIONAL_TENSORS, "deviation", "term_weights", "text_columns")
    config: Config
    deviation: Tensor | None  # only for tables
    term_weights: Tensor | None  # only with a TF-IDF source
    text_columns: Tensor | None  # only with a `text_share`, like the next three
    feature_columns: Tensor
    text_center: Tensor
    residual_mean: Tensor
    mean: Tensor
    whitening: Tensor
    seen_descriptions: Tensor
    kernel_precision: Tensor
    coefficients: Tensor
    seen_rows: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Whiten the features, and regress the seen prototypes on their descriptions."""
        optional_tensors = {}
        if data.dataset.samples.kind == "table":
            # A table's columns have their own units and origins, so a row's norm means nothing.
            optional_tensors["deviation"] = data.deviation
            scaled_data = data.get_or_compute(
                "unit variance",
                lambda: data.map_features(lambda features: features / data.deviation),
            )
        else:
            scaled_data = data.normalized
        whitening, prototypes = compute_whitened_prototypes(
            scaled_data, between=config.between, shrinkage=config.shrinkage
        )
        descriptions = base.scaled(data, config)
        sources = data.dataset.sources
        if any(source.kind == "tfidf" for source in sources):
            term_weights = _compute_term_weights(descriptions, prototypes)
            optional_tensors["term_weights"] = term_weights
            descriptions = _apply_term_weights(descriptions, term_weights, sources)
        distances = compute_squared_distances(descriptions, descriptions)
        kernel_precision = config.sharpness / distances.mean().clamp(min=1e-9)
        kernel = add_ridge(torch.exp(-kernel_precision * distances), config.ridge)
        method = cls.of(
            data,
            config,
            **optional_tensors,
            **_get_text_tensors(data, config),
            mean=scaled_data.mean,
            whitening=whitening,
            seen_descriptions=descriptions,
            kernel_precision=kernel_precision,
            seen_rows=pad(prototypes, (0, 1)),
        )
        residuals = prototypes
        if method.text_columns is not None:
            residuals = prototypes - method._whiten_texts(data.descriptions)
            method.register_buffer("residual_mean", residuals.mean(0).float())
        coefficients = torch.linalg.solve(kernel, residuals - residuals.mean(0))
        method.register_buffer("coefficients", coefficients.float().contiguous())
        return method

    def _whiten_texts(self, descriptions: Tensor) -> Tensor:
        """Return the part of each prototype that comes straight from its text embedding."""
        assert self.text_columns is not None
        texts = embed_texts(descriptions, self.text_columns) - self.text_center
        whitened = texts @ self.whitening[self.feature_columns]
        return (self.config.text_share or 0) * normalize(whitened)

    def embed(self, features: Tensor) -> Tensor:
        """Return the whitened features at unit length, then a constant 1."""
        scaled = normalize(features) if self.deviation is None else features / self.deviation
        return pad(normalize((scaled - self.mean) @ self.whitening), (0, 1), value=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the predicted prototypes, then minus their penalties."""
        seen_prototypes = self.seen_rows[:, :-1]
        scaled = self.scaled(descriptions)
        if self.term_weights is not None:
            scaled = _apply_term_weights(scaled, self.term_weights, self.sources)
        distances = compute_squared_distances(scaled, self.seen_descriptions)
        kernel = torch.exp(-self.kernel_precision * distances)
        if self.text_columns is None:
            offsets = seen_prototypes.mean(0)
        else:
            offsets = self.residual_mean + self._whiten_texts(descriptions)
        prototypes = normalize(kernel @ self.coefficients + offsets)
        seen_similarity = (prototypes @ seen_prototypes.T).topk(2).values.mean(dim=1, keepdim=True)
        return torch.cat([prototypes, -self.config.handicap * seen_similarity], dim=1)

    def blend(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Blend the prototypes, and scale the penalties by 1 - `weights`."""
        prototypes = super().blend(rows[..., :-1], targets[..., :-1], weights)
        return torch.cat([prototypes, (1 - weights) * rows[..., -1:]], dim=2)
