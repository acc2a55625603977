"""Transfer increment's solvers and updates."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.methods import sample_normal
from tests.support.training import create_fit_data
from zsl_train.methods.rkt import LassoSolver
from zsl_train.methods.transfer_increment import (
    Config,
    TransferIncrement,
    solve_transfer_weights,
    update_passive_aggressive,
)


def test_transfer_weights_without_mean_term_equal_lasso():
    description_dim = 30
    penalty = 0.01
    seen_descriptions = sample_normal(12, description_dim).sigmoid()
    unseen_descriptions = sample_normal(4, description_dim, seed=1).sigmoid()
    expected = LassoSolver.create(seen_descriptions, penalty).solve(unseen_descriptions, 5000)
    actual = solve_transfer_weights(
        seen_descriptions,
        unseen_descriptions,
        class_means=sample_normal(12, 5),
        alpha=0,
        beta=2 * description_dim * penalty,
        step_count=20_000,
    )
    assert_close(actual, expected, atol=1e-7, rtol=0)


def test_iwm_regressor_equals_clm_regressor(synthetic_data):
    data = create_fit_data(synthetic_data)
    iwm = TransferIncrement.fit(data, Config(increment="iwm"))
    clm = TransferIncrement.fit(data, Config(increment="clm"))
    assert_close(iwm.regressor, clm.regressor)


def test_passive_aggressive_step_reduces_residuals_to_epsilon():
    inputs = sample_normal(1, 5)
    targets = torch.tensor([[2.0, -1.0, 0.05]], dtype=torch.float64)
    initial_regressor = torch.zeros(5, 3, dtype=torch.float64)
    regressor = update_passive_aggressive(initial_regressor, inputs, targets, aggressiveness=100)
    assert (targets - inputs @ regressor)[0].tolist() == pytest.approx([0.1, -0.1, 0.05])
    assert not regressor[:, 2].any()
