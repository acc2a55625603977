import onnx
import pytest
import torch

from tests.support.training import write_tiny_encoder
from tests.support.vision_language import write_tiny_vision_language_model
from zsl_export.quantization.smoothquant import compute_smoothquant_scales
from zsl_export.quantization.timm_vit import is_supported_vit
from zsl_export.quantization.vit import build_vit_graph
from zsl_runtime.backends.sessions import OnnxSession, import_onnxruntime
from zsl_runtime.bundle.archive import Bundle
from zsl_train.encoders.image import ImageEncoder


def assert_float_graph_matches(encoder):
    image_size = encoder.spec.image_size
    pixels = torch.randint(256, (3, image_size, image_size, 3), dtype=torch.uint8)
    assert is_supported_vit(encoder)
    (features,) = OnnxSession(build_vit_graph(encoder), "graph")(pixels=pixels.numpy())
    assert features == pytest.approx(encoder(pixels).numpy(), abs=1e-3)


def assert_int8_graph_is_close(encoder, pixels):
    (features,) = OnnxSession(build_vit_graph(encoder, pixels), "graph")(pixels=pixels[:1].numpy())
    assert torch.cosine_similarity(torch.from_numpy(features), encoder(pixels[:1])) > 0.995


def test_float_vit_graph_matches_pytorch(perturbed_vit):
    assert_float_graph_matches(perturbed_vit)


@pytest.mark.parametrize("model_type", ["siglip", "clip"])
def test_graphs_of_vision_language_models_match_pytorch(tmp_path, calibration_pixels, model_type):
    encoder = ImageEncoder(write_tiny_vision_language_model(tmp_path, model_type, 64))
    assert_float_graph_matches(encoder)
    assert_int8_graph_is_close(encoder, calibration_pixels)


@pytest.mark.parametrize("pooling", ["avg", "token"])
def test_graphs_of_dinov3_match_pytorch(tmp_path, calibration_pixels, pooling):
    encoder = ImageEncoder(write_tiny_encoder(tmp_path / "model", "vit_small_patch16_dinov3"), 64)
    model = encoder.model
    model.blocks, model.global_pool = model.blocks[:2], pooling
    for block in model.blocks:  # the initial values would hide the attention, and its rotation
        block.gamma_1.fill_(2)
        block.attn.qkv.weight *= 4
    assert_float_graph_matches(encoder)
    assert_int8_graph_is_close(encoder, calibration_pixels)


def test_vit_with_unimplemented_layer_is_not_supported(tmp_path):
    encoder = ImageEncoder(write_tiny_encoder(tmp_path / "model"), 64)
    encoder.model.blocks[1].mlp.act = torch.nn.ReLU()
    assert not is_supported_vit(encoder)


@pytest.mark.parametrize("bundle_name", ["fast.zsl", "cascade.zsl"])
def test_onnxruntime_fuses_every_integer_matmul(photo_directory, tmp_path, bundle_name):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    graph = Bundle.load(photo_directory / bundle_name).files["encoder.onnx"]
    onnxruntime.InferenceSession(graph, options)
    op_types = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert {"MatMulIntegerToFloat", "Gelu"} <= op_types
    assert "MatMulInteger" not in op_types


@pytest.mark.parametrize(
    ("producer", "consumer"), [("mlp.fc1", "mlp.fc2"), ("attn.qkv", "attn.proj")]
)
def test_smoothquant_limits_error_of_outlier_channel(
    tmp_path, calibration_pixels, producer, consumer
):
    encoder = ImageEncoder(write_tiny_encoder(tmp_path / "model"), 64)
    image = calibration_pixels[:1]

    def measure_error():
        session = OnnxSession(build_vit_graph(encoder, calibration_pixels), "graph")
        (features,) = session(pixels=image.numpy())
        return (torch.from_numpy(features) - encoder(image)).norm()

    error_without_outlier = measure_error()
    for block in encoder.model.blocks:
        block.get_submodule(producer).bias[-1] = 300
        block.get_submodule(consumer).weight[:, -1] /= 3000
    assert measure_error() < 3 * error_without_outlier


def test_int8_graph_tolerates_attention_sink(tmp_path, calibration_pixels):
    encoder = ImageEncoder(write_tiny_vision_language_model(tmp_path, "siglip", 64))
    model = encoder.model
    direction = torch.nn.functional.normalize(torch.randn(32), dim=0)
    model.pos_embed[0, 5] = 1000 * direction
    mlp = model.blocks[0].mlp  # half of the neurons become huge for that patch alone
    mlp.fc1.weight[::2] = 1e4 * direction
    mlp.fc1.bias[::2] -= 1e4 * 4.5
    graph = onnx.load_from_string(build_vit_graph(encoder, calibration_pixels)).graph
    assert [node.op_type for node in graph.node].count("ReduceMax") == 1
    assert_int8_graph_is_close(encoder, calibration_pixels)


def test_smoothquant_does_not_amplify_inactive_channel():
    inputs = torch.rand(100, 8) * torch.tensor([0.0] + [1.0] * 7)
    scales = compute_smoothquant_scales(inputs, torch.ones(8, 4))
    assert scales.max() / scales.min() < 4
