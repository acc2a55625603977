"""A vision transformer as an fp16 graph for GPUs, for any batch size.

It has the folded weights of `VitGraphBuilder`, and only standard operators, so that TensorRT,
OpenVINO, a browser and a CPU can run it. Its activations are (images, tokens, feature_dim), as
fused attention kernels need. On CUDA, `graph_rewrites.fuse_attention` selects those at load time.
"""

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from zsl_export.graphs.builder import Constant
from zsl_export.graphs.tracing import check_weight_size
from zsl_export.quantization.timm_vit import get_feature_dim
from zsl_export.quantization.vit import VitGraphBuilder
from zsl_train.encoders.image import ImageEncoder

if TYPE_CHECKING:
    from timm.models.vision_transformer import Block, VisionTransformer


class GpuVitGraphBuilder(VitGraphBuilder):
    """Builds the float graph in `dtype`, with the image axis first in the transformer's blocks."""

    def __init__(self, model: "VisionTransformer", dtype: ir.DataType) -> None:
        super().__init__(model, {}, int8=False)
        self._dtype = dtype
        self._has_images_first = False

    def add_constant(self, constant: Constant) -> ir.Value:
        """Return a new initializer. Floats are rounded only now, after all folding."""
        array = constant.cpu().numpy() if isinstance(constant, Tensor) else np.asarray(constant)
        return super().add_constant(
            array.astype(self._dtype.numpy()) if array.dtype.kind == "f" else array
        )

    def add_float_cast(self, x: ir.Value) -> ir.Value:
        """Return `x` in the graph's type. fp16 holds every uint8 value exactly."""
        return self.add_node("Cast", x, to=self._dtype)

    def _convert_layout(self, x: ir.Value, *, images_first: bool) -> ir.Value:
        if images_first == self._has_images_first:
            return x
        self._has_images_first = images_first
        return self.add_node("Transpose", x, perm=[1, 0, 2])

    def _add_block(self, x: ir.Value, block: "Block", context: ir.Value | None) -> ir.Value:
        # A last block with one query gains nothing from fusion, and slices the first axis.
        has_one_query = block is self.model.blocks[-1] and self.model.global_pool == "token"
        if self._has_images_first == has_one_query:
            self._rotary_embedding = [
                self.add_node("Transpose", table, perm=[1, 0, 2, 3, 4])
                for table in self._rotary_embedding
            ]
        x = self._convert_layout(x, images_first=not has_one_query)
        return super()._add_block(x, block, context)

    def _add_pooling(self, x: ir.Value) -> ir.Value:
        return super()._add_pooling(self._convert_layout(x, images_first=False))

    def add_dot_product_attention(
        self, queries: ir.Value, keys: ir.Value, values: ir.Value, head_count: int
    ) -> ir.Value:
        """Return the concatenated heads, from exactly the nodes that `fuse_attention` matches."""
        if not self._has_images_first:
            return super().add_dot_product_attention(queries, keys, values, head_count)
        queries, keys, values = (
            self.add_node(
                "Transpose", self.add_node("Reshape", x, [0, 0, head_count, -1]), perm=axes
            )
            for x, axes in [(queries, [0, 2, 1, 3]), (keys, [0, 2, 3, 1]), (values, [0, 2, 1, 3])]
        )
        weights = self.add_node("Softmax", self.add_node("MatMul", queries, keys))
        heads = self.add_node("MatMul", weights, values)
        heads = self.add_node("Transpose", heads, perm=[0, 2, 1, 3])
        return self.add_node("Reshape", heads, [0, 0, -1])


@torch.no_grad()
def build_gpu_vit_graph(encoder: ImageEncoder, dtype: ir.DataType = ir.DataType.FLOAT16) -> bytes:
    """Return the graph of `encoder`, which moves to the CPU. Its output is float32."""
    check_weight_size(encoder, f"encoder {encoder.spec.name!r}")
    builder = GpuVitGraphBuilder(encoder.cpu().model, dtype)
    image_size = encoder.spec.image_size
    pixels = builder.add_input("pixels", ir.DataType.UINT8, ["batch", image_size, image_size, 3])
    features = builder.add_node("Cast", builder.add_encoder(encoder, pixels), to=ir.DataType.FLOAT)
    builder.add_output(features, "features", ir.DataType.FLOAT, ["batch", get_feature_dim(encoder)])
    return builder.serialize()
