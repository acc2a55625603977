"""The decision rule on Python floats, which for one row is several times faster than on arrays."""

import math
from types import SimpleNamespace

import numpy as np

from zsl_runtime.decision import Array, DecisionFeatures, DecisionRule

_SCALAR_FUNCTIONS = SimpleNamespace(
    asarray=np.asarray,
    clip=lambda value, low, high: min(max(value, low), high),
    exp=math.exp,
    maximum=lambda value, array: max(value, array.item()),
)
_MAX_SCALAR_CLASSES = 64


class RowRule:
    """Applies `rule` to one row. It runs `DecisionRule.decide` with itself as the rule."""

    def __init__(self, rule: DecisionRule) -> None:
        self._rule = rule
        self._is_scalar = rule.calibration.gate == "raw" and len(rule.seen) <= _MAX_SCALAR_CLASSES
        vars(self).update(vars(rule))
        # Without a gate, stacking adds a constant to each class's score.
        zeros = np.zeros((1, len(rule.seen)), np.float32)
        self._offsets = rule.stack_candidates(zeros, zeros) if self._is_scalar else zeros
        self._is_seen = rule.seen[rule.candidates].tolist()

    def stack_candidates(self, scores: np.ndarray, *_: object) -> np.ndarray:
        """See `DecisionRule.stack_candidates`."""
        return scores.take(self._rule.candidates, 1) + self._offsets

    def compute_features(self, stacked: np.ndarray, *_: object) -> DecisionFeatures:
        """Return `DecisionFeatures.compute` of one row, as scalars."""
        calibration = self._rule.calibration
        temperature = calibration.temperature
        (scores,) = stacked.tolist()
        best = max(scores)
        index = scores.index(best)
        other_odds = sum([math.exp((score - best) / temperature) for score in scores]) - 1
        background_logit = min(max((calibration.background_score - best) / temperature, -30), 30)
        log_odds = -math.log(other_odds + math.exp(background_logit) + 1e-4)
        return DecisionFeatures(index, best, log_odds, self._is_seen[index])

    def decide(self, scores: np.ndarray, signals: np.ndarray) -> tuple[int, float, float, bool]:
        """Return the nearest class, its confidence, the novelty and whether the row is unknown."""
        if not self._is_scalar:
            nearest, confidence, novelty, unknown, _ = self._rule.decide(scores, signals)
            return nearest.item(), confidence.item(), novelty.item(), unknown.item()
        rule: Array = self
        nearest, confidence, novelty, unknown, _ = DecisionRule.decide(
            rule, scores, signals, _SCALAR_FUNCTIONS
        )
        return int(nearest), confidence, novelty, unknown
