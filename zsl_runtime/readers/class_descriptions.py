"""Class descriptions: attribute tables, word vectors, articles, short texts and names."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.arrays import ArrayFile, coerce_names
from zsl_runtime.readers.cells import is_index_or_time_header, is_missing, is_value
from zsl_runtime.readers.class_columns import ModelColumns
from zsl_runtime.readers.image_files import is_hidden
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.tables import TABLE_SUFFIXES, DataFrame, Table
from zsl_runtime.readers.text_lines import read_lines
from zsl_runtime.readers.word_vectors import is_vector_file, read_vectors
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.names import (
    NameIndex,
    coerce_name,
    format_names,
    format_suggestion,
    normalize_name,
)

log = logging.getLogger(__name__)

MAX_CLASSES = 200_000
_NAME_COLUMNS = ("class", "classname", "classes", "label", "name", "species")
_TEXT_COLUMNS = ("description", "text", "caption", "summary", "prompt")
_NOTE_COLUMNS = ("note", "notes", "comment", "comments", "remarks")
_ARTICLE_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
_MIN_DELIMITED_LINE_FRACTION = 0.7  # above this, a text file is a table, not a list of names
_NUMBER_WITH_UNIT_PATTERN = re.compile(
    r"[+-]?\d+([.,]\d+)?(\s+|(?<=[.,]\d)|(?=[ck]?[gm]$))[^\s\d%]{1,4}"
)


@dataclass(frozen=True)
class RawDescriptions:
    """One source of class descriptions, before encoding.

    Attributes:
        kind: The type of the descriptions.
        location: The file or argument that they came from, for error messages.
        names: The class names.
        values: For each class, a dict of attributes, a vector, or otherwise a string.
        schema: The numeric attributes' schema, if they come from a table that is read for training.
    """

    kind: Literal["attributes", "vectors", "articles", "texts", "names"]
    location: str
    names: list[str]
    values: list[Any] = field(default_factory=list)
    schema: Sequence[ColumnSchema] = ()

    def reorder_like(self, other: "RawDescriptions") -> "RawDescriptions":
        """Return this source with the class order and spelling of `other`.

        Raises:
            InputError: If a class is listed twice, or in only one of the two sources.
        """
        class_index = NameIndex(self.names, "class", self.location)
        _validate_coverage(self, reference=other)
        _validate_coverage(other, reference=self)
        values = [self.values[class_index[name]] for name in other.names]
        return replace(self, names=other.names, values=values)


def _validate_coverage(source: RawDescriptions, reference: RawDescriptions) -> None:
    keys = set(map(normalize_name, source.names))
    if missing := [name for name in reference.names if normalize_name(name) not in keys]:
        suggestion = format_suggestion(missing[0], set(source.names) - set(reference.names))
        raise InputError(
            f"{source.location} does not describe {format_names(missing)}, which "
            f"{reference.location} lists. Each source must cover every class.{suggestion}"
        )


def read_classes(
    paths: Sequence[PathLike],
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    model_sources: Sequence[DescriptionSource] = (),
) -> list[RawDescriptions]:
    """Read the CLASSES arguments. All returned sources list the same classes in the same order.

    Args:
        paths: Tables, lists of names, word-vector files and directories of articles.
        options: The encoding and the sheet of every file.
        model_sources: The sources of the model that the classes are added to. They decide the
            type of each column. Without them, as in training, types are inferred from the cells.
    """
    files = [Path(path) for path in paths]
    model = ModelColumns(model_sources) if model_sources else None
    vector_files = [path for path in files if is_vector_file(path, options.encoding)]
    sources_by_file = {
        path: _read_sources(path, options, model) for path in files if path not in vector_files
    }
    class_names = next((sources[0].names for sources in sources_by_file.values()), None)
    for path in vector_files:
        names, vectors = read_vectors(path, class_names, options.encoding)
        sources_by_file[path] = [RawDescriptions("vectors", str(path), names, list(vectors))]
    sources = [source for path in files for source in sources_by_file[path]]
    if vector_files:  # a list of names then only selects the words to look up
        sources = [source for source in sources if source.kind != "names"]
    return align_descriptions(sources)


def align_descriptions(sources: Sequence[RawDescriptions]) -> list[RawDescriptions]:
    """Return `sources`, each in the class order of the first, which must list a class."""
    if not sources or not sources[0].names:
        location = sources[0].location if sources else "The classes"
        raise InputError(f"{location}: no class is listed.")
    return [source.reorder_like(sources[0]) for source in sources]


def read_names(path: PathLike, options: ReadOptions = DEFAULT_READ_OPTIONS) -> list[str]:
    """Read a text file with one class name per line, and an optional header."""
    return _create_name_source(str(path), _read_list_lines(Path(path), options.encoding)).names


def read_frame(
    frame: DataFrame, model_sources: Sequence[DescriptionSource] = ()
) -> list[RawDescriptions]:
    """Read a pandas frame like a table. Without a name column, its index has the class names."""
    model = ModelColumns(model_sources) if model_sources else None
    headers = list(map(str, frame.columns))
    index_header = str(getattr(getattr(frame, "index", None), "name", ""))
    if model and _is_name_header(index_header) and index_header not in headers:
        frame = frame.reset_index()
    elif not _find_name_candidates(headers, model):
        keys = set(map(normalize_name, headers))
        index_name = next((name for name in _NAME_COLUMNS if name not in keys), "index")
        frame = frame.rename_axis(index_name).reset_index()
    table = Table(Path("The frame of classes"), frame=frame, schema=model.schema if model else ())
    return _read_table(table, model)


def _read_sources(
    path: Path, options: ReadOptions, model: ModelColumns | None
) -> list[RawDescriptions]:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path}: there is no such file or directory.")
    if path.is_dir():
        return [_read_articles(path, options.encoding)]
    if suffix == ".mat":
        return [_read_xlsa17(ArrayFile(path))]
    if suffix == ".txt" or suffix not in TABLE_SUFFIXES:
        lines = _read_list_lines(path, options.encoding)
        threshold = _MIN_DELIMITED_LINE_FRACTION * len(lines)
        if all(sum(delimiter in line for line in lines) <= threshold for delimiter in ",;\t|"):
            return [_create_name_source(str(path), lines)]
    table = Table(path, hints=_NAME_COLUMNS, options=options, schema=model.schema if model else ())
    return _read_table(table, model)


def _validate_class_count(location: str, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise InputError(f"{location}: it exceeds the limit of {MAX_CLASSES:,} classes.")


def _read_list_lines(path: Path, encoding: str) -> list[str]:
    """Read the non-empty lines, and remove their numbers if they are numbered from 1."""
    non_empty_lines = filter(None, map(str.strip, read_lines(path, encoding)))
    lines = list(islice(non_empty_lines, MAX_CLASSES + 2))
    _validate_class_count(str(path), len(lines) - 1)  # the first line may be a header
    matches = [re.fullmatch(rf"{number}\s+(.+)", line) for number, line in enumerate(lines, 1)]
    return [match[1] for match in matches if match] if all(matches) else lines


def _is_name_header(header: str) -> bool:
    return normalize_name(header) in _NAME_COLUMNS


def _create_name_source(location: str, lines: list[str]) -> RawDescriptions:
    names = lines[1:] if lines and _is_name_header(lines[0]) else lines
    _validate_class_count(location, len(names))
    return RawDescriptions("names", location, names, values=names)


def _is_article(path: Path) -> bool:
    has_text_suffix = path.suffix.lower() in _ARTICLE_SUFFIXES
    return has_text_suffix and path.stem.lower() != "readme" and not path.is_dir()


def _read_articles(directory: Path, encoding: str) -> RawDescriptions:
    try:
        entries = [path for path in sorted(directory.iterdir()) if not is_hidden(path.name)]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}.") from error
    paths = list(filter(_is_article, entries))
    if not paths:
        raise InputError(
            f"{directory}: a directory of descriptions needs a <class>.txt or <class>.md for each "
            "class."
        )
    if skipped_names := [path.name for path in entries if not _is_article(path)]:
        log.warning(
            "%s: skipped %d of %d entries, which are not a class's plain-text article (%s): %s.",
            directory,
            len(skipped_names),
            len(entries),
            ", ".join(_ARTICLE_SUFFIXES),
            format_names(skipped_names),
        )
    texts = ["".join(read_lines(path, encoding)) for path in paths]
    return RawDescriptions("articles", str(directory), [path.stem for path in paths], texts)


def _read_xlsa17(arrays: ArrayFile) -> RawDescriptions:
    class_names = coerce_names(arrays["allclasses_names"])
    location = str(arrays.path)
    if "original_att" not in arrays:
        return RawDescriptions("vectors", location, class_names, list(arrays["att"].T))
    matrix = arrays["original_att"]  # (attributes, classes)
    attribute_names = [f"attribute {index + 1}" for index in range(len(matrix))]
    values = [dict(zip(attribute_names, row, strict=True)) for row in matrix.T.tolist()]
    return RawDescriptions("attributes", location, class_names, values)


def _read_table(table: Table, model: ModelColumns | None) -> list[RawDescriptions]:
    location = str(table.path)
    rows = list(islice(table, MAX_CLASSES + 1))
    _validate_class_count(location, len(rows))
    name_column = _find_name_column(table, rows, model)
    names = [coerce_name(table.get_text(row, name_column)) for row in rows]
    if len(table.columns) == 1:
        return [_create_name_source(location, table.columns + names)]
    if not rows:
        raise InputError(f"{location}: no class is listed.")
    is_header_numeric = all(
        re.fullmatch(r"[01]|-?\d*[.,]\d+", header) for header in table.columns[name_column + 1 :]
    )
    if is_header_numeric and not _is_name_header(table.columns[name_column]):
        raise InputError(
            f"{location}: the first row must name the columns: 'class', then attributes."
        )
    if model:
        sources = _read_model_columns(table, rows, name_column, names, model)
    else:
        sources = _read_description_columns(table, rows, name_column, names)
    return sources or [_create_name_source(location, names)]


def _find_name_candidates(headers: Sequence[str], model: ModelColumns | None) -> list[int]:
    """Return the columns with a name header, in order of precedence."""
    candidates = [column for column, header in enumerate(headers) if _is_name_header(header)]
    if model is None:
        return candidates
    # A few rows cannot show which column is unique, so the header decides, not the position.
    return sorted(
        (column for column in candidates if not model.is_attribute(headers[column])),
        key=lambda column: (
            model.is_ignored(headers[column]),
            _NAME_COLUMNS.index(normalize_name(headers[column])),
        ),
    )


def _find_name_column(table: Table, rows: Sequence[Row], model: ModelColumns | None) -> int:
    """Return the column with a name header; else the first, or the second after an index column."""

    def is_unique(column: int) -> bool:
        return len({row.cells[column] for row in rows}) == len(rows)

    candidates = _find_name_candidates(table.columns, model)
    if candidates:
        name_column = candidates[0] if model else next(filter(is_unique, candidates), candidates[0])
        if len(candidates) > 1:
            log.warning("%s: the names are taken from %r.", table.path, table.columns[name_column])
        return name_column
    is_attribute = [bool(model and model.is_attribute(header)) for header in table.columns]
    if is_attribute[0]:
        raise InputError(f"{table.path}: there is no column 'class' with the class names.")
    if len(table.columns) > 1 and all(row.cells[0].strip().isdigit() for row in rows):
        is_first_index = table.is_unnamed(0) or is_index_or_time_header(table.columns[0])
        is_second_description = normalize_name(table.columns[1]) in _TEXT_COLUMNS or any(
            is_value(row.cells[1]) for row in rows
        )
        if is_first_index and is_unique(1) and not (is_second_description or is_attribute[1]):
            return 1
    return 0


def _read_model_columns(
    table: Table, rows: Sequence[Row], name_column: int, names: list[str], model: ModelColumns
) -> list[RawDescriptions]:
    """Return one source with the attributes of `model`, then one source for each text column."""
    location = str(table.path)
    attribute_columns = model.find_columns(table)
    used_columns = {name_column, *attribute_columns.values()}
    absent_names = [name for name in model.names if name not in attribute_columns]
    sources = []
    for column, header in enumerate(table.columns):
        if column in used_columns or table.is_unnamed(column):
            continue
        if model.uses_text and normalize_name(header) in _TEXT_COLUMNS:
            texts = [table.get_text(row, column) for row in rows]
            sources.append(RawDescriptions("texts", location, names, texts))
        else:
            suggestion = format_suggestion(header, absent_names)
            log.warning(
                "%s: the model does not use %r, so it is skipped.%s", location, header, suggestion
            )
    if attribute_columns:
        values = [
            {name: model.parse_cell(table, row, name) for name in attribute_columns} for row in rows
        ]
        sources.insert(0, RawDescriptions("attributes", location, names, values))
    return sources


def _read_description_columns(
    table: Table, rows: Sequence[Row], name_column: int, names: list[str]
) -> list[RawDescriptions]:
    """Return one source with all attribute columns, then one source for each text column."""
    location = str(table.path)
    attributes: dict[str, list[str] | list[float]] = {}
    sources = []
    for column, header in enumerate(table.columns):
        cells = [row.cells[column].strip() for row in rows]
        is_integer_id = len(set(cells)) == len(cells) and all(map(str.isdigit, cells))
        is_unnamed = table.is_unnamed(column)
        if column == name_column or (is_unnamed and (is_integer_id or not any(cells))):
            continue
        if is_unnamed:
            raise InputError(
                f"{location}: column {column + 1} has values, but no name in the header."
            )
        key = normalize_name(header)
        if key in _NOTE_COLUMNS or (is_integer_id and is_index_or_time_header(header)):
            log.warning("%s: %r is not an attribute, so it is skipped.", location, header)
        elif key in _TEXT_COLUMNS and not all(map(is_value, cells)):
            texts = [table.get_text(row, column) for row in rows]
            sources.append(RawDescriptions("texts", location, names, texts))
        else:  # the lookup raises an InputError for a duplicate header
            attributes[header] = _parse_attribute_column(table, table.index[header], rows)
    if attributes:
        sources.insert(0, _create_attribute_source(table, names, attributes))
    return sources


def _create_attribute_source(
    table: Table, names: list[str], attributes: dict[str, list[str] | list[float]]
) -> RawDescriptions:
    class_attributes = [
        dict(zip(attributes, values, strict=True))
        for values in zip(*attributes.values(), strict=True)
    ]
    schema = [
        table.create_schema(table.index[header], np.array(values))
        for header, values in attributes.items()
        if not isinstance(values[0], str)
    ]
    return RawDescriptions("attributes", str(table.path), names, class_attributes, schema)


def _parse_attribute_column(
    table: Table, column: int, rows: Sequence[Row]
) -> list[str] | list[float]:
    """Return a column as category names or as numbers, never a mixture."""
    cells = [row.cells[column].strip() for row in rows]
    for row, cell in zip(rows, cells, strict=True):
        if is_missing(cell):
            table.parse_number(row, column)  # raises: a categorical column needs every value too
    if all(map(_NUMBER_WITH_UNIT_PATTERN.fullmatch, cells)):
        raise InputError(
            f"{table.format_location(rows[0], column)}: write {cells[0]!r} without its unit."
        )
    # If a third of the cells are numbers, the others are reported as errors, not categories.
    number_count = sum(is_value(cell) and not cell.isalpha() for cell in cells)
    if 3 * number_count < len(cells) and not all(map(is_value, cells)):
        return cells
    return [table.parse_number(row, column) for row in rows]
