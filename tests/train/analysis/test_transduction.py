"""The components of hypergraph adaptation, against their definitions."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.cross_decomposition import CCA
from torch.nn.functional import normalize

from zsl_train.analysis import transduction


def test_multi_view_cca_finds_canonical_correlations():
    random = np.random.default_rng(0)
    first_view = random.normal(size=(200, 3))
    second_view = first_view[:, :2] * [1, 0.3] + random.normal(size=(200, 2))
    first_view -= first_view.mean(0)
    second_view -= second_view.mean(0)
    views = [torch.tensor(first_view), torch.tensor(second_view)]
    eigenvalues, _ = transduction.solve_multi_view_cca(views, ridge=0)
    first_variates, second_variates = CCA(2, tol=1e-14).fit_transform(first_view, second_view)
    expected = [
        1 + np.corrcoef(first_variates[:, index], second_variates[:, index])[0, 1]
        for index in (0, 1)
    ]
    assert eigenvalues[:2].tolist() == pytest.approx(expected)


def test_hypergraph_propagation_converges_and_labels_pool():
    torch.manual_seed(0)
    prototypes = 2 * torch.randn(3, 6)
    view = prototypes.repeat(20, 1) + torch.randn(60, 6)
    features = view @ torch.randn(6, 9) + torch.randn(60, 9)
    permutation = torch.randperm(60)
    nodes = [normalize(view), normalize(view + torch.randn(60, 6))]
    weights = transduction.compute_hypergraph_weights(nodes, 57).toarray()
    assert weights == pytest.approx(weights.T)
    assert weights.diagonal() == pytest.approx(1)

    seed_labels = np.eye(60, 3)
    scale = weights.sum(1) ** -0.5
    normalized_weights = scale[:, None] * weights * scale
    propagated = transduction.propagate_labels(sparse.csr_array(weights), seed_labels)
    residual = propagated - 0.35 * normalized_weights @ propagated
    assert residual == pytest.approx(0.65 * seed_labels, abs=1e-8)

    labels = transduction.label_pool(features, [view], [prototypes])
    assert (labels == np.arange(60) % 3).mean() > 0.8
    permuted = transduction.label_pool(features[permutation], [view[permutation]], [prototypes])
    assert (permuted == labels[permutation]).all()
