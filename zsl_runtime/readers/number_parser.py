"""Parsing of a table's numbers, whose decimal mark and percent scale depend on other cells."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.readers.cells import (
    MAX_VALUE,
    TypedNumber,
    classify_notation,
    is_value,
    parse_value,
)
from zsl_runtime.readers.units import is_same_unit
from zsl_runtime.utils.concurrency import iter_chunks

_OTHER_MARK = {".": ",", ",": "."}
# A reading is plausible within these factors of the training range. The two readings of 1,234
# differ by a factor of 1000, and those of a percentage by 100.
_SEPARATOR_TOLERANCE = 10
_PERCENT_TOLERANCES = (1.25, 3)
_MIN_PERCENTAGE_POINTS = 10  # as a fraction, this would be 1000%
_MAX_FRACTION = 1.5
_MIN_TYPICAL_CELLS = 5
_TYPICAL_TOLERANCE = 5
_SCAN_CHUNK_ROWS = 1024
_DIGIT_CLASSES = str.maketrans("23456789", "11111111")


def _is_plausible(value: float, schema: ColumnSchema, tolerance: float) -> bool:
    smallest = max(schema.low, -schema.high, 0)
    return smallest / tolerance <= abs(value) <= max(-schema.low, schema.high) * tolerance


def _collect_notations(rows: Iterable[list[str]], columns: Sequence[int]) -> dict[int, set[str]]:
    """Return the results of `classify_notation` in each of `columns`."""
    notations: dict[int, set[str]] = {column: set() for column in columns}
    for chunk in iter_chunks(rows, _SCAN_CHUNK_ROWS):
        for column in columns:
            texts = [cells[column] for cells in chunk if type(cells[column]) is not TypedNumber]
            # Numbers of one shape have one notation, and a column has few shapes.
            shapes = set("\0".join(texts).translate(_DIGIT_CLASSES).split("\0"))
            notations[column].update(map(classify_notation, shapes))
    return notations


class NumberParser:
    """Parses the cells of the columns that are used. No other column affects it.

    The first rows usually show the decimal mark. All rows are scanned only if a cell is ambiguous
    without that, or contradicts it.

    Args:
        columns: The indices of the columns that are used.
        first_rows: The cells of the first rows.
        read_all_rows: Returns the cells of all rows, from the start.
        schema: The training schema of each column that has one.
        delimiter: That of a text file.

    Attributes:
        decimal_mark: The mark that the first rows show or imply, if any.
        percent_columns: The columns in whose first rows a number has a % sign.
    """

    def __init__(
        self,
        columns: Sequence[int],
        first_rows: Sequence[list[str]],
        read_all_rows: Callable[[], Iterable[list[str]]],
        schema: Mapping[int, ColumnSchema],
        delimiter: str = ",",
    ) -> None:
        self._columns = columns
        self._first_rows = first_rows
        self._read_all_rows = read_all_rows
        self._schema = schema
        self._delimiter = delimiter
        self._column_scales: dict[tuple[int, bool], float | None] = {}
        self.percent_columns = {
            column
            for cells in first_rows
            for column in columns
            if "%" in cells[column] and is_value(cells[column])
        }
        self.decimal_mark = self._infer_decimal_mark()
        self._other_mark_pattern = re.compile(f"[_{'.,'.replace(self.decimal_mark or '', '')}]")

    def _infer_decimal_mark(self) -> str | None:
        notations = set().union(*_collect_notations(self._first_rows, self._columns).values())
        marks = notations & {".", ","}
        if marks:
            return marks.pop() if len(marks) == 1 else None
        return None if self._delimiter == ";" or "?," in notations else "."

    @cached_property
    def _notations(self) -> dict[int, set[str]]:
        return _collect_notations(self._read_all_rows(), self._columns)

    @cached_property
    def _column_counts(self) -> Counter[str]:
        """The number of columns in which each notation occurs."""
        return Counter(notation for notations in self._notations.values() for notation in notations)

    def needs_scaling(self, column: int) -> bool:
        """Return whether a number without a % sign may not be the column's value."""
        schema = self._schema.get(column)
        return schema.has_percent_sign if schema else column in self.percent_columns

    def parse_cell(self, cell: str, column: int) -> float:
        """Return a cell's value on the scale of training, or raise ValueError."""
        if not (self.needs_scaling(column) or self._other_mark_pattern.search(cell)):
            try:  # a shortcut for a plain number
                if abs(value := float(cell.replace(",", "."))) <= MAX_VALUE:
                    return value
            except ValueError:
                pass
        value = parse_value(cell, self._find_decimal_mark(cell, column))
        has_sign = "%" in cell
        if not value or (has_sign == self.needs_scaling(column)):
            return value
        if column not in self._schema:
            raise ValueError("some rows have a % sign and others do not.")
        return value * self._find_percent_scale(cell, value, column)

    def _find_decimal_mark(self, cell: str, column: int) -> str | None:
        notation = classify_notation(cell)
        if notation.startswith("?"):
            separator = notation[1]
            if separator == self.decimal_mark:
                return separator
            return self._resolve_separator(cell, separator, column)
        mark = self.decimal_mark
        if mark and notation == _OTHER_MARK[mark] and self._is_contradicted(mark, column):
            raise ValueError(
                f"{cell!r} has the decimal mark {notation!r}, so numbers such as 1{mark}234, which "
                f"were read with the decimal mark {mark!r}, are ambiguous. Use one mark throughout."
            )
        return "."

    def _is_contradicted(self, mark: str, column: int) -> bool:
        """Return whether the other mark in `column` puts numbers read with `mark` in doubt."""
        if self._column_counts[mark]:
            return f"?{mark}" in self._notations[column]
        return bool(self._column_counts[f"?{mark}"])

    def _resolve_separator(self, cell: str, separator: str, column: int) -> str | None:
        """Return the decimal mark for an ambiguous cell, or None if nothing settles it."""
        own_marks = self._notations[column] & {".", ","}
        schema = self._schema.get(column)
        plausible_marks = [
            mark
            for mark in ".,"
            if schema
            and _is_plausible(
                self._read_training_scale(cell, mark, schema), schema, _SEPARATOR_TOLERANCE
            )
        ]
        if len(own_marks) == 1:
            (mark,) = own_marks
            return None if plausible_marks == [_OTHER_MARK[mark]] else mark
        if len(plausible_marks) == 1:
            return plausible_marks[0]
        return None if own_marks else self._infer_from_other_columns(separator, column)

    def _read_training_scale(self, cell: str, mark: str, schema: ColumnSchema) -> float:
        """Return the value of `cell`, or NaN if its percent scale is not that of training."""
        return parse_value(cell, mark) if ("%" in cell) == schema.has_percent_sign else math.nan

    def _infer_from_other_columns(self, separator: str, column: int) -> str | None:
        counts = self._column_counts
        other_mark = _OTHER_MARK[separator]
        is_conventional = separator == ("," if self._delimiter == ";" else ".")
        if counts[separator]:
            return None if counts[other_mark] else separator
        if counts[other_mark]:
            # Without a schema, the other columns may yet be skipped, as clocks or versions.
            is_certain = bool(self._schema) and counts[other_mark] > 1
            return other_mark if is_certain or not is_conventional else None
        if counts[f"?{other_mark}"]:
            return "." if self._delimiter == "," else None
        # Beside 950, 1,200 looks like a thousand; among numbers with three decimals it does not.
        has_integers = "integer" in self._notations[column]
        if is_conventional:
            return None if has_integers and separator == "," else separator
        return "." if has_integers and self._delimiter == "," else None

    def _find_percent_scale(self, cell: str, value: float, column: int) -> float:
        """Return the factor for a cell whose % sign, or lack of one, differs from training."""
        schema = self._schema[column]
        has_sign = "%" in cell
        if (
            has_sign
            and schema.unit
            and not is_same_unit(schema.unit, "%")
            and "%" not in schema.unit
        ):
            raise ValueError(
                f"{cell!r} has a % sign, but the unit in training was {schema.unit!r}."
            )
        if (column, has_sign) not in self._column_scales:
            magnitudes = self._collect_magnitudes(column, has_sign)
            self._column_scales[column, has_sign] = _choose_scale(magnitudes, schema)
        scale = self._column_scales[column, has_sign] or _choose_scale([abs(value)], schema)
        is_fraction = not has_sign and abs(value) <= max(_MAX_FRACTION, schema.high)
        if scale is None and is_fraction and isinstance(cell, TypedNumber):
            return 1  # a program or a spreadsheet stores a percentage as a fraction
        if scale is None:
            readings = (
                f"{100 * value:g} or {value:g}" if has_sign else f"{value:g}% or {100 * value:g}%"
            )
            raise ValueError(
                f"{cell!r} is ambiguous: it has {'a' if has_sign else 'no'} % sign, and may mean "
                f"{readings}. Write it {'without' if has_sign else 'with'} the sign, on the scale "
                "of the training table."
            )
        return scale

    def _collect_magnitudes(self, column: int, has_sign: bool) -> list[float]:
        magnitudes = []
        for cells in self._first_rows:
            if ("%" in cells[column]) == has_sign:
                with suppress(ValueError):
                    magnitudes.append(abs(parse_value(cells[column], self.decimal_mark)))
        return [magnitude for magnitude in magnitudes if magnitude]


def _choose_scale(magnitudes: list[float], schema: ColumnSchema) -> float | None:
    """Return the factor that puts `magnitudes` in the training range, if only one does."""
    largest = max(-schema.low, schema.high)
    if not magnitudes or not math.isfinite(largest):
        return None
    if not schema.has_percent_sign and ("%" in schema.unit or largest >= _MIN_PERCENTAGE_POINTS):
        return 100
    scales = (1, 0.01) if schema.has_percent_sign else (1, 100)
    # A high quantile, because a few cells may be outliers.
    magnitude = sorted(magnitudes)[len(magnitudes) * 9 // 10]
    for tolerance in _PERCENT_TOLERANCES:
        matches = [scale for scale in scales if _is_plausible(magnitude * scale, schema, tolerance)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            break
    if matches and not schema.has_percent_sign and largest > _MAX_FRACTION:
        return 100
    is_typical = len(magnitudes) >= _MIN_TYPICAL_CELLS
    return next(
        (
            scale
            for scale in matches
            if is_typical and magnitude * scale * _TYPICAL_TOLERANCE > largest
        ),
        None,
    )
