"""Regions, tiles and video, on mosaics and clips that are made of grocery photos.

`ZSL_CAMERA_MODEL` names a grocery bundle. By default, DINOv2-S is trained on the class names.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.common import GROCERY_DIRECTORY, WORK_DIRECTORY, print_header, print_row
from zsl_export import export
from zsl_runtime import Prediction, Predictor
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.smoothing import Smoother
from zsl_runtime.readers.boxes import list_tiles, parse_grids
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.readers.sample_ref import Box
from zsl_train import train
from zsl_train.encoders.image import DEFAULT_ENCODER

T = TypeVar("T")

PHOTO_SIDE = 348
MOSAIC_PHOTO_COUNT = 96
TILE_PHOTO_COUNT = 36
# The photos on a side of the mosaic, the most that each is displaced by, and the tiles.
TILE_CASES = [(2, 0, "2x2"), (3, 0, "3x3"), (2, 0, "3x3"), (3, 0.5, "3x3"), (3, 0, "4x4")]
FRAME_RATE = 30
CLIP_SIZE = (1920, 1080)
SPEED_FRAME_COUNT = 60
SCENE_COUNT = 8
SCENE_FRAME_COUNT = 60
# `ru_maxrss` would include the memory of the process that starts the command.
_PEAK_MEMORY_SCRIPT = """
import atexit, pathlib, sys
from zsl_cli.main import main
atexit.register(lambda: sys.stderr.write(pathlib.Path("/proc/self/status").read_text()))
main()
"""


@cache
def load_predictor() -> Predictor:
    """Return the grocery model, on one thread."""
    path = os.environ.get("ZSL_CAMERA_MODEL") or WORK_DIRECTORY / "grocery-dinov2.zsl"
    if not Path(path).exists():
        classes = GROCERY_DIRECTORY / "names.txt"
        export(train(GROCERY_DIRECTORY / "samples.csv", classes, encoder=DEFAULT_ENCODER), path)
    return Predictor(path, "cpu", threads=1)


def draw_photos(count: int) -> Samples:
    """Return random test photos. Each run of up to 81 has distinct classes, where it can."""
    samples = read_samples(GROCERY_DIRECTORY / "samples.csv", "test")
    order = np.random.default_rng(0).permutation(len(samples))
    labels = np.array(samples.labels)[order]
    ranks = [np.count_nonzero(labels[:index] == label) for index, label in enumerate(labels)]
    return samples.take(order[np.argsort(ranks, kind="stable")][:count])


def measure_cpu_seconds(function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function`, and the CPU time of all threads."""
    start_time = time.process_time()
    result = function()
    return result, time.process_time() - start_time


def create_mosaic(
    photos: Sequence[Image.Image], max_shift: float = 0
) -> tuple[Image.Image, list[Box]]:
    """Return a square grid of photos and their boxes. `max_shift` is in sides of a photo."""
    random = np.random.default_rng(0)
    side_count = round(len(photos) ** 0.5)
    cell_side = round(max(max(photo.size) for photo in photos) + max_shift * PHOTO_SIDE)
    mosaic = Image.new("RGB", (side_count * cell_side,) * 2, "gray")
    boxes: list[Box] = []
    for index, photo in enumerate(photos):
        shifts = random.integers(round(max_shift * PHOTO_SIDE) + 1, size=2)
        top, left = (np.array(divmod(index, side_count)) * cell_side + shifts).tolist()
        mosaic.paste(photo, (left, top))
        boxes.append((left, top, left + photo.width, top + photo.height))
    return mosaic, boxes


def compute_agreement(first: Sequence[Prediction], second: Sequence[Prediction]) -> float:
    """Return the percentage of equal labels."""
    pairs = zip(first, second, strict=True)
    return 100 * float(np.mean([left.label == right.label for left, right in pairs]))


