"""Coordinate search of a method's settings on class folds."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import msgspec
import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.metrics import Margins
from zsl_runtime.utils.progress import track_progress
from zsl_train.core.config import Config, Grid
from zsl_train.core.method import Method
from zsl_train.core.text_prior import add_text_prior, remove_text_prior
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.monitoring import MonitoredDataset
from zsl_train.data.purged_folds import create_purged_folds
from zsl_train.data.splits import SMALL_CLASS_COUNT, Fold, create_class_folds
from zsl_train.model_selection.fold_evaluation import FoldEvaluator, compute_fold_metrics

_PASS_COUNT = 2
_SOURCE_WEIGHTS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0)
_TEXT_WEIGHTS = (0.0, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 4.0)


@dataclass(frozen=True)
class SearchResult:
    """A config, with its fitted method and its validation margins for each fold."""

    config: Config
    methods: list[Method]
    margins: list[Margins]

    @cached_property
    def fold_metrics(self) -> np.ndarray:
        """Each fold's value of the metric that `config.select` names."""
        return compute_fold_metrics(self.margins, self.config.select)

    def is_better_than(self, other: "SearchResult", independent_count: int | None = None) -> bool:
        """Return whether the mean gain in `other`'s metric exceeds one standard error.

        Args:
            other: A result on the same folds.
            independent_count: The number of folds that count as independent; by default all.
        """
        gains = compute_fold_metrics(self.margins, other.config.select) - other.fold_metrics
        deviation = gains.std(ddof=1) if len(gains) > 1 else 0
        standard_error = deviation / np.sqrt(independent_count or len(gains))
        return bool(gains.mean() > standard_error + 1e-9)


def create_method_folds(
    dataset: TrainingDataset, default_fold_count: int, config: Config, seed: int
) -> list[Fold]:
    """Return `config.folds` folds or, if that is None, the predefined fold or a default number."""
    if dataset.seen.sum() < SMALL_CLASS_COUNT:
        default_fold_count *= 3  # with few classes, each fold is noisier and cheaper
    fold_count = config.folds or default_fold_count
    if isinstance(dataset, MonitoredDataset):  # its folds have one class fewer: the normal one
        create_folds = partial(create_class_folds, match_final_model=True, min_class_count=2)
        return create_purged_folds(dataset, fold_count, seed, create_folds)
    return create_class_folds(
        dataset, fold_count, seed, use_predefined_split=config.folds is None, match_final_model=True
    )


def set_text_defaults(config: Config, dataset: TrainingDataset) -> Config:
    """Give each unset key of `TEXT_DEFAULTS` its value, or 0 if the texts are uninformative."""
    if dataset.prompt_alignment is None:
        if given_keys := [key for key in ("text_weight", "text_share") if getattr(config, key, 0)]:
            raise InputError(
                f"{given_keys[0]} needs class names or texts, and an encoder with a text tower."
            )
        return config
    values = {
        key: default if dataset.text_alignment else 0.0
        for key, default in config.TEXT_DEFAULTS.items()
        if getattr(config, key) is msgspec.UNSET or not dataset.text_alignment
    }
    return msgspec.structs.replace(config, **values)


def search_settings(
    method_type: type[Method],
    initial_config: Config,
    evaluators: Sequence[FoldEvaluator],
    fixed_keys: Collection[str],
) -> SearchResult:
    """Search the source weights and each grid of `Config.SEARCH` in turn, in two passes.

    A config replaces the current one only if it gains more than one standard error. The settings
    in `fixed_keys` keep their values in `initial_config`.
    """
    dataset = evaluators[0].data.dataset
    source_count = len(dataset.sources)
    tunes_weights = (
        source_count > 1 and "source_weights" not in fixed_keys and not method_type.iterative
    )
    if tunes_weights:
        weights = (1.0,) * source_count
        initial_config = msgspec.structs.replace(initial_config, source_weights=weights)
    initial_config = set_text_defaults(initial_config, dataset)
    grids = _get_search_grids(initial_config, dataset, fixed_keys)
    evaluated_configs: set[Config] = set()
    best: SearchResult | None = None
    progress = track_progress(None, "Validating")

    def evaluate_config(config: Config) -> SearchResult:
        evaluated_configs.add(config)
        # Only the weight of the prior can change without another fit.
        if best and msgspec.structs.replace(best.config, text_weight=config.text_weight) == config:
            fitted = list(map(remove_text_prior, best.methods))
        else:
            fitted = [method_type.fit(evaluator.data, config) for evaluator in evaluators]
        methods = [
            add_text_prior(method, evaluator.data, config.text_weight or 0)
            for method, evaluator in zip(fitted, evaluators, strict=True)
        ]
        margins = list(map(FoldEvaluator.compute_margins, evaluators, methods))
        progress.update()
        return SearchResult(config, methods, margins)

    with progress:
        best = evaluate_config(initial_config)
        for _ in range(_PASS_COUNT):
            # Weights are relative, so the first source keeps the weight 1.
            for source_index in range(1, source_count if tunes_weights else 0):
                grid = _create_weight_grid(best.config.source_weights, source_index)
                best = _search_grid(best, grid, evaluate_config, evaluated_configs)
            for grid in grids:
                best = _search_grid(best, grid, evaluate_config, evaluated_configs)
    return best


def _search_grid(
    current: SearchResult,
    grid: Grid,
    evaluate_config: Callable[[Config], SearchResult],
    skipped_configs: Collection[Config],
) -> SearchResult:
    """Return the best result in `grid` that is significantly better than `current`, or that."""
    best = current
    for values in product(*grid.values()):
        config = msgspec.structs.replace(current.config, **dict(zip(grid, values, strict=True)))
        if config in skipped_configs:
            continue
        result = evaluate_config(config)
        if result.fold_metrics.mean() > best.fold_metrics.mean() and result.is_better_than(current):
            best = result
    return best


def _create_weight_grid(weights: tuple[float, ...], index: int) -> Grid:
    """Return the grid that varies only `weights[index]`."""
    options = [(*weights[:index], weight, *weights[index + 1 :]) for weight in _SOURCE_WEIGHTS]
    return {"source_weights": options}


def _get_search_grids(
    config: Config, dataset: TrainingDataset, fixed_keys: Collection[str]
) -> list[Grid]:
    """Return the prior's grid and `config.SEARCH`, without fixed keys or those of no effect."""
    has_nonnegative_attributes = any(
        source.kind == "attributes" and min(source.low) >= 0 for source in dataset.sources
    )
    descriptions = dataset.descriptions
    is_binary = dataset.get_or_compute(
        "binary", lambda: bool(((descriptions % 1 == 0) & (descriptions <= 1)).all())
    )
    excluded_keys = set(fixed_keys)
    if is_binary or not has_nonnegative_attributes:
        excluded_keys.add("power")
    if dataset.text_alignment is None:
        excluded_keys |= set(config.TEXT_DEFAULTS)
    prior_grids: list[Grid] = [{"text_weight": _TEXT_WEIGHTS}] if config.TEXT_DEFAULTS else []
    return [
        {key: values for key, values in grid.items() if key not in excluded_keys}
        for grid in prior_grids + config.SEARCH
    ]
