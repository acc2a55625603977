"""The chain of image file directories in a TIFF."""

import io
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, BinaryIO, cast

from zsl_runtime.errors import InputError

TIFF_BYTE_ORDERS = (b"II", b"MM")
_BIGTIFF_VERSION = 43
_NEW_SUBFILE_TYPE = 254
_SUBFILE_TYPE = 255
_IMAGE_WIDTH = 256
_TILE_WIDTH = 322
_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_REDUCED = 2  # a value of SubfileType


def _read_header(file: BinaryIO) -> bytes:
    """Return the header, whose second half is the offset of the first directory."""
    file.seek(0)
    header = file.read(16)
    return header if _BIGTIFF_VERSION in header[2:4] else header[:8]


def _iter_directories(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Yield each directory's offset and tags. The tags are valid until the next iteration."""
    header = _read_header(file)
    if not header.startswith(TIFF_BYTE_ORDERS):
        return
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    tags = ImageFileDirectory_v2(header)
    offsets: set[int] = set()
    while (offset := tags.next) and offset not in offsets:
        offsets.add(offset)
        file.seek(offset)
        tags.load(file)
        yield offset, tags


def iter_page_indices(file: BinaryIO) -> Iterator[int]:
    """Yield the index of each directory that is not a pyramid level, a thumbnail or a mask."""
    tiled_page_width = 0
    for index, (_, tags) in enumerate(_iter_directories(file)):
        width = tags.get(_IMAGE_WIDTH, 0)
        is_tiled = _TILE_WIDTH in tags
        is_flagged = tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK
        # Slide scanners do not flag the levels that follow a tiled page.
        is_level = is_tiled and 0 < width <= (tiled_page_width + 1) // 2
        if not (is_flagged or is_level or tags.get(_SUBFILE_TYPE) == _REDUCED):
            tiled_page_width = width if is_tiled else tiled_page_width
            yield index


@lru_cache(maxsize=8)
def _list_directory_offsets(path: str, _file_version: tuple[int, ...]) -> list[int]:
    with open(path, "rb") as file:
        return [offset for offset, _ in _iter_directories(file)]


class _PatchedHeaderFile:
    """A proxy of an open file, whose `read` substitutes `header` for the first bytes."""

    def __init__(self, file: BinaryIO, header: bytes) -> None:
        self._file = file
        self._header = header

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        offset = self._file.tell()
        content = self._file.read(size)
        patch = self._header[offset : offset + len(content)]
        return patch + content[len(patch) :]


def select_directory(file: BinaryIO, index: int) -> BinaryIO:
    """Return a view of a TIFF that starts at directory `index`.

    Pillow's `seek` parses every earlier directory, which is quadratic over the pages of a stack.
    """
    if isinstance(file, io.BytesIO):
        offsets = [offset for offset, _ in _iter_directories(file)]
    else:
        status = os.fstat(file.fileno())
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        offsets = _list_directory_offsets(file.name, version)
    if not 0 <= index < len(offsets):
        raise InputError(f"it has no page {index + 1}")
    header = _read_header(file)
    offset_size = len(header) // 2
    offset = offsets[index].to_bytes(offset_size, "little" if header[:2] == b"II" else "big")
    return cast("BinaryIO", _PatchedHeaderFile(file, header[:offset_size] + offset))
