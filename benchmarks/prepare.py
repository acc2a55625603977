"""Converts downloaded public data to the benchmarks' layout. See `docs/benchmarks.md`.

python -m benchmarks.prepare cub CUB_200_2011 xlsa17/data/CUB
python -m benchmarks.prepare cifar cifar-10-batches-bin
python -m benchmarks.prepare tep TE_process
"""

import csv
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import scipy.io
from PIL import Image

from benchmarks.common import CIFAR_DIRECTORY, CUB_DIRECTORY, TEP_DIRECTORY
from zsl_runtime.readers.arrays import ArrayFile
from zsl_runtime.readers.datasets import Samples
from zsl_train.encoders.extraction import extract_features

MAX_CROP_SIDE = 224  # of a square with the crop's area
CIFAR_RECORD_SIZE = 1 + 3 * 32 * 32  # the label, then the pixels
CIFAR_UNSEEN_CLASSES = ("cat", "truck")
CIFAR_SPLITS = {"train": ("data_batch_1.bin", 300), "test": ("test_batch.bin", 100)}


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _read_lines_by_id(path: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for line in path.read_text().splitlines())


def _write_cub_crops(cub_directory: Path, output_directory: Path) -> None:
    boxes = _read_lines_by_id(cub_directory / "bounding_boxes.txt")
    for image_id, name in _read_lines_by_id(cub_directory / "images.txt").items():
        left, top, width, height = map(float, boxes[image_id].split())
        scale = min(1, MAX_CROP_SIDE / (width * height) ** 0.5)
        image = Image.open(cub_directory / "images" / name).convert("RGB")
        crop = image.crop((left, top, left + width, top + height))
        output_path = output_directory / "images" / name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        crop.resize((round(width * scale), round(height * scale))).save(output_path, quality=85)


def prepare_cub(
    cub_directory: Path,
    xlsa17_directory: Path,
    output_directory: Path = CUB_DIRECTORY,
    *,
    encoder: str | None = None,
) -> None:
    """Write CUB's bounding-box crops, the proposed split, attributes and `encoder`'s features."""
    splits = ArrayFile(xlsa17_directory / "att_splits.mat")
    published = ArrayFile(xlsa17_directory / "res101.mat")
    names = [path.rpartition("images/")[2] for path in published["image_files"]]
    _write_cub_crops(cub_directory, output_directory)

    train_indices = set(splits.get_indices("trainval_loc", len(names)))
    sample_rows = [
        [f"images/{name}", name.split("/")[0], "train" if index in train_indices else "test"]
        for index, name in enumerate(names)
    ]
    _write_csv(output_directory / "samples.csv", ["path", "label", "split"], sample_rows)

    attribute_names = _read_lines_by_id(cub_directory.parent / "attributes.txt").values()
    classes = zip(splits["allclasses_names"], splits["original_att"].T, strict=True)
    class_rows = [[class_name, *values] for class_name, values in classes]
    _write_csv(output_directory / "attributes.csv", ["class", *attribute_names], class_rows)

    (output_directory / "xlsa17").mkdir(exist_ok=True)
    shutil.copy(xlsa17_directory / "att_splits.mat", output_directory / "xlsa17")
    samples = Samples.from_arrays([output_directory / "images" / name for name in names], names)
    features = extract_features(samples, encoder=encoder).features
    scipy.io.savemat(
        output_directory / "xlsa17" / "dinov2s.mat",
        {"features": features.T, "labels": published["labels"]},
    )


def prepare_cifar(batch_directory: Path, output_directory: Path = CIFAR_DIRECTORY) -> None:
    """Write the first images of each CIFAR-10 class as JPEGs; unseen classes only for testing."""
    class_names = (batch_directory / "batches.meta.txt").read_text().split()
    for split, (file_name, count_per_class) in CIFAR_SPLITS.items():
        records = np.fromfile(batch_directory / file_name, np.uint8).reshape(-1, CIFAR_RECORD_SIZE)
        for label, class_name in enumerate(class_names):
            if split == "train" and class_name in CIFAR_UNSEEN_CLASSES:
                continue
            class_directory = output_directory / split / class_name
            class_directory.mkdir(parents=True, exist_ok=True)
            for index, pixels in enumerate(records[records[:, 0] == label][:count_per_class, 1:]):
                image = Image.fromarray(pixels.reshape(3, 32, 32).transpose(1, 2, 0))
                image.save(class_directory / f"{index}.jpg", quality=95)


def prepare_tep(simulation_directory: Path, output_directory: Path = TEP_DIRECTORY) -> None:
    """Write Tennessee Eastman's training rows of faults 1 to 15, normal rows and test runs."""
    measured_columns = [f"xmeas_{number}" for number in range(1, 42)]
    manipulated_columns = [f"xmv_{number}" for number in range(1, 12)]
    rows = [
        [*values, f"fault_{fault}"]
        for fault in range(1, 16)
        for values in np.loadtxt(simulation_directory / f"d{fault:02}.dat")
    ]
    header = [*measured_columns, *manipulated_columns, "label"]
    _write_csv(output_directory / "samples.csv", header, rows)
    normal_rows = np.loadtxt(simulation_directory / "d00.dat").T  # this file alone is transposed
    _write_csv(output_directory / "normal.csv", header, [[*row, "normal"] for row in normal_rows])
    rows = [
        [
            f"d{fault:02}_te",
            number,
            *values,
            f"fault_{fault}" if fault and number > 160 else "normal",
        ]
        for fault in range(19)
        for number, values in enumerate(np.loadtxt(simulation_directory / f"d{fault:02}_te.dat"), 1)
    ]
    _write_csv(output_directory / "test_runs.csv", ["run", "row", *header], rows)


COMMANDS: dict[str, Callable[..., None]] = {
    "cub": prepare_cub,
    "cifar": prepare_cifar,
    "tep": prepare_tep,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*map(Path, sys.argv[2:]))
