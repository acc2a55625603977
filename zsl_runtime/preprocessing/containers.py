"""Opening of a frame in an image file, with the samples that Pillow would cut to 8 bits."""

import io
import struct
import sys
from collections.abc import Iterator
from functools import cache
from itertools import dropwhile
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from zsl_runtime.errors import InputError, import_optional
from zsl_runtime.preprocessing.intensity import UINT16_MAX, RawFrame
from zsl_runtime.preprocessing.size_limit import check_size
from zsl_runtime.readers.tiff_pages import TIFF_BYTE_ORDERS, select_directory

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEADER_SIZE = 64
_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_AVIF_BRANDS = {b"avif", b"avis"}
_NATIVE_BYTE_ORDER = "L" if sys.byteorder == "little" else "B"
_WIDE_BANDS = ("RGB", "RGBA", "RGBX", "LA", "R", "G", "B", "A")
_PLANAR = 2
_WHITE_IS_ZERO = 0
_Tag = ExifTags.Base


def open_frame(file: BinaryIO, frame_index: int) -> Image.Image:
    """Return a frame of `file`, not yet decoded, or raise InputError if it is too large."""
    file.seek(0)
    header = file.read(_HEADER_SIZE)
    if not header:
        raise InputError("the file is empty")
    if frame_index and header.startswith(TIFF_BYTE_ORDERS):
        image = _open_image(select_directory(file, frame_index), header)
    else:
        image = _open_image(file, header)
        if frame_index:
            image.seek(frame_index)
    check_size(image)
    return image


@cache
def _get_supported_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _open_image(file: BinaryIO, header: bytes) -> Image.Image:
    file.seek(0)
    if _is_heic(header):
        heif = import_optional("pillow_heif", "heic", "reading a HEIC photo")
        return heif.HeifImageFile(file)
    try:
        if header.startswith(_PNG_SIGNATURE):
            return _open_png(file)
        # Specifying only JPEG avoids importing all the other plugins.
        formats = ("JPEG",) if header.startswith(_JPEG_SIGNATURE) else _get_supported_formats()
        return Image.open(file, formats=formats)
    except UnidentifiedImageError as error:
        names = ", ".join(_get_supported_formats())
        raise InputError(f"it is not an image in a supported format ({names}, HEIC)") from error


def _is_heic(header: bytes) -> bool:
    """Return whether the `ftyp` box has a HEIF brand, and no compatible brand of AVIF."""
    box_size = int.from_bytes(header[:4], "big")
    brands = {header[start : start + 4] for start in range(8, min(box_size, len(header)), 4)}
    return header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and not brands & _AVIF_BRANDS


def _iter_png_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the type and data length of each chunk, with `file` at the start of its data."""
    offset = file.seek(len(_PNG_SIGNATURE))
    while len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        yield chunk_type, length
        offset = file.seek(offset + length + 12)


def has_trailing_png_metadata(file: BinaryIO) -> bool:
    """Return whether a PNG has EXIF data or text after its pixels, which its header lacks."""
    chunk_types = (chunk_type for chunk_type, _ in _iter_png_chunks(file))
    trailing_types = dropwhile(lambda chunk_type: chunk_type != b"IDAT", chunk_types)
    return not {b"eXIf", b"tEXt", b"zTXt", b"iTXt"}.isdisjoint(trailing_types)


def _open_png(file: BinaryIO) -> Image.Image:
    """Open a PNG; without its compressed metadata if Pillow rejects that as damaged or large."""
    try:
        return Image.open(file, formats=("PNG",))
    except (UnidentifiedImageError, ValueError):
        chunks = [
            struct.pack(">I4s", length, chunk_type) + file.read(length + 4)
            for chunk_type, length in _iter_png_chunks(file)
            if chunk_type not in _PNG_COMPRESSED_METADATA
        ]
        return Image.open(io.BytesIO(b"".join([_PNG_SIGNATURE, *chunks])), formats=("PNG",))


def _get_tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _get_decoder_arguments(tile: Any) -> tuple[Any, ...]:
    """Return a tile's arguments. The first is the raw mode, such as "RGB;16B"."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _get_ppm_maxval(image: Any) -> int:
    """Return the maxval of an undecoded PGM or PPM whose values Pillow would rescale; else 0."""
    is_rescaled = image.format == "PPM" and image.mode in ("I", "RGB") and image.tile
    return image.tile[0].args[-1] if is_rescaled and image.tile[0].codec_name != "raw" else 0


