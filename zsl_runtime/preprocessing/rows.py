"""The preprocessor for sensor readings and feature vectors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.bundle.schema import ColumnSchema, estimate_schema
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.base import Batch, DecodedBatch, Preprocessor
from zsl_runtime.readers.arrays import ARRAY_SUFFIXES, ArrayFile, coerce_features, find_invalid_rows
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.long_format import pivot_long_table
from zsl_runtime.readers.number_parser import NumberParser
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.table_header import ColumnIndex
from zsl_runtime.readers.table_rows import Row, format_cell
from zsl_runtime.readers.table_sections import PROBE_ROWS
from zsl_runtime.readers.tables import TABLE_SUFFIXES, Table
from zsl_runtime.utils.concurrency import iter_chunks
from zsl_runtime.utils.files import PathLike

_MAX_TABLE_BATCH_SIZE = 1024
_MAX_ITERATOR_BATCH_SIZE = 64  # an iterator may be a live sensor, so few rows are waited for


class RowName(NamedTuple):
    """The name of a row, with the cells that its record repeats."""

    name: str
    kept_cells: dict[str, Any]

    def __str__(self) -> str:
        return self.name


def get_kept_cells(name: object) -> dict[str, Any]:
    """Return the kept cells of a sample's name in a batch; none unless it is a `RowName`."""
    return name.kept_cells if isinstance(name, RowName) else {}


