"""NVIDIA's driver API: the visible GPUs, and arrays in the memory of the first one.

It is called through ctypes, which releases the GIL during a copy. nvidia-ml-py is no alternative:
NVML is incomplete on Jetson, and it ignores CUDA_VISIBLE_DEVICES.
"""

import ctypes
import math
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.errors import DeviceError

# Constants of cuda.h.
_ERROR_OUT_OF_MEMORY = 2
_CTX_SCHED_BLOCKING_SYNC = 4
_ATTRIBUTE_INTEGRATED = 18
_ATTRIBUTE_CAPABILITY_MAJOR = 75
_ATTRIBUTE_CAPABILITY_MINOR = 76


class Gpu(NamedTuple):
    """A CUDA device. `architecture` is 87 for compute capability 8.7."""

    name: str
    architecture: int
    shares_host_memory: bool = False


class MemoryInfo(NamedTuple):
    """A GPU's memory, in bytes."""

    free: int
    total: int


def load_library(linux_name: str, windows_name: str) -> Any:
    """Load a shared library by its name on this platform, or return None."""
    try:
        return ctypes.CDLL(windows_name if sys.platform == "win32" else linux_name)
    except OSError:
        return None


@cache
def load_driver() -> Any:
    """Return the driver's library, or None if it is not installed."""
    return load_library("libcuda.so.1", "nvcuda.dll")


def _call_driver(function_name: str, *arguments: object) -> None:
    if not (driver := load_driver()):
        raise DeviceError("NVIDIA's driver was not found")
    if status := getattr(driver, function_name)(*arguments):
        cause = "out of memory" if status == _ERROR_OUT_OF_MEMORY else f"CUDA error {status}"
        raise DeviceError(f"{function_name} failed: {cause}")


def _query_int(function_name: str, *arguments: object) -> int:
    result = c_int()
    _call_driver(function_name, byref(result), *arguments)
    return result.value


def get_driver_cuda_major() -> int | None:
    """Return the latest CUDA major version that the driver supports, or None without a driver."""
    with suppress(DeviceError):
        return _query_int("cuDriverGetVersion") // 1000
    return None


def _describe_gpu(ordinal: int) -> Gpu:
    device = _query_int("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    _call_driver("cuDeviceGetName", name, len(name), device)
    major = _query_int("cuDeviceGetAttribute", _ATTRIBUTE_CAPABILITY_MAJOR, device)
    minor = _query_int("cuDeviceGetAttribute", _ATTRIBUTE_CAPABILITY_MINOR, device)
    is_integrated = _query_int("cuDeviceGetAttribute", _ATTRIBUTE_INTEGRATED, device)
    return Gpu(name.value.decode(), 10 * major + minor, bool(is_integrated))


def list_gpus() -> list[Gpu]:
    """Return the GPUs that are visible to CUDA in this process. Prediction uses the first."""
    with suppress(DeviceError):
        _call_driver("cuInit", 0)
        return [_describe_gpu(ordinal) for ordinal in range(_query_int("cuDeviceGetCount"))]
    return []


@cache
def _retain_primary_context(driver: Any) -> c_void_p:
    """Return the context that onnxruntime and all other users of the CUDA runtime share."""
    _call_driver("cuInit", 0)
    device = _query_int("cuDeviceGet", 0)
    flags = ctypes.c_uint()
    is_active = c_int()
    _call_driver("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
    if not is_active.value and not flags.value:  # otherwise, the host program has chosen
        # By default, a thread that waits for the GPU spins on a core that a decoder could use.
        driver.cuDevicePrimaryCtxSetFlags_v2(device, _CTX_SCHED_BLOCKING_SYNC)  # it may fail
    context = c_void_p()
    _call_driver("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextmanager
def _push_context() -> Iterator[None]:
    _call_driver("cuCtxPushCurrent_v2", _retain_primary_context(load_driver()))
    try:
        yield
    finally:
        load_driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def get_memory_info(meminfo_path: Path = Path("/proc/meminfo")) -> MemoryInfo:
    """Return the memory of the first GPU."""
    free = c_size_t()
    total = c_size_t()
    with _push_context():
        _call_driver("cuMemGetInfo_v2", byref(free), byref(total))
    # On Jetson, the driver counts the page cache as used, though the kernel would release it.
    if list_gpus()[0].shares_host_memory and meminfo_path.exists():
        for available_kib in re.findall(r"MemAvailable:\s*(\d+)", meminfo_path.read_text()):
            return MemoryInfo(1024 * int(available_kib), total.value)
    return MemoryInfo(free.value, total.value)


def _free_memory(address: int) -> None:
    with suppress(DeviceError), _push_context():  # it fails in a forked child
        _call_driver("cuMemFree_v2", c_uint64(address))


def _copy_memory(destination: int, source: int, byte_count: int) -> None:
    """Copy between host or device addresses, and wait until every stream can read the result."""
    with _push_context():
        _call_driver("cuMemcpy", c_uint64(destination), c_uint64(source), c_size_t(byte_count))
        # The copy may return early. onnxruntime's stream does not wait for the default stream.
        _call_driver("cuStreamSynchronize", None)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous array on the GPU, which can be sliced along its first axis.

    Attributes:
        base: The array that this one is a slice of, which it keeps allocated.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    base: "DeviceArray | None" = None

    @classmethod
    def allocate(cls, shape: tuple[int, ...], dtype: type[np.generic]) -> "DeviceArray":
        """Return an uninitialised array, or raise DeviceError."""
        address = c_uint64()
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        with _push_context():
            _call_driver("cuMemAlloc_v2", byref(address), c_size_t(byte_count))
        array = cls(address.value, shape, np.dtype(dtype))
        weakref.finalize(array, _free_memory, address.value).atexit = False
        return array

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
        }

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(len(self))
        address = self.address + start * (self.nbytes // len(self))
        return DeviceArray(address, (stop - start, *self.shape[1:]), self.dtype, self)

    def __setitem__(self, rows: slice, source: "np.ndarray | DeviceArray") -> None:
        destination = self[rows]
        if (source.shape, source.dtype) != (destination.shape, destination.dtype):
            raise ValueError(
                f"Cannot copy {source.dtype}{source.shape} to {self.dtype}{destination.shape}."
            )
        if isinstance(source, DeviceArray):
            _copy_memory(destination.address, source.address, source.nbytes)
        else:
            contiguous = np.ascontiguousarray(source)
            _copy_memory(destination.address, contiguous.ctypes.data, source.nbytes)

    def download(self) -> np.ndarray:
        """Return a copy in host memory."""
        array = np.empty(self.shape, self.dtype)
        _copy_memory(array.ctypes.data, self.address, self.nbytes)
        return array
