"""Images as cameras and editors write them: bit depths, profiles, bands, pages and metadata."""

import io
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, features

from zsl_runtime import InputError
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.preprocessing.intensity import RawFrame, compute_statistics, fit_intensity_range
from zsl_runtime.preprocessing.pixels import DECODER_VERSION, load_pixels
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints, list_frames

SIZE = 32
RGB = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8)
GREY = RGB[..., 0]
THERMAL_RANGE = (7800, 8200)
Tag = ExifTags.Base


def rescale(pixels, white, black=0):
    return np.rint(black + pixels * ((white - black) / 255)).astype(np.uint16)


def encode_array(array, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_png16(values, extra_chunk=b""):
    height, width, band_count = np.atleast_3d(values).shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[band_count]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, extra_chunk, b"IDAT" + zlib.compress(rows), b"IEND")
        if chunk
    )


def encode_tiff16(values, byte_order="<", *, deflate=False, extra_tags=None):
    height, width, band_count = np.atleast_3d(values).shape
    strip = values.astype(f"{byte_order}u2").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    strip += bytes(len(strip) % 2)
    tags = {
        Tag.ImageWidth: width,
        Tag.ImageLength: height,
        Tag.BitsPerSample: 16,
        Tag.Compression: 8 if deflate else 1,
        Tag.PhotometricInterpretation: 1 if band_count == 1 else 2,
        Tag.StripOffsets: 8,
        Tag.SamplesPerPixel: band_count,
        Tag.StripByteCounts: len(strip),
    } | (extra_tags or {})
    entries = [struct.pack(f"{byte_order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(
        f"{byte_order}HI", 42, 8 + len(strip)
    )
    return b"".join([header, strip, struct.pack(f"{byte_order}H", len(tags)), *entries, bytes(4)])


def encode_pnm(values, maxval):
    header = f"P{5 if values.ndim == 2 else 6} {SIZE} {SIZE} {maxval}\n"
    return header.encode() + values.astype(">u2").tobytes()


def create_profile(*, is_linear=False, swap_red_and_green=False):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if is_linear:  # a curve with no entries is the identity
        offset = profile.index(b"para")
        profile = profile[:offset] + b"curv" + bytes(8) + profile[offset + 12 :]
    if swap_red_and_green:
        profile = profile.replace(b"rXYZ", b"temp").replace(b"gXYZ", b"rXYZ")
        profile = profile.replace(b"temp", b"gXYZ")
    return profile


def compute_max_error(source, expected, intensity_range=None):
    actual = load_pixels(SampleRef(source), SIZE, intensity_range).astype(int)
    return np.abs(actual - load_pixels(SampleRef(expected), SIZE)).max()


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "RGB"])
def test_load_pixels_infers_bit_depth(pixels, bit_count):
    values = rescale(pixels, 2**bit_count - 1)
    for source in (
        values,
        values.astype(np.int32),
        encode_png16(values),
        encode_pnm(values, 65535),
        *(encode_tiff16(values, order, deflate=deflate) for order in "<>" for deflate in (0, 1)),
    ):
        assert compute_max_error(source, pixels) == 0


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "RGB"])
def test_load_pixels_uses_declared_bit_depth_of_dark_frame(pixels):
    expected = pixels // 5
    values = rescale(expected, 4095)
    significant_bits = b"sBIT" + b"\x0c" * (1 if pixels.ndim == 2 else 3)
    for source in (
        encode_png16(values, significant_bits),
        encode_png16(values << 4, significant_bits),
        encode_pnm(values, 4095),
        encode_tiff16(values, extra_tags={Tag.MaxSampleValue: 4095}),
        rescale(expected, 65535),
    ):
        assert compute_max_error(source, expected) == 0


@pytest.mark.parametrize("intensity_range", [None, (0, 65535)])
def test_load_pixels_inverts_white_is_zero(intensity_range):
    content = encode_tiff16(~rescale(GREY, 65535), extra_tags={Tag.PhotometricInterpretation: 0})
    assert compute_max_error(content, GREY, intensity_range) == 0


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "RGB"])
def test_load_pixels_scales_16_bit_values_beside_alpha(pixels):
    values = np.dstack([rescale(pixels, 4095), np.full(GREY.shape, 65535)])
    assert compute_max_error(encode_png16(values), pixels) == 0


def test_load_pixels_applies_intensity_range_only_to_raw_values():
    values = rescale(GREY, 8200, 7800)
    for source in (values, values / 1, encode_png16(values), encode_pnm(values, 16383)):
        assert compute_max_error(source, GREY, THERMAL_RANGE) == 0
    for source in (GREY, GREY / 255):
        assert compute_max_error(source, GREY, THERMAL_RANGE) == 0


