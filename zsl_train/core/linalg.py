"""Solvers that several methods share.

Samples and classes are rows. X is the features, and ' is the transpose.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from zsl_train.data.statistics import FitData

RANK_TOLERANCE = 1e-10  # an eigenvalue below this fraction of the largest counts as zero
_MAX_SAMPLES_PER_CLUSTER = 20  # on average; it bounds the time of k-means
_MIN_SAMPLES_PER_CLUSTER = 3  # on average


def compute_row_spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the non-zero eigenvalues of R'R and their eigenvectors, without forming R'R."""
    _, singular_values, right_vectors = torch.linalg.svd(rows, full_matrices=False)
    is_nonzero = singular_values**2 > RANK_TOLERANCE * singular_values[0] ** 2
    return singular_values[is_nonzero] ** 2, right_vectors[is_nonzero].T


def solve_forward_ridge(data: FitData, targets: Tensor, ridge: float) -> Tensor:
    """Return W that minimises |X W - T|² + ridge |W|², with X centred and T = targets[labels]."""
    eigenvalues, eigenvectors = data.compute_spectrum(centered=True)
    rotated_sums = data.get_or_compute(
        "rotated sums", lambda: (data.sums - data.counts[:, None] * data.mean) @ eigenvectors
    )
    return eigenvectors @ (rotated_sums / (eigenvalues + ridge)).T @ targets


def add_ridge(gram: Tensor, ridge: float | Tensor) -> Tensor:
    """Return gram + ridge × I, for one square matrix or a batch of them."""
    return gram + ridge * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)


def minimize_lbfgs(
    compute_loss: Callable[[], Tensor], parameters: Sequence[Tensor], iterations: int
) -> None:
    """Minimise `compute_loss()` by full-batch L-BFGS, updating `parameters` in place."""
    for parameter in parameters:
        parameter.requires_grad_()
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    with torch.enable_grad():
        optimizer.step(closure)
    for parameter in parameters:
        parameter.requires_grad_(False)


def select_representatives(
    points: Tensor, labels: Tensor, max_per_class: int, seed: int, *, keep_samples: bool
) -> tuple[Tensor, Tensor]:
    """Return at most `max_per_class` points for each class, and their class indices.

    With `keep_samples` they are random samples. Otherwise they are k-means centres of at least two
    samples, so that no training sample is stored.
    """
    rng = np.random.default_rng(seed)
    sample_count = max_per_class if keep_samples else _MAX_SAMPLES_PER_CLUSTER * max_per_class
    representatives = []
    for label in range(int(labels.max()) + 1):
        class_points = points[labels == label]
        order = torch.from_numpy(rng.permutation(len(class_points)))
        samples = class_points[order[:sample_count]]
        representatives.append(
            samples if keep_samples else _compute_cluster_centers(samples, max_per_class, seed)
        )
    class_indices = torch.repeat_interleave(torch.tensor([len(rows) for rows in representatives]))
    return torch.cat(representatives), class_indices.to(points.device)


def _compute_cluster_centers(points: Tensor, max_count: int, seed: int) -> Tensor:
    """Return the centres of the k-means clusters of two or more points, or else the mean."""
    from sklearn.cluster import KMeans

    unique_points = points.unique(dim=0)
    cluster_count = int(np.clip(len(unique_points) // _MIN_SAMPLES_PER_CLUSTER, 1, max_count))
    k_means = KMeans(cluster_count, n_init=1, random_state=seed)
    assignments = k_means.fit_predict(unique_points.cpu().numpy())
    clusters = np.flatnonzero(np.bincount(assignments) > 1)
    centers = [unique_points[assignments == cluster].mean(0) for cluster in clusters]
    return torch.stack(centers or [points.mean(0)])


def sample_fixed_noise(shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
    """Return standard normal noise, the same on every device, converted to match `like`."""
    noise = torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
    return noise.to(like)


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the squared Euclidean distances between rows, (len(a), len(b))."""
    return (a * a).sum(1, keepdim=True) + (b * b).sum(1) - 2 * a @ b.T


def compute_whitened_prototypes(
    data: FitData, between: float, shrinkage: float
) -> tuple[Tensor, Tensor]:
    """Whiten the features by their within-class covariance.

    Args:
        data: The seen classes' samples.
        between: The weight of the between-class covariance, which is added before whitening.
        shrinkage: From 0 to 1, how far the covariance moves towards a multiple of the identity.

    Returns:
        The whitening matrix for centred features, (feature_dim, feature_dim); and the whitened
        class means at unit length, (seen classes, feature_dim).
    """

    def decompose_covariance() -> tuple[Tensor, Tensor]:
        centered_means = data.means - data.mean
        within_covariance = data.within_scatter / data.counts.sum()
        between_covariance = between * centered_means.T @ centered_means / len(centered_means)
        return torch.linalg.eigh(within_covariance + between_covariance)

    eigenvalues, eigenvectors = data.get_or_compute(("covariance", between), decompose_covariance)
    variance_floor = shrinkage * eigenvalues.mean() + 1e-9
    whitening = eigenvectors / ((1 - shrinkage) * eigenvalues.clamp(min=0) + variance_floor).sqrt()
    return whitening, normalize((data.means - data.mean) @ whitening)
