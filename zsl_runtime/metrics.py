"""Per-class accuracy, the exact seen-unseen curve, and metrics of rejection and calibration.

S and U are the mean per-class accuracies on seen and unseen classes; H is their harmonic mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zsl_runtime.decision import find_best_seen_unseen

_GAMMA_GRID_SIZE = 1024


def compute_harmonic_mean(seen: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Return the elementwise harmonic mean of two accuracies, which is 0 if both are."""
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-300)


def compute_percentage(flags: np.ndarray) -> float | None:
    """Return the percentage of `flags` that are true, or None if there are none."""
    return 100 * float(flags.mean()) if len(flags) else None


def compute_sample_weights(labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return class-balanced weights that sum to 1 over the samples in `mask`, and are 0 outside."""
    class_sizes = np.bincount(labels[mask], minlength=labels.max(initial=0) + 1)
    return mask / np.maximum(class_sizes[labels] * np.count_nonzero(class_sizes), 1)


@dataclass(frozen=True)
class Margins:
    """The per-sample values that determine S and U at every γ.

    Attributes:
        margin: The best seen score minus the best unseen score.
        seen_gain: The sample's contribution to S if its margin exceeds γ.
        unseen_gain: Its contribution to U otherwise.
    """

    margin: np.ndarray
    seen_gain: np.ndarray
    unseen_gain: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, labels: np.ndarray, seen: np.ndarray) -> "Margins":
        """Compute the margins of `scores`, (samples, classes), whose columns `seen` describes."""
        margin, best_classes = find_best_seen_unseen(scores, seen)
        return cls.from_best_classes(margin, best_classes, labels, seen)

    @classmethod
    def from_best_classes(
        cls, margin: np.ndarray, best_classes: np.ndarray, labels: np.ndarray, seen: np.ndarray
    ) -> "Margins":
        """Compute the gains from the two results of `find_best_seen_unseen`."""
        seen_weights = compute_sample_weights(labels, seen[labels])
        unseen_weights = compute_sample_weights(labels, ~seen[labels])
        return cls(
            margin=margin,
            seen_gain=seen_weights * (best_classes[:, 0] == labels),
            unseen_gain=unseen_weights * (best_classes[:, 1] == labels),
        )

    @classmethod
    def pool(cls, folds: Sequence["Margins"]) -> "Margins":
        """Return margins whose S and U are the means over `folds`."""
        return cls(
            margin=np.concatenate([fold.margin for fold in folds]),
            seen_gain=np.concatenate([fold.seen_gain for fold in folds]) / len(folds),
            unseen_gain=np.concatenate([fold.unseen_gain for fold in folds]) / len(folds),
        )

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the n distinct margins, and S and U on the n + 1 intervals of γ that they form."""
        thresholds, threshold_indices = np.unique(self.margin, return_inverse=True)
        seen_gains = np.bincount(threshold_indices, self.seen_gain)
        unseen_gains = np.bincount(threshold_indices, self.unseen_gain)
        seen_accuracy = np.append(seen_gains[::-1].cumsum()[::-1], 0)
        unseen_accuracy = np.append(0, unseen_gains.cumsum())
        return thresholds, seen_accuracy, unseen_accuracy

    def find_best_gamma(self, unseen_fraction: float = 0.5) -> float:
        """Return the midpoint of the interval with the highest H; on ties, the one nearest 0.

        Args:
            unseen_fraction: The weight of U in the harmonic mean; S has the remainder.
        """
        thresholds, seen_accuracy, unseen_accuracy = self.compute_curve()
        harmonic_means = compute_harmonic_mean(
            seen_accuracy / (1 - unseen_fraction), unseen_accuracy / unseen_fraction
        )[1:-1]
        if not harmonic_means.any():
            return 0.0
        is_best = harmonic_means >= harmonic_means.max() - 1e-12
        midpoints = ((thresholds[:-1] + thresholds[1:]) / 2)[is_best]
        return float(midpoints[np.abs(midpoints).argmin()])

    def estimate_gamma(
        self,
        sample_count: float,
        unseen_fraction: float = 0.5,
        prior: tuple[float, float] | None = None,
    ) -> float:
        """Return the mean of γ under a Gibbs posterior, whose log density is proportional to H.

        Unlike the maximum of H, this does not follow single samples.

        Args:
            sample_count: The number of independent samples that the margins are worth.
            unseen_fraction: As for `find_best_gamma`.
            prior: The location and the scale of a Student's t prior; by default, it is uniform.
        """
        thresholds, seen_accuracy, unseen_accuracy = self.compute_curve()
        harmonic_means = compute_harmonic_mean(
            seen_accuracy * 0.5 / (1 - unseen_fraction), unseen_accuracy * 0.5 / unseen_fraction
        )
        if not harmonic_means.any():
            return prior[0] if prior else 0.0
        # Quantiles follow the margins' long tails, and the prior has its own grid.
        edges = np.quantile(thresholds, np.linspace(0, 1, _GAMMA_GRID_SIZE))
        if prior:
            edges = np.append(edges, prior[0] + prior[1] * np.linspace(-8, 8, _GAMMA_GRID_SIZE))
        edges = np.unique(edges)
        gammas = (edges[:-1] + edges[1:]) / 2
        log_density = sample_count * harmonic_means[np.searchsorted(thresholds, gammas, "right")]
        if prior:
            log_density -= 2 * np.log1p(((gammas - prior[0]) / prior[1]) ** 2 / 3)  # 3 degrees
        masses = np.diff(edges) * np.exp(log_density - log_density.max())
        return float(masses @ gammas / masses.sum())

    def compute_accuracies(self, gamma: float) -> dict[str, float]:
        """Return the ZSL accuracy, and U, S and H at `gamma`, in percent."""
        seen_accuracy = self.seen_gain[self.margin > gamma].sum()
        unseen_accuracy = self.unseen_gain[self.margin <= gamma].sum()
        fractions = {
            "zsl": self.unseen_gain.sum(),
            "unseen": unseen_accuracy,
            "seen": seen_accuracy,
            "h": compute_harmonic_mean(seen_accuracy, unseen_accuracy),
        }
        return {name: 100 * float(fraction) for name, fraction in fractions.items()}

    def compute_metrics(self, gamma: float) -> dict[str, float]:
        """Return the accuracies at `gamma`, and the area under the seen-unseen curve (AUSUC)."""
        _, seen_accuracy, unseen_accuracy = self.compute_curve()
        area = (np.diff(unseen_accuracy) * (seen_accuracy[1:] + seen_accuracy[:-1]) / 2).sum()
        return self.compute_accuracies(gamma) | {"ausuc": 100 * float(area)}


def compute_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: float | Sequence[float] | np.ndarray
) -> np.ndarray:
    """Return the linearly interpolated quantiles of `values`, in the shape of `levels`."""
    order = np.argsort(values)
    cumulative_weights = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    return np.interp(np.asarray(levels), cumulative_weights, values[order])


