"""Helpers that need torch. Run as a module, with a name and a directory, it builds a fixture."""

import sys
from pathlib import Path

import torch

from tests.support.plant import PLANT_CLASSES, PLANT_UNSEEN, SENSORS, create_samples, simulate_plant
from tests.support.synthetic import create_synthetic_data, write_photos, write_rows
from zsl_export import export
from zsl_export.optimization.config import SearchConfig
from zsl_train import train
from zsl_train.data.loading import build_dataset
from zsl_train.data.splits import create_full_fold
from zsl_train.data.statistics import FitData


def create_fit_data(synthetic_data):
    dataset = build_dataset(
        synthetic_data.train, synthetic_data.classes, device=torch.device("cpu")
    )
    return FitData(dataset, create_full_fold(dataset))


def write_tiny_encoder(directory, architecture="test_vit"):
    """Save a timm model with random weights, which needs no download, and return its name."""
    import timm
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    directory.mkdir(parents=True)
    save_for_hf(timm.create_model(architecture), directory, safe_serialization=True)
    return f"local-dir:{directory}"


def build_table_fixture(directory):
    create_synthetic_data().write(directory)
    samples, classes = directory / "samples.csv", directory / "classes.csv"
    export(train(samples, classes, directory / "run", method="prototype"), directory / "model.zsl")


def build_monitor_fixture(directory):
    samples = create_samples(simulate_plant, PLANT_CLASSES, 120)
    rows = [
        [*row, label] for row, label in zip(samples.features.tolist(), samples.labels, strict=True)
    ]
    rows[3][0], rows[-9][4] = "Bad", ""
    paths = [
        write_rows(directory / name, [[*SENSORS, "label"], *part])
        for name, part in [("faults.csv", rows[:-120]), ("normal.csv", rows[-120:])]
    ]
    run = train(paths, PLANT_CLASSES, unseen=PLANT_UNSEEN, window=5, settings={"folds": 7})
    export(run, directory / "model.zsl")


def build_photo_fixture(directory):
    encoder = write_tiny_encoder(directory / "tiny-vit")
    photos = write_photos(directory / "photos")
    run = photos / "run"
    train(photos / "train", photos / "classes.csv", run, encoder=encoder, image_size=64)
    export(run, photos / "model.zsl")
    config = SearchConfig(use_cascade=False)
    export(run, photos / "fast.zsl", optimize="cpu", max_drop=10, search_config=config)
    config = SearchConfig(fine_fractions=(0.3,), min_distillation_size=8)
    export(run, photos / "cascade.zsl", optimize="cpu", max_drop=100, search_config=config)


if __name__ == "__main__":
    builders = {
        "table": build_table_fixture,
        "monitor": build_monitor_fixture,
        "photos": build_photo_fixture,
    }
    builders[sys.argv[1]](Path(sys.argv[2]))
