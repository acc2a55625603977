"""Matching samples to classes, and skipping unusable images."""

import shutil

import numpy as np
import pytest
import torch

from tests.support.synthetic import list_photos
from zsl_runtime import InputError
from zsl_train import train
from zsl_train.data.loading import DataConfig, build_dataset


def test_dataset_rejects_misspelled_class(synthetic_data):
    features, labels = synthetic_data.train
    labels = np.where(labels == "class 03", "clas 03", labels)
    with pytest.raises(InputError, match="no description of 'clas 03'.*Did you mean 'class 03'"):
        train((features, labels), synthetic_data.classes)
    with pytest.raises(InputError, match="no class 'clas 03'"):
        train(synthetic_data.train, synthetic_data.classes, unseen="class 01,clas 03")


def test_dataset_matches_names_despite_case_spacing_and_unicode_form(synthetic_data):
    classes = {
        name.replace("class", "caf\u00e9"): attributes
        for name, attributes in synthetic_data.classes.items()
    }
    features, labels = synthetic_data.train
    labels = [label.replace("class ", "CAFE\u0301_") for label in labels]
    config = DataConfig(unseen="café01")
    dataset = build_dataset((features, labels), classes, config, device=torch.device("cpu"))
    assert dataset.seen.sum() == 25


def test_dataset_skips_unreadable_and_duplicate_images(
    photo_directory, encoder_name, tmp_path, caplog
):
    directory = shutil.copytree(photo_directory / "train", tmp_path / "train")
    paths = list_photos(directory)
    paths[0].write_bytes(b"")
    shutil.copy(paths[1], paths[1].with_name("copy.jpg"))
    shutil.copy(paths[2], paths[-1].with_name("conflicting.jpg"))
    run = train(directory, photo_directory / "classes.csv", encoder=encoder_name, image_size=64)
    assert len(run.labels) == len(paths) - 2
    assert len(run.unreadable) == 1
    assert "copy.jpg" in caplog.text
    assert "two labels" in caplog.text
