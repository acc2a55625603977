"""Selection of a confidence threshold for a precision."""

import numpy as np
import pytest

from zsl_runtime import InputError
from zsl_runtime.classes.precision import find_confidence_threshold


@pytest.mark.parametrize("exponent", [0.5, 1, 2])
def test_threshold_usually_meets_precision_of_miscalibrated_confidence(exponent):
    random = np.random.default_rng(0)
    population = random.beta(2, 0.5, 20_000)
    precisions = []
    for _ in range(50):
        confidence = random.choice(population, 200)
        threshold = find_confidence_threshold(
            confidence, random.random(200) < confidence**exponent, 0.9
        )
        precisions.append(np.mean(population[population >= threshold] ** exponent))
    assert np.quantile(precisions, 0.15) > 0.9
    assert np.mean(precisions) < 0.96


def test_threshold_does_not_split_equal_confidences():
    with pytest.raises(InputError, match="unreachable"):
        find_confidence_threshold(np.full(400, 0.99), np.arange(400) < 200, 0.9)


def test_threshold_needs_samples():
    with pytest.raises(InputError, match="these 0 samples"):
        find_confidence_threshold(np.empty(0), np.empty(0, bool), 0.9)
