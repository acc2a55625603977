"""GPTQ (Frantar et al. 2022): weight quantisation that is calibrated on a layer's inputs."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from zsl_train.devices import FastLinear
from zsl_train.encoders.fusion import AnyImageEncoder

QuantizableLayer = nn.Linear | nn.Conv2d

_MAX_WEIGHT = 64  # 7 bits: without VNNI, sums of 8-bit products saturate
_BLOCK_SIZE = 64
_DAMPING = 0.01  # relative to the mean of the Hessian's diagonal
_MAX_WINDOW_COUNT = 8192


def _flatten_inputs(layer: QuantizableLayer, inputs: Tensor) -> Tensor:
    """Return the rows that the weight matrix multiplies: tokens, or sampled convolution windows."""
    if isinstance(layer, nn.Linear):
        return inputs.flatten(0, -2)
    padding = tuple(side // 2 for side in layer.kernel_size)
    windows = unfold(inputs, layer.kernel_size, 1, padding, layer.stride).mT.flatten(0, 1)
    indices = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[indices[:_MAX_WINDOW_COUNT]]


@torch.no_grad()
def record_layer_inputs(
    model: nn.Module, pixels: Tensor, layer_type: type[QuantizableLayer] = nn.Linear
) -> dict[nn.Module, Tensor]:
    """Return the (rows, input channels) inputs of each ungrouped layer of exactly `layer_type`.

    They are on the CPU, and in bfloat16 to save memory.
    """
    layer_inputs: dict[nn.Module, Tensor] = {}

    def record_input(layer: QuantizableLayer, inputs: tuple[Tensor, ...]) -> None:
        layer_inputs[layer] = _flatten_inputs(layer, inputs[0]).to("cpu", torch.bfloat16)

    hooks = [
        layer.register_forward_pre_hook(record_input)
        for layer in model.modules()
        if type(layer) is layer_type and not (isinstance(layer, nn.Conv2d) and layer.groups > 1)
    ]
    with FastLinear():
        model(pixels.to(next(model.parameters()).device))
    for hook in hooks:
        hook.remove()
    return layer_inputs


def quantize_weights_gptq(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round the rows of `weight` in turn. Rows with correlated inputs compensate for each error.

    Args:
        inputs: Calibration inputs, (rows, input channels).
        weight: (input channels, output channels).

    Returns:
        The int8 weights, and the scale of each output channel.
    """
    scales = weight.abs().amax(0).clamp(min=1e-20) / _MAX_WEIGHT
    exact = (weight / scales).contiguous()
    hessian = (inputs.T @ inputs).double()
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-12)
    factor = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    error_feedback = (factor / factor.diagonal()).float().contiguous()
    # Each output channel keeps its largest weight, so that any quantiser derives the same scale.
    is_largest = exact.abs() == exact.abs().amax(0)
    compensated = exact.clone()
    quantized = torch.empty_like(exact)
    for start in range(0, len(exact), _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, len(exact))
        for row in range(start, end):
            target = exact[row].where(is_largest[row], compensated[row])
            quantized[row] = target.round().clamp(-_MAX_WEIGHT, _MAX_WEIGHT)
            row_error = exact[row] - quantized[row]
            compensated[row + 1 : end].addr_(error_feedback[row, row + 1 : end], row_error)
        block_error = exact[start:end] - quantized[start:end]
        compensated[end:] += error_feedback[start:end, end:].T @ block_error
    return quantized.to(torch.int8), scales


@torch.no_grad()
def apply_gptq(
    encoder: AnyImageEncoder, pixels: Tensor, layer_type: type[QuantizableLayer]
) -> AnyImageEncoder:
    """Return a float copy on the CPU whose `layer_type` weights onnxruntime quantises exactly."""
    encoder = copy.deepcopy(encoder)
    layer_inputs = record_layer_inputs(encoder, pixels, layer_type)
    encoder.cpu()
    for layer, inputs in layer_inputs.items():
        weight = cast(QuantizableLayer, layer).weight
        quantized, scales = quantize_weights_gptq(inputs.float(), weight.flatten(1).T)
        weight.copy_((quantized * scales).T.reshape_as(weight))
    return encoder
