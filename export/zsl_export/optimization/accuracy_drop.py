"""A candidate's drop in H on validation, and its upper bound on new samples and classes.

The measured drop counts predictions that turn wrong, less those that turn right. It is noisy, as
few predictions change, and a search among many candidates would select for that noise. So each
changed prediction is also weighted by the baseline's probabilities, which gives the same mean with
far less variance.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from zsl_runtime.metrics import compute_harmonic_mean, compute_sample_weights

_Z_90 = 1.28  # the 90% quantile of the standard normal distribution
_H_POINTS_PER_ACCURACY = 50  # about the derivative of 100 H by the seen or the unseen accuracy
_UNSEEN_FRACTION_OFFSETS = np.linspace(-0.03, 0.03, 7)


class AccuracyDrop(msgspec.Struct, frozen=True):
    """A drop in points of H.

    Attributes:
        measured: The drop by the validation labels.
        expected: The drop by the baseline's probabilities.
        upper_bound: The 90% upper bound with other unseen classes, on a test set of the validation
            set's size.
    """

    measured: float
    expected: float
    upper_bound: float = msgspec.field(name="bound")

    @property
    def estimate(self) -> float:
        """The larger drop. The measured one is a safeguard against poor probabilities."""
        return max(self.measured, self.expected)

    @property
    def margin(self) -> float:
        """The part of `upper_bound` that allows for sampling error."""
        return self.upper_bound - self.estimate

    @classmethod
    def create(cls, measured: float, expected: float, margin: float) -> "AccuracyDrop":
        """Create a drop whose upper bound is `margin` above its estimate."""
        return cls(measured, expected, max(measured, expected) + margin)


class BaselinePredictions(NamedTuple):
    """The float encoder's predictions, with a row for each fold and validation sample."""

    predicted: np.ndarray  # from `predict_near_gamma`
    probabilities: np.ndarray  # (rows, classes)
    labels: np.ndarray
    sample_indices: np.ndarray
    is_unseen: np.ndarray  # whether the fold held out the sample's class

    def compute_weights(self) -> np.ndarray:
        """Return each row's weight in the seen and in the unseen accuracy, (2, rows)."""
        masks = (~self.is_unseen, self.is_unseen)
        return np.stack([compute_sample_weights(self.labels, mask) for mask in masks])

    def compute_effective_size(self) -> float:
        """Return the number of equally weighted samples that would give H as precisely."""
        weights = np.bincount(self.sample_indices, self.compute_weights().sum(axis=0))
        return float(weights.sum() ** 2 / (weights @ weights))


def predict_near_gamma(
    margins: np.ndarray, best_classes: np.ndarray, unseen_fraction: float
) -> np.ndarray:
    """Return each sample's predicted class at several values of γ, as (samples, values).

    Args:
        margins: Each sample's best seen score minus its best unseen score.
        best_classes: Its best seen class and its best unseen class, (samples, 2).
        unseen_fraction: The fraction of samples that the middle γ predicts as unseen.
    """
    gammas = np.quantile(margins, (unseen_fraction + _UNSEEN_FRACTION_OFFSETS).clip(0, 1))
    return np.where(margins[:, None] > gammas, best_classes[:, :1], best_classes[:, 1:])


def _estimate_between_class_variance(
    losses: np.ndarray, sample_indices: np.ndarray, labels: np.ndarray
) -> float:
    """Return the variance of the classes' mean losses, less the part that is sampling noise."""
    _, first_rows, sample_ids = np.unique(sample_indices, return_index=True, return_inverse=True)
    sample_losses = np.bincount(sample_ids, losses) / np.bincount(sample_ids)
    _, class_ids = np.unique(labels[first_rows], return_inverse=True)
    class_sizes = np.bincount(class_ids)
    if len(class_sizes) < 2:
        return 0.0
    class_means = np.bincount(class_ids, sample_losses) / class_sizes
    squared_deviations = np.bincount(class_ids, (sample_losses - class_means[class_ids]) ** 2)
    sampling_variances = squared_deviations / (class_sizes - 1).clip(1) / class_sizes
    # Few classes give a poor estimate of a variance, so it is raised by one standard error.
    inflation = 1 + (2 / (len(class_sizes) - 1)) ** 0.5
    return max(0.0, float(class_means.var(ddof=1) * inflation - sampling_variances.mean()))


def estimate_accuracy_drop(
    baseline: BaselinePredictions, predicted: np.ndarray, *, unseen_class_count: int | None
) -> AccuracyDrop:
    """Return the drop in H from `baseline` to a candidate.

    Args:
        baseline: The float encoder's predictions.
        predicted: The candidate's `predict_near_gamma`, for the same rows.
        unseen_class_count: The model's unseen classes. With fewer, their mean loss varies more.
            None if `baseline` has those very classes, so that they add no variance.
    """
    labels = baseline.labels
    sample_indices = baseline.sample_indices
    is_unseen = baseline.is_unseen
    seen_unseen_weights = baseline.compute_weights()

    def compute_h(classes: np.ndarray) -> float:
        accuracies = seen_unseen_weights @ (classes == labels[:, None]).mean(axis=1)
        return float(compute_harmonic_mean(*accuracies))

    measured = 100 * (compute_h(baseline.predicted) - compute_h(predicted))

    weights = seen_unseen_weights.sum(axis=0)
    baseline_probabilities = np.take_along_axis(baseline.probabilities, baseline.predicted, 1)
    candidate_probabilities = np.take_along_axis(baseline.probabilities, predicted, 1)
    losses = _H_POINTS_PER_ACCURACY * (baseline_probabilities - candidate_probabilities).mean(
        axis=1
    )
    expected = float(weights @ losses)

    # A changed prediction alters the accuracy if either of the two classes is the true one.
    has_changed = baseline.predicted != predicted
    flip_probabilities = (baseline_probabilities + candidate_probabilities) * has_changed
    squared_losses = _H_POINTS_PER_ACCURACY**2 * flip_probabilities.mean(axis=1)
    sample_weights = np.bincount(sample_indices, weights)
    sample_variance = sample_weights @ np.bincount(sample_indices, weights * squared_losses)
    if unseen_class_count is None:
        return AccuracyDrop.create(measured, expected, _Z_90 * float(sample_variance) ** 0.5)
    class_variance = _estimate_between_class_variance(
        losses[is_unseen], sample_indices[is_unseen], labels[is_unseen]
    )
    held_out_count = max(1, len(np.unique(labels[is_unseen])))
    class_factor = 1 / held_out_count + 1 / (unseen_class_count or held_out_count)
    standard_error = float(sample_variance + class_variance * class_factor) ** 0.5
    return AccuracyDrop.create(measured, expected, _Z_90 * standard_error)


def pool_drops(labelled: AccuracyDrop, unlabelled: AccuracyDrop, weight: float) -> AccuracyDrop:
    """Return the drop on both sets of samples, of which `unlabelled` has the share `weight`.

    Without labels nothing is measured, so that set's expected drop counts towards both estimates.
    """
    return AccuracyDrop.create(
        measured=(1 - weight) * labelled.measured + weight * unlabelled.expected,
        expected=(1 - weight) * labelled.expected + weight * unlabelled.expected,
        margin=float(np.hypot((1 - weight) * labelled.margin, weight * unlabelled.margin)),
    )
