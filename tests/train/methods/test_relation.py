"""The relation network."""

import torch
from torch.nn.functional import linear, relu
from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_train.methods import relation


def test_score_matches_network_on_concatenated_pair(synthetic_data):
    fit_data = create_fit_data(synthetic_data)
    learner = relation.RelationLearner(fit_data, relation.Config())
    network = learner.description_network
    module = learner.relation_module
    class_features = network.output_layer(relu(network.hidden_layer(learner.descriptions[0])))
    pair = torch.cat([learner.features[0], class_features])
    weight = torch.cat([module.sample_layer.weight, module.class_layer.weight], dim=1)
    expected = module.output_layer(relu(linear(pair, weight, module.sample_layer.bias)))

    method = learner.create_method(learner.config)
    embeddings = method.embed(fit_data.features[:1])
    actual = method.score(embeddings, method.entry(fit_data.descriptions[:1]), None, None)
    assert_close(actual[0], expected, atol=1e-4, rtol=1e-4)
