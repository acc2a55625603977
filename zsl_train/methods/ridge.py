"""Ridge regression from features to descriptions or, with less hubness, the other way.

Shigeto et al. 2015, Ridge Regression, Hubness, and Zero-Shot Learning.
"""

from typing import ClassVar, Literal

from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import Self

from zsl_train.core.linalg import compute_row_spectrum, solve_forward_ridge
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, Positive


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Ridge`."""

    SEARCH: ClassVar[list[Grid]] = [
        {"ridge": [10 ** (k / 2) for k in range(-6, 11)], "metric": ("cosine", "euclidean")},
        *base.Config.SEARCH,
    ]
    direction: Literal["reverse", "forward"] = "reverse"
    metric: Literal["cosine", "euclidean"] = "cosine"
    ridge: Positive = 1.0


def center_descriptions(data: FitData, config: base.Config) -> tuple[Tensor, Tensor]:
    """Return the samples' mean scaled description, and the seen descriptions minus that mean."""
    descriptions = base.scaled(data, config)
    center = data.counts @ descriptions / data.counts.sum()
    return center, descriptions - center


def solve_reverse_ridge(data: FitData, config: Config) -> Tensor:
    """Return R = (T'T + λI)⁻¹ T'X, for each sample's centred description T and features X."""

    def decompose_descriptions() -> tuple[Tensor, Tensor, Tensor]:
        _, descriptions = center_descriptions(data, config)
        eigenvalues, eigenvectors = compute_row_spectrum(data.counts.sqrt()[:, None] * descriptions)
        return eigenvalues, eigenvectors, (descriptions @ eigenvectors).T @ data.sums

    eigenvalues, eigenvectors, cross_product = data.get_or_compute(
        ("reverse", base.get_scaling_key(config)), decompose_descriptions
    )
    return eigenvectors / (eigenvalues + config.ridge) @ cross_product


class Ridge(Method):
    """Nearest-neighbour search in description space (forward) or in feature space (reverse)."""

    config_type = Config
    STORED_KEYS = {**Method.STORED_KEYS, "center": "centre"}
    config: Config
    mean: Tensor
    center: Tensor  # of the scaled descriptions
    projection: Tensor

    @property
    def similarity(self) -> str:  # type: ignore[override]
        """The `metric` setting."""
        return self.config.metric

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Solve the regression in `config.direction`, on centred features and descriptions."""
        center, descriptions = center_descriptions(data, config)
        if config.direction == "forward":
            projection = solve_forward_ridge(data, descriptions, config.ridge)
        else:
            projection = solve_reverse_ridge(data, config)
        return cls.of(data, config, mean=data.mean, center=center, projection=projection)

    def _project_rows(self, rows: Tensor, direction: Literal["reverse", "forward"]) -> Tensor:
        """Apply the projection if it was fitted in `direction`, and normalise for cosine."""
        if self.config.direction == direction:
            rows = rows @ self.projection
        return normalize(rows) if self.config.metric == "cosine" else rows

    def embed(self, features: Tensor) -> Tensor:
        """Return the centred features, projected if the direction is forward."""
        return self._project_rows(features - self.mean, "forward")

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the centred descriptions, projected if the direction is reverse."""
        return self._project_rows(self.scaled(descriptions) - self.center, "reverse")