def has_high_bit_depth(image: Any) -> bool:
    """Return whether `image` has over 8 bits a sample. A decoded colour image never has."""
    if image.mode.startswith(("I", "F")):
        return True
    if image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return False
    if image.format == "PPM":
        return _get_ppm_maxval(image) > 255 and image.tile[0].codec_name == "ppm"
    bands, _, layout = _get_decoder_arguments(image.tile[0])[0].partition(";")
    return bands in _WIDE_BANDS and layout in ("16B", "16L", "16N")


def read_raw_frame(image: Image.Image, file: BinaryIO | None, frame_index: int) -> RawFrame:
    """Decode an image that `has_high_bit_depth`.

    Args:
        image: The result of `open_frame`, or a decoded image.
        file: The file of `open_frame`, or None for a decoded image.
        frame_index: The frame that `image` is.
    """
    if file and (maxval := _get_ppm_maxval(image)):
        return RawFrame(_read_ppm(image, file, maxval), maxval if maxval < UINT16_MAX else None)
    full_scale = _read_png_full_scale(file) if file and image.format == "PNG" else None
    tags = _get_tiff_tags(image)
    if file and not image.mode.startswith(("I", "F")):
        values = _read_uint16_bands(image, file, frame_index)
    else:
        values = np.asarray(image)
    is_inverted = tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return RawFrame(values, full_scale or _get_tiff_full_scale(tags, values), is_inverted)


def _read_png_full_scale(file: BinaryIO) -> int | None:
    for chunk_type, length in _iter_png_chunks(file):
        if chunk_type == b"sBIT" and length:
            bit_count = file.read(1)[0]
            return 2**bit_count - 1 if bit_count < 16 else None
        if chunk_type == b"IDAT":
            break
    return None


def _get_tiff_full_scale(tags: Any, values: np.ndarray) -> int | None:
    """Return the full scale of a depth below 16 bits that `tags` declare and `values` fit."""
    max_sample_value = int(np.max(tags.get(_Tag.MaxSampleValue, 0)))
    is_bit_depth = max_sample_value & (max_sample_value + 1) == 0  # else, the frame's own maximum
    if is_bit_depth and 255 <= max_sample_value < UINT16_MAX and values.max() <= max_sample_value:
        return max_sample_value
    bit_count = int(np.max(tags.get(_Tag.BitsPerSample, 16)))
    return 2**bit_count - 1 if 8 < bit_count < 16 else None


def _read_ppm(image: Any, file: BinaryIO, maxval: int) -> np.ndarray:
    if image.tile[0].codec_name == "ppm_plain":
        return np.rint(np.asarray(image) * (maxval / UINT16_MAX)).astype(np.uint16)
    shape = (image.height, image.width, len(image.getbands()))
    byte_count = 2 * int(np.prod(shape))
    file.seek(image.tile[0].offset)
    content = file.read(byte_count)
    if len(content) < byte_count:
        raise InputError("the file is truncated")
    return np.frombuffer(content, ">u2").reshape(shape)


def _read_uint16_bands(image: Any, file: BinaryIO, frame_index: int) -> np.ndarray:
    """Return 16-bit colour samples.

    Pillow keeps only their high bytes. A second pass in the other byte order gives the low ones.
    """
    tile = image.tile[0]
    if tile.args == "LA;16B":
        image.tile = [tile._replace(args="RGBA")]
        return np.asarray(image).view(">u2")
    is_planar = _get_tiff_tags(image).get(_Tag.PlanarConfiguration) == _PLANAR
    values = np.asarray(image).astype(np.uint16)
    values <<= 8
    if is_planar and tile.codec_name == "libtiff":  # this decoder ignores the raw mode
        values |= 128
        return values
    second_pass: Any = open_frame(file, frame_index)
    second_pass.tile = list(map(_swap_byte_order, second_pass.tile))
    values |= np.asarray(second_pass)
    return values


def _swap_byte_order(tile: Any) -> Any:
    raw_mode, *other_arguments = _get_decoder_arguments(tile)
    is_big_endian = raw_mode[-1].replace("N", _NATIVE_BYTE_ORDER) == "B"
    return tile._replace(args=(raw_mode[:-1] + ("L" if is_big_endian else "B"), *other_arguments))
