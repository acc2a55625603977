"""The trainable copy of an encoder."""

import numpy as np
import pytest
import torch

from zsl_train.encoders.extraction import load_pixel_batches
from zsl_train.encoders.finetuning import FineTuner, count_tuned_blocks


@pytest.fixture(params=["last block", "all blocks", "all weights"])
def block_count(request, encoder):
    counts = {"last block": 1, "all blocks": len(encoder.model.blocks), "all weights": None}
    return counts[request.param]


def test_untrained_fine_tuner_gives_encoder_features(encoder, refs, block_count):
    expected = encoder(next(load_pixel_batches(refs, encoder.preprocessor, len(refs))))
    tuner = FineTuner(encoder, block_count)
    indices = np.array([3, 0, 4, 1, 2])
    actual = tuner.encode(tuner.compute_inputs(refs), indices)
    # The tolerance allows for bfloat16, and is too small to confuse two images.
    tolerance = 0.25 * torch.pdist(expected).min()
    assert (actual - expected[indices]).norm(dim=1).max() < tolerance


def test_count_tuned_blocks_inverts_copy_weights(encoder, block_count):
    assert count_tuned_blocks(FineTuner(encoder, block_count).copy_weights()) == block_count


def test_compute_inputs_keeps_tokens_beyond_fp16(encoder, refs):
    tuner = FineTuner(encoder, 1)
    assert tuner.compute_inputs(refs).dtype == np.float16
    tuner.encoder.model.blocks[0].mlp.fc2.bias[0] = 1e5
    assert tuner.compute_inputs(refs)[..., 0] == pytest.approx(1e5, rel=0.01)
