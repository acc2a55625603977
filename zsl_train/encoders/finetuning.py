"""Fine-tuning of an encoder: all of it, or the last blocks of a vision transformer."""

import copy
import math
import tempfile
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from zsl_runtime.errors import InputError
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.utils.files import get_cache_directory
from zsl_runtime.utils.progress import track_progress
from zsl_train.devices import autocast_bfloat16, stack_on_device
from zsl_train.encoders.extraction import load_pixel_batches
from zsl_train.encoders.fusion import AnyImageEncoder, FusedEncoder
from zsl_train.encoders.image import ImageEncoder

_BATCH_SIZE = 16


def is_plain_vit(model: nn.Module) -> bool:
    """Return whether `model` is timm's VisionTransformer, and not a subclass."""
    from timm.models.vision_transformer import VisionTransformer

    return type(model) is VisionTransformer


def count_tuned_blocks(weights: Mapping[str, Tensor]) -> int | None:
    """Return the `block_count` of the FineTuner whose `copy_weights` gave `weights`."""
    paths = [name.split(".")[1:] for name in weights]
    if any(path[0] not in ("blocks", "norm", "fc_norm") for path in paths):
        return None
    return len({path[1] for path in paths if path[0] == "blocks"})


class FineTuner(nn.Module):
    """A trainable copy of an encoder. The output of its frozen blocks is computed only once.

    Args:
        encoder: The pretrained encoder, which is not changed.
        block_count: The number of final blocks to train, or None to train every weight.
    """

    def __init__(self, encoder: AnyImageEncoder, block_count: int | None) -> None:
        super().__init__()
        if isinstance(encoder, FusedEncoder):
            raise InputError(
                f"The fused encoder {encoder.spec.name!r} cannot be fine-tuned. Give --encoder one "
                "name, or use a method that keeps the encoder frozen."
            )
        self.encoder: ImageEncoder = copy.deepcopy(encoder)
        self.block_count = block_count
        self._frozen_block_count = 0
        model = self.encoder.model
        if block_count is None:
            model.requires_grad_()
            return
        if not (is_plain_vit(model) and block_count <= len(model.blocks)):
            raise InputError(
                f"The last {block_count} blocks of {encoder.spec.name!r} cannot be tuned alone: it "
                "has fewer, or is not timm's plain VisionTransformer. Use --set blocks=all."
            )
        self._frozen_block_count = len(model.blocks) - block_count
        for module in (model.blocks[-block_count:], model.norm, model.fc_norm):
            module.requires_grad_()

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """Return the parameters that are trained, by their names in the encoder."""
        parameters = self.encoder.named_parameters()
        return {name: weight for name, weight in parameters if weight.requires_grad}

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a copy of the trainable weights on the CPU."""
        weights = self.get_trainable_weights()
        return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the features of a batch of `compute_inputs`."""
        if not self._frozen_block_count:
            return self.encoder(inputs)
        model = self.encoder.model
        tokens = model.blocks[self._frozen_block_count :](inputs.float())
        return self.encoder.pool_features(model.norm(tokens))

    @torch.no_grad()
    def encode(self, inputs: np.ndarray, indices: np.ndarray) -> Tensor:
        """Return the float32 features of `inputs[indices]`."""
        device = self.encoder.device
        batches = np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
        uploads = (stack_on_device([inputs[index] for index in batch], device) for batch in batches)
        with autocast_bfloat16(device):
            return torch.cat([self(batch).float() for batch in uploads])

    @torch.no_grad()
    def compute_inputs(self, refs: Sequence[SampleRef]) -> np.ndarray:
        """Return each image's tokens after the frozen blocks or, if none is, its pixels.

        Tokens are fp16, unless one overflows it. The result maps a temporary file, as it can exceed
        the memory.
        """
        if not self._frozen_block_count:
            return self._write_inputs(refs, torch.uint8)
        try:
            return self._write_inputs(refs, torch.float16)
        except OverflowError:
            return self._write_inputs(refs, torch.float32)

    def _write_inputs(self, refs: Sequence[SampleRef], dtype: torch.dtype) -> np.ndarray:
        batches = load_pixel_batches(refs, self.encoder.preprocessor, _BATCH_SIZE)
        batch_count = math.ceil(len(refs) / _BATCH_SIZE)
        with tempfile.TemporaryFile(dir=get_cache_directory("checkpoints")) as file:
            for pixels in track_progress(batches, "Preparing images", batch_count):
                outputs = self._run_frozen_blocks(pixels).to(dtype)
                if dtype == torch.float16 and outputs.isinf().any():
                    raise OverflowError("A token exceeds the range of fp16.")
                values = outputs.cpu().numpy()
                file.write(values.tobytes())  # through the map, a full disk would be a crash
            file.flush()
            return np.memmap(file, values.dtype, "r", shape=(len(refs), *values.shape[1:]))

    def _run_frozen_blocks(self, pixels: Tensor) -> Tensor:
        if not self._frozen_block_count:
            return pixels
        images = self.encoder.normalize_pixels(pixels.to(self.encoder.device))
        with autocast_bfloat16(self.encoder.device):
            (output,) = self.encoder.model.forward_intermediates(
                images,
                indices=[self._frozen_block_count - 1],
                return_prefix_tokens=True,
                stop_early=True,
                output_fmt="NLC",
                intermediates_only=True,
            )
        # A model with prefix tokens returns (patch tokens, prefix tokens).
        return torch.cat(output[::-1], dim=1) if isinstance(output, tuple) else output
