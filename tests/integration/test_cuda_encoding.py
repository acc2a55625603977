"""Training's image encoding and fine-tuning on CUDA, against the CPU."""

import os

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from tests.support.training import write_tiny_encoder
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints
from zsl_train.devices import select_device, stack_on_device
from zsl_train.encoders.extraction import encode_images
from zsl_train.encoders.finetuning import FineTuner
from zsl_train.encoders.image import ImageEncoder

if not os.environ.get("ZSL_REQUIRE_GPU"):
    pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

PIXELS = np.random.default_rng(0).integers(256, size=(600, 32, 32, 3), dtype=np.uint8)
REFS = list(map(SampleRef, PIXELS))


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "cache"))
    return ImageEncoder(write_tiny_encoder(tmp_path / "vit"), 32)


def test_stack_on_device_survives_reuse_of_pinned_memory():
    device = select_device("cuda")
    batches = [stack_on_device(list(batch), device) for batch in np.split(PIXELS, 60)]
    np.testing.assert_array_equal(torch.cat(batches).cpu(), PIXELS)


@pytest.mark.parametrize("weight_scale", [1, 1e7], ids=["in range", "overflow"])
def test_cuda_features_match_cpu_and_have_their_own_cache(encoder, weight_scale):
    encoder.model.blocks[0].mlp.fc1.weight *= weight_scale
    expected = encoder(torch.from_numpy(PIXELS))
    fingerprints = compute_fingerprints(REFS)
    actual, _ = encode_images(encoder.to(select_device("cuda")), REFS, fingerprints)
    assert cosine_similarity(torch.from_numpy(actual), expected).min() > 0.9999
    cpu_features, _ = encode_images(encoder.cpu(), REFS, fingerprints)
    np.testing.assert_allclose(cpu_features, expected, atol=2e-5)


@pytest.mark.parametrize("block_count", [1, None])
def test_fine_tuner_on_cuda_gives_encoder_features(encoder, block_count):
    expected = encoder(torch.from_numpy(PIXELS))
    tuner = FineTuner(encoder.to(select_device("cuda")), block_count)
    actual = tuner.encode(tuner.compute_inputs(REFS), np.arange(len(REFS)))
    assert cosine_similarity(actual.cpu(), expected).min() > 0.999
