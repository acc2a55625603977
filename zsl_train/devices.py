"""The torch device, mixed precision, random state and distributed process group."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.functional import conv2d, linear
from torch.overrides import TorchFunctionMode

from zsl_runtime.errors import DeviceError, InputError
from zsl_runtime.utils.concurrency import count_usable_cores


def select_device(name: str) -> torch.device:
    """Return the device for "auto", "cpu" or "cuda", and cap torch's threads at usable cores."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"The training device must be auto, cpu or cuda, not {name!r}.")
    torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))
    if name == "cuda" and not torch.cuda.is_available():
        cause = "finds no GPU or driver" if torch.version.cuda else "was built without CUDA"
        raise DeviceError(f"Device 'cuda' cannot be used: PyTorch {torch.__version__} {cause}.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cuda", torch.cuda.current_device())


def autocast_bfloat16(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    """Return a bfloat16 autocast, enabled only with hardware support. It needs no loss scaling."""
    if device.type == "cuda":
        is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_supported = torch.cpu._is_avx512_bf16_supported()
    # A cached cast would go stale when an optimiser steps inside the block.
    return torch.autocast(
        device.type, dtype=torch.bfloat16, enabled=enabled and is_supported, cache_enabled=False
    )


def stack_on_device(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack equally shaped `arrays`. The upload to CUDA is asynchronous, from pinned memory."""
    dtype = getattr(torch, arrays[0].dtype.name)
    shape = (len(arrays), *arrays[0].shape)
    batch = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=batch.numpy())
    # The allocator reuses pinned memory only after the copy has finished.
    return batch.to(device, non_blocking=True)


class FastLinear(TorchFunctionMode):
    """Runs linear layers over tokens as 1×1 convolutions, on a CPU.

    The result is the same, but PyTorch dispatches convolutions to oneDNN, which is twice as fast
    as its BLAS on AMD processors.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is linear and len(args) == 3 and args[0].ndim == 3 and args[0].is_cpu:
            tokens, weight, bias = args
            image = tokens[:, None].permute(0, 3, 1, 2)
            return conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1)[:, 0]
        return func(*args, **(kwargs or {}))


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside the context, and restore the caller's random state afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialise the process group inside the context, if `torchrun` started several processes."""
    owns_group = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    if owns_group:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if owns_group:
            distributed.destroy_process_group()


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the process count; (0, 1) without a process group."""
    if not distributed.is_initialized():
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()
