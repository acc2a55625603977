"""Normalisation, lookup and formatting of the names of classes, attributes and columns."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from zsl_runtime.errors import InputError

_MIN_SUGGESTION_SIMILARITY = 0.5
_SEPARATOR_PATTERN = re.compile(r"[\s_]+")
_OPTIONAL_SEPARATOR_PATTERN = re.compile(r"(?<!\d)_|_(?!\d)")


@lru_cache(maxsize=1 << 16)
def normalize_name(name: str) -> str:
    """Return the lookup key of `name`: NFKC, case-folded, without whitespace or underscores.

    A separator between two digits is kept as `_`, so that `t_1_11` differs from `t_11_1`. An
    integer has the same key with and without ".0".
    """
    key = _SEPARATOR_PATTERN.sub("_", _fold_case(name))
    return _remove_zero_fraction(_OPTIONAL_SEPARATOR_PATTERN.sub("", key) if "_" in key else key)


def compute_sort_key(name: str) -> tuple[str, str]:
    """Return the key of the class order that methods are fitted in.

    The tensors of stored runs are in this order, so a change would permute their classes.
    """
    return _SEPARATOR_PATTERN.sub("", _fold_case(name)), normalize_name(name)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _remove_zero_fraction(text: str) -> str:
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def coerce_name(value: object) -> str:
    """Convert a label of any type to a string, without the ".0" that pandas gives integers.

    Raises:
        InputError: If `value` is None, NaN or blank.
    """
    text = value.decode() if isinstance(value, bytes) else str(value)
    if value is None or value != value or not normalize_name(text):
        raise InputError(f"A name or label is missing: it is {value!r}.")
    return _remove_zero_fraction(text)


def escape_control_characters(text: str) -> str:
    """Escape control characters except tab and newline, to prevent terminal escape injection."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Quote the first `max_count` names for a message, and count the rest."""
    quoted_names = [repr(str(name)) for name in names]
    omitted_count = len(quoted_names) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:max_count]) + suffix


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the valid name closest to `name`; "" if none is similar."""
    names_by_key = {normalize_name(valid_name): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(
        normalize_name(name), names_by_key, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY
    )
    return f" Did you mean {names_by_key[matches[0]]!r}?" if matches else ""


class NameIndex:
    """Maps names to their indices, comparing them with `normalize_name`.

    A duplicate in `names`, or subscripting with an unknown name, raises InputError.

    Args:
        names: The names, in index order.
        item_type: The noun for a name in error messages, such as "class" or "column".
        location: The file or argument that error messages start with.
    """

    def __init__(self, names: Sequence[str], item_type: str, location: str = "") -> None:
        self.names = names
        self._item_type = item_type
        self._message_prefix = f"{location}: " if location else ""
        self._indices: dict[str, int] = {}
        for index, name in enumerate(names):
            first_index = self._indices.setdefault(normalize_name(name), index)
            if first_index != index:
                raise InputError(
                    f"{self._message_prefix}the {item_type} {names[first_index]!r} is listed "
                    f"again as {name!r}. Remove or rename one of the two."
                )

    def get(self, name: str) -> int | None:
        """Return the index of `name`, or None if it is unknown."""
        return self._indices.get(normalize_name(name))

    def __getitem__(self, name: str) -> int:
        name = str(name)
        index = self.get(name)
        if index is None:
            suggestion = format_suggestion(name, self.names)
            raise InputError(
                f"{self._message_prefix}there is no {self._item_type} {name!r}.{suggestion}"
            )
        return index
