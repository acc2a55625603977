"""A closed-form bilinear model.

Romera-Paredes and Torr 2015, An Embarrassingly Simple Approach to Zero-Shot Learning.
"""

from typing import ClassVar, Literal

from torch import Tensor
from typing_extensions import Self

from zsl_train.core.linalg import compute_row_spectrum
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, Positive


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Eszsl`."""

    SEARCH: ClassVar[list[Grid]] = [
        {"alpha": [10.0**k for k in range(-3, 6)], "beta": [10.0**k for k in range(-3, 4)]},
        *base.Config.SEARCH,
    ]
    select: Literal["h", "zsl"] = "zsl"  # H is nearly flat over the grid, so noise would decide
    alpha: Positive = 1000.0
    beta: Positive = 0.1


def solve_bilinear_factors(data: FitData, config: Config) -> tuple[Tensor, Tensor]:
    """Return L and R with L R' = V = (X'X + αI)⁻¹ X'Y A (A'A + βI)⁻¹.

    X is the features, Y the one-hot labels and A the seen descriptions. L and R have rank(A)
    columns, so they are narrower than V.
    """
    feature_eigenvalues, feature_basis = data.compute_spectrum(centered=False)

    def decompose_descriptions() -> tuple[Tensor, Tensor, Tensor]:
        descriptions = base.scaled(data, config)
        eigenvalues, basis = compute_row_spectrum(descriptions)
        return eigenvalues, basis, (data.sums @ feature_basis).T @ (descriptions @ basis)

    scaling_key = base.get_scaling_key(config)
    description_eigenvalues, description_basis, cross_product = data.get_or_compute(
        ("eszsl", scaling_key), decompose_descriptions
    )
    feature_factor = data.get_or_compute(
        ("eszsl", scaling_key, config.alpha),
        lambda: feature_basis @ (cross_product / (feature_eigenvalues[:, None] + config.alpha)),
    )
    return feature_factor, description_basis / (description_eigenvalues + config.beta)


class Eszsl(Method):
    """Scores features x against a description a by x V a', with V stored as two factors."""

    config_type = Config
    similarity = "dot"
    rows_are_embeddings = False
    STORED_KEYS = {**Method.STORED_KEYS, "feature_factor": "left", "description_factor": "right"}
    config: Config
    feature_factor: Tensor
    description_factor: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Minimise |X V A' - Y|² + α |V A'|² + β |X V|² + αβ |V|²."""
        feature_factor, description_factor = solve_bilinear_factors(data, config)
        return cls.of(
            data, config, feature_factor=feature_factor, description_factor=description_factor
        )

    def embed(self, features: Tensor) -> Tensor:
        """Return x L."""
        return features @ self.feature_factor

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return a R."""
        return self.scaled(descriptions) @ self.description_factor
