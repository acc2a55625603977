"""FDAT's supervised PCA and attribute classifiers."""

import pytest
import torch
from sklearn.naive_bayes import GaussianNB
from torch.testing import assert_close

from tests.support.synthetic import create_synthetic_data
from tests.support.training import create_fit_data
from zsl_train.core.linalg import add_ridge
from zsl_train.methods import fdat


def test_supervised_scatter_equals_kernel_form(synthetic_data):
    data = create_fit_data(synthetic_data)
    features = data.features.double()
    attribute = data.descriptions[:, 0].double()
    targets = attribute[data.labels]
    centering = torch.eye(len(features), dtype=features.dtype) - 1 / len(features)
    kernel = add_ridge(torch.exp(-((targets[:, None] - targets) ** 2)), 1e-5)
    expected = features.T @ centering @ kernel @ centering @ features
    assert_close(fdat.compute_supervised_scatter(data, attribute), expected)


def test_naive_bayes_matches_scikit_learn(synthetic_data):
    data = create_fit_data(synthetic_data)
    features = data.features.double()
    attributes = data.descriptions.double()
    form = fdat.fit_naive_bayes(data, attributes, smoothing=0)
    logits = features**2 @ form.quadratic + features @ form.linear + form.bias
    reference = GaussianNB(var_smoothing=0).fit(features, attributes[data.labels, 2])
    log_joint = reference.predict_joint_log_proba(features)
    assert_close(logits[:, 2].numpy(), log_joint[:, 1] - log_joint[:, 0])


@pytest.mark.parametrize("classifier", ["nb", "svm", "forest"])
def test_fdat_predicts_constant_attributes(classifier):
    synthetic_data = create_synthetic_data(seen=6, attributes=4)
    synthetic_data.classes = {
        name: description | {"always": 1, "never": 0}
        for name, description in synthetic_data.classes.items()
    }
    data = create_fit_data(synthetic_data)
    method = fdat.Fdat.fit(data, fdat.Config(classifier=classifier, trees=3))
    probabilities = method.embed(data.features[:1]).sigmoid()[0, -2:]
    assert probabilities.tolist() == pytest.approx([0.999, 0.001], rel=1e-4)
