"""Validation folds of samples that are regions."""

import numpy as np
import pytest
import torch

from zsl_runtime import InputError
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.splits import create_class_folds

CLASS_COUNT = 10


def create_dataset(photos, labels, groups=()):
    """Return regions of one-pixel photos, whose content is their number in `photos`."""
    names = [f"class {index}" for index in range(max(labels) + 1)]
    refs = [
        SampleRef(np.array([[photo]]), box=(0, 0, 9, 9 + index))
        for index, photo in enumerate(photos)
    ]
    samples = Samples("image", [names[label] for label in labels], refs, groups=list(groups))
    features = torch.randn(len(refs), 64, generator=torch.Generator().manual_seed(0))
    fingerprints = samples.compute_fingerprints()
    descriptions = torch.eye(len(names))
    return TrainingDataset(
        samples, fingerprints, np.array(labels), features, names, [], descriptions
    )


@pytest.mark.parametrize("has_groups", [False, True])
def test_folds_never_split_a_photo(has_groups):
    random = np.random.default_rng(0)
    photos = random.permutation(np.arange(300) // 6)
    groups = np.where(photos < 10, "session", np.arange(300).astype(str))
    labels = random.integers(CLASS_COUNT, size=300)
    dataset = create_dataset(photos, labels, groups if has_groups else ())
    for fold in create_class_folds(dataset, fold_count=5, seed=0):
        assert set(labels[fold.validation_indices]) == set(range(CLASS_COUNT))
        for ids in [photos, groups] if has_groups else [photos]:
            assert not set(ids[fold.train_indices]) & set(ids[fold.validation_indices])


def test_folds_split_by_photo_within_classes_if_every_photo_has_a_rare_class(caplog):
    common_labels = np.repeat(np.arange(CLASS_COUNT), 2).tolist()
    rare_labels = CLASS_COUNT + np.arange(24).reshape(3, 8)
    labels = np.concatenate([[*common_labels, *row] for row in rare_labels])
    photos = np.repeat(np.arange(3), len(labels) // 3)
    for fold in create_class_folds(create_dataset(photos, labels), fold_count=3, seed=0):
        train_pairs = {(photos[index], labels[index]) for index in fold.train_indices}
        assert not train_pairs & {
            (photos[index], labels[index]) for index in fold.validation_indices
        }
        assert set(range(CLASS_COUNT)) <= set(labels[fold.validation_indices])
    assert caplog.text.count("Too few photos") == 1


def test_folds_reject_regions_of_a_single_photo():
    dataset = create_dataset([0] * 40, np.arange(40) % CLASS_COUNT)
    with pytest.raises(InputError, match="at least 2 photos"):
        create_class_folds(dataset, fold_count=3, seed=0)
