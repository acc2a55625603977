"""Class folds, which treat some seen classes as unseen so that validation needs no test sample."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import normalize_name
from zsl_train.data.dataset import MIN_SEEN_CLASSES, TrainingDataset
from zsl_train.data.near_duplicates import group_by_photo, group_near_duplicates, merge_groups

log = logging.getLogger(__name__)

SMALL_CLASS_COUNT = 25  # below it, class folds are noisy
TINY_CLASS_COUNT = 8  # below it, a fit without two of the classes is unlike the final fit
_VALIDATION_FRACTION = 0.2  # of the classes, and of the other classes' samples or groups
_MAX_VALIDATION_SAMPLES_PER_CLASS = 300
_SHARED_PHOTOS_MESSAGE = (
    "Too few photos can be held out whole without losing a class. Validation still holds out "
    "each class's regions by photo, but other classes' regions of those photos are trained on."
)


@dataclass(frozen=True)
class Fold:
    """A split of a dataset's samples and classes.

    Attributes:
        train_indices: The training samples, which all belong to `seen_classes`.
        validation_indices: The validation samples, by class and shuffled within each class.
        seen_classes: The class indices that the fit has samples of.
        unseen_classes: The class indices that the fit has only descriptions of. Some may have no
            validation samples.
    """

    train_indices: np.ndarray
    validation_indices: np.ndarray
    seen_classes: np.ndarray
    unseen_classes: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        """The seen class indices, followed by the unseen ones."""
        return np.concatenate([self.seen_classes, self.unseen_classes])

    def to_local_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert the dataset's class indices to indices in `classes`."""
        local_labels = np.zeros(self.classes.max() + 1, np.int64)
        local_labels[self.classes] = np.arange(len(self.classes))
        return local_labels[labels]


def create_full_fold(dataset: TrainingDataset) -> Fold:
    """Return the fold of the final fit: every sample, and the classes that really are unseen."""
    all_indices = np.arange(len(dataset.labels))
    return Fold(
        train_indices=all_indices,
        validation_indices=all_indices[:0],
        seen_classes=dataset.sort_by_name(dataset.seen),
        unseen_classes=dataset.sort_by_name(~dataset.seen),
    )


def create_class_folds(
    dataset: TrainingDataset,
    fold_count: int,
    seed: int,
    *,
    use_predefined_split: bool = True,
    match_final_model: bool = False,
    min_class_count: int = MIN_SEEN_CLASSES,
) -> list[Fold]:
    """Return folds that each hold out a fifth of the classes and of the other classes' samples.

    With `use_predefined_split`, a dataset that names its validation classes gets just that fold.

    `match_final_model` is for calibration. A tiny job then holds out one class at a time. Its
    folds, and those of a text prior, also get really unseen classes, which have no samples.
    """
    rng = np.random.default_rng(seed)
    classes = dataset.sort_by_name(dataset.seen)
    if len(classes) < min_class_count:
        raise InputError(
            f"Validation needs samples of at least {min_class_count} classes, and there are "
            f"{len(classes)}."
        )
    predefined_names = set(map(normalize_name, dataset.samples.validation_classes))
    predefined_classes = np.array(
        [index for index in classes if normalize_name(dataset.names[index]) in predefined_names],
        int,
    )
    is_tiny = match_final_model and len(classes) < TINY_CLASS_COUNT
    if use_predefined_split and 2 <= len(predefined_classes) <= len(classes) - 2:
        held_out_sets = [predefined_classes]
    else:
        set_size = max(2, round(len(classes) * _VALIDATION_FRACTION))
        set_size = 1 if is_tiny or len(classes) == MIN_SEEN_CLASSES else set_size
        held_out_sets = _draw_held_out_classes(classes, set_size, fold_count, rng)
    add_distractors = is_tiny or (match_final_model and dataset.prompt_alignment is not None)
    return _create_folds(dataset, held_out_sets[:fold_count], rng, add_distractors=add_distractors)


def create_sample_folds(dataset: TrainingDataset, fold_count: int, seed: int) -> list[Fold]:
    """Return folds that hold out samples but no class, so that they have the final classes."""
    held_out_sets = [np.empty(0, int)] * fold_count
    return _create_folds(dataset, held_out_sets, np.random.default_rng(seed), add_distractors=True)


