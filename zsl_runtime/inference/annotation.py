"""Copies of the input images and clips, with the labelled boxes drawn on them."""

import colorsys
import os
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from fractions import Fraction
from functools import lru_cache
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.image_inputs import ImageInputs, InputFile, list_named_pages
from zsl_runtime.preprocessing.intensity import IntensityRange
from zsl_runtime.preprocessing.pixels import load_upright_image
from zsl_runtime.readers.boxes import BOX_COLUMNS, clip_box
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.readers.video import VideoReader, import_av
from zsl_runtime.results import Prediction, Predictions
from zsl_runtime.utils.files import stage_file

_IMAGE_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_JPEG_QUALITY = 90
_UNKNOWN_COLOR = (96, 96, 96)
_MIN_FONT_SIZE = 10
_TIME_BASE = Fraction(1, 90_000)
_ITU601_MATRIX = 6  # the AVColorSpace of PyAV's conversion from RGB


@lru_cache(maxsize=8)
def _load_font(size: int) -> Any:
    with suppress(OSError):  # Pillow's own font has few characters beyond ASCII
        return ImageFont.truetype("DejaVuSans.ttf", size)
    return ImageFont.load_default(size)


def _get_color(label: str | None) -> tuple[int, ...]:
    if label is None:
        return _UNKNOWN_COLOR
    hue = zlib.crc32(label.encode(errors="replace")) / 2**32
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.9, 0.7))


