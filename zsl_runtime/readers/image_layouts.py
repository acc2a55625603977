"""Layouts of labelled images: class directories, split directories and tables of paths."""

import logging
import os
from pathlib import Path

from zsl_runtime.errors import InputError
from zsl_runtime.readers.boxes import create_box_reader
from zsl_runtime.readers.column_scan import CHUNK_ROWS
from zsl_runtime.readers.image_files import (
    HIDDEN_REASON,
    SkippedPaths,
    is_hidden,
    list_entries,
    list_images,
)
from zsl_runtime.readers.image_tables import (
    METADATA_FILE_NAMES,
    create_image_label_reader,
    has_local_images,
    resolve_image_path,
)
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.sample_ref import Box, SampleRef
from zsl_runtime.readers.sample_tables import (
    SPLITS_BY_NAME,
    Annotations,
    Split,
    create_missing_label_error,
    filter_rows,
    open_sample_table,
)
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.concurrency import iter_chunks
from zsl_runtime.utils.names import format_names, normalize_name

log = logging.getLogger(__name__)

LabeledImages = tuple[list[SampleRef], Annotations]


def read_image_table(
    table: Table, split: Split | None, need_labels: bool, options: ReadOptions
) -> LabeledImages:
    """Read the rows of `split` from a table of images. The arguments are `read_samples`'s."""
    read_label = create_image_label_reader(table, options)
    if need_labels and not read_label:
        raise create_missing_label_error(table)
    read_box = create_box_reader(table)
    paths: list[Path] = []
    boxes: list[Box | None] = []
    annotations = Annotations()
    for rows in iter_chunks(filter_rows(table, split), CHUNK_ROWS):
        annotations.add_rows(table, rows, read_label)
        paths += [resolve_image_path(table, row) for row in rows]
        boxes += map(read_box, rows)
    if not annotations.splits and table.path.name in METADATA_FILE_NAMES:
        annotations.splits = _infer_splits(paths, table.path.parent)
    indices = [
        index
        for index in range(len(paths))
        if not (split and annotations.splits)
        or SPLITS_BY_NAME[normalize_name(annotations.splits[index])] == split
    ]
    if split:
        annotations.splits = []
    unlabeled_names = [paths[index].name for index in indices if not annotations.labels[index]]
    if need_labels and unlabeled_names:
        log.warning(
            "%s: skipped %d of its images, which have no class or several: %s.",
            table.path,
            len(unlabeled_names),
            format_names(unlabeled_names),
        )
        indices = [index for index in indices if annotations.labels[index]]
    return [SampleRef(paths[index], box=boxes[index]) for index in indices], annotations.take(
        indices
    )


def _infer_splits(paths: list[Path], root: Path) -> list[str]:
    """Return the split directory of each path; nothing unless all are in one under `root`."""
    depth = len(root.parts)
    names = [path.parts[depth] if root in path.parent.parents else "" for path in paths]
    return names if all(normalize_name(name) in SPLITS_BY_NAME for name in names) else []


def _open_metadata_table(directory: Path, options: ReadOptions) -> Table | None:
    """Return the directory's table of images and labels, if it has one."""
    for name in METADATA_FILE_NAMES:
        if os.path.isfile(directory / name):
            table = open_sample_table(directory / name, options=options)
            if has_local_images(table) and create_image_label_reader(table, options):
                return table
    return None


def _list_subdirectories(directory: Path) -> list[Path]:
    return [
        entry
        for entry in list_entries(directory)
        if os.path.isdir(entry) and not is_hidden(entry.name) and os.access(entry, os.R_OK)
    ]


