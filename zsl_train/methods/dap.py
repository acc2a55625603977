"""Direct attribute prediction: a logistic classifier for each binary attribute.

Lampert, Nickisch and Harmeling 2009, Learning to Detect Unseen Object Classes by Between-Class
Attribute Transfer. Scores are sums of logits, since products of probabilities underflow.
"""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from typing_extensions import Self

from zsl_train.core.linalg import minimize_lbfgs
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, Positive

_LBFGS_ITERATIONS = 60


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Dap`."""

    SEARCH: ClassVar[list[Grid]] = [{"decay": (1e-3, 3e-2)}]
    scaling: base.Scaling = "range"
    decay: Positive = 1e-3


def find_varying_columns(rows: Tensor) -> Tensor:
    """Return whether each column has more than one value."""
    return rows.amax(0) > rows.amin(0)


def binarize_descriptions(descriptions: Tensor) -> tuple[Tensor, Tensor]:
    """Threshold each attribute at its mean, or at 0.5 if it is constant.

    Returns:
        The thresholds, (attributes,); and the 0/1 descriptions in float64, (classes, attributes).
    """
    thresholds = torch.where(find_varying_columns(descriptions), descriptions.mean(0), 0.5).float()
    return thresholds, (descriptions.float() > thresholds).double()


class AttributeMethod(Method):
    """A method whose embedding holds the evidence for each binary attribute."""

    similarity = "dot"
    rows_are_embeddings = False
    thresholds: Tensor

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the 0/1 descriptions."""
        return (self.scaled(descriptions) > self.thresholds).float()


class Dap(AttributeMethod):
    """Scores a class by the sum over its attributes of logit - logit(prior)."""

    config_type = Config
    config: Config
    mean: Tensor
    weights: Tensor
    bias: Tensor

    @classmethod
    def get_default_fold_count(cls, config: Config) -> int:
        """Return fewer folds than closed-form methods get, as each fit runs L-BFGS."""
        return 3

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit L2-regularised logistic regressions. A constant attribute gives no evidence."""
        thresholds, attributes = binarize_descriptions(base.scaled(data, config))
        features = ((data.features - data.mean) / data.deviation).float()
        targets = attributes.float()[data.labels]
        weights = features.new_zeros(features.shape[1], len(thresholds))
        bias = features.new_zeros(len(thresholds))

        def compute_loss() -> Tensor:
            logits = features @ weights + bias
            log_loss = binary_cross_entropy_with_logits(logits, targets, reduction="sum")
            return log_loss / len(features) + config.decay / 2 * weights.square().sum()

        minimize_lbfgs(compute_loss, [weights, bias], _LBFGS_ITERATIONS)
        priors = attributes.mean(0)
        is_varying = find_varying_columns(attributes)
        return cls.of(
            data,
            config,
            thresholds=thresholds,
            mean=data.mean,
            weights=is_varying * weights / data.deviation[:, None],
            bias=torch.where(is_varying, bias - priors.logit(), 0),
        )

    def embed(self, features: Tensor) -> Tensor:
        """Return each attribute's logit minus the logit of its prior."""
        return (features - self.mean) @ self.weights + self.bias
