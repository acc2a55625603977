"""Reading class descriptions, and fitting the sources that convert them to vectors."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.classes.editing import wrap_description
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.descriptions import encode_descriptions, format_category_name
from zsl_runtime.preprocessing.text import COLOR_WORDS, TextEncoder, extract_terms
from zsl_runtime.readers.class_descriptions import (
    RawDescriptions,
    align_descriptions,
    read_classes,
    read_frame,
)
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.tables import DataFrame
from zsl_runtime.utils.names import coerce_name, normalize_name
from zsl_train.encoders.text import DEFAULT_TEXT_ENCODER, load_text_model

log = logging.getLogger(__name__)

_MAX_TERMS = 8192
_LARGE_CORPUS_SIZE = 50  # texts
_COLOR_PHRASE_WEIGHT = 1.5
_COLOR_WORD_WEIGHT = 2.0


DescriptionInput = str | Path | Mapping[Any, Any] | DataFrame
ClassesInput = DescriptionInput | Sequence[DescriptionInput]


def read_descriptions(
    classes: ClassesInput,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    model_sources: Sequence[DescriptionSource] = (),
) -> list[RawDescriptions]:
    """Read a path, a dict or pandas frame by class name, or a list of these.

    Returns:
        One item for each kind of description, all with the same classes in the same order.
    """
    items: list[Any] = list(classes) if isinstance(classes, list | tuple) else [classes]
    paths = [item for item in items if isinstance(item, str | Path)]
    raw_descriptions = read_classes(paths, options, model_sources) if paths else []
    for item in items:
        if hasattr(item, "columns"):
            raw_descriptions += read_frame(item, model_sources)
        elif isinstance(item, Mapping):
            raw_descriptions.append(_read_mapping(item))
        elif not isinstance(item, str | Path):
            raise InputError("Classes are a path, or a dict or pandas frame by class name.")
    return align_descriptions(raw_descriptions)


def describe_by_name(names: Sequence[str], location: str) -> RawDescriptions:
    """Return a source in which each class's name is its description."""
    return RawDescriptions("names", location, list(names), list(names))


def _read_mapping(descriptions: Mapping[Any, Any]) -> RawDescriptions:
    kinds = {wrap_description("", value).kind for value in descriptions.values()} or {"names"}
    if len(kinds) > 1:
        raise InputError(
            f"The classes mix {' and '.join(kinds)}. Give each kind a dict of its own."
        )
    names = list(map(coerce_name, descriptions))
    if kinds == {"names"}:
        return describe_by_name(names, "The classes")
    return RawDescriptions(kinds.pop(), "The classes", names, list(descriptions.values()))


def vectorize_descriptions(
    raw_descriptions: Sequence[RawDescriptions],
    seen: np.ndarray,
    text_encoder: str | None,
    text_tower: str | None = None,
) -> tuple[list[DescriptionSource], np.ndarray]:
    """Fit the description sources, and encode every class with them.

    Args:
        raw_descriptions: The result of `read_descriptions`.
        seen: Whether each class is seen. TF-IDF is fitted on the seen classes only.
        text_encoder: The model for names and short texts, None for the default, or "tfidf".
            Articles always get TF-IDF; a model that is named encodes them too.
        text_tower: The image encoder's text model, if it has one. It is then the default.

    Returns:
        The sources, and the descriptions, (classes, the sum of the sources' `dim`).
    """
    load_text_encoder = create_text_encoder_loader(text_encoder or text_tower)
    sources = []
    blocks = []
    for raw in raw_descriptions:
        for source in _fit_sources(raw, seen, text_encoder, text_tower):
            sources.append(source)
            blocks.append(encode_descriptions(source, raw.names, raw.values, load_text_encoder))
    return sources, np.hstack(blocks)


def create_text_encoder_loader(name: str | None) -> Callable[[DescriptionSource], TextEncoder]:
    """Return a function that loads the text encoder `name`, or the default, when it is needed."""
    name = name or DEFAULT_TEXT_ENCODER
    return lambda source: load_text_model(name).create_encoder(source.text_encoder)


def _fit_sources(
    raw: RawDescriptions, seen: np.ndarray, text_encoder: str | None, text_tower: str | None
) -> list[DescriptionSource]:
    if raw.kind == "attributes":
        return [_fit_attribute_source(raw)]
    if raw.kind == "vectors":
        return [DescriptionSource(kind="vectors", dim=np.size(raw.values[0]))]
    if text_encoder == "tfidf" or (raw.kind == "articles" and text_encoder is None):
        return [_fit_tfidf_source(raw, seen)]
    text_source = _create_text_source(raw, text_encoder, text_tower)
    return [_fit_tfidf_source(raw, seen), text_source] if raw.kind == "articles" else [text_source]


def _create_text_source(
    raw: RawDescriptions, text_encoder: str | None, text_tower: str | None
) -> DescriptionSource:
    name = text_encoder or text_tower or DEFAULT_TEXT_ENCODER
    model = load_text_model(name)
    return DescriptionSource(
        kind="names" if raw.kind == "names" else "text",
        dim=model.create_encoder()(["text"]).shape[1],
        text_encoder=model.prompt_spec if name == text_tower else model.spec,
    )


