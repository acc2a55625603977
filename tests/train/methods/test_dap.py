"""DAP's scores against the paper's products of probabilities."""

import torch
from torch.testing import assert_close

from tests.support.training import create_fit_data
from zsl_train.methods import dap


def test_dap_score_differences_are_log_ratios_of_products(synthetic_data):
    data = create_fit_data(synthetic_data)
    method = dap.Dap.fit(data, dap.Config(decay=0.5))
    evidence = method.embed(data.features[:9]).double()
    attributes = method.entry(data.descriptions).double()
    priors = attributes.mean(0)
    probabilities = (evidence + priors.logit()).sigmoid()[:, None]
    ratios = torch.where(attributes > 0, probabilities / priors, (1 - probabilities) / (1 - priors))
    products = ratios.prod(2)
    scores = evidence @ attributes.T
    assert_close(scores - scores[:, :1], (products / products[:, :1]).log())
    is_correct = probabilities[:, 0].round() == attributes[data.labels[:9]]
    assert is_correct.double().mean() > 0.7