def compute_roc_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative, with ties counting half."""
    sorted_negatives = np.sort(negative_scores)
    lower_counts = np.searchsorted(sorted_negatives, positive_scores)
    lower_or_equal_counts = np.searchsorted(sorted_negatives, positive_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(negative_scores))


def compute_reliability_bins(
    confidence: np.ndarray, is_correct: np.ndarray, bin_count: int = 15
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fraction of samples, the mean confidence and the accuracy of non-empty bins."""
    bin_indices = np.minimum(confidence * bin_count, bin_count - 1).astype(int)
    all_bin_sizes = np.bincount(bin_indices)
    is_occupied = all_bin_sizes > 0
    bin_sizes = all_bin_sizes[is_occupied]
    mean_confidence = np.bincount(bin_indices, confidence)[is_occupied] / bin_sizes
    accuracy = np.bincount(bin_indices, is_correct)[is_occupied] / bin_sizes
    return bin_sizes / len(confidence), mean_confidence, accuracy


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE) over equal-width bins."""
    fractions, mean_confidence, accuracy = compute_reliability_bins(confidence, is_correct)
    return float(fractions @ np.abs(mean_confidence - accuracy))


def compute_hubness(scores: np.ndarray, k: int = 1) -> float:
    """Return the skewness of how often each class is in the top `k`. High means a few dominate."""
    top_classes = np.argpartition(-scores, k - 1, axis=1)[:, :k]
    counts = np.bincount(top_classes.ravel(), minlength=scores.shape[1])
    if not counts.std():
        return 0.0
    return float(((counts - counts.mean()) ** 3).mean() / counts.std() ** 3)
