"""Small synthetic data sets in which descriptions predict samples. It imports no torch."""

import csv
import itertools
from dataclasses import dataclass

import numpy as np
from PIL import Image

from zsl_runtime import evaluate


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@dataclass
class SyntheticData:
    """Attributes by class name, and two splits of (features, labels)."""

    classes: dict
    unseen: list
    train: tuple
    test: tuple

    @property
    def columns(self):
        return [f"sensor {index}" for index in range(self.train[0].shape[1])]

    def get_test_rows(self, class_name):
        return self.test[0][self.test[1] == class_name]

    def write(self, directory):
        """Write `classes.csv` and `samples.csv`."""
        attributes = list(next(iter(self.classes.values())))
        rows = [[name, *values.values()] for name, values in self.classes.items()]
        write_rows(directory / "classes.csv", [["class", *attributes], *rows])
        rows = [
            [*map(str, row), label, split]
            for split, (features, labels) in (("train", self.train), ("test", self.test))
            for row, label in zip(features, labels, strict=True)
        ]
        write_rows(directory / "samples.csv", [[*self.columns, "label", "split"], *rows])


def create_synthetic_data(
    seen=26, unseen=6, attributes=8, feature_dim=20, count=24, noise=0.8, class_noise=0.35, seed=0
):
    """Return Gaussian classes whose means are linear in binary attributes, plus `class_noise`."""
    random = np.random.default_rng(seed)
    codes = random.permutation(np.array(list(itertools.product([0, 1], repeat=attributes)))[1:])
    codes = codes[: seen + unseen]
    names = np.array([f"class {index:02}" for index in range(seen + unseen)])
    means = codes @ random.normal(size=(attributes, feature_dim))
    means += class_noise * random.normal(size=means.shape)

    def draw_split(class_count):
        labels = np.repeat(np.arange(class_count), count)
        rows = means[labels] + noise * random.normal(size=(len(labels), feature_dim))
        return rows.astype(np.float32), names[labels]

    classes = {
        name: {f"trait {index}": value for index, value in enumerate(code)}
        for name, code in zip(names.tolist(), codes.tolist(), strict=True)
    }
    return SyntheticData(
        classes, names[seen:].tolist(), draw_split(seen), draw_split(seen + unseen)
    )


def write_photos(directory, count=8):
    """Write noisy patches of colour. A class's attributes are its red, green and blue."""
    random = np.random.default_rng(0)
    rows = [["class", "red", "green", "blue"]]
    for class_index, color in enumerate(itertools.product([0, 0.5, 1], repeat=3)):
        name = "colour " + "".join(str(int(2 * value)) for value in color)
        rows.append([name, *color])
        splits = ["test"] if class_index % 5 == 1 else ["train", "test"]
        for split, index in itertools.product(splits, range(count)):
            tint = 30 + 190 * np.array(color) + random.normal(0, 8, 3)
            pixels = (tint + random.normal(0, 10, (40, 48, 3))).clip(0, 255).astype(np.uint8)
            (directory / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / split / name / f"{index}.jpg")
    write_rows(directory / "classes.csv", rows)
    return directory


def list_photos(directory):
    return sorted(directory.rglob("*.jpg"))


def measure_h(model, photo_directory):
    return evaluate(model, photo_directory / "test").to_dict()["h"]
