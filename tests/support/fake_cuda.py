"""Fakes of NVIDIA's driver, nvImageCodec and CV-CUDA, whose "device memory" is host memory."""

import ctypes
import io
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
from PIL import Image

from zsl_runtime.backends import cuda_driver, providers
from zsl_runtime.backends.sessions import CPU_PROVIDER, Provider

INVALID_CONTEXT = 201
OUT_OF_MEMORY = 2


def write_result(reference, value, value_type=ctypes.c_int):
    ctypes.cast(reference, ctypes.POINTER(value_type))[0] = value


class FakeDriver:
    """One GPU. As in the real driver, a memory call fails on a thread without a context."""

    def __init__(self, total_bytes=1 << 32, is_integrated=False):
        self.total_bytes = total_bytes
        self.attributes = {18: int(is_integrated), 75: 8, 76: 7}
        self.allocations = {}
        self.context_depths = Counter()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        function = getattr(self, name.removeprefix("cu").removesuffix("_v2").lower(), None)
        needs_context = name.startswith(("cuMem", "cuStream"))

        def call_function(*arguments):
            if needs_context and not self.context_depths[threading.get_ident()]:
                return INVALID_CONTEXT
            return (function and function(*arguments)) or 0

        return call_function

    @property
    def free_bytes(self):
        return self.total_bytes - sum(map(len, list(self.allocations.values())))

    def drivergetversion(self, version):
        write_result(version, 13000)

    def devicegetcount(self, count):
        write_result(count, 1)

    def devicegetname(self, name, length, device):
        name.value = b"Fake GPU"

    def devicegetattribute(self, value, attribute, device):
        write_result(value, self.attributes[attribute])

    def ctxpushcurrent(self, context):
        self.context_depths[threading.get_ident()] += 1

    def ctxpopcurrent(self, context):
        self.context_depths[threading.get_ident()] -= 1

    def memgetinfo(self, free, total):
        write_result(free, self.free_bytes, ctypes.c_size_t)
        write_result(total, self.total_bytes, ctypes.c_size_t)

    def memalloc(self, address, size):
        if size.value > self.free_bytes:
            return OUT_OF_MEMORY
        memory = np.full(size.value, 0xAB, np.uint8)
        self.allocations[memory.ctypes.data] = memory
        return write_result(address, memory.ctypes.data, ctypes.c_uint64)

    def memfree(self, address):
        self.allocations.pop(address.value, None)

    def memcpy(self, destination, source, size):
        ctypes.memmove(destination.value, source.value, size.value)


def emulate_cuda(monkeypatch, **driver_options):
    """Run "cuda" and "tensorrt" on the CPU provider, with all of their other code."""
    driver = FakeDriver(**driver_options)
    monkeypatch.setattr(cuda_driver, "load_driver", lambda: driver)
    for device in ("cuda", "tensorrt"):
        emulate_provider(monkeypatch, device, memory_type="cpu")
    return driver


def emulate_provider(monkeypatch, device, **changes):
    device_spec = providers.DEVICES[device]._replace(
        provider_name=CPU_PROVIDER,
        create_providers=lambda config: (Provider(CPU_PROVIDER, {}),),
        **changes,
    )
    monkeypatch.setitem(providers.DEVICES, device, device_spec)


def wrap_tensor(buffer, layout):
    assert layout == "HWC"
    interface = getattr(buffer, "__cuda_array_interface__", None)
    return np.asarray(SimpleNamespace(__array_interface__=interface) if interface else buffer)


def resize_into(destination, source, pixel_format, interpolation, *, stream):
    destination[:] = Image.fromarray(source).resize(destination.shape[1::-1], interpolation)


def emulate_gpu_decoding(monkeypatch, convert=np.asarray):
    """Decode with Pillow and `convert`. Return the list that receives each decoded file."""
    contents = []

    def decode(streams, *, params, cuda_stream):
        contents.extend(streams)
        return [convert(Image.open(io.BytesIO(stream)).convert("RGB")) for stream in streams]

    codec = SimpleNamespace(
        Backend=int,
        BackendKind=SimpleNamespace(HW_GPU_ONLY=0, GPU_ONLY=1, HYBRID_CPU_GPU=2),
        CodeStream=bytes,
        DecodeParams=dict,
        Decoder=lambda device_id, max_num_cpu_threads, backends: SimpleNamespace(decode=decode),
        SampleFormat=SimpleNamespace(I_RGB=0),
    )
    cvcuda = SimpleNamespace(
        Format=SimpleNamespace(RGB8=0),
        Interp=SimpleNamespace(CUBIC=Image.Resampling.BICUBIC),
        Stream=lambda: SimpleNamespace(handle=0, sync=lambda: None),
        as_tensor=wrap_tensor,
        pillowresize_into=resize_into,
    )
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", codec)
    monkeypatch.setitem(sys.modules, "cvcuda", cvcuda)
    return contents
