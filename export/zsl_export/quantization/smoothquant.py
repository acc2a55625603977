"""Scales for uint8 activations, and SmoothQuant (Xiao et al. 2023)."""

from typing import NamedTuple

import torch
from torch import Tensor

_MIGRATION_STRENGTH = 0.75  # the paper's α
_MIN_RELATIVE_MAXIMUM = 0.25
_CLIPPED_TOKEN_FRACTION = 0.001
_MAX_TOKEN_SCALE_RATIO = 12  # of the largest token's scale to the median one's
MIN_TOKEN_SCALE = 0.5  # GELU's negative values, down to -0.17, must stay a small part of the range


class ActivationQuantization(NamedTuple):
    """An activation is `scale * (byte - zero_point)`. Both are scalars."""

    scale: Tensor
    zero_point: Tensor


def compute_smoothquant_scales(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return the scale that each input channel is divided by, and its weights are multiplied by.

    A few outlier channels would set the activation scale for all. So most of each channel's log
    magnitude migrates to the weights, whose rounding error GPTQ compensates for.

    Args:
        inputs: Calibration inputs, (tokens, input channels).
        weight: (input channels, output channels).
    """
    input_maxima = inputs.abs().amax(0) + 1e-6
    # A channel that is inactive in calibration would be amplified without limit once it is active.
    input_maxima = input_maxima.clamp(min=_MIN_RELATIVE_MAXIMUM * input_maxima.mean())
    weight_maxima = weight.abs().amax(1) + 1e-6
    return input_maxima**_MIGRATION_STRENGTH / weight_maxima ** (1 - _MIGRATION_STRENGTH)


def compute_token_scales(inputs: Tensor) -> Tensor:
    """Return the (tokens, 1) maxima of a GELU's (tokens, channels) outputs."""
    return inputs.amax(1, keepdim=True).clamp(min=MIN_TOKEN_SCALE)


def has_outlier_tokens(token_scales: Tensor) -> bool:
    """Return whether a few tokens would set a scale at which the others round to zero.

    SigLIP 2 and other transformers use a few patches as attention sinks, whose activations are
    hundreds of times the others. No channel scale absorbs that, so each token needs its own.
    """
    largest = token_scales.quantile(1 - _CLIPPED_TOKEN_FRACTION)
    return bool(largest > _MAX_TOKEN_SCALE_RATIO * token_scales.median())


def calibrate_activations(inputs: Tensor) -> ActivationQuantization:
    """Return the uint8 quantisation of (tokens, channels) `inputs`. Rare extremes are clipped."""
    minima, maxima = inputs.aminmax(dim=1)
    low = minima.quantile(_CLIPPED_TOKEN_FRACTION).clamp(max=0)
    high = maxima.quantile(1 - _CLIPPED_TOKEN_FRACTION).clamp(min=1e-9)
    zero_point = (255 * low / (low - high)).round().to(torch.uint8)
    return ActivationQuantization(scale=(high - low) / 255, zero_point=zero_point)


def estimate_quantization_noise(quantization: ActivationQuantization, weight: Tensor) -> float:
    """Return a value proportional to the output error that `quantization` of the inputs causes."""
    return float(quantization.scale * weight.norm())
