import pytest
import torch

from tests.support.training import write_tiny_encoder
from zsl_train.encoders.image import ImageEncoder


@pytest.fixture
def calibration_pixels():
    torch.manual_seed(0)
    return torch.randint(256, (24, 64, 64, 3), dtype=torch.uint8)


@pytest.fixture(
    params=[
        ("test_vit", 96),
        ("vit_small_patch14_reg4_dinov2", 112),
        ("vit_xsmall_patch16_clip_224", 96),
    ],
    ids=lambda param: param[0],
)
def perturbed_vit(request, tmp_path):
    """A ViT with random biases and scales. Their constant initial values would hide a bug."""
    architecture, image_size = request.param
    encoder = ImageEncoder(write_tiny_encoder(tmp_path / "model", architecture), image_size)
    for weight in encoder.parameters():
        weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return encoder
