"""The default for sensor tables: an ensemble of naive Bayes classifiers for each attribute.

Each member reads one view of a row's deviations from normal operation: raw or decorrelated, and
signed or as magnitudes, since a description rarely says whether a reading rises or falls. Votes are
bounded, because an unseen fault makes some members confidently wrong. No setting is searched: a
plant has too few faults to select among views. Seen classes are Gaussians fitted to their own rows.
"""

from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import Self

from zsl_runtime.errors import InputError
from zsl_train.core.linalg import add_ridge, compute_squared_distances
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, Positive
from zsl_train.methods.dap import binarize_descriptions, find_varying_columns
from zsl_train.methods.fdat import QuadraticForm, fit_naive_bayes

MAX_SENSORS = 256
_NORMAL_FRACTION = 0.4  # of the rows, those nearest the centre, that count as normal operation
_MAX_NORMAL_OPERATION_ROWS = 50_000
_VIEW_COUNT = 4
_COVARIANCE_RIDGE = 0.02
_VARIANCE_SMOOTHING = 1e-3


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Sensor`."""

    SEARCH: ClassVar[list[Grid]] = []
    scaling: base.Scaling = "range"
    select: Literal["h", "zsl"] = "zsl"
    doubt: Positive = 20.0  # the logit at which an attribute's vote approaches its bound


def _estimate_normal_operation(data: FitData) -> tuple[Tensor, Tensor, Tensor]:
    """Return the centre and standard deviation of normal operation, and its ZCA whitening matrix.

    No normal class is needed: most faults do not affect most sensors.
    """
    center = data.means.quantile(0.5, dim=0)
    deviation = data.variances.quantile(0.25, dim=0).sqrt().maximum(1e-3 * data.deviation)
    stride = len(data.labels) // _MAX_NORMAL_OPERATION_ROWS + 1
    standardized = (data.features[::stride] - center) / deviation
    mean_squares = standardized.square().mean(1)
    normal_rows = standardized[mean_squares <= mean_squares.quantile(_NORMAL_FRACTION)]
    covariance = add_ridge(normal_rows.T @ normal_rows / len(normal_rows), _COVARIANCE_RIDGE)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    return center, deviation, eigenvectors / eigenvalues.sqrt() @ eigenvectors.T


def _compute_views(standardized: Tensor, whitening: Tensor) -> Tensor:
    """Return the raw and whitened deviations, then the log magnitudes of both, concatenated."""
    signed = torch.cat([standardized, standardized @ whitening], dim=1)
    return torch.cat([signed, (signed.square() / 4).log1p()], dim=1)


def _select_view(views: FitData, view_index: int) -> FitData:
    return views.map_features(lambda features: features.chunk(_VIEW_COUNT, 1)[view_index])


def _fit_ensemble(views: FitData, attributes: Tensor) -> QuadraticForm:
    """Return each view's naive Bayes logits, as the blocks of one quadratic form."""
    forms = [
        fit_naive_bayes(_select_view(views, view_index), attributes, _VARIANCE_SMOOTHING)
        for view_index in range(_VIEW_COUNT)
    ]
    return QuadraticForm(
        quadratic=torch.block_diag(*(form.quadratic for form in forms)),
        linear=torch.block_diag(*(form.linear for form in forms)),
        bias=torch.cat([form.bias for form in forms]),
    )


def _apply_symlog(values: Tensor) -> Tensor:
    """Compress heavy tails, which no Gaussian fits: linear near 0 and logarithmic far from it."""
    return values.sign() * (values.abs() / 3).log1p() * 3


def _fit_gaussians(data: FitData) -> dict[str, Tensor]:
    """Fit a Gaussian to each seen class, then one to all samples.

    Each log density is -|x F - offset|² / 2 + log_normalizer, up to a common constant, where F is
    the Cholesky factor of the precision matrix. The factors and the offsets are concatenated.
    """
    features = data.features.double()
    feature_dim = features.shape[1]
    groups = [features[data.labels == label] for label in range(len(data.counts))]
    groups.append(features)
    # A small class's covariance is poorly estimated, so it is shrunk towards the pooled one.
    pooled_covariance = data.within_scatter / len(features)
    covariances = torch.stack(
        [
            (len(group) * group.T.cov(correction=0) + feature_dim * pooled_covariance)
            / (len(group) + feature_dim)
            for group in groups
        ]
    )
    factors = torch.linalg.cholesky(torch.linalg.inv(add_ridge(covariances, _COVARIANCE_RIDGE)))
    means = torch.stack([group.mean(0) for group in groups])
    return {
        "precision_factors": factors.transpose(0, 1).flatten(1),
        "offsets": (means[:, None] @ factors).flatten(),
        "log_normalizers": factors.diagonal(dim1=1, dim2=2).log().sum(1),
    }


class Sensor(Method):
    """Attribute votes for the unseen classes, and Gaussian likelihood ratios for the seen ones.

    An embedding is the attributes' votes, then the seen classes' scores. A row is a description as
    ±1, then a one-hot code that selects a seen class's score.
    """

    config_type = Config
    similarity = "euclidean"
    STORED_KEYS = {
        **Method.STORED_KEYS,
        "center": "centre",
        "is_varying": "varies",
        "precision_factors": "factors",
        "log_normalizers": "heights",
    }
    config: Config
    center: Tensor
    deviation: Tensor
    whitening: Tensor
    thresholds: Tensor
    is_varying: Tensor  # 1 for an attribute that varies among the seen classes, else 0
    # The ensemble.
    quadratic: Tensor
    linear: Tensor
    bias: Tensor
    # The Gaussians.
    precision_factors: Tensor
    offsets: Tensor
    log_normalizers: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit the ensemble and the Gaussians, or raise InputError for too many columns."""
        if data.means.shape[1] > MAX_SENSORS:
            raise InputError(
                f"The sensor method takes at most {MAX_SENSORS} columns. Use prototype."
            )
        center, deviation, whitening = _estimate_normal_operation(data)
        standardized = data.map_features(lambda features: (features - center) / deviation)
        views = standardized.map_features(lambda features: _compute_views(features, whitening))
        thresholds, attributes = binarize_descriptions(base.scaled(data, config))
        one_hot_codes = torch.eye(len(attributes)).to(attributes)
        return cls.of(
            data,
            config,
            center=center,
            deviation=deviation,
            whitening=whitening,
            thresholds=thresholds,
            is_varying=find_varying_columns(attributes).float(),
            seen_rows=torch.cat([2 * attributes - 1, one_hot_codes], dim=1),
            **_fit_ensemble(views, attributes)._asdict(),
            **_fit_gaussians(standardized.map_features(_apply_symlog)),
        )

    def embed(self, features: Tensor) -> Tensor:
        """Return the attributes' votes in [-1, 1], then the seen classes' log likelihood ratios."""
        standardized = ((features - self.center) / self.deviation).clamp(-1e9, 1e9)
        views = _compute_views(standardized, self.whitening)
        logits = views.square() @ self.quadratic + views @ self.linear + self.bias
        votes = torch.tanh(logits / self.config.doubt).unflatten(1, (_VIEW_COUNT, -1)).mean(1)
        residuals = torch.addmm(-self.offsets, _apply_symlog(standardized), self.precision_factors)
        residuals = residuals.unflatten(1, (len(self.log_normalizers), -1))
        log_densities = self.log_normalizers - residuals.square().sum(2) / 2
        log_ratios = _apply_symlog(log_densities[:, :-1] - log_densities[:, -1:])
        return torch.cat([votes * self.is_varying, log_ratios], dim=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the descriptions as ±1, with zeros in place of the one-hot code."""
        signs = (self.scaled(descriptions) > self.thresholds).float() * 2 - 1
        seen_count = len(self.log_normalizers) - 1
        return pad(signs * self.is_varying, (0, seen_count))

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return a seen class's log likelihood ratio, or minus the votes' mean squared error."""
        attribute_count = len(self.is_varying)
        distances = compute_squared_distances(
            embeddings[:, :attribute_count], bank[:, :attribute_count]
        )
        log_ratios = embeddings[:, attribute_count:] @ bank[:, attribute_count:].T
        return torch.where(seen, log_ratios, -distances / attribute_count)
