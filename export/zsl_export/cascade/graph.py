"""A cascade's two stages as one int8 graph, in which they share their matrices.

Given an empty `earlier` input, the graph runs the coarse stage and returns its `context`. Given
that context as `earlier`, it runs the fine stage. A context has a row for each coarse patch: every
block's attention input, then 1 if the patch is refined. Activation scales are static, so no image
affects another in its batch.
"""

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from torch import Tensor, nn

from zsl_export.cascade.model import SALIENCY_BLOCK_COUNT, CascadeModel
from zsl_export.quantization.gptq import record_layer_inputs
from zsl_export.quantization.timm_vit import (
    compute_position_embeddings,
    fold_patch_embedding,
    get_feature_dim,
)
from zsl_export.quantization.vit import QuantizedValue, VitGraphBuilder


class _CascadeGraphBuilder(VitGraphBuilder):
    """Builds one transformer, whose input tokens and layer norms depend on the stage."""

    def __init__(self, cascade: CascadeModel, pixels: Tensor, *, int8: bool) -> None:
        stage_inputs = record_layer_inputs(cascade, pixels)
        model = cascade.cpu().fine.model
        coarse_layers = dict(zip(model.modules(), cascade.coarse.model.modules(), strict=True))
        layer_inputs = {
            layer: torch.cat([stage_inputs.pop(layer), stage_inputs.pop(coarse_layer)])
            for layer, coarse_layer in coarse_layers.items()
            if layer in stage_inputs
        }
        super().__init__(model, layer_inputs, int8=int8)
        self._cascade = cascade
        self._context_dtype = ir.DataType.UINT8 if int8 else ir.DataType.FLOAT
        self._context_dims = [model.embed_dim] * len(model.blocks) + [1]
        size = cascade.fine.spec.image_size
        self._pixels = self.add_input("pixels", ir.DataType.UINT8, ["batch", size, size, 3])
        self._flat_context = self.add_input("earlier", self._context_dtype, ["batch", "read"])
        context_shape = [0, -1, sum(self._context_dims)]
        self._context = self.add_node("Reshape", self._flat_context, context_shape)
        self._is_coarse = self.add_node("Equal", self.add_node("Size", self._flat_context), 0)
        self._stage_parameters = self._add_stage_parameters(coarse_layers)
        self._patch_embedding = list(map(self.add_constant, fold_patch_embedding(cascade.fine)))

    def _add_stage_parameters(
        self, coarse_layers: Mapping[nn.Module, nn.Module]
    ) -> dict[nn.Module, list[ir.Value]]:
        """Return each layer's parameters in the running stage, from a table with a row for each.

        The table holds the layer norms. It holds the activation scales too, although the stages
        share them, because onnxruntime does not fuse a product whose scale is a constant.
        """
        layer_columns: dict[nn.Module, list[Tensor]] = {}
        for layer, coarse_layer in coarse_layers.items():
            if isinstance(layer, nn.LayerNorm):
                pairs = zip(layer.parameters(), coarse_layer.parameters(), strict=True)
                scales = self.channel_scales.get(layer, 1)
                layer_columns[layer] = [torch.stack(pair) / scales for pair in pairs]
            elif layer in self._layer_inputs:
                layer_columns[layer] = [self.calibrate_layer(layer).scale.expand(2, 1)]
        all_columns = list(itertools.chain.from_iterable(layer_columns.values()))
        row_index = self.add_node("Cast", self._is_coarse, to=ir.DataType.INT64)
        row = self.add_node("Gather", torch.cat(all_columns, dim=1), row_index)
        sizes = [columns.shape[1] for columns in all_columns]
        values = iter(self.add_multi_output_node("Split", len(sizes), row, sizes))
        return {layer: [next(values) for _ in columns] for layer, columns in layer_columns.items()}

    def get_norm_parameters(self, norm: nn.LayerNorm) -> Sequence[ir.Value]:
        """Return the running stage's weight and bias of `norm`."""
        return self._stage_parameters[norm]

    def add_quantization(self, x: ir.Value, layer: nn.Linear) -> QuantizedValue:
        """Quantise `x` with the static scale of `layer`."""
        scale, zero_point = self.calibrate_layer(layer)
        (table_scale,) = self._stage_parameters[layer]
        values = self.add_node("QuantizeLinear", x, scale, zero_point)
        return QuantizedValue(values, table_scale, zero_point)

    def _add_coarse_inputs(self) -> list[ir.Value]:
        """Return the tokens of the image at half its size, and an empty context."""
        patch_size = self._cascade.coarse.patch_size
        grid_size = self._cascade.grid_size
        # 2 × 2 average pooling: a sum of row pairs, then a matrix that averages column pairs.
        rows = self.add_node("Reshape", self._pixels, [-1, 2, grid_size * patch_size * 6])
        rows = self.add_node("ReduceSum", self.add_float_cast(rows), [1], keepdims=0)
        identity = torch.eye(3 * patch_size).view(patch_size, 1, 3, -1)
        pooling_matrix = identity.expand(-1, 2, -1, -1).flatten(0, 2) / 4
        rows = self.add_node("Reshape", rows, [-1, 6 * patch_size])
        pooled = self.add_node("MatMul", rows, pooling_matrix)

        patches = self.add_patches(pooled, grid_size, patch_size)
        prefix_tokens, patch_positions = compute_position_embeddings(self._cascade.coarse)
        tokens = self.add_tokens(patches, self._patch_embedding, prefix_tokens, patch_positions)
        return [tokens, self.add_node("Identity", self._context)]

    def _add_fine_inputs(self) -> list[ir.Value]:
        """Return the refined patches' fine tokens, and the context of the other patches."""
        cascade = self._cascade
        patch_count = cascade.grid_size**2
        is_refined = self.add_float_cast(self.add_node("Gather", self._context, -1, axis=2))
        _, order = self.add_multi_output_node("TopK", 2, is_refined, [patch_count])
        sizes = [cascade.refined_patch_count, patch_count - cascade.refined_patch_count]
        refined_indices, context_indices = self.add_multi_output_node(
            "Split", 2, order, sizes, axis=1
        )
        fine_indices = self.add_node("Gather", cascade.fine_patch_indices, refined_indices)
        fine_indices = self.add_node("Flatten", fine_indices)

        patches = self.add_patches(self._pixels, 2 * cascade.grid_size, cascade.fine.patch_size)
        patches = self.add_float_cast(self._add_batched_gather(patches, fine_indices))
        prefix_tokens, all_positions = compute_position_embeddings(cascade.fine)
        patch_positions = self.add_node("Gather", all_positions, fine_indices)
        tokens = self.add_tokens(patches, self._patch_embedding, prefix_tokens, patch_positions)
        return [tokens, self._add_batched_gather(self._context, context_indices)]

    def _add_batched_gather(self, rows: ir.Value, indices: ir.Value) -> ir.Value:
        """Return `rows[i, indices[i]]` for each image i."""
        indices = self.add_node("Unsqueeze", indices, [2])
        return self.add_node("GatherND", rows, indices, batch_dims=1)

    def _add_coarse_context(self) -> list[ir.Value]:
        """Return the flattened context that the fine stage reads."""
        start = self.model.num_prefix_tokens
        end = start + self._cascade.grid_size**2
        class_attentions = [
            self.add_node("Gather", weights, 0, axis=2)
            for weights in self.attention_weights[-SALIENCY_BLOCK_COUNT:]
        ]
        saliency = self.add_node("Sum", *class_attentions)
        saliency = self.add_node("ReduceSum", saliency, [1], keepdims=0)
        saliency = self.add_node("Slice", saliency, [start], [end], [1])
        refined_count = self._cascade.refined_patch_count
        top_saliency, _ = self.add_multi_output_node("TopK", 2, saliency, [refined_count])
        threshold = self.add_node("Gather", top_saliency, [-1], axis=1)
        is_refined = self.add_node("GreaterOrEqual", saliency, threshold)
        is_refined = self.add_node("Cast", is_refined, to=self._context_dtype)

        tokens = self.add_node("Concat", *self.attention_inputs, axis=2)
        tokens = self.add_node("Slice", tokens, [start], [end])
        tokens = self.add_node("Transpose", tokens, perm=[1, 0, 2])
        context = self.add_node(
            "Concat", tokens, self.add_node("Unsqueeze", is_refined, [2]), axis=2
        )
        return [self.add_node("Flatten", context)]

    def _add_empty_context(self) -> list[ir.Value]:
        return [self.add_node("Slice", self._flat_context, [0], [0], [1])]

    def add_stages(self) -> None:
        """Add the transformer, and the outputs "features" and "context"."""
        tokens, context = self.add_if(
            self._is_coarse,
            then_branch=self.build_branch(self._add_coarse_inputs),
            else_branch=self.build_branch(self._add_fine_inputs),
        )
        context = self.add_node("Transpose", context, perm=[1, 0, 2])
        tokens = self.add_node(
            "Reshape", tokens, [0, 0, self.model.embed_dim]
        )  # for shape inference
        block_contexts = self.add_multi_output_node(
            "Split", len(self._context_dims), context, self._context_dims, axis=2
        )
        features = self.add_transformer(tokens, block_contexts)
        (next_context,) = self.add_if(
            self._is_coarse,
            then_branch=self.build_branch(self._add_coarse_context),
            else_branch=self.build_branch(self._add_empty_context),
        )
        features = self.add_node("Identity", features)
        self.add_output(
            features, "features", ir.DataType.FLOAT, ["batch", get_feature_dim(self._cascade.fine)]
        )
        next_context = self.add_node("Identity", next_context)
        self.add_output(next_context, "context", self._context_dtype, ["batch", "written"])


@torch.no_grad()
def build_cascade_graph(cascade: CascadeModel, pixels: Tensor, *, int8: bool = True) -> bytes:
    """Return the graph of `cascade`, which moves to the CPU. `pixels` are calibration images."""
    builder = _CascadeGraphBuilder(cascade, pixels, int8=int8)
    builder.add_stages()
    return builder.serialize()
