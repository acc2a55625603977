"""The gates against their definitions."""

import torch
from torch.testing import assert_close

from tests.support.methods import sample_normal
from zsl_train.core.detectors import GaussianGate, LocalOutlierProbability


def test_loop_is_probability_invariant_to_scale_and_shift():
    points = sample_normal(90, 4).float()
    labels = torch.arange(90) % 3
    queries = 2 * sample_normal(30, 4, seed=1).float()
    gate = LocalOutlierProbability.fit(points, labels, seed=0, keep_samples=True)
    shifted_gate = LocalOutlierProbability.fit(3 * points + 2, labels, seed=0, keep_samples=True)
    probabilities = gate.compute_probability(queries)
    assert probabilities.min() >= 0
    assert 0.9 < probabilities.max() <= 1
    shifted_probabilities = shifted_gate.compute_probability(3 * queries + 2)
    assert_close(probabilities, shifted_probabilities, atol=1e-4, rtol=0)


def test_gaussian_gate_returns_highest_log_density():
    points = sample_normal(60, 3).float()
    labels = torch.arange(60) % 2
    centers = torch.eye(2, 3)
    deviations = torch.stack(
        [(points[labels == label] - centers[label]).square().mean().sqrt() for label in (0, 1)]
    )
    distribution = torch.distributions.Normal(centers, deviations[:, None])
    expected = distribution.log_prob(points[:, None]).sum(2).amax(1)
    assert_close(GaussianGate.fit(points, labels, centers).compute_log_density(points), expected)
