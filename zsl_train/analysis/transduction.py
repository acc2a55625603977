"""Two published transductive methods that move unseen classes' entries towards an unlabelled pool.

Both use only the samples that the model predicts as unseen, and neither reads a label. Unlike the
runtime's default, they assume that every unseen class is in the pool.

Li et al. 2017, Zero-Shot Recognition using Dual Visual-Semantic Mapping Paths.
Fu et al. 2015, Transductive Multi-View Zero-Shot Learning.
"""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import scipy.linalg
import torch
from scipy import sparse
from scipy.sparse.linalg import cg
from torch import Tensor
from torch.nn.functional import normalize

from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.classes.adaptation import decide_pool
from zsl_runtime.classes.editing import blend_examples
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline
from zsl_train.core.config import Config
from zsl_train.core.linalg import add_ridge
from zsl_train.core.method import scale_descriptions
from zsl_train.methods.dmap import compute_neighbor_means

_MAX_DMAP_NEIGHBORS = 100
_MAX_HYPERGRAPH_SAMPLES = 10_000  # the kernels are dense
_SAMPLE_NEIGHBOR_COUNT = 30
_PROTOTYPE_NEIGHBOR_COUNT = 270
_HYPERGRAPH_WEIGHT = 0.75  # against the pairwise graph
_PROPAGATION_ALPHA = 0.35