@pytest.mark.parametrize(
    ("black", "white", "intensity_range"),
    [
        (7800, 8200, None),
        (29000, 30000, None),
        (7800, 8200, (0, 65535)),
        (0, 4095, (0, 65535)),
        (0, 65535, (0, 4095)),
        (9000, 9400, THERMAL_RANGE),
        (100, 4000, THERMAL_RANGE),
    ],
)
def test_load_pixels_rejects_flattened_frame(black, white, intensity_range):
    values = rescale(GREY, white, black)
    values[0, :2] = (0, 65535)  # stuck pixels
    with pytest.raises(InputError, match="range from .* would flatten"):
        load_pixels(SampleRef(values), SIZE, intensity_range)


@pytest.mark.parametrize("intensity_range", [None, THERMAL_RANGE, (0, 4095)])
def test_load_pixels_accepts_uniform_frame(intensity_range):
    assert np.ptp(load_pixels(SampleRef(np.full((8, 8), 7800, "u2")), 8, intensity_range)) == 0


def test_load_pixels_accepts_low_contrast_of_8_bit_origin():
    expected = 120 + GREY // 64
    for source in (rescale(expected, 65535), expected.astype("u2") * 16, expected / 255):
        assert compute_max_error(source, expected) <= 1


def test_fit_intensity_range_ignores_stuck_pixels_and_outlier_frames():
    frames = [rescale(GREY, 8200 - index, 7800 + index) for index in range(20)]
    for values in frames:
        values[0, :2] = (3, 60000)
    frames.append(rescale(GREY, 65535))
    black, white = fit_intensity_range([compute_statistics(RawFrame(item)) for item in frames])
    assert 7400 <= black <= 7810
    assert 8190 <= white <= 8600


def test_cache_key_depends_on_intensity_range_and_decoder_version():
    assert ImagePreprocessor(8).cache_key != ImagePreprocessor(8, THERMAL_RANGE).cache_key
    assert ImagePreprocessor(8).cache_key.endswith(f"decoder {DECODER_VERSION}")


@pytest.mark.parametrize("scale", [1, 8])
@pytest.mark.parametrize("options", [{"is_linear": True}, {"swap_red_and_green": True}])
def test_load_pixels_converts_profile_to_srgb(options, scale):
    profile = create_profile(**options)
    image = Image.fromarray(np.tile(RGB, (scale, scale, 1)))
    expected = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"))
    content = encode_array(np.asarray(image), "PNG", icc_profile=profile)
    assert compute_max_error(np.asarray(image), np.asarray(expected)) > 20
    assert compute_max_error(content, np.asarray(expected)) <= 10


@pytest.mark.parametrize(
    "profile", [create_profile(), b"damaged", bytes(2_000_000)], ids=["sRGB", "damaged", "large"]
)
def test_load_pixels_ignores_srgb_and_unusable_profiles(profile):
    assert compute_max_error(encode_array(RGB, "PNG", icc_profile=profile), RGB) == 0


@pytest.mark.parametrize("band", [0 * GREY, 0 * GREY + 90, GREY.T], ids=["zero", "constant", "NIR"])
def test_load_pixels_ignores_fourth_band_that_is_not_transparency(band):
    values = np.dstack([RGB, band])
    for source in (values, encode_array(values, "TIFF"), encode_array(values, "PNG")):
        assert compute_max_error(source, RGB) == 0


@pytest.mark.parametrize(
    ("image_format", "values"),
    [("JPEG", np.tile(RGB, (9, 7, 1))), ("PNG", rescale(RGB, 4095)), ("TIFF", rescale(GREY, 4095))],
)
def test_load_pixels_is_equal_for_path_bytes_and_pil_image(tmp_path, image_format, values):
    content = encode_png16(values) if image_format == "PNG" else encode_array(values, image_format)
    path = tmp_path / "image"
    path.write_bytes(content)
    with Image.open(path) as opened, Image.open(path) as loaded:
        loaded.load()
        for source in (content, opened, loaded, Image.open(io.BytesIO(content))):
            assert compute_max_error(source, path) == 0
        assert opened.tobytes() == loaded.tobytes()


def test_load_pixels_keeps_edits_of_pil_image(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_array(np.tile(RGB, (4, 4, 1)), "JPEG"))
    with Image.open(tmp_path / "a.jpg") as image:
        image.paste("white", (0, 0, *image.size))
        assert (load_pixels(SampleRef(image), SIZE) == 255).all()


