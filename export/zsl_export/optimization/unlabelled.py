"""Unlabelled field images, on which a candidate's agreement with the float encoder is measured."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from zsl_export.optimization.accuracy_drop import BaselinePredictions, predict_near_gamma
from zsl_runtime.decision import find_best_seen_unseen, stack_scores
from zsl_runtime.errors import InputError
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints
from zsl_runtime.utils.files import PathLike
from zsl_train.core.scoring import compute_class_scores
from zsl_train.encoders.extraction import encode_images
from zsl_train.encoders.fusion import AnyImageEncoder
from zsl_train.run import Run

MAX_UNLABELLED_COUNT = 6000


class UnlabelledImages(NamedTuple):
    """Distinct images that are not training images, with the float encoder's features."""

    refs: list[SampleRef]
    fingerprints: np.ndarray
    features: Tensor

    def take(self, indices: np.ndarray) -> "UnlabelledImages":
        """Return the images at `indices`."""
        refs = [self.refs[index] for index in indices]
        return UnlabelledImages(refs, self.fingerprints[indices], self.features[indices])


def load_unlabelled_images(path: PathLike, run: Run, encoder: AnyImageEncoder) -> UnlabelledImages:
    """Return up to `MAX_UNLABELLED_COUNT` usable images of `path`, in random order.

    Raises:
        InputError: If it has no readable image besides the training images.
    """
    batches = encoder.preprocessor.batch_files([path], batch_size=1)
    # A clip's frames are arrays. They are too alike to count as separate evidence.
    refs = [ref for batch in batches for ref in batch.values if isinstance(ref.source, str | Path)]
    order = np.random.default_rng(run.record.seed).permutation(len(refs))
    refs = [refs[index] for index in order[:MAX_UNLABELLED_COUNT]]
    fingerprints = compute_fingerprints(refs)
    # The head was fitted on the training images, and a repeat is no new evidence.
    indices = np.sort(np.unique(fingerprints, return_index=True)[1])
    indices = indices[~np.isin(fingerprints[indices], run.fingerprints)]
    if not len(indices):
        raise InputError(f"--unlabelled: {path} has no image that is not a training image.")
    refs, fingerprints = [refs[index] for index in indices], fingerprints[indices]
    features, errors = encode_images(encoder, refs, fingerprints)
    images = UnlabelledImages(refs, fingerprints, torch.from_numpy(features).to(encoder.device))
    return images.take(np.delete(np.arange(len(refs)), list(errors)))


class UnlabelledScorer:
    """Scores unlabelled images with the final head, so the really unseen classes take part.

    Args:
        run: An image run.
        features: The float encoder's features of the images.
    """

    def __init__(self, run: Run, features: Tensor) -> None:
        self._run = run
        self._bank = run.build_bank()
        self._float_scores = self.stack_scores(features)
        self._labels = self._float_scores.argmax(axis=1)
        self._is_unseen = ~self._bank.seen[self._labels]

    @property
    def has_seen_and_unseen(self) -> bool:
        """Whether the images have predictions of both kinds, without which H is undefined."""
        return bool(0 < self._is_unseen.mean() < 1)

    @cached_property
    def baseline(self) -> BaselinePredictions:
        """The float encoder's predictions, which also stand in for the labels."""
        logits = self._float_scores / self._run.manifest.calibration.temperature
        return BaselinePredictions(
            predicted=self.predict_classes(self._float_scores),
            probabilities=softmax(logits, axis=1),
            labels=self._labels,
            sample_indices=np.arange(len(self._labels)),
            is_unseen=self._is_unseen,
        )

    def stack_scores(self, features: Tensor) -> np.ndarray:
        """Return the stacked scores of `features`, at the run's γ."""
        head, calibration = self._run.head, self._run.manifest.calibration
        bank_inputs = map(torch.from_numpy, self._bank.graph_inputs.values())
        embeddings, signals = head.embed(features.cpu())
        scores = compute_class_scores(head.method, embeddings, *bank_inputs)
        return stack_scores(
            scores, signals.numpy(), self._bank.seen, calibration.gate, gamma=calibration.gamma
        )

    def predict_classes(self, stacked: np.ndarray) -> np.ndarray:
        """Return `predict_near_gamma` of the images' stacked scores."""
        margins, classes = find_best_seen_unseen(stacked, self._bank.seen)
        return predict_near_gamma(margins, classes, float(self._is_unseen.mean()))
