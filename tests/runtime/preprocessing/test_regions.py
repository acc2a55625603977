import io

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from tests.support.cameras import QUADRANT_BOXES, create_mosaic, write_image
from zsl_runtime import InputError
from zsl_runtime.preprocessing.images import MAX_REGIONS_PER_DECODE, ImagePreprocessor
from zsl_runtime.preprocessing.pixels import (
    load_pixels,
    load_regions,
    load_upright_image,
    read_geometry,
)
from zsl_runtime.readers.boxes import list_tiles, parse_grids
from zsl_runtime.readers.sample_ref import SampleRef

MOSAIC = create_mosaic()


@pytest.fixture
def decoded_sizes(monkeypatch):
    """The size of each JPEG that is decoded."""
    sizes = []
    load_end = JpegImagePlugin.JpegImageFile.load_end
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile,
        "load_end",
        lambda image: sizes.append(image.size) or load_end(image),
    )
    return sizes


def test_region_has_the_pixels_of_its_crop():
    regions = load_regions(SampleRef(MOSAIC), QUADRANT_BOXES, 32)
    for (x_min, y_min, x_max, y_max), actual in zip(QUADRANT_BOXES, regions, strict=True):
        expected = load_pixels(SampleRef(MOSAIC[y_min:y_max, x_min:x_max]), 32)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("min_side", "scale"), [(15, 1), (32, 2), (64, 4), (200, 8)])
def test_jpeg_is_decoded_once_at_scale_of_smallest_region(tmp_path, decoded_sizes, min_side, scale):
    pixels = np.kron(MOSAIC, np.ones((8, 8, 1), np.uint8))
    path = write_image(tmp_path / "a.jpg", pixels, orientation=6)
    boxes = [(480, 0, 960, 320), (9, 9, 0, 0), (40, 400, 40 + min_side, 400 + min_side)]
    preprocessor = ImagePreprocessor(16)
    (batch,) = preprocessor.batch_samples([SampleRef(path, box=box) for box in boxes], 1)
    actual, errors = preprocessor.decode(batch)
    assert decoded_sizes == [(640 // scale, 960 // scale)]
    assert list(errors) == [1]
    for index in (0, 2):
        expected = load_pixels(SampleRef(pixels, box=boxes[index]), 16)
        assert np.abs(actual[index].astype(int) - expected).mean() < 3


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ((60, 0, 20, 40), "reversed"),
        ((10, 10, 10, 40), "empty"),
        ((0, 0, 0, 0), "empty"),
        ((0.1, 0.2, 0.6, 0.9), "fractions"),
        ((0, 0, 1, 1), "fractions"),
        ((130, 0, 150, 40), "outside.*120×80"),
        ((0, 0, 80, 120), "outside"),
        ((-5, 0, 0, 40), "outside"),
        ((0, 0, np.nan, 40), "finite"),
    ],
)
def test_invalid_box_is_an_error(box, cause):
    with pytest.raises(InputError, match=f"the box .*{cause}"):
        load_pixels(SampleRef(MOSAIC, box=box), 16)


def test_box_that_slightly_overshoots_is_clipped():
    actual, expected = load_regions(SampleRef(MOSAIC), [(-2, -1, 60, 83), (0, 0, 60, 80)], 16)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("orientation", [1, 6, 8])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_read_geometry_gives_upright_size(tmp_path, suffix, orientation):
    ref = SampleRef(write_image(tmp_path / f"a{suffix}", MOSAIC, orientation))
    assert read_geometry(ref)[0] == load_upright_image(ref).size == (120, 80)


def test_read_geometry_follows_tiff_orientation_and_trailing_png_exif(tmp_path):
    tiff = io.BytesIO()
    Image.fromarray(np.rot90(MOSAIC)).save(tiff, "TIFF", tiffinfo={274: 6})
    png = write_image(tmp_path / "a.png", MOSAIC, 6).read_bytes()
    start = png.index(b"eXIf") - 4
    end = png.index(b"IDAT") - 4
    png = png[:start] + png[end:-12] + png[start:end] + png[-12:]
    for ref in map(SampleRef, (tiff.getvalue(), png)):
        assert read_geometry(ref)[0] == load_upright_image(ref).size == (120, 80)


def test_batches_keep_regions_of_a_frame_together_in_bounded_memory():
    box = (0, 0, 9, 9)
    refs = [SampleRef("a.jpg", box=box)] * 3 + [SampleRef("b.jpg"), SampleRef("b.jpg")]
    refs += [SampleRef("c.jpg", box=box)] * (MAX_REGIONS_PER_DECODE + 1)
    batches = ImagePreprocessor(16).batch_samples(refs, 2)
    assert [len(batch.names) for batch in batches] == [3, 2, MAX_REGIONS_PER_DECODE, 1]
    refs = [SampleRef(name, box=box) for name in "aabbccc"]
    assert [len(batch.names) for batch in ImagePreprocessor(16).batch_samples(refs, 5)] == [4, 3]


def test_tiles_cover_the_image():
    assert list_tiles((120, 80), parse_grids("2x2"), 0) == QUADRANT_BOXES
    expected = [(0, 0, 60, 80), (30, 0, 90, 80), (60, 0, 120, 80), (0, 0, 120, 80)]
    assert list_tiles((120, 80), parse_grids("3X1, 1x1"), 0.5) == expected


@pytest.mark.parametrize("text", ["3", "0x2", "3x", "2x2x2", "65x1", ""])
def test_parse_grids_rejects_invalid_text(text):
    with pytest.raises(InputError, match="COLUMNSxROWS"):
        parse_grids(text)