def measure_boxes(photo_count: int = MOSAIC_PHOTO_COUNT) -> None:
    """Compare the regions of 4×4 mosaics with the photos alone."""
    predictor = load_predictor()
    paths = draw_photos(photo_count).paths
    predictor.predict(paths[0])
    names = ["alone", "mosaic.png", "mosaic.jpg"]
    results: dict[str, list[Prediction]] = {name: [] for name in names}
    seconds = dict.fromkeys(names, 0.0)
    for start in range(0, len(paths), 16):
        photo_paths = paths[start : start + 16]
        mosaic, boxes = create_mosaic(list(map(Image.open, photo_paths)))
        for name in names:
            function = partial(predictor.predict_batch, photo_paths)
            if name != "alone":
                mosaic.save(WORK_DIRECTORY / name, quality=95, subsampling=0)
                function = partial(predictor.predict_regions, WORK_DIRECTORY / name, boxes)
            predictions, duration = measure_cpu_seconds(function)
            results[name] += predictions
            seconds[name] += duration
    print_header(f"{len(paths)} regions of", "Label of the photo alone, %", "CPU time ÷ photos'")
    for name in names[1:]:
        agreement = compute_agreement(results["alone"], results[name])
        print_row(name, agreement, seconds[name] / seconds["alone"])


def count_found_products(
    photos: Samples, side_count: int, max_shift: float, tiles: str
) -> tuple[set[str], int, int]:
    """Return the products that a tile names, and the counts of absent products and of tiles."""
    found_labels: set[str] = set()
    absent_count = 0
    tile_count = 0
    for start in range(0, len(photos), side_count**2):
        mosaic_photos = photos.take(range(start, start + side_count**2))
        squares = [Image.open(path).resize((PHOTO_SIDE,) * 2) for path in mosaic_photos.paths]
        mosaic, _ = create_mosaic(squares, max_shift)
        boxes = list_tiles(mosaic.size, parse_grids(tiles), overlap=0)
        labels = [item.label for item in load_predictor().predict_regions(mosaic, boxes)]
        found_labels |= set(mosaic_photos.labels).intersection(labels)
        absent_count += sum(label not in (None, *mosaic_photos.labels) for label in labels)
        tile_count += len(labels)
    return found_labels, absent_count, tile_count


def measure_tiles(cases: Sequence[tuple[int, float, str]] = TILE_CASES) -> None:
    """Count the products that tiles find, of those that are recognised alone."""
    photos = draw_photos(TILE_PHOTO_COUNT)
    predictions = zip(load_predictor().predict_many(photos.paths), photos.labels, strict=True)
    recognized = {label for prediction, label in predictions if prediction.label == label}
    print_header("Mosaic", "Tiles", f"Found of {len(recognized)}, %", "Tiles that are wrong, %")
    for side_count, max_shift, tiles in cases:
        found, absent_count, tile_count = count_found_products(photos, side_count, max_shift, tiles)
        name = f"{side_count}×{side_count}" + (", scattered" if max_shift else "")
        found_percentage = 100 * len(found & recognized) / len(recognized)
        print_row(name, tiles, found_percentage, 100 * absent_count / tile_count)


def generate_jittered_frames(
    paths: Sequence[Path], frame_count: int, size: tuple[int, int]
) -> Iterator[Image.Image]:
    """Yield `frame_count` frames of each photo, each with a random crop, roll, blur and gain."""
    random = np.random.default_rng(0)
    for path in paths:
        photo = Image.open(path).convert("RGB")
        for _ in range(frame_count):
            frame = photo.rotate(random.uniform(-6, 6), Image.Resampling.BILINEAR)
            frame = frame.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))
            frame = ImageEnhance.Brightness(frame).enhance(random.uniform(0.8, 1.2))
            margins = random.uniform(0.03, 0.18, 4) * np.tile(photo.size, 2)
            box = (*margins[:2], *(photo.size - margins[2:]))
            yield frame.resize(size, Image.Resampling.BILINEAR, box)


def write_clip(path: Path, frames: Iterator[Image.Image], size: tuple[int, int]) -> Path:
    """Encode `frames` as H.264."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))
    return path


def extract_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield the frames of a clip, with PyAV alone."""
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


