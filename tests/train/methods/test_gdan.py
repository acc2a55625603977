"""The losses and the prediction rule of GDAN."""

import pytest
import torch

from tests.support.training import create_fit_data
from zsl_train.core.scoring import build_bank_rows, compute_class_scores
from zsl_train.methods import gdan


@pytest.fixture(scope="module")
def fit_data(synthetic_data):
    return create_fit_data(synthetic_data)


def test_kl_divergence_of_standard_normal_is_zero():
    assert gdan.compute_kl_divergence(torch.zeros(3, 4), torch.zeros(3, 4)) == 0


def test_negative_labels_differ_from_labels():
    labels = torch.arange(1000) % 3
    assert (gdan.sample_negative_labels(labels, 3) != labels).all()


def test_discriminator_loss_is_one_for_zero_output(fit_data):
    learner = gdan.GdanLearner(fit_data, gdan.Config())
    torch.nn.init.zeros_(learner.discriminator.output_layer.weight)
    features = learner.features[:4]
    descriptions = learner.descriptions[:4]
    loss = learner.compute_discriminator_loss(
        features,
        descriptions,
        fake_features=features,
        regressed_descriptions=descriptions,
        negative_descriptions=descriptions,
    )
    assert loss == 1


def test_nearest_rule_matches_brute_force_search(fit_data):
    method = gdan.Gdan.fit(fit_data, gdan.Config(steps=2, pretraining=2, generated=5))
    rows, class_indices = build_bank_rows(
        method, fit_data.descriptions, fit_data.unseen_descriptions
    )
    seen = class_indices < len(fit_data.descriptions)
    embeddings = method.embed(fit_data.features[::7])
    actual = compute_class_scores(method, embeddings, rows, class_indices, seen).argmax(axis=1)
    expected = class_indices[torch.cdist(embeddings, rows).argmin(1)]
    assert actual.tolist() == expected.tolist()
