"""Fault signatures: which sensors deviate from normal operation, whatever the fault's size.

A signature is the unit vector of a row's log magnitudes. An unseen class's signature is a ridge
regression of the seen ones on their descriptions, and bounded naive Bayes votes on each attribute
add the deviations' directions. A seen class adds its own Student's t likelihood.

No score is a ratio to the other classes, and the baseline is the same in every fold. A score
therefore means the same in a fold as in the final fit, so γ and the novelty thresholds carry over.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from typing_extensions import Self

from zsl_runtime.bundle.monitor_spec import MAX_SENSORS, BaselineSpec
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.windows import ENERGY_SCALE, MAX_DEVIATION
from zsl_train.core.linalg import add_ridge, compute_squared_distances
from zsl_train.data.baseline import find_central_rows, fit_pooled_baseline
from zsl_train.data.monitoring import MonitoredDataset
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, NonNegative, Positive
from zsl_train.methods.dap import binarize_descriptions, find_varying_columns
from zsl_train.methods.fdat import QuadraticForm, fit_naive_bayes

_NOISE_FLOOR = 0.003  # of a mean squared magnitude; a signature of noise is shorter than 1
_VOTE_SMOOTHING = 1e-3
_VOTE_SCALE = 0.3  # for each feature, the logit at which a vote approaches its bound
_VARIANCE_FLOOR = 0.01
_SEEN_COSINE_WEIGHT = 2
_LEVELING_FRACTION = 0.5  # of a seen class's mean score on its own samples, which is subtracted


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Signature`. None is searched: a plant has too few faults for that."""

    SEARCH: ClassVar[list[Grid]] = []
    scaling: base.Scaling = "range"
    select: Literal["h", "zsl"] = "zsl"
    ridge: Positive = 0.2  # relative to the mean squared norm of the descriptions
    vote_weight: NonNegative = 0.5


def _get_baseline(data: FitData) -> tuple[BaselineSpec, int]:
    """Return the model of normal operation, and the number of signed features."""
    if isinstance(data.dataset, MonitoredDataset):
        return data.dataset.monitor.baseline, data.dataset.monitor.level_dim
    rows = data.features.cpu().numpy()
    if rows.shape[1] > MAX_SENSORS:
        raise InputError(
            f"The signature method takes at most {MAX_SENSORS} columns. Use prototype."
        )
    labels = data.labels.cpu().numpy()
    return fit_pooled_baseline(rows, labels, find_central_rows(rows, labels)), rows.shape[1]


def _fit_projection(data: FitData) -> tuple[Tensor, Tensor]:
    """Return the centre of the signed features, and the matrix that whitens them."""
    baseline, level_dim = _get_baseline(data)
    band_count = level_dim - len(baseline.center)
    whitening = np.array(baseline.whitening) / np.array(baseline.scale)[:, None]
    projection = torch.block_diag(torch.from_numpy(whitening), torch.eye(band_count))
    center = torch.tensor(baseline.center + [0.0] * band_count)
    return center.to(data.device), projection.float().to(data.device)


def _compute_views(features: Tensor, center: Tensor, projection: Tensor) -> Tensor:
    """Return the compressed signed levels, then the log magnitudes of all features."""
    level_dim = len(center)
    levels = ((features[:, :level_dim] - center) @ projection).clamp(-MAX_DEVIATION, MAX_DEVIATION)
    views = [levels.asinh(), (levels * levels / ENERGY_SCALE + 1).log()]
    if features.shape[1] > level_dim:
        views.append(features[:, level_dim:])
    return torch.cat(views, dim=1)


def _compute_signatures(magnitudes: Tensor) -> Tensor:
    squared_norms = (magnitudes * magnitudes).sum(1, keepdim=True)
    return magnitudes / (squared_norms + _NOISE_FLOOR * magnitudes.shape[1]).sqrt()


def _fit_votes(views: FitData, attributes: Tensor, level_dim: int) -> QuadraticForm:
    """Return the scaled naive Bayes logits of the levels, then those of the magnitudes."""
    forms = []
    for columns in (slice(None, level_dim), slice(level_dim, None)):
        view = views.map_features(lambda values, columns=columns: values[:, columns])  # type: ignore[misc]
        form = fit_naive_bayes(view, attributes, _VOTE_SMOOTHING)
        forms.append(QuadraticForm(*(part / (_VOTE_SCALE * len(form.linear)) for part in form)))
    return QuadraticForm(
        quadratic=torch.block_diag(*(form.quadratic for form in forms)),
        linear=torch.block_diag(*(form.linear for form in forms)),
        bias=torch.cat([form.bias for form in forms]),
    )


def _fit_distances(views: FitData, level_dim: int) -> tuple[QuadraticForm, Tensor]:
    """Return 1 + each seen class's mean squared standardised distance, and its log normaliser."""
    is_used = torch.ones_like(views.means[0])
    is_used[level_dim : 2 * level_dim] = 0  # the levels' magnitudes repeat the levels
    # A small class's variances are poorly estimated, so they are shrunk towards the median class's.
    counts = views.counts[:, None]
    variances = (counts * views.variances + views.variances.median(0).values) / (counts + 1)
    variances = variances + _VARIANCE_FLOOR
    weights = is_used / is_used.sum()
    precisions = weights / variances
    form = QuadraticForm(
        quadratic=precisions.T,
        linear=-2 * (precisions * views.means).T,
        bias=(precisions * views.means**2).sum(1) + 1,
    )
    return form, -(variances.log() @ weights) / 2


