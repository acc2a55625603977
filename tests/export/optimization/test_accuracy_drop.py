"""`estimate_accuracy_drop` on a simulated model whose probabilities are the true posteriors."""

import numpy as np
import pytest
from scipy.special import softmax

from zsl_export.optimization.accuracy_drop import BaselinePredictions, estimate_accuracy_drop

TRUE_CLASS_MARGIN = 3  # in standard deviations of a score


def simulate_predictions(random, noise_levels, class_size):
    """Return predictions before and after each class's noise is added. Odd classes are unseen."""
    class_count = len(noise_levels)
    labels = np.repeat(np.arange(class_count), class_size)
    scores = random.normal(size=(len(labels), class_count))
    scores += TRUE_CLASS_MARGIN * np.eye(class_count)[labels]
    noisy_scores = scores + noise_levels[labels, None] * random.normal(size=scores.shape)
    baseline = BaselinePredictions(
        predicted=scores.argmax(axis=1)[:, None],
        probabilities=softmax(TRUE_CLASS_MARGIN * scores, axis=1),
        labels=labels,
        sample_indices=np.arange(len(labels)),
        is_unseen=labels % 2 == 1,
    )
    return baseline, noisy_scores.argmax(axis=1)[:, None]


def simulate_drop(random, noise_levels, class_size):
    baseline, predicted = simulate_predictions(random, noise_levels, class_size)
    return estimate_accuracy_drop(baseline, predicted, unseen_class_count=len(noise_levels) // 2)


def test_expected_drop_has_mean_of_measured_drop_and_lower_variance():
    random = np.random.default_rng(0)
    drops = [simulate_drop(random, np.full(20, 0.25), 40) for _ in range(300)]
    measured, expected = np.array([(drop.measured, drop.expected) for drop in drops]).T
    assert expected.mean() == pytest.approx(measured.mean(), rel=0.1)
    assert expected.std() < measured.std() / 2


@pytest.mark.parametrize(("class_count", "class_size"), [(6, 300), (24, 45), (60, 30)])
def test_upper_bound_covers_90_percent_of_new_classes_and_samples(class_count, class_size):
    random = np.random.default_rng(0)
    is_covered = []
    for _ in range(300):
        validation_noise, test_noise = random.uniform(0.1, 0.4, (2, class_count))
        test_noise[::2] = validation_noise[::2]  # the seen classes are the same
        test_drop = simulate_drop(random, test_noise, class_size)
        validation_drop = simulate_drop(random, validation_noise, class_size)
        is_covered.append(test_drop.measured <= validation_drop.upper_bound)
    assert 0.86 < np.mean(is_covered) < 0.97


def test_upper_bound_rejects_harmful_candidate_with_low_measured_drop():
    random = np.random.default_rng(0)
    drops = [simulate_drop(random, np.full(10, 0.3), 30) for _ in range(300)]
    underestimates = [drop for drop in drops if drop.measured <= 1]
    assert np.mean([drop.measured for drop in drops]) > 1
    assert len(underestimates) > 10
    assert min(drop.upper_bound for drop in underestimates) > 1


def test_estimate_uses_measured_drop_if_probabilities_are_uniform():
    baseline, predicted = simulate_predictions(np.random.default_rng(0), np.full(10, 2.0), 50)
    baseline = baseline._replace(probabilities=np.full_like(baseline.probabilities, 0.1))
    drop = estimate_accuracy_drop(baseline, predicted, unseen_class_count=5)
    assert drop.expected == 0
    assert drop.upper_bound > drop.estimate == drop.measured > 20


def test_drop_is_zero_for_identical_predictions():
    drop = simulate_drop(np.random.default_rng(0), np.zeros(10), 20)
    assert (drop.measured, drop.expected, drop.upper_bound) == (0, 0, 0)
