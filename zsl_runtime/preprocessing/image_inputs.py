"""The samples in image files, tables and videos: whole frames, boxes, tiles or detections."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.pixels import read_geometry
from zsl_runtime.readers.arrays import ARRAY_SUFFIXES
from zsl_runtime.readers.boxes import (
    BOX_COLUMNS,
    Grid,
    Size,
    create_box_reader,
    find_box_columns,
    list_tiles,
)
from zsl_runtime.readers.detection_formats import Detection
from zsl_runtime.readers.detections import DetectionIndex, convert_to_pixels
from zsl_runtime.readers.image_files import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    has_file_with_suffix,
    is_video_file,
    list_images,
)
from zsl_runtime.readers.image_tables import find_path_column, resolve_image_path
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import Box, SampleRef, list_frames
from zsl_runtime.readers.sample_tables import open_sample_table
from zsl_runtime.readers.tables import TABLE_SUFFIXES, Table
from zsl_runtime.readers.video import VideoFrame, VideoReader, get_source_name, is_stream_address
from zsl_runtime.results import SampleLocation
from zsl_runtime.utils.concurrency import map_ordered
from zsl_runtime.utils.files import PathLike

# The `input` of a record or its `SampleLocation`, and the sample or why it cannot be read.
NamedImage = tuple[Any, SampleRef | InputError]
ImageLoader = Callable[[Sequence[SampleRef]], list[np.ndarray | InputError]]

MAX_TILE_OVERLAP = 0.9
_MAX_OPEN_TABLES = 16
_MAX_FRAME_THREADS = 8  # each has a few full frames in memory


@dataclass(frozen=True)
class RegionOptions:
    """Which frames and regions of the inputs are samples.

    Attributes:
        grids: The grids of tiles.
        tile_overlap: The fraction of a tile's side that it shares with its neighbour.
        detection_paths: See `DetectionIndex`.
        detection_threshold: See `DetectionIndex`.
        detection_categories: See `DetectionIndex`.
        every: Reads one frame in this many. If it is set, all clips in a directory are inputs.
    """

    grids: tuple[Grid, ...] = ()
    tile_overlap: float = 0.0
    detection_paths: tuple[str, ...] = ()
    detection_threshold: float | None = None
    detection_categories: tuple[str, ...] = ()
    every: int | None = None

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise InputError(f"every must be at least 1 frame, not {self.every}.")
        if not 0 <= self.tile_overlap <= MAX_TILE_OVERLAP:
            raise InputError(
                f"The tile overlap must be from 0 to {MAX_TILE_OVERLAP}, not {self.tile_overlap}."
            )
        if self.grids and self.detection_paths:
            raise InputError("--tiles and --detections both choose the regions. Give one.")
        has_filter = self.detection_categories or self.detection_threshold is not None
        if has_filter and not self.detection_paths:
            raise InputError("--detection-threshold and --detection-categories need --detections.")

    @property
    def has_regions(self) -> bool:
        """Whether tiles or detections divide each frame."""
        return bool(self.grids or self.detection_paths)

    def locate_regions(
        self,
        frame: SampleLocation,
        detections: list[Detection] | None,
        size: Size,
        transposition: Image.Transpose | None = None,
    ) -> list[SampleLocation]:
        """Return the samples of a frame. `size` and `transposition` are from `read_geometry`."""
        if detections is None:
            tiles = list_tiles(size, self.grids, self.tile_overlap)
            return [frame._replace(box=box) for box in tiles] or [frame]
        return [
            frame._replace(
                box=convert_to_pixels(detection, size, transposition),
                detection_category=detection.category,
                detection_confidence=detection.confidence,
            )
            for detection in detections
        ]


DEFAULT_REGION_OPTIONS = RegionOptions()


class InputFile(NamedTuple):
    """An image or a video, or the row of a table that names one.

    Attributes:
        path: The file. For an invalid row, it is `table:row`.
        relative_path: The path below the input directory; otherwise, the file's name.
        is_video: Whether PyAV reads it.
        box: The row's box, if it has one.
        error: Why the row is invalid.
    """

    path: PathLike
    relative_path: Path
    is_video: bool = False
    box: Box | None = None
    error: InputError | None = None


def name_page(ref: SampleRef) -> str:
    """Return the name of one page of a file that has several."""
    return f"{ref.source}#page={ref.frame_index + 1}"


def list_named_pages(path: PathLike) -> list[tuple[str, SampleRef]]:
    """Return the name and the ref of each page of an image file."""
    refs = list_frames(path)
    return [(name_page(ref) if len(refs) > 1 else str(path), ref) for ref in refs]


class ImageInputs:
    """The INPUT arguments of an image model.

    Args:
        paths: Images, clips, directories, and tables with a `path` column.
        read_options: How tables are read.
        options: Which frames and regions are samples.
    """

    def __init__(
        self,
        paths: Sequence[PathLike],
        read_options: ReadOptions = DEFAULT_READ_OPTIONS,
        options: RegionOptions = DEFAULT_REGION_OPTIONS,
    ) -> None:
        self.paths = paths
        self.options = options
        self._read_options = read_options
        self._open_tables: dict[Path, Table] = {}  # a pipe can be opened only once
        self._files: list[InputFile] | None = None

    @cached_property
    def has_video(self) -> bool:
        """Whether any input is a video, or a directory whose clips are read."""
        return any(map(self._is_video_input, self.paths))

    def _is_video_input(self, path: PathLike) -> bool:
        if not os.path.isdir(path):
            return is_stream_address(path) or is_video_file(path)
        return self._includes_clips(Path(path)) and has_file_with_suffix(path, VIDEO_SUFFIXES)

    def _includes_clips(self, directory: Path) -> bool:
        """Beside photos, clips are read only on request: a phone stores one with each photo."""
        return bool(self.options.every) or not has_file_with_suffix(directory, IMAGE_SUFFIXES)

    def list_columns(self) -> tuple[str, ...]:
        """Return the fields of `SampleLocation` that these inputs' records have."""
        has_boxes = self.options.has_regions
        for path in map(Path, self.paths):
            if not has_boxes and path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
                table = self._open_table(path)
                has_boxes = bool(find_box_columns(table.index, path))
                if len(self._open_tables) < _MAX_OPEN_TABLES or not path.is_file():
                    self._open_tables[path] = table
        detection_columns = ("detection_category", "detection_confidence")
        return (
            *(("frame", "time") if self.has_video else ()),
            *(BOX_COLUMNS if has_boxes else ()),
            *(detection_columns if self.options.detection_paths else ()),
        )

    def _open_table(self, path: Path) -> Table:
        if path in self._open_tables:
            return self._open_tables.pop(path)
        table = open_sample_table(path, options=self._read_options)
        find_path_column(table)  # a missing column is an error of the table, not of each row
        if self.options.has_regions and find_box_columns(table.index, path):
            raise InputError(f"{path} has boxes, so it excludes --tiles and --detections.")
        return table

    def list_files(self) -> list[InputFile]:
        """Return all inputs at once. Without this call, they are listed lazily."""
        if self._files is None:
            self._files = list(self._iter_files())
        return self._files

    def _iter_files(self) -> Iterator[InputFile]:
        for source in self.paths:
            path = Path(source)
            if path.is_dir():
                for file in list_images(path, include_videos=self._includes_clips(path)):
                    yield InputFile(file, file.relative_to(path), is_video_file(file))
            elif is_stream_address(source):
                raise InputError(f"{get_source_name(source)}: only `zsl predict` reads a stream.")
            elif path.suffix.lower() in ARRAY_SUFFIXES:
                raise InputError(f"{path}: this model takes images, not features.")
            elif path.suffix.lower() in TABLE_SUFFIXES:
                yield from _iter_table_files(self._open_table(path))
            else:
                yield InputFile(path, Path(path.name), is_video_file(path))

    @cached_property
    def _detection_index(self) -> DetectionIndex:
        options = self.options
        return DetectionIndex(
            list(map(Path, options.detection_paths)),
            {Path(file.path): file.relative_path for file in self.list_files() if not file.error},
            options.detection_threshold,
            options.detection_categories,
        )

    def iter_samples(self, load_images: ImageLoader, threads: int = 1) -> Iterator[NamedImage]:
        """Lazily yield every sample, in order. A video's samples have their final pixels already.

        Args:
            load_images: `ImagePreprocessor.load_images`.
            threads: The threads that decode a video.
        """
        index = self._detection_index if self.options.detection_paths else None
        for file in self._files or self._iter_files():
            try:
                if file.error:
                    raise file.error
                detections = index.get_detections(Path(file.path)) if index else None
                is_readable_video = file.is_video and detections != []
                reader = VideoReader(file.path, threads) if is_readable_video else None
            except InputError as error:
                yield str(file.path), error
                continue
            if reader:
                sampler = FrameSampler(reader, self.options, load_images, detections or ())
                yield from sampler.iter_samples(threads)
            elif detections != []:
                yield from self._iter_image_samples(file, detections)
        if index:
            index.log_summary()

    def _iter_image_samples(
        self, file: InputFile, detections: list[Detection] | None
    ) -> Iterator[NamedImage]:
        for name, ref in list_named_pages(file.path):
            if not self.options.has_regions:
                location = SampleLocation(name, box=file.box) if file.box else name
                yield location, ref._replace(box=file.box)
                continue
            try:
                locations = self.options.locate_regions(
                    SampleLocation(name), detections, *read_geometry(ref)
                )
            except InputError as error:
                yield name, error
            else:
                yield from ((location, ref._replace(box=location.box)) for location in locations)


