"""Accuracy regression tests on public data sets. They need ZSL_DATA."""

import pytest

from zsl_export import export
from zsl_runtime import evaluate
from zsl_runtime.readers.datasets import read_samples
from zsl_train import train


def export_and_evaluate(run, samples, output_directory):
    model_path = export(run, output_directory / "model.zsl").path
    return evaluate(model_path, samples).to_dict()


@pytest.mark.parametrize(
    ("method", "min_zsl", "min_h"),
    [("auto", 84, 78), ("sae", 77.5, 70), ("eszsl", 79, 65), ("ridge", 83, 74)],
)
def test_cub_accuracy_with_attributes(data_directory, tmp_path, method, min_zsl, min_h):
    features_path = data_directory / "cub" / "xlsa17" / "dinov2s.mat"
    run = train(features_path, features_path.with_name("att_splits.mat"), method=method)
    metrics = export_and_evaluate(run, features_path, tmp_path)
    assert metrics["zsl"] >= min_zsl
    assert metrics["h"] >= min_h
    assert metrics["samples"] > 4700


def test_cub_accuracy_with_articles(data_directory, tmp_path):
    features_path = data_directory / "cub" / "xlsa17" / "dinov2s.mat"
    run = train(read_samples(features_path, "train"), data_directory / "cub" / "wikipedia")
    metrics = export_and_evaluate(run, read_samples(features_path, "test"), tmp_path)
    assert metrics["zsl"] >= 53


@pytest.mark.parametrize(
    ("unseen_faults", "expected_zsl"),
    [((1, 6, 14), 80.28), ((4, 7, 10), 62.64), ((8, 11, 12), 58.96), ((2, 3, 5), 72.43)],
)
def test_fdat_accuracy_on_tennessee_eastman(data_directory, tmp_path, unseen_faults, expected_zsl):
    samples_path = data_directory / "tep" / "samples.csv"
    run = train(
        samples_path,
        data_directory / "tep" / "attributes.csv",
        method="fdat",
        settings={"rule": "hard"},
        unseen=[f"fault_{number}" for number in unseen_faults],
    )
    metrics = export_and_evaluate(run, samples_path, tmp_path)
    assert metrics["zsl"] == pytest.approx(expected_zsl, abs=0.5)
