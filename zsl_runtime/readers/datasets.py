"""Labelled samples: class directories, tables of images or sensors, and feature arrays."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.arrays import ArrayFile, coerce_features, coerce_names, find_invalid_rows
from zsl_runtime.readers.boxes import read_frame_boxes
from zsl_runtime.readers.image_layouts import read_image_directory, read_image_table
from zsl_runtime.readers.image_tables import get_path_column
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints, list_frames
from zsl_runtime.readers.sample_tables import (
    RUN_COLUMN,
    Annotations,
    Split,
    open_sample_table,
    parse_split,
    read_frame_annotations,
)
from zsl_runtime.readers.sensor_tables import SensorRows, read_sensor_frame, read_sensor_table
from zsl_runtime.readers.sentinels import RowNames, filter_sentinel_rows, log_sentinel_rows
from zsl_runtime.readers.tables import TABLE_SUFFIXES, Table
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.names import NameIndex, normalize_name

log = logging.getLogger(__name__)
T = TypeVar("T")
SampleKind = Literal["image", "table", "features"]

_FRAME_PROBE_ROWS = 2048
_MAX_NAMED_INDICES = 10


@dataclass(frozen=True)
class Samples:
    """Images or rows of numbers, each with a label.

    Attributes:
        kind: "table" for rows with named columns, "features" for rows without.
        labels: Each sample's class name; an empty string if it is unlabelled.
        refs: Each image. Empty for rows.
        features: float32, (samples, feature_dim). Empty for images that are not encoded.
        columns: The name of each feature of a table.
        groups: Each sample's group, if the data has groups.
        runs: Each row's recording, if a table has a `run` column or there are several files.
        splits: Each sample's `split` cell, if a table was read without selecting a split.
        validation_classes: The validation classes that the data set itself specifies.
        schema: The schema of each of `columns`, if they were read from a table.
        sentinel_message: Names the rows that were skipped for a sentinel value, if any were.
    """

    kind: SampleKind
    labels: list[str]
    refs: list[SampleRef] = field(default_factory=list)
    features: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    columns: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    validation_classes: list[str] = field(default_factory=list)
    schema: list[ColumnSchema] = field(default_factory=list)
    sentinel_message: str = ""
    runs: list[str] = field(default_factory=list)

    @classmethod
    def from_arrays(
        cls,
        samples: Any,
        labels: object,
        groups: object = None,
        *,
        split: Split | None = None,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        withheld_classes: Collection[str] = (),
    ) -> "Samples":
        """Validate in-memory samples.

        Args:
            samples: Image paths, a feature matrix, or a pandas frame of paths or sensor columns.
                A frame's `group`, `split` and box columns act as they do in a file.
            labels: An array-like with a label of any type for each sample.
            groups: An array-like with a group for each sample, or None.
            split: As for `read_samples`.
            options: As for `read_samples`.
            withheld_classes: As for `read_samples`.
        """
        label_names = coerce_names(labels)
        group_names = [] if groups is None else coerce_names(groups)
        if len(samples) != len(label_names) or len(group_names) not in (0, len(label_names)):
            raise InputError(
                f"There are {len(samples)} samples but {len(label_names)} labels"
                + (f" and {len(group_names)} groups." if group_names else ".")
            )
        if hasattr(samples, "columns") and len(samples):
            annotations = Annotations(label_names, group_names)
            return _read_frame(samples, annotations, split, options, withheld_classes)
        _reject_column_options(options, "The samples")
        if len(samples) and isinstance(next(iter(samples)), str | Path):
            return cls.from_images(map(Path, samples), label_names, groups=group_names)
        features = coerce_features(samples, "The samples")
        all_samples = cls("features", label_names, features=features, groups=group_names)
        names = RowNames("The samples", np.arange(len(features)) + 1)
        return _validate_rows(all_samples, split, names)

    @classmethod
    def from_images(
        cls,
        images: Iterable[Path | SampleRef],
        labels: list[str],
        *,
        groups: Sequence[str] = (),
        splits: Sequence[str] = (),
    ) -> "Samples":
        """Return samples of image files or of their regions. Each page of a TIFF is a sample."""
        refs = []
        file_indices = []
        for index, (image, group) in enumerate(zip_longest(images, groups)):
            image = image if isinstance(image, SampleRef) else SampleRef(image)
            for ref in list_frames(image.source):
                refs.append(ref._replace(box=image.box, stream_id=group))
                file_indices.append(index)
        files = Annotations(labels, list(groups), list(splits)).take(file_indices)
        return cls("image", files.labels, refs, groups=files.groups, splits=files.splits)

    @cached_property
    def paths(self) -> list[Path]:
        """The file of each image."""
        return [ref.source for ref in self.refs]

    @property
    def inputs(self) -> list[SampleRef] | np.ndarray:
        """The images or the rows, in the form that `Predictor` takes."""
        return self.refs or self.features

    def list_run_names(self) -> list[str]:
        """Return each row's group and run, whose change ends a window; empty if there are none."""
        if self.groups and self.runs:
            return list(map(" ".join, zip(self.groups, self.runs, strict=True)))
        return self.groups or self.runs

    def compute_fingerprints(self) -> np.ndarray:
        """Return a uint64 hash of each sample."""
        return compute_fingerprints(self.inputs)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Samples":
        """Return the samples at `indices`. If they are images, `features` is not indexed."""

        def select_items(items: list[T]) -> list[T]:
            return [items[index] for index in indices] if items else []

        return replace(
            self,
            features=self.features if self.refs else self.features[np.asarray(indices, int)],
            labels=select_items(self.labels),
            refs=select_items(self.refs),
            groups=select_items(self.groups),
            splits=select_items(self.splits),
            runs=select_items(self.runs),
        )

    def select_columns(self, columns: Sequence[str]) -> "Samples":
        """Return these samples with only `columns`, in that order."""
        column_index = NameIndex(self.columns, "column")
        indices = [column_index[name] for name in columns]
        schema = [
            msgspec.structs.replace(self.schema[index], name=name)
            for index, name in zip(indices, columns, strict=True)
            if self.schema
        ]
        features = self.features[:, indices]
        return replace(self, features=features, columns=list(columns), schema=schema)

    def select_split(self, split: Split | None) -> "Samples":
        """Return the samples of `split` as `read_samples` does: "train" skips sentinel rows."""
        indices = np.arange(len(self))
        samples = self
        if split and self.splits:
            indices = indices[[parse_split(name, "'split'") == split for name in self.splits]]
            if not len(indices):
                raise InputError(f"There are no {split} samples: see their 'split' column.")
            samples = replace(self.take(indices), splits=[])
        if self.kind == "image":
            return samples
        samples = _validate_rows(samples, split, RowNames("The samples", indices + 1, self.columns))
        return samples if len(samples) == len(self) else samples.update_ranges()

    def update_ranges(self) -> "Samples":
        """Return these samples, with their own range in each column's schema."""
        if not self.schema:
            return self
        schema = [
            msgspec.structs.replace(
                column, low=float(np.fmin.reduce(values)), high=float(np.fmax.reduce(values))
            )
            for column, values in zip(self.schema, self.features.T, strict=True)
        ]
        return replace(self, schema=schema)