def _fit_attribute_source(raw: RawDescriptions) -> DescriptionSource:
    """Return a source of the numeric columns, followed by the one-hot categorical columns."""
    class_count = len(raw.names)
    columns = {str(key): [row.get(key) for row in raw.values] for key in raw.values[0]}
    categories = {  # each category in its first spelling
        column: sorted({normalize_name(value): value for value in reversed(values)}.values())
        for column, values in columns.items()
        if all(isinstance(value, str) for value in values)
    }
    id_columns = [name for name, values in categories.items() if len(values) == class_count > 3]
    for column in id_columns:
        log.warning("%s: %r differs for every class, so it is skipped.", raw.location, column)
        del columns[column]
        del categories[column]
    if not columns:
        raise InputError(
            f"{raw.location}: it has no attribute. Name a column of text 'description'."
        )
    numeric_names = [column for column in columns if column not in categories]
    try:
        table = np.array([columns[column] for column in numeric_names], float)
    except ValueError as error:
        raise InputError(
            f"{raw.location}: an attribute mixes numbers and text ({error})."
        ) from error
    # `encode_descriptions` reports a missing value later, with the name of its class.
    table = np.nan_to_num(table.reshape(len(numeric_names), class_count))
    low, high = _infer_attribute_ranges(table)
    table_schema = {column.name: column for column in raw.schema}
    schema = [  # a dict or a `.mat` file has numbers only, without signs or units
        table_schema.get(name)
        or ColumnSchema(name=name, low=float(values.min()), high=float(values.max()))
        for name, values in zip(numeric_names, table, strict=True)
    ]
    one_hot_names = [
        format_category_name(column, value)
        for column, values in categories.items()
        for value in values
    ]
    return DescriptionSource(
        kind="attributes",
        dim=len(numeric_names) + len(one_hot_names),
        names=numeric_names + one_hot_names,
        low=low.tolist() + [0.0] * len(one_hot_names),
        high=high.tolist() + [1.0] * len(one_hot_names),
        categories=categories,
        ignored=id_columns,
        schema=schema,
    )


def _infer_attribute_ranges(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of each row of `table`, (attributes, classes).

    Scaling by the bounds also makes attributes with different units comparable.
    """
    minimum = table.min(axis=1, initial=np.inf)
    maximum = table.max(axis=1, initial=-np.inf)
    is_binary = np.isin(table, (0, 1)).all(axis=1) & (maximum > minimum)
    is_fraction = (minimum >= 0) & (maximum <= 1)
    if is_fraction.all():
        return np.zeros(len(table)), np.ones(len(table))
    if minimum.min() >= 0 and maximum.max() <= 100 and np.median(maximum[~is_binary]) > 20:
        return np.zeros(len(table)), np.where(is_binary, 1.0, 100.0)  # percentages
    margin = np.maximum(maximum - minimum, 1e-6 + np.abs(maximum) / 2)
    return np.where(minimum >= 0, 0, minimum - margin), np.where(is_fraction, 1, maximum + margin)


def _get_term_weight(spelling: str) -> float:
    """Return a factor of the idf, which discounts colours although they are visible in images."""
    if " " in spelling:
        return _COLOR_PHRASE_WEIGHT
    return _COLOR_WORD_WEIGHT if spelling in COLOR_WORDS else 1.0


def _fit_tfidf_source(raw: RawDescriptions, seen: np.ndarray) -> DescriptionSource:
    """Return a source whose vocabulary and smoothed idf come from the seen classes' texts."""
    documents = [
        [(stem, spelling) for _, stem, spelling in extract_terms(text)]
        for text, is_seen in zip(raw.values, seen, strict=True)
        if is_seen
    ]
    document_counts = Counter(stem for terms in documents for stem in {stem for stem, _ in terms})
    # In a large corpus, a term of one text relates no classes.
    min_document_count = 2 if len(documents) >= _LARGE_CORPUS_SIZE else 1
    ranked_stems = sorted(document_counts, key=lambda stem: (-document_counts[stem], stem))
    stems = [
        stem for stem in ranked_stems[:_MAX_TERMS] if document_counts[stem] >= min_document_count
    ]
    if not stems:
        raise InputError(f"{raw.location}: the seen classes' texts hold no usable word.")
    spelling_counts = Counter(sorted(term for terms in documents for term in terms))
    commonest_spellings = dict(term for term, _ in reversed(spelling_counts.most_common()))
    names = [commonest_spellings[stem] for stem in stems]
    frequencies = np.array([document_counts[stem] for stem in stems])
    idf = 1 + np.log((1 + len(documents)) / (1 + frequencies))
    weighted_idf = idf * list(map(_get_term_weight, names))
    return DescriptionSource(
        kind="tfidf", dim=len(stems), names=names, stems=stems, idf=weighted_idf.tolist()
    )
