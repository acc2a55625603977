"""A vision-language model's prompts, with evidence from photos: the default for few seen classes.

Few classes cannot show how texts relate to photos, so unseen classes are ranked by prompts alone.
A class has two rows, and its score is the higher of theirs. The first is its prompt. The second
scores high near the mean of its photos, so it wins back the photos that the prompt misses.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import Self

from zsl_runtime.errors import InputError
from zsl_train.data.alignment import embed_images, embed_texts
from zsl_train.data.class_means import compute_class_means
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Grid, Method, NonNegative

# The second row wins on its class's photos by a target number of standard deviations. A prompt that
# misses most of them sets a high target. So do many unseen classes for each seen one, as a false
# positive then costs less of H, but only as far as there are misses to win back.
_MAX_TARGET = 2.5
_TARGET_BY_LOG_RATIO = 0.55
_FULL_MISS_RATE = 0.25
_MAX_RADIUS_RATIO = 2  # of the squared distance at which that row wins, to a typical photo's
_CLASSES_PER_OUTLIER = 7  # the offset suffices for all but one of this many classes
_WEIGHT_FACTORS = (1, 2, 4, 8)  # of `photo_weight`

_RADIUS_BY_SPREAD = 0.75  # squared
_MIN_SQUARED_RADIUS = 0.15  # around the mean of a few examples, between unit embeddings


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Prompts`."""

    SEARCH: ClassVar[list[Grid]] = []
    TEXT_DEFAULTS: ClassVar[dict[str, float]] = {}
    photo_weight: NonNegative = 0.4  # of the similarity to a class's photos, against the prompt's


def _compute_targets(miss_rates: Tensor, unseen_ratio: float) -> Tensor:
    """Return the standard deviations by which each class's second row should win on its photos."""
    ratio_target = min(_TARGET_BY_LOG_RATIO * math.log(max(unseen_ratio, 1)), _MAX_TARGET)
    return torch.maximum(
        _MAX_TARGET * miss_rates**2, ratio_target * (miss_rates / _FULL_MISS_RATE).clamp(max=1)
    )


def _compute_margins(embedded: FitData, own_rows: Tensor, prompt_rows: Tensor) -> Tensor:
    """Return each sample's score for its class's row, minus that of the best other prompt."""
    margins = []
    for embeddings, labels in embedded.iter_chunks():
        scores = embeddings.float() @ prompt_rows.T
        # The lowest score, rather than -inf, stands in for the competitor of a single class.
        other_scores = scores.scatter(1, labels[:, None], scores.amin(1, keepdim=True))
        margins.append((embeddings.float() * own_rows[labels]).sum(1) - other_scores.amax(1))
    return torch.cat(margins)


def _compute_mean_distances(embedded: FitData) -> tuple[Tensor, Tensor]:
    """Return each sample's squared distance to its class's mean, with and without the sample."""
    chunks = embedded.iter_chunks()
    distances = torch.cat(
        [(rows - embedded.means[labels]).square().sum(1) for rows, labels in chunks]
    )
    counts = embedded.counts[embedded.labels]
    return distances.float(), (distances * (counts / (counts - 1).clamp(min=1)) ** 2).float()


