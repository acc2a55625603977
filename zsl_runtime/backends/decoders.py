"""The decoder stage in front of a device: threads that fill reused batch buffers."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from zsl_runtime.backends.device_sessions import DeviceThreadPool
from zsl_runtime.preprocessing.base import Batch, DecodedBatch, Preprocessor
from zsl_runtime.preprocessing.images import get_frame_key
from zsl_runtime.readers.sample_ref import SampleRef

_MAX_IMAGES_PER_TASK = 8
_MAX_IDLE_BUFFERS = 8


class ParallelDecoder:
    """Decodes each batch on all threads, in the order of the calls. Threads may share one.

    Threads rather than processes: Pillow releases the GIL, and no pixels have to be transferred.

    Args:
        preprocessor: Decodes the images of one task.
        image_size: The side of its output.
        batch_size: The images that a buffer holds. A larger batch gets a buffer of its own.
        threads: The number of decoding threads.
    """

    def __init__(
        self, preprocessor: Preprocessor, image_size: int, batch_size: int, threads: int
    ) -> None:
        self._preprocessor = preprocessor
        self._image_shape = (image_size, image_size, 3)
        self._batch_size = batch_size
        self._threads = threads
        self._pool = DeviceThreadPool(threads, "zsl-decoder")
        self._idle_buffers: deque[Any] = deque(maxlen=_MAX_IDLE_BUFFERS)

    def count_concurrent_batches(self, batch_size: int) -> int:
        """Return the number of batches of `batch_size` that occupy all threads."""
        return math.ceil(self._threads / batch_size)

    def decode(self, batch: Batch) -> DecodedBatch:
        """Return the pixels of `batch`. Their buffer is reused when nothing refers to them."""
        pixels = self._borrow_buffer(len(batch.values))
        task_size = min(_MAX_IMAGES_PER_TASK, math.ceil(len(batch.values) / self._threads))
        tasks = {
            rows.start: self._pool.submit(
                self._decode_into, batch.take_range(rows.start, rows.stop), pixels[rows]
            )
            for rows in _split_between_frames(batch.values, task_size)
        }
        errors = {
            start + index: message
            for start, task in tasks.items()
            for index, message in task.result().items()
        }
        return DecodedBatch(pixels, errors)

    def _decode_into(self, batch: Batch, pixels: Any) -> dict[int, str]:
        """Write the pixels of `batch` to `pixels`, and return its errors."""
        pixels[:], errors = self._preprocessor.decode(batch)
        return errors

    def _allocate_buffer(self, image_count: int) -> Any:
        return np.empty((image_count, *self._image_shape), np.uint8)

    def _create_view(self, buffer: Any, image_count: int) -> Any:
        """Return the first rows of `buffer` as an array that its own slices keep alive."""
        return np.asarray(buffer.data[:image_count])  # a plain view's slices refer to `buffer`

    def _borrow_buffer(self, image_count: int) -> Any:
        if image_count > self._batch_size:
            return self._allocate_buffer(image_count)
        buffer = None
        with suppress(IndexError):
            buffer = self._idle_buffers.pop()
        if buffer is None:
            buffer = self._allocate_buffer(self._batch_size)
        view = self._create_view(buffer, image_count)
        weakref.finalize(view, self._idle_buffers.append, buffer)
        return view


def _split_between_frames(refs: Sequence[SampleRef], min_size: int) -> Iterator[slice]:
    """Split `refs`, but not between regions of one frame, which share one decode."""
    start = stop = 0
    for _, regions in groupby(refs, get_frame_key):
        stop += len(list(regions))
        if stop - start >= min_size or stop == len(refs):
            yield slice(start, stop)
            start = stop
