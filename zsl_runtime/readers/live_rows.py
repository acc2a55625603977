"""Reading of CSV or JSON lines as they arrive, with no lookahead."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from zsl_runtime.errors import InputError
from zsl_runtime.readers.delimited import split_rows
from zsl_runtime.readers.long_format import LongLayout, Pivot
from zsl_runtime.readers.table_header import ColumnIndex

_DELIMITERS = ",;\t|"
_LOCATION = "Standard input"


class LiveRow(NamedTuple):
    """One row of live input.

    Attributes:
        number: The line that completed it, from 1.
        values: Its cells by column name, or a list from a JSON array; None if it has an `error`.
        error: Why it cannot be read.
    """

    number: int
    values: Any
    error: str = ""


def _parse_json_line(number: int, line: str) -> LiveRow:
    try:
        values = msgspec.json.decode(line.replace("NaN", "null") if "NaN" in line else line)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        return LiveRow(number, None, f"it is not JSON: {error}.")
    if not isinstance(values, dict | list):
        return LiveRow(number, None, "it is not a JSON object or array.")
    return LiveRow(number, values)


def _parse_csv_line(number: int, line: str, header: list[str], delimiter: str) -> LiveRow:
    row = next(split_rows([line], delimiter), None)
    cells = row.cells if row else line.rstrip("\r\n").split(delimiter)
    if row and row.error:
        return LiveRow(number, None, row.error)
    if len(cells) != len(header):
        return LiveRow(number, None, f"it has {len(cells)} cells, and the header {len(header)}.")
    return LiveRow(number, dict(zip(header, cells, strict=True)))


def _parse_lines(lines: Iterable[str], required_names: Sequence[str]) -> Iterator[LiveRow]:
    numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, first_line in numbered_lines:
        first_line = first_line.removeprefix("\ufeff")
        if first_line.lstrip().startswith(("{", "[")):
            yield _parse_json_line(number, first_line)
            yield from (_parse_json_line(*item) for item in numbered_lines)
            return
        delimiter = max(_DELIMITERS, key=first_line.count)
        header = [cell.strip() for row in split_rows([first_line], delimiter) for cell in row.cells]
        if LongLayout.find(dict.fromkeys(header)) is None:
            index = ColumnIndex(header, _LOCATION, used_names=required_names)
            for name in required_names:
                index[name]  # raises now, instead of giving an error for every row
        yield from (_parse_csv_line(*item, header, delimiter) for item in numbered_lines)


def read_live_rows(
    lines: Iterable[str], columns: Sequence[str], kept_columns: Sequence[str] = ()
) -> Iterator[LiveRow]:
    """Yield each row as soon as its line is read. A bad line is a row with an error.

    Args:
        lines: CSV with a header, or JSON lines; a row on each, or in a historian's long format.
        columns: The model's sensors.
        kept_columns: Other columns that a CSV header must have.

    Raises:
        InputError: A CSV header lacks a column, or there is no line.
    """
    pivot = None
    row = None
    is_format_known = False
    for row in _parse_lines(lines, [*columns, *kept_columns]):
        if not is_format_known and isinstance(row.values, dict):
            is_format_known = True
            layout = LongLayout.find({key: key for key in row.values})
            if layout and not row.values.keys() >= set(columns):
                pivot = Pivot(layout, columns)
        yield from _pivot_line(pivot, row) if pivot and not row.error else [row]
    if row is None:
        raise InputError(f"{_LOCATION} has no row.")
    if pivot:
        yield from (LiveRow(row.number, values) for values in pivot.flush())


def _pivot_line(pivot: Pivot, line: LiveRow) -> list[LiveRow]:
    try:
        return [LiveRow(line.number, values) for values in pivot.add_line(line.values)]
    except (KeyError, TypeError):
        return [LiveRow(line.number, None, "it lacks a field that the first line has.")]