def _validate_rows(samples: Samples, split: Split | None, names: RowNames) -> Samples:
    """Skip the sentinel rows of the training split, and reject other invalid values."""
    row_numbers = names.row_numbers
    if split == "train":
        indices, message = filter_sentinel_rows(samples.features, samples.labels, names)
        if message:
            samples = replace(samples.take(indices), sentinel_message=message)
            row_numbers = row_numbers[indices]
    features = samples.features
    if samples.kind == "table":  # NaN is a gap in a sensor's readings
        features = np.where(np.isnan(features), 0, features)
    for index, cause in find_invalid_rows(features).items():
        raise InputError(f"Sample {row_numbers[index]}: {cause}. Fill it in, or remove the sample.")
    if split == "test":
        log_sentinel_rows(samples.features, names)
    return samples


def _reject_column_options(options: ReadOptions, location: object) -> None:
    if options.columns:
        raise InputError(f"{location}: --columns is for a table of sensors, and this is not one.")


def read_samples(
    path: PathLike,
    split: Split | None = None,
    *,
    columns: Sequence[str] = (),
    splits_file: PathLike | None = None,
    need_labels: bool = True,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    schema: Sequence[ColumnSchema] = (),
    withheld_classes: Collection[str] = (),
) -> Samples:
    """Read the SAMPLES argument in any of its formats.

    Args:
        path: A directory of images, a table, an `.npz` or an xlsa17 features file.
        split: The split to read, if the data has splits. None reads all samples. Only "train"
            skips the rows that have a sentinel value.
        columns: A model's sensor columns; by default, `options.columns`, or else those that
            `find_sensor_columns` selects.
        splits_file: For xlsa17; by default `att_splits.mat` beside the features.
        need_labels: If False, samples without a label get an empty one.
        options: How the user says that files are read.
        schema: A model's schema of `columns`.
        withheld_classes: Classes whose rows have no effect on the columns or their schema.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path}: there is no such file or directory.")
    if path.is_dir() or suffix not in TABLE_SUFFIXES:
        _reject_column_options(options, path)
    if path.is_dir():
        samples = _create_image_samples(*read_image_directory(path, split, need_labels, options))
    elif suffix == ".npz":
        samples = _read_npz(ArrayFile(path), split, need_labels)
    elif suffix == ".mat":
        split_arrays = ArrayFile(Path(splits_file or path.with_name("att_splits.mat")))
        samples = _read_xlsa17(ArrayFile(path), split_arrays, split)
    elif suffix in TABLE_SUFFIXES:
        options = replace(options, columns=tuple(columns) or options.columns)
        table = open_sample_table(path, options.columns, options=options, schema=schema)
        samples = _read_table(table, split, need_labels, options, withheld_classes)
    else:
        raise InputError(
            f"{path}: samples are a directory of class directories, or a .csv, .tsv, .xlsx, "
            ".parquet, .npz or .mat file."
        )
    if not samples.labels:
        raise InputError(f"{path}: there are no {split + ' ' if split else ''}samples in it.")
    return samples


def _create_image_samples(refs: Iterable[SampleRef], annotations: Annotations) -> Samples:
    return Samples.from_images(
        refs, annotations.labels, groups=annotations.groups, splits=annotations.splits
    )


def _create_table_samples(rows: SensorRows) -> Samples:
    return Samples(
        kind="table",
        labels=rows.annotations.labels,
        features=rows.features,
        columns=rows.columns,
        groups=rows.annotations.groups,
        splits=rows.annotations.splits,
        runs=[] if RUN_COLUMN in map(normalize_name, rows.columns) else rows.annotations.runs,
        schema=rows.schema,
        sentinel_message=rows.sentinel_message,
    )


def _read_table(
    table: Table,
    split: Split | None,
    need_labels: bool,
    options: ReadOptions,
    withheld_classes: Collection[str],
) -> Samples:
    if not options.columns and get_path_column(table) is not None:
        return _create_image_samples(*read_image_table(table, split, need_labels, options))
    rows = read_sensor_table(table, split, need_labels, options, withheld_classes)
    return _create_table_samples(rows)


def _read_frame(
    frame: Any,
    annotations: Annotations,
    split: Split | None,
    options: ReadOptions,
    withheld_classes: Collection[str],
) -> Samples:
    table = Table(Path("The frame of samples"), frame=frame.head(_FRAME_PROBE_ROWS))
    indices, annotations = read_frame_annotations(table, frame, annotations, split)
    if len(indices) < len(frame):
        frame = frame.iloc[indices]
    if not options.columns and (path_column := get_path_column(table)) is not None:
        paths = coerce_names(frame.iloc[:, path_column])
        regions = zip(paths, read_frame_boxes(frame), strict=True)
        refs = (SampleRef(Path(path), box=box) for path, box in regions)
        return _create_image_samples(refs, annotations)
    rows = read_sensor_frame(
        table, frame, indices + 1, annotations, split, options, withheld_classes
    )
    return _create_table_samples(rows)


def _read_npz(arrays: ArrayFile, split: Split | None, need_labels: bool) -> Samples:
    features = coerce_features(arrays["features"], str(arrays.path))
    labels = arrays["labels"] if need_labels else arrays.get("labels")
    try:
        indices = np.arange(len(features))
        if split and "split" in arrays:  # before validation, so that other rows have no effect
            split_names = coerce_names(arrays["split"])
            indices = indices[[parse_split(name, "'split'") == split for name in split_names]]

        def select_names(names: np.ndarray, key: str) -> list[str]:
            if names.size != len(features):
                raise InputError(f"There are {len(features)} samples but {names.size} {key}.")
            return coerce_names(names.ravel()[indices])

        samples = Samples(
            kind="features",
            labels=[""] * len(indices) if labels is None else select_names(labels, "labels"),
            features=features if len(indices) == len(features) else features[indices],
            groups=select_names(arrays["group"], "groups") if "group" in arrays else [],
        )
        return _validate_rows(samples, split, RowNames(str(arrays.path), indices + 1))
    except (InputError, IndexError) as error:
        message = str(error).removeprefix(f"{arrays.path}: ")
        raise InputError(f"{arrays.path}: {message}") from error


def _read_xlsa17(arrays: ArrayFile, split_arrays: ArrayFile, split: Split | None) -> Samples:
    class_names = np.array(split_arrays["allclasses_names"])
    labels = class_names[arrays.get_indices("labels", len(class_names))]
    test_indices = np.concatenate(
        [split_arrays.get_indices(key, len(labels)) for key in ("test_seen_loc", "test_unseen_loc")]
    )
    trainval_indices = split_arrays.get_indices("trainval_loc", len(labels))
    train_indices = np.setdiff1d(trainval_indices, test_indices)
    if split == "train" and len(overlap := np.intersect1d(trainval_indices, test_indices)):
        log.warning(
            "%s: 'trainval_loc' overlaps 'test_seen_loc' or 'test_unseen_loc'. Training skipped "
            "%d of its samples (index %s%s).",
            split_arrays.path,
            len(overlap),
            ", ".join(map(str, overlap[:_MAX_NAMED_INDICES] + 1)),
            ", ..." if len(overlap) > _MAX_NAMED_INDICES else "",
        )
    indices = {"train": train_indices, "test": test_indices, None: np.arange(len(labels))}[split]
    features = coerce_features(arrays["features"].T[indices], str(arrays.path))
    samples = Samples("features", coerce_names(labels[indices]), features=features)
    samples = _validate_rows(samples, split, RowNames(str(arrays.path), indices + 1))
    if "val_loc" not in split_arrays:
        return samples
    # In older copies val_loc overlaps the test samples.
    validation_indices = np.intersect1d(
        split_arrays.get_indices("val_loc", len(labels)), train_indices
    )
    return replace(samples, validation_classes=np.unique(labels[validation_indices]).tolist())