class Signature(Method):
    """Signatures and attribute votes for the unseen classes, and likelihoods for the seen ones.

    An embedding is the signature and the votes, then the seen classes' scores. A row is a signature
    and a description as ±1, then a one-hot code that selects a seen class's score.
    """

    config_type = Config
    similarity = "euclidean"
    has_absolute_scores = True
    config: Config
    center: Tensor
    projection: Tensor
    signature_center: Tensor
    signature_weights: Tensor  # (description_dim, signature_dim)
    seen_signatures: Tensor
    thresholds: Tensor
    vote_scales: Tensor  # 0 for an attribute that is constant among the seen classes
    # A quadratic form of the views: two logits for each attribute, then the seen distances.
    weights: Tensor
    bias: Tensor
    log_normalizers: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit the method, or raise InputError for too many columns."""
        center, projection = data.get_or_compute("projection", lambda: _fit_projection(data))
        level_dim = len(center)
        views = data.map_features(
            lambda rows: _compute_views(rows, center.to(rows), projection.to(rows))
        )
        class_means = views.map_features(
            lambda rows: _compute_signatures(rows[:, level_dim:])
        ).means
        signature_center = class_means.mean(0)
        targets = class_means - signature_center
        descriptions = base.scaled(data, config)
        gram = descriptions @ descriptions.T
        ridge = config.ridge * gram.diagonal().mean() + 1e-12
        thresholds, attributes = binarize_descriptions(descriptions)
        vote_scales = (
            find_varying_columns(attributes) * (config.vote_weight / len(thresholds)) ** 0.5
        )
        votes = _fit_votes(views, attributes, level_dim)
        distances, log_normalizers = _fit_distances(views, level_dim)
        quadratic, linear, bias = (
            torch.cat(parts, -1) for parts in zip(votes, distances, strict=True)
        )
        seen_signatures = normalize(targets)
        codes = torch.eye(len(targets)).to(targets)
        method = cls.of(
            data,
            config,
            center=center,
            projection=projection,
            signature_center=signature_center,
            signature_weights=descriptions.T @ torch.linalg.solve(add_ridge(gram, ridge), targets),
            seen_signatures=seen_signatures.T * _SEEN_COSINE_WEIGHT * 2**0.5,
            thresholds=thresholds,
            vote_scales=vote_scales,
            weights=torch.cat([quadratic, linear]),
            bias=bias,
            log_normalizers=log_normalizers,
            seen_rows=torch.cat(
                [seen_signatures / 2**0.5, (2 * attributes - 1) * vote_scales, codes], dim=1
            ),
        )
        # A class with little variation scores high on its own samples, and one with much scores
        # low. Levelling them makes one novelty threshold suit all.
        seen_scores = data.map_features(lambda rows: method.embed(rows)[:, -len(targets) :])
        method.log_normalizers -= _LEVELING_FRACTION * seen_scores.means.diagonal()
        return method

    def embed(self, features: Tensor) -> Tensor:
        """Return the signature, the attributes' votes and the seen classes' scores.

        A signature has the length 1 / √2, so that a squared distance is 1 minus a cosine.
        """
        views = _compute_views(features, self.center, self.projection)
        centered = _compute_signatures(views[:, len(self.center) :]) - self.signature_center
        signatures = centered / ((centered * centered).sum(1, keepdim=True) * 2 + 1e-12).sqrt()
        forms = torch.addmm(self.bias, torch.cat([views * views, views], dim=1), self.weights)
        attribute_count = len(self.vote_scales)
        level_logits, magnitude_logits, distances = forms.split(
            [attribute_count, attribute_count, len(self.log_normalizers)], dim=1
        )
        votes = (level_logits.tanh() + magnitude_logits.tanh()) * (self.vote_scales / 2)
        similarities = torch.addmm(self.log_normalizers, signatures, self.seen_signatures)
        seen_scores = similarities - distances.clamp(min=1).log()
        return torch.cat([signatures, votes, seen_scores], dim=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the predicted signatures and the descriptions as ±1, with no one-hot code."""
        scaled = self.scaled(descriptions)
        signatures = normalize(scaled @ self.signature_weights) / 2**0.5
        signs = ((scaled > self.thresholds).float() * 2 - 1) * self.vote_scales
        return pad(torch.cat([signatures, signs], dim=1), (0, len(self.log_normalizers)))

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return a seen class's own score, or minus the squared distance to an unseen one."""
        sizes = [len(self.signature_center) + len(self.vote_scales), len(self.log_normalizers)]
        points, seen_scores = embeddings.split(sizes, dim=1)
        prototypes, codes = bank.split(sizes, dim=1)
        distances = compute_squared_distances(points, prototypes)
        return torch.where(seen, seen_scores @ codes.T, -distances)
