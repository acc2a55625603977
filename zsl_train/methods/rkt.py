"""Relational knowledge transfer: sparse coding of descriptions, applied to the class means.

Wang et al. 2016, Relational Knowledge Transfer for Zero-Shot Learning. The lasso is solved by a
fixed number of ADMM steps rather than by coordinate descent, so that it unrolls into `entry`.
"""

import logging
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from zsl_train.core.linalg import add_ridge, sample_fixed_noise
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Count, Grid, Method, Positive

logger = logging.getLogger(__name__)
_OVER_RELAXATION = 1.7  # of ADMM


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Rkt`."""

    SEARCH: ClassVar[list[Grid]] = [{"penalty": (1e-2, 1e-3, 1e-4, 1e-5)}, *base.Config.SEARCH]
    scaling: base.Scaling = "range"
    rule: Literal["prototype", "regression"] = "prototype"
    penalty: Positive = 1e-3
    steps: Count = 60
    virtual: Count = 50  # the number of virtual samples per unseen class, for the regression rule
    sigma: Positive | None = None  # their deviation; by default the pooled within-class one
    ridge: Positive = 1.0  # of the regression, relative to the mean eigenvalue of X'X / 100


class LassoSolver(NamedTuple):
    """Minimises |a - w A|² / 2K + penalty |w|₁ over w, for a dictionary A with K columns.

    ADMM runs on a single state vector. The coefficients w are the state soft-thresholded, and the
    scaled dual variable is the remainder. Each step is linear in a, the state and the dual.
    """

    input_operator: Tensor
    state_operator: Tensor
    dual_operator: Tensor
    soft_threshold: Tensor

    @classmethod
    def create(cls, dictionary: Tensor, penalty: float) -> "LassoSolver":
        """Precompute the operators for `dictionary`, (atoms, K)."""
        gram = dictionary @ dictionary.T / dictionary.shape[1]
        rho = (penalty * gram.diagonal().mean()).sqrt() * 2 + 1e-12
        inverse = torch.linalg.inv(add_ridge(gram, rho))
        return cls(
            input_operator=_OVER_RELAXATION * dictionary.T @ inverse / dictionary.shape[1],
            state_operator=add_ridge(_OVER_RELAXATION * rho * inverse, 1 - _OVER_RELAXATION),
            dual_operator=add_ridge(-2 * _OVER_RELAXATION * rho * inverse, _OVER_RELAXATION),
            soft_threshold=penalty / rho,
        )

    def solve(self, targets: Tensor, step_count: int) -> Tensor:
        """Return the coefficients of `targets`, (rows, atoms), after `step_count` ADMM steps."""
        input_term = targets @ self.input_operator
        state = input_term
        lower_bound = -self.soft_threshold
        for _ in range(step_count):
            partial_sum = torch.addmm(input_term, state, self.state_operator)
            dual = state.clamp(lower_bound, self.soft_threshold)
            state = torch.addmm(partial_sum, dual, self.dual_operator)
        return state - state.clamp(lower_bound, self.soft_threshold)


def compute_pooled_deviation(data: FitData) -> Tensor:
    """Return each feature's pooled within-class standard deviation."""
    return (data.counts @ data.variances / data.counts.sum()).sqrt()


def _fit_regression(
    data: FitData,
    config: Config,
    unseen_means: Tensor,
    seen_descriptions: Tensor,
    unseen_descriptions: Tensor,
) -> dict[str, Tensor]:
    """Regress descriptions on the real samples and on virtual ones around `unseen_means`.

    `unseen_means` are relative to `data.mean`.
    """
    seen_means = data.means - data.mean
    noise = sample_fixed_noise((config.virtual, seen_means.shape[1]), data.seed, seen_means)
    deviation = config.sigma or compute_pooled_deviation(data)
    virtual_features = (unseen_means[:, None] + noise * deviation).flatten(0, 1)
    virtual_targets = unseen_descriptions.repeat_interleave(config.virtual, dim=0)
    sample_count = data.counts.sum() + len(virtual_features)
    mean_shift = virtual_features.sum(0) / sample_count
    center = (data.counts @ seen_descriptions + virtual_targets.sum(0)) / sample_count
    gram = (
        data.compute_scatter(centered=True)
        + virtual_features.T @ virtual_features
        - sample_count * mean_shift.outer(mean_shift)
    )
    cross_product = (
        (data.counts[:, None] * seen_means).T @ seen_descriptions
        + virtual_features.T @ virtual_targets
        - sample_count * mean_shift.outer(center)
    )
    ridge = config.ridge * gram.diagonal().mean() / 100 + 1e-12
    projection = torch.linalg.solve(add_ridge(gram, ridge), cross_product)
    return {"mean": data.mean + mean_shift, "projection": projection, "center": center}


class Rkt(Method):
    """The nearest class mean (`rule=prototype`), or the nearest description (`rule=regression`)."""

    config_type = Config
    similarity = "euclidean"
    STORED_KEYS = {
        **Method.STORED_KEYS,
        "class_means": "means",
        "input_operator": "drive",
        "state_operator": "keep",
        "dual_operator": "push",
        "soft_threshold": "limit",
        "center": "centre",
    }
    config: Config
    mean: Tensor
    # The prototype rule.
    class_means: Tensor
    input_operator: Tensor
    state_operator: Tensor
    dual_operator: Tensor
    soft_threshold: Tensor
    # The regression rule.
    projection: Tensor
    center: Tensor  # of the scaled descriptions

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Prepare the lasso over the seen descriptions, and fit the regression rule if set."""
        seen_descriptions = base.scaled(data, config)
        unseen_descriptions = base.scaled(data, config, data.unseen_descriptions)
        solver = LassoSolver.create(seen_descriptions, config.penalty)
        coefficients = solver.solve(unseen_descriptions, config.steps)
        is_final_fit = not len(data.fold.validation_indices)
        if is_final_fit and not coefficients.any(dim=1).all():
            logger.warning("RKT relates an unseen class to no seen one. Lower `--set penalty=`.")
        # Centred, as the coefficients need not sum to 1 and the features' origin is arbitrary.
        class_means = data.means - data.mean
        if config.rule == "regression":
            tensors = _fit_regression(
                data, config, coefficients @ class_means, seen_descriptions, unseen_descriptions
            )
            return cls.of(data, config, **tensors)
        return cls.of(
            data,
            config,
            mean=data.mean,
            class_means=class_means,
            seen_rows=class_means,
            **solver._asdict(),
        )

    def embed(self, features: Tensor) -> Tensor:
        """Return the centred features, which the regression rule maps to description space."""
        centered = features - self.mean
        return centered if self.config.rule == "prototype" else centered @ self.projection

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the predicted class means, or for the regression rule the centred descriptions."""
        scaled = self.scaled(descriptions)
        if self.config.rule == "regression":
            return scaled - self.center
        solver = LassoSolver(
            input_operator=self.input_operator,
            state_operator=self.state_operator,
            dual_operator=self.dual_operator,
            soft_threshold=self.soft_threshold,
        )
        return solver.solve(scaled, self.config.steps) @ self.class_means
