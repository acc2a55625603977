"""Calibrated stacking, the gates and the decision rule."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import log_softmax, softmax

from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import MODES, get_novelty_threshold
from zsl_runtime.decision import (
    SEEN_SCORE_INDEX,
    DecisionRule,
    find_best_seen_unseen,
    stack_scores,
)

SEEN = np.array([True, True, False, True, False])


@pytest.fixture(scope="module")
def calibration(table_directory):
    return Bundle.load(table_directory / "model.zsl").manifest.calibration


def draw_scores_and_signals(seed):
    random = np.random.default_rng(seed)
    scores = random.normal(size=(50, 5)).astype(np.float32)
    signals = random.normal(size=(50, 2)).astype(np.float32)
    return scores, signals


def predict_nearest(calibration, scores, signals, mode="gzsl"):
    rule = DecisionRule.create(calibration, SEEN, np.zeros(5), mode)
    return rule.decide(scores, signals).nearest


def compute_reference_gated_scores(scores, signals, gate):
    if gate == "raw":
        return scores
    if gate == "softmax":
        return softmax(scores, axis=1)
    gated_scores = np.empty_like(scores)
    for mask in (SEEN, ~SEEN):
        group = scores[:, mask]
        shifted = group - group.max(axis=1, keepdims=True)
        gated_scores[:, mask] = log_softmax(group, axis=1) if gate == "bayes" else shifted
    return gated_scores + SEEN * signals[:, SEEN_SCORE_INDEX, None]


@pytest.mark.parametrize("gate", ["raw", "softmax", "gaussian", "loop", "bayes"])
def test_stack_scores_applies_gamma_and_score_bias_after_gate(gate):
    scores, signals = draw_scores_and_signals(3)
    score_bias = np.array([0, 0.1, 0.4, 0, -0.2], np.float32)
    expected = compute_reference_gated_scores(scores, signals, gate) - 0.7 * SEEN + score_bias
    actual = stack_scores(scores, signals, SEEN, gate, gamma=0.7, score_bias=score_bias)
    assert actual == pytest.approx(expected, abs=1e-5)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(scores, draw_scores_and_signals(3)[0])


def test_decide_breaks_ties_towards_first_unseen_class(calibration):
    scores = np.ones((1, 5), np.float32)
    signals = np.zeros((1, 2), np.float32)
    assert predict_nearest(replace(calibration, gamma=0.0), scores, signals) == [2]
    assert predict_nearest(calibration, scores, signals, "seen") == [0]


def test_softmax_gate_preserves_ranking_and_bounds_gamma(calibration):
    scores, signals = draw_scores_and_signals(0)

    def predict_with(gate, gamma):
        return predict_nearest(replace(calibration, gate=gate, gamma=gamma), scores, signals)

    assert (predict_with("raw", 0.0) == predict_with("softmax", 0.0)).all()
    assert not SEEN[predict_with("softmax", 1.01)].any()


def test_gaussian_gate_margin_equals_seen_score():
    scores, signals = draw_scores_and_signals(1)
    stacked = stack_scores(scores, signals, SEEN, "gaussian")
    margin, best_classes = find_best_seen_unseen(stacked, SEEN)
    assert margin == pytest.approx(signals[:, SEEN_SCORE_INDEX], abs=1e-6)
    assert (best_classes == find_best_seen_unseen(scores, SEEN)[1]).all()


def test_bayes_gate_mixes_seen_and_unseen_posteriors():
    scores, signals = draw_scores_and_signals(2)
    unseen_probability = 1 / (1 + np.exp(signals[:, SEEN_SCORE_INDEX, None]))
    expected = np.zeros_like(scores)
    expected[:, SEEN] = (1 - unseen_probability) * softmax(scores[:, SEEN], axis=1)
    expected[:, ~SEEN] = unseen_probability * softmax(scores[:, ~SEEN], axis=1)
    actual = softmax(stack_scores(scores, signals, SEEN, "bayes"), axis=1)
    assert actual == pytest.approx(expected, abs=1e-6)
    assert expected.sum(axis=1) == pytest.approx(1)


@given(st.integers(0, 1000), st.sampled_from([1e-3, 1, 1e6]), st.sampled_from(MODES))
def test_compute_probabilities_returns_valid_probabilities(calibration, seed, scale, mode):
    scores, signals = draw_scores_and_signals(seed)
    rule = DecisionRule.create(calibration, SEEN, np.zeros(5), mode)
    decisions = rule.decide(scale * scores, signals)
    probabilities = rule.compute_probabilities(decisions)
    assert (probabilities >= 0).all()
    assert (probabilities.sum(axis=1) <= 1 + 1e-5).all()
    assert probabilities.max(axis=1) == pytest.approx(decisions.confidence)
    assert np.isfinite(decisions.novelty).all()


@given(st.lists(st.floats(0, 0.5), min_size=2, max_size=2))
def test_novelty_threshold_is_non_increasing_in_reject_rate(calibration, rates):
    thresholds = [
        get_novelty_threshold(replace(calibration, reject_rate=rate), "gzsl")
        for rate in sorted(rates)
    ]
    assert thresholds[0] >= thresholds[1]
