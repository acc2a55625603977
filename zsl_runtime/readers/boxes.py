"""Boxes: their columns in a table, their validation, and grids of tiles."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import is_missing
from zsl_runtime.readers.sample_ref import Box, SampleRef
from zsl_runtime.readers.table_header import ColumnIndex
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.names import NameIndex, format_names

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
Size = tuple[int, int]  # (width, height)
Grid = tuple[int, int]  # (column_count, row_count)

# Detectors overshoot an edge a little. More means another resolution or orientation.
_MAX_OVERSHOOT_FRACTION = 0.05
_MIN_OVERSHOOT_PIXELS = 1
_MAX_NORMALIZED_VALUE = 1 + _MAX_OVERSHOOT_FRACTION
_MAX_GRID_SIDE = 64
_GRID_PATTERN = re.compile(r"\s*(\d{1,4})\s*[x×]\s*(\d{1,4})\s*", re.IGNORECASE)


def coerce_box(value: Any) -> Box:
    """Return four numbers as a box, or raise InputError."""
    try:
        x_min, y_min, x_max, y_max = map(float, value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"A box is four numbers, (x_min, y_min, x_max, y_max), not {value!r:.80}."
        ) from None
    return x_min, y_min, x_max, y_max


def find_box_fault(box: Box, size: Size | None = None) -> str | None:
    """Return why `box` is not a region of an upright image of `size`; None if it is one."""
    x_min, y_min, x_max, y_max = box
    if not all(map(math.isfinite, box)):
        cause = "has a value that is not a finite number"
    elif x_max < x_min or y_max < y_min:
        cause = "is reversed: give (x_min, y_min, x_max, y_max), not a width and a height"
    elif x_min < x_max <= _MAX_NORMALIZED_VALUE and y_min < y_max <= _MAX_NORMALIZED_VALUE:
        cause = "is in fractions of the image: multiply them by its width and height in pixels"
    elif min(x_max - x_min, y_max - y_min) < 1:
        cause = "is empty: its width and height must be at least 1 pixel"
    elif size and not (_is_inside(x_min, x_max, size[0]) and _is_inside(y_min, y_max, size[1])):
        cause = f"is outside the upright image, which has {size[0]}×{size[1]} pixels"
    else:
        return None
    return f"the box {_format_box(box)} {cause}"


def _format_box(box: Box) -> str:
    return f"({', '.join(f'{value:g}' for value in box)})"


def name_region(ref: SampleRef) -> str:
    """Return the path of `ref`, followed by its box if it has one."""
    return f"{ref.source} {_format_box(ref.box)}" if ref.box else str(ref.source)


def _is_inside(start: float, end: float, length: int) -> bool:
    margin = max(_MAX_OVERSHOOT_FRACTION * length, _MIN_OVERSHOOT_PIXELS)
    return -margin <= start <= length - 1 and 1 <= end <= length + margin


def scale_box(box: Box, x_scale: float, y_scale: float) -> Box:
    """Return `box` in an image that is resized by these factors."""
    x_min, y_min, x_max, y_max = box
    return x_min * x_scale, y_min * y_scale, x_max * x_scale, y_max * y_scale


def clip_box(box: Box, size: Size) -> Box:
    """Return the part of `box` that is inside an image of `size`."""
    x_min, y_min, x_max, y_max = box
    return max(x_min, 0), max(y_min, 0), min(x_max, size[0]), min(y_max, size[1])


def find_box_columns(index: NameIndex | ColumnIndex, location: object) -> list[int]:
    """Return the indices of `BOX_COLUMNS`; nothing if there is none. A subset is an InputError."""
    missing_names = [name for name in BOX_COLUMNS if index.get(name) is None]
    if len(missing_names) == len(BOX_COLUMNS):
        return []
    if missing_names:
        raise InputError(
            f"{location}: a box needs the columns {', '.join(BOX_COLUMNS)}, and "
            f"{format_names(missing_names)} are missing."
        )
    return [index[name] for name in BOX_COLUMNS]


def create_box_reader(table: Table) -> Callable[[Row], Box | None]:
    """Return a function that gives a row's box: None if it has none, or InputError is raised."""
    columns = find_box_columns(table.index, table.path)

    def read_box(row: Row) -> Box | None:
        if all(is_missing(row.cells[column]) for column in columns):
            return None
        return coerce_box([table.parse_number(row, column) for column in columns])

    return read_box


def read_frame_boxes(frame: Any) -> list[Box | None]:
    """Return the box of each row of a pandas frame: None if it has none."""
    location = "The frame of samples"
    columns = find_box_columns(NameIndex(list(map(str, frame.columns)), "column"), location)
    try:
        values = frame.iloc[:, columns].to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{location}: {', '.join(BOX_COLUMNS)} must be numbers: {error}") from None
    return [None if np.isnan(row).all() else coerce_box(row) for row in values]


def parse_grids(text: str) -> tuple[Grid, ...]:
    """Parse COLUMNSxROWS, or several of those with commas between them."""
    matches = [_GRID_PATTERN.fullmatch(item) for item in str(text).split(",")]
    grids = [(int(match[1]), int(match[2])) if match else (0, 0) for match in matches]
    if not all(1 <= count <= _MAX_GRID_SIDE for grid in grids for count in grid):
        raise InputError(
            f"tiles must be COLUMNSxROWS, such as 3x3 or 2x2,4x3, with counts from 1 to "
            f"{_MAX_GRID_SIDE}, not {text!r}."
        )
    return tuple(dict.fromkeys(grids))


def list_tiles(size: Size, grids: Iterable[Grid], overlap: float) -> list[Box]:
    """Return the tiles of each grid, row by row. Neighbours share `overlap` of a tile's side."""
    return [
        (x_min, y_min, x_max, y_max)
        for column_count, row_count in grids
        for y_min, y_max in _split_side(size[1], row_count, overlap)
        for x_min, x_max in _split_side(size[0], column_count, overlap)
    ]


def _split_side(length: int, count: int, overlap: float) -> Sequence[tuple[int, int]]:
    tile_length = length / (count - (count - 1) * overlap)
    starts = (index * tile_length * (1 - overlap) for index in range(count))
    return [(round(start), round(start + tile_length)) for start in starts]
