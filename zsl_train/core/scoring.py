"""A fitted method's bank rows and class scores, computed in bounded memory."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from zsl_runtime.bundle.class_bank import reduce_class_scores
from zsl_train.core.method import Method
from zsl_train.data.statistics import FitData

_MAX_SCORE_FLOATS = 1 << 22  # held by one call of `score`
_ENTRY_CHUNK_SIZE = 256


def apply_in_chunks(
    function: Callable[[Tensor], Tensor], rows: Tensor, chunk_size: int = 4096
) -> Tensor:
    """Return `function(rows)`, computed on `chunk_size` rows at a time to bound memory."""
    results = [function(chunk) for chunk in rows.split(chunk_size)]
    return results[0] if len(results) == 1 else torch.cat(results)


def compute_entries(method: Method, descriptions: Tensor) -> Tensor:
    """Return `method.entry(descriptions)`, always as (classes, rows, row_dim)."""
    rows = method.entry(descriptions)
    return rows[:, None] if rows.ndim == 2 else rows


def build_bank_rows(
    method: Method, seen_descriptions: Tensor, unseen_descriptions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the bank rows and the class index of each. Seen classes are numbered first."""
    device = seen_descriptions.device
    seen_count = len(seen_descriptions)
    class_count = seen_count + len(unseen_descriptions)
    rows = []
    class_indices = []
    if method.seen_rows is None:
        descriptions = torch.cat([seen_descriptions, unseen_descriptions])
    else:
        descriptions = unseen_descriptions
        rows.append(method.seen_rows)
        if method.seen_class_indices is None:
            class_indices.append(torch.arange(seen_count, device=device))
        else:
            class_indices.append(method.seen_class_indices)
    if len(descriptions):
        entries = apply_in_chunks(
            lambda chunk: compute_entries(method, chunk), descriptions, _ENTRY_CHUNK_SIZE
        )
        rows.append(entries.flatten(0, 1))
        classes = torch.arange(class_count - len(descriptions), class_count, device=device)
        class_indices.append(classes.repeat_interleave(entries.shape[1]))
    return torch.cat(rows), torch.cat(class_indices)


def compute_class_scores(
    method: Method, embeddings: Tensor, rows: Tensor, class_indices: Tensor, seen: Tensor
) -> np.ndarray:
    """Return the raw scores, (samples, classes), in bounded memory. See `Method.score`."""
    chunk_size = max(1, _MAX_SCORE_FLOATS // (len(rows) * method.pair_dim))
    results = []
    for chunk in embeddings.split(chunk_size):
        row_scores = method.score(chunk, rows, class_indices, seen)
        results.append(reduce_class_scores(row_scores.cpu().numpy(), class_indices.cpu().numpy()))
    return results[0] if len(results) == 1 else np.concatenate(results)


def compute_fold_scores(method: Method, embeddings: Tensor, data: FitData) -> np.ndarray:
    """Return `compute_class_scores` for the seen, then the unseen classes of `data`."""
    rows, class_indices = build_bank_rows(method, data.descriptions, data.unseen_descriptions)
    is_seen_row = class_indices < len(data.descriptions)
    return compute_class_scores(method, embeddings, rows, class_indices, is_seen_row)
