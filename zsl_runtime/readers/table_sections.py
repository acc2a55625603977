"""A header with the data rows below it: a text file, a frame, or one sheet of a workbook."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import is_value
from zsl_runtime.readers.table_header import ColumnIndex, HeaderHints, find_header_index
from zsl_runtime.readers.table_rows import Row, get_row_length
from zsl_runtime.readers.units import (
    classify_annotation,
    is_metadata_word,
    is_same_unit,
    split_header_unit,
    strip_unit,
)
from zsl_runtime.utils.names import format_names, normalize_name

log = logging.getLogger(__name__)

PROBE_ROWS = 200
_MAX_ANNOTATION_ROWS = 10
_TYPE_PROBE_ROWS = 30
_MAX_LOGGED_ROWS = 10


class Section:
    """Finds the header among the rows of one source, and the data rows below it.

    Args:
        location: The start of messages.
        read_rows: Returns the non-empty rows, from the start.
        hints: The names that identify the header.
        schema: The model's columns.
        delimiter: That of a text file; empty for a format whose rows cannot be too short.
        has_title: False if the first row is the header and all others are data.

    Attributes:
        columns: The column names; empty if there is no row.
        units: The unit of each column that the rows read so far give one.
    """

    def __init__(
        self,
        location: str,
        read_rows: Callable[[], Iterator[Row]],
        hints: HeaderHints,
        schema: Sequence[ColumnSchema],
        *,
        delimiter: str = "",
        has_title: bool = True,
    ) -> None:
        self._location = location
        self._read_rows = read_rows
        self._hints = hints
        self._schema = schema
        self._delimiter = delimiter
        self._has_title = has_title
        self._remaining_rows = read_rows()
        probe_rows = list(islice(self._remaining_rows, PROBE_ROWS))
        self._header_index = find_header_index(probe_rows, hints) if has_title and probe_rows else 0
        header = probe_rows[self._header_index] if probe_rows else Row(0, [])
        if header.error:
            raise InputError(f"{location}, row {header.number}: {header.error}")
        self.columns = [cell.strip() for cell in header.cells[: get_row_length(header.cells)]]
        self.index = ColumnIndex(self.columns, location, schema, [*hints.required, *hints.optional])
        self._probe_rows = probe_rows[self._header_index + 1 :]
        self._keys = list(map(normalize_name, self.columns))
        self.units = {
            column: unit
            for column, name in enumerate(self.columns)
            if (unit := split_header_unit(name)[1])
        }
        self._row_units: dict[int, str] = {}
        self._logged_row_count = 0

    def map_schema(self) -> dict[int, ColumnSchema]:
        """Return the schema of each column that the model uses, by index."""
        return {self.index[item.name]: item for item in self._schema if item.name in self.index}

    def read_data_rows(self) -> Iterator[Row]:
        """Return the data rows, each with a cell for every column, and log the other rows."""
        self._validate_units(self.units)
        return self._filter_rows(chain(self._probe_rows, self._remaining_rows), is_logged=True)

    def reread_data_rows(self) -> Iterator[Row]:
        """Return the data rows from the start, independently of `read_data_rows`."""
        rows = islice(self._read_rows(), self._header_index + 1, None)
        return self._filter_rows(rows, is_logged=False)

    def _filter_rows(self, rows: Iterator[Row], is_logged: bool) -> Iterator[Row]:
        column_count = len(self.columns)
        used_columns = list(self.map_schema()) or list(range(column_count))
        # One cell rules out nearly every row as a repeated header.
        key_column = max(used_columns, default=0)
        can_repeat = self._has_title and (column_count > 1 or bool(self._schema))
        names = {*self.columns, *(f"\ufeff{name}" for name in self.columns)} - {""}
        lengths = Counter(len(row.cells) for row in self._probe_rows)
        usual_length = max(lengths, key=lengths.__getitem__, default=0)
        regular_length = column_count if usual_length <= column_count else -1
        annotation_budget = _MAX_ANNOTATION_ROWS * self._has_title
        for row in rows:
            if len(row.cells) != regular_length:
                row = self._fit_row(row, usual_length)
            is_name = can_repeat and row.cells[key_column].strip() in names
            if is_name and self._is_repeated_header(row, used_columns):
                kind = "repeats the header"
                annotation_budget = _MAX_ANNOTATION_ROWS
            elif annotation_budget and (kind := self._read_annotation(row)):
                annotation_budget -= 1
            else:
                annotation_budget = 0
                yield row
                continue
            if is_logged:
                self._log_skipped_row(row, kind)

    def _fit_row(self, row: Row, usual_length: int) -> Row:
        """Pad `row`, and give it an error if its cells may have shifted."""
        cell_count = len(row.cells)
        column_count = len(self.columns)
        value_count = get_row_length(row.cells)
        # If rows end with a delimiter, one that lacks a value still has a cell for each column.
        is_short = (
            cell_count < column_count or value_count < cell_count == column_count < usual_length
        )
        row.cells.extend([""] * (column_count - cell_count))
        if row.error:
            return row
        if value_count > column_count:
            remedy = f", and put quotes around values that contain {self._delimiter!r}"
            return row._replace(
                error=f"it has {value_count} values, but the header names {column_count} columns. "
                f"Name every column{remedy if self._delimiter else ''}."
            )
        if is_short and self._delimiter:
            return row._replace(
                error=f"it has {min(cell_count, column_count - 1)} values, but the header names "
                f"{column_count} columns. Write an empty cell for each value that is missing."
            )
        return row

    def _is_repeated_header(self, row: Row, used_columns: list[int]) -> bool:
        keys = [normalize_name(cell.removeprefix("\ufeff")) for cell in row.cells]
        if all(keys[column] == self._keys[column] for column in used_columns):
            # Names such as 0 and 1 are also values.
            return not all(is_value(self.columns[column]) for column in used_columns)
        used_keys = {self._keys[column] for column in used_columns}
        if used_keys <= set(keys) and not any(map(is_value, used_keys)):
            raise InputError(
                f"{self._location}, row {row.number}: it repeats the header with the columns in "
                "another order. Split the file at this row."
            )
        return False

    def _find_numeric_columns(self) -> list[int]:
        if self._schema:
            return list(self.map_schema())
        rows = self._probe_rows[:_TYPE_PROBE_ROWS]
        return [
            column
            for column, key in enumerate(self._keys)
            if key not in self._hints.optional or key in self._hints.required
            if any(is_value(row.cells[column]) for row in rows[-3:] if column < len(row.cells))
        ]

    def _read_annotation(self, row: Row) -> str:
        """Return what `row` holds if that is units or metadata, and record its units."""
        if row.error:
            is_comment = row.cells[0].startswith("#") and not any(map(is_value, row.cells))
            return "is a comment" if is_comment else ""
        numeric_columns = self._find_numeric_columns()
        kind = classify_annotation([row.cells[column] for column in numeric_columns])
        if not kind or self._has_label(row, numeric_columns):
            return ""
        if kind == "units":
            units = {column: strip_unit(row.cells[column]) for column in numeric_columns}
            units = {column: unit for column, unit in units.items() if unit}
            self._validate_units(units)
            self._record_units(row, units)
        return f"holds {kind}"

    def _has_label(self, row: Row, numeric_columns: list[int]) -> bool:
        """Return whether `row` names a class or a sample, which makes it a data row."""
        columns = [column for column, key in enumerate(self._keys) if key in self._hints.optional]
        if not columns and self._hints.optional:
            columns = [0]
        cells = [row.cells[column] for column in columns if column not in numeric_columns]
        return any(strip_unit(cell) and not is_metadata_word(cell) for cell in cells)

    def _record_units(self, row: Row, units: dict[int, str]) -> None:
        for column, unit in units.items():
            first_unit = self._row_units.setdefault(column, unit)
            if not is_same_unit(unit, first_unit):
                raise InputError(
                    f"{self._location}, row {row.number}, column {self.columns[column]!r}: the "
                    f"unit changes from {first_unit!r} to {unit!r}. Convert the values to one unit."
                )
        self.units.update(units)

    def _validate_units(self, units: dict[int, str]) -> None:
        for column, schema in self.map_schema().items():
            expected = schema.unit or ("%" if schema.has_percent_sign else "")
            unit = units.get(column, "")
            is_model_name = units is self.units and self._keys[column] == normalize_name(
                schema.name
            )
            if not unit or not expected or is_model_name or is_same_unit(unit, expected):
                continue
            if expected != "%" or "%" not in unit:
                raise InputError(
                    f"{self._location}, column {self.columns[column]!r}: the unit is {unit!r}, but "
                    f"the model was trained on {expected!r}. Convert the values to {expected!r}."
                )

    def _log_skipped_row(self, row: Row, kind: str) -> None:
        self._logged_row_count += 1
        if self._logged_row_count <= _MAX_LOGGED_ROWS:
            cells = format_names((cell[:40] for cell in row.cells if cell.strip()), max_count=3)
            log.warning(
                "%s: skipped row %d, which %s: %s.", self._location, row.number, kind, cells
            )
        elif self._logged_row_count == _MAX_LOGGED_ROWS + 1:
            log.warning("%s: more such rows are skipped, from row %d.", self._location, row.number)
