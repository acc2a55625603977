"""Encoding of class descriptions as the vectors that a model's `entry` takes."""

import difflib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zsl_runtime.bundle.manifest import DescriptionSource, TextEncoderSpec
from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.text import TextEncoder, compute_term_weights, l2_normalize
from zsl_runtime.readers.arrays import find_invalid_rows
from zsl_runtime.readers.cells import parse_value
from zsl_runtime.utils.names import NameIndex, format_names, normalize_name
from zsl_runtime.utils.words import humanize_name

log = logging.getLogger(__name__)

_MIN_MISSPELLING_SIMILARITY = 0.8
# A fraction this many times the largest training value is a percentage without its sign.
_MAX_FRACTION_RATIO = 10
_SENTENCE = re.compile(r"^\s*(an?|the|this)\s|[.!?]\s*$", re.IGNORECASE)
SOURCE_KIND_NAMES = {
    "attributes": "attributes by name",
    "vectors": "a vector",
    "tfidf": "an article",
    "text": "a text",
    "names": "its name",
}


def encode_descriptions(
    source: DescriptionSource,
    names: Sequence[str],
    values: Sequence[Any],
    get_text_encoder: Callable[[DescriptionSource], TextEncoder],
) -> np.ndarray:
    """Encode one source's part of each class's description.

    Args:
        source: The encoding that was fitted in training.
        names: The class names, for error messages.
        values: For each class, a mapping of attributes, a vector or a string.
        get_text_encoder: Called only if `source` has a pretrained text encoder.

    Returns:
        float32, (classes, source.dim).
    """
    if source.kind in ("tfidf", "text", "names"):
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, str) or not value.strip():
                raise InputError(
                    f"Class {name!r}: this model needs {SOURCE_KIND_NAMES[source.kind]}."
                )
    if spec := source.text_encoder:
        prompts = [_format_prompt(value, spec, is_name=source.kind == "names") for value in values]
        return get_text_encoder(source)(prompts)
    encode = _create_encoder(source)
    vectors = np.empty((len(names), source.dim), np.float32)
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        try:
            vectors[index] = encode(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"Class {name!r}: {error}") from error
    return vectors


def _format_prompt(text: str, spec: TextEncoderSpec, *, is_name: bool) -> str:
    """Put a name, or a phrase as short as one, in the encoder's prompt. A sentence is unchanged."""
    is_phrase = len(text.split()) <= (spec.max_prompted_words or 0) and not _SENTENCE.search(text)
    return spec.name_prompt.replace("{}", humanize_name(text)) if is_name or is_phrase else text


def format_category_name(column: str, category: str) -> str:
    """Return the name of the one-hot attribute for one category of a categorical column."""
    return f"{column}={category}"


def _create_encoder(source: DescriptionSource) -> Callable[[Any], np.ndarray]:
    if source.kind == "attributes":
        return _AttributeEncoder(source)
    if source.kind == "vectors":
        return partial(_coerce_vector, dim=source.dim)
    return _TfidfEncoder(source)


def _coerce_vector(value: ArrayLike, dim: int) -> np.ndarray:
    if isinstance(value, str | Mapping):
        raise InputError(f"this model's descriptions are {dim} numbers in order, without names.")
    vector = np.asarray(value, np.float32)
    if vector.shape != (dim,) or find_invalid_rows(vector[None]):
        raise InputError(f"this model needs {dim} finite numbers, and got {vector.size} values.")
    return vector


def _scale_percentage(fraction: float, column: ColumnSchema | None, upper_bound: float) -> float:
    """Return 0.41 or 41 for the `fraction` 0.41, written 41%, or raise ValueError if ambiguous.

    Args:
        fraction: The percentage divided by 100.
        column: The attribute's schema; None for format 1.
        upper_bound: The attribute's entry in `DescriptionSource.high`.
    """
    percentage = 100 * fraction
    if column is None:
        if upper_bound <= 1:
            return fraction
    elif column.has_percent_sign:
        return fraction
    elif max(abs(column.low), abs(column.high)) > 1:
        return percentage
    elif abs(percentage) > 1:
        return fraction
    raise ValueError(
        f"{percentage:g}% may be {percentage:g} or {fraction:g} on the scale of the training "
        "table. Write that number, without the % sign."
    )


class _TfidfEncoder:
    """Encodes a text as an L2-normalised TF-IDF vector over the training vocabulary."""

    def __init__(self, source: DescriptionSource) -> None:
        self._term_indices = {stem: index for index, stem in enumerate(source.stems)}
        self._idf = np.array(source.idf)

    def __call__(self, text: str) -> np.ndarray:
        term_weights = np.zeros(len(self._idf))
        for term, weight in compute_term_weights(text).items():
            if term in self._term_indices:
                term_weights[self._term_indices[term]] = weight
        if not term_weights.any():
            raise InputError("its text shares no word with the seen classes' texts. Write more.")
        return l2_normalize(term_weights * self._idf)


