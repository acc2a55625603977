"""The location and the identity of one sample."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.readers.image_files import IMAGE_SUFFIXES
from zsl_runtime.readers.tiff_pages import iter_page_indices

Box = tuple[float, float, float, float]

_MAX_CACHED_HASHES = 1 << 16
_SINGLE_FRAME_SUFFIXES = IMAGE_SUFFIXES - {".tif", ".tiff"}


class SampleRef(NamedTuple):
    """An image, or one frame or region of it.

    Attributes:
        source: A path, encoded bytes, a PIL image or an array.
        frame_index: The frame or page of a file that has several, from 0.
        box: (x_min, y_min, x_max, y_max) in pixels of the upright frame; None for all of it.
        stream_id: Equal for samples of one recording or group. Not part of the identity.
    """

    source: Any
    frame_index: int = 0
    box: Box | None = None
    stream_id: str | None = None


def list_frames(path: str | os.PathLike[str] | bytes) -> list[SampleRef]:
    """Return a ref for each page of a TIFF, except pyramid levels, thumbnails and masks.

    Any other file gives one ref, and so does an unreadable one: decoding reports its error.

    Args:
        path: A file's path, or its content.
    """
    if not isinstance(path, bytes) and (
        Path(path).suffix.lower() in _SINGLE_FRAME_SUFFIXES or not os.path.isfile(path)
    ):
        return [SampleRef(path)]
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb") as file:
            frame_indices = list(iter_page_indices(file))
    except Exception:  # Pillow raises many exception types on damaged files
        frame_indices = []
    return [SampleRef(path, index) for index in frame_indices or [0]]


def _hash_samples(samples: Iterable[SampleRef | np.ndarray]) -> Iterator[bytes]:
    @lru_cache(maxsize=_MAX_CACHED_HASHES)  # for a file's other pages and regions
    def hash_file(path: str | Path) -> Any:
        return hashlib.sha256(Path(path).read_bytes())

    for sample in samples:
        source, frame_index, box, _ = sample if isinstance(sample, SampleRef) else SampleRef(sample)
        try:
            if isinstance(source, str | Path):
                digest = hash_file(source).copy()
            else:
                digest = hashlib.sha256(np.asarray(source).tobytes())
        except OSError:
            yield bytes(8)
            continue
        if frame_index or box:  # bundles store the hash of the content alone for a whole image
            digest.update(np.array([frame_index, *(box or ())], "<f8").tobytes())
        yield digest.digest()[:8]


def compute_fingerprints(samples: Iterable[SampleRef | np.ndarray]) -> np.ndarray:
    """Return a uint64 hash of each image's content, frame and box, or of each row's values.

    A file that cannot be read gets 0.
    """
    return np.frombuffer(b"".join(_hash_samples(samples)), "<u8")
