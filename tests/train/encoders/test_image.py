"""Loading of image encoders."""

import pytest

from tests.support.synthetic import write_photos
from zsl_runtime import ZslError
from zsl_train import train


def test_encoder_load_error_suggests_local_directory(tmp_path):
    photos = write_photos(tmp_path / "photos", count=2)
    with pytest.raises(ZslError, match="(?s)cannot be loaded.*--encoder local-dir:DIR"):
        train(photos / "train", photos / "classes.csv", encoder=f"local-dir:{tmp_path}")
