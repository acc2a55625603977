"""Grouping of near-copies, and of a photo's regions, so that no validation fold splits them."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from torch import Tensor
from torch.nn.functional import normalize

from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints

# Photos are near-copies below this fraction of the upper quartile of distances within a class.
_MAX_DISTANCE_RATIO = 0.25
_MIN_GROUPED_FRACTION = 0.05  # independent photos reach a few percent by chance
_MAX_BLOCK_SIZE = 2000  # the photos that are compared at once, in the order of their files


def _compute_distances(features: Tensor) -> np.ndarray:
    """Return the cosine distances of all pairs of rows, in scipy's condensed form."""
    unit_rows = normalize(features)
    distances = (1 - unit_rows @ unit_rows.T).clamp(min=0).cpu().numpy()
    return squareform(distances, checks=False)


def group_near_duplicates(features: Tensor, indices_by_class: list[np.ndarray]) -> np.ndarray:
    """Return a group id for each sample. A class of several samples has at least two groups.

    Args:
        features: (samples, feature_dim).
        indices_by_class: The sample indices of each class.
    """
    blocks = [
        block
        for indices in indices_by_class
        if len(indices) > 2
        for block in np.array_split(indices, -(-len(indices) // _MAX_BLOCK_SIZE))
    ]
    group_ids = np.arange(len(features))
    if not blocks:
        return group_ids
    quartiles = [np.quantile(_compute_distances(features[block]), 0.75) for block in blocks]
    typical = np.median(quartiles)
    for block in blocks:
        tree = linkage(_compute_distances(features[block]), "average")
        # The last merge would leave one group, and nothing to validate on.
        max_distance = min(_MAX_DISTANCE_RATIO * typical, np.nextafter(tree[-1, 2], -1))
        clusters = fcluster(tree, max_distance, "distance")
        _, first_indices, inverse = np.unique(clusters, return_index=True, return_inverse=True)
        group_ids[block] = block[first_indices[inverse]]
    grouped_fraction = np.mean(np.bincount(group_ids)[group_ids] > 1)
    return group_ids if grouped_fraction >= _MIN_GROUPED_FRACTION else np.arange(len(features))


def group_by_photo(refs: Sequence[SampleRef]) -> np.ndarray | None:
    """Return an id for each sample's photo, by its content; None if no two share a photo."""
    if not any(ref.box for ref in refs):
        return None
    fingerprints = compute_fingerprints(ref._replace(box=None) for ref in refs)
    photos, photo_ids = np.unique(fingerprints, return_inverse=True)
    return photo_ids if len(photos) < len(refs) else None


def merge_groups(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Return the ids of the smallest groups that split no group of either grouping."""
    first_count = first_ids.max() + 1
    node_count = first_count + second_ids.max() + 1
    edges = (np.ones(len(first_ids)), (first_ids, first_count + second_ids))
    _, component_ids = connected_components(coo_array(edges, shape=(node_count, node_count)))
    return np.unique(component_ids[first_ids], return_inverse=True)[1]
