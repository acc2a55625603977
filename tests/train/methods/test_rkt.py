"""RKT's lasso solver against its objective, in float64."""

from torch.testing import assert_close

from tests.support.methods import sample_normal
from zsl_train.methods import rkt

DICTIONARY = sample_normal(12, 30).sigmoid()
TARGETS = sample_normal(4, 30, seed=1).sigmoid()
PENALTY = 0.01
CONVERGED_STEP_COUNT = 5000


def test_lasso_solution_satisfies_optimality_conditions():
    coefficients = rkt.LassoSolver.create(DICTIONARY, PENALTY).solve(TARGETS, CONVERGED_STEP_COUNT)
    correlations = (TARGETS - coefficients @ DICTIONARY) @ DICTIONARY.T / DICTIONARY.shape[1]
    is_active = coefficients != 0
    assert (correlations.abs() <= PENALTY + 1e-8).all()
    assert 0 < is_active.sum() < is_active.numel()
    assert_close(correlations[is_active], PENALTY * coefficients[is_active].sign())


def test_lasso_converges_within_default_step_count():
    solver = rkt.LassoSolver.create(DICTIONARY, PENALTY)
    expected = solver.solve(TARGETS, CONVERGED_STEP_COUNT)
    assert_close(solver.solve(TARGETS, rkt.Config().steps), expected, atol=0.01, rtol=0)


def test_lasso_without_penalty_recovers_linearly_related_means():
    targets = sample_normal(3, 12, seed=2) @ DICTIONARY
    linear_map = sample_normal(30, 7, seed=3)
    coefficients = rkt.LassoSolver.create(DICTIONARY, 1e-10).solve(targets, CONVERGED_STEP_COUNT)
    assert_close(coefficients @ DICTIONARY @ linear_map, targets @ linear_map, atol=1e-5, rtol=0)
