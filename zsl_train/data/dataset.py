"""The training dataset: samples matched to described classes, encoded and on the device."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
from torch import Tensor

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.utils.names import compute_sort_key
from zsl_train.data.alignment import TextAlignment
from zsl_train.encoders.finetuning import FineTuner, count_tuned_blocks
from zsl_train.encoders.fusion import AnyImageEncoder

T = TypeVar("T")

MIN_SEEN_CLASSES = 3  # for class folds


class Memoized:
    """A mixin that caches results which several fits share, such as a matrix decomposition."""

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value under `key`, calling `compute` only the first time."""
        memo = self.__dict__.setdefault("_memo", {})  # subclasses are frozen dataclasses
        if key not in memo:
            memo[key] = compute()
        return memo[key]


@dataclass(frozen=True)
class TrainingDataset(Memoized):
    """The training samples and the descriptions of all classes.

    Attributes:
        samples: The samples, without withheld, duplicate and unreadable ones.
        fingerprints: The uint64 hash of each sample.
        labels: Each sample's index in `names`.
        features: (samples, feature_dim); for images, the pretrained encoder's output.
        names: The seen and unseen classes, in the user's order.
        sources: The sources whose values are concatenated in `descriptions`.
        descriptions: (classes, description_dim).
        encoder: The pretrained encoder, if the samples are images.
        text_encoder: The model of names and texts; None for `DEFAULT_TEXT_ENCODER`.
        unreadable: The error message of each image that could not be read.
    """

    samples: Samples
    fingerprints: np.ndarray
    labels: np.ndarray
    features: Tensor
    names: list[str]
    sources: list[DescriptionSource]
    descriptions: Tensor
    encoder: AnyImageEncoder | None = None
    text_encoder: str | None = None
    unreadable: list[str] = field(default_factory=list)

    @property
    def seen(self) -> np.ndarray:
        """Whether each class has samples."""
        return np.bincount(self.labels, minlength=len(self.names)) > 0

    @cached_property
    def prompt_alignment(self) -> TextAlignment | None:
        """The alignment of all sources that the encoder's own text tower encoded, if any."""
        tower = self.encoder.text_tower if self.encoder else None
        return TextAlignment.find(tower, self.sources, self.features.device)

    @cached_property
    def text_alignment(self) -> TextAlignment | None:
        """`prompt_alignment` without the sources that say nothing about the samples."""
        alignment = self.prompt_alignment
        if alignment is None or self.seen.sum() < MIN_SEEN_CLASSES:  # too few to test the texts
            return alignment
        return alignment.select_informative(self.features, self.labels, self.descriptions)

    def get_features(self, indices: np.ndarray, encoder_weights: Mapping[str, Tensor]) -> Tensor:
        """Return the features at `indices`, from the encoder with any tuned `encoder_weights`."""
        if not encoder_weights or self.encoder is None:
            return self.features[indices]
        tuner = FineTuner(self.encoder, count_tuned_blocks(encoder_weights))
        tuner.encoder.load_state_dict(encoder_weights, strict=False)
        return tuner.encode(self.get_finetuning_inputs(tuner), indices)

    def get_finetuning_inputs(self, tuner: FineTuner) -> np.ndarray:
        """Return every sample's input to `tuner`, which all folds share."""
        return self.get_or_compute(
            ("finetuning inputs", tuner.block_count),
            lambda: tuner.compute_inputs(self.samples.refs),
        )

    def sort_by_name(self, class_mask: np.ndarray) -> np.ndarray:
        """Return the class indices in `class_mask`, in an order independent of the user's."""
        class_indices = np.flatnonzero(class_mask)
        return np.array(
            sorted(class_indices, key=lambda index: compute_sort_key(self.names[index])), int
        )
