"""Reading of CSV, TSV, xlsx and Parquet files and of pandas frames, by one set of rules."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import MAX_VALUE, UncachedFormula
from zsl_runtime.readers.delimited import split_rows
from zsl_runtime.readers.number_parser import NumberParser
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.table_header import HeaderHints, detect_delimiter, get_keys
from zsl_runtime.readers.table_rows import Row, Workbook, create_rows, read_parquet_rows
from zsl_runtime.readers.table_sections import PROBE_ROWS, Section
from zsl_runtime.readers.text_lines import NUL_MARKER, read_lines
from zsl_runtime.utils.names import format_names, normalize_name

log = logging.getLogger(__name__)

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".parquet"}


class DataFrame(Protocol):
    """The part of `pandas.DataFrame` that is used here. The runtime does not import pandas."""

    @property
    def columns(self) -> Iterable[object]:
        """The column labels."""

    def itertuples(self, index: bool) -> Iterable[Iterable[object]]:
        """Iterate over the values of each row."""

    def rename_axis(self, name: str, /) -> "DataFrame":
        """Return a frame whose index is called `name`."""

    def reset_index(self) -> "DataFrame":
        """Return a frame with the index as its first column."""


class Table:
    """A header and a lazy, single-pass iterator over the data rows below it.

    Args:
        path: A CSV, TSV, xlsx or Parquet file.
        hints: Column names that distinguish the header from title rows above it, and the table's
            sheet from others. The most significant is first.
        frame: A pandas frame to read by the same rules. `path` is then used only in messages.
        options: The codec, the sheet and the columns that the user names.
        schema: The model's columns. Only they affect how numbers are read.

    Attributes:
        columns: The column names, as the header spells them.
        index: Maps a column name to its index.
    """

    def __init__(
        self,
        path: Path,
        hints: Collection[str] = (),
        frame: DataFrame | None = None,
        *,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        schema: Sequence[ColumnSchema] = (),
    ) -> None:
        self.path = path
        self._options = options
        self._schema = schema
        self._delimiter = ","
        self._hints = HeaderHints(
            optional=list(map(normalize_name, hints)),
            required=get_keys([column.name for column in schema] or options.columns),
        )
        self._can_reread = frame is not None or path.is_file()
        self._sections = self._open_sections(frame)
        self._first_section = next(iter(self._sections.values()))
        self.columns = list(self._first_section.columns)
        if not self.columns:
            raise InputError(f"{path}: the file is empty.")
        self.index = self._first_section.index
        self._schema_by_column = self._first_section.map_schema()
        for column, item in self._schema_by_column.items():
            if normalize_name(self.columns[column]) != normalize_name(item.name):
                self.columns[column] = item.name  # the header differs in how it writes the unit
        self._remaining_rows = self._join_sections(Section.read_data_rows)
        self._first_rows = list(islice(self._remaining_rows, PROBE_ROWS))
        self._parsers: dict[tuple[int, ...], NumberParser] = {}
        self._used_columns = tuple(self._schema_by_column) or tuple(
            self.index[name] for name in options.columns if name in self.index
        )
        self._column_parsers: dict[int, NumberParser] = {}

    def _open_sections(self, frame: DataFrame | None) -> dict[str, Section]:
        create_section = partial(Section, str(self.path), hints=self._hints, schema=self._schema)
        suffix = self.path.suffix.lower()
        if frame is not None:

            def read_frame_rows() -> Iterator[Row]:
                return create_rows(chain([frame.columns], frame.itertuples(index=False)))

            return {"": create_section(read_frame_rows, has_title=False)}
        if suffix == ".parquet":
            return {"": create_section(partial(read_parquet_rows, self.path), has_title=False)}
        if suffix in (".xlsx", ".xlsm"):
            return self._open_sheets(Workbook(self.path))
        return {"": create_section(self._open_text(), delimiter=self._delimiter)}

    def _open_text(self) -> Callable[[], Iterator[Row]]:
        """Detect the delimiter, and return a function that reads the rows from the start."""
        open_lines = partial(read_lines, self.path, self._options.encoding)
        lines = open_lines()
        first_lines = list(islice(lines, PROBE_ROWS))
        if first_lines and (declaration := re.fullmatch(r'"?sep=([^"\r\n ])"?\s*', first_lines[0])):
            self._delimiter = declaration[1]
            first_lines[0] = "\n"  # an empty line preserves the line numbers
        else:
            self._delimiter = detect_delimiter(first_lines, self._hints)
        delimiter = self._delimiter
        open_files = [lines]  # a pipe can be opened only once

        def read_rows() -> Iterator[Row]:
            rest = open_files.pop() if open_files else islice(open_lines(), len(first_lines), None)
            return split_rows(chain(first_lines, rest), delimiter)

        return read_rows

    def _open_sheets(self, workbook: Workbook) -> dict[str, Section]:
        names = workbook.visible_sheets
        # The option applies to all workbooks of a command, also to one with nothing to select.
        if (requested := self._options.sheet) is not None and len(workbook.sheets) > 1:
            names = [name for name in workbook.sheets if name.casefold() == requested.casefold()]
        if not names:
            raise InputError(
                f"{self.path}: --sheet must be one of "
                f"{format_names(workbook.sheets, max_count=20)}, not {requested!r}."
            )
        sections = {
            name: Section(
                f"{self.path}, sheet {name!r}" if len(names) > 1 else str(self.path),
                partial(workbook.read_rows, name),
                self._hints,
                self._schema,
            )
            for name in names
        }
        selected = self._select_sheets(sections)
        for name in workbook.sheets if requested is None else ():
            if name not in sections:
                log.warning("%s: skipped the hidden sheet %r.", self.path, name)
            elif name not in selected and sections[name].columns:
                log.warning(
                    "%s: skipped the sheet %r, which lacks a needed column.", self.path, name
                )
        return {name: sections[name] for name in selected}

    def _select_sheets(self, sections: dict[str, Section]) -> list[str]:
        """Return the sheets with the model's columns; without a model, the only suitable sheet."""
        names = [name for name, section in sections.items() if section.columns] or [*sections][:1]
        if self._schema:
            counts = {
                name: sum(column.name in sections[name].index for column in self._schema)
                for name in names
            }
            complete = [name for name in names if counts[name] == len(self._schema)]
            return complete or [max(names, key=counts.__getitem__)]
        for hint in [*self._hints.optional, *self._options.columns]:
            names = [name for name in names if hint in sections[name].index] or names
        if len(names) > 1:
            raise InputError(
                f"{self.path}: the sheets {format_names(names, max_count=20)} could each be the "
                "table. Select one with --sheet."
            )
        return names

    def _join_sections(self, read_rows: Callable[[Section], Iterator[Row]]) -> Iterator[Row]:
        if len(self._sections) == 1:
            return read_rows(self._first_section)
        return chain.from_iterable(
            self._align_rows(name, read_rows(section)) for name, section in self._sections.items()
        )

    def _align_rows(self, sheet: str, rows: Iterator[Row]) -> Iterator[Row]:
        """Yield the rows of `sheet` with their cells in the column order of the first sheet."""
        section = self._sections[sheet]
        indices_by_key = {normalize_name(name): index for index, name in enumerate(section.columns)}
        indices = [indices_by_key.get(normalize_name(name)) for name in self.columns]
        for column, schema in self._schema_by_column.items():
            indices[column] = section.index[schema.name]
        for row in rows:
            cells = ["" if index is None else row.cells[index] for index in indices]
            yield Row(row.number, cells, row.error, sheet)

    def __iter__(self) -> Iterator[Row]:
        return chain(self._first_rows, self._remaining_rows)

    def is_unnamed(self, column: int) -> bool:
        """Return whether a column has no name, like the index column that pandas writes."""
        return bool(re.fullmatch(r"(unnamed:\d+)?", normalize_name(self.columns[column])))

    def format_row_names(self, rows: Iterable[Row]) -> list[str]:
        """Return `path:row` for each row, or `path:sheet:row` if several sheets are read."""
        path = str(self.path)
        return [
            f"{path}:{row.sheet}:{row.number}" if row.sheet else f"{path}:{row.number}"
            for row in rows
        ]

    def _format_row_location(self, row: Row) -> str:
        sheet = f", sheet {row.sheet!r}" if row.sheet else ""
        return f"{self.path}{sheet}, row {row.number}"

    def format_location(self, row: Row, column: int) -> str:
        """Return the path, row number and column name of a cell, for an error message."""
        return f"{self._format_row_location(row)}, column {self.columns[column]!r}"

    def validate_row(self, row: Row) -> None:
        """Raise InputError if `row` is too short or too long, or has an unclosed quotation mark."""
        if row.error:
            raise InputError(f"{self._format_row_location(row)}: {row.error}")

    def get_text(self, row: Row, column: int) -> str:
        """Return a cell's stripped text. Raise InputError if it is empty or `row` is invalid."""
        self.validate_row(row)
        cell = row.cells[column]
        if not cell.strip():
            cause = cell.MESSAGE if isinstance(cell, UncachedFormula) else "the cell is empty."
            raise InputError(f"{self.format_location(row, column)}: {cause}")
        if NUL_MARKER in cell:
            raise InputError(f"{self.format_location(row, column)}: the cell has a NUL character.")
        return cell.strip()

    def _read_valid_cells(self) -> Iterator[list[str]]:
        is_complete = len(self._first_rows) < PROBE_ROWS or not self._can_reread
        rows = self._first_rows if is_complete else self._join_sections(Section.reread_data_rows)
        # The main pass raises the same error when it reaches that row.
        with suppress(InputError):
            yield from (row.cells for row in rows if not row.error)

    def _get_parser(self, columns: Sequence[int]) -> NumberParser:
        """Return the parser of the columns that are used together with `columns`."""
        if len(columns) == 1 and columns[0] in self._column_parsers:
            return self._column_parsers[columns[0]]
        for column in columns:
            self.index.get(self.columns[column])  # raises if the name is a duplicate
        if self._used_columns:
            used_columns = {*self._used_columns, *columns}
        elif len(columns) > 1:
            used_columns = {*columns}
        else:  # the caller inspects one column at a time, so any other may be used too
            used_columns = {*columns, *self._candidate_columns}
        key = tuple(sorted(used_columns))
        if key not in self._parsers:
            first_cells = [row.cells for row in self._first_rows if not row.error]
            self._parsers[key] = NumberParser(
                key, first_cells, self._read_valid_cells, self._schema_by_column, self._delimiter
            )
        if len(columns) == 1:
            self._column_parsers[columns[0]] = self._parsers[key]
        return self._parsers[key]

    @cached_property
    def _candidate_columns(self) -> list[int]:
        return [
            column
            for column, name in enumerate(self.columns)
            if normalize_name(name) not in self._hints.optional and not self.is_unnamed(column)
        ]

    def _parse_cell(self, parser: NumberParser, row: Row, column: int) -> float:
        try:
            return parser.parse_cell(row.cells[column], column)
        except ValueError as error:
            raise InputError(f"{self.format_location(row, column)}: {error}") from None

    def parse_number(self, row: Row, column: int) -> float:
        """Return a cell's value, or raise an InputError with the cell's location."""
        self.validate_row(row)
        return self._parse_cell(self._get_parser([column]), row, column)

    def create_schema(self, column: int, values: np.ndarray) -> ColumnSchema:
        """Describe `column`, once all its rows are parsed and `values` are those that are kept."""
        return ColumnSchema(
            name=self.columns[column],
            low=float(values.min()),
            high=float(values.max()),
            has_percent_sign=self._get_parser([column]).needs_scaling(column),
            unit=self._first_section.units.get(column, ""),
        )

    def parse_numbers(
        self, rows: Sequence[Row], columns: Sequence[int]
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Parse the cells of `rows` in `columns`.

        Returns:
            The float32 values, (rows, columns), and a message for each index in `rows` that
            cannot be parsed. The values of such a row are 0.
        """
        parser = self._get_parser(columns)
        values = _convert_plain_rows(rows, columns, parser)
        errors = {}
        for index in np.flatnonzero(~(np.abs(values) <= MAX_VALUE).all(axis=1)).tolist():
            row = rows[index]
            try:
                self.validate_row(row)
                values[index] = [self._parse_cell(parser, row, column) for column in columns]
            except InputError as error:
                values[index] = 0
                errors[index] = str(error)
        return values.astype(np.float32), errors


def _convert_plain_rows(
    rows: Sequence[Row], columns: Sequence[int], parser: NumberParser
) -> np.ndarray:
    """Convert the rows of plain numbers, which are nearly all, quickly. The others are NaN."""
    values = np.full((len(rows), len(columns)), np.nan)
    if not parser.decimal_mark or any(map(parser.needs_scaling, columns)):
        return values
    select_cells: Callable[[list[str]], Any] = itemgetter(*columns)
    if parser.decimal_mark == ",":

        def select_cells(cells: list[str]) -> list[str]:
            return [cells[column].replace(".", "?").replace(",", ".") for column in columns]

    for index, (_, cells, error, _) in enumerate(rows):
        try:
            if not error:
                values[index] = select_cells(cells)
        except ValueError:
            values[index] = np.nan
    return values
