"""A small encoder and its inputs, which need no trained run."""

import numpy as np
import pytest
from PIL import Image

from tests.support.training import write_tiny_encoder
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.encoders.image import ImageEncoder


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    return ImageEncoder(write_tiny_encoder(tmp_path_factory.mktemp("encoder") / "vit"), 64)


@pytest.fixture
def refs(tmp_path):
    """Five distinct images of random pixels."""
    images = np.random.default_rng(0).integers(256, size=(5, 64, 128, 3), dtype=np.uint8)
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for pixels, path in zip(images, paths, strict=True):
        Image.fromarray(pixels).save(path)
    return [SampleRef(path) for path in paths]
