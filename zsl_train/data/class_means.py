"""The mean of each class's rows."""

import torch
from torch import Tensor


def compute_class_means(rows: Tensor, labels: Tensor) -> Tensor:
    """Return the mean row of each class. Every label from 0 to the largest must occur."""
    counts = torch.bincount(labels)
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_put_((labels,), rows, accumulate=True)
    return sums / counts[:, None]
