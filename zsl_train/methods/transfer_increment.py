"""Transfer increment: extend a trained attribute regressor to new classes with virtual samples.

Feng and Zhao 2021, Transfer Increment for Generalized Zero-Shot Learning. Features are centred
and scaled to a root mean square norm of 1, and γ is calibrated as for every other method.

The `increment` setting names one of the paper's three variants. CLM refits ridge regression on the
real and virtual samples. IWM reaches the same solution by updating the normal equations. IOM makes
online passive-aggressive updates.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import Self

from zsl_runtime.errors import InputError
from zsl_train.core.linalg import add_ridge, sample_fixed_noise
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Count, Grid, Method, NonNegative, Positive
from zsl_train.methods.rkt import compute_pooled_deviation

_EPSILON = 0.1  # the residual that a passive-aggressive update tolerates
_ONLINE_EPOCHS = 5
_MAX_ONLINE_STEPS = 50_000


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `TransferIncrement`."""

    SEARCH: ClassVar[list[Grid]] = [
        {"beta": (0.01, 0.1, 1.0, 10.0)},
        {"alpha": (0.01, 0.1, 1.0, 10.0)},
        {"virtual": (10, 50, 200)},
        {"spread": (0.3, 1.0)},
        {"ridge": (0.001, 0.03, 1.0)},
        {"aggressiveness": (0.01, 0.1, 1.0)},
    ]
    scaling: base.Scaling = "range"
    increment: Literal["iwm", "clm", "iom"] = "iwm"
    alpha: NonNegative = 0.1
    beta: NonNegative = 0.1
    virtual: Count = 50  # the number of virtual samples per new class
    spread: Positive = 1.0  # their standard deviation, relative to the pooled within-class one
    ridge: Positive = 0.03  # of CLM and IWM
    aggressiveness: Positive = 0.1  # IOM's C


def solve_transfer_weights(
    seen_descriptions: Tensor,
    unseen_descriptions: Tensor,
    class_means: Tensor,
    *,
    alpha: float,
    beta: float,
    step_count: int = 300,
) -> Tensor:
    """Minimise |W A_s - A_u|² + α |avg(W M) - avg(M)|² + β |W|₁ by FISTA.

    A_s and A_u are the seen and unseen descriptions, M is the seen `class_means`, and avg is the
    mean of the rows.

    Returns:
        W, (unseen classes, seen classes).
    """
    unseen_count = len(unseen_descriptions)
    if unseen_count <= 1:
        alpha = 0  # this term would move a single class to the centre
    description_gram = seen_descriptions @ seen_descriptions.T
    mean_gram = alpha / max(unseen_count, 1) * class_means @ class_means.T
    cross_product = unseen_descriptions @ seen_descriptions.T
    step_size = 0.5 / (
        torch.linalg.matrix_norm(description_gram, 2)
        + torch.linalg.matrix_norm(mean_gram, 2)
        + 1e-12
    )
    weights = torch.zeros_like(cross_product)
    extrapolated = weights
    for step in range(step_count):
        mean_term = (extrapolated.mean(0) - 1 / len(seen_descriptions)) @ mean_gram
        gradient = 2 * (extrapolated @ description_gram - cross_product + mean_term)
        updated = extrapolated - step_size * gradient
        previous_weights = weights
        weights = updated - updated.clamp(-step_size * beta, step_size * beta)
        extrapolated = weights + step / (step + 3) * (weights - previous_weights)
    return weights


def update_passive_aggressive(
    regressor: Tensor, inputs: Tensor, targets: Tensor, aggressiveness: float
) -> Tensor:
    """Return `regressor` after one passive-aggressive (PA-I) step for each row of `inputs`.

    A step reduces each residual to ε, unless that takes a step size above `aggressiveness`.
    """
    regressor = regressor.clone()
    for row, target, squared_norm in zip(inputs, targets, inputs.square().sum(1), strict=True):
        residual = target - row @ regressor
        excess = residual - residual.clamp(-_EPSILON, _EPSILON)
        regressor.addr_(row, (excess / squared_norm).clamp(-aggressiveness, aggressiveness))
    return regressor


def _append_ones(rows: Tensor) -> Tensor:
    """Append the constant input that the regressor's last row, its bias, multiplies."""
    return pad(rows, (0, 1), value=1)


