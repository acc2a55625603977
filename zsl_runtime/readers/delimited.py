"""Splitting of delimited text into rows, with recovery from an unclosed quotation mark."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from zsl_runtime.readers.cells import is_value
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.text_lines import MAX_LINE_CHARACTERS

MAX_CELL_LINES = 10_000

_UNCLOSED_QUOTE_MESSAGE = (
    'a quotation mark is not closed. Close it, or write it as "" inside a quoted value.'
)


def split_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the non-empty rows. A line with an unclosed quotation mark is a row with an error."""
    remaining_lines = iter(lines)
    lookahead: deque[str] = deque()
    current_line: list[str] = []
    # This reader gets one line at a time, and raises IndexError if it needs another.
    reader = csv.reader(iter(current_line.pop, None), delimiter=delimiter, skipinitialspace=True)
    number = 0
    while (line := lookahead.popleft() if lookahead else next(remaining_lines, None)) is not None:
        number += 1
        error = ""
        if '"' not in line:
            cells = line.rstrip("\r\n").split(delimiter)
        else:
            _raise_field_limit(len(line))
            current_line.append(line)
            try:
                cells = next(reader)
            except IndexError:
                cells, line_count = _read_multiline_row(line, lookahead, remaining_lines, delimiter)
                number += max(line_count - 1, 0)
                error = "" if line_count else _UNCLOSED_QUOTE_MESSAGE
        if cells[0].strip() or error or any(map(str.strip, cells)):
            yield tuple.__new__(Row, (number, cells, error, ""))  # faster than Row(...)


def _raise_field_limit(length: int) -> None:
    """Raise the csv module's limit, which is process-wide, only if a cell may exceed it."""
    if length > csv.field_size_limit():
        csv.field_size_limit(2 * MAX_LINE_CHARACTERS)


def _split_unquoted(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").replace('"', "").split(delimiter)


def _read_multiline_row(
    first_line: str, lookahead: deque[str], remaining_lines: Iterator[str], delimiter: str
) -> tuple[list[str], int]:
    """Return the cells and the line count of a row whose first line ends inside quotes.

    If the quotation mark is not closed, the count is 0, and the later lines return to `lookahead`.
    """
    lines = [first_line]

    def iter_lines() -> Iterator[str]:
        yield first_line
        length = len(first_line)
        while length < MAX_LINE_CHARACTERS and len(lines) < MAX_CELL_LINES:
            line = lookahead.popleft() if lookahead else next(remaining_lines, None)
            if line is None:
                return
            lines.append(line)
            length += len(line)
            _raise_field_limit(length)
            yield line

    with suppress(csv.Error):
        reader = csv.reader(iter_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
        cells = next(reader)
        # Two stray quotation marks also form a valid cell, which contains the rows between them.
        if sum(_resembles_row(line, cells, delimiter) for line in lines) < 2:
            return cells, len(lines)
    lookahead.extendleft(reversed(lines[1:]))
    return _split_unquoted(first_line, delimiter), 0


def _resembles_row(line: str, cells: list[str], delimiter: str) -> bool:
    """Return whether `line` alone has the length of `cells`, and numbers at the same indices."""
    line_cells = _split_unquoted(line, delimiter)
    if len(line_cells) != len(cells):
        return False
    matches = [is_value(line_cells[index]) for index, cell in enumerate(cells) if is_value(cell)]
    return bool(matches) and all(matches)
