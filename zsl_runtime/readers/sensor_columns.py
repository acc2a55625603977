"""Selection of a sample table's sensor columns, from all its training rows."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import MAX_VALUE, is_index_or_time_header
from zsl_runtime.readers.column_scan import ParseFailures, ScannedColumns
from zsl_runtime.readers.leakage import find_leaking_columns
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.sample_tables import RESERVED_COLUMNS
from zsl_runtime.readers.sentinels import encode_labels, find_sentinels
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.names import format_names, normalize_name

log = logging.getLogger(__name__)


def list_candidate_columns(table: Table, options: ReadOptions) -> list[int]:
    """Return the indices of `options.columns`, or else of all named columns with no other role."""
    label_key = normalize_name(options.label_column or "label")
    if label_key in map(normalize_name, options.columns):
        raise InputError(
            f"{table.path}: --columns includes {options.label_column or 'label'!r}, which holds "
            "the labels. Remove it, or name another column with --label-column."
        )
    if options.columns:
        return list(dict.fromkeys(table.index[name] for name in options.columns))
    return [
        column
        for column, name in enumerate(table.columns)
        if normalize_name(name) not in (*RESERVED_COLUMNS, label_key)
        and not table.is_unnamed(column)
    ]


def _describe_failures(name: str, failures: ParseFailures, row_count: int) -> str | None:
    """Return the reason to skip a column with unparsed cells; None if they are errors."""
    # This includes the numbers that do not parse, such as ambiguous ones.
    number_count = row_count - failures.text_count - failures.missing_count
    if not number_count:
        return f"text, such as {failures.example!r}" if failures.text_count else "empty"
    if failures.text_count > number_count:
        return (
            f"text, such as {failures.example!r}, in {failures.text_count:,} of {row_count:,} "
            "rows, which must be filled in or removed if this is a sensor"
        )
    if is_index_or_time_header(name) and failures.count > row_count / 2:
        return "an id or a clock"
    return None


def _find_skip_reasons(
    table: Table, scanned: ScannedColumns, labels: Sequence[str], is_training: np.ndarray
) -> dict[int, str]:
    reasons = {
        column: reason
        for column, failures in scanned.failures.items()
        if (reason := _describe_failures(table.columns[column], failures, len(labels)))
    }
    values = scanned.values if is_training.all() else scanned.values[is_training]
    indices = {column: index for index, column in enumerate(scanned.columns)}
    sentinel_masks = find_sentinels(values)
    class_indices = encode_labels(labels)[is_training]

    def get_values(column: int) -> np.ndarray:
        column_values = values[:, indices[column]].astype(np.float64)
        if column in scanned.float64_values:
            column_values = scanned.float64_values[column][is_training]
        column_values[sentinel_masks.get(indices[column], [])] = np.nan
        return column_values

    for index, mask in sentinel_masks.items():
        if mask.mean() > 0.5:
            reasons[scanned.columns[index]] = (
                f"a sentinel value, such as {values[mask.argmax(), index]:g}, in {mask.sum():,} "
                f"of {len(mask):,} rows"
            )
    magnitudes = np.maximum(np.fmax.reduce(values), -np.fmin.reduce(values))
    for index in np.flatnonzero(magnitudes > MAX_VALUE).tolist():
        if (np.abs(values[:, index]) > MAX_VALUE).mean() > 0.5:
            reasons.setdefault(scanned.columns[index], f"an id or a clock, above {MAX_VALUE:g}")
    names = {column: table.columns[column] for column in indices if column not in reasons}
    return reasons | find_leaking_columns(names, get_values, class_indices, set(labels))


def _format_reasons(table: Table, reasons: dict[int, str]) -> str:
    names_by_reason = defaultdict(list)
    for column, reason in sorted(reasons.items()):
        names_by_reason[reason].append(table.columns[column])
    return "; ".join(
        f"{format_names(names, max_count=20)} ({reason})"
        for reason, names in names_by_reason.items()
    )


def find_sensor_columns(
    table: Table, scanned: ScannedColumns, labels: Sequence[str], is_training: np.ndarray
) -> list[int]:
    """Return the indices of the columns that hold measurements, and log the skipped ones.

    Args:
        table: A table of samples.
        scanned: Its candidate columns.
        labels: The label of each row.
        is_training: A mask of the rows whose values decide.

    Raises:
        InputError: If there is no sensor column.
    """
    reasons = _find_skip_reasons(table, scanned, labels, is_training)
    sensor_columns = [column for column in scanned.columns if column not in reasons]
    summary = (
        f"skipped {'the column' if len(reasons) == 1 else 'the columns'} "
        f"{_format_reasons(table, reasons)}. To choose the sensor columns, list them with "
        "--columns; to choose the labels, use --label-column."
    )
    if not sensor_columns:
        raise InputError(
            f"{table.path}: it needs a 'path' column of images, or columns of numbers. Its columns "
            f"are {format_names(table.columns, max_count=10)}"
            + (f"; {summary}" if reasons else ".")
        )
    if reasons:
        log.warning("%s: %s", table.path, summary)
    return [table.index[table.columns[column]] for column in sensor_columns]  # rejects duplicates