class _AttributeEncoder:
    """Encodes attributes, given by name or as a vector, and validates their ranges."""

    def __init__(self, source: DescriptionSource) -> None:
        self._source = source
        self._categorical_index = NameIndex(list(source.categories), "attribute")
        self._attribute_index = NameIndex(source.names, "attribute")
        self._skipped_keys = set(map(normalize_name, source.ignored))
        self._schema = {normalize_name(column.name): column for column in source.schema or ()}
        self._lower_bounds = np.array(source.low, np.float32)
        self._upper_bounds = np.array(source.high, np.float32)

    def __call__(self, description: Any) -> np.ndarray:
        source = self._source
        if hasattr(description, "items"):  # a pandas series is not a Mapping
            vector = self._encode_mapping(description)
        else:
            vector = _coerce_vector(description, source.dim)
        in_range = (vector >= self._lower_bounds) & (vector <= self._upper_bounds)
        if not in_range.all():
            index = in_range.argmin()
            raise InputError(
                f"{source.names[index]!r} is {vector[index]:g}, but it must lie between "
                f"{source.low[index]:g} and {source.high[index]:g}, on the scale of the training "
                "table."
            )
        return vector

    def _encode_mapping(self, attributes: Mapping[str, str | float]) -> np.ndarray:
        values: dict[int, float] = {}
        for name, value in attributes.items():
            if not self._is_attribute(str(name)):
                self._skip_key(str(name))
                continue
            for index, encoded_value in self._encode_attribute(str(name), value):
                if index in values:
                    raise InputError(f"the attribute {name!r} is given twice.")
                values[index] = encoded_value
        missing = [name for index, name in enumerate(self._source.names) if index not in values]
        if missing:
            raise InputError(f"a value is missing for {format_names(missing)}.")
        return np.array([values[index] for index in range(len(values))], np.float32)

    def _is_attribute(self, name: str) -> bool:
        indices = (self._attribute_index.get(name), self._categorical_index.get(name))
        return indices != (None, None)

    def _skip_key(self, name: str) -> None:
        """Warn once about a key that is no attribute, or raise InputError if it misspells one."""
        key = normalize_name(name)
        if key in self._skipped_keys:
            return
        digits = re.findall(r"\d+", key)
        names_by_key = {
            normalize_name(attribute): attribute
            for attribute in (*self._source.names, *self._source.categories)
        }
        # `trait 9` does not misspell `trait 3`, nor `height_sd` `height`.
        candidates = [
            other
            for other in names_by_key
            if re.findall(r"\d+", other) == digits and other not in key
        ]
        if matches := difflib.get_close_matches(key, candidates, 1, _MIN_MISSPELLING_SIMILARITY):
            raise InputError(
                f"there is no attribute {name!r}. Did you mean {names_by_key[matches[0]]!r}?"
            )
        log.warning("The model has no attribute %r, so it is skipped.", name)
        self._skipped_keys.add(key)

    def _parse_number(self, index: int, value: str | float) -> float:
        """Return the value of the attribute at `index`, on the scale of the training table."""
        number = parse_value(value) if isinstance(value, str) else float(value)
        column = self._schema.get(normalize_name(self._source.names[index]))
        if number and isinstance(value, str) and value.rstrip().endswith("%"):
            return _scale_percentage(number, column, self._source.high[index])
        if column and column.has_percent_sign:
            magnitude = max(abs(column.low), abs(column.high))
            if abs(number) > min(_MAX_FRACTION_RATIO * magnitude, max(1, 2 * magnitude)) > 0:
                raise ValueError(
                    f"{number:g} is {number:.0%}, but the training table had {column.low:.1%} to "
                    f"{column.high:.1%}. Write the value with its % sign."
                )
        return number

    def _encode_attribute(self, name: str, value: str | float) -> list[tuple[int, float]]:
        """Return (index, value) pairs: one for a number, or a category's one-hot encoding."""
        if (column_index := self._categorical_index.get(name)) is None:
            index = self._attribute_index[name]
            try:
                return [(index, self._parse_number(index, value))]
            except (TypeError, ValueError) as error:
                raise InputError(f"{name!r}: {error}") from error
        column = self._categorical_index.names[column_index]
        categories = self._source.categories[column]
        active_index = NameIndex(categories, f"{column!r} called")[str(value)]
        return [
            (
                self._attribute_index[format_category_name(column, category)],
                float(category_index == active_index),
            )
            for category_index, category in enumerate(categories)
        ]