def repeat_clip(path: Path, repeat_count: int) -> Path:
    """Write a clip that is `path` several times over, without encoding it again."""
    long_path = path.with_stem(f"{path.stem}-{repeat_count}")
    with av.open(str(long_path), "w") as output:
        stream = None
        for index in range(repeat_count):
            with av.open(str(path)) as source:
                template = source.streams.video[0]
                stream = stream or output.add_stream_from_template(template)
                for packet in filter(lambda packet: packet.size, source.demux(template)):
                    packet.pts += index * template.duration
                    packet.dts += index * template.duration
                    packet.stream = stream
                    output.mux(packet)
    return long_path


def measure_peak_megabytes(*arguments: object) -> float:
    """Return the peak resident memory of `zsl predict`, on Linux."""
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, "-q", "predict", *map(str, arguments)]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    return int(process.stderr.rpartition("VmHWM:")[2].split()[0]) / 1024


@cache
def create_1080p_clip() -> Path:
    """Write a short clip of six products."""
    frames = generate_jittered_frames(draw_photos(6).paths, SPEED_FRAME_COUNT // 6, CLIP_SIZE)
    return write_clip(WORK_DIRECTORY / "1080p.mp4", frames, CLIP_SIZE)


def measure_clip() -> None:
    """Compare a 1080p clip with a plain loop over its frames."""
    predictor = load_predictor()
    path = create_1080p_clip()
    predictor.predict(next(extract_frames(path)))
    loop_seconds = []
    video_seconds = []
    for _ in range(2):
        expected, seconds = measure_cpu_seconds(
            lambda: list(map(predictor.predict, extract_frames(path)))
        )
        loop_seconds.append(seconds)
        actual, seconds = measure_cpu_seconds(lambda: list(predictor.predict_video(path)))
        video_seconds.append(seconds)
    print_header("Label of the extracted frame, %", "Frames a CPU-second", "Plain loop", "Ratio, %")
    print_row(
        compute_agreement(expected, actual),
        len(actual) / min(video_seconds),
        len(actual) / min(loop_seconds),
        100 * min(loop_seconds) / min(video_seconds),
    )


def measure_memory() -> None:
    """Compare the peak memory of `zsl predict` on a short and a long 1080p clip."""
    path = create_1080p_clip()
    load_predictor().save(model_path := WORK_DIRECTORY / "camera.zsl")
    print_header("Frames, with --every 12", "Peak memory, MB")
    for repeat_count in (2, 16):
        arguments = [model_path, repeat_clip(path, repeat_count), "--every=12", "--threads=1"]
        print_row(repeat_count * SPEED_FRAME_COUNT, measure_peak_megabytes(*arguments))


def measure_smoothing() -> None:
    """Count the label changes on a jittered clip of several products."""
    predictor = load_predictor()
    photos = draw_photos(SCENE_COUNT)
    size = (PHOTO_SIDE, PHOTO_SIDE)
    frames = generate_jittered_frames(photos.paths, SCENE_FRAME_COUNT, size)
    path = write_clip(WORK_DIRECTORY / "jittered.mp4", frames, size)
    options = PredictionOptions()
    batches = predictor.batch_files([path])
    results = list(predictor.predict_batches(batches, Smoother(2, options).input_options))
    print_header("--smooth", f"Label changes, with {SCENE_COUNT - 1} true", "Correct frames, %")
    for frame_count in (1, 5, 9, 15, 30):
        smoothed = Smoother(frame_count, options).smooth_all(results, predictor.pipeline)
        labels = [item.label for predictions in smoothed for item in predictions]
        is_correct = np.array(labels) == np.repeat(photos.labels, SCENE_FRAME_COUNT)
        change_count = sum(first != second for first, second in pairwise(labels))
        print_row(frame_count, change_count, 100 * is_correct.mean())


def main() -> None:
    """Run every part."""
    measure_boxes()
    measure_tiles()
    measure_clip()
    measure_memory()
    measure_smoothing()


if __name__ == "__main__":
    main()
