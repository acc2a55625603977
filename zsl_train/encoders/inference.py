"""Forward passes of a frozen encoder: a batch on each CPU core, or mixed precision on CUDA."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from zsl_train.devices import stack_on_device
from zsl_train.encoders.image import DEFAULT_IMAGE_SIZE, ImageEncoder

_CPU_BATCH_PIXELS = 2 * DEFAULT_IMAGE_SIZE**2  # small batches stay in a core's cache
_GPU_BATCH_PIXELS = 64 * DEFAULT_IMAGE_SIZE**2
_MAX_CPU_BATCH_SIZE = 8
_MAX_GPU_BATCH_SIZE = 256
_GPU_WORKER_COUNT = 2  # one queues a batch while the other waits for its result
_MIN_FP16_CAPABILITY = (7, 0)  # the first with tensor cores
_CONVOLUTION_GEOMETRY = ([0, 0], [1, 1], [1, 1], 1)  # padding, stride, dilation and groups


class PackedLinear(TorchFunctionMode):
    """`FastLinear` for inference: it converts each weight to oneDNN's layout only once."""

    def __init__(self) -> None:
        super().__init__()
        self._packed_weights: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not (func is linear and len(args) == 3 and isinstance(args[1], nn.Parameter)):
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args
        image = inputs.reshape(1, 1, -1, inputs.shape[-1]).permute(0, 3, 1, 2)
        if weight not in self._packed_weights:
            self._packed_weights[weight] = torch.ops.mkldnn._reorder_convolution_weight(
                weight[:, :, None, None], *_CONVOLUTION_GEOMETRY, list(image.shape)
            )
        outputs = torch.ops.mkldnn._convolution_pointwise(
            image, self._packed_weights[weight], bias, *_CONVOLUTION_GEOMETRY, "none", [], ""
        )
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


class _ClassTokenBlock(nn.Module):
    """A transformer's last block, whose MLP skips the tokens that pooling would discard."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        token = tokens[:, :1] + block.ls1(block.attn(block.norm1(tokens))[:, :1])
        return token + block.ls2(block.mlp(block.norm2(token)))


def _prune_last_blocks(module: nn.Module) -> nn.Module:
    """Return a copy that shares the tensors of `module`, with `_ClassTokenBlock` where it fits."""
    from timm.models.vision_transformer import Block, VisionTransformer

    shared_tensors = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    module = copy.deepcopy(module, shared_tensors)
    for encoder in [item for item in module.modules() if isinstance(item, ImageEncoder)]:
        model = encoder.model
        if (
            type(model) is VisionTransformer
            and model.global_pool == "token"
            and type(model.blocks[-1]) is Block
            and not encoder.spec.parts
        ):
            model.blocks[-1] = _ClassTokenBlock(model.blocks[-1])
    return module


def encode_in_fp16(module: nn.Module, pixels: Tensor) -> Tensor:
    """Return float32 features under fp16 autocast. An image that overflows is encoded in fp32.

    fp16 has three more significant bits than bfloat16, so it is nearer to a bundle's encoder.
    """
    with torch.autocast(pixels.device.type, dtype=torch.float16):
        features = module(pixels).float()
    has_overflow = ~features.isfinite().all(dim=1)
    if has_overflow.any():
        features[has_overflow] = module(pixels[has_overflow])
    return features


class BatchEncoder:
    """Maps lists of images to features. Call it from `worker_count` threads.

    Args:
        module: A frozen encoder, or a branch of a fused one. It is not changed.
        device: The device of its weights.
        image_size: The side of its input in pixels.

    Attributes:
        uses_fp16: Whether the features are of mixed precision.
        batch_size: The images that one call should get.
        worker_count: The number of concurrent calls that keep the device busy.
    """

    def __init__(self, module: nn.Module, device: torch.device, image_size: int) -> None:
        self._module = _prune_last_blocks(module)
        self._device = device
        self._linear_mode: AbstractContextManager[object] = nullcontext()
        if device.type == "cuda":
            self.uses_fp16 = torch.cuda.get_device_capability(device) >= _MIN_FP16_CAPABILITY
            self.batch_size = min(max(_GPU_BATCH_PIXELS // image_size**2, 1), _MAX_GPU_BATCH_SIZE)
            self.worker_count = _GPU_WORKER_COUNT
            return
        self.uses_fp16 = False
        self.batch_size = min(max(_CPU_BATCH_PIXELS // image_size**2, 1), _MAX_CPU_BATCH_SIZE)
        self.worker_count = torch.get_num_threads()
        if (
            torch.backends.mkldnn.is_available()
            and "AVX" in torch.backends.cpu.get_cpu_capability()
        ):
            self._linear_mode = PackedLinear()

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return the float32 features of uint8 `images`, each (size, size, 3)."""
        # Packed weights suit one shape, and another takes twice as long.
        padding_count = self.batch_size - len(images) if self._device.type == "cpu" else 0
        pixels = stack_on_device([*images, *[images[0]] * padding_count], self._device)
        with torch.no_grad(), self._linear_mode:
            features = (
                encode_in_fp16(self._module, pixels) if self.uses_fp16 else self._module(pixels)
            )
        return features[: len(images)].cpu().numpy()


@contextmanager
def disable_intra_op_threads() -> Iterator[None]:
    """Run each operator on its calling thread, also in threads that start inside the context."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