class Prompts(Method):
    """Scores are the model's logits. An embedding is the unit image embedding, then a constant 1.

    Attributes:
        prompts: The text embeddings of all classes at training, (classes, dim).
    """

    config_type = Config
    config: Config
    feature_columns: Tensor
    text_columns: Tensor
    logit_scale: Tensor
    prompts: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit the second row of each seen class. `data` may have no samples."""
        alignment = data.dataset.text_alignment or data.dataset.prompt_alignment
        if alignment is None:
            raise InputError(
                "The method 'prompts' needs photos, class names or texts, and an encoder with a "
                "text tower, such as the default for names."
            )
        descriptions = torch.cat([data.descriptions, data.unseen_descriptions])
        prompts = embed_texts(descriptions, alignment.text_columns)
        tensors = {
            "feature_columns": alignment.feature_columns,
            "text_columns": alignment.text_columns,
            "logit_scale": prompts.new_tensor(alignment.logit_scale),
            "prompts": prompts,
        }
        method = cls(config, data.dataset.sources, tensors)
        if class_count := len(data.descriptions):
            method.seen_rows = method._fit_seen_rows(data).flatten(0, 1)
            classes = torch.arange(class_count, device=data.device)
            method.seen_class_indices = classes.repeat_interleave(2)
        return method

    def _create_photo_rows(self, texts: Tensor, means: Tensor, weight: Tensor | float) -> Tensor:
        """Return rows that score the best prompt's score - `weight` |z - mean|² / 2.

        That holds near the mean. Elsewhere, the class's own text has half of the weight.
        """
        best_prompts = self.prompts[(means @ self.prompts.T).argmax(1)]
        has_text = (texts * texts).sum(1, keepdim=True)  # 0 or 1
        mixed = (texts + best_prompts) / (1 + has_text)
        biases = ((best_prompts - mixed - weight * means / 2) * means).sum(1, True) - weight / 2
        return self.logit_scale * torch.cat([mixed + weight * means, biases], dim=1)

    def _fit_seen_rows(self, data: FitData) -> Tensor:
        """Return (seen classes, 2, dim + 1)."""
        seen_count = len(data.descriptions)
        prompt_rows = pad(self.logit_scale * self.prompts, (0, 1))
        embedded = data.map_features(self.embed)
        means = embedded.means[:, :-1].float()
        distances, held_out_distances = _compute_mean_distances(embedded)
        prompt_margins = _compute_margins(embedded, prompt_rows, prompt_rows)
        miss_rates = compute_class_means((prompt_margins < 0).float()[:, None], data.labels)[:, 0]
        targets = _compute_targets(miss_rates, len(data.unseen_descriptions) / seen_count)
        # Noisy prompts need an offset that would reach other classes, unless photos weigh more.
        for weight in (self.config.photo_weight * factor for factor in _WEIGHT_FACTORS):
            photo_rows = self._create_photo_rows(self.prompts[:seen_count], means, weight)
            half_weight = self.logit_scale * weight / 2
            margins = _compute_margins(embedded, photo_rows, prompt_rows)
            margins -= half_weight * (held_out_distances - distances)
            mean_margins = compute_class_means(margins[:, None], data.labels)[:, 0]
            squared_errors = (margins - mean_margins[data.labels]).square().sum()
            deviation = (squared_errors / max(len(margins) - seen_count, 1)).sqrt()
            # One offset for all, so that seen classes compete by the distance to their means.
            offsets = (targets * deviation - mean_margins).sort(descending=True).values
            offset = offsets[seen_count // _CLASSES_PER_OUTLIER]
            max_offset = half_weight * _MAX_RADIUS_RATIO * held_out_distances.mean()
            if offset <= max_offset:
                break
        photo_rows[:, -1] += offset.minimum(max_offset)
        return torch.stack([prompt_rows[:seen_count], photo_rows], dim=1)

    def embed(self, features: Tensor) -> Tensor:
        """Return the unit image embeddings, then a constant 1."""
        return pad(embed_images(features, self.feature_columns), (0, 1), value=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return each class's prompt, as both of its rows."""
        rows = pad(self.logit_scale * embed_texts(descriptions, self.text_columns), (0, 1))
        return torch.stack([rows, rows], dim=1)

    def blend(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Replace the second row with one that wins within a radius of the examples' mean.

        The radius grows with the spread of the examples. It and the weight of the photos are
        four times as large for a class with no description, whose weight is 1 instead of 0.5.
        """
        means = targets[:, 0, :-1]
        strength = (2 * weights[:, 0]) ** 2
        weight = strength * self.config.photo_weight
        photo_rows = self._create_photo_rows(rows[:, 0, :-1] / self.logit_scale, means, weight)
        spread = 1 - (means * means).sum(1, keepdim=True)
        squared_radius = (_RADIUS_BY_SPREAD * strength * spread).clamp(min=_MIN_SQUARED_RADIUS)
        bias = self.logit_scale * weight * squared_radius / 2
        photo_rows = photo_rows + pad(bias, (means.shape[1], 0))
        second_rows = torch.where(weights[:, 0] > 0, photo_rows, rows[:, 1])
        return torch.stack([rows[:, 0], second_rows], dim=1)
