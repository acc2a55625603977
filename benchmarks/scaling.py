"""Every command and method at two sample counts."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import scaling_data
from benchmarks.common import WORK_DIRECTORY, measure_seconds, print_header, print_row
from benchmarks.first_result import use_cache
from zsl_cli.commands.bench import CLI_CODE
from zsl_export import compare, export
from zsl_runtime import Predictor, evaluate
from zsl_runtime.evaluation.timing import measure_cold_start
from zsl_runtime.readers.datasets import read_samples
from zsl_train import train
from zsl_train.core.trainer import TrainerConfig
from zsl_train.methods import METHODS, get_method

SAMPLE_COUNTS = (3000, 30_000)
IMAGE_COUNTS = (320, 3200)
SHORT_SCHEDULE = {"steps": 100, "validate_every": 100}
FEATURE_METHODS = [name for name in METHODS if name != "prompts"]  # it needs a text tower


class Job(NamedTuple):
    """A command, and the same work through the public API if there is one. Both read files."""

    label: str
    command: str
    call_api: Callable[[], object] | None = None


def _predict(path: str, **options: bool) -> None:
    Predictor("model.zsl").predict_batch(read_samples(path).inputs, **options)


def _predict_regions() -> None:
    predictor = Predictor("model.zsl")
    for path in Path("frames").iterdir():
        predictor.predict_regions(path, scaling_data.BOXES)


def _evaluate(path: str) -> None:
    evaluate("model.zsl", path).to_dict()


def _edit(method_name: str, path: str) -> None:
    """Call a method of `Predictor` that takes samples, and save the result."""
    predictor, samples = Predictor("model.zsl"), read_samples(path)
    arguments = [samples.inputs] if method_name == "adapt" else [samples, samples.labels]
    getattr(predictor, method_name)(*arguments)
    predictor.save("new.zsl")


FEATURE_JOBS = [
    Job(
        "`train`",
        "train train.npz --classes classes.csv --out run",
        lambda: train("train.npz", "classes.csv", "run"),
    ),
    Job("`export`", "export run --out model.zsl", lambda: export("run", "model.zsl")),
    Job("`predict`", "predict model.zsl test.npz --out out.csv", lambda: _predict("test.npz")),
    Job(
        "`predict --explain`",
        "predict model.zsl unseen.npz --explain --out out.csv",
        lambda: _predict("unseen.npz", explain=True),
    ),
    Job("`evaluate`", "evaluate model.zsl test.npz", lambda: _evaluate("test.npz")),
    Job("`evaluate --report`", "evaluate model.zsl test.npz --report report.html"),
    Job(
        "`calibrate`",
        "calibrate model.zsl test.npz --out new.zsl",
        lambda: _edit("calibrate", "test.npz"),
    ),
    Job(
        "`classes add`",
        "classes add model.zsl --examples unseen.npz --out new.zsl",
        lambda: _edit("add_examples", "unseen.npz"),
    ),
    Job("`adapt`", "adapt model.zsl test.npz --out new.zsl", lambda: _edit("adapt", "test.npz")),
    Job("`inspect`", "inspect train.npz --classes classes.csv"),
    Job("`cluster`", "cluster train.npz unseen.npz"),
    Job(
        "`compare`",
        "compare train.npz --classes classes.csv --method prototype,ridge",
        lambda: compare("train.npz", "classes.csv", ["prototype", "ridge"]),
    ),
    Job("`info`", "info model.zsl", lambda: Predictor("model.zsl").info()),
]
WINDOW_JOBS = [
    Job(
        "`train --window 20`",
        "train train.csv --classes classes.csv --window 20 --out run",
        lambda: train("train.csv", "classes.csv", "run", window=20),
    ),
    Job("`predict`", "predict model.zsl test.csv --out out.csv", lambda: _predict("test.csv")),
    Job("`predict --events`", "predict model.zsl test.csv --events"),
    Job("`evaluate`", "evaluate model.zsl test.csv", lambda: _evaluate("test.csv")),
    Job(
        "`calibrate`",
        "calibrate model.zsl test.csv --out new.zsl",
        lambda: _edit("calibrate", "test.csv"),
    ),
]
IMAGE_JOBS = [
    Job(
        "`train`, with the text prior",
        "train train --classes names.txt --encoder ../towers --out run",
        lambda: train("train", "names.txt", "run", encoder="../towers"),
    ),
    Job("`predict`", "predict model.zsl test --out out.csv", lambda: _predict("test")),
    Job("`predict`, regions", "predict model.zsl regions.csv --out out.csv", _predict_regions),
    Job("`evaluate`", "evaluate model.zsl test", lambda: _evaluate("test")),
    Job("`evaluate`, again", "evaluate model.zsl test", lambda: _evaluate("test")),
    Job(
        "`calibrate`", "calibrate model.zsl test --out new.zsl", lambda: _edit("calibrate", "test")
    ),
]


def _measure_job(job: Job) -> list[float | None]:
    """Return the command's seconds and peak megabytes, and the API's seconds."""
    if "model.zsl" in job.command.split()[1:3] and not Path("model.zsl").exists():
        export("run", "model.zsl")
    with use_cache("cli-cache"):
        seconds, peak_megabytes = measure_cold_start(CLI_CODE, *job.command.split())
    with use_cache("api-cache"):
        api_seconds = job.call_api and measure_seconds(job.call_api)
    return [seconds, round(peak_megabytes), api_seconds]


def _print_jobs(
    title: str, jobs: list[Job], write_data: Callable[[int], None], counts: tuple[int, int]
) -> None:
    results = []
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as root:
        for count in counts:
            Path(root, str(count)).mkdir()
            with chdir(Path(root, str(count))):
                write_data(count)
                results.append(list(map(_measure_job, jobs)))
    units = ("CLI s", "MB", "API s")
    print_header(title, *(f"{count:,}, {unit}" for count in counts for unit in units))
    for job, small, large in zip(jobs, *results, strict=True):
        print_row(job.label, *small, *large)


def features() -> None:
    """Print the cost of each command on feature vectors."""
    _print_jobs("Feature vectors", FEATURE_JOBS, scaling_data.write_features, SAMPLE_COUNTS)


def windows() -> None:
    """Print the cost of each command on a fault monitor's rows."""
    _print_jobs("Sensor rows", WINDOW_JOBS, scaling_data.write_sensor_rows, SAMPLE_COUNTS)


def images() -> None:
    """Print the cost of each command on images, with an encoder too small to hide the rest."""
    _print_jobs("Images", IMAGE_JOBS, scaling_data.write_images, IMAGE_COUNTS)


def commands() -> None:
    """Print every command's table. A command runs in a new process, and the API in this one."""
    features()
    windows()
    images()


def methods() -> None:
    """Print each method's training time, with one fold and a short schedule."""
    seconds = np.zeros((len(FEATURE_METHODS), len(SAMPLE_COUNTS)))
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory, chdir(directory):
        for column, count in enumerate(SAMPLE_COUNTS):
            scaling_data.write_features(count)
            seconds[:, column] = [_time_method(method) for method in FEATURE_METHODS]
    print_header("Validate, fit and calibrate", *(f"{count:,}, s" for count in SAMPLE_COUNTS))
    for method, row in zip(FEATURE_METHODS, seconds, strict=True):
        print_row(f"`{method}`", *row)


def _time_method(method: str) -> float:
    settings = {"folds": 1}
    if issubclass(get_method(method).config_type, TrainerConfig):
        settings |= SHORT_SCHEDULE
    return train("train.npz", "classes.csv", method=method, settings=settings).seconds


def main() -> None:
    """Run every part."""
    methods()
    commands()
