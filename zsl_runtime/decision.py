"""The decision rule: from class scores to the nearest class, its confidence and its novelty.

`xp` is numpy, or torch when the rule is traced into a single ONNX graph. Only functions that have
one signature in both libraries are used, so that the rule exists once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET

from zsl_runtime.bundle.manifest import MODES, Calibration, Gate, Mode, get_novelty_threshold
from zsl_runtime.errors import InputError

Array = Any  # a numpy array or a torch tensor
# The columns of the `signals` output of the embed graph.
OOD_SCORE_INDEX = 0
SEEN_SCORE_INDEX = 1
THRESHOLD_MARGIN = 1e-3  # so that rounding cannot reject a sample that ties with a threshold


def _log_softmax(scores: Array, xp: Any, *, normalize: bool = True) -> Array:
    shifted = scores - xp.amax(scores, axis=1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True)) if normalize else shifted


def _apply_gate(scores: Array, signals: Array, seen: np.ndarray, gate: Gate, xp: Any) -> Array:
    """Transform `scores` so that subtracting γ from the seen classes applies `gate`."""
    if gate == "softmax":
        return xp.exp(_log_softmax(scores, xp))
    if gate == "raw" or seen.all() or not seen.any():
        return scores
    is_seen = xp.asarray(seen)
    seen_scores, unseen_scores = (
        _log_softmax(xp.where(mask, scores, -1e30), xp, normalize=gate == "bayes")
        for mask in (is_seen, ~is_seen)
    )
    return xp.where(is_seen, seen_scores + signals[:, SEEN_SCORE_INDEX, None], unseen_scores)


def stack_scores(
    scores: Array,
    signals: Array,
    seen: np.ndarray,
    gate: Gate,
    *,
    gamma: float = 0.0,
    score_bias: np.ndarray | float = 0.0,
    xp: Any = np,
) -> Array:
    """Apply calibrated stacking. Every term that joins a method's scores does so here.

    Args:
        scores: The method's raw scores, (samples, classes).
        signals: The embed graph's signals, (samples, 2).
        seen: Whether each class is seen.
        gate: How seen and unseen classes' scores are made comparable.
        gamma: Subtracted from the seen classes' gated scores.
        score_bias: Added to each class's gated score.
        xp: numpy or torch.

    Returns:
        The stacked scores, (samples, classes). They may be `scores` itself.
    """
    gated_scores = _apply_gate(scores, signals, seen, gate, xp)
    penalty = (gamma * seen - score_bias).astype(np.float32)
    return gated_scores - xp.asarray(penalty) if penalty.any() else gated_scores


def get_candidate_classes(seen: np.ndarray, mode: Mode) -> np.ndarray:
    """Return the indices of the classes that `mode` chooses among, unseen first to win ties."""
    if mode not in MODES:
        raise InputError(f"The mode must be 'gzsl', 'zsl' or 'seen', not {mode!r}.")
    masks = {"gzsl": [~seen, seen], "zsl": [~seen], "seen": [seen]}[mode]
    candidates = np.concatenate([np.flatnonzero(mask) for mask in masks])
    if not len(candidates):
        status = "unseen" if mode == "zsl" else "seen"
        raise InputError(f"Mode {mode!r} chooses among {status} classes, and this model has none.")
    return candidates


class DecisionFeatures(NamedTuple):
    """The inputs of the confidence and novelty models, one value for each sample."""

    best_index: Array  # a column of the stacked scores
    best_score: Array
    log_odds: Array  # of the best class against the others and the background class
    is_seen: Array  # 0 or 1

    @classmethod
    def compute(
        cls,
        stacked: Array,
        seen: np.ndarray,
        temperature: float,
        background_score: float,
        xp: Any = np,
    ) -> "DecisionFeatures":
        """Compute the features of `stacked` scores, whose columns `seen` describes."""
        best_index = xp.argmax(stacked, axis=1)
        best_score = xp.amax(stacked, axis=1)
        # Clipping keeps exp away from denormal numbers, which are slow.
        logits = xp.clip((stacked - best_score[:, None]) / temperature, -30, 0)
        other_odds = xp.exp(logits).sum(axis=1) - 1
        background_odds = xp.exp(xp.clip((background_score - best_score) / temperature, -30, 30))
        is_seen = xp.asarray(seen.astype(np.float32))[best_index]
        return cls(best_index, best_score, -xp.log(other_odds + background_odds + 1e-4), is_seen)

    def get_terms(self) -> list[Array]:
        """Return the five terms of the linear models, in their stored order."""
        _, score, log_odds, is_seen = self
        return [score, log_odds, is_seen, score * is_seen, log_odds * is_seen]

    def stack_terms(self) -> np.ndarray:
        """Return numpy features' terms as float64, (samples, 5), for fitting a linear model."""
        return np.stack(self.get_terms(), axis=1).astype(float)

    def apply_linear_model(self, weights: list[float]) -> Array:
        """Return the weighted sum of the terms. The last of `weights` is the intercept."""
        *slopes, intercept = weights
        pairs = zip(slopes, self.get_terms(), strict=True)
        return sum((slope * term for slope, term in pairs), intercept)


