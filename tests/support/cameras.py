"""Synthetic mosaics and clips, and `zsl predict` in this process."""

import csv
import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

from zsl_cli.main import app

RED, GREEN, BLUE, WHITE = (220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 220)
QUADRANT_BOXES = [(0, 0, 60, 40), (60, 0, 120, 40), (0, 40, 60, 80), (60, 40, 120, 80)]
QUADRANT_LABELS = ["colour 200", "colour 020", "colour 002", "colour 222"]
FRAME_RATE = 10


def create_patch(color, seed=0, shape=(40, 60)):
    """Return a noisy patch like the photos of `photo_directory`."""
    noise = np.random.default_rng(seed).normal(0, 10, (*shape, 3))
    return (np.array(color) + noise).clip(0, 255).astype(np.uint8)


def create_mosaic():
    """Return 120×80 pixels, whose `QUADRANT_BOXES` have `QUADRANT_LABELS`."""
    red, green, blue, white = map(create_patch, (RED, GREEN, BLUE, WHITE))
    return np.vstack([np.hstack([red, green]), np.hstack([blue, white])])


def write_image(path, pixels, orientation=1):
    """Write a file whose upright image is `pixels`. `orientation` is 1, 6 or 8."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = np.rot90(pixels, {1: 0, 6: 1, 8: -1}[orientation])
    Image.fromarray(stored).save(path, exif=exif, quality=95, subsampling=0)
    return path


def write_clip(path, frames, *, codec="libx264", configure=lambda stream: None, **conversion):
    """Encode RGB `frames` with a key frame in every 5. `conversion` is for `reformat`."""
    av = pytest.importorskip("av")
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, FRAME_RATE, {"g": "5", "sc_threshold": "0"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        configure(stream)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", **conversion)))
        container.mux(stream.encode(None))
    return path


def invoke_predict(*arguments, status=0):
    """Return the CSV records and the messages of `zsl predict`. An InputError is raised."""
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return list(csv.DictReader(io.StringIO(result.stdout))), result.stderr


def get_box(record):
    return tuple(float(record[name]) for name in ("x_min", "y_min", "x_max", "y_max"))