def adapt_by_dmap(pipeline: Pipeline, pool: EmbeddedBatch) -> ClassBank:
    """Move each unseen entry to the mean of its nearest samples in `pool`, in two iterations."""
    embeddings, classes = _select_unseen_samples(pipeline, pool)
    neighbor_count = min(_MAX_DMAP_NEIGHBORS, len(embeddings) // len(classes))
    center = embeddings.mean(0)  # cosine similarity is uninformative without centring
    centered_embeddings = embeddings - center
    means = _compute_mean_rows(pipeline.bank, classes) - center
    for _ in range(2):
        means = compute_neighbor_means(means, centered_embeddings, neighbor_count)
    return _update_bank(pipeline, classes, means + center, np.full(len(classes), neighbor_count))


def adapt_by_hypergraph(pipeline: Pipeline, pool: EmbeddedBatch) -> ClassBank:
    """Label `pool` by multi-view propagation, and move each unseen entry to its samples' mean."""
    embeddings, classes = _select_unseen_samples(pipeline, pool)
    if len(embeddings) > _MAX_HYPERGRAPH_SAMPLES or pipeline.bank.seen.sum() < 2:
        raise InputError(
            "This method needs at least 2 seen classes, and at most "
            f"{_MAX_HYPERGRAPH_SAMPLES:,} unseen samples."
        )
    views, prototypes = _build_description_views(pipeline, embeddings, classes)
    labels = label_pool(embeddings, views, prototypes)
    assigned_labels, sample_counts = np.unique(labels, return_counts=True)
    means = torch.stack([embeddings[labels == label].mean(0) for label in assigned_labels])
    return _update_bank(pipeline, classes[assigned_labels], means, sample_counts)


def _select_unseen_samples(pipeline: Pipeline, pool: EmbeddedBatch) -> tuple[Tensor, np.ndarray]:
    """Return the embeddings that are predicted as unseen, and the unseen class indices."""
    if not pipeline.manifest.rows_are_embeddings:
        raise InputError(
            f"A {pipeline.manifest.method!r} model can adapt only by the default method."
        )
    decisions, _ = decide_pool(pipeline, pool)
    embeddings = pool.embeddings[~pipeline.bank.seen[decisions.nearest] & ~decisions.unknown]
    classes = np.flatnonzero(~pipeline.bank.seen)
    if len(embeddings) < 2 * len(classes):
        raise InputError(
            f"Only {len(embeddings)} samples are predicted as unseen: too few for "
            f"{len(classes)} classes."
        )
    return torch.from_numpy(embeddings), classes


def _compute_mean_rows(bank: ClassBank, classes: np.ndarray) -> Tensor:
    return torch.from_numpy(np.stack([bank.classes[index].rows.mean(axis=0) for index in classes]))


def _update_bank(
    pipeline: Pipeline, classes: np.ndarray, means: Tensor, sample_counts: np.ndarray
) -> ClassBank:
    """Return the bank with the entries of `classes` blended with their mean embeddings."""
    entries = [pipeline.bank.classes[index] for index in classes]
    blended_entries = blend_examples(pipeline, entries, means.numpy(), sample_counts)
    return pipeline.bank.upsert_classes(blended_entries)


def _build_description_views(
    pipeline: Pipeline, embeddings: Tensor, classes: np.ndarray
) -> tuple[list[Tensor], list[Tensor]]:
    """Return `embeddings`, and the prototypes of `classes`, in each description source's space."""
    bank = pipeline.bank
    sources = pipeline.manifest.sources
    seen = torch.tensor(bank.seen)
    descriptions = torch.from_numpy(np.stack([entry.description for entry in bank.classes]))
    descriptions = scale_descriptions(descriptions, descriptions[seen].mean(0), sources, Config())
    descriptions = descriptions - descriptions[seen].mean(0)
    # A bundle holds no training samples, so the views are regressed from the seen classes' rows.
    seen_rows = _compute_mean_rows(bank, np.flatnonzero(bank.seen))
    center = seen_rows.mean(0)
    centered_rows = seen_rows - center
    gram = centered_rows @ centered_rows.T
    regressor = torch.linalg.solve(add_ridge(gram, 0.1 * gram.diagonal().mean()), centered_rows)
    coefficients = (embeddings - center) @ regressor.T  # (samples, seen classes)
    views = []
    prototypes = []
    for block in descriptions.split([source.dim for source in sources], dim=1):
        # The basis bounds a view's dimension by the number of seen classes.
        basis = torch.linalg.svd(block[seen], full_matrices=False).Vh.T
        views.append(coefficients @ (block[seen] @ basis))
        prototypes.append(block[classes] @ basis)
    return views, prototypes


def label_pool(
    features: Tensor, views: Sequence[Tensor], prototypes: Sequence[Tensor]
) -> np.ndarray:
    """Return each sample's class index, by label propagation in a multi-view CCA space.

    Args:
        features: (samples, feature_dim).
        views: The samples in each description space, (samples, view_dim).
        prototypes: The classes in each of those spaces, (classes, view_dim).
    """
    sample_count = len(features)
    class_count = len(prototypes[0])
    neighbor_count = max(1, int(0.8 * sample_count / class_count))
    prototypes = [
        compute_neighbor_means(view_prototypes, view, neighbor_count) - view.mean(0)
        for view_prototypes, view in zip(prototypes, views, strict=True)
    ]
    standardized_features = (features - features.mean(0)) / features.std(0).clamp(min=1e-6)
    views = [standardized_features, *(view - view.mean(0) for view in views)]
    eigenvalues, bases = solve_multi_view_cca(views)
    projections = [(basis * eigenvalues**4).float() for basis in bases]
    prototype_nodes = [
        normalize(view_prototypes @ projection)
        for view_prototypes, projection in zip(prototypes, projections[1:], strict=True)
    ]
    # The feature view has no prototypes, so it takes the mean of the other views'.
    prototype_nodes.insert(0, torch.stack(prototype_nodes).mean(0))
    nodes = [
        normalize(torch.cat([view @ projection, view_prototypes]))
        for view, projection, view_prototypes in zip(
            views, projections, prototype_nodes, strict=True
        )
    ]
    initial_labels = np.vstack([np.zeros((sample_count, class_count)), 2 * np.eye(class_count) - 1])
    scores = propagate_labels(_build_graph(nodes, sample_count), initial_labels)
    return scores[:sample_count].argmax(axis=1)


def solve_multi_view_cca(
    views: Sequence[Tensor], ridge: float = 1e-4
) -> tuple[Tensor, list[Tensor]]:
    """Solve multi-view CCA, Σ u = ρ Σ_d u, where Σ_d is the block diagonal of the covariance Σ.

    Args:
        views: Centred views of the same samples, each (samples, view_dim).
        ridge: Added to the diagonal of Σ.

    Returns:
        The eigenvalues ρ in descending order, and each view's rows of the eigenvectors.
    """
    all_views = torch.cat(list(views), dim=1).double()
    covariance = add_ridge(all_views.T @ all_views / len(all_views), ridge)
    dims = [view.shape[1] for view in views]
    blocks = [rows.split(dims, dim=1)[index] for index, rows in enumerate(covariance.split(dims))]
    eigenvalues, eigenvectors = map(
        torch.from_numpy, scipy.linalg.eigh(covariance.numpy(), torch.block_diag(*blocks).numpy())
    )
    return eigenvalues.flip(0), list(eigenvectors.flip(1).split(dims))


def _build_graph(nodes: Sequence[Tensor], sample_count: int) -> sparse.csr_array:
    """Return the weighted sum of the pairwise graphs and the hypergraph, without self-loops."""
    view_graphs = (_sparsify_kernel(_compute_kernel(view, view), sample_count) for view in nodes)
    pairwise: sparse.csr_array = sum(view_graphs) / len(nodes)
    weights = (1 - _HYPERGRAPH_WEIGHT) * (pairwise + pairwise.T) / 2
    weights = weights + _HYPERGRAPH_WEIGHT * compute_hypergraph_weights(nodes, sample_count)
    return weights - sparse.diags_array(weights.diagonal())


def _compute_kernel(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the RBF kernel of unit rows, with the median squared distance as its bandwidth."""
    distances = (2 - 2 * queries @ keys.T).clamp(min=0)
    return distances.div_(-distances.median().clamp(min=1e-12)).exp_()


def _sparsify_kernel(kernel: Tensor, sample_count: int) -> sparse.csr_array:
    """Keep each row's largest positive off-diagonal entries. This overwrites `kernel`'s diagonal.

    The rows after `sample_count` are prototypes, which keep more entries.
    """
    kernel.fill_diagonal_(-torch.inf)
    blocks = []
    for rows, neighbor_count in (
        (kernel[:sample_count], _SAMPLE_NEIGHBOR_COUNT),
        (kernel[sample_count:], _PROTOTYPE_NEIGHBOR_COUNT),
    ):
        values, columns = rows.topk(min(neighbor_count, len(kernel) - 1))
        row_offsets = np.arange(len(rows) + 1) * values.shape[1]
        entries = values.clamp(min=0).double().flatten().numpy()
        blocks.append(
            sparse.csr_array((entries, columns.flatten().numpy(), row_offsets), shape=rows.shape)
        )
    graph = sparse.vstack(blocks, format="csr")
    graph.eliminate_zeros()
    return graph


def compute_hypergraph_weights(nodes: Sequence[Tensor], sample_count: int) -> sparse.csr_array:
    """Return W_h, (nodes, nodes). A hyperedge holds one view's node's neighbours in another view.

    Args:
        nodes: The unit rows of each view: `sample_count` samples, followed by the prototypes.
        sample_count: The number of samples.
    """
    blocks = []
    for queries, keys in permutations(nodes, 2):
        kernel = _compute_kernel(queries, keys)
        for axis in (1, 0):
            deviation = kernel.std(axis, keepdim=True).clamp(min=1e-12)
            kernel = (kernel - kernel.mean(axis, keepdim=True)) / deviation
        blocks.append(_sparsify_kernel(kernel, sample_count))
    incidence = sparse.vstack(blocks, format="csr")  # (hyperedges, nodes)
    edge_weights = incidence.sum(axis=1) / np.maximum(np.diff(incidence.indptr), 1)
    node_norms = np.sqrt(np.maximum(incidence.power(2).T @ edge_weights, 1e-300))
    incidence = incidence @ sparse.diags_array(1 / node_norms)
    return incidence.T @ sparse.diags_array(edge_weights) @ incidence


def propagate_labels(weights: sparse.csr_array, initial_labels: np.ndarray) -> np.ndarray:
    """Solve (I - α Ŵ) F = (1 - α) F₀ for F, (nodes, classes).

    Ŵ is the symmetrically normalised `weights`, and F₀ is `initial_labels`.
    """
    scale = sparse.diags_array(1 / np.sqrt(np.maximum(weights.sum(axis=1), 1e-300)))
    system = sparse.eye_array(len(initial_labels)) - _PROPAGATION_ALPHA * scale @ weights @ scale
    columns = [
        cg(system, (1 - _PROPAGATION_ALPHA) * column, rtol=1e-10)[0] for column in initial_labels.T
    ]
    return np.stack(columns, axis=1)
