"""Selection of a method on class folds, which `method="auto"` requests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zsl_runtime.errors import InputError
from zsl_runtime.readers.datasets import Samples
from zsl_train.core.config import parse_settings
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.splits import Fold
from zsl_train.methods import get_method
from zsl_train.methods.sensor import MAX_SENSORS
from zsl_train.model_selection.fold_evaluation import FoldEvaluator, create_fold_evaluators
from zsl_train.model_selection.search import SearchResult, create_method_folds, search_settings

_MIN_CLASSES_TO_FIT_TEXTS = 7


class MethodSelection(NamedTuple):
    """The selected method, its search result, and the evaluators that all candidates shared."""

    method_name: str
    result: SearchResult
    evaluators: list[FoldEvaluator]


def list_candidate_methods(
    method_name: str, samples: Samples, settings: Mapping[str, Any]
) -> list[str]:
    """Return the methods to validate for `method_name`, the default first.

    For "auto", these are the methods that suit `samples` and have every key of `settings`.
    """
    if method_name != "auto":
        return [method_name]
    names = ["signature", "prototype"] if 0 < len(samples.columns) <= MAX_SENSORS else ["prototype"]
    compatible_names = [name for name in names if _has_settings(name, settings)]
    if not compatible_names and "signature" in names and _has_settings("sensor", settings):
        return ["sensor"]
    return compatible_names or names[:1]


def _has_settings(method_name: str, settings: Mapping[str, Any]) -> bool:
    keys = {key.replace("-", "_") for key in settings}
    return keys <= set(get_method(method_name).config_type.__struct_fields__)


def _prefers_prompts(dataset: TrainingDataset, settings: Mapping[str, Any]) -> bool:
    """Return whether too few classes are seen to expect that a fitted map beats the prompts."""
    if dataset.seen.sum() >= _MIN_CLASSES_TO_FIT_TEXTS or dataset.prompt_alignment is None:
        return False
    # A few poor names among the seen classes say little about those of the unseen ones.
    has_useful_prompts = dataset.text_alignment is not None or not dataset.seen.all()
    return has_useful_prompts and _has_settings("prompts", settings)


def select_method(
    dataset: TrainingDataset,
    method_name: str,
    settings: Mapping[str, Any],
    seed: int,
    folds: Sequence[Fold] = (),
) -> MethodSelection:
    """Search each candidate's settings on `folds`, by default those of the first candidate.

    The first candidate is selected unless another exceeds it by more than one standard error.
    """
    results: dict[str, SearchResult] = {}
    evaluators: list[FoldEvaluator] = []
    source_count = len(dataset.sources)
    names = list_candidate_methods(method_name, dataset.samples, settings)
    if method_name == "auto" and _prefers_prompts(dataset, settings):
        names.insert(0, "prompts")
    for name in names:
        method_type = get_method(name)
        config, fixed_keys = parse_settings(method_type.config_type, settings)
        weights = config.source_weights
        if weights and (len(weights) != source_count or not any(weights)):
            raise InputError(f"source_weights needs {source_count} numbers, not all of them 0.")
        if not evaluators:
            fold_count = method_type.get_default_fold_count(config)
            folds = folds or create_method_folds(dataset, fold_count, config, seed)
            evaluators = create_fold_evaluators(dataset, folds, seed)
        results[name] = search_settings(method_type, config, evaluators, fixed_keys)
    default_name = next(iter(results))
    # The folds of a tiny job repeat a few classes, so they are not independent.
    independent_count = 1 if default_name == "prompts" else None
    selected_name = next(
        (
            name
            for name, result in results.items()
            if result.is_better_than(results[default_name], independent_count)
        ),
        default_name,
    )
    return MethodSelection(selected_name, results[selected_name], evaluators)
