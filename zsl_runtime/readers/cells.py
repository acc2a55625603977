"""Parsing of table cells: numbers in any locale's notation, percentages and booleans."""

import math
import re

MAX_VALUE = 1e15  # beyond this, squares overflow in float32

_MAX_QUOTED_CHARACTERS = 100
_BOOLEAN_VALUES = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_INDEX_WORDS = {"id", "index", "idx", "no", "nr", "#", "row", "sample"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch"}

_NUMBER_PATTERN = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# In 1,234 the separator may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_DECIMAL_NUMBER_PATTERN = re.compile(
    r"[+-]?(?:\d*|\d{1,3}(?:[.,]\d{3})+)([.,])\d+(?:[eE][+-]?\d+)?"
)
_SHORT_INTEGER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}")
_SPACE_SEPARATOR_PATTERN = re.compile(r"(?<=\d)[ \u00a0\u202f'’](?=\d{3}(?!\d))")


class TypedNumber(str):
    """The text of a value that its source stores as a number, so its point is a decimal mark."""

    __slots__ = ()


class UncachedFormula(str):
    """The empty text of a workbook cell whose formula was never calculated."""

    __slots__ = ()
    MESSAGE = (
        "the cell has a formula with no cached value. Open the workbook in a spreadsheet "
        "program and save it again."
    )


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker such as `n/a`."""
    return cell.strip().lower() in _MISSING_VALUES


def is_index_or_time_header(header: str) -> bool:
    """Return whether a column name contains a time word or ends in an index word such as `id`."""
    words = re.findall(r"[a-z]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower())
    return not _TIME_WORDS.isdisjoint(words) or not _INDEX_WORDS.isdisjoint(words[-1:])


def _normalize_number(cell: str) -> str:
    """Remove `%` and space or apostrophe thousands separators, and replace a Unicode minus."""
    text = cell.strip().removesuffix("%").rstrip().replace("\u2212", "-")
    return _SPACE_SEPARATOR_PATTERN.sub("", text)


def is_value(cell: str) -> bool:
    """Return whether `cell` has the form of a number or a boolean."""
    if cell.strip().lower() in _BOOLEAN_VALUES:
        return True
    return bool(_NUMBER_PATTERN.fullmatch(_normalize_number(cell)))


def classify_notation(cell: str) -> str:
    """Return what `cell` shows about the decimal mark.

    Returns:
        "." or "," if that must be the decimal mark; "?." or "?," for an ambiguous separator, as in
        1,234; "integer" for up to three digits; otherwise "".
    """
    if isinstance(cell, TypedNumber):
        return ""
    text = _normalize_number(cell)
    if match := _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        return "?" + match[1]
    if (match := _DECIMAL_NUMBER_PATTERN.fullmatch(text)) and text.count(match[1]) == 1:
        return match[1]
    if match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        return "." if match[1] == "," else ","
    return "integer" if _SHORT_INTEGER_PATTERN.fullmatch(text) else ""


def parse_value(cell: str, decimal_mark: str | None = ".") -> float:
    """Parse a number, a percentage (45% is 0.45) or a boolean (0 or 1).

    Args:
        cell: The text of one cell.
        decimal_mark: Used only for ambiguous numbers such as 1,234. None rejects them.

    Raises:
        ValueError: Its message is worded to follow the cell's location.
    """
    if is_missing(cell):
        message = f"the value is missing ({cell!r}). Fill it in, or remove the row."
        raise ValueError(cell.MESSAGE if isinstance(cell, UncachedFormula) else message)
    if cell.strip().lower() in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[cell.strip().lower()]
    text = _normalize_number(cell)
    if ambiguous_match := _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        if decimal_mark is None:
            raise ValueError(
                f"{cell!r} is ambiguous: it may have a decimal mark or a thousands separator. "
                "Save the table as comma-separated values with decimal points and no thousands "
                "separators."
            )
        if ambiguous_match[1] != decimal_mark:
            text = text.replace(ambiguous_match[1], "")
    elif grouped_match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        text = text.replace(grouped_match[1], "")
    if not _NUMBER_PATTERN.fullmatch(text) or text.count(".") + text.count(",") > 1:
        raise ValueError(f"{cell[:_MAX_QUOTED_CHARACTERS]!r} is not a number.")
    value = float(text.replace(",", "."))
    if not math.isfinite(value) or abs(value) > MAX_VALUE:
        raise ValueError(f"{cell!r} is too large; the limit is {MAX_VALUE:g}.")
    return value / 100 if cell.rstrip().endswith("%") else value
