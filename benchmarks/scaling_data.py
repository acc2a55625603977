"""The synthetic data of `scaling`. Each function writes to the working directory."""

from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.plant import PLANT_CLASSES, PLANT_UNSEEN, SENSORS, create_samples, simulate_plant
from tests.support.synthetic import write_rows
from tests.support.vision_language import write_color_model

CLASS_COUNT = 60
SEEN_CLASS_COUNT = 50
ATTRIBUTE_COUNT = 24
FEATURE_DIM = 128
LABEL_RANGES = {
    "train": (0, SEEN_CLASS_COUNT),
    "test": (0, CLASS_COUNT),
    "unseen": (SEEN_CLASS_COUNT, CLASS_COUNT),
}
IMAGE_SIZE = 64
GRID_SIZE = 4  # a frame is a mosaic of this many images a side
BOXES = [
    [IMAGE_SIZE * value for value in (column, row, column + 1, row + 1)]
    for row, column in product(range(GRID_SIZE), repeat=2)
]
COLORS = {
    "colour " + "".join(map(str, levels)): [level / 2 for level in levels]
    for levels in product(range(3), repeat=3)
}


def write_features(sample_count: int) -> None:
    """Write `classes.csv`, and `sample_count` feature vectors for each of `LABEL_RANGES`."""
    rng = np.random.default_rng(0)
    attributes = rng.integers(2, size=(CLASS_COUNT, ATTRIBUTE_COUNT))
    header = ["class", *(f"a{index}" for index in range(ATTRIBUTE_COUNT))]
    write_rows("classes.csv", [header, *([f"c{i}", *row] for i, row in enumerate(attributes))])
    class_means = attributes @ rng.normal(size=(ATTRIBUTE_COUNT, FEATURE_DIM))
    class_means += 2 * rng.normal(size=(CLASS_COUNT, FEATURE_DIM))
    for split, (start, stop) in LABEL_RANGES.items():
        labels = rng.integers(start, stop, sample_count)
        features = class_means[labels] + 6 * rng.normal(size=(sample_count, FEATURE_DIM))
        names = [f"c{label}" for label in labels]
        np.savez(f"{split}.npz", features=features.astype(np.float32), labels=names)


def write_sensor_rows(row_count: int) -> None:
    """Write `classes.csv`, and a simulated plant's `train.csv` and `test.csv`."""
    rows = [[name, *values.values()] for name, values in PLANT_CLASSES.items()]
    write_rows("classes.csv", [["class", *PLANT_CLASSES["normal"]], *rows])
    seen_names = [name for name in PLANT_CLASSES if name not in PLANT_UNSEEN]
    for split, names, seed in (("train", seen_names, 0), ("test", list(PLANT_CLASSES), 100)):
        samples = create_samples(simulate_plant, names, row_count // len(names), seed)
        rows = [[*row, label] for row, label in zip(samples.features, samples.labels, strict=True)]
        write_rows(f"{split}.csv", [[*SENSORS, "label"], *rows])


def _write_patches(split: str, names: list[str], image_count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    images = np.empty((image_count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    for index, image in enumerate(images):
        name = names[index % len(names)]
        tint = 30 + 190 * np.array(COLORS[name]) + rng.normal(0, 15, 3)
        image[:] = (tint + rng.normal(0, 10, image.shape)).clip(0, 255)
        Path(split, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(split, name, f"{index}.jpg"))
    return images


def write_images(image_count: int) -> None:
    """Write patches of colour in `train` and `test`, and the test patches as regions of `frames`.

    `../towers` gets a tiny SigLIP that knows the names in `names.txt`.
    """
    if not Path("../towers").exists():
        write_color_model(Path("../towers"), COLORS)
    names = list(COLORS)
    Path("names.txt").write_text("\n".join(names))
    _write_patches("train", [name for name in names if name not in names[1::5]], image_count, 0)
    images = _write_patches("test", names, image_count, 1)
    Path("frames").mkdir()
    rows = [["path", "x_min", "y_min", "x_max", "y_max"]]
    for index, grid in enumerate(images.reshape(-1, GRID_SIZE, GRID_SIZE, *images.shape[1:])):
        path = f"frames/{index}.jpg"
        Image.fromarray(np.vstack([np.hstack(row) for row in grid])).save(path)
        rows += [[path, *box] for box in BOXES]
    write_rows("regions.csv", rows)
