"""Tables that list images: zsl's own, and those of Hugging Face, Roboflow and Label Studio."""

import os
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit
from weakref import WeakKeyDictionary

from zsl_runtime.errors import InputError
from zsl_runtime.readers.boxes import BOX_COLUMNS
from zsl_runtime.readers.image_files import IMAGE_SUFFIXES, find_skip_reason
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.sample_tables import create_label_reader
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.names import coerce_name, format_names, normalize_name

PATH_COLUMNS = ("path", "file_name", "filename", "image", "image_path", "file_path", "file")
METADATA_FILE_NAMES = ("metadata.csv", "_classes.csv")

_PATH_KEYS = [normalize_name(name) for name in PATH_COLUMNS]
_NON_CLASS_KEYS = [normalize_name(name) for name in ("split", "group", *BOX_COLUMNS)]
_PROBE_ROWS = 20
_URL_PATTERN = re.compile(r"/data/(upload|local-files)/|[a-z][a-z0-9]+://")
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]+-")
_path_columns: WeakKeyDictionary[Table, int | None] = WeakKeyDictionary()


def _parse_url_path(url: str) -> PurePosixPath:
    """Return the file's path in a URL. Label Studio has that of a local file in the query."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return PurePosixPath(url)
    return PurePosixPath(parse_qs(parts.query).get("d", [unquote(parts.path)])[0])


def _resolve_cell(directory: Path, cell: str) -> Path:
    """Return the local file that `cell` names. A URL is matched by the longest end of its path."""
    path = directory / cell.replace("\\", "/")
    if not _URL_PATTERN.match(cell) or os.path.exists(path):
        return path
    url_path = _parse_url_path(cell.replace("%5C", "/"))
    parts = url_path.relative_to(url_path.anchor).parts
    relative_paths = ["/".join(parts[start:]) for start in range(len(parts))]
    if "upload" in parts:
        relative_paths.append(_UPLOAD_PREFIX_PATTERN.sub("", url_path.name))
    candidates = (
        base / relative_path
        for relative_path in relative_paths
        for base in (directory, directory / "images", directory / "media")
    )
    return next(filter(os.path.isfile, candidates), directory.joinpath(*parts))


def _is_image_cell(table: Table, column: int, cell: str) -> bool:
    path = _parse_url_path(cell) if _URL_PATTERN.match(cell) else PurePosixPath(cell)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    has_path_header = normalize_name(table.columns[column]) in _PATH_KEYS
    return has_path_header and not find_skip_reason(_resolve_cell(table.path.parent, cell))


def _detect_path_column(table: Table) -> int | None:
    if (column := table.index.get("path")) is not None:
        return column
    rows = list(islice(table, _PROBE_ROWS))  # `Table` buffers these rows, so none is consumed
    image_columns = [
        column
        for column in range(len(table.columns))
        if 2 * sum(_is_image_cell(table, column, cell) for cell in _get_cells(rows, column))
        > len(_get_cells(rows, column))
    ]
    named_columns = [
        column for column in image_columns if normalize_name(table.columns[column]) in _PATH_KEYS
    ]
    if len(named_columns or image_columns) > 1:
        names = [table.columns[column] for column in named_columns or image_columns]
        raise InputError(
            f"{table.path}: the columns {format_names(names)} all list images. "
            "Rename the one to read to 'path'."
        )
    return next(iter(named_columns or image_columns), None)


def _get_cells(rows: list[Row], column: int) -> list[str]:
    """Return the non-empty cells of `column`."""
    return [cell for row in rows for cell in map(str.strip, row.cells[column : column + 1]) if cell]


def get_path_column(table: Table) -> int | None:
    """Return the column `path`, or else the one whose cells name images; None if there is none."""
    if table not in _path_columns:
        _path_columns[table] = _detect_path_column(table)
    return _path_columns[table]


def find_path_column(table: Table) -> int:
    """Return the index of the column of image paths, or raise InputError."""
    if (column := get_path_column(table)) is None:
        raise InputError(
            f"{table.path}: there is no column 'path', and no other column names image files. "
            f"Its columns are {format_names(table.columns, max_count=10)}."
        )
    return column


def resolve_image_path(table: Table, row: Row) -> Path:
    """Resolve the image of `row` against the table's directory. Backslashes are accepted."""
    return _resolve_cell(table.path.parent, table.get_text(row, find_path_column(table)))


def has_local_images(table: Table) -> bool:
    """Return whether one of the first rows of `table` names an image that exists."""
    column = get_path_column(table)
    cells = [] if column is None else _get_cells(list(islice(table, _PROBE_ROWS)), column)
    return any(os.path.isfile(_resolve_cell(table.path.parent, cell)) for cell in cells)


def _find_one_hot_columns(table: Table) -> list[int]:
    """Return the class columns of Roboflow's layout, in which all but the path are 0 or 1."""
    columns = [
        column
        for column, name in enumerate(table.columns)
        if column != find_path_column(table)
        and normalize_name(name) not in _NON_CLASS_KEYS
        and not table.is_unnamed(column)
    ]
    rows = list(islice(table, _PROBE_ROWS))
    cells = {cell for column in columns for cell in _get_cells(rows, column)}
    min_count = 1 if table.path.name == "_classes.csv" else 2
    return columns if len(columns) >= min_count and cells and cells <= {"0", "1"} else []


def create_image_label_reader(table: Table, options: ReadOptions) -> Callable[[Row], str] | None:
    """Return a function that gives a row's label; None if the image table has no labels.

    For a row of an annotation tool's export with no class or several, the function gives "".
    """
    read_label = create_label_reader(table, options)
    if read_label and table.index.get("annotation_id") is None:
        return read_label
    choice_column = table.index.get((options.label_column or "label") if read_label else "choice")
    if choice_column is not None:

        def read_choice(row: Row) -> str:
            cell = row.cells[choice_column].strip()
            has_one_choice = cell and not cell.startswith('{"choices"')
            return coerce_name(table.get_text(row, choice_column)) if has_one_choice else ""

        return read_choice
    class_columns = _find_one_hot_columns(table)

    def read_one_hot_label(row: Row) -> str:
        names = [
            table.columns[column]
            for column in class_columns
            if row.cells[column] != "0" and table.parse_number(row, column)
        ]
        return coerce_name(names[0]) if len(names) == 1 and names != ["Unlabeled"] else ""

    return read_one_hot_label if class_columns else None
