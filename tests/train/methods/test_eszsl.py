"""ESZSL's solver against its objective, in float64."""

from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_train.core.linalg import add_ridge
from zsl_train.methods import base, eszsl


def test_bilinear_factors_satisfy_normal_equations(synthetic_data):
    data = create_fit_data(synthetic_data)
    config = eszsl.Config(alpha=10.0, beta=0.5)
    features = data.features.double()
    descriptions = base.scaled(data, config)
    feature_factor, description_factor = eszsl.solve_bilinear_factors(data, config)
    feature_gram = add_ridge(features.T @ features, config.alpha)
    description_gram = add_ridge(descriptions.T @ descriptions, config.beta)
    assert_close(
        feature_gram @ feature_factor @ description_factor.T @ description_gram,
        features.T @ descriptions[data.labels],
    )
