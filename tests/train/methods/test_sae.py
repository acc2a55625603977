"""SAE's solver against its objective, in float64."""

import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from tests.support.synthetic import create_synthetic_data
from tests.support.training import create_fit_data
from zsl_train.methods import base
from zsl_train.methods.sae import SylvesterSolver

WEIGHT = 0.3


def create_equation(**data_options):
    """Return the solver, and each sample's features and description."""
    data = create_fit_data(create_synthetic_data(**data_options))
    descriptions = base.scaled(data, base.Config())
    return SylvesterSolver(data, descriptions), data.features.double(), descriptions[data.labels]


@pytest.mark.parametrize(
    "data_options", [{}, {"seen": 4, "count": 3, "feature_dim": 30}], ids=["full-rank", "singular"]
)
def test_sylvester_solution_has_no_residual(data_options):
    solver, features, targets = create_equation(**data_options)
    projection = solver.solve(WEIGHT)
    left_side = WEIGHT * features.T @ features @ projection + projection @ targets.T @ targets
    right_side = (1 + WEIGHT) * features.T @ targets
    assert (left_side - right_side).norm() < 1e-8 * right_side.norm()


def test_sylvester_solution_matches_scipy():
    solver, features, targets = create_equation()
    right_side = (1 + WEIGHT) * features.T @ targets
    expected = scipy.linalg.solve_sylvester(
        WEIGHT * features.T @ features, targets.T @ targets, right_side.numpy()
    )
    assert_close(solver.solve(WEIGHT).numpy(), expected)


def test_sylvester_without_reconstruction_is_least_squares():
    solver, features, targets = create_equation()
    assert_close(solver.solve(None), torch.linalg.lstsq(features, targets).solution)
