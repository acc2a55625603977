"""A vision transformer as an int8 or float graph, built node by node.

Tracing takes many seconds for each input size. This takes none, and the graph does less work: pixel
normalisation, layer scales and the attention scale are folded into weights, and the last block
computes only the class token. It uses standard operators in the patterns that onnxruntime fuses.
Activations are (tokens, images, feature_dim), so that onnxruntime reads each head in place.
"""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from zsl_export.graphs.builder import GraphBuilder, Operand
from zsl_export.graphs.tracing import check_weight_size
from zsl_export.quantization.gptq import quantize_weights_gptq, record_layer_inputs
from zsl_export.quantization.smoothquant import (
    MIN_TOKEN_SCALE,
    ActivationQuantization,
    calibrate_activations,
    compute_smoothquant_scales,
    compute_token_scales,
    estimate_quantization_noise,
    has_outlier_tokens,
)
from zsl_export.quantization.timm_vit import (
    Activation,
    compute_position_embeddings,
    compute_rotary_embedding,
    fold_patch_embedding,
    get_activation,
    get_feature_dim,
    get_layer_scales,
    is_identity,
)
from zsl_train.encoders.image import ImageEncoder

if TYPE_CHECKING:
    from timm.layers import Attention, AttentionPoolLatent, Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

_MIN_NOISE_REDUCTION = 2.5  # the factor at which smoothing fc2's input is worth a Mul node


class _LinearWeights(NamedTuple):
    matrix: Tensor  # (input channels, output channels)
    scales: Tensor  # of each output channel
    bias: Tensor


class QuantizedValue(NamedTuple):
    """A linear layer's input. In a float graph, the scale and the zero point are not read."""

    values: ir.Value
    scale: Operand = 1.0
    zero_point: Operand = 0