def test_load_pixels_decodes_primary_heic_image():
    heif = pytest.importorskip("pillow_heif")
    buffer = io.BytesIO()
    heif.from_pillow(Image.fromarray(np.tile(RGB, (4, 4, 1)))).save(buffer, thumbnails=[64])
    primary = np.asarray(heif.open_heif(io.BytesIO(buffer.getvalue())))
    assert compute_max_error(buffer.getvalue(), primary) == 0


@pytest.mark.skipif(not features.check("avif"), reason="Pillow has no AVIF codec")
def test_load_pixels_decodes_avif_with_generic_brand():
    content = encode_array(RGB, "AVIF")
    assert compute_max_error(content[:8] + b"mif1" + content[12:], content) == 0


def test_load_pixels_applies_orientation_beside_mistyped_tag():
    entries = struct.pack("<HHII", Tag.Orientation, 3, 1, 6)
    entries += struct.pack("<HHI4s", Tag.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II" + struct.pack("<HIH", 42, 8, 2) + entries + bytes(4)
    upright = np.rot90(np.asarray(Image.open(io.BytesIO(encode_array(RGB, "JPEG")))), -1)
    assert compute_max_error(encode_array(RGB, "JPEG", exif=exif), upright) == 0


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_load_pixels_emits_no_decompression_bomb_warning(monkeypatch, image_format):
    content = encode_array(RGB, image_format)
    expected = load_pixels(SampleRef(content), SIZE)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", GREY.size - 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert compute_max_error(content, expected) == 0
        with pytest.raises(Image.DecompressionBombWarning):  # the host program is unaffected
            Image.open(io.BytesIO(content))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_load_pixels_composites_large_image_without_full_copy(tmp_path):
    side = 4200
    image = Image.new("RGBA", (side, side))
    image.paste("red", (0, 0, side, side // 2))
    image.save(tmp_path / "large.png", compress_level=1)
    script = """
import re, sys
from zsl_runtime.preprocessing.pixels import SampleRef, load_pixels
get_peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
baseline = get_peak()
pixels = load_pixels(SampleRef(sys.argv[1]), 32)
assert pixels[[0, -1], 0].tolist() == [[255, 0, 0], [255, 255, 255]]
print(get_peak() - baseline)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "large.png"])
    assert int(output) < 2 * 4 * side**2


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_batch_files_names_each_page_but_no_thumbnail(tmp_path, options):
    pages = [RGB, 255 - RGB, GREY]
    thumbnail = Image.fromarray(RGB[::4, ::4])
    thumbnail.encoderinfo = {"tiffinfo": {Tag.NewSubfileType: 1}}
    path = tmp_path / "pages.tif"
    other_images = [*map(Image.fromarray, pages[1:]), thumbnail]
    path.write_bytes(
        encode_array(RGB, "TIFF", save_all=True, append_images=other_images, **options)
    )
    preprocessor = ImagePreprocessor(SIZE)
    (batch,) = preprocessor.batch_files([tmp_path], 8)
    assert batch.names == [f"{path}#page={number}" for number in (1, 2, 3)]
    assert len(set(compute_fingerprints(batch.values))) == 3
    for actual, expected in zip(preprocessor.decode(batch).values, pages, strict=True):
        assert compute_max_error(actual, expected) == 0


def test_batch_samples_reports_skipped_pages(caplog):
    content = encode_array(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(GREY)])
    (batch,) = ImagePreprocessor(SIZE).batch_samples([content], 8)
    assert batch.names == [0]
    assert "first of the 2 pages" in caplog.text


def test_list_frames_gives_one_ref_for_other_files(tmp_path):
    (tmp_path / "damaged.tif").write_bytes(b"II*\0")
    for name in ("missing.jpg", "missing.tif", "damaged.tif"):
        assert list_frames(tmp_path / name) == [SampleRef(tmp_path / name)]


@pytest.mark.parametrize("image", [RGB, GREY, Image.fromarray(RGB)], ids=["RGB", "grey", "PIL"])
def test_batch_samples_rejects_single_image(image):
    with pytest.raises(InputError, match="one image"):
        ImagePreprocessor(SIZE).batch_samples(image, 8)


@pytest.mark.parametrize("pixels", [RGB, GREY], ids=["RGB", "grey"])
def test_batch_samples_accepts_stack_of_images(pixels):
    (batch,) = ImagePreprocessor(SIZE).batch_samples(np.stack([pixels] * 3), 8)
    assert batch.names == [0, 1, 2]


def test_inferred_bit_depth_is_reported_once():
    code = """
import numpy as np
from zsl_runtime.preprocessing.pixels import load_pixels
from zsl_runtime.readers.sample_ref import SampleRef
for value in (7800, 7900, 50000):
    load_pixels(SampleRef(np.full((8, 8), value, np.uint16)), 8)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert "read as 14-bit" in line
