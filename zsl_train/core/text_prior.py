"""The text prior: a vision-language model's image-text score, added to any method's score."""

from copy import copy
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from zsl_train.core.method import Method
from zsl_train.core.scoring import compute_entries, compute_fold_scores
from zsl_train.data.alignment import embed_images, embed_texts
from zsl_train.data.statistics import FitData

_MAX_SCALE_SAMPLES = 256


class TextPriorConfig(NamedTuple):
    """A fitted method without a prior, and the weight of the prior to add."""

    inner: Method
    weight: float


class TextPrior(Method):
    """A fitted method whose score also has the prompts' logit, times `config.text_weight`.

    An embedding is the method's, then the centred image embedding and a constant 1. A row is the
    method's, then the scaled text embedding and a bias that undoes the centring. The runtime thus
    needs no text logic.

    Attributes:
        inner: The method without the prior.
        scale: The factor of a cosine. It includes the spread of `inner`'s scores, so that one
            `text_weight` means the same for every method.
        own_score: The mean prior score of the seen classes on their own samples, without bias.
        mean_bias: The mean bias of the seen classes.
    """

    feature_columns: Tensor
    text_columns: Tensor
    image_mean: Tensor
    scale: Tensor
    own_score: Tensor
    mean_bias: Tensor

    def __init__(self, inner: Method, tensors: dict[str, Tensor]) -> None:
        super().__init__(inner.config, inner.sources, tensors)
        self.inner = inner
        self.rows_are_embeddings = inner.rows_are_embeddings
        self.iterative = inner.iterative
        self.encoder_weights = inner.encoder_weights
        self.seen_class_indices = inner.seen_class_indices
        self.gate_centers = inner.gate_centers

    @classmethod
    def fit(cls, data: FitData, config: TextPriorConfig) -> "TextPrior":
        """Fit the prior of `config.inner`, which was fitted on `data` with aligned texts."""
        inner, weight = config
        alignment = data.dataset.text_alignment
        assert alignment is not None
        images = data.get_or_compute(
            "image embeddings",
            lambda: data.map_features(lambda rows: embed_images(rows, alignment.feature_columns)),
        )
        image_mean = images.means.mean(0)
        spread = inner.get_or_compute("score spread", lambda: _compute_score_spread(inner, data))
        scale = weight * alignment.logit_scale * spread
        texts = scale * embed_texts(data.descriptions, alignment.text_columns).double()
        prior = cls(
            _replace_text_weight(inner, weight),
            {
                "feature_columns": alignment.feature_columns,
                "text_columns": alignment.text_columns,
                "image_mean": image_mean,
                "scale": image_mean.new_tensor(scale),
                "own_score": ((images.means - image_mean) * texts).sum(1).mean(),
                "mean_bias": (texts @ image_mean).mean(),
            },
        )
        if inner.seen_rows is not None:
            prior_rows = prior.compute_prior_rows(data.descriptions)
            if inner.seen_class_indices is not None:
                prior_rows = prior_rows[inner.seen_class_indices]
            prior.seen_rows = torch.cat([inner.seen_rows, prior_rows], dim=1)
        return prior

    def refit(self, data: FitData) -> Method:
        """Fit the inner method again, and add the prior with the same weight."""
        return add_text_prior(self.inner.refit(data), data, self.config.text_weight)

    def to_stored(self) -> dict[str, Tensor]:
        """Return the prior's own tensors. `inner` is stored separately."""
        return dict(self.named_buffers(recurse=False))

    def _split_prior(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Split embeddings or rows into the inner method's part and the prior's."""
        start = values.shape[-1] - len(self.feature_columns) - 1
        return values[..., :start], values[..., start:]

    def embed(self, features: Tensor) -> Tensor:
        """Return the inner embedding, the centred image embedding and 1."""
        images = embed_images(features, self.feature_columns) - self.image_mean
        return torch.cat([self.inner.embed(features), pad(images, (0, 1), value=1)], dim=1)

    def compute_prior_rows(self, descriptions: Tensor) -> Tensor:
        """Return the prior's part of each class's rows, (classes, dim + 1)."""
        texts = self.scale * embed_texts(descriptions, self.text_columns)
        return torch.cat([texts, texts @ self.image_mean[:, None]], dim=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the inner rows, each followed by its class's prior."""
        rows = compute_entries(self.inner, descriptions)
        prior_rows = self.compute_prior_rows(descriptions)[:, None].expand(-1, rows.shape[1], -1)
        return torch.cat([rows, prior_rows], dim=2)

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return the inner scores plus the prior's."""
        inner_embeddings, images = self._split_prior(embeddings)
        inner_rows, prior_rows = self._split_prior(bank)
        inner_scores = self.inner.score(inner_embeddings, inner_rows, class_indices, seen)
        return inner_scores + images @ prior_rows.T

    @property
    def pair_dim(self) -> int:
        """That of the inner method."""
        return self.inner.pair_dim

    def blend(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Blend the inner rows, and move the text towards one that would match the examples."""
        inner_rows, prior_rows = self._split_prior(rows)
        inner_targets, prior_targets = self._split_prior(targets)
        if self.inner.rows_are_embeddings:
            direction = prior_targets[..., :-1]
            texts = self.own_score * direction / (direction * direction).sum(2, True).clamp(1e-6)
            prior_targets = pad(texts, (0, 1)) + pad(self.mean_bias[None], (texts.shape[2], 0))
        prior_rows = prior_rows + weights * (prior_targets - prior_rows)
        return torch.cat([self.inner.blend(inner_rows, inner_targets, weights), prior_rows], dim=2)

    def to_gate_space(self, embeddings: Tensor) -> Tensor:
        """Return the inner method's points."""
        return self.inner.to_gate_space(self._split_prior(embeddings)[0])

    def update_unseen_classes(self, unseen_descriptions: Tensor) -> "TextPrior":
        """Update the inner method."""
        return TextPrior(self.inner.update_unseen_classes(unseen_descriptions), self.to_stored())


def remove_text_prior(method: Method) -> Method:
    """Return `method` without its prior, if it has one."""
    return method.inner if isinstance(method, TextPrior) else method


def _compute_score_spread(method: Method, data: FitData) -> float:
    """Return the mean standard deviation of a training sample's scores over the classes."""
    stride = len(data.labels) // _MAX_SCALE_SAMPLES + 1
    features = data.dataset.get_features(data.fold.train_indices[::stride], method.encoder_weights)
    return float(compute_fold_scores(method, method.embed(features), data).std(axis=1).mean())


def _replace_text_weight(method: Method, weight: float) -> Method:
    """Return a copy, as a search shares one fit among several weights."""
    method = copy(method)
    method.config = replace(method.config, text_weight=weight)
    return method


def add_text_prior(method: Method, data: FitData, weight: float) -> Method:
    """Return `method`, which was fitted on `data`, with a prior; or as it is if `weight` is 0."""
    if data.dataset.text_alignment is None or not method.config.TEXT_DEFAULTS:
        return method
    if not weight:
        return _replace_text_weight(method, weight)
    return TextPrior.fit(data, TextPriorConfig(method, weight))
