"""Prediction on each device against PyTorch, and training steps on a GPU (Linux).

Without CUB, it trains on the demo's digits, and times synthetic JPEGs.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import pipeline, training_speed
from benchmarks.common import (
    CUB_ATTRIBUTES,
    CUB_DIRECTORY,
    CUB_SAMPLES,
    WORK_DIRECTORY,
    compute_metrics,
    measure_seconds,
    print_header,
    print_row,
)
from benchmarks.image_jobs import (
    ImageFiles,
    create_data_loader,
    list_crops,
    repeat_paths,
    write_frames,
)
from zsl_export import export
from zsl_runtime import DeviceError, Predictor
from zsl_runtime.backends.diagnostics import diagnose_environment
from zsl_runtime.evaluation.timing import measure_latency
from zsl_runtime.readers.datasets import read_samples
from zsl_runtime.utils.concurrency import count_usable_cores
from zsl_train import Run, train
from zsl_train.data.synthetic import write_digits_dataset

CASES: dict[str, dict[str, Any]] = {  # the arguments of `Predictor`
    "cuda": {"device": "cuda"},
    "cuda, CUDA graphs": {"device": "cuda", "cuda_graphs": True},
    "cuda, CUDA graphs, batch 1": {"device": "cuda", "cuda_graphs": True, "batch_size": 1},
    "cuda, nvimgcodec": {"device": "cuda", "decoder": "nvimgcodec"},
    "tensorrt": {"device": "tensorrt"},
    "tensorrt, nvimgcodec": {"device": "tensorrt", "decoder": "nvimgcodec"},
}
EDGE_CORE_COUNT = 4
BASELINE_BATCH_SIZE = 64
_CROPS_PER_CORE = 1024
_FRAMES_PER_CORE = 128
_LATENCY_SAMPLE_COUNT = 100
_LABEL_SAMPLE_COUNT = 200


class Speed(NamedTuple):
    """Images a second from file to label, and the median milliseconds of one 1080p file."""

    crop_throughput: float
    frame_throughput: float
    latency_ms: float


def _prepare_dataset() -> tuple[Path, Path, Path]:
    """Return the paths of the training samples, the classes and the test samples."""
    if CUB_DIRECTORY.exists():
        return CUB_SAMPLES, CUB_ATTRIBUTES, CUB_SAMPLES
    directory = WORK_DIRECTORY / "digits"
    write_digits_dataset(directory)
    return directory / "train", directory / "classes.csv", directory / "test"


def _set_affinity(cores: Sequence[int]) -> None:
    for thread_id in os.listdir("/proc/self/task"):  # new threads and processes inherit it
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread_id), cores)


@contextmanager
def _limit_cores(core_count: int) -> Iterator[None]:
    all_cores = sorted(os.sched_getaffinity(0))
    torch_thread_count = torch.get_num_threads()
    _set_affinity(all_cores[:core_count])
    torch.set_num_threads(core_count)
    try:
        yield
    finally:
        _set_affinity(all_cores)
        torch.set_num_threads(torch_thread_count)


def _measure_throughput(run_job: Callable[[], object], image_count: int) -> float:
    return image_count / measure_seconds(run_job, repeat_count=2)  # the first pass warms up


@torch.inference_mode()
def _time_baseline(
    model: nn.Module, image_size: int, crops: Sequence[Path], frames: Sequence[Path]
) -> Speed:
    """Time the encoder with a DataLoader. An argmax replaces the head, to its advantage."""
    weight = next(model.parameters())

    def classify(images: Tensor) -> list[int]:
        return model(images.to(weight, non_blocking=True)).argmax(1).tolist()

    def measure_loader(paths: Sequence[Path]) -> float:
        loader = create_data_loader(
            ImageFiles(paths, image_size),
            BASELINE_BATCH_SIZE,
            count_usable_cores(),
            pin_memory=weight.is_cuda,
        )
        return _measure_throughput(lambda: list(map(classify, loader)), len(paths))

    dataset = ImageFiles(frames[:_LATENCY_SAMPLE_COUNT], image_size)
    latencies = []
    for index in range(len(dataset)):
        start_time = time.perf_counter()
        classify(dataset[index][None])
        latencies.append(1000 * (time.perf_counter() - start_time))
    return Speed(measure_loader(crops), measure_loader(frames), float(np.median(latencies)))


def _time_predictor(predictor: Predictor, crops: Sequence[Path], frames: Sequence[Path]) -> Speed:
    return Speed(
        _measure_throughput(partial(predictor.predict_batch, crops), len(crops)),
        _measure_throughput(partial(predictor.predict_batch, frames), len(frames)),
        measure_latency(predictor, frames[:_LATENCY_SAMPLE_COUNT])["latency_median_ms"],
    )


def _load_cases(
    bundle_path: Path, cases: dict[str, dict[str, Any]]
) -> Iterator[tuple[str, Predictor]]:
    """Yield each case that loads, and print a row with the error of any other."""
    for name, options in cases.items():
        try:
            yield name, Predictor(bundle_path, **options)
        except DeviceError as error:
            print_row(name, str(error))


def compare_speed(run: Run, bundle_path: Path, torch_device: str) -> None:
    """Print each case's speed against the baseline's, on the cores of an edge device and on all."""
    assert run.encoder is not None
    encoder = run.encoder.load()
    model = encoder.model.to(torch_device, torch.float16)
    all_crops = list_crops()
    all_frames = write_frames(all_crops)
    for core_count in sorted({min(EDGE_CORE_COUNT, count_usable_cores()), count_usable_cores()}):
        crops = repeat_paths(all_crops, _CROPS_PER_CORE * core_count)
        frames = repeat_paths(all_frames, _FRAMES_PER_CORE * core_count)
        print_header(
            f"On {core_count} cores",
            "Crops a second",
            "1080p JPEGs a second",
            "Latency, ms",
            "Crops, × baseline (target 2)",
            "1080p, × baseline (target 3)",
            "Baseline's latency, × this (target 3)",
        )
        with _limit_cores(core_count):
            baseline = _time_baseline(model, encoder.spec.image_size, crops, frames)
            print_row("PyTorch fp16, DataLoader", *baseline, 1, 1, 1)
            for name, predictor in _load_cases(bundle_path, CASES):
                speed = _time_predictor(predictor, crops, frames)
                print_row(
                    name,
                    *speed,
                    speed.crop_throughput / baseline.crop_throughput,
                    speed.frame_throughput / baseline.frame_throughput,
                    baseline.latency_ms / speed.latency_ms,
                )


def compare_accuracy(plain_path: Path, bundle_path: Path, test_path: Path) -> None:
    """Print each case's H against the plain bundle's, and how often it has the CPU's label."""
    paths = read_samples(test_path, "test").paths
    paths = paths[:: max(1, len(paths) // _LABEL_SAMPLE_COUNT)]
    cpu_labels = Predictor(bundle_path, "cpu").predict_batch(paths).nearest
    plain_h = compute_metrics(Predictor(plain_path, "cuda"), test_path)["h"]
    print_header("Device", "H", "Drop in H (target 1)", "The CPU's label, %")
    print_row("cuda, plain bundle", plain_h, 0, None)
    for name, predictor in _load_cases(bundle_path, CASES | {"openvino": {"device": "openvino"}}):
        h = compute_metrics(predictor, test_path)["h"]
        is_equal = predictor.predict_batch(paths).nearest == cpu_labels
        print_row(name, h, plain_h - h, 100 * is_equal.mean())


def main() -> None:
    """Print the machine, the speed and accuracy of each device, the pipeline, and training."""
    print_header("Component", "State")
    for finding in diagnose_environment():
        print_row(finding.subject, finding.state)
    train_path, classes_path, test_path = _prepare_dataset()
    run = train(train_path, classes_path, device="cuda")
    plain_path = export(run, WORK_DIRECTORY / "gpu-plain.zsl").path
    bundle_path = export(run, WORK_DIRECTORY / "gpu.zsl", optimize="gpu").path
    compare_speed(run, bundle_path, "cuda")
    compare_accuracy(plain_path, bundle_path, test_path)
    pipeline.main()
    if CUB_DIRECTORY.exists():
        training_speed.steps()
