import pytest
import torch

from tests.support.graphs import count_op_types, list_uint8_values
from tests.support.vision_language import write_tiny_vision_language_model
from zsl_export.quantization.convert import convert_encoder
from zsl_runtime.backends.graph_rewrites import fuse_attention
from zsl_runtime.backends.sessions import OnnxSession
from zsl_train.encoders.fusion import load_image_encoder


def test_int8_graph_of_fused_encoder_tolerates_activation_outliers(tmp_path, calibration_pixels):
    siglip = write_tiny_vision_language_model(tmp_path / "siglip", "siglip", 64)
    clip = write_tiny_vision_language_model(tmp_path / "clip", "clip", 32)
    encoder = load_image_encoder(f"{siglip},{clip}")
    mlp = encoder.members[0].model.blocks[0].mlp
    mlp.fc1.weight[0] *= 1e4  # a channel that is huge in a minority of tokens, and has no effect
    mlp.fc1.bias[0] = -mlp.fc1.weight[0].norm()
    mlp.fc2.weight[:, 0] = 0
    session = OnnxSession(convert_encoder("int8", encoder, calibration_pixels), "The encoder")
    pixels = calibration_pixels[:1]
    actual = torch.from_numpy(session(pixels=pixels.numpy())[0])
    assert torch.cosine_similarity(actual, encoder(pixels)) > 0.999


@pytest.mark.parametrize(("precision", "min_cosine"), [("fp32", 0.99999), ("int8", 0.995)])
def test_graph_of_fused_vits_matches_pytorch(tmp_path, calibration_pixels, precision, min_cosine):
    names = [
        write_tiny_vision_language_model(tmp_path / kind, kind, 64) for kind in ("siglip", "clip")
    ]
    encoder = load_image_encoder(",".join(names))
    session = OnnxSession(convert_encoder(precision, encoder, calibration_pixels), "The encoder")
    pixels = calibration_pixels[:1]
    actual = torch.from_numpy(session(pixels=pixels.numpy())[0])
    assert torch.cosine_similarity(actual, encoder(pixels)) > min_cosine
    assert float(actual.norm()) == pytest.approx(2**0.5)


@pytest.mark.parametrize(("clip_size", "is_traced"), [(64, False), (32, True)])
def test_fp16_graph_casts_first(tmp_path, calibration_pixels, clip_size, is_traced):
    siglip = write_tiny_vision_language_model(tmp_path / "siglip", "siglip", 64)
    clip = write_tiny_vision_language_model(tmp_path / "clip", "clip", clip_size)
    encoder = load_image_encoder(f"{siglip},{clip}")
    pixels = calibration_pixels[:3]
    graph = convert_encoder("fp16", encoder, pixels)
    assert not list_uint8_values(graph)
    graph = fuse_attention(graph)
    assert is_traced or "MultiHeadAttention" in count_op_types(graph)
    actual = torch.from_numpy(OnnxSession(graph, "The encoder")(pixels=pixels.numpy())[0])
    assert torch.cosine_similarity(actual, encoder(pixels)).min() > 0.9999
