import json

import numpy as np

from tests.support.commands import run_zsl


def test_cluster_groups_features_from_embed(photo_directory, encoder_name, tmp_path):
    encoder_options = ["--encoder", encoder_name, "--image-size", 64]
    for split in ("train", "test"):
        output_path = tmp_path / f"{split}.npz"
        run_zsl("embed", photo_directory / split, *encoder_options, "--out", output_path)
    with np.load(tmp_path / "train.npz") as arrays:
        assert arrays["features"].shape == (len(arrays["labels"]), 64)
    process = run_zsl("cluster", tmp_path / "train.npz", tmp_path / "test.npz", "--json")
    assert json.loads(process.stdout)["adjusted_rand_index"] > 0.6
