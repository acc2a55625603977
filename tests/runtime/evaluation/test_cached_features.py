"""`evaluate` encodes each image once."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.support.synthetic import list_photos
from zsl_runtime import Predictor, evaluate


class CountingEncoder:
    def __init__(self, encoder):
        self.encoder = encoder
        self.batch_size = encoder.batch_size
        self.batch_sizes = []

    def encode(self, values, **options):
        self.batch_sizes.append(len(values))
        return self.encoder.encode(values, **options)


def evaluate_and_count(model_path, directory, **options):
    predictor = Predictor(model_path, "cpu", **options)
    encoder = CountingEncoder(predictor.pipeline.encoder)
    predictor.pipeline = replace(predictor.pipeline, encoder=encoder)
    evaluation = evaluate(predictor, directory)
    image_count = sum(encoder.batch_sizes)
    expected = predictor.predict_batch(evaluation.samples.paths)
    np.testing.assert_array_equal(evaluation.nearest, expected.nearest)
    np.testing.assert_allclose(evaluation.confidence, expected.confidence, atol=1e-4)
    return evaluation, image_count


@pytest.fixture
def test_directory(photo_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "cache"))
    ignored = shutil.ignore_patterns("[1-9].jpg")
    return shutil.copytree(photo_directory / "test", tmp_path / "test", ignore=ignored)


def test_evaluate_encodes_each_image_once_for_each_encoder(photo_directory, test_directory):
    model_path = photo_directory / "model.zsl"
    paths = list_photos(test_directory)
    assert evaluate_and_count(model_path, test_directory)[1] == len(paths)
    assert evaluate_and_count(model_path, test_directory, gamma=0.5)[1] == 0
    assert evaluate_and_count(photo_directory / "fast.zsl", test_directory)[1] == len(paths)

    shutil.copy(list_photos(photo_directory / "test")[1], paths[0])
    paths[3].write_bytes(b"damaged")
    evaluation, image_count = evaluate_and_count(model_path, test_directory)
    assert image_count == 2
    (error,) = evaluation.errors
    assert str(paths[3]) in error


def test_cascade_is_not_cached(cascade_path, test_directory):
    for gamma in (None, 0.5):
        _, image_count = evaluate_and_count(cascade_path, test_directory, gamma=gamma)
        assert image_count == len(list_photos(test_directory))
