"""Decoding of an image file, bytes, PIL image or array to the pixels that an encoder takes."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.color import (
    ColorTransform,
    convert_to_srgb,
    get_color_transform,
    has_transparency,
)
from zsl_runtime.preprocessing.containers import (
    has_high_bit_depth,
    has_trailing_png_metadata,
    open_frame,
    read_raw_frame,
)
from zsl_runtime.preprocessing.intensity import IntensityRange, RawFrame, scale_to_uint8
from zsl_runtime.preprocessing.size_limit import MAX_PIXELS, check_size, suppress_size_warning
from zsl_runtime.readers.boxes import Size, clip_box, find_box_fault, scale_box
from zsl_runtime.readers.sample_ref import Box, SampleRef

# Part of the feature cache's key. Increment it whenever any input decodes to other pixels.
DECODER_VERSION = 2
CHANNEL_COUNTS = (1, 3, 4)
_JPEG_FORMATS = ("JPEG", "MPO")
_REOPENED_FORMATS = (*_JPEG_FORMATS, "PNG", "TIFF", "PPM")
_JPEG_SCALES = (8, 4, 2, 1)
_MAX_SINGLE_PASS_PIXELS = 16_000_000
_STRIP_PIXELS = 1_000_000
_REDUCING_GAP = 4  # a box filter stops at this multiple of the output size
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_EXCHANGES = [_TRANSPOSITIONS[orientation] for orientation in (5, 6, 7, 8)]


class _DecodedFrame(NamedTuple):
    """An 8-bit `image`, the `original` that has its metadata, and its size before any reduction."""

    image: Image.Image
    original: Image.Image
    full_size: Size


def load_pixels(
    ref: SampleRef, size: int, intensity_range: IntensityRange | None = None
) -> np.ndarray:
    """Decode a frame to upright, opaque sRGB, and resize it or `ref.box` to a square.

    The aspect ratio is not preserved. A large JPEG is decoded at 1/2, 1/4 or 1/8 scale, as long as
    the frame or the box stays at least `size` on each side.

    Args:
        ref: The frame.
        size: The side of the result.
        intensity_range: Black and white in a frame of over 8 bits; by default, by its bit depth.

    Returns:
        uint8 RGB, (size, size, 3).

    Raises:
        InputError: If the image or the box cannot be read, for any reason.
    """
    if ref.box is None:
        with _decode_frame(ref, size, math.inf, intensity_range) as frame:
            return _resize_image(frame.image, frame.original, size)
    (pixels,) = load_regions(ref, [ref.box], size, intensity_range)
    if isinstance(pixels, InputError):
        raise pixels
    return pixels


def load_regions(
    ref: SampleRef, boxes: Sequence[Box], size: int, intensity_range: IntensityRange | None = None
) -> list[np.ndarray | InputError]:
    """Return `load_pixels` of each box of one frame, or its error, from a single decode.

    A JPEG's scale is the one that the smallest box needs.
    """
    sides = [min(box[2] - box[0], box[3] - box[1]) for box in boxes if not find_box_fault(box)]
    try:
        with _decode_frame(ref, size, min(sides, default=math.inf), intensity_range) as frame:
            image, full_size = _convert_upright(frame)
            results: list[np.ndarray | InputError] = []
            for box in boxes:
                if fault := find_box_fault(box, full_size):
                    results.append(InputError(f"{_name_source(ref.source)}: {fault}."))
                else:
                    results.append(_crop_region(image, full_size, box, size))
            return results
    except InputError as error:
        return [error] * len(boxes)


def load_upright_image(
    ref: SampleRef, intensity_range: IntensityRange | None = None
) -> Image.Image:
    """Return a whole frame as upright sRGB at full resolution, or raise InputError."""
    with _decode_frame(ref, 1, 0, intensity_range) as frame:
        return _convert_upright(frame)[0]


def read_geometry(ref: SampleRef) -> tuple[Size, Image.Transpose | None]:
    """Return a file's upright size and what makes it upright, from its header."""
    with _translate_errors(ref.source), _open_file(ref.source) as file:
        image = open_frame(file, ref.frame_index)
        metadata = image
        if image.format == "PNG" and not has_trailing_png_metadata(file):
            metadata = Image.Image()  # a PNG's own `getexif` would decode its pixels
            metadata.info = image.info
        transposition = _get_transposition(metadata)
        # Pillow gives a TIFF's size after its orientation.
        return _transpose_size(
            image.size, None if image.format == "TIFF" else transposition
        ), transposition


def is_high_bit_depth_file(ref: SampleRef) -> bool:
    """Return whether `ref` is a readable file with over 8 bits a sample, from its header."""
    with suppress(InputError), _translate_errors(ref.source), _open_file(ref.source) as file:
        return has_high_bit_depth(open_frame(file, ref.frame_index))
    return False


def load_raw_frame(ref: SampleRef) -> RawFrame:
    """Return the unscaled samples of a file that `is_high_bit_depth_file`, or raise InputError."""
    with _translate_errors(ref.source), _open_file(ref.source) as file:
        return read_raw_frame(open_frame(file, ref.frame_index), file, ref.frame_index)