class FrameSampler:
    """Converts a video's frames to samples that have their final pixels.

    That keeps full frames out of the queue of batches, and lets a batch be sent to another process.

    Args:
        reader: The open video.
        options: Which frames and regions are samples.
        load_images: `ImagePreprocessor.load_images`.
        detections: The video's detections, if they choose the regions.
    """

    def __init__(
        self,
        reader: VideoReader,
        options: RegionOptions,
        load_images: ImageLoader,
        detections: Iterable[Detection] = (),
    ) -> None:
        self._reader = reader
        self._options = options
        self._load_images = load_images
        self._detections: dict[int | None, list[Detection]] = {}
        for detection in detections:
            self._detections.setdefault(detection.frame, []).append(detection)

    def read_frames(self) -> Generator[VideoFrame, None, None]:
        """Yield the errors, and the frames that have samples."""
        with closing(self._reader.read_frames(self._options.every or 1)) as frames:
            for frame in frames:
                if frame.error or not self._detections or frame.number in self._detections:
                    yield frame

    def load_frame(self, frame: VideoFrame) -> list[NamedImage]:
        """Return the samples of one frame."""
        location = SampleLocation(self._reader.name, frame.number, frame.time)
        try:
            image = frame.to_image()
            detections = self._detections.get(frame.number)
            locations = self._options.locate_regions(location, detections, image.size)
        except InputError as error:
            return [(location, error)]
        results = self._load_images([SampleRef(image, box=location.box) for location in locations])
        return [
            (location, result if isinstance(result, InputError) else SampleRef(result))
            for location, result in zip(locations, results, strict=True)
        ]

    def iter_samples(self, threads: int) -> Iterator[NamedImage]:
        """Lazily yield the samples of all frames, in order."""
        threads = min(threads, _MAX_FRAME_THREADS)
        return chain.from_iterable(map_ordered(self.load_frame, self.read_frames(), threads))


def _iter_table_files(table: Table) -> Iterable[InputFile]:
    read_box = create_box_reader(table)
    for row in table:
        try:
            path = resolve_image_path(table, row)
            file = InputFile(path, Path(path.name), box=read_box(row))
        except InputError as error:
            file = InputFile(f"{table.path}:{row.number}", Path(), error=error)
        yield file
