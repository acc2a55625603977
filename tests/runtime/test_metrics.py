"""The metrics against brute-force references, ties included."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from zsl_runtime import metrics
from zsl_runtime.metrics import Margins

SEEN = np.array([True, False, True, True, False, False])
SEEDS = st.integers(0, 10_000)


def draw_scores_and_labels(seed):
    random = np.random.default_rng(seed)
    labels = np.append(random.integers(6, size=40), [0, 1])
    return random.integers(5, size=(42, 6)) + 2.0 * np.eye(6)[labels], labels


def compute_per_class_accuracy(predicted, labels, class_mask):
    classes = [label for label in set(labels) if class_mask[label]]
    return 100 * np.mean([(predicted[labels == label] == label).mean() for label in classes])


def compute_reference_accuracies(scores, labels, gamma):
    order = np.argsort(SEEN, kind="stable")  # unseen classes win ties
    predicted = order[(scores - gamma * SEEN)[:, order].argmax(axis=1)]
    seen = compute_per_class_accuracy(predicted, labels, SEEN)
    unseen = compute_per_class_accuracy(predicted, labels, ~SEEN)
    harmonic_mean = 2 * seen * unseen / (seen + unseen) if seen + unseen else 0
    return {"seen": seen, "unseen": unseen, "h": harmonic_mean}


@given(SEEDS, st.sampled_from([-2, -0.5, 0, 1, 1.5]))
def test_compute_accuracies_matches_reference(seed, gamma):
    scores, labels = draw_scores_and_labels(seed)
    best_unseen = np.where(SEEN, -np.inf, scores).argmax(axis=1)
    zsl_accuracy = compute_per_class_accuracy(best_unseen, labels, ~SEEN)
    expected = compute_reference_accuracies(scores, labels, gamma) | {"zsl": zsl_accuracy}
    margins = Margins.from_scores(scores, labels, SEEN)
    assert margins.compute_accuracies(gamma) == pytest.approx(expected)
    assert 100 * margins.compute_curve()[2][-1] == pytest.approx(zsl_accuracy)


@given(SEEDS)
def test_find_best_gamma_is_no_worse_than_grid_search(seed):
    scores, labels = draw_scores_and_labels(seed)
    best_gamma = Margins.from_scores(scores, labels, SEEN).find_best_gamma()
    best_h = compute_reference_accuracies(scores, labels, best_gamma)["h"]
    for gamma in np.arange(-7, 7, 0.5):
        assert compute_reference_accuracies(scores, labels, gamma)["h"] <= best_h + 1e-9


@given(SEEDS)
def test_ausuc_equals_sum_over_sample_pairs(seed):
    scores, labels = draw_scores_and_labels(seed)
    margins = Margins.from_scores(scores, labels, SEEN)
    values = margins.margin
    pair_weights = (values[:, None] > values) + (values[:, None] == values) / 2
    expected = 100 * margins.seen_gain @ pair_weights @ margins.unseen_gain
    assert margins.compute_metrics(0)["ausuc"] == pytest.approx(expected)


@given(SEEDS)
def test_metrics_are_invariant_to_seen_offset_and_class_size(seed):
    scores, labels = draw_scores_and_labels(seed)
    expected = Margins.from_scores(scores, labels, SEEN).compute_metrics(0.5)
    shifted = Margins.from_scores(scores + 3 * SEEN, labels, SEEN)
    assert shifted.compute_metrics(3.5) == pytest.approx(expected)
    indices = np.append(np.arange(len(labels)), np.flatnonzero(labels == 0))
    oversampled = Margins.from_scores(scores[indices], labels[indices], SEEN)
    assert oversampled.compute_metrics(0.5) == pytest.approx(expected)


def test_find_best_gamma_returns_zero_without_correct_predictions():
    assert Margins(np.array([1.0, 5.0]), np.zeros(2), np.zeros(2)).find_best_gamma() == 0


@given(SEEDS)
def test_compute_roc_auc_matches_sklearn(seed):
    scores = np.random.default_rng(seed).integers(6, size=30)
    expected = roc_auc_score(np.arange(30) < 10, scores)
    assert metrics.compute_roc_auc(scores[:10], scores[10:]) == pytest.approx(expected)


def test_compute_hubness_returns_skewness():
    assert metrics.compute_hubness(np.tile([1.0, 0, 0, 0], (4, 1))) == pytest.approx(2 / 3**0.5)
    assert metrics.compute_hubness(np.eye(4)) == 0


def test_compute_calibration_error_averages_over_bins():
    confidence = np.array([0.9, 0.9, 0.2, 0.2])
    is_correct = np.array([True, False, False, False])
    assert metrics.compute_calibration_error(confidence, is_correct) == pytest.approx(0.3)