class Decisions(NamedTuple):
    """The decision for each sample."""

    nearest: Array  # class indices
    confidence: Array
    novelty: Array
    unknown: Array
    stacked: Array  # (samples, candidates)


@dataclass(frozen=True)
class DecisionRule:
    """A calibration, applied to one list of classes in one mode."""

    calibration: Calibration
    seen: np.ndarray
    score_bias: np.ndarray
    mode: Mode
    candidates: np.ndarray
    novelty_threshold: float

    @classmethod
    def create(
        cls,
        calibration: Calibration,
        seen: np.ndarray,
        score_bias: np.ndarray,
        mode: Mode,
        allowed_classes: Sequence[int] | None = None,
    ) -> "DecisionRule":
        """Create the rule, or raise InputError if `mode` has none of `allowed_classes`."""
        candidates = get_candidate_classes(seen, mode)
        if allowed_classes is not None:
            candidates = candidates[np.isin(candidates, allowed_classes)]
            if not len(candidates):
                raise InputError(f"Mode {mode!r} excludes every class that --only names.")
        threshold = get_novelty_threshold(calibration, mode, seen[candidates])
        return cls(calibration, seen, score_bias, mode, candidates, threshold)

    def stack_candidates(self, scores: Array, signals: Array, xp: Any = np) -> Array:
        """Return the stacked scores of this mode's classes, (samples, candidates)."""
        stacked = stack_scores(
            scores,
            signals,
            self.seen,
            self.calibration.gate,
            gamma=self.calibration.gamma,
            score_bias=self.score_bias,
            xp=xp,
        )
        return stacked[:, xp.asarray(self.candidates)]

    def compute_features(self, stacked: Array, xp: Any = np) -> DecisionFeatures:
        """Return the features of the result of `stack_candidates`."""
        return DecisionFeatures.compute(
            stacked,
            self.seen[self.candidates],
            self.calibration.temperature,
            self.calibration.background_score,
            xp,
        )

    def decide(self, scores: Array, signals: Array, xp: Any = np) -> Decisions:
        """Return the decisions for raw `scores`, (samples, classes)."""
        calibration = self.calibration
        models = calibration.modes[self.mode]
        stacked = self.stack_candidates(scores, signals, xp)
        features = novelty_features = self.compute_features(stacked, xp)
        if (
            calibration.novelty_gamma is not UNSET
            and calibration.novelty_gamma != calibration.gamma
        ):
            shift = (calibration.gamma - calibration.novelty_gamma) * self.seen[self.candidates]
            shifted = stacked + xp.asarray(shift.astype(np.float32))
            novelty_features = self.compute_features(shifted, xp)
        logits = features.apply_linear_model(models.confidence)
        confidence = 1 / (1 + xp.exp(xp.clip(-logits, -30, 30)))
        slope, intercept = calibration.ood_transform
        ood_novelty = slope * signals[:, OOD_SCORE_INDEX] + intercept
        novelty = xp.maximum(novelty_features.apply_linear_model(models.novelty), ood_novelty)
        nearest = xp.asarray(self.candidates)[features.best_index]
        unknown = novelty > self.novelty_threshold
        if calibration.min_confidence:
            unknown = unknown | (confidence < calibration.min_confidence)
        return Decisions(nearest, confidence, novelty, unknown, stacked)

    def compute_probabilities(self, decisions: Decisions, xp: Any = np) -> Array:
        """Return each candidate's probability: the best one's confidence, scaled by the odds.

        What a row lacks of a sum of 1 is the probability that no candidate is right.
        """
        confidence = decisions.confidence[:, None]
        best_score = xp.amax(decisions.stacked, axis=1, keepdims=True)
        logits = (decisions.stacked - best_score) / self.calibration.temperature
        odds = xp.exp(xp.clip(logits, -80, 0))
        is_best = xp.asarray(self.candidates) == decisions.nearest[:, None]
        other_odds = xp.where(is_best, 0 * odds, odds).sum(axis=1, keepdims=True)
        scale = xp.minimum(confidence, (1 - confidence) / (other_odds + 1e-30))
        return xp.where(is_best, confidence, odds * scale)


def compute_top_margin(stacked: Array, top_score_weight: float, xp: Any = np) -> Array:
    """Return (1 + top_score_weight) × the best score − the next lower score, for each sample.

    Unlike confidence, this hardly falls as the list of classes grows.
    """
    best_score = xp.amax(stacked, axis=1, keepdims=True)
    second_score = xp.amax(xp.where(stacked < best_score, stacked, -1e30), axis=1)
    return (1 + top_score_weight) * best_score[:, 0] - second_score


def find_best_seen_unseen(scores: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare each sample's best seen and best unseen class.

    Returns:
        The best seen score minus the best unseen score, (samples,); and the indices of those two
        classes, (samples, 2), with -1 where there is no such class.
    """
    best_classes = np.full((len(scores), 2), -1)
    best_scores = np.full((len(scores), 2), -np.inf)
    for column, classes in enumerate((np.flatnonzero(seen), np.flatnonzero(~seen))):
        if len(classes):
            best_classes[:, column] = classes[scores.take(classes, axis=1).argmax(axis=1)]
            best_scores[:, column] = scores[np.arange(len(scores)), best_classes[:, column]]
    return best_scores[:, 0] - best_scores[:, 1], best_classes
