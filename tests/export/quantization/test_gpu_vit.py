"""The GPU graph, and the runtime's rewrites of graphs for CUDA and TensorRT."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from tests.support.commands import ROOT
from tests.support.graphs import count_op_types, list_uint8_values
from tests.support.training import write_tiny_encoder
from tests.support.vision_language import write_tiny_vision_language_model
from zsl_export.quantization.gpu_vit import build_gpu_vit_graph
from zsl_export.quantization.vit import build_vit_graph
from zsl_runtime.backends.graph_rewrites import fuse_attention, move_cast_first
from zsl_runtime.backends.loading import create_self_test_pixels
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.graph_validation import validate_graph
from zsl_train.encoders.image import ImageEncoder


def run_graph(graph, pixels):
    return OnnxSession(graph, "graph")(pixels=np.asarray(pixels))[0]


def load_perturbed_encoder(directory, name):
    """Return two blocks with random biases and scales, and an attention that is not uniform."""
    if name in ("siglip", "clip"):
        encoder = ImageEncoder(write_tiny_vision_language_model(directory, name, 64))
    else:
        encoder = ImageEncoder(write_tiny_encoder(directory / "model", name), 64)
    encoder.model.blocks = encoder.model.blocks[:2]
    for weight in encoder.parameters():
        weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    for block in encoder.model.blocks:
        block.attn.qkv.weight *= 4
    return encoder


def assert_graphs_match(encoder, pixels, fused_count):
    expected = encoder(pixels).numpy()
    for dtype, tolerance in [(ir.DataType.FLOAT, 1e-4), (ir.DataType.FLOAT16, 1e-2)]:
        graph = build_gpu_vit_graph(encoder, dtype)
        validate_graph(graph)
        onnx.checker.check_model(graph, full_check=True)
        assert not list_uint8_values(graph)
        fused_graph = fuse_attention(graph)
        op_counts = count_op_types(fused_graph)
        assert op_counts["MultiHeadAttention"] == fused_count
        assert op_counts["Softmax"] == count_op_types(graph)["Softmax"] - fused_count
        close_to_expected = pytest.approx(expected, abs=tolerance * float(abs(expected).max()))
        assert run_graph(graph, pixels) == close_to_expected
        assert run_graph(fused_graph, pixels) == close_to_expected
        assert np.vstack([run_graph(fused_graph, x) for x in pixels.split(1)]) == close_to_expected
    assert len(graph) < 0.6 * len(build_vit_graph(encoder))


@pytest.mark.parametrize(("name", "fused_count"), [("test_vit", 1), ("siglip", 2), ("clip", 1)])
def test_fused_and_plain_graphs_match_pytorch(tmp_path, calibration_pixels, name, fused_count):
    assert_graphs_match(load_perturbed_encoder(tmp_path, name), calibration_pixels[:3], fused_count)


def test_graphs_with_rotary_embedding_match_pytorch(tmp_path, calibration_pixels):
    encoder = load_perturbed_encoder(tmp_path, "vit_small_patch16_dinov3")
    for pooling, fused_count in [("avg", 2), ("token", 1)]:
        encoder.model.global_pool = pooling
        assert_graphs_match(encoder, calibration_pixels[:3], fused_count)


def test_fuse_attention_keeps_attention_with_other_layout_or_reader(tmp_path):
    encoder = load_perturbed_encoder(tmp_path, "test_vit")
    plain_graph = build_vit_graph(encoder)
    assert fuse_attention(plain_graph) == plain_graph
    model = onnx.load_from_string(build_gpu_vit_graph(encoder))
    softmax = next(node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.node.append(onnx.helper.make_node("Identity", softmax.output, ["copy"]))
    assert fuse_attention(model.SerializeToString()) == model.SerializeToString()


@pytest.mark.parametrize("case", ["image-prototype", "image-relation-fp16"])
def test_move_cast_first_removes_uint8_from_format_1_graph(case):
    bundle = Bundle.load(ROOT / "tests/stored/format-1" / case / "model.zsl")
    graph = bundle.files["encoder.onnx"]
    rewritten_graph = move_cast_first(graph)
    assert list_uint8_values(graph)
    assert not list_uint8_values(rewritten_graph)
    assert move_cast_first(rewritten_graph) == rewritten_graph
    pixels = create_self_test_pixels(bundle.manifest.input.image_size)
    assert run_graph(rewritten_graph, pixels) == pytest.approx(run_graph(graph, pixels), abs=1e-3)
