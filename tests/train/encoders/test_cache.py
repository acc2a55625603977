"""The feature cache."""

import shutil

import numpy as np
import pytest
import torch

from tests.support.synthetic import list_photos, write_photos
from zsl_runtime.preprocessing.feature_cache import get_cached_features
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints
from zsl_train.data.loading import DataConfig, build_dataset
from zsl_train.encoders import extraction
from zsl_train.encoders.inference import disable_intra_op_threads


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "cache"))


@disable_intra_op_threads()  # one worker, as the read-ahead grows with their number
def test_cache_survives_interruption_and_moved_files(encoder, tmp_path, monkeypatch):
    photos = write_photos(tmp_path / "photos")
    config = DataConfig(encoder=encoder.spec.name, image_size=64)
    decode_images = extraction.decode_images

    def count_decoded_images(directory, interrupt_after=None):
        decoded_count = 0

        def decode_and_count(refs, preprocessor):
            nonlocal decoded_count
            for image in decode_images(refs, preprocessor):
                if decoded_count == interrupt_after:
                    raise KeyboardInterrupt
                decoded_count += 1
                yield image

        monkeypatch.setattr(extraction, "decode_images", decode_and_count)
        build_dataset(directory, photos / "classes.csv", config, device=torch.device("cpu"))
        return decoded_count

    with pytest.raises(KeyboardInterrupt):
        count_decoded_images(photos / "train", interrupt_after=100)
    committed_count = 64
    remaining_count = len(list_photos(photos / "train")) - committed_count
    assert count_decoded_images(photos / "train") == remaining_count
    assert count_decoded_images(shutil.copytree(photos / "train", tmp_path / "moved")) == 0


def test_cache_separates_crops_of_one_file(encoder, refs):
    boxes = [None, (0, 0, 64, 64), (64, 0, 128, 64)]
    crops = [SampleRef(refs[0].source, box=box) for box in boxes]
    expected = encoder(next(extraction.load_pixel_batches(crops, encoder.preprocessor, 3)))
    assert torch.pdist(expected).min() > 1e-2
    for crop in crops:  # one call each, so that a shared key would be a cache hit
        extraction.encode_images(encoder, [crop], compute_fingerprints([crop]))
    actual, errors = extraction.encode_images(encoder, crops, compute_fingerprints(crops))
    assert not errors
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4)


def test_cache_is_keyed_by_encoder_and_preprocessor():
    def get_feature(encoder_key, image_size, value_on_miss):
        features, _ = get_cached_features(
            encoder_key,
            ImagePreprocessor(image_size),
            fingerprints=np.uint64([7]),
            encode_missing=lambda indices: [(indices[0], np.float32([value_on_miss]))],
            progress_label="Encoding",
        )
        return features.item()

    assert get_feature("first", 64, value_on_miss=1) == 1
    assert get_feature("first", 32, value_on_miss=2) == 2
    assert get_feature("second", 64, value_on_miss=3) == 3
    assert get_feature("first", 64, value_on_miss=4) == 1
    assert get_feature("first", 32, value_on_miss=5) == 2


@pytest.mark.parametrize("fault", ["not-a-directory", "corrupt"])
def test_unusable_cache_is_skipped_with_warning(tmp_path, caplog, fault):
    def get_feature(value_on_miss):
        features, _ = get_cached_features(
            "key",
            ImagePreprocessor(64),
            fingerprints=np.uint64([7]),
            encode_missing=lambda indices: [(indices[0], np.float32([value_on_miss]))],
            progress_label="Encoding",
        )
        return features.item()

    if fault == "corrupt":
        get_feature(value_on_miss=1)
        next(tmp_path.rglob("*.sqlite")).write_bytes(b"corrupt" * 100)
    else:
        (tmp_path / "cache").touch()
    assert get_feature(value_on_miss=2) == 2
    assert "ZSL_CACHE" in caplog.text
