"""Recognition and comparison of units in headers and in the rows below them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from zsl_runtime.readers.cells import is_missing, is_value

_HEADER_PATTERN = re.compile(r"(.*\S)\s*(?:\(([^()]+)\)|\[([^\[\]]+)\])")
_UNIT_PATTERN = re.compile(
    r"[numkcdhgμ]?(?:m|g|s|a|v|w|wh|ah|va|var|j|n|nm|pa|bar[ag]?|hz|l|t|mol|ohms?|ω)\^?[23]?"
    r"|[cfk]|psi[ag]?|rpm|pp[mb]v?|db[am]?|ph|lu?x|ntu|atm|torr|mmhg|in|ft|lbs?|gal|[gl]pm|s?cfm"
    r"|mph|sec|min|hr?|rad|percent|pct|rh|volts?|amps?|watts?|celsius|fahrenheit|kelvin|counts?"
    r"|k?scmh|[^/]{1,6}/[a-zμ][^/]{0,5}(?:/\w{1,4})?|[a-z.]{0,4}[%‰][a-z]{0,3}"
)
# The cells of a data logger's rows of aggregations and types, and the captions of such rows.
_METADATA_PATTERN = re.compile(
    r"avg|average|smp|min|max|tot|std|mean|(?:float|u?int)\d*|double|real|integer|number|numeric"
    r"|bool(?:ean)?|string|str|text|continuous|discrete|class|units?|description|type|tag"
)
_STATUS_PATTERN = re.compile(
    r"^[#+-]|\b(?:bad|err(?:or)?|fail\w*|fault|invalid|time ?out|off(?:line)?|no data|none|inf"
    r"|over\w*|under\w*|calib\w*|unknown|missing|shutdown|comm)\b",
    re.IGNORECASE,
)
_UNIT_SYNONYMS = {
    "percent": "%",
    "pct": "%",
    "celsius": "c",
    "fahrenheit": "f",
    "kelvin": "k",
    "volt": "v",
    "volts": "v",
    "amp": "a",
    "amps": "a",
    "sec": "s",
    "1/min": "rpm",
}
_MIN_DESCRIPTION_COUNT = 3


def split_header_unit(header: str) -> tuple[str, str]:
    """Split `flow (l/s)` or `flow [l/s]` into the name and the unit, which may be empty."""
    match = _HEADER_PATTERN.fullmatch(header.strip()) if header.endswith((")", "]")) else None
    return (match[1], (match[2] or match[3]).strip()) if match else (header, "")


def strip_unit(cell: str) -> str:
    """Return the unit in a cell without its brackets; empty for a missing-value marker."""
    unit = cell.strip(" \t()[]")
    return "" if is_missing(unit) else unit


def _normalize_unit(unit: str) -> str:
    text = re.sub(r"[\s^]", "", unicodedata.normalize("NFKC", unit.replace("º", "°")))
    key = re.sub(r"^(?:°|deg(?:rees?)?\.?)(?=.)", "", text.casefold())
    return _UNIT_SYNONYMS.get(key, key)


def is_same_unit(first: str, second: str) -> bool:
    """Compare two units regardless of case and spacing, except that mW is not MW."""
    has_other_prefix = {first[:1], second[:1]} == {"m", "M"} and first[1:] == second[1:] != ""
    return _normalize_unit(first) == _normalize_unit(second) and not has_other_prefix


def _is_unit(cell: str) -> bool:
    is_bracketed = cell.startswith(("(", "[")) and cell.endswith((")", "]"))
    is_degrees = cell.casefold().startswith(("°", "deg"))
    return is_bracketed or is_degrees or bool(_UNIT_PATTERN.fullmatch(_normalize_unit(cell)))


def is_metadata_word(cell: str) -> bool:
    """Return whether `cell` is a word such as `Avg`, `float` or `Units`."""
    return bool(_METADATA_PATTERN.fullmatch(cell.strip(" #:()[]").casefold()))


def classify_annotation(cells: Sequence[str]) -> Literal["units", "metadata", ""]:
    """Return what a row is, from its `cells` in numeric columns; "" if it may be a data row."""
    texts = [cell.strip() for cell in cells if strip_unit(cell)]
    # N is a unit and a boolean.
    if all(map(is_value, texts)) or any(is_value(text) and text != "N" for text in texts):
        return ""
    if any(re.match(r"[\d.,]+(?![\d.,/])", text) or _STATUS_PATTERN.search(text) for text in texts):
        return ""
    if all(map(is_metadata_word, texts)):
        return "metadata"
    if 2 * sum(map(_is_unit, texts)) >= len(texts):
        return "units"
    return "metadata" if len(set(texts)) == len(texts) >= _MIN_DESCRIPTION_COUNT else ""
