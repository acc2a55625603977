"""Near-copies stay on one side of a fold."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.aligned import create_aligned_data
from zsl_train.data.near_duplicates import group_near_duplicates
from zsl_train.data.splits import create_class_folds


def test_bursts_do_not_straddle_folds():
    dataset = create_aligned_data(count=12).dataset
    bursts = np.arange(len(dataset.labels)) // 3
    jitter = 0.1 * torch.randn(dataset.features.shape, generator=torch.Generator().manual_seed(0))
    dataset = replace(dataset, features=dataset.features[3 * bursts] + jitter)
    for fold in create_class_folds(dataset, fold_count=3, seed=0):
        assert not set(bursts[fold.train_indices]) & set(bursts[fold.validation_indices])
        assert set(dataset.labels[fold.validation_indices]) == set(dataset.labels)
        assert set(dataset.labels[fold.train_indices]) == set(fold.seen_classes)


def test_independent_photos_are_not_grouped():
    dataset = create_aligned_data().dataset
    indices_by_class = np.split(np.arange(len(dataset.labels)), 26)
    assert len(set(group_near_duplicates(dataset.features, indices_by_class))) == 26 * 12


def test_class_of_one_burst_keeps_two_groups():
    features = create_aligned_data(seen=3).dataset.features
    features[:12] = features[0] + 0.01 * features[12:24]
    group_ids = group_near_duplicates(features, np.split(np.arange(36), 3))
    assert len(set(group_ids[:12])) == 2
