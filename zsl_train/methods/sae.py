"""The semantic autoencoder: a linear encoder whose transpose must reconstruct the features.

Kodirov, Xiang and Gong 2017, Semantic Autoencoder for Zero-Shot Learning. Unlike in the authors'
code, nothing is normalised across test samples or test classes.
"""

from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import Self

from zsl_train.core.linalg import RANK_TOLERANCE, compute_row_spectrum
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, Positive


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Sae`."""

    SEARCH: ClassVar[list[Grid]] = [
        {"direction": ("decoder", "encoder"), "weight": [2.0**k for k in range(-8, 21)]},
        *base.Config.SEARCH,
    ]
    direction: Literal["decoder", "encoder"] = "decoder"
    weight: Positive = 0.25  # λ, of the encoding error relative to the reconstruction error
    reconstruct: bool = True
    unit_columns: bool = False


class SylvesterSolver:
    """Minimises |X - T W'|² + λ |X W - T|² for any λ, from one decomposition.

    X is the features and T is `targets[labels]`. W solves λ X'X W + W T'T = (1 + λ) X'T; where that
    equation is singular, W is its minimum-norm solution.
    """

    def __init__(self, data: FitData, targets: Tensor) -> None:
        eigenvalues, eigenvectors = data.compute_spectrum(centered=False)
        is_nonzero = eigenvalues > RANK_TOLERANCE * eigenvalues[-1]
        self._feature_eigenvalues = eigenvalues[is_nonzero, None]
        self._feature_basis = eigenvectors[:, is_nonzero]
        self._target_eigenvalues, self._target_basis = compute_row_spectrum(
            data.counts.sqrt()[:, None] * targets
        )
        self._cross_product = (data.sums @ self._feature_basis).T @ (targets @ self._target_basis)

    def solve(self, weight: float | None) -> Tensor:
        """Return W, (feature_dim, target_dim), for λ = `weight`.

        None drops the reconstruction term, as λ → ∞ does.
        """
        if weight is None:
            scale = 1 / self._feature_eigenvalues
        else:
            scale = (1 + weight) / (weight * self._feature_eigenvalues + self._target_eigenvalues)
        return torch.linalg.multi_dot(
            [self._feature_basis, self._cross_product * scale, self._target_basis.T]
        )


class Sae(Method):
    """Cosine similarity in feature space (decoder) or in description space (encoder)."""

    config_type = Config
    config: Config
    projection: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Solve the Sylvester equation on unit-length features."""
        solver = data.get_or_compute(
            ("sylvester", base.get_scaling_key(config)),
            lambda: SylvesterSolver(data.normalized, base.scaled(data, config)),
        )
        projection = solver.solve(config.weight if config.reconstruct else None)
        if config.unit_columns:
            projection = normalize(projection, dim=0)
        return cls.of(data, config, projection=projection)

    def embed(self, features: Tensor) -> Tensor:
        """Return x W for the encoder, or x for the decoder, at unit length."""
        if self.config.direction == "encoder":
            features = features @ self.projection
        return normalize(features)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return a for the encoder, or a W' for the decoder, at unit length."""
        rows = self.scaled(descriptions)
        if self.config.direction == "decoder":
            rows = rows @ self.projection.T
        return normalize(rows)
