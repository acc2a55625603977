"""Word-vector text files (GloVe, word2vec): each line has a word and then its vector."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.arrays import find_invalid_rows
from zsl_runtime.readers.tables import TABLE_SUFFIXES
from zsl_runtime.readers.text_lines import read_lines
from zsl_runtime.utils.names import format_names, normalize_name
from zsl_runtime.utils.words import STOP_WORDS, humanize_name

# A file with more words or more stop words is a vocabulary, not a list of classes.
_MAX_CLASS_LIST_WORDS = 20_000
_MAX_CLASS_LIST_STOP_WORDS = 3
_DIMENSION_PROBE_LINES = 3
_MATRIX_PROBE_LINES = 20
_NON_VECTOR_SUFFIXES = {*TABLE_SUFFIXES, ".mat"} - {".txt", ".tab"}
_FLOAT_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)

_Entry = tuple[str, np.ndarray]


def is_vector_file(path: Path, encoding: str = "utf-8") -> bool:
    """Return whether `path` is a text file whose first lines each end in two or more numbers."""
    if not path.is_file() or path.suffix.lower() in _NON_VECTOR_SUFFIXES:
        return False
    first_lines = _read_first_lines(path, encoding, _DIMENSION_PROBE_LINES)
    return bool(first_lines) and all(_count_trailing_numbers(line) >= 2 for line in first_lines)


def read_vectors(
    path: Path, names: Sequence[str] | None, encoding: str = "utf-8"
) -> tuple[list[str], np.ndarray]:
    """Read a vector for each class. A multi-word name that is absent gets its words' mean.

    Args:
        path: A word-vector file, or a matrix without words whose row i belongs to `names[i]`.
        names: The classes to look up. None makes every word of the file a class.
        encoding: The codec of the file.

    Returns:
        The class names and their float32 vectors, (classes, dim).
    """
    first_lines = _read_first_lines(path, encoding, _MATRIX_PROBE_LINES)
    if all(_is_decimal_number(line.split()[0]) for line in first_lines):
        return _read_matrix(path, encoding, names, dim=len(first_lines[0].split()))
    dim = min(
        min(_count_trailing_numbers(line), len(line.split()) - 1)
        for line in first_lines[:_DIMENSION_PROBE_LINES]
    )
    if names is None:
        return _read_class_list(path, encoding, dim)
    return list(names), _look_up_vectors(path, encoding, names, dim)


def _iter_numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield the non-empty lines with their numbers, without word2vec's header of two counts."""
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip() and not (line_number == 1 and re.fullmatch(r"\d+ \d+", line.strip())):
            yield line_number, line.strip()


def _read_first_lines(path: Path, encoding: str, count: int) -> list[str]:
    return [line for _, line in islice(_iter_numbered_lines(path, encoding), count)]


def _is_decimal_number(token: str) -> bool:
    return bool(_FLOAT_PATTERN.fullmatch(token)) and "." in token


def _count_trailing_numbers(line: str) -> int:
    tokens = line.split()
    for count, token in enumerate(reversed(tokens)):
        if not _FLOAT_PATTERN.fullmatch(token):
            return count
    return len(tokens)


def _parse_vector(path: Path, line_number: int, tokens: Sequence[str], dim: int) -> np.ndarray:
    try:
        vector = np.array(tokens, np.float32)
    except ValueError as error:
        raise InputError(
            f"{path}, line {line_number}: {error}. Each word needs {dim} numbers."
        ) from None
    if len(vector) != dim or find_invalid_rows(vector[None]):
        raise InputError(f"{path}, line {line_number}: each word needs {dim} finite numbers.")
    return vector


def _iter_entries(
    path: Path, encoding: str, dim: int, keys: Collection[str] | None = None
) -> Iterator[_Entry]:
    """Yield each word with its vector; with `keys`, only words whose normalised form is a key."""
    for line_number, line in _iter_numbered_lines(path, encoding):
        word, *tokens = line.rsplit(maxsplit=dim)
        if _is_decimal_number(word.split()[-1]):
            tokens.append("0")  # the line has over `dim` numbers: make `_parse_vector` reject it
        if keys is None or normalize_name(word) in keys:
            yield word, _parse_vector(path, line_number, tokens, dim)


def _read_class_list(path: Path, encoding: str, dim: int) -> tuple[list[str], np.ndarray]:
    entries = list(islice(_iter_entries(path, encoding, dim), _MAX_CLASS_LIST_WORDS + 1))
    words = [word for word, _ in entries]
    stop_word_count = len(STOP_WORDS.intersection(words) - {"a", "s"})
    if len(words) > _MAX_CLASS_LIST_WORDS or stop_word_count > _MAX_CLASS_LIST_STOP_WORDS:
        raise InputError(
            f"{path} is a whole vocabulary, not a list of classes. Name the classes too, "
            f"one per line: --classes names.txt --classes {path}"
        )
    return words, np.stack([vector for _, vector in entries])


def _look_up_vectors(path: Path, encoding: str, names: Sequence[str], dim: int) -> np.ndarray:
    keys = {
        normalize_name(term)
        for name in names
        for term in (name, humanize_name(name), *humanize_name(name).split())
    }
    entries = list(_iter_entries(path, encoding, dim, keys))
    vectors_by_word = dict(entries)
    # Files are sorted by frequency, so the first of several spellings takes precedence.
    vectors_by_key = {normalize_name(word): vector for word, vector in reversed(entries)}

    def get_word_vector(word: str) -> np.ndarray | None:
        return vectors_by_word.get(word, vectors_by_key.get(normalize_name(word)))

    def compute_name_vector(name: str) -> np.ndarray | None:
        for spelling in (name, humanize_name(name)):
            if (vector := get_word_vector(spelling)) is not None:
                return vector
        words = humanize_name(name).split()
        word_vectors = [vector for vector in map(get_word_vector, words) if vector is not None]
        return np.mean(word_vectors, axis=0) if len(word_vectors) == len(words) else None

    vectors = list(map(compute_name_vector, names))
    if missing := [name for name, vector in zip(names, vectors, strict=True) if vector is None]:
        raise InputError(f"{path} has no vector for {format_names(missing)}.")
    return np.array(vectors)


def _read_matrix(
    path: Path, encoding: str, names: Sequence[str] | None, dim: int
) -> tuple[list[str], np.ndarray]:
    """Read a matrix without words, the format of Animals with Attributes."""
    rows = [
        _parse_vector(path, line_number, line.split(), dim)
        for line_number, line in _iter_numbered_lines(path, encoding)
    ]
    if names is None or len(names) != len(rows):
        raise InputError(
            f"{path} has {len(rows)} rows of numbers and no class names. Give as many names, in "
            f"the same order: --classes names.txt --classes {path}"
        )
    return list(names), np.stack(rows)
