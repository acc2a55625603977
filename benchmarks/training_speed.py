"""Each method's training time beside that of its unoptimised reference version."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import CUB_ARTICLES, CUB_DIRECTORY, measure_seconds, print_header, print_row
from benchmarks.reference_solvers import SOLVERS, evaluate_candidate
from benchmarks.reference_steps import create_gazsl_step, create_gdan_step
from zsl_train.core.config import Config, parse_settings
from zsl_train.core.method import Method
from zsl_train.core.trainer import create_step_function
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.loading import build_dataset
from zsl_train.data.splits import create_full_fold
from zsl_train.data.statistics import FitData
from zsl_train.devices import select_device
from zsl_train.methods import gazsl, gdan, get_method
from zsl_train.model_selection.fold_evaluation import FoldEvaluator, create_fold_evaluators
from zsl_train.model_selection.search import create_method_folds, search_settings

FEATURES_PATH = CUB_DIRECTORY / "xlsa17" / "dinov2s.mat"
SPLITS_PATH = CUB_DIRECTORY / "xlsa17" / "att_splits.mat"
# A reference solver would take hours on all candidates, so its total is extrapolated from a few.
TIMED_CANDIDATE_COUNT = 3
STEP_CASES: list[tuple[str, Path]] = [
    ("gazsl", SPLITS_PATH),
    ("gazsl", CUB_ARTICLES),
    ("gdan", SPLITS_PATH),
]
# Each method's learner type, and the factory of its reference step.
STEP_FACTORIES: dict[str, tuple[Callable[..., Any], Callable[[Any], Callable[[], None]]]] = {
    "gazsl": (gazsl.GazslLearner, create_gazsl_step),
    "gdan": (gdan.GdanLearner, create_gdan_step),
}


@torch.no_grad()
def _time_search(dataset: TrainingDataset, name: str) -> tuple[float, FoldEvaluator, list[Config]]:
    """Return the seconds for the search and the final fit, the first fold and each fit's config."""
    method_type = get_method(name)
    default_config = method_type.config_type()
    fold_count = method_type.get_default_fold_count(default_config)
    folds = create_method_folds(dataset, fold_count, default_config, 0)
    fitted_configs = []

    class RecordingMethod(method_type):  # type: ignore[misc, valid-type]
        @classmethod
        def fit(cls, data: FitData, config: Config) -> Method:
            fitted_configs.append(config)
            return super().fit(data, config)

    def search_and_fit() -> None:
        evaluators = create_fold_evaluators(dataset, folds, 0)
        result = search_settings(RecordingMethod, default_config, evaluators, ())
        RecordingMethod.fit(FitData(dataset, create_full_fold(dataset)), result.config)

    seconds = measure_seconds(search_and_fit)
    return seconds, create_fold_evaluators(dataset, folds, 0)[0], fitted_configs


def _time_step(run_step: Callable[[], object], step_count: int, device: torch.device) -> float:
    """Return the milliseconds for a step, from the fastest of three runs of `step_count` steps."""

    def run_steps() -> None:
        for _ in range(step_count):
            run_step()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return 1000 * measure_seconds(run_steps, repeat_count=3) / step_count


def closed_forms() -> None:
    """Print the time of each closed-form method's search and fit, on 384 and 2,048 features."""
    narrow_dataset = build_dataset(FEATURES_PATH, SPLITS_PATH, device=torch.device("cpu"))
    projection = torch.randn(384, 2048, generator=torch.Generator().manual_seed(0)) / 20
    wide_dataset = replace(narrow_dataset, features=(narrow_dataset.features @ projection).relu())
    print_header("Search and fit", "Features", "Candidates", "zsl, s", "Reference, s", "Speedup")
    for dataset in (narrow_dataset, wide_dataset):
        for name, solver in SOLVERS.items():
            seconds, evaluator, configs = _time_search(dataset, name)
            # The midpoints of equal intervals of the search.
            points = np.linspace(0, len(configs) - 1, 2 * TIMED_CANDIDATE_COUNT + 1, dtype=int)
            durations = [
                measure_seconds(partial(evaluate_candidate, solver, evaluator, configs[index]))
                for index in points[1::2]
            ]
            reference_seconds = np.mean(durations) * len(configs)
            print_row(
                f"`{name}`",
                dataset.features.shape[1],
                len(configs),
                seconds,
                reference_seconds,
                reference_seconds / seconds,
            )


def steps() -> None:
    """Print the time of a GAZSL and a GDAN step, with the default and the paper's settings."""
    device = select_device("auto")
    print_header(f"A training step on {device.type}", "zsl, ms", "Reference, ms", "Speedup")
    for name, classes_path in STEP_CASES:
        dataset = build_dataset(FEATURES_PATH, classes_path, device=device)
        learner_type, create_reference_step = STEP_FACTORIES[name]
        source = "articles" if classes_path.is_dir() else "attributes"
        for preset, settings in (("default", {}), ("paper", {"preset": "paper"})):
            config, _ = parse_settings(get_method(name).config_type, settings)
            learner = learner_type(FitData(dataset, create_full_fold(dataset)), config)
            is_slow = preset == "paper" and name == "gazsl" and device.type == "cpu"
            step_count = 2 if is_slow else 10
            zsl_ms = _time_step(create_step_function(learner), step_count, device)
            reference_ms = _time_step(create_reference_step(learner), step_count, device)
            label = f"`{name}`, {source}, {preset} widths"
            print_row(label, zsl_ms, reference_ms, reference_ms / zsl_ms)


def main() -> None:
    """Run every part."""
    closed_forms()
    steps()