def _find_split_directories(root: Path) -> list[Path]:
    """Return the train, val and test directories of `root`; nothing if they are classes."""
    directories = _list_subdirectories(root)
    split_directories = [
        path for path in directories if normalize_name(path.name) in SPLITS_BY_NAME
    ]
    has_labels = any(
        _list_subdirectories(path) or any((path / name).exists() for name in METADATA_FILE_NAMES)
        for path in split_directories
    )
    # `train` is also a vehicle, and `valid` the opposite of `invalid`.
    is_only_directory = len(split_directories) == len(directories)
    if len(split_directories) > 1:
        return split_directories if has_labels or is_only_directory else []
    return split_directories if has_labels and is_only_directory else []


def _count_unlisted_images(table: Table, options: ReadOptions, skipped: SkippedPaths) -> None:
    """Add to `skipped` the files beside and below `table` that none of its rows lists."""
    table = open_sample_table(table.path, options=options)
    listed_paths = {os.path.realpath(resolve_image_path(table, row)) for row in table}
    skipped.exclude(table.path)
    for path in list_images(table.path.parent, skipped):
        if os.path.realpath(path) not in listed_paths:
            skipped.add(path, f"not listed in {table.path.name}")


def _read_class_directories(
    directory: Path, need_labels: bool, skipped: SkippedPaths
) -> LabeledImages:
    paths = list(list_images(directory, skipped))
    depth = len(directory.parts)
    top_level_names = [path.name for path in paths if len(path.parts) == depth + 1]
    if top_level_names and need_labels:
        raise InputError(
            f"{directory}: {format_names(top_level_names, max_count=3)} must be inside a directory "
            "that is named after the class, or have a label in a metadata.csv."
        )
    labels = ["" if top_level_names else path.parts[depth] for path in paths]
    return list(map(SampleRef, paths)), Annotations(labels)


def _select_split_directories(
    root: Path, directories: list[Path], split: Split | None, skipped: SkippedPaths
) -> list[Path]:
    """Return those of `directories` that hold `split`, and count the other entries of `root`."""
    for entry in list_entries(root):
        if entry not in directories:
            skipped.add(entry, HIDDEN_REASON if is_hidden(entry.name) else "outside the splits")
    selected_directories = [
        path for path in directories if split in (None, SPLITS_BY_NAME[normalize_name(path.name)])
    ]
    if not selected_directories:
        raise InputError(
            f"{root}: it has the splits {format_names(path.name for path in directories)}, but no "
            f"{split!r}. To read another split, pass its directory, such as {directories[-1]}."
        )
    return selected_directories


def read_image_directory(
    root: Path, split: Split | None, need_labels: bool, options: ReadOptions
) -> LabeledImages:
    """Read the images of `split` under `root`. The arguments are those of `read_samples`."""
    skipped = SkippedPaths(root)

    def read_directory(directory: Path, directory_split: Split | None) -> LabeledImages:
        if not (table := _open_metadata_table(directory, options)):
            return _read_class_directories(directory, need_labels, skipped)
        images = read_image_table(table, directory_split, need_labels, options)
        _count_unlisted_images(table, options, skipped)
        return images

    directories = [] if _open_metadata_table(root, options) else _find_split_directories(root)
    if directories:
        directories = _select_split_directories(root, directories, split, skipped)
        parts = {path.name: read_directory(path, None) for path in directories}
        refs, annotations = _concatenate_splits(parts)
        annotations.splits = [] if split else annotations.splits
    else:
        refs, annotations = read_directory(root, split)
    skipped.log_summary()
    return refs, annotations


def _concatenate_splits(parts: dict[str, LabeledImages]) -> LabeledImages:
    """Join the images of each split name. An image without a group is a group of its own."""
    all_refs: list[SampleRef] = []
    all_annotations = Annotations()
    has_groups = any(annotations.groups for _, annotations in parts.values())
    for name, (refs, annotations) in parts.items():
        all_refs += refs
        all_annotations.labels += annotations.labels
        all_annotations.splits += [name] * len(refs)
        if has_groups:
            all_annotations.groups += annotations.groups or [str(ref.source) for ref in refs]
    return all_refs, all_annotations
