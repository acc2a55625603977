"""Class folds."""

import numpy as np
import pandas as pd
import pytest
import torch

from zsl_runtime import InputError
from zsl_train import train
from zsl_train.data.loading import build_dataset
from zsl_train.data.splits import create_class_folds

CPU = torch.device("cpu")


def test_folds_hold_out_classes_and_last_table_rows(synthetic_data):
    features, labels = synthetic_data.train
    dataset = build_dataset((pd.DataFrame(features), labels), synthetic_data.classes, device=CPU)
    for fold in create_class_folds(dataset, fold_count=5, seed=0):
        train_labels = dataset.labels[fold.train_indices]
        validation_labels = dataset.labels[fold.validation_indices]
        assert set(train_labels) == set(fold.seen_classes)
        assert len(fold.unseen_classes) == 5
        for label in fold.seen_classes:
            last_train_index = fold.train_indices[train_labels == label].max()
            assert last_train_index < fold.validation_indices[validation_labels == label].min()


@pytest.mark.parametrize(
    "get_group",
    [lambda index: index // 6, lambda index: index % 4],
    ids=["within classes", "across classes"],
)
def test_folds_never_split_group(synthetic_data, get_group):
    features, labels = synthetic_data.train
    groups = get_group(np.arange(len(labels)))
    dataset = build_dataset((features, labels, groups), synthetic_data.classes, device=CPU)
    for fold in create_class_folds(dataset, fold_count=5, seed=0):
        assert len(fold.validation_indices)
        assert not set(groups[fold.train_indices]) & set(groups[fold.validation_indices])


def test_folds_require_two_groups_per_class(synthetic_data):
    features, labels = synthetic_data.train
    with pytest.raises(InputError, match="at least 2 groups"):
        train((features, labels, labels), synthetic_data.classes)
