"""Detect, then diagnose: the decision rule of a model whose detector decides the normal class.

As in `zsl_runtime.decision`, `xp` is numpy, or torch when the rule is traced.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.decision import Array, DecisionRule, Decisions

ABNORMALITY_INDEX = -1  # a monitor appends this column to the signals of the embed graph
# Added to a normal row's abnormality. A diagnosis of a familiar fault has a novelty of about -1.
NORMAL_NOVELTY_OFFSET = -5
_DECISIVE_SCORE = 1e9


def compute_row_abnormality(readings: Array, monitor: MonitorSpec, xp: Any = np) -> Array:
    """Return what `MonitorState` does for a window of 1 and working sensors, for a single graph."""
    assert monitor.detector is not None
    baseline = monitor.baseline
    projection = np.divide(baseline.whitening, np.array(baseline.scale)[:, None], dtype=np.float32)
    whitened = (readings - xp.asarray(np.array(baseline.center, np.float32))) @ xp.asarray(
        projection
    )
    return (whitened * whitened).mean(axis=1) / monitor.detector.limits[0]


def get_normal_score(is_alarm: bool) -> float:
    """Return the normal class's score, which ranks it last in an alarm and otherwise first."""
    return -_DECISIVE_SCORE if is_alarm else _DECISIVE_SCORE


def gate_scores(scores: Array, is_alarm: Array, normal_index: int, xp: Any = np) -> Array:
    """Return `scores`, (samples, classes), with `get_normal_score` for the normal class."""
    is_normal_class = xp.asarray(np.arange(int(scores.shape[1])) == normal_index)
    alarm_scores = xp.full_like(scores, get_normal_score(True))
    normal_scores = xp.where(is_alarm[:, None], alarm_scores, get_normal_score(False))
    return xp.where(is_normal_class, normal_scores, scores)


@dataclass(frozen=True, kw_only=True)
class DetectionRule(DecisionRule):
    """Chooses the normal class unless the detector raises an alarm, and a fault only then.

    Attributes:
        normal_index: The index of the normal class, which is one of `candidates`.
        normal_confidence: The probability that a row without an alarm is normal.
        diagnosis_rule: The rule that this one extends.
    """

    normal_index: int
    normal_confidence: float
    diagnosis_rule: DecisionRule

    def decide(self, scores: Array, signals: Array, xp: Any = np) -> Decisions:
        """Return the decisions. A normal row is never unknown, and has the lowest novelty."""
        abnormality = signals[:, ABNORMALITY_INDEX]
        is_alarm = abnormality > 1
        scores = gate_scores(scores, is_alarm, self.normal_index, xp)
        decisions = self.diagnosis_rule.decide(scores, signals, xp)
        # With the normal class as the only candidate, an alarm has no class.
        is_unknown = decisions.unknown | (decisions.nearest == self.normal_index)
        return decisions._replace(
            nearest=xp.where(is_alarm, decisions.nearest, self.normal_index),
            confidence=xp.where(is_alarm, decisions.confidence, self.normal_confidence),
            novelty=xp.where(is_alarm, decisions.novelty, abnormality + NORMAL_NOVELTY_OFFSET),
            unknown=is_alarm & is_unknown,
        )