def draw_predictions(image: Image.Image, predictions: Iterable[Prediction]) -> None:
    """Draw each result's box, label and confidence on `image`. An error is not drawn."""
    font_size = max(_MIN_FONT_SIZE, max(image.size) // 60)
    line_width = max(1, font_size // 7)
    font = _load_font(font_size)
    draw = ImageDraw.Draw(image)
    captions = []
    for prediction in predictions:
        if prediction.error:
            continue
        box: Any = [getattr(prediction, name, None) for name in BOX_COLUMNS]
        x_min, y_min, x_max, y_max = clip_box(
            (0, 0, *image.size) if None in box else box, image.size
        )
        color = _get_color(prediction.label)
        corners = (x_min, y_min, max(x_max - 1, x_min), max(y_max - 1, y_min))
        draw.rectangle(corners, outline=color, width=line_width)
        text = f"{prediction.label} {prediction.confidence:.2f}" if prediction.label else "unknown"
        captions.append((" ".join(text.split()), x_min, y_min, color))
    for text, x_min, y_min, color in captions:  # last, so that no box covers one
        width = draw.textlength(text, font) + 2 * line_width
        left = max(0, min(x_min, image.width - width))
        draw.rectangle((left, y_min, left + width, y_min + font_size + 3 * line_width), fill=color)
        draw.text((left + line_width, y_min + line_width), text, fill="white", font=font)


class _Target(NamedTuple):
    ref: SampleRef
    output_path: Path
    is_video: bool


def _iter_output_names(file: InputFile) -> Iterator[tuple[str, SampleRef, Path]]:
    """Yield the `input` of each page's records, its ref, and its preferred output name."""
    path = file.relative_path
    if file.is_video:
        suffix = "" if path.suffix.lower() == ".mp4" else ".mp4"
        yield str(file.path), SampleRef(file.path), Path(f"{path}{suffix}")
        return
    pages = list_named_pages(file.path)
    for name, ref in pages:
        page = f".page{ref.frame_index + 1}" if len(pages) > 1 else ""
        suffix = "" if path.suffix.lower() in _IMAGE_FORMATS and not page else ".jpg"
        yield name, ref, Path(f"{path}{page}{suffix}")


def _assign_outputs(files: Iterable[InputFile], directory: Path) -> dict[str, _Target]:
    """Return each input's target. A name that is taken gets a number, as in `a-2.jpg`."""
    targets: dict[str, _Target] = {}
    used_names: set[str] = set()  # in one case, which some file systems ignore
    numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(2))
    for file in files:
        for name, ref, preferred_path in _iter_output_names(file):
            if name in targets:
                continue
            path = preferred_path
            while str(path).casefold() in used_names:
                number = next(numbers[str(preferred_path).casefold()])
                path = preferred_path.with_stem(f"{preferred_path.stem}-{number}")
            used_names.add(str(path).casefold())
            targets[name] = _Target(ref, directory / path, file.is_video)
    return targets


def _get_file_id(path: Any) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        file_status = os.stat(path)
        return file_status.st_dev, file_status.st_ino
    return None


class Annotator:
    """Writes an annotated copy of each input that has records into `directory`.

    Attributes:
        can_resume: Whether each output is complete once its batch is. That of a clip is not, nor
            that of an image whose rows are not adjacent.

    Raises:
        InputError: An output would replace an input, or be among the inputs of a later job.
    """

    def __init__(
        self, inputs: ImageInputs, directory: Path, intensity_range: IntensityRange | None = None
    ) -> None:
        if directory.exists() and not directory.is_dir():
            raise InputError(f"--annotate needs a directory, and {directory} is a file.")
        for path in filter(os.path.isdir, inputs.paths):
            if directory.resolve().is_relative_to(Path(path).resolve()):
                raise InputError(
                    f"--annotate {directory} is in the input directory {path}. Choose another one."
                )
        files = [file for file in inputs.list_files() if not file.error]
        self._targets = _assign_outputs(files, directory)
        input_ids = {_get_file_id(target.ref.source) for target in self._targets.values()} - {None}
        for target in self._targets.values():
            if _get_file_id(target.output_path) in input_ids:
                raise InputError(
                    f"--annotate would overwrite the input {target.output_path}. Choose another "
                    "directory."
                )
        paths = [path for path, _ in groupby(file.path for file in files)]
        self._has_repeats = len(set(paths)) < len(paths)
        self.can_resume = not (self._has_repeats or inputs.has_video)
        self._intensity_range = intensity_range
        self._drawn: dict[str, list[Prediction]] = {}

    def annotate(self, results: Iterable[Predictions]) -> Iterator[Predictions]:
        """Yield each batch of `results`, after drawing it."""
        with ExitStack() as clip_stack:
            clip = None
            for predictions in results:
                valid_items = (item for item in predictions if not item.error)
                for name, items in groupby(valid_items, lambda item: item.input):
                    target = self._targets[name]
                    if not target.is_video:
                        self._write_image(name, target, list(items))
                        continue
                    if clip is None or clip.target is not target:
                        clip_stack.close()
                        path = clip_stack.enter_context(_stage_output(target.output_path))
                        clip = clip_stack.enter_context(closing(_ClipWriter(target, path)))
                    clip.add_predictions(items)
                yield predictions

    def _write_image(self, name: str, target: _Target, predictions: Sequence[Prediction]) -> None:
        drawn = [*self._drawn.get(name, ()), *predictions]
        if not self._has_repeats:
            self._drawn.clear()
        self._drawn[name] = drawn
        image = load_upright_image(target.ref, self._intensity_range)
        image.info = {}  # the pixels are upright sRGB now
        draw_predictions(image, drawn)
        image_format = _IMAGE_FORMATS[target.output_path.suffix.lower()]
        with _stage_output(target.output_path) as path:
            image.save(path, image_format, quality=_JPEG_QUALITY)


def _stage_output(path: Path) -> AbstractContextManager[Path]:
    """Stage a file that replaces `path` on success. `atomic_output` would list the directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return stage_file(path.with_name(f".zsl-{secrets.token_hex(8)}.tmp"), path, path)


class _ClipWriter:
    """Decodes a clip again, and encodes the frames that have records, at their times."""

    def __init__(self, target: _Target, path: Path) -> None:
        self.target = target
        self._av = import_av()
        reader = VideoReader(target.ref.source)
        self._frame_rate = Fraction(reader.frame_rate).limit_denominator(1001)
        self._frames = reader.read_frames()
        self._container = self._av.open(f"file:{path}", "w", format="mp4")
        self._stream: Any = None
        self._timestamp = -1
        self._pending: list[Any] = []  # the results of one frame

    def add_predictions(self, predictions: Iterable[Any]) -> None:
        """Take the next results. A frame is written once a later one has a result."""
        for prediction in predictions:
            if self._pending and prediction.frame != self._pending[0].frame:
                self._write_frame()
            self._pending.append(prediction)

    def _write_frame(self) -> None:
        predictions, self._pending = self._pending, []
        number = predictions[0].frame
        frame = next((frame for frame in self._frames if frame.number >= number), None)
        if frame is None or frame.error:
            return
        image = frame.to_image()
        draw_predictions(image, predictions)
        stream = self._stream or self._add_stream(image)
        picture = self._av.VideoFrame.from_image(image)
        self._timestamp = max(self._timestamp + 1, round(frame.time / _TIME_BASE))
        picture.pts = self._timestamp
        picture.time_base = _TIME_BASE
        self._container.mux(stream.encode(picture))

    def _add_stream(self, image: Image.Image) -> Any:
        stream = self._container.add_stream("h264", self._frame_rate, {"preset": "veryfast"})
        context = stream.codec_context
        context.width, context.height = (side + side % 2 for side in image.size)  # for 4:2:0
        context.pix_fmt = "yuv420p"
        context.colorspace = _ITU601_MATRIX
        context.time_base = _TIME_BASE
        self._stream = stream
        return stream

    def close(self) -> None:
        """Write the last frame, and close both files."""
        with self._container, closing(self._frames):
            if self._pending:
                self._write_frame()
            if self._stream:
                self._container.mux(self._stream.encode(None))
