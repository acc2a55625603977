"""The columns of features and descriptions that a vision-language model puts in one space."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor
from torch.nn.functional import normalize

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_train.data.class_means import compute_class_means
from zsl_train.encoders.image import get_public_name
from zsl_train.encoders.vision_language import TextTower

# A few classes cannot reach a small p-value, and to drop useful texts costs more than noise does.
_FEW_CLASSES = 8
_MAX_P_VALUE = 0.005
_MAX_P_VALUE_OF_FEW_CLASSES = 0.1


def embed_images(features: Tensor, feature_columns: Tensor) -> Tensor:
    """Return unit image embeddings, (samples, dim). See `TextAlignment`."""
    return normalize(features.index_select(1, feature_columns))


def embed_texts(descriptions: Tensor, text_columns: Tensor) -> Tensor:
    """Return the unit mean of each class's text embeddings; zeros if it has no description."""
    blocks = descriptions.index_select(1, text_columns.flatten())
    return normalize(blocks.unflatten(1, text_columns.shape).sum(1))


@dataclass(frozen=True)
class TextAlignment:
    """Where the embeddings of a model's two towers are.

    Attributes:
        feature_columns: The image tower's columns of the features, (dim,).
        text_columns: Each text source's columns of the descriptions, (sources, dim).
        logit_scale: The factor from a cosine similarity to the model's logit.
    """

    feature_columns: Tensor
    text_columns: Tensor
    logit_scale: float

    @classmethod
    def find(
        cls, tower: TextTower | None, sources: Sequence[DescriptionSource], device: torch.device
    ) -> "TextAlignment | None":
        """Return the alignment of all `sources` that `tower` encoded, or None if it has none."""
        if tower is None:
            return None
        stops = accumulate(source.dim for source in sources)
        text_columns = [
            torch.arange(stop - source.dim, stop, device=device)
            for source, stop in zip(sources, stops, strict=True)
            if source.text_encoder and source.text_encoder.name == get_public_name(tower.name)
        ]
        if not text_columns:
            return None
        feature_columns = torch.arange(tower.start, tower.stop, device=device)
        return cls(feature_columns, torch.stack(text_columns), tower.logit_scale)

    def compute_logits(self, features: Tensor, descriptions: Tensor) -> Tensor:
        """Return the scores of plain prompts, (samples, classes)."""
        images = embed_images(features, self.feature_columns)
        return self.logit_scale * images @ embed_texts(descriptions, self.text_columns).T

    def select_informative(
        self, features: Tensor, labels: np.ndarray, descriptions: Tensor
    ) -> "TextAlignment | None":
        """Keep the sources whose texts match their classes' samples better than by chance.

        Names such as `SKU-1001` fail this test. It returns None if no source passes.
        """
        classes, local_labels = np.unique(labels, return_inverse=True)
        images = embed_images(features, self.feature_columns)
        means = normalize(
            compute_class_means(images, torch.from_numpy(local_labels).to(images.device))
        )
        is_few = len(classes) < _FEW_CLASSES
        max_p_value = _MAX_P_VALUE_OF_FEW_CLASSES if is_few else _MAX_P_VALUE
        is_informative = [
            _compute_p_value(means @ descriptions[:, columns].T, classes) < max_p_value
            for columns in self.text_columns
        ]
        if not any(is_informative):
            return None
        return TextAlignment(
            self.feature_columns, self.text_columns[is_informative], self.logit_scale
        )


def _compute_p_value(similarities: Tensor, classes: np.ndarray) -> float:
    """Return the probability that random texts would rank as high for `classes` as their own do.

    Args:
        similarities: Of each seen class's mean image to each class's text, (seen, classes).
        classes: The column of each row's own text.
    """
    scores = similarities.cpu().numpy()
    own_scores = scores[np.arange(len(classes)), classes][:, None]
    ranks = ((scores < own_scores).mean(1) + (scores <= own_scores).mean(1)) / 2
    return float(ndtr(-ndtri(ranks).sum() / np.sqrt(len(classes))))
