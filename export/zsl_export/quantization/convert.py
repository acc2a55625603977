"""Conversion of an encoder to a graph in fp32, fp16 or int8."""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from zsl_export.graphs.fusion import fuse_graphs
from zsl_export.graphs.tracing import (
    check_weight_size,
    serialize_portable,
    suppress_warnings,
    trace_encoder,
)
from zsl_export.quantization.gptq import apply_gptq
from zsl_export.quantization.gpu_vit import build_gpu_vit_graph
from zsl_export.quantization.outliers import find_outlier_nodes
from zsl_export.quantization.timm_vit import is_supported_vit
from zsl_export.quantization.vit import build_vit_graph
from zsl_runtime.backends.sessions import import_onnxruntime
from zsl_runtime.bundle.manifest import Precision
from zsl_train.encoders.fusion import AnyImageEncoder, FusedEncoder
from zsl_train.encoders.image import ImageEncoder

MAX_FP16_ACTIVATION = 65504 / 4  # a quarter of the largest finite value
_STATIC_OP_TYPES = ("Conv", "Add", "Relu", "Clip", "MaxPool")


def _build_vit_graphs(
    encoder: AnyImageEncoder, build_graph: Callable[[ImageEncoder], bytes]
) -> bytes | None:
    """Return `build_graph` of `encoder` or of each member; None if one needs tracing."""
    if is_supported_vit(encoder):
        return build_graph(encoder)
    if not isinstance(encoder, FusedEncoder):
        return None
    # A branch that resizes its input is not an encoder itself.
    if list(encoder.branches) != encoder.members or not all(map(is_supported_vit, encoder.members)):
        return None
    check_weight_size(encoder, f"encoder {encoder.spec.name!r}")
    return fuse_graphs(list(map(build_graph, encoder.members)))


def build_float_graph(encoder: AnyImageEncoder) -> bytes:
    """Return the fp32 graph of `encoder`, which moves to the CPU."""
    return _build_vit_graphs(encoder, build_vit_graph) or trace_encoder(encoder)


def convert_encoder(precision: Precision, encoder: AnyImageEncoder, pixels: Tensor) -> bytes:
    """Return the graph of `encoder`. For int8, `pixels` are the calibration images."""
    if precision == "fp32":
        return build_float_graph(encoder)
    build_int8_graph = partial(build_vit_graph, calibration_pixels=pixels)
    build_graph = build_int8_graph if precision == "int8" else build_gpu_vit_graph
    if graph := _build_vit_graphs(encoder, build_graph):
        return graph
    is_convolutional = _is_convolutional(encoder)
    if precision == "int8":
        encoder = apply_gptq(encoder, pixels, nn.Conv2d if is_convolutional else nn.Linear)
    graph = trace_encoder(encoder)
    import_onnxruntime()
    with suppress_warnings():
        model = onnx.load_from_string(graph)
        if precision == "fp16":
            return serialize_portable(_convert_to_fp16(model))
        # Dynamic scales make convolutions slower.
        return serialize_portable(_convert_to_int8(model, encoder, pixels, static=is_convolutional))


def _is_convolutional(encoder: AnyImageEncoder) -> bool:
    if isinstance(encoder, FusedEncoder):  # static scales would harm a transformer member
        return all(map(_is_convolutional, encoder.members))
    convolution_count = sum(isinstance(layer, nn.Conv2d) for layer in encoder.modules())
    return convolution_count > sum(type(layer) is nn.Linear for layer in encoder.modules())


def _convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel

    converter = OnnxModel(model)
    with redirect_stdout(io.StringIO()):  # it prints when its optional shape inference fails
        converter.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converter.topological_sort()
    return converter.model


def _convert_to_int8(
    model: onnx.ModelProto, encoder: AnyImageEncoder, pixels: Tensor, *, static: bool
) -> onnx.ModelProto:
    from onnxruntime import quantization

    feeds = ({"pixels": image[None].numpy()} for image in pixels)

    class PixelReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    weight_options = {
        "per_channel": True,
        "reduce_range": True,  # 7 bits: without VNNI, sums of 8-bit products saturate
        "weight_type": quantization.QuantType.QInt8,
    }
    with tempfile.TemporaryDirectory() as directory:
        fp32_path = Path(directory, "fp32.onnx")
        int8_path = Path(directory, "int8.onnx")
        onnx.save(model, fp32_path)
        if static:
            quantization.quantize_static(
                fp32_path,
                int8_path,
                PixelReader(),
                op_types_to_quantize=list(_STATIC_OP_TYPES),
                activation_type=quantization.QuantType.QUInt8,
                **weight_options,
            )
        else:
            quantization.quantize_dynamic(
                fp32_path,
                int8_path,
                ["MatMul"],
                nodes_to_exclude=find_outlier_nodes(model, encoder, pixels),
                **weight_options,
            )
        quantized = onnx.load(int8_path)
    # The batch size is 1, so that no image changes another's activation scales.
    for value in (*quantized.graph.input, *quantized.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return quantized


@torch.no_grad()
def measure_max_activation(encoder: AnyImageEncoder, pixels: Tensor) -> float:
    """Return the largest magnitude of any layer's input.

    Running an fp16 graph would not reveal an overflow, because a CPU may compute it in fp32.
    """
    maxima: list[float] = []

    def record_maxima(_: nn.Module, inputs: tuple[object, ...]) -> None:
        maxima.extend(float(x.abs().max()) for x in inputs if isinstance(x, Tensor))

    with nn.modules.module.register_module_forward_pre_hook(record_maxima):
        encoder(pixels.to(encoder.device))
    return max(maxima)
