"""SigLIP and CLIP image towers, converted to timm."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.vision_language import MEAN, STD, write_tiny_vision_language_model
from zsl_runtime import InputError, ZslError
from zsl_train.encoders.finetuning import FineTuner
from zsl_train.encoders.image import ImageEncoder


def create_pixels(size):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=generator)


@pytest.fixture(scope="module", params=["siglip", "clip"])
def model_name(request, tmp_path_factory):
    # As in siglip-so400m-patch14-384, the native size is no multiple of the patch size.
    return write_tiny_vision_language_model(tmp_path_factory.mktemp("model"), request.param, 36)


def test_features_equal_transformers_image_embeddings(model_name):
    pixels = create_pixels(36)
    images = ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    reference = transformers.AutoModel.from_pretrained(model_name)
    expected = reference.get_image_features(pixel_values=images).pooler_output
    encoder = ImageEncoder(model_name)
    torch.testing.assert_close(encoder(pixels), expected, atol=1e-4, rtol=0)
    assert encoder.feature_dims == (expected.shape[1],)
    assert encoder.text_tower == (model_name, 0, expected.shape[1], pytest.approx(math.exp(4)))
    assert encoder.license == "mit"


def test_text_tower_covers_only_global_features(model_name):
    encoder = ImageEncoder(f"local-dir:{model_name}", 48, parts=2)
    tower = encoder.text_tower
    pixels = create_pixels(48)
    assert tower.name == model_name
    assert encoder.feature_dims == (tower.stop + 4 * 32,)
    expected = ImageEncoder(model_name, 48)(pixels)
    torch.testing.assert_close(encoder(pixels)[:, tower.start : tower.stop], expected)


def test_fine_tuner_starts_from_pretrained_features(model_name, refs):
    encoder = ImageEncoder(model_name)
    tuner = FineTuner(encoder, block_count=1)
    pixels = torch.stack([torch.tensor(encoder.preprocessor.load_pixels(ref)) for ref in refs])
    actual = tuner(torch.tensor(tuner.compute_inputs(refs)))
    assert torch.cosine_similarity(actual, encoder(pixels)).min() > 0.999


@pytest.mark.parametrize("file_format", ["shards", "pickle"])
def test_other_weight_files_give_same_encoder(tmp_path, file_format):
    name = write_tiny_vision_language_model(tmp_path, "clip")
    expected = ImageEncoder(name).compute_key()
    path = Path(name, "model.safetensors")
    if file_format == "shards":
        transformers.AutoModel.from_pretrained(name).save_pretrained(name, max_shard_size="40KB")
    else:
        torch.save(load_file(path), path.with_name("pytorch_model.bin"))
    path.unlink(missing_ok=True)
    assert ImageEncoder(name).compute_key() == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [('{"model_type": "siglip2"}', "NaFlex"), ('{"architecture": "resnet18"}', "local-dir:")],
)
def test_unsupported_model_is_rejected(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match=message):
        ImageEncoder(str(tmp_path))


def test_missing_weights_are_reported(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "siglip"}')
    with pytest.raises(ZslError, match="model.safetensors does not exist"):
        ImageEncoder(str(tmp_path))


def test_image_size_must_be_multiple_of_patch_size(model_name):
    with pytest.raises(InputError, match="multiple of 8"):
        ImageEncoder(model_name, 44)
