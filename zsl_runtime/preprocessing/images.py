"""The preprocessor for images."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, Literal, TypeVar

import numpy as np
from PIL import Image

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.base import Batch, DecodedBatch, Preprocessor
from zsl_runtime.preprocessing.image_inputs import ImageInputs, NamedImage, name_page
from zsl_runtime.preprocessing.intensity import IntensityRange
from zsl_runtime.preprocessing.pixels import (
    CHANNEL_COUNTS,
    DECODER_VERSION,
    convert_bgr_to_rgb,
    load_pixels,
    load_regions,
)
from zsl_runtime.readers.boxes import coerce_box, read_frame_boxes
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import SampleRef, list_frames
from zsl_runtime.results import SampleLocation
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.names import NameIndex

log = logging.getLogger(__name__)

T = TypeVar("T")
ChannelOrder = Literal["rgb", "bgr"]

MAX_REGIONS_PER_DECODE = 512  # their pixels take 77 MB at a size of 224


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    """Converts images to (image_size, image_size, 3) uint8 RGB pixels.

    Attributes:
        image_size: The side of the output.
        intensity_range: Black and white in images of over 8 bits; by default, by their bit depth.
        channel_order: That of arrays. They are RGB once batched, so it is not in `cache_key`.
    """

    image_size: int
    intensity_range: IntensityRange | None = None
    channel_order: ChannelOrder = field(default="rgb", repr=False)

    @property
    def cache_key(self) -> str:
        """The fields, and the version of the decoder."""
        return f"{super().cache_key} decoder {DECODER_VERSION}"

    def load_pixels(self, ref: SampleRef) -> np.ndarray:
        """Return the pixels of one image, or raise InputError."""
        return load_pixels(ref, self.image_size, self.intensity_range)

    def load_images(self, refs: Sequence[SampleRef]) -> list[np.ndarray | InputError]:
        """Return the pixels or the error of each ref. The regions of a frame share one decode."""
        results: dict[int, np.ndarray | InputError] = {}
        indices_by_frame = defaultdict(list)
        for index, ref in enumerate(refs):
            if ref.box is not None:
                indices_by_frame[get_frame_key(ref)].append(index)
                continue
            try:
                results[index] = self.load_pixels(ref)
            except InputError as error:
                results[index] = error
        for indices in indices_by_frame.values():
            boxes: list[Any] = [refs[index].box for index in indices]
            regions = load_regions(refs[indices[0]], boxes, self.image_size, self.intensity_range)
            results.update(zip(indices, regions, strict=True))
        return [results[index] for index in range(len(refs))]

    def batch_files(
        self,
        paths: Sequence[PathLike],
        batch_size: int,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
    ) -> Iterator[Batch]:
        """Read images, clips, directories of them, and tables with a `path` column."""
        return batch_images(ImageInputs(paths, options).iter_samples(self.load_images), batch_size)

    def batch_regions(self, image: object, boxes: Iterable[Any]) -> Iterator[Batch]:
        """Batch the `boxes` of one image, named 0 if it is in memory."""
        name, ref = self._name_image(0, image)
        regions = (_name_region(name, ref, box) for box in boxes)
        return batch_images(regions, MAX_REGIONS_PER_DECODE)

    def batch_samples(self, samples: Iterable[Any], batch_size: int) -> Iterator[Batch]:
        """Lazily batch images. A single image, whose rows would pass for images, is an error."""
        if _is_single_image(samples):
            raise InputError(
                "This is one image, not a list of images. Give [image], or call `predict`."
            )
        return super().batch_samples(samples, batch_size)

    def rebatch(self, batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
        """Regroup `batches` into batches of `batch_size` images."""
        images = (
            (name, InputError(batch.errors[index]) if index in batch.errors else ref)
            for batch in batches
            for index, (name, ref) in enumerate(zip(batch.names, batch.values, strict=True))
        )
        return batch_images(images, batch_size)

    def conform_samples(self, samples: Samples) -> Samples:
        """Return `samples`, which must be images."""
        if samples.kind != "image":
            raise InputError("This model takes images, and these samples are not.")
        return samples

    def decode(self, batch: Batch) -> DecodedBatch:
        """Return the pixels of `batch`, (samples, image_size, image_size, 3)."""
        pixels = np.zeros((len(batch.values), self.image_size, self.image_size, 3), np.uint8)
        errors = dict(batch.errors)
        indices = [index for index in range(len(pixels)) if index not in errors]
        results = self.load_images([batch.values[index] for index in indices])
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, InputError):
                errors[index] = str(result)
            else:
                pixels[index] = result
        return DecodedBatch(pixels, errors)

    def _copy_sample(self, sample: Any) -> Any:
        if not isinstance(sample, Image.Image | memoryview):
            return super()._copy_sample(sample)
        try:  # decoding is the only copy that survives a seek to another frame
            return SampleRef(self.load_pixels(SampleRef(sample)))
        except InputError as error:
            return error

    def _batch_iterable(self, samples: Any, batch_size: int) -> Iterator[Batch]:
        if not hasattr(samples, "columns"):
            return batch_images(starmap(self._name_image, enumerate(samples)), batch_size)
        paths = samples.iloc[:, NameIndex(list(map(str, samples.columns)), "column")["path"]]
        images = starmap(self._name_image, enumerate(paths))
        regions = (
            image if box is None else _name_region(*image, box)
            for image, box in zip(images, read_frame_boxes(samples), strict=True)
        )
        return batch_images(regions, batch_size)

    def _name_image(self, index: int, sample: Any) -> NamedImage:
        is_bgr = self.channel_order == "bgr"
        return _name_image(index, convert_bgr_to_rgb(sample) if is_bgr else sample)


def _is_single_image(samples: Any) -> bool:
    if isinstance(samples, Image.Image):
        return True
    shape: Sequence[int] = getattr(samples, "shape", ())
    if len(shape) == 2:
        return isinstance(samples, np.ndarray) and samples.dtype.kind in "biuf"
    return len(shape) == 3 and shape[2] in CHANNEL_COUNTS


def _name_image(index: int, sample: Any) -> NamedImage:
    """Name a sample by its path, or by `index` if it is in memory."""
    if isinstance(sample, InputError):
        return index, sample
    if isinstance(sample, str | os.PathLike | bytes):
        ref, *other_pages = list_frames(sample)
        name: Any = index if isinstance(sample, bytes) else sample
        if other_pages:  # each sample has exactly one prediction
            log.warning(
                "Skipped all but the first of the %d pages of sample %s. Give each page as a PIL "
                "image, or use `zsl predict`.",
                len(other_pages) + 1,
                name,
            )
        return name, ref
    ref = sample if isinstance(sample, SampleRef) else SampleRef(sample)
    name = index
    if isinstance(ref.source, str | os.PathLike):
        name = name_page(ref) if ref.frame_index else ref.source
    return (name, ref) if ref.box is None else _name_region(name, ref, ref.box)


def _name_region(name: object, ref: SampleRef | InputError, value: object) -> NamedImage:
    try:
        box = coerce_box(value)
    except InputError as error:
        return SampleLocation(str(name)), error
    location = SampleLocation(str(name), box=box)
    return location, ref if isinstance(ref, InputError) else ref._replace(box=box)


def get_frame_key(ref: SampleRef) -> Hashable:
    """Return a key that the regions of one frame share, for as long as `ref` exists."""
    is_path = isinstance(ref.source, str | os.PathLike)
    return os.fspath(ref.source) if is_path else id(ref.source), ref.frame_index


def chunk_by_frame(
    items: Iterable[T], size: int, get_ref: Callable[[T], SampleRef | InputError]
) -> Iterator[list[T]]:
    """Lazily split `items` into lists of at most `size`, but not between regions of a frame."""
    chunk: list[T] = []
    frame_key = None  # set while the chunk ends in a region
    frame_start = 0
    for item in items:
        ref = get_ref(item)
        if isinstance(ref, SampleRef):  # an invalid row does not divide the regions around it
            key = None if ref.box is None else get_frame_key(ref)
            frame_start = frame_start if key and key == frame_key else len(chunk)
            frame_key = key
        if len(chunk) >= size and frame_start:
            yield chunk[:frame_start]
            chunk = chunk[frame_start:]
            frame_start = 0
        chunk.append(item)
        if len(chunk) >= (max(size, MAX_REGIONS_PER_DECODE) if frame_key else size):
            yield chunk
            chunk = []
            frame_start = 0
    if chunk:
        yield chunk


def batch_images(images: Iterable[NamedImage], batch_size: int) -> Iterator[Batch]:
    """Lazily batch `images`. Only a batch of one frame's regions may exceed `batch_size`."""
    for chunk in chunk_by_frame(images, batch_size, lambda image: image[1]):
        names, refs = zip(*chunk, strict=True)
        errors = {index: str(ref) for index, ref in enumerate(refs) if isinstance(ref, InputError)}
        values = [SampleRef(None) if index in errors else ref for index, ref in enumerate(refs)]
        yield Batch(list(names), values, errors)
