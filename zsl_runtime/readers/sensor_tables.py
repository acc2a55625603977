"""Reading of labelled sensor rows from a table or a frame."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import MAX_VALUE
from zsl_runtime.readers.column_scan import CHUNK_ROWS, ColumnScanner, ScannedColumns
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.sample_tables import (
    SPLITS_BY_NAME,
    Annotations,
    Split,
    create_label_reader,
    create_missing_label_error,
    filter_rows,
    parse_split,
)
from zsl_runtime.readers.sensor_columns import find_sensor_columns, list_candidate_columns
from zsl_runtime.readers.sentinels import RowNames, filter_sentinel_rows, log_sentinel_rows
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.concurrency import iter_chunks
from zsl_runtime.utils.names import normalize_name


class SensorRows(NamedTuple):
    """The fields of `Samples` that a sensor table has."""

    features: np.ndarray
    columns: list[str]
    schema: list[ColumnSchema]
    annotations: Annotations
    sentinel_message: str = ""


def read_sensor_table(
    table: Table,
    split: Split | None,
    need_labels: bool,
    options: ReadOptions,
    withheld_classes: Collection[str],
) -> SensorRows:
    """Read the rows of `split`. The arguments are those of `read_samples`."""
    read_label = create_label_reader(table, options)
    if need_labels and not read_label:
        raise create_missing_label_error(table)
    columns = list_candidate_columns(table, options)
    scanner = ColumnScanner(table, columns, is_strict=bool(options.columns))
    annotations = Annotations()
    row_numbers = []
    # Automatic selection needs the training rows, whichever split is read.
    scanned_split = None if split == "test" and not options.columns else split
    for rows in iter_chunks(filter_rows(table, scanned_split), CHUNK_ROWS):
        annotations.add_rows(table, rows, read_label)
        if scanned_split:
            annotations.splits.clear()
        scanner.add_rows(rows)
        row_numbers.append(np.array([row.number for row in rows]))
    if not row_numbers:
        return SensorRows(np.empty((0, 0), np.float32), [], [], annotations)
    return _select_rows(
        table,
        scanner.collect_columns(),
        np.concatenate(row_numbers),
        annotations,
        split,
        options,
        withheld_classes,
    )


def read_sensor_frame(
    table: Table,
    frame: Any,
    row_numbers: np.ndarray,
    annotations: Annotations,
    split: Split | None,
    options: ReadOptions,
    withheld_classes: Collection[str],
) -> SensorRows:
    """Read a pandas `frame` of the rows in `split`. `table` has its header."""
    columns = list_candidate_columns(table, options)
    scanner = ColumnScanner(table, columns, is_strict=bool(options.columns))
    scanner.add_frame(frame, row_numbers)
    return _select_rows(
        table, scanner.collect_columns(), row_numbers, annotations, split, options, withheld_classes
    )


def _find_training_rows(annotations: Annotations, withheld_classes: Collection[str]) -> np.ndarray:
    """Return a mask of the rows that training would use; of all rows if there are none."""
    is_training = np.ones(len(annotations.labels), bool)
    if annotations.splits:
        splits = map(SPLITS_BY_NAME.get, map(normalize_name, annotations.splits))
        is_training &= [split == "train" for split in splits]
    if withheld_keys := set(map(normalize_name, withheld_classes)):
        is_training &= [normalize_name(label) not in withheld_keys for label in annotations.labels]
    return is_training if is_training.any() else ~is_training


def _validate_magnitudes(features: np.ndarray, names: RowNames) -> None:
    for index in np.flatnonzero((np.abs(features) > MAX_VALUE).any(axis=1)).tolist():
        column = int(np.nanargmax(np.abs(features[index])))
        raise InputError(
            f"{names.location}, row {names.row_numbers[index]}, column "
            f"{names.column_names[column]!r}: {features[index, column]:g} is too large; the limit "
            f"is {MAX_VALUE:g}."
        )


def _remove_gaps(values: np.ndarray) -> np.ndarray:
    """Return a column's readings, or a 0 if it has none."""
    readings = values[~np.isnan(values)]
    return readings if len(readings) else np.zeros(1)


def _select_rows(
    table: Table,
    scanned: ScannedColumns,
    row_numbers: np.ndarray,
    annotations: Annotations,
    split: Split | None,
    options: ReadOptions,
    withheld_classes: Collection[str],
) -> SensorRows:
    """Select the sensor columns and then the rows of `split`, and describe the result."""
    is_training = _find_training_rows(annotations, withheld_classes)
    columns = scanned.columns
    if not options.columns:
        columns = find_sensor_columns(table, scanned, annotations.labels, is_training)
    failures = [scanned.failures[column] for column in columns if column in scanned.failures]
    if errors := [item.error for item in failures if item.error]:  # a gap is no error, but NaN
        _, message = min(errors)
        advice = " To skip the column, list the others with --columns."
        raise InputError(message if options.columns else message + advice)
    features = scanned.values
    if columns != scanned.columns:
        features = features.take(np.searchsorted(scanned.columns, columns), axis=1)
    names = RowNames(str(table.path), row_numbers, [table.columns[column] for column in columns])

    def keep_rows(indices: np.ndarray) -> None:
        nonlocal features, annotations, names
        if len(indices) < len(features):
            features = features[indices]
            annotations = annotations.take(indices)
            names = names._replace(row_numbers=names.row_numbers[indices])

    sentinel_message = ""
    if split == "train":
        keep_rows(np.flatnonzero(is_training))
        kept_indices, sentinel_message = filter_sentinel_rows(features, annotations.labels, names)
        keep_rows(kept_indices)
    elif split and annotations.splits:
        location = f"{table.path}, column 'split'"
        keep_rows(
            np.flatnonzero([parse_split(name, location) == split for name in annotations.splits])
        )
        annotations = replace(annotations, splits=[])
    _validate_magnitudes(features, names)
    if split == "test":
        log_sentinel_rows(features, names)
    schema = [
        table.create_schema(column, _remove_gaps(values))
        for column, values in zip(columns, features.T, strict=True)
        if len(values)
    ]
    return SensorRows(features, list(names.column_names), schema, annotations, sentinel_message)
