"""Dual mapping paths, inductive: move the class prototypes onto the mapped data, and refit.

Li et al. 2017, Zero-Shot Recognition using Dual Visual-Semantic Mapping Paths. The steps are the
paper's; the formulas and constants are zsl's. `zsl_train.analysis.transduction` has the
transductive step.
"""

from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import Self

from zsl_train.core.linalg import add_ridge, solve_forward_ridge
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, Positive
from zsl_train.methods.ridge import center_descriptions

_COEFFICIENT_RIDGE = 1e-4  # η
_MAX_NEIGHBORS = 100
_PROTOTYPE_CHUNK_SIZE = 64


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Dmap`."""

    SEARCH: ClassVar[list[Grid]] = [
        {"ridge": (0.01, 0.1, 1.0, 10.0, 100.0), "rounds": range(6)},
        *base.Config.SEARCH,
    ]
    ridge: Positive = 1.0
    rounds: Annotated[int, Meta(ge=0)] = 0


def compute_neighbor_means(prototypes: Tensor, points: Tensor, k: int) -> Tensor:
    """Return, for each prototype, the mean of the `k` points most cosine-similar to it."""
    directions = normalize(points).T
    means = []
    for chunk in prototypes.split(_PROTOTYPE_CHUNK_SIZE):
        neighbors = (chunk @ directions).topk(k).indices
        means.append(points[neighbors].mean(1))
    return torch.cat(means)


def compute_coefficient_map(rows: Tensor) -> Tensor:
    """Return R' (R R' + ηI)⁻¹, which maps a vector to its ridge coefficients over `rows`."""
    return torch.linalg.solve(add_ridge(rows @ rows.T, _COEFFICIENT_RIDGE), rows).T


def _refine_prototypes(data: FitData, config: Config, rounds: int) -> tuple[Tensor, Tensor]:
    """Return the prototypes B and the map W after `rounds` rounds, each of which is cached."""

    def compute_round() -> tuple[Tensor, Tensor]:
        if rounds == 0:
            _, prototypes = center_descriptions(data, config)
        else:
            previous_prototypes, projection = _refine_prototypes(data, config, rounds - 1)
            mapped = (data.features - data.mean.float()) @ projection.float()
            neighbor_count = int(data.counts.median().clamp(2, _MAX_NEIGHBORS))
            prototypes = compute_neighbor_means(
                previous_prototypes.float(), mapped, neighbor_count
            ).double()
        return prototypes, solve_forward_ridge(data, prototypes, config.ridge)

    cache_key = ("dmap", base.get_scaling_key(config), config.ridge, rounds)
    return data.get_or_compute(cache_key, compute_round)


class Dmap(Method):
    """Forward ridge regression onto refined prototypes, scored by cosine similarity."""

    config_type = Config
    STORED_KEYS = {**Method.STORED_KEYS, "center": "centre", "coefficient_map": "mix"}
    config: Config
    mean: Tensor
    center: Tensor  # of the scaled descriptions
    projection: Tensor
    coefficient_map: Tensor  # from a centred description to coefficients over the seen classes
    prototypes: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Alternate ridge regression and prototype refinement, on unit-length features."""
        center, centered_descriptions = center_descriptions(data, config)
        prototypes, projection = _refine_prototypes(data.normalized, config, config.rounds)
        return cls.of(
            data,
            config,
            mean=data.normalized.mean,
            center=center,
            projection=projection,
            coefficient_map=compute_coefficient_map(centered_descriptions),
            prototypes=prototypes,
            seen_rows=normalize(prototypes),
        )

    def embed(self, features: Tensor) -> Tensor:
        """Map features to unit vectors in description space."""
        return normalize((normalize(features) - self.mean) @ self.projection)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Combine the refined prototypes as the seen descriptions combine to `descriptions`."""
        coefficients = (self.scaled(descriptions) - self.center) @ self.coefficient_map
        return normalize(coefficients @ self.prototypes)