@dataclass(frozen=True)
class RowPreprocessor(Preprocessor):
    """Converts rows to float32 vectors of `feature_dim` values, by name if there are `columns`.

    `schema` applies to text and to named values. Unnamed numbers are on the model's scale already.
    With `kept_columns`, the name of a table's row is a `RowName` that has those cells.
    """

    feature_dim: int
    columns: tuple[str, ...] = ()
    schema: tuple[ColumnSchema, ...] = ()
    kept_columns: tuple[str, ...] = ()

    @cached_property
    def _column_schemas(self) -> dict[int, ColumnSchema]:
        return dict(enumerate(self.schema or estimate_schema(list(self.columns))))

    @cached_property
    def _has_percent_column(self) -> bool:
        return any(column.has_percent_sign for column in self.schema)

    def batch_files(
        self,
        paths: Sequence[PathLike],
        batch_size: int,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
    ) -> Iterator[Batch]:
        """Read tables and feature arrays. A sample's name is `path:row`."""
        for path in map(Path, paths):
            suffix = path.suffix.lower()
            if suffix in ARRAY_SUFFIXES:
                features = ArrayFile(path)["features"]
                features = features.T if suffix == ".mat" else features
                for batch in self._batch_matrix(features, batch_size, str(path)):
                    yield batch._replace(names=[f"{path}:{index + 1}" for index in batch.names])
            elif suffix in TABLE_SUFFIXES and self.columns:
                yield from self._batch_table(path, min(batch_size, _MAX_TABLE_BATCH_SIZE), options)
            else:
                table_form = "a table of sensor readings, or " if self.columns else ""
                raise InputError(
                    f"{path}: this model takes {table_form}an .npz or .mat file of features."
                )

    def rebatch(self, batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
        """Return `batches` unchanged: the best batch size for rows is the same on every device."""
        return iter(batches)

    def conform_samples(self, samples: Samples) -> Samples:
        """Return `samples` with their columns in the order of `self.columns`."""
        if samples.kind == "image":
            raise InputError("This model takes rows of numbers, and these samples are not.")
        return samples.select_columns(self.columns) if samples.columns and self.columns else samples

    def decode(self, batch: Batch) -> DecodedBatch:
        """Return the matrix of `batch`, whose rows were parsed when they were read."""
        return DecodedBatch(batch.values, batch.errors)

    def _batch_iterable(self, samples: Any, batch_size: int) -> Iterator[Batch]:
        if hasattr(samples, "columns") or getattr(samples, "ndim", 0) == 2:
            return self._batch_matrix(samples, batch_size, "The samples")
        if not isinstance(samples, Sequence):
            batch_size = min(batch_size, _MAX_ITERATOR_BATCH_SIZE)
        return self._batch_rows(samples, batch_size)

    def _batch_rows(self, rows: Iterable[Any], batch_size: int) -> Iterator[Batch]:
        for batch_index, chunk in enumerate(iter_chunks(rows, batch_size)):
            yield self._parse_rows(chunk, batch_index * batch_size, self.parse_row)

    def _batch_table(self, path: Path, batch_size: int, options: ReadOptions) -> Iterator[Batch]:
        table = self._open_table(path, options)
        for rows in iter_chunks(table, batch_size):
            yield self._parse_table_rows(table, rows)

    def _open_table(self, path: Path, options: ReadOptions) -> Table:
        schema = list(self._column_schemas.values())
        table = Table(path, options=options, schema=schema)
        table = pivot_long_table(table, options=options, schema=schema)
        for name in (*self.columns, *self.kept_columns):
            table.index[name]  # raises even if the table has no row
        return table

    def _parse_table_rows(self, table: Table, rows: Sequence[Row]) -> Batch:
        values, errors = table.parse_numbers(rows, [table.index[name] for name in self.columns])
        names: Sequence[object] = table.format_row_names(rows)
        if kept := {name: table.index[name] for name in self.kept_columns}:
            names = [
                RowName(str(name), {key: str(row.cells[column]) for key, column in kept.items()})
                for name, row in zip(names, rows, strict=True)
            ]
        return Batch(names, values, errors)

    def _find_columns(self, labels: Iterable[object], location: str = "") -> list[int]:
        return _find_columns(self.columns, tuple(labels), location)

    def _batch_matrix(self, matrix: Any, batch_size: int, location: str) -> Iterator[Batch]:
        is_named = hasattr(matrix, "columns") and bool(self.columns)
        if is_named:
            matrix = matrix.iloc[:, self._find_columns(matrix.columns, location)]
        matrix = np.asarray(matrix)
        if matrix.shape[1:] != (self.feature_dim,):
            raise InputError(
                f"{location}: this model takes rows of {self.feature_dim} values, "
                f"not {matrix.shape}."
            )
        if matrix.dtype.kind in "biuf" and not (is_named and self._has_percent_column):
            for start in range(0, len(matrix), batch_size):
                features = coerce_features(matrix[start : start + batch_size], location)
                yield self._create_batch(features, {}, start)
            return
        parser = self._create_parser(matrix)
        for start in range(0, len(matrix), batch_size):
            rows = matrix[start : start + batch_size]
            yield self._parse_rows(
                rows, start, lambda row: self._parse_values(row, is_named, parser)
            )

    def _create_parser(self, rows: Any) -> NumberParser:
        def read_cells() -> Iterator[list[str]]:
            return (list(map(format_cell, row)) for row in rows)

        first_rows = list(islice(read_cells(), PROBE_ROWS))
        return NumberParser(range(self.feature_dim), first_rows, read_cells, self._column_schemas)

    def _parse_rows(self, rows: Any, start: int, parse_row: Callable[[Any], Any]) -> Batch:
        features = np.zeros((len(rows), self.feature_dim), np.float32)
        errors = {}
        for index, row in enumerate(rows):
            try:
                features[index] = parse_row(row)
            except (TypeError, ValueError, OverflowError) as error:
                errors[index] = format_row_error(error)
        return self._create_batch(features, errors, start)

    def parse_row(self, row: Any) -> Any:
        """Return the numbers of one row, or raise TypeError, ValueError or OverflowError."""
        if hasattr(row, "columns") and len(row) == 1:
            row = row.iloc[0]
        is_named = hasattr(row, "keys") and bool(self.columns)
        if is_named:
            keys = tuple(row.keys())
            row = [row[keys[index]] for index in self._find_columns(keys)]
        elif np.shape(row) != (self.feature_dim,):
            raise InputError(f"this model takes a row of {self.feature_dim} numbers.")
        if isinstance(row, np.ndarray) and row.dtype.kind in "biuf":
            return row
        return self._parse_values(row, is_named)

    def _parse_values(
        self, row: Any, is_named: bool, parser: NumberParser | None = None
    ) -> list[float]:
        """Parse one row. Without a `parser`, no other row affects it."""
        is_scaled = self._has_percent_column and (
            is_named or any(isinstance(value, str) for value in row)
        )
        if not is_scaled and (parser is None or parser.decimal_mark == "."):
            with suppress(ValueError):
                values = [float(value) for value in row]
                if math.isfinite(sum(values)):
                    return values
        parser = parser or self._create_parser([row])
        return [
            self._parse_value(parser, value, column)
            if isinstance(value, str) or (is_named and parser.needs_scaling(column))
            else float(value)
            for column, value in enumerate(row)
        ]

    def _parse_value(self, parser: NumberParser, value: object, column: int) -> float:
        try:
            return parser.parse_cell(format_cell(value), column)
        except ValueError as error:
            prefix = f"column {self.columns[column]!r}: " if self.columns else ""
            raise ValueError(f"{prefix}{error}") from None

    def _create_batch(self, features: np.ndarray, errors: dict[int, str], start: int) -> Batch:
        """Return a batch named from `start`. Each non-finite row is zeroed, and is an error."""
        if invalid_rows := find_invalid_rows(features):
            features = features.copy()
            features[list(invalid_rows)] = 0
        range_errors = {
            index: format_row_error(f"{cause}.") for index, cause in invalid_rows.items()
        }
        return Batch(range(start, start + len(features)), features, range_errors | errors)


def format_row_error(cause: object) -> str:
    """Return the `error` of the record of an unreadable row."""
    return f"This row cannot be read: {cause}"


@lru_cache(maxsize=16)  # the rows of a stream nearly always have the same keys
def _find_columns(columns: tuple[str, ...], labels: tuple[object, ...], location: str) -> list[int]:
    index = ColumnIndex(list(map(str, labels)), location, used_names=columns)
    return [index[name] for name in columns]
