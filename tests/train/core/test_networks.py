"""The initialisation and the storage of linear layers."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_train.core.networks import create_linear
from zsl_train.methods import relation


@pytest.fixture
def learner(synthetic_data):
    # The description network's hidden layer is square, so its shape cannot reveal a transpose.
    fit_data = create_fit_data(synthetic_data)
    config = relation.Config(description_hidden=fit_data.descriptions.shape[1])
    return relation.RelationLearner(fit_data, config)


def test_create_linear_samples_only_the_stored_matrix():
    torch.manual_seed(0)
    expected = torch.nn.init.xavier_normal_(torch.empty(3, 5))
    expected_rng_state = torch.get_rng_state()
    torch.manual_seed(0)
    layer = create_linear(3, 5)
    assert layer.weight.T.equal(expected)
    assert not layer.bias.any()
    assert torch.get_rng_state().equal(expected_rng_state)


def test_stored_weights_are_transposed_and_round_trip(learner):
    method = learner.create_method(learner.config)
    stored = method.to_stored()
    assert stored["first"].equal(learner.description_network.hidden_layer.weight.T)
    assert_close(relation.Relation.rename_stored(stored), method.state_dict(), atol=0, rtol=0)


def test_fitted_method_holds_frozen_copy_of_weights(learner):
    method = learner.create_method(learner.config)
    expected = {name: tensor.clone() for name, tensor in method.state_dict().items()}
    learner.train_step()
    assert_close(method.state_dict(), expected, atol=0, rtol=0)
    assert not any(parameter.requires_grad for parameter in method.parameters())
