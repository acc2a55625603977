"""Encoder sessions on a device, with their buffers and their padding."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np

from zsl_runtime.backends.cuda_driver import DeviceArray
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import DeviceError

R = TypeVar("R")


class DeviceThreadPool:
    """A thread pool that raises DeviceError in a forked child, where a plain one would hang."""

    def __init__(self, thread_count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(thread_count, name)
        self._owner_pid = os.getpid()

    def submit(self, function: Callable[..., R], *arguments: object) -> "Future[R]":
        """Queue a call, behind all earlier ones."""
        if os.getpid() != self._owner_pid:
            raise DeviceError(
                "Only a predictor with device='cpu' can be used after a fork. Start the process "
                "with the 'spawn' method, and create the predictor there."
            )
        return self._executor.submit(function, *arguments)


class DeviceSession(Protocol):
    """An encoder graph that is loaded for one batch size."""

    def run(self, pixels: Any, slot_index: int) -> np.ndarray:
        """Return the features of at most that many images, or raise DeviceError.

        Concurrent calls have different values of `slot_index`, which selects the buffers.
        """


class HostSession:
    """A session whose provider takes arrays in host memory."""

    def __init__(self, session: OnnxSession, fixed_batch_size: int | None = None) -> None:
        self._session = session
        self._fixed_batch_size = fixed_batch_size

    def run(self, pixels: np.ndarray, slot_index: int) -> np.ndarray:
        """Return the features of `pixels`."""
        image_count = len(pixels)
        if self._fixed_batch_size and image_count < self._fixed_batch_size:
            pixels = np.resize(pixels, (self._fixed_batch_size, *pixels.shape[1:]))
        return self._session(pixels=pixels)[0][:image_count]


class BoundSession:
    """A session whose uint8 input and float output stay at fixed addresses in CUDA memory.

    The caller's thread uploads and downloads, while the graph runs on another slot's buffers. All
    runs are on one thread: a binding cannot be shared, and a CUDA graph is captured for a thread.

    Args:
        session: The encoder's session.
        spec: Gives the image size and the feature dimension.
        batch_size: The images that the buffers of a slot hold.
        slot_count: The number of slots.
        is_fixed: Pad every batch to `batch_size`; by default, to the next power of two.
        memory_type: onnxruntime's name for the device that holds the buffers.
    """

    def __init__(
        self,
        session: OnnxSession,
        spec: InputSpec,
        batch_size: int,
        slot_count: int,
        *,
        is_fixed: bool = False,
        memory_type: str = "cuda",
    ) -> None:
        self._session = session
        self._is_fixed = is_fixed
        self._memory_type = memory_type
        self._slots = [
            (
                DeviceArray.allocate((batch_size, spec.image_size, spec.image_size, 3), np.uint8),
                DeviceArray.allocate((batch_size, spec.feature_dim), np.float32),
            )
            for _ in range(slot_count)
        ]
        self._binding = session.session.io_binding()
        self._pool = DeviceThreadPool(1, "zsl-gpu")

    def run(self, pixels: np.ndarray | DeviceArray, slot_index: int) -> np.ndarray:
        """Return the features of `pixels`."""
        input_buffer, output_buffer = self._slots[slot_index]
        image_count = len(pixels)
        input_buffer[:image_count] = pixels
        # Each new shape costs a kernel search and memory. The padding is whatever a buffer holds.
        rows = slice(None if self._is_fixed else 1 << (image_count - 1).bit_length())
        self._pool.submit(self._run_graph, input_buffer[rows], output_buffer[rows]).result()
        return output_buffer[:image_count].download()

    def _run_graph(self, pixels: DeviceArray, features: DeviceArray) -> None:
        binding = self._binding
        try:
            binding.bind_input("pixels", self._memory_type, 0, *_describe_buffer(pixels))
            binding.bind_output("features", self._memory_type, 0, *_describe_buffer(features))
            self._session.session.run_with_iobinding(binding)  # returns when the GPU is done
        except Exception as error:  # onnxruntime's errors share no base class
            raise DeviceError(f"The encoder failed on the GPU: {error}") from error


def _describe_buffer(array: DeviceArray) -> tuple[type, list[int], int]:
    return array.dtype.type, list(array.shape), array.address