def _get_real_samples(
    data: FitData, feature_norm: Tensor, descriptions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the regressor's inputs and targets for the training samples."""
    return _append_ones((data.features - data.mean) / feature_norm), descriptions[data.labels]


def _fit_online_regressor(
    data: FitData, feature_norm: Tensor, descriptions: Tensor, aggressiveness: float
) -> Tensor:
    """Return IOM's regressor after shuffled passes over the training samples, in float32."""
    inputs, targets = _get_real_samples(data, feature_norm, descriptions)
    rng = np.random.default_rng(data.seed)
    permutations = [rng.permutation(len(inputs)) for _ in range(_ONLINE_EPOCHS)]
    order = torch.from_numpy(np.concatenate(permutations)[:_MAX_ONLINE_STEPS])
    regressor = inputs.new_zeros(inputs.shape[1], descriptions.shape[1]).float()
    return update_passive_aggressive(
        regressor, inputs.float()[order], targets.float()[order], aggressiveness
    )


class TransferIncrement(Method):
    """Linear regression to descriptions, which changes with the list of unseen classes."""

    config_type = Config
    similarity = "euclidean"
    STORED_KEYS = {
        **Method.STORED_KEYS,
        "feature_norm": "length",
        "exact_seen_descriptions": "exact_seen",
        "exact_class_means": "exact_means",
    }
    config: Config
    mean: Tensor
    feature_norm: Tensor
    regressor: Tensor  # (feature_dim + 1, description_dim); the last row is the bias
    exact_seen_descriptions: Tensor
    exact_class_means: Tensor
    exact_deviation: Tensor
    exact_base: Tensor  # before any new class: IWM's X'T, or IOM's regressor
    exact_gram: Tensor  # before any new class: IWM's X'X + λI
    seed: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit to the real samples, then add virtual samples of the unseen classes."""
        feature_norm = data.deviation.norm()
        descriptions = base.scaled(data, config)
        class_means = (data.means - data.mean) / feature_norm
        tensors = {
            "feature_norm": feature_norm,
            "mean": data.mean,
            "seed": torch.tensor(data.seed),
            "exact_seen_descriptions": descriptions,
            "exact_class_means": class_means,
            "exact_deviation": compute_pooled_deviation(data) / feature_norm,
        }
        if config.increment == "iom":
            tensors["exact_base"] = data.get_or_compute(
                ("iom", base.get_scaling_key(config), config.aggressiveness),
                lambda: _fit_online_regressor(
                    data, feature_norm, descriptions, config.aggressiveness
                ),
            ).double()
        elif config.increment == "iwm":
            scatter = data.compute_scatter(centered=True) / feature_norm**2
            gram = torch.block_diag(scatter, data.counts.sum())
            class_sums = _append_ones(class_means) * data.counts[:, None]
            tensors["exact_gram"] = add_ridge(gram, config.ridge)
            tensors["exact_base"] = class_sums.T @ descriptions
        method = cls.of(data, config, **tensors)
        if config.increment != "clm":
            return method.update_unseen_classes(data.unseen_descriptions)
        real_inputs, real_targets = _get_real_samples(data, feature_norm, descriptions)
        virtual_inputs, virtual_targets = method._generate_virtual_samples(data.unseen_descriptions)
        inputs = torch.cat([real_inputs, virtual_inputs])
        targets = torch.cat([real_targets, virtual_targets])
        gram = add_ridge(inputs.T @ inputs, config.ridge)
        return method._replace_regressor(torch.linalg.solve(gram, inputs.T @ targets))

    def _replace_regressor(self, regressor: Tensor) -> Self:
        """Return a copy of this method that has `regressor`."""
        return type(self)(self.config, self.sources, self.state_dict() | {"regressor": regressor})

    def _generate_virtual_samples(self, descriptions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the regressor's inputs and targets for the classes of raw `descriptions`."""
        config = self.config
        class_means = self.exact_class_means
        scaled = self.scaled(descriptions).double()
        weights = solve_transfer_weights(
            self.exact_seen_descriptions, scaled, class_means, alpha=config.alpha, beta=config.beta
        )
        noise_shape = (len(scaled), config.virtual, class_means.shape[1])
        noise = sample_fixed_noise(noise_shape, int(self.seed), class_means)
        features = (weights @ class_means)[:, None] + noise * config.spread * self.exact_deviation
        return _append_ones(features.flatten(0, 1)), scaled.repeat_interleave(config.virtual, dim=0)

    def update_unseen_classes(self, unseen_descriptions: Tensor) -> Self:
        """Replay every new class from the base state, so the order of additions does not matter.

        Raises:
            InputError: The increment is CLM, which needs the training samples.
        """
        if self.config.increment == "clm":
            raise InputError("CLM refits on the real samples. Train again, or use increment=iwm.")
        inputs, targets = self._generate_virtual_samples(unseen_descriptions)
        if self.config.increment == "iwm":
            gram = self.exact_gram + inputs.T @ inputs
            cross_product = self.exact_base + inputs.T @ targets
            return self._replace_regressor(torch.linalg.solve(gram, cross_product))
        order = torch.from_numpy(np.random.default_rng(int(self.seed)).permutation(len(inputs)))
        regressor = update_passive_aggressive(
            self.exact_base, inputs[order], targets[order], self.config.aggressiveness
        )
        return self._replace_regressor(regressor)

    def embed(self, features: Tensor) -> Tensor:
        """Return the predicted descriptions."""
        scaled = (features - self.mean) / self.feature_norm
        return scaled @ self.regressor[:-1] + self.regressor[-1]

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the scaled descriptions."""
        return self.scaled(descriptions)
