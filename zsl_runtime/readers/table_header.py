"""Detection of a table's delimiter and header, and lookup of its columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import is_value
from zsl_runtime.readers.delimited import split_rows
from zsl_runtime.readers.table_rows import Row, get_row_length
from zsl_runtime.readers.units import split_header_unit
from zsl_runtime.utils.names import format_suggestion, normalize_name

MAX_NAME_CHARACTERS = 1000
# The names of the time, the tag and the value in a historian's long format.
LONG_FORMAT_NAMES = (
    ("time", "timestamp", "datetime", "ts", "date"),
    ("tag", "tagname", "sensor", "point", "variable"),
    ("value", "reading"),
)

_DELIMITER_PROBE_LINES = 50
_HINT_PROBE_ROWS = 20
_HINT_PROBE_COLUMNS = 500
_MAX_HEADER_CANDIDATES = 5
_MIN_DECISIVE_HINTS = 3


class HeaderHints(NamedTuple):
    """Normalised column names that identify a header.

    Attributes:
        optional: Names that it may have, the most significant first.
        required: The names of the columns that are used, if those are known.
    """

    optional: list[str]
    required: set[str]


def get_keys(cells: Iterable[str]) -> set[str]:
    """Return the normalised names in a row."""
    return {normalize_name(cell) for cell in cells if len(cell) <= MAX_NAME_CHARACTERS}


def _match_header(rows: Sequence[Row], hints: HeaderHints) -> tuple[int, int]:
    """Return the highest number of known names in a row, and the index of its first such row."""
    best_count = best_index = 0
    for index, row in enumerate(rows if hints.required else rows[:_HINT_PROBE_ROWS]):
        if hints.required:
            count = len(hints.required & get_keys(row.cells))
        else:
            count = len(get_keys(row.cells[:_HINT_PROBE_COLUMNS]).intersection(hints.optional))
            count = count if count >= _MIN_DECISIVE_HINTS else 0
        if count > best_count:
            best_count, best_index = count, index
        if count and count == len(hints.required):
            break
    return best_count, best_index


def _find_modal_row_length(rows: Sequence[Row]) -> tuple[int, int]:
    """Return the most common length of non-empty rows, and the number of rows that have it."""
    counts = Counter(get_row_length(row.cells) for row in rows)
    return max(counts.items(), key=itemgetter(1, 0), default=(0, 0))


def _contains_hint(cells: Sequence[str], hints: HeaderHints) -> bool:
    return not get_keys(cells[:_HINT_PROBE_COLUMNS]).isdisjoint([*hints.optional, *hints.required])


def detect_delimiter(lines: Sequence[str], hints: HeaderHints) -> str:
    """Return the delimiter that separates the known names, or splits `lines` most consistently."""

    def score_delimiter(delimiter: str) -> tuple[int, bool, bool, int]:
        rows = list(split_rows(lines, delimiter))
        valid_rows = (row for row in rows if not row.error)
        row_length, row_count = _find_modal_row_length(
            list(islice(valid_rows, _DELIMITER_PROBE_LINES))
        )
        has_hint = any(_contains_hint(row.cells, hints) for row in rows[:_HINT_PROBE_ROWS])
        return _match_header(rows, hints)[0], has_hint, row_length > 1, row_count

    # The comma loses a tie to a tab or a semicolon, because it may be a decimal mark.
    candidates = "\t;,|" if any(map(re.compile("[\t;|]").search, lines)) else ","
    return max(candidates, key=score_delimiter) if len(candidates) > 1 else candidates


def find_header_index(rows: Sequence[Row], hints: HeaderHints) -> int:
    """Return the index in `rows` of the header, which title rows may precede."""
    match_count, match_index = _match_header(rows, hints)
    if match_count <= 1:  # in the long format, each data row has one sensor's name
        for index, row in enumerate(rows[:_HINT_PROBE_ROWS]):
            keys = get_keys(row.cells[:_HINT_PROBE_COLUMNS])
            if not any(map(keys.isdisjoint, LONG_FORMAT_NAMES)):
                return index
    if 2 * match_count > len(hints.required):
        return match_index
    row_length, _ = _find_modal_row_length(rows)
    candidates = [
        index
        for index, row in enumerate(rows)
        if get_row_length(row.cells) >= row_length
        and 2 * (1 + sum(bool(cell.strip()) for cell in row.cells[1:])) > row_length
    ]
    candidates_with_hint = (
        index
        for index in candidates[:_MAX_HEADER_CANDIDATES]
        if _contains_hint(rows[index].cells, hints)
    )
    header_index = next(candidates_with_hint, candidates[0] if candidates else 0)
    # A header with unnamed columns is shorter than the data rows, but it is not a title.
    previous_cells = rows[header_index - 1].cells if header_index else []
    is_data_row = any(map(is_value, rows[header_index].cells[1:]))
    if is_data_row and get_row_length(previous_cells) > max(1, row_length // 2):
        return header_index - 1
    return header_index


class ColumnIndex:
    """Maps column names to indices. A duplicate name is an error only when it is looked up.

    Args:
        names: The column names, in order.
        location: The file or argument that error messages start with.
        schema: The model's columns. One that has a unit also matches a header with any unit,
            which the caller must compare.
        used_names: Other names that are in use, and so are not suggested for a missing column.
    """

    def __init__(
        self,
        names: Sequence[str],
        location: str = "",
        schema: Sequence[ColumnSchema] = (),
        used_names: Collection[str] = (),
    ) -> None:
        self.names = names
        self._message_prefix = f"{location}: " if location else ""
        self._schema = schema
        self._used_names = used_names
        self._indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            if key := normalize_name(name):
                self._indices.setdefault(key, []).append(index)
        for column in schema:
            if column.unit and normalize_name(column.name) not in self._indices:
                self._match_without_unit(column.name)

    def _match_without_unit(self, name: str) -> None:
        key = normalize_name(split_header_unit(name)[0])
        model_keys = get_keys(column.name for column in self._schema)
        indices = [
            index
            for index, header in enumerate(self.names)
            if normalize_name(header) not in model_keys
            and split_header_unit(header)[1]
            and normalize_name(split_header_unit(header)[0]) == key
        ]
        if len(indices) == 1:
            self._indices[normalize_name(name)] = indices

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._indices

    def get(self, name: str) -> int | None:
        """Return the index of `name`, or None if it is unknown."""
        indices = self._indices.get(normalize_name(name))
        if indices and len(indices) > 1:
            raise InputError(
                f"{self._message_prefix}the column {self.names[indices[0]]!r} is listed again as "
                f"{self.names[indices[1]]!r}. Remove or rename one of the two."
            )
        return indices[0] if indices else None

    def __getitem__(self, name: str) -> int:
        index = self.get(name)
        if index is None:
            used_keys = get_keys([*self._used_names, *(column.name for column in self._schema)])
            unused_names = [other for other in self.names if normalize_name(other) not in used_keys]
            suggestion = format_suggestion(name, unused_names)
            raise InputError(f"{self._message_prefix}there is no column {name!r}.{suggestion}")
        return index
