"""Both directions of ridge regression against their objectives, in float64."""

from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_train.core.linalg import add_ridge, solve_forward_ridge
from zsl_train.methods import ridge

CONFIG = ridge.Config(ridge=2.0)


def assert_solves_ridge(weights, inputs, targets):
    """Check the normal equations, and that the predictions are shrunk."""
    assert_close(add_ridge(inputs.T @ inputs, CONFIG.ridge) @ weights, inputs.T @ targets)
    assert (inputs @ weights).norm() <= targets.norm()


def test_forward_ridge_regresses_descriptions_on_features(synthetic_data):
    data = create_fit_data(synthetic_data)
    _, descriptions = ridge.center_descriptions(data, CONFIG)
    assert_solves_ridge(
        solve_forward_ridge(data, descriptions, CONFIG.ridge),
        inputs=data.features.double() - data.mean,
        targets=descriptions[data.labels],
    )


def test_reverse_ridge_regresses_features_on_descriptions(synthetic_data):
    data = create_fit_data(synthetic_data)
    _, descriptions = ridge.center_descriptions(data, CONFIG)
    assert_solves_ridge(
        ridge.solve_reverse_ridge(data, CONFIG),
        inputs=descriptions[data.labels],
        targets=data.features.double() - data.mean,
    )
