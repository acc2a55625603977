"""Parsing of the columns of a table or a frame before it is known which of them are sensors."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import MAX_VALUE, is_missing, parse_value
from zsl_runtime.readers.gaps import is_gap
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.tables import Table

MAX_TABLE_VALUES = 2_000_000_000
CHUNK_ROWS = 2048

_PROBE_CELLS = 32
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
# Above this magnitude, float32 may be too coarse for the steps of a clock.
_MIN_FLOAT64_MAGNITUDE = 1e4
_MAX_REVERSAL_FRACTION = 0.2


@dataclass
class ParseFailures:
    """The cells of one column that have no value.

    Attributes:
        count: Their number.
        missing_count: The number that are empty or a missing-value marker.
        text_count: The number that are neither missing nor in the form of a number.
        example: The first of those texts.
        row_number: The row of the first failure.
        message: Its error message.
        error: The row and the message of the first failure that is not a gap, if there is one.
    """

    count: int = 0
    missing_count: int = 0
    text_count: int = 0
    example: str = ""
    row_number: int = 0
    message: str = ""
    error: tuple[int, str] | None = None


class ScannedColumns(NamedTuple):
    """The parsed columns of a table. Keys are the table's column indices.

    Attributes:
        columns: The columns in `values`: those that have a number in some row.
        values: float32, (rows, columns). It is NaN for a failure, and may exceed `MAX_VALUE`.
        float64_values: The exact values of the columns that may be clocks.
        failures: The failures of each column that has any.
    """

    columns: list[int]
    values: np.ndarray
    float64_values: dict[int, np.ndarray]
    failures: dict[int, ParseFailures]


def _parse_oversized_value(cell: str) -> float:
    """Return a finite number above `MAX_VALUE`, which may be a sentinel; NaN for other cells."""
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    is_oversized = MAX_VALUE < abs(value) < math.inf
    return max(-_MAX_FLOAT32, min(value, _MAX_FLOAT32)) if is_oversized else math.nan


def _is_parsable(cell: str) -> bool:
    try:
        parse_value(cell)
    except ValueError:
        return False
    return True


def _may_be_clock(values: np.ndarray) -> bool:
    magnitudes = np.abs(values[:CHUNK_ROWS])
    if len(values) < 2 or not (magnitudes >= _MIN_FLOAT64_MAGNITUDE).mean() > 0.5:
        return False
    is_increase = values[1:CHUNK_ROWS] > values[:CHUNK_ROWS][:-1]
    is_decrease = values[1:CHUNK_ROWS] < values[:CHUNK_ROWS][:-1]
    return bool(min(is_increase.mean(), is_decrease.mean()) < _MAX_REVERSAL_FRACTION)


class ColumnScanner:
    """Parses `columns` a chunk of rows at a time, and records failures instead of raising them.

    Args:
        table: The table that the rows come from.
        columns: The column indices to parse.
        is_strict: If True, all of `columns` are sensors, and a failure that is no gap is raised.
    """

    def __init__(self, table: Table, columns: Sequence[int], *, is_strict: bool) -> None:
        self._table = table
        self._columns = list(columns)
        self._is_strict = is_strict
        self._text_columns = [] if is_strict else list(columns)  # no number so far
        self._numeric_columns = list(columns) if is_strict else []
        self._mixed_columns: list[int] = []  # parsed apart, so that the others stay vectorised
        self._failures: dict[int, ParseFailures] = {}
        self._blocks: list[tuple[int, list[int], np.ndarray]] = []  # first row, columns, values
        self._float64_chunks: dict[int, list[np.ndarray]] = {}
        self._row_count = 0

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Parse the next rows."""
        self._text_columns = [
            column for column in self._text_columns if self._scan_text_column(rows, column)
        ]
        column_groups = [self._numeric_columns, *([column] for column in self._mixed_columns)]
        if (self._row_count + len(rows)) * sum(map(len, column_groups)) > MAX_TABLE_VALUES:
            raise InputError(
                f"{self._table.path}: it exceeds the limit of {MAX_TABLE_VALUES:,} values."
            )
        for columns in map(list, filter(None, column_groups)):
            values, errors = self._table.parse_numbers(rows, columns)
            for index, message in errors.items():
                values[index] = self._parse_invalid_row(rows[index], columns, message)
            self._blocks.append((self._row_count, columns, values))
            if not self._is_strict:
                self._add_float64_values(rows, columns, values)
        self._mixed_columns += [
            column for column in self._numeric_columns if column in self._failures
        ]
        self._numeric_columns = [
            column for column in self._numeric_columns if column not in self._failures
        ]
        self._row_count += len(rows)

    def _scan_text_column(self, rows: Sequence[Row], column: int) -> bool:
        """Return whether `column` still has no number. If it has, schedule it for parsing."""
        counts = Counter([row.cells[column] for row in rows])
        probe_cells = list(islice(counts, _PROBE_CELLS))
        parsable_count = sum(map(_is_parsable, probe_cells))
        if parsable_count == len(probe_cells):
            self._numeric_columns.append(column)
            return False
        if parsable_count or not np.isnan(list(map(_parse_oversized_value, probe_cells))).all():
            self._mixed_columns.append(column)
            return False
        if column not in self._failures:
            self._parse_cell(rows[0], column)
            counts[rows[0].cells[column]] -= 1
        failures = self._failures.setdefault(column, ParseFailures())
        missing_count = sum(counts[cell] for cell in filter(is_missing, counts))
        failures.count += counts.total()
        failures.missing_count += missing_count
        failures.text_count += counts.total() - missing_count
        failures.example = failures.example or next(filterfalse(is_missing, counts), "")
        return True

    def _parse_invalid_row(self, row: Row, columns: list[int], message: str) -> list[float]:
        values = [self._parse_cell(row, column) for column in columns]
        if all(abs(value) <= MAX_VALUE for value in values):  # the row's length is wrong
            raise InputError(message)
        self._table.validate_row(row)
        return values

    def _parse_cell(self, row: Row, column: int) -> float:
        try:
            return self._table.parse_number(row, column)
        except InputError as error:
            message = str(error)
        cell = row.cells[column]
        if not math.isnan(value := _parse_oversized_value(cell)):
            return value
        failures = self._failures.setdefault(
            column, ParseFailures(row_number=row.number, message=message)
        )
        failures.count += 1
        if not is_gap(cell):
            if self._is_strict:
                raise InputError(message)
            failures.error = failures.error or (row.number, message)
        if is_missing(cell):
            failures.missing_count += 1
        elif not _is_parsable(cell):
            failures.text_count += 1
            failures.example = failures.example or cell
        return math.nan

    def _add_float64_values(
        self, rows: Sequence[Row], columns: list[int], values: np.ndarray
    ) -> None:
        for index, column in enumerate(columns):
            if not self._row_count and _may_be_clock(values[:, index]):
                self._float64_chunks[column] = []
            if column in self._float64_chunks:
                exact_values = self._parse_float64(rows, column, values[:, index])
                self._float64_chunks[column].append(exact_values)

    def _parse_float64(self, rows: Sequence[Row], column: int, values: np.ndarray) -> np.ndarray:
        """Return the exact form of the float32 `values`."""
        with suppress(ValueError):
            exact_values = np.array([row.cells[column] for row in rows], np.float64)
            if np.allclose(exact_values, values):  # otherwise the point separates thousands
                return exact_values
        exact_values = values.astype(np.float64)
        for index in np.flatnonzero(np.abs(values) <= MAX_VALUE).tolist():
            exact_values[index] = self._table.parse_number(rows[index], column)
        return exact_values

    def add_frame(self, frame: Any, row_numbers: np.ndarray) -> None:
        """Parse all rows of a pandas frame. Only its non-numeric columns are read as text."""
        kinds = [dtype.kind for dtype in frame.dtypes]
        text_columns = [column for column in self._columns if kinds[column] not in "biuf"]
        for column in self._columns:
            if kinds[column] in "biuf":
                series = frame.iloc[:, column]
                self._add_array(column, series.to_numpy(np.float64, na_value=np.nan), row_numbers)
        self._text_columns = [column for column in self._text_columns if column in text_columns]
        self._numeric_columns = text_columns if self._is_strict else []
        for start in range(0, len(frame) if text_columns else 0, CHUNK_ROWS):
            numbers = row_numbers[start : start + CHUNK_ROWS].tolist()
            rows = [Row(number, [""] * len(self._table.columns)) for number in numbers]
            for column in text_columns:
                series = frame.iloc[start : start + CHUNK_ROWS, column]
                for row, cell in zip(
                    rows, series.astype(str).where(series.notna(), ""), strict=True
                ):
                    row.cells[column] = cell
            self.add_rows(rows)
        self._row_count = len(frame)

    def _add_array(self, column: int, values: np.ndarray, row_numbers: np.ndarray) -> None:
        is_invalid = ~np.isfinite(values)
        if is_invalid.any():
            index = is_invalid.argmax()
            self._failures[column] = ParseFailures(
                count=int(is_invalid.sum()),
                missing_count=int(is_invalid.sum()),
                row_number=int(row_numbers[index]),
                message=f"Sample {row_numbers[index]}: column {self._table.columns[column]!r} is "
                f"{values[index]}. Fill it in, or remove the sample.",
            )
        values = np.where(is_invalid, np.nan, values.clip(-_MAX_FLOAT32, _MAX_FLOAT32))
        self._blocks.append((0, [column], values.astype(np.float32)[:, None]))
        if _may_be_clock(values):
            self._float64_chunks[column] = [values]

    def collect_columns(self) -> ScannedColumns:
        """Return the values of all added rows, and release the chunks."""
        text_columns = set(self._text_columns)
        columns = [column for column in self._columns if column not in text_columns]
        indices = {column: index for index, column in enumerate(columns)}
        values = np.full((self._row_count, len(columns)), np.nan, np.float32)
        while self._blocks:
            start, block_columns, block = self._blocks.pop()
            values[start : start + len(block), [indices[column] for column in block_columns]] = (
                block
            )
        float64_values = {
            column: np.concatenate(chunks) for column, chunks in self._float64_chunks.items()
        }
        return ScannedColumns(columns, values, float64_values, self._failures)
