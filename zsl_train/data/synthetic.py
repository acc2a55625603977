"""A synthetic image dataset: scikit-learn's digits in four colours, with some pairs unseen."""

import csv
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

README_NAME = "ABOUT-THIS-TOY.txt"
_README_TEXT = """A synthetic dataset written by `zsl demo`.
The digits are the UCI optical digits (Alpaydin and Kaynak), as
scikit-learn ships them; zsl added the colours.

train/       a directory of images for each seen class
test/        the same, for seen and unseen classes
classes.csv  a row for every class: its name, then its attributes
"""
_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_COLORS = {
    "red": (220, 30, 30),
    "green": (20, 160, 40),
    "blue": (30, 60, 230),
    "yellow": (235, 200, 0),
}
_TRAIN_IMAGES_PER_CLASS = 24
_TEST_IMAGES_PER_CLASS = 10
_IMAGE_SIZE = 64
_MAX_INTENSITY = 16  # of a pixel in scikit-learn's digits
_EXAMPLE_COUNT = 3


def write_digits_dataset(directory: Path) -> list[Path]:
    """Write the dataset to `directory`, and return a few test images of unseen classes."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / README_NAME).write_text(_README_TEXT)
    digits = load_digits()
    rng = np.random.default_rng(0)
    bitmaps = [iter(rng.permutation(digits.images[digits.target == digit])) for digit in range(10)]
    rows = [["class", "digit", "colour"]]
    example_paths = []
    for (digit, digit_name), (color_index, color_name) in product(
        enumerate(_DIGITS), enumerate(_COLORS)
    ):
        class_name = f"{color_name} {digit_name}"
        is_unseen = digit < 8 and digit % 4 == color_index
        rows.append([class_name, digit_name, color_name])
        for index in range(_TEST_IMAGES_PER_CLASS + (0 if is_unseen else _TRAIN_IMAGES_PER_CLASS)):
            split = "test" if index < _TEST_IMAGES_PER_CLASS else "train"
            path = directory / split / class_name / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            _render_digit(next(bitmaps[digit]), _COLORS[color_name]).save(path)
            if is_unseen and index == 0:
                example_paths.append(path)
    with (directory / "classes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return example_paths[:_EXAMPLE_COUNT]


def _render_digit(bitmap: np.ndarray, color: tuple[int, int, int]) -> Image.Image:
    """Return an 8×8 `bitmap` in `color` on a white background."""
    alpha = np.pad(bitmap, 1)[:, :, None] / _MAX_INTENSITY
    pixels = (alpha * color + (1 - alpha) * 255).astype(np.uint8)
    return Image.fromarray(pixels).resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC)
