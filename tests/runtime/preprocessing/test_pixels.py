import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from zsl_runtime import InputError
from zsl_runtime.preprocessing.pixels import load_pixels
from zsl_runtime.readers.image_files import list_images
from zsl_runtime.readers.sample_ref import SampleRef

ROWS, COLUMNS = np.mgrid[:64, :48]
RGB = np.stack([4 * ROWS, 5 * COLUMNS, 0 * ROWS + 128], axis=-1).astype(np.uint8)
BOX = (8, 24, 24, 40)
BOX_SIZE = 16
BOX_PIXELS = RGB[24:40, 8:24]


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_rotated_image(image_format):
    """Return a file that stores `RGB` rotated, with the EXIF orientation that restores it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_image(Image.fromarray(np.rot90(RGB)), image_format, exif=exif)


def encode_png_header(size):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def compute_mean_error(source, expected=RGB):
    actual_pixels = load_pixels(SampleRef(source), 32).astype(int)
    return np.abs(actual_pixels - load_pixels(SampleRef(expected), 32)).mean()


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        *(("RGB", name) for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")),
        ("CMYK", "JPEG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
    ],
)
def test_load_pixels_decodes_formats_and_modes(mode, image_format):
    assert compute_mean_error(encode_image(Image.fromarray(RGB).convert(mode), image_format)) < 4


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_load_pixels_scales_16_bit_values(image_format):
    content = encode_image(Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), image_format)
    assert compute_mean_error(content, expected=RGB[..., 0]) == 0


def test_load_pixels_composites_transparency_on_white():
    image = Image.new("RGBA", (9, 9), (200, 0, 0, 0))
    image.putpixel((4, 4), (0, 0, 90, 255))
    expected = np.full((9, 9, 3), 255)
    expected[4, 4] = (0, 0, 90)
    np.testing.assert_array_equal(load_pixels(SampleRef(encode_image(image, "PNG")), 9), expected)


def test_load_pixels_applies_exif_orientation():
    content = encode_rotated_image("JPEG")
    image = Image.open(io.BytesIO(content))
    assert compute_mean_error(content) < 2
    assert compute_mean_error(image) < 2
    assert image.size == (64, 48)  # the caller's image is not modified


@pytest.mark.parametrize(
    "source",
    [RGB, Image.fromarray(RGB), encode_image(Image.fromarray(RGB), "PNG")],
    ids=["array", "PIL image", "bytes"],
)
def test_load_pixels_crops_box(source):
    np.testing.assert_array_equal(load_pixels(SampleRef(source, box=BOX), BOX_SIZE), BOX_PIXELS)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_load_pixels_crops_box_after_exif_orientation(image_format):
    content = encode_rotated_image(image_format)
    for source in (content, Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(load_pixels(SampleRef(source, box=BOX), BOX_SIZE), BOX_PIXELS)


def test_load_pixels_crops_box_from_full_resolution_jpeg():
    # Without a box, this JPEG would be decoded at half scale.
    pixels = load_pixels(SampleRef(encode_rotated_image("JPEG"), box=BOX), BOX_SIZE)
    assert np.abs(pixels.astype(int) - BOX_PIXELS).mean() < 2


def test_load_pixels_rejects_box_outside_image():
    with pytest.raises(InputError, match="the box .* is outside"):
        load_pixels(SampleRef(RGB, box=(0, 0, 64, 48)), BOX_SIZE)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_load_pixels_selects_frame(image_format, orientation):
    frames = [RGB, 255 - RGB, RGB // 2]
    images = [Image.fromarray(np.rot90(frame) if orientation == 6 else frame) for frame in frames]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(
        images[0], image_format, save_all=True, append_images=images[1:], exif=exif
    )
    for frame_index, frame in enumerate(frames):
        for box in (None, BOX):
            actual = load_pixels(SampleRef(content, frame_index=frame_index, box=box), BOX_SIZE)
            np.testing.assert_array_equal(actual, load_pixels(SampleRef(frame, box=box), BOX_SIZE))
    with pytest.raises(InputError, match="cannot be read"):
        load_pixels(SampleRef(content, frame_index=len(frames)), BOX_SIZE)


@pytest.mark.parametrize(
    "array",
    [
        RGB / 255,
        RGB.astype("f"),
        RGB.astype(int),
        RGB.transpose(2, 0, 1),
        RGB.astype(np.uint16) * 257,
    ],
)
def test_load_pixels_converts_arrays(array):
    assert compute_mean_error(array) == 0


@pytest.mark.parametrize(
    "array", [RGB / 128 - 1, RGB * np.nan, RGB[None], RGB[..., :2], RGB[0, 0], RGB[:0], None]
)
def test_load_pixels_rejects_invalid_arrays(array):
    with pytest.raises(InputError, match="cannot be read"):
        load_pixels(SampleRef(array), 8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (encode_image(Image.fromarray(RGB), "JPEG")[:-150], "truncated"),
        (encode_png_header(13_000), "the limit is"),
        (encode_png_header(100_000), "the limit is"),
    ],
    ids=["empty", "PostScript", "truncated", "over MAX_PIXELS", "decompression bomb"],
)
def test_load_pixels_reports_path_and_cause(tmp_path, content, cause):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"a.jpg cannot be read.*{cause}"):
        load_pixels(SampleRef(tmp_path / "a.jpg"), 8)


def test_load_pixels_decodes_heic_only_with_extra(monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    buffer = io.BytesIO()
    heif.from_pillow(Image.fromarray(RGB)).save(buffer, quality=95)
    assert compute_mean_error(buffer.getvalue()) < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"HEIC.*\[heic\]"):
        load_pixels(SampleRef(buffer.getvalue()), 8)


def test_load_pixels_applies_exif_orientation_to_real_photos(data_directory):
    paths = list_images(data_directory / "formats" / "exif")
    upright, *rotated_images = (load_pixels(SampleRef(path), 64).astype(int) for path in paths)
    assert len(rotated_images) == 3
    assert all(np.abs(pixels - upright).mean() < 3 for pixels in rotated_images)
