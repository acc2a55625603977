"""Fused encoders."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

from tests.support.vision_language import write_tiny_vision_language_model
from zsl_runtime import InputError
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints
from zsl_train.encoders.artifact import EncoderArtifact
from zsl_train.encoders.extraction import encode_images, load_pixel_batches
from zsl_train.encoders.finetuning import FineTuner
from zsl_train.encoders.fusion import Resize, load_image_encoder
from zsl_train.encoders.image import get_public_name


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """A SigLIP model of 32 px, and a CLIP model of 48 px."""
    return [
        write_tiny_vision_language_model(tmp_path_factory.mktemp(model_type), model_type, size)
        for model_type, size in (("siglip", 32), ("clip", 48))
    ]


def test_features_are_normalized_members_concatenated(encoder, names, refs):
    fused = load_image_encoder(f"{encoder.spec.name},{names[0]}")
    first = load_image_encoder(encoder.spec.name)
    (pixels,) = load_pixel_batches(refs, fused.preprocessor, len(refs))
    features = fused(pixels)
    tower = fused.text_tower
    assert fused.feature_dims == (*first.feature_dims, 32)
    assert tower[:3] == (names[0], *first.feature_dims, features.shape[1])
    torch.testing.assert_close(features[:, : tower.start], normalize(first(pixels)))
    torch.testing.assert_close(features[:, tower.start :].norm(dim=1), torch.ones(len(refs)))
    assert fused.license.endswith("mit")


def test_cached_features_equal_forward_pass(names, refs):
    fingerprints = compute_fingerprints(refs)
    encode_images(load_image_encoder(names[0]), refs, fingerprints)  # of other pixels: 32 px
    fused = load_image_encoder(",".join(names))
    actual, _ = encode_images(fused, refs, fingerprints)
    (pixels,) = load_pixel_batches(refs, fused.preprocessor, len(refs))
    np.testing.assert_allclose(actual, fused(pixels), atol=1e-5)


def test_fused_encoder_reuses_members_cache(tmp_path, names, refs):
    members = [names[0], write_tiny_vision_language_model(tmp_path / "other", seed=1)]
    fingerprints = compute_fingerprints(refs)
    expected = [encode_images(load_image_encoder(name), refs, fingerprints)[0] for name in members]
    missing_refs = [SampleRef(tmp_path / "missing.png")] * len(refs)
    fused = load_image_encoder(",".join(members))
    actual, errors = encode_images(fused, missing_refs, fingerprints)
    assert not errors
    np.testing.assert_allclose(actual[:, 32:], normalize(torch.tensor(expected[1])), atol=1e-6)


@pytest.mark.parametrize(("image_size", "expected"), [(None, [32, 48]), (40, [24, 40])])
def test_artifact_restores_member_sizes(names, image_size, expected):
    fused = load_image_encoder(",".join(names), image_size)
    restored = EncoderArtifact(fused.spec, fused.compute_key(), {}, []).load_pretrained()
    assert [member.spec.image_size for member in restored.members] == expected


def test_resize_matches_pillow():
    pixels = np.random.default_rng(0).integers(64, 192, size=(48, 48, 3), dtype=np.uint8)
    expected = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(Resize(48, 32)(torch.tensor(pixels[None]))[0], expected, atol=1.5)


@pytest.mark.parametrize("name", ["resnet18,", "resnet18, resnet18"])
def test_empty_or_repeated_member_is_rejected(name):
    with pytest.raises(InputError, match="empty or a repeated name"):
        load_image_encoder(name)


def test_fine_tuning_is_rejected(names):
    with pytest.raises(InputError, match="cannot be fine-tuned"):
        FineTuner(load_image_encoder(",".join(names)), block_count=1)


def test_directory_with_comma_is_one_encoder(tmp_path):
    name = write_tiny_vision_language_model(tmp_path / "a,b")
    assert load_image_encoder(name).feature_dims == (32,)
    assert get_public_name(name) == "a,b"


def test_public_name_has_no_directories():
    name = "google/siglip2,local-dir:models/a,/opt/b,./c,resnet18"
    assert get_public_name(name) == "google/siglip2,a,b,c,resnet18"
