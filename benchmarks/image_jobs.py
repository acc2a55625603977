"""The JPEG files and the PyTorch baseline of the pipeline and GPU benchmarks."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.common import CUB_SAMPLES, WORK_DIRECTORY
from zsl_runtime.readers.datasets import read_samples

_FRAME_SIZE = (1920, 1080)
_TILE_SIZE = (240, 180)
_FRAME_COUNT = 32
_CROP_COUNT = 1536  # they fill the frames once


def list_crops() -> list[Path]:
    """Return CUB's crops or, without CUB, synthetic JPEGs of a similar size and detail."""
    if CUB_SAMPLES.exists():
        paths = read_samples(CUB_SAMPLES, "train").paths
        return list(paths[:: len(paths) // _CROP_COUNT][:_CROP_COUNT])
    random = np.random.default_rng(0)
    paths = [WORK_DIRECTORY / f"crop-{index}.jpg" for index in range(64)]
    for path in paths:
        noise = Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8))
        noise.resize(_TILE_SIZE, Image.Resampling.BICUBIC).save(path, quality=90)
    return paths


def write_frames(crops: Sequence[Path]) -> list[Path]:
    """Write 1080p JPEGs at quality 90, each a mosaic of `crops`, so that it has real detail."""
    tile_paths = cycle(crops)
    paths = [WORK_DIRECTORY / f"frame-{index}.jpg" for index in range(_FRAME_COUNT)]
    for path in paths:
        frame = Image.new("RGB", _FRAME_SIZE)
        for top in range(0, frame.height, _TILE_SIZE[1]):
            for left in range(0, frame.width, _TILE_SIZE[0]):
                with Image.open(next(tile_paths)) as tile:
                    frame.paste(tile.convert("RGB").resize(_TILE_SIZE), (left, top))
        frame.save(path, quality=90)
    return paths


def repeat_paths(paths: Sequence[Path], count: int) -> list[Path]:
    """Return `count` paths, cycling through `paths`."""
    return list(islice(cycle(paths), count))


class ImageFiles(Dataset):
    """The usual torchvision preprocessing, with ImageNet's normalisation."""

    def __init__(self, paths: Sequence[Path], image_size: int) -> None:
        self._paths = paths
        self._transform = transforms.Compose(
            [
                transforms.Resize((image_size, image_size), transforms.InterpolationMode.BICUBIC),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Tensor:
        return self._transform(Image.open(self._paths[index]).convert("RGB"))


def create_data_loader(
    dataset: ImageFiles, batch_size: int, worker_count: int, *, pin_memory: bool = False
) -> DataLoader:
    """Return a loader whose workers persist, so that only its first pass starts them."""
    return DataLoader(
        dataset,
        batch_size,
        num_workers=worker_count,
        pin_memory=pin_memory,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
