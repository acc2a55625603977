"""Merging of a bundle's graphs, class bank and decision rule into one standard ONNX graph."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from zsl_export.graphs.builder import GraphBuilder, get_signature, load_graph
from zsl_export.graphs.tracing import trace_function
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import CascadeSpec
from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.decision import DecisionRule, compute_top_margin
from zsl_runtime.inference.detection import DetectionRule, compute_row_abnormality

OUTPUT_NAMES = ["probabilities", "best", "unknown", "confidence", "novelty"]


class _TraceableRule(nn.Module):
    """The runtime's decision rule on torch tensors. It takes a score for each row of the bank."""

    def __init__(
        self,
        rule: DecisionRule,
        class_indices: np.ndarray,
        cascade: CascadeSpec | None,
        monitor: MonitorSpec | None,
    ) -> None:
        super().__init__()
        self._rule = rule
        self._cascade = cascade
        self._monitor = monitor
        row_counts = np.bincount(class_indices)[:, None]
        # Each class's bank rows, padded to one length by repeating the last.
        offsets = np.minimum(np.arange(row_counts.max()), row_counts - 1)
        self._row_indices = row_counts.cumsum(0) - row_counts + offsets

    def _reduce_class_scores(self, scores: Tensor) -> Tensor:
        return scores[:, torch.asarray(self._row_indices)].amax(2)

    def is_uncertain(self, scores: Tensor, signals: Tensor) -> Tensor:
        """Return whether each sample needs the cascade's fine stage."""
        assert self._cascade
        stacked = self._rule.stack_candidates(self._reduce_class_scores(scores), signals, torch)
        margins = compute_top_margin(stacked, self._cascade.top_score_weight, torch)
        return margins < self._cascade.min_margin

    def detect_and_decide(
        self, scores: Tensor, signals: Tensor, features: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the values of `OUTPUT_NAMES` for a monitor whose window is 1."""
        assert self._monitor
        abnormality = compute_row_abnormality(features, self._monitor, torch)
        return self.decide(scores, torch.cat([signals, abnormality[:, None]], dim=1))

    def decide(self, scores: Tensor, signals: Tensor) -> tuple[Tensor, ...]:
        """Return the values of `OUTPUT_NAMES`."""
        decisions = self._rule.decide(self._reduce_class_scores(scores), signals, torch)
        class_order = torch.asarray(np.argsort(self._rule.candidates))
        return (
            self._rule.compute_probabilities(decisions, torch)[:, class_order],
            decisions.nearest,
            decisions.unknown,
            decisions.confidence,
            decisions.novelty,
        )


def _load_graphs(bundle: Bundle, rule: DecisionRule) -> dict[str, ir.Graph]:
    """Return the graphs that a prediction needs: the bundle's, and those traced from `rule`."""
    spec = bundle.manifest.input
    class_indices = bundle.bank.class_indices
    names = ["encoder", "embed", "score"] if spec.has_encoder else ["embed", "score"]
    contents = {name: bundle.files[f"{name}.onnx"] for name in names}
    traceable_rule = _TraceableRule(rule, class_indices, spec.cascade, spec.monitor or None)
    inputs = {
        "scores": (torch.zeros(2, len(class_indices)), "batch"),
        "signals": (torch.zeros(2, 2), "batch"),
    }
    decide: Callable[..., tuple[Tensor, ...]] = traceable_rule.decide
    if isinstance(rule, DetectionRule):
        decide = traceable_rule.detect_and_decide
        inputs["features"] = (torch.zeros(2, spec.feature_dim), "batch")
    contents["decide"] = trace_function(decide, inputs, OUTPUT_NAMES)
    if spec.cascade:
        contents["uncertain"] = trace_function(traceable_rule.is_uncertain, inputs, ["uncertain"])
    return {name: load_graph(content) for name, content in contents.items()}


def _copy_matrices_into(branch: ir.Graph) -> None:
    """Give `branch` its own float matrices, or onnxruntime rounds their products differently."""
    copies: dict[ir.Value, ir.Value] = {}
    for node in branch.all_nodes():
        matrix = node.inputs[1] if node.op_type == "MatMul" else None
        if matrix is None or matrix.const_value is None:
            continue
        if matrix not in copies:
            copies[matrix] = ir.Value(name=f"{matrix.name}/copy", const_value=matrix.const_value)
            branch.register_initializer(copies[matrix])
        node.replace_input_with(1, copies[matrix])


def _add_head(
    builder: GraphBuilder,
    graphs: Mapping[str, ir.Graph],
    features: ir.Value,
    bank_inputs: dict[str, ir.Value],
) -> dict[str, ir.Value]:
    """Return the "embeddings", "signals" and "scores" of `features`."""
    values = builder.add_graph(graphs["embed"], {"features": features})
    return values | builder.add_graph(graphs["score"], values | bank_inputs)


def _add_cascade(
    builder: GraphBuilder,
    graphs: Mapping[str, ir.Graph],
    pixels: ir.Value,
    bank_inputs: dict[str, ir.Value],
) -> ir.Value:
    """Return the coarse stage's features or, if their scores are uncertain, the fine stage's."""
    # Compress hides shapes from onnxruntime. Given the batch size, it would fuse and round
    # differently than in the bundle, and an empty constant would fail the fine stage's checks.
    pixels = builder.add_node("Compress", pixels, np.array([True]), axis=0)
    flat_pixels = builder.add_node("Flatten", pixels)
    empty_context = builder.add_node("Compress", flat_pixels, np.array([False]), axis=1)
    coarse = builder.add_graph(graphs["encoder"], {"pixels": pixels, "earlier": empty_context})
    head_outputs = _add_head(builder, graphs, coarse["features"], bank_inputs)
    is_uncertain = builder.add_graph(graphs["uncertain"], head_outputs)["uncertain"]

    fine_inputs = {"pixels": pixels, "earlier": coarse["context"]}
    fine_branch = builder.build_branch(
        lambda: [builder.add_graph(graphs["encoder"], fine_inputs)["features"]]
    )
    _copy_matrices_into(fine_branch)
    coarse_branch = builder.build_branch(lambda: [builder.add_node("Identity", coarse["features"])])
    return builder.add_if(is_uncertain, fine_branch, coarse_branch)[0]


def merge_graphs(bundle: Bundle, rule: DecisionRule) -> bytes:
    """Return one graph from the bundle's "pixels" or "features" to `OUTPUT_NAMES`."""
    spec = bundle.manifest.input
    graphs = _load_graphs(bundle, rule)
    builder = GraphBuilder()
    bank_inputs = {
        name: builder.add_constant(array) for name, array in bundle.bank.graph_inputs.items()
    }
    name, dtype, shape = get_signature(graphs["encoder" if spec.has_encoder else "embed"].inputs[0])
    if spec.cascade:
        pixels = builder.add_input(name, dtype, [1, *shape[1:]])  # each image takes its own branch
        features = _add_cascade(builder, graphs, pixels, bank_inputs)
    elif spec.has_encoder:
        pixels = builder.add_input(name, dtype, shape)
        features = builder.add_graph(graphs["encoder"], {name: pixels})["features"]
    else:
        features = builder.add_input(name, dtype, shape)
    head_outputs = _add_head(builder, graphs, features, bank_inputs)
    outputs = builder.add_graph(graphs["decide"], head_outputs | {"features": features})
    for name, dtype, shape in map(get_signature, graphs["decide"].outputs):
        builder.add_output(outputs[name], name, dtype, shape)
    return builder.serialize()