def _create_folds(
    dataset: TrainingDataset,
    held_out_sets: list[np.ndarray],
    rng: np.random.Generator,
    *,
    add_distractors: bool,
) -> list[Fold]:
    """Return a fold for each set of held-out classes.

    With `add_distractors`, really unseen classes join them, up to the final model's number.
    """
    classes = dataset.sort_by_name(dataset.seen)
    unseen_classes = dataset.sort_by_name(~dataset.seen)
    indices_by_class = _group_indices_by_class(dataset.labels, len(dataset.names))
    folds = []
    for held_out_classes in held_out_sets:
        fold = _create_fold(dataset, indices_by_class, classes, held_out_classes, rng)
        missing_count = len(unseen_classes) - len(held_out_classes)
        if add_distractors and missing_count > 0:
            distractors = rng.permutation(unseen_classes)[:missing_count]
            fold = replace(fold, unseen_classes=np.append(fold.unseen_classes, distractors))
        folds.append(fold)
    return folds


def _draw_held_out_classes(
    classes: np.ndarray, set_size: int, min_set_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Partition permutations of `classes`, so that each is held out about equally often."""
    starts = range(0, len(classes) - set_size + 1, set_size)
    held_out_sets: list[np.ndarray] = []
    while len(held_out_sets) < min_set_count:
        shuffled_classes = rng.permutation(classes)
        held_out_sets += [shuffled_classes[start : start + set_size] for start in starts]
    return held_out_sets


def _group_indices_by_class(labels: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return the ascending sample indices of each class in range(class_count)."""
    sorted_indices = np.argsort(labels, kind="stable")
    boundaries = np.bincount(labels, minlength=class_count).cumsum()[:-1]
    return np.split(sorted_indices, boundaries)


def _create_fold(
    dataset: TrainingDataset,
    indices_by_class: list[np.ndarray],
    classes: np.ndarray,
    held_out_classes: np.ndarray,
    rng: np.random.Generator,
) -> Fold:
    is_held_out = np.isin(classes, held_out_classes)
    seen_classes = classes[~is_held_out]
    unseen_mask = np.isin(dataset.labels, held_out_classes)
    split = _split_by_group if dataset.samples.groups else _split_by_sample
    if _get_photo_ids(dataset) is not None:
        split = _split_regions
    train_mask, validation_mask = split(dataset, indices_by_class, seen_classes, unseen_mask, rng)
    validation_blocks = []
    for class_index in classes:
        indices = indices_by_class[class_index]
        shuffled_indices = rng.permutation(indices[validation_mask[indices]])
        validation_blocks.append(shuffled_indices[:_MAX_VALIDATION_SAMPLES_PER_CLASS])
    validation_indices = np.concatenate(validation_blocks)
    if unseen_mask[validation_indices].all():
        raise InputError(
            "Validation must hold out some samples of the seen classes, and there are too few. "
            "Give each class at least 2 samples, from at least 2 groups if there is a group "
            "column, and from at least 2 photos if they are regions."
        )
    return Fold(
        train_indices=np.flatnonzero(train_mask),
        validation_indices=validation_indices,
        seen_classes=seen_classes,
        unseen_classes=classes[is_held_out],
    )


def _split_by_sample(
    dataset: TrainingDataset,
    indices_by_class: list[np.ndarray],
    seen_classes: np.ndarray,
    unseen_mask: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and validation sample masks. Each seen class keeps a training sample."""
    validation_mask = unseen_mask.copy()
    group_ids = _get_near_duplicate_groups(dataset, indices_by_class)
    for class_index in seen_classes:
        indices = indices_by_class[class_index]
        # Adjacent rows of a table are near duplicates, so its last rows are held out as a block.
        if dataset.samples.kind != "table":
            indices = rng.permutation(indices)
        validation_count = min(len(indices) - 1, max(1, round(len(indices) * _VALIDATION_FRACTION)))
        validation_indices = indices[len(indices) - validation_count :]
        if group_ids is not None:
            validation_indices = _extend_to_groups(indices, validation_count, group_ids)
        validation_mask[validation_indices] = True
    return ~validation_mask, validation_mask


def _get_near_duplicate_groups(
    dataset: TrainingDataset, indices_by_class: list[np.ndarray]
) -> np.ndarray | None:
    if dataset.samples.kind != "image":
        return None
    return dataset.get_or_compute(
        "near duplicates", lambda: group_near_duplicates(dataset.features, indices_by_class)
    )


def _extend_to_groups(indices: np.ndarray, min_count: int, group_ids: np.ndarray) -> np.ndarray:
    """Return the whole groups of the last of a class's `indices`, but never all its groups."""
    groups, first_indices, sizes = np.unique(
        group_ids[indices[::-1]], return_index=True, return_counts=True
    )
    order = np.argsort(first_indices)
    group_count = min(int(np.searchsorted(sizes[order].cumsum(), min_count)) + 1, len(groups) - 1)
    return indices[np.isin(group_ids[indices], groups[order[:group_count]])]


def _split_by_group(
    dataset: TrainingDataset,
    indices_by_class: list[np.ndarray],
    seen_classes: np.ndarray,
    unseen_mask: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and validation sample masks, such that no group is in both."""
    validation_mask = _select_validation_groups(
        _get_group_ids(dataset), dataset.labels, indices_by_class, seen_classes, unseen_mask, rng
    )
    if unseen_mask.any() and not (validation_mask & unseen_mask).any():
        raise InputError(
            "Validation cannot hold out any group without losing a whole class. Give each class "
            "samples from at least 2 groups, or remove the group column."
        )
    return ~validation_mask & ~unseen_mask, validation_mask


def _get_group_ids(dataset: TrainingDataset) -> np.ndarray:
    return dataset.get_or_compute(
        "groups", lambda: np.unique(dataset.samples.groups, return_inverse=True)[1]
    )


def _get_photo_ids(dataset: TrainingDataset) -> np.ndarray | None:
    return dataset.get_or_compute("photos", lambda: group_by_photo(dataset.samples.refs))


def _split_regions(
    dataset: TrainingDataset,
    indices_by_class: list[np.ndarray],
    seen_classes: np.ndarray,
    unseen_mask: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample masks of the strictest grouping that validates enough of the classes.

    Whole photos are held out, with their groups or near-copies. If rare classes tie nearly all
    photos to training, only the regions that share a photo and a class stay together.
    """
    labels = dataset.labels
    photo_ids = _get_photo_ids(dataset)
    has_groups = bool(dataset.samples.groups)
    other_ids = (
        _get_group_ids(dataset)
        if has_groups
        else _get_near_duplicate_groups(dataset, indices_by_class)
    )
    assert photo_ids is not None and other_ids is not None
    merged_ids = merge_groups(photo_ids, other_ids)
    base_ids = merged_ids if has_groups else photo_ids
    class_group_ids = np.unique(base_ids * len(indices_by_class) + labels, return_inverse=True)[1]
    splittable_classes = [
        index for index in seen_classes if np.ptp(base_ids[indices_by_class[index]])
    ]
    for group_ids in (merged_ids, base_ids, class_group_ids):
        validation_mask = _select_validation_groups(
            group_ids, labels, indices_by_class, seen_classes, unseen_mask, rng
        )
        is_validated = np.isin(splittable_classes, labels[validation_mask])
        has_unseen = (validation_mask & unseen_mask).any() or not unseen_mask.any()
        if has_unseen and 2 * is_validated.sum() >= len(splittable_classes):
            break
    if group_ids is class_group_ids:
        dataset.get_or_compute("photo warning", lambda: log.warning(_SHARED_PHOTOS_MESSAGE))
    return ~validation_mask & ~unseen_mask, validation_mask


def _select_validation_groups(
    group_ids: np.ndarray,
    labels: np.ndarray,
    indices_by_class: list[np.ndarray],
    seen_classes: np.ndarray,
    unseen_mask: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the sample mask of a fifth of each class's groups. A seen class keeps one to train."""
    pair_groups, pair_classes = np.unique(np.stack([group_ids, labels])[:, ~unseen_mask], axis=1)
    boundaries = np.bincount(pair_groups, minlength=group_ids.max() + 1).cumsum()[:-1]
    seen_classes_by_group = np.split(pair_classes, boundaries)
    train_group_counts = np.bincount(pair_classes, minlength=len(indices_by_class))  # by class
    is_validation_group = np.array([not len(classes) for classes in seen_classes_by_group])
    for class_index in [*np.unique(labels[unseen_mask]), *seen_classes]:
        groups = rng.permutation(np.unique(group_ids[indices_by_class[class_index]]))
        target_count = max(1, round(len(groups) * _VALIDATION_FRACTION))
        missing_count = target_count - is_validation_group[groups].sum()
        for group in groups[~is_validation_group[groups]]:
            if missing_count > 0 and (train_group_counts[seen_classes_by_group[group]] > 1).all():
                is_validation_group[group] = True
                missing_count -= 1
                train_group_counts[seen_classes_by_group[group]] -= 1
    return is_validation_group[group_ids]


def select_distillation_set(dataset: TrainingDataset, seed: int, min_size: int) -> np.ndarray:
    """Return the shuffled sample indices of a third of the seen classes.

    The other classes then stand in for unseen ones, which no distillation can learn from. With
    fewer than `min_size` samples, the result is empty.
    """
    rng = np.random.default_rng(seed)
    classes = rng.permutation(dataset.sort_by_name(dataset.seen))[: dataset.seen.sum() // 3]
    indices = rng.permutation(np.flatnonzero(np.isin(dataset.labels, classes)))
    return indices if len(indices) >= min_size else indices[:0]
