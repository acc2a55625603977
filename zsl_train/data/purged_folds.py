"""Class folds of a monitored dataset, purged so that no window spans training and validation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.inference.detection import get_normal_score
from zsl_runtime.metrics import Margins
from zsl_runtime.utils.names import format_names
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.monitoring import MonitoredDataset
from zsl_train.data.splits import Fold, create_class_folds

FoldFactory = Callable[[TrainingDataset, int, int], list[Fold]]  # takes a fold count and a seed
_MISSED_MARGIN = get_normal_score(is_alarm=False)


def create_purged_folds(
    dataset: TrainingDataset,
    fold_count: int,
    seed: int,
    create_folds: FoldFactory = create_class_folds,
) -> list[Fold]:
    """Return `create_folds` of the faults, with the normal class in every training set.

    The detector decides the normal class, so it is never unseen and has no validation rows. A
    dataset without a monitor gets the folds as they are.
    """
    if not isinstance(dataset, MonitoredDataset):
        return create_folds(dataset, fold_count, seed)
    fault_indices = np.flatnonzero(dataset.labels != dataset.normal_index)
    faults = _select_rows(dataset, fault_indices)
    folds = create_folds(faults, fold_count, seed)
    return [_purge_fold(dataset, fold, fault_indices) for fold in folds]


def _select_rows(dataset: MonitoredDataset, indices: np.ndarray) -> TrainingDataset:
    """Return the rows at `indices` as a table, whose folds hold out blocks of rows or groups."""
    labels = dataset.labels[indices]
    samples = replace(dataset.samples.take(indices), kind="table")
    pairs = set(zip(labels.tolist(), samples.groups, strict=False))
    has_single_run = (np.bincount([label for label, _ in pairs]) == 1).any()
    if has_single_run and (dataset.monitor.window > 1 or dataset.monitor.detector):
        samples = replace(samples, groups=[])
    return replace(dataset, samples=samples, labels=labels)


def _purge_fold(dataset: MonitoredDataset, fold: Fold, fault_indices: np.ndarray) -> Fold:
    """Return a `fold` of the rows at `fault_indices` as a purged one of the whole `dataset`."""
    is_training = dataset.labels == dataset.normal_index
    is_training[fault_indices[fold.train_indices]] = True
    is_seen = np.bincount(dataset.labels[is_training], minlength=len(dataset.names)) > 0
    validation_indices = fault_indices[fold.validation_indices]
    is_training &= ~_find_overlapping_rows(dataset, validation_indices)
    if len(lost := np.setdiff1d(np.flatnonzero(is_seen), dataset.labels[is_training])):
        raise InputError(
            f"--window {dataset.monitor.window} is too long to validate "
            f"{format_names(dataset.names[index] for index in lost)}: every window overlaps a "
            "held-out one. Shorten the window, or add rows."
        )
    return Fold(
        train_indices=np.flatnonzero(is_training),
        validation_indices=validation_indices,
        seen_classes=dataset.sort_by_name(is_seen),
        unseen_classes=fold.unseen_classes[~is_seen[fold.unseen_classes]],
    )


def gate_fold_scores(scores: np.ndarray, dataset: TrainingDataset, fold: Fold) -> np.ndarray:
    """Return a fold's validation `scores` as after an alarm, which rules out the normal class."""
    if isinstance(dataset, MonitoredDataset) and dataset.normal_index is not None:
        scores[:, fold.classes == dataset.normal_index] = get_normal_score(is_alarm=True)
    return scores


def discount_missed_rows(margins: Margins, dataset: TrainingDataset, fold: Fold) -> Margins:
    """Return a fold's `margins` in which a row without an alarm is wrong at every γ."""
    if not isinstance(dataset, MonitoredDataset):
        return margins
    margin = np.where(dataset.is_alarm[fold.validation_indices], margins.margin, _MISSED_MARGIN)
    return replace(margins, margin=margin, seen_gain=margins.seen_gain * (margin == margins.margin))


def _find_overlapping_rows(dataset: MonitoredDataset, indices: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose windows share a reading with that of one of `indices`."""
    lookback = dataset.monitor.lookback_rows
    offsets = dataset.run_offsets
    run_ends = np.append(np.flatnonzero(offsets == 0)[1:], len(offsets))
    starts = indices - np.minimum(offsets[indices], lookback)
    ends = np.minimum(indices + lookback + 1, run_ends[np.searchsorted(run_ends, indices, "right")])
    size = len(offsets) + 1
    changes = np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)
    return changes.cumsum()[:-1] > 0