def _open_file(source: Any) -> BinaryIO:
    return open(source, "rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source)


@contextmanager
def _translate_errors(source: object) -> Iterator[None]:
    try:
        with suppress_size_warning():
            yield
    except Image.DecompressionBombError:
        cause = f"it has too many pixels; the limit is {MAX_PIXELS:,}"
    except OSError as error:
        cause = error.strerror or str(error)
    except Exception as error:  # decoders raise many exception types on damaged files
        cause = str(error)
    else:
        return
    raise InputError(f"{_name_source(source)} cannot be read: {cause}.") from None


def _name_source(source: object) -> object:
    return source if isinstance(source, str | os.PathLike) else "This image"


@contextmanager
def _decode_frame(
    ref: SampleRef, size: int, min_side: float, intensity_range: IntensityRange | None
) -> Iterator[_DecodedFrame]:
    """Yield the frame of `ref`, and translate the errors of the block.

    A JPEG is reduced as far as its own sides and a length of `min_side` stay at least `size`.
    """
    source = ref.source
    with _translate_errors(source), ExitStack() as stack:
        if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            file = stack.enter_context(_open_file(source))
            yield _decode_file(file, ref.frame_index, size, min_side, intensity_range)
        elif isinstance(source, Image.Image):
            # The result is the pixels that the image's file gives, as nearly as possible.
            stack.callback(source.seek, source.tell())
            _seek_frame(source, ref.frame_index or source.tell())
            scale = _get_jpeg_scale(source, size, min_side)
            if reopened_file := _reopen_file(source, scale):
                stack.enter_context(reopened_file)
                yield _decode_file(reopened_file, source.tell(), size, min_side, intensity_range)
            else:
                yield _decode_loaded_image(source, scale, intensity_range)
        else:
            image = _convert_to_image(np.asarray(source), intensity_range)
            _seek_frame(image, ref.frame_index)
            yield _DecodedFrame(image, image, image.size)


def _decode_file(
    file: BinaryIO,
    frame_index: int,
    size: int,
    min_side: float,
    intensity_range: IntensityRange | None,
) -> _DecodedFrame:
    original = open_frame(file, frame_index)
    if has_high_bit_depth(original):
        frame = read_raw_frame(original, file, frame_index)
        image = Image.fromarray(scale_to_uint8(frame, intensity_range))
        return _DecodedFrame(image, original, image.size)
    if original.format not in _JPEG_FORMATS:  # a HEIC's draft is its embedded thumbnail
        original.load()
        return _DecodedFrame(original, original, original.size)
    width, height = original.size
    scale = _get_jpeg_scale(original, size, min_side)
    original.draft(None, (width // scale, height // scale))
    original.load()
    return _DecodedFrame(original, original, (width, height))


def _seek_frame(image: Image.Image, frame_index: int) -> None:
    image.seek(frame_index)
    check_size(image)


def _reopen_file(image: Any, jpeg_scale: int) -> BinaryIO | None:
    """Return the file of an unedited `image`, if decoding it gives other pixels than Pillow does.

    That is a JPEG that is decoded at reduced scale, or a file of high bit depth.
    """
    is_jpeg = image.format in _JPEG_FORMATS
    if image.format not in _REOPENED_FORMATS or (is_jpeg and jpeg_scale == 1):
        return None
    with suppress(Exception), ExitStack() as stack:  # the file may be closed, deleted or replaced
        file = stack.enter_context(_open_file(_get_file_source(image)))
        original = open_frame(file, image.tell())
        if (
            (is_jpeg or has_high_bit_depth(original))
            and (original.size, original.mode) == (image.size, image.mode)
            and (image.tile or original.tobytes() == image.tobytes())
        ):
            stack.pop_all()
            return file
    return None


def _get_file_source(image: Any) -> str | bytes:
    """Return the path or the content of the file of `image`, without moving its file offset."""
    if isinstance(image.fp, io.BytesIO):
        return image.fp.getvalue()
    path = os.fsdecode(image.filename or image.fp.name)
    if image.tile and not os.path.samestat(os.fstat(image.fp.fileno()), os.stat(path)):
        raise FileNotFoundError(path)
    return path


def _get_jpeg_scale(image: Image.Image, size: int, min_side: float) -> int:
    max_scale = min(*image.size, min_side) // size
    return next((scale for scale in _JPEG_SCALES if scale <= max_scale), 1)


def _decode_loaded_image(
    original: Image.Image, jpeg_scale: int, intensity_range: IntensityRange | None
) -> _DecodedFrame:
    original.load()
    image = original
    if has_high_bit_depth(original):
        frame = read_raw_frame(original, None, original.tell())
        image = Image.fromarray(scale_to_uint8(frame, intensity_range))
    elif _is_from_jpeg(original):
        image = original.reduce(jpeg_scale)  # approximates `draft`
    return _DecodedFrame(image, original, original.size)


def _is_from_jpeg(image: Image.Image) -> bool:
    """Return whether `image` is a JPEG, or a copy of one that has kept its JFIF metadata."""
    is_copy = "jfif" in image.info and image.mode in ("RGB", "L")
    return is_copy or image.format in _JPEG_FORMATS


def _move_channels_last(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] not in CHANNEL_COUNTS and len(array) in CHANNEL_COUNTS:
        return array.transpose(1, 2, 0)
    return array


def convert_bgr_to_rgb(sample: Any) -> Any:
    """Return a BGR or BGRA array as RGB or RGBA. Any other sample is returned as it is."""
    if not (isinstance(sample, list) or hasattr(sample, "__array__")):
        return sample
    with suppress(Exception):  # decoding reports what is not an image
        array = _move_channels_last(np.asarray(sample))
        if array.ndim == 3:
            return array[..., [2, 1, 0, 3]] if array.shape[2] == 4 else array[..., ::-1]
    return sample


def _convert_to_image(array: np.ndarray, intensity_range: IntensityRange | None) -> Image.Image:
    """Convert a (height, width), channels-last or channels-first array to an 8-bit image."""
    array = _move_channels_last(array)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS)
    if not has_image_shape or not array.size or array.dtype.kind not in "biuf":
        raise InputError(
            f"an array of shape {array.shape} and type {array.dtype} is not an image. "
            "Give (height, width) or (height, width, 3) numbers, in RGB order"
        )
    if array.dtype.kind == "b":
        array = array * np.uint8(255)
    elif array.dtype != np.uint8:
        array = scale_to_uint8(RawFrame(array), intensity_range)
    if array.shape[2:] == (3,) and array.strides[2] < 0:  # Pillow reverses channels much faster
        pixels = np.ascontiguousarray(array[..., ::-1])
        return Image.frombytes("RGB", pixels.shape[1::-1], pixels.data, "raw", "BGR")
    return Image.fromarray(np.ascontiguousarray(array))


def _get_transposition(image: Image.Image) -> Image.Transpose | None:
    """Return what makes `image` upright. `ImageOps.exif_transpose` fails on mistyped tags."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if isinstance(orientation, bytes | tuple):
            orientation = orientation[0]
        return _TRANSPOSITIONS.get(int(orientation))
    except Exception:  # Pillow raises many exception types on damaged EXIF data
        return None


def _transpose_size(size: Size, transposition: Image.Transpose | None) -> Size:
    return (size[1], size[0]) if transposition in _AXIS_EXCHANGES else size


def _convert_upright(frame: _DecodedFrame) -> tuple[Image.Image, Size]:
    """Return the upright sRGB image of `frame`, and its upright size before any reduction."""
    transform = get_color_transform(frame.original.info.get("icc_profile"), frame.image.mode)
    image = convert_to_srgb(frame.image, transform, composite=has_transparency(frame.image))
    if (transposition := _get_transposition(frame.original)) is not None:
        image = image.transpose(transposition)
    return image, _transpose_size(frame.full_size, transposition)


def _crop_region(image: Image.Image, full_size: Size, box: Box, size: int) -> np.ndarray:
    """Resize `box`, which is in pixels of `full_size`, without blending in the pixels around it."""
    box = scale_box(box, image.width / full_size[0], image.height / full_size[1])
    x_min, y_min, x_max, y_max = clip_box(box, image.size)
    left = math.floor(x_min)
    top = math.floor(y_min)
    region = image.crop((left, top, math.ceil(x_max), math.ceil(y_max)))
    box = (x_min - left, y_min - top, x_max - left, y_max - top)
    return np.asarray(region.resize((size, size), Image.Resampling.BICUBIC, box=box))


def _resize_image(image: Image.Image, original: Image.Image, size: int) -> np.ndarray:
    """Return the pixels of an 8-bit `image`, with the profile and orientation of `original`."""
    pixel_count = image.width * image.height
    transform = get_color_transform(original.info.get("icc_profile"), image.mode)
    is_deferred = transform and transform.commutes_with_resize and pixel_count > 4 * size * size
    early_transform = None if is_deferred else transform
    composite = has_transparency(image)
    needs_conversion = image.mode != "RGB" or composite or early_transform
    is_large = pixel_count > _MAX_SINGLE_PASS_PIXELS and image.format not in _JPEG_FORMATS
    if needs_conversion and is_large:
        image = _reduce_in_strips(image, size, early_transform, composite=composite)
    else:
        image = convert_to_srgb(image, early_transform, composite=composite)
    if (transposition := _get_transposition(original)) is not None:
        image = image.transpose(transposition)
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    return np.asarray(transform.apply(image) if transform and is_deferred else image)


def _reduce_in_strips(
    image: Image.Image, size: int, transform: ColorTransform | None, *, composite: bool
) -> Image.Image:
    """Convert `image` to sRGB and shrink it, without a second copy at full resolution."""
    x_factor, y_factor = (max(1, side // (_REDUCING_GAP * size)) for side in image.size)
    strip_height = y_factor * max(1, _STRIP_PIXELS // (image.width * y_factor))
    reduced = Image.new("RGB", (-(-image.width // x_factor), -(-image.height // y_factor)))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        strip = convert_to_srgb(strip, transform, composite=composite)
        reduced.paste(strip.reduce((x_factor, y_factor)), (0, top // y_factor))
    return reduced
