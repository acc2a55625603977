"""The fast forward pass of a frozen encoder."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.training import write_tiny_encoder
from tests.support.vision_language import write_tiny_vision_language_model
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints
from zsl_train.encoders.extraction import encode_images
from zsl_train.encoders.image import ImageEncoder
from zsl_train.encoders.inference import encode_in_fp16


@pytest.mark.parametrize(
    ("architecture", "parts"),
    [("test_vit", 0), ("test_vit", 2), ("test_convnext", 0), ("siglip", 0), ("clip", 0)],
)
def test_encode_images_matches_forward_pass(tmp_path, monkeypatch, architecture, parts):
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "cache"))
    is_timm = architecture.startswith("test_")
    write_model = write_tiny_encoder if is_timm else write_tiny_vision_language_model
    encoder = ImageEncoder(write_model(tmp_path / "model", architecture), 32, parts)
    key, thread_count = encoder.compute_key(), torch.get_num_threads()
    pixels = np.random.default_rng(0).integers(256, size=(19, 32, 32, 3), dtype=np.uint8)
    refs = [SampleRef(tmp_path / "missing.png"), *map(SampleRef, pixels)]
    features, errors = encode_images(encoder, refs, compute_fingerprints(refs))
    assert list(errors) == [0]
    np.testing.assert_allclose(features[1:], encoder(torch.from_numpy(pixels)), atol=1e-5)
    assert (encoder.compute_key(), torch.get_num_threads()) == (key, thread_count)


@torch.no_grad()
def test_encode_in_fp16_repeats_an_overflow_in_fp32():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    inputs = torch.randn(3, 8) * torch.tensor([[1], [1e6], [1]])
    errors = (encode_in_fp16(model, inputs) - model(inputs)).abs().amax(1)
    assert errors[1] < 1e-6
    assert 1e-6 < errors[[0, 2]].min() <= errors.max() < 1e-2
