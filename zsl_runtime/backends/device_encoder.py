"""The encoder stage on a device: it splits batches, and halves them when memory runs out."""

import gc
import logging
import re
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from zsl_runtime.backends.device_sessions import DeviceSession
from zsl_runtime.backends.encoders import Encoding
from zsl_runtime.errors import DeviceError

log = logging.getLogger(__name__)
SLOT_COUNT = 2  # one batch is uploaded while another runs
# onnxruntime has no exception type for this. The messages are those of its arena and of CUDA,
# cuBLAS, cuDNN, TensorRT and OpenCL.
_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|smaller than requested bytes|out ?of ?memory|bad.alloc"
    r"|alloc(ation)?_fail|failed to create context|CL_OUT_OF_RESOURCES",
    re.IGNORECASE,
)


class DeviceEncoder:
    """A bundle's image encoder on a device. Threads may share one.

    Args:
        load_session: Loads the graph for a batch size, or raises DeviceError.
        batch_size: The initial batch size.
        slot_count: The most calls that a session gets at once.

    Attributes:
        batch_size: The most images in one call of the session. It never increases.
    """

    def __init__(
        self,
        load_session: Callable[[int], DeviceSession],
        batch_size: int,
        slot_count: int = SLOT_COUNT,
    ) -> None:
        self.batch_size = batch_size
        self._load_session = load_session
        self._slot_count = slot_count
        self._free_slots: SimpleQueue[int] = SimpleQueue()
        self._reload_lock = threading.Lock()
        self._session: DeviceSession | None = None
        self._reload_session()
        self._release_all_slots()

    def encode(self, values: np.ndarray, *, low_latency: bool = False) -> Encoding:
        """Return the features of any number of uint8 images."""
        parts = []
        start = 0
        while start < len(values):
            parts.append(self._encode_prefix(values[start:]))
            start += len(parts[-1])
        return Encoding(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def _encode_prefix(self, pixels: np.ndarray) -> np.ndarray:
        """Return the features of the first `batch_size` images."""
        while True:
            slot_index = self._free_slots.get()
            batch_size = self.batch_size
            try:
                if self._session:  # it is None after a reload that failed
                    return self._session.run(pixels[:batch_size], slot_index)
            except DeviceError as error:
                _raise_unless_recoverable(error, batch_size)
            finally:
                self._free_slots.put(slot_index)
            self._recover_session(batch_size)

    def _recover_session(self, failed_batch_size: int) -> None:
        with self._reload_lock:
            if self._session and self.batch_size < failed_batch_size:
                return  # another thread has recovered
            for _ in range(self._slot_count):  # waits until no call uses the session
                self._free_slots.get()
            try:
                if self._session:
                    # An arena releases its memory only with its session.
                    self._session = None
                    self._halve_batch_size()
                self._reload_session()
            finally:
                self._release_all_slots()

    def _reload_session(self) -> None:
        while self._session is None:
            try:
                self._session = self._load_session(self.batch_size)
            except DeviceError as error:
                _raise_unless_recoverable(error, self.batch_size)
            if self._session is None:
                self._halve_batch_size()

    def _halve_batch_size(self) -> None:
        self.batch_size //= 2
        log.warning("The device ran out of memory. The batch size is now %d.", self.batch_size)
        gc.collect()  # the error's traceback may hold the old session in a reference cycle

    def _release_all_slots(self) -> None:
        for slot_index in range(self._slot_count):
            self._free_slots.put(slot_index)


def _raise_unless_recoverable(error: DeviceError, batch_size: int) -> None:
    if not _OUT_OF_MEMORY.search(str(error)):
        raise error
    if batch_size == 1:
        raise DeviceError(f"The device has too little memory for one image: {error}") from error