class VitGraphBuilder(GraphBuilder):
    """Builds a transformer whose activation scales are dynamic, so it takes one image at a time.

    Args:
        model: A model for which `is_supported_vit` holds, on the CPU.
        layer_inputs: The calibration inputs of each linear layer. A float graph needs none.
        int8: False builds the same graph in float32.

    Attributes:
        channel_scales: The SmoothQuant scales of each smoothed layer, and of the norm before it.
        attention_inputs: The normalised tokens that each block's attention reads, so far.
        attention_weights: Each block's (images, heads, queries, keys) softmax, so far.
    """

    def __init__(
        self, model: "VisionTransformer", layer_inputs: dict[nn.Module, Tensor], *, int8: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.channel_scales: dict[nn.Module, Tensor] = {}
        self.attention_inputs: list[ir.Value] = []
        self.attention_weights: list[ir.Value] = []
        self._layer_inputs = layer_inputs
        self._int8 = int8
        self._quantizations: dict[nn.Module, ActivationQuantization] = {}
        self._token_scaled_layers: set[nn.Module] = set()
        self._rotary_embedding: list[ir.Value] = []
        for block in model.blocks if layer_inputs else ():
            self._smooth_block(block)

    def _smooth_block(self, block: "Block") -> None:
        """Norms and the value projection absorb channel scales. After the GELU they need a node."""
        scales = self.channel_scales
        fc2 = block.mlp.fc2
        token_scales = compute_token_scales(self._layer_inputs[fc2].float())
        if has_outlier_tokens(token_scales):
            self._token_scaled_layers.add(fc2)
            self._layer_inputs[fc2] = self._layer_inputs[fc2] / token_scales
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1, fc2):
            inputs = self._layer_inputs[layer].float()
            scales[layer] = compute_smoothquant_scales(inputs, layer.weight.T)
        scales[block.norm1] = scales[block.attn.qkv]
        scales[block.norm2] = scales[block.mlp.fc1]

        unsmoothed = calibrate_activations(self._layer_inputs[fc2].float())
        smoothed = self.calibrate_layer(fc2)
        smoothed_noise = estimate_quantization_noise(smoothed, fc2.weight * scales[fc2])
        unsmoothed_noise = estimate_quantization_noise(unsmoothed, fc2.weight)
        if unsmoothed_noise < _MIN_NOISE_REDUCTION * smoothed_noise:
            del scales[fc2]
            self._quantizations[fc2] = unsmoothed

    def _compute_smoothed_inputs(self, layer: nn.Module) -> Tensor:
        return self._layer_inputs[layer].float() / self.channel_scales.get(layer, 1)

    def calibrate_layer(self, layer: nn.Module) -> ActivationQuantization:
        """Return the static quantisation of a linear layer's smoothed inputs. It is cached."""
        if layer not in self._quantizations:
            self._quantizations[layer] = calibrate_activations(self._compute_smoothed_inputs(layer))
        return self._quantizations[layer]

    def get_norm_parameters(self, norm: nn.LayerNorm) -> Sequence[Operand]:
        """Return the weight and the bias of `norm`, divided by its channel scales."""
        return [values / self.channel_scales.get(norm, 1) for values in (norm.weight, norm.bias)]

    def add_quantization(self, x: ir.Value, layer: nn.Linear) -> QuantizedValue:
        """Quantise `x`, the input of `layer`, to uint8."""
        return QuantizedValue(*self.add_multi_output_node("DynamicQuantizeLinear", 3, x))

    def _add_layer_input(self, x: ir.Value, layer: nn.Linear) -> QuantizedValue:
        return self.add_quantization(x, layer) if self._int8 else QuantizedValue(x)

    def _add_norm(self, x: ir.Value, norm: nn.LayerNorm) -> ir.Value:
        if is_identity(norm):
            return x
        weight, bias = self.get_norm_parameters(norm)
        return self.add_node("LayerNormalization", x, weight, bias, epsilon=norm.eps)

    def _quantize_weights(self, layer: nn.Linear) -> _LinearWeights:
        matrix = (layer.weight * self.channel_scales.get(layer, 1)).T
        scales = torch.ones(layer.out_features)
        if self._int8:
            matrix, scales = quantize_weights_gptq(self._compute_smoothed_inputs(layer), matrix)
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
        return _LinearWeights(matrix, scales, bias)

    def _add_matmul(
        self,
        x: QuantizedValue,
        weights: _LinearWeights,
        gain: Tensor | float,
        token_scales: ir.Value | None = None,
    ) -> ir.Value:
        """Return `gain * (token_scales * x @ matrix + bias)`. Constants absorb `gain`."""
        if self._int8:
            sums = self.add_node("MatMulInteger", x.values, weights.matrix, x.zero_point)
            scales = self.add_node("Mul", x.scale, weights.scales * gain)
            product = self.add_node("Mul", self.add_float_cast(sums), scales)
        else:
            product = self.add_node("MatMul", x.values, weights.matrix * gain)
        if token_scales is not None:
            product = self.add_node("Mul", product, token_scales)
        return self.add_node("Add", product, weights.bias * gain)

    def _add_linear(self, x: ir.Value, layer: nn.Linear, gain: Tensor | float = 1.0) -> ir.Value:
        return self._add_matmul(
            self._add_layer_input(x, layer), self._quantize_weights(layer), gain
        )

    def _add_activation(self, x: ir.Value, activation: Activation | None) -> ir.Value:
        if activation == "quick_gelu":
            return self.add_node("Mul", x, self.add_node("Sigmoid", self.add_node("Mul", x, 1.702)))
        if activation == "gelu" or self._int8:  # the two differ by less than int8 resolves
            gate = self.add_node("Erf", self.add_node("Div", x, 2**0.5))
            return self.add_node(
                "Mul", self.add_node("Mul", x, self.add_node("Add", gate, 1.0)), 0.5
            )
        cubic = self.add_node(
            "Add", x, self.add_node("Mul", self.add_node("Pow", x, 3.0), 0.044715)
        )
        gate = self.add_node("Tanh", self.add_node("Mul", cubic, (2 / math.pi) ** 0.5))
        return self.add_node("Mul", self.add_node("Mul", x, 0.5), self.add_node("Add", gate, 1.0))

    def add_mlp(self, x: ir.Value, mlp: "Mlp", gain: Tensor | float = 1.0) -> ir.Value:
        """Return `gain * mlp(x)`."""
        hidden = self._add_activation(self._add_linear(x, mlp.fc1), get_activation(mlp))
        token_scales = None
        if mlp.fc2 in self._token_scaled_layers:
            maxima = self.add_node("ReduceMax", hidden, [-1])
            token_scales = self.add_node("Max", maxima, MIN_TOKEN_SCALE)
            hidden = self.add_node("Mul", hidden, self.add_node("Reciprocal", token_scales))
        if mlp.fc2 in self.channel_scales:
            hidden = self.add_node("Mul", hidden, 1 / self.channel_scales[mlp.fc2])
        inputs = self._add_layer_input(hidden, mlp.fc2)
        return self._add_matmul(inputs, self._quantize_weights(mlp.fc2), gain, token_scales)

    def _add_rotation(self, x: ir.Value, head_count: int) -> ir.Value:
        """Apply the rotary embedding, which swaps the halves of each head."""
        assert self._rotary_embedding
        sines, cosines = self._rotary_embedding
        halves = self.add_node("Reshape", x, [0, 0, head_count, 2, -1])
        swapped = self.add_node("Gather", halves, [1, 0], axis=3)
        terms = self.add_node("Mul", halves, cosines), self.add_node("Mul", swapped, sines)
        return self.add_node("Reshape", self.add_node("Add", *terms), [0, 0, -1])

    def add_dot_product_attention(
        self, queries: ir.Value, keys: ir.Value, values: ir.Value, head_count: int
    ) -> ir.Value:
        """Return the concatenated heads. `queries` are already scaled."""

        def split_heads(x: ir.Value, permutation: list[int]) -> ir.Value:
            heads = self.add_node("Reshape", x, [0, 0, head_count, -1])
            return self.add_node("Transpose", heads, perm=permutation)

        queries, keys = split_heads(queries, [1, 2, 0, 3]), split_heads(keys, [1, 2, 3, 0])
        weights = self.add_node("Softmax", self.add_node("MatMul", queries, keys))
        self.attention_weights.append(weights)
        heads = self.add_node("MatMul", weights, split_heads(values, [1, 2, 0, 3]))
        heads = self.add_node("Transpose", heads, perm=[2, 0, 1, 3])
        return self.add_node("Reshape", heads, [0, 0, -1])

    def _split_weights(self, layer: nn.Linear, count: int) -> list[_LinearWeights]:
        chunks = (tensor.chunk(count, dim=-1) for tensor in self._quantize_weights(layer))
        return list(map(_LinearWeights, *chunks))

    def _add_attention(
        self, query: QuantizedValue, key_value: QuantizedValue, attention: "Attention"
    ) -> ir.Value:
        """Return the concatenated heads, before the output projection."""
        query_weights, key_weights, value_weights = self._split_weights(attention.qkv, 3)
        queries = self._add_matmul(query, query_weights, attention.scale)
        keys = self._add_matmul(key_value, key_weights, 1)
        value_gain = 1 / self.channel_scales.get(attention.proj, 1)
        values = self._add_matmul(key_value, value_weights, value_gain)
        if self._rotary_embedding:
            keys = self._add_rotation(keys, attention.num_heads)
            if query is key_value:  # otherwise it is the class token alone, which does not rotate
                queries = self._add_rotation(queries, attention.num_heads)
        return self.add_dot_product_attention(queries, keys, values, attention.num_heads)

    def _add_block(self, x: ir.Value, block: "Block", context: ir.Value | None) -> ir.Value:
        query = key_value = self._add_layer_input(self._add_norm(x, block.norm1), block.attn.qkv)
        self.attention_inputs.append(query.values)
        if context is not None:
            all_tokens = self.add_node("Concat", query.values, context, axis=0)
            key_value = key_value._replace(values=all_tokens)
        if block is self.model.blocks[-1] and self.model.global_pool == "token":
            x = self.add_node("Slice", x, [0], [1], [0])  # only the class token is needed
            query = query._replace(values=self.add_node("Slice", query.values, [0], [1], [0]))
        attention_gain, mlp_gain = get_layer_scales(block)
        heads = self._add_attention(query, key_value, block.attn)
        x = self.add_node("Add", x, self._add_linear(heads, block.attn.proj, attention_gain))
        update = self.add_mlp(self._add_norm(x, block.norm2), block.mlp, mlp_gain)
        return self.add_node("Add", x, update)

    def _add_float_matrix(self, matrix: Tensor) -> ir.Value:
        """Return a constant. An int8 graph stores it in float16, and casts it once when loaded."""
        return (
            self.add_float_cast(self.add_constant(matrix.half()))
            if self._int8
            else self.add_constant(matrix)
        )

    def _add_float_linear(self, x: ir.Value, layer: nn.Linear) -> ir.Value:
        product = self.add_node("MatMul", x, self._add_float_matrix(layer.weight.T))
        return product if layer.bias is None else self.add_node("Add", product, layer.bias)

    def _add_attention_pooling(self, x: ir.Value, pool: "AttentionPoolLatent") -> ir.Value:
        """Pool tokens with a constant query. No key or value is computed for each token.

        The query is folded into the key projection, and each head projects its weighted mean of the
        tokens. That is so little work that it stays in float.
        """
        heads = (pool.num_heads, pool.head_dim)
        query = (pool.scale * pool.q(pool.latent)).view(heads)
        key_weight, value_weight = pool.kv.weight.view(2, *heads, -1)
        logit_weight = torch.einsum("hd,hdc->ch", query, key_weight)  # softmax cancels the bias
        logits = self.add_node(
            "Transpose", self.add_node("MatMul", x, logit_weight), perm=[1, 2, 0]
        )
        tokens = self.add_node("Transpose", x, perm=[1, 0, 2])
        means = self.add_node("MatMul", self.add_node("Softmax", logits), tokens)
        means = self.add_node("Transpose", means, perm=[1, 0, 2])
        values = self.add_node("MatMul", means, self._add_float_matrix(value_weight.mT))
        values = self.add_node("Transpose", values, perm=[1, 0, 2])
        values = self.add_node("Reshape", values, [1, -1, math.prod(heads)])
        if pool.kv.bias is not None:
            values = self.add_node("Add", values, pool.kv.bias.chunk(2)[1])
        x = self._add_float_linear(values, pool.proj)
        # With one row for each image, calibration has too few rows to quantise these well.
        hidden = self._add_float_linear(self._add_norm(x, pool.norm), pool.mlp.fc1)
        hidden = self._add_activation(hidden, get_activation(pool.mlp))
        return self.add_node("Add", x, self._add_float_linear(hidden, pool.mlp.fc2))

    def _add_pooling(self, x: ir.Value) -> ir.Value:
        """Return the (images, feature_dim) features of the last block's tokens."""
        model = self.model
        x = self._add_norm(x, model.norm)
        if model.attn_pool is not None:
            x = self._add_attention_pooling(x, model.attn_pool)
        elif model.global_pool == "avg":
            start = 0 if getattr(model, "pool_include_prefix", False) else model.num_prefix_tokens
            x = self.add_node("ReduceMean", self.add_node("Slice", x, [start], [sys.maxsize]), [0])
        x = self._add_norm(x, model.fc_norm)
        if not is_identity(model.head):
            x = self._add_float_linear(x, model.head)
        return self.add_node("Squeeze", x, [0])

    def add_float_cast(self, x: ir.Value) -> ir.Value:
        """Return `x` as float32."""
        return self.add_node("Cast", x, to=ir.DataType.FLOAT)

    def add_patches(self, pixels: ir.Value, grid_size: int, patch_size: int) -> ir.Value:
        """Cut square RGB images into (images, grid_size², 3 × patch_size²) flat patches."""
        patches = self.add_node("Reshape", pixels, [-1, patch_size, grid_size, 3 * patch_size])
        patches = self.add_node("Transpose", patches, perm=[0, 2, 1, 3])
        return self.add_node("Reshape", patches, [-1, grid_size**2, 3 * patch_size**2])

    def add_tokens(
        self,
        patches: ir.Value,
        patch_embedding: Sequence[Operand],
        prefix_tokens: Tensor,
        patch_positions: Operand,
    ) -> ir.Value:
        """Return the input tokens: the prefix tokens, then the embedded patches.

        Args:
            patches: Float pixels, (images, patches, values).
            patch_embedding: The matrix and the bias of `fold_patch_embedding`.
            prefix_tokens: The class token and any registers.
            patch_positions: The position embedding of each of `patches`.
        """
        matrix, bias = patch_embedding
        x = self.add_node("Add", self.add_node("MatMul", patches, matrix), bias)
        x = self.add_node("Add", self._add_norm(x, self.model.patch_embed.norm), patch_positions)
        tokens = self.add_node("Transpose", x, perm=[1, 0, 2])
        if not len(prefix_tokens):
            return tokens
        batch_size = self.add_node("Shape", x, end=1)
        shape = self.add_node("Concat", [1], batch_size, [1], axis=0)
        prefix = self.add_node("Expand", prefix_tokens[:, None], shape)
        return self.add_node("Concat", prefix, tokens, axis=0)

    def add_transformer(self, tokens: ir.Value, context: Sequence[ir.Value] = ()) -> ir.Value:
        """Return the (images, feature_dim) features of `tokens`.

        Args:
            tokens: The result of `add_tokens`.
            context: For each block, more normalised tokens to attend to; or nothing.
        """
        x = self._add_norm(tokens, self.model.norm_pre)
        for index, block in enumerate(self.model.blocks):
            x = self._add_block(x, block, context[index] if context else None)
        return self._add_pooling(x)

    def add_encoder(self, encoder: ImageEncoder, pixels: ir.Value) -> ir.Value:
        """Return the features of uint8 `pixels`. `encoder` holds this builder's model."""
        if rotary_embedding := compute_rotary_embedding(encoder):
            sines, cosines = (x.view(len(x), 1, 1, 2, -1) for x in rotary_embedding)
            signs = torch.tensor([[-1.0], [1.0]])
            self._rotary_embedding = list(map(self.add_constant, (signs * sines, cosines)))
        grid_size = encoder.spec.image_size // encoder.patch_size
        # The cast comes first, because TensorRT takes uint8 only as a graph's input.
        patches = self.add_patches(self.add_float_cast(pixels), grid_size, encoder.patch_size)
        tokens = self.add_tokens(
            patches, fold_patch_embedding(encoder), *compute_position_embeddings(encoder)
        )
        return self.add_transformer(tokens)


@torch.no_grad()
def build_vit_graph(encoder: ImageEncoder, calibration_pixels: Tensor | None = None) -> bytes:
    """Return the float32 graph of `encoder` or, given `calibration_pixels`, an int8 one.

    An int8 graph takes one image at a time. `encoder` moves to the CPU.
    """
    check_weight_size(encoder, f"encoder {encoder.spec.name!r}")
    int8 = calibration_pixels is not None
    layer_inputs = (
        {} if calibration_pixels is None else record_layer_inputs(encoder, calibration_pixels)
    )
    builder = VitGraphBuilder(encoder.cpu().model, layer_inputs, int8=int8)
    batch_size, image_size = 1 if int8 else "batch", encoder.spec.image_size
    pixels = builder.add_input("pixels", ir.DataType.UINT8, [batch_size, image_size, image_size, 3])
    features = builder.add_node("Identity", builder.add_encoder(encoder, pixels))
    builder.add_output(
        features, "features", ir.DataType.FLOAT, [batch_size, get_feature_dim(encoder)]
    )
    return builder.serialize()
