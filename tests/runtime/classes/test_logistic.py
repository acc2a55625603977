"""Logistic regression with a Gaussian prior."""

import numpy as np
import pytest

from zsl_runtime.classes.logistic import compute_sigmoid, refit_linear_model


@pytest.mark.parametrize("stored", [[1.0, 0.0, 0.0], [0.0, 0.0, 12.0]])
def test_refit_recovers_true_model_from_many_soft_labels(stored):
    terms = np.random.default_rng(0).uniform([-2, 100], [2, 110], (500, 2))
    expected = [2.0, -0.3, 31.0]
    targets = compute_sigmoid(terms @ expected[:2] + expected[2])
    actual = refit_linear_model(stored, terms, targets, np.full(500, 1e4))
    assert actual == pytest.approx(expected, rel=0.01)


def test_refit_gives_constant_term_no_slope():
    terms = np.column_stack([np.linspace(-1, 1, 50), np.full(50, 0.1)])
    slope, constant_slope, _ = refit_linear_model([0, 0, 0], terms, terms[:, 0] > 0, np.ones(50))
    assert slope > 0
    assert constant_slope == 0
