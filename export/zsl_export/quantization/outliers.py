"""Detection of linear layers whose input outliers make dynamic int8 quantisation too coarse.

In a few layers of some transformers, such as SigLIP 2, a few activations are hundreds of times the
others. They set the scale of the whole tensor, and most other values round to zero.
"""

import onnx
from torch import Tensor, nn

from zsl_export.quantization.gptq import record_layer_inputs

_MAX_RELATIVE_NOISE = 0.2  # without outliers, it is below 0.1
_IMAGE_COUNT = 4


def _estimate_relative_noise(inputs: Tensor) -> float:
    """Return the RMS error of quantising `inputs` to uint8, relative to the median row's RMS."""
    scale = (inputs.max() - inputs.min()) / 255
    return float(scale / 12**0.5 / inputs.square().mean(dim=1).sqrt().median())


def find_outlier_nodes(model: onnx.ModelProto, encoder: nn.Module, pixels: Tensor) -> list[str]:
    """Return the names of the nodes of `model`, the graph of `encoder`, that must stay in float."""
    # Tracing transposes and renames a weight matrix, so it is identified by its values.
    matrices = [
        layer.get_parameter("weight").detach().T.numpy().tobytes()
        for layer, inputs in record_layer_inputs(encoder, pixels[:_IMAGE_COUNT]).items()
        if _estimate_relative_noise(inputs.float()) > _MAX_RELATIVE_NOISE
    ]
    names = {tensor.name for tensor in model.graph.initializer if tensor.raw_data in matrices}
    return [node.name for node in model.graph.node if names.intersection(node.input)]
