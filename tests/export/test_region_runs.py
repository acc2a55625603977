"""A run whose training samples are regions."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.synthetic import list_photos, write_rows
from zsl_export.optimization.calibration_data import TrainingImages
from zsl_runtime import InputError
from zsl_train import Run, train


def write_mosaics(directory, paths):
    """Write rows of 4 photos as PNG files, and a table of their regions in another order."""
    directory.mkdir()
    rows = []
    mosaic_count = len(paths) // 4
    for index in range(mosaic_count):
        mosaic_paths = paths[index::mosaic_count]
        pixels = np.hstack([np.asarray(Image.open(path)) for path in mosaic_paths])
        Image.fromarray(pixels).save(directory / f"{index}.png")
        for column, path in enumerate(mosaic_paths):
            rows.append([path.parent.name, f"{index}.png", 48 * column, 0, 48 * column + 48, 40])
    header = ["label", "path", "x_min", "y_min", "x_max", "y_max"]
    return write_rows(directory / "boxes.csv", [header, *sorted(rows)])


def test_regions_give_the_features_of_their_photos_and_are_found_again(
    photo_directory, encoder_name, tmp_path
):
    table = write_mosaics(tmp_path / "old", list_photos(photo_directory / "train"))
    classes = photo_directory / "classes.csv"
    train(table, classes, tmp_path / "run", encoder=encoder_name, image_size=64)
    assert json.loads((tmp_path / "run" / "run.json").read_bytes())["format"] == 2
    assert "boxes" not in json.loads((photo_directory / "run" / "run.json").read_bytes())
    run = Run.load(tmp_path / "run")
    device = torch.device("cpu")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(InputError, match="missing or has changed"):
        TrainingImages(run, None, device).select_evenly(1)
    actual = TrainingImages(run, tmp_path / "new" / "boxes.csv", device).dataset
    expected = TrainingImages(Run.load(photo_directory / "run"), None, device).dataset
    assert actual.samples.refs[-1].box == (144, 0, 192, 40)
    assert actual.samples.labels == expected.samples.labels
    distances = (actual.features[:, None] - expected.features).norm(dim=2)
    assert distances.amin(dim=1).max() < 1e-3
