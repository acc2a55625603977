"""The content of an evaluation report: intervals, per-class results, confusions and advice."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zsl_runtime.evaluation.evaluator import Evaluation
from zsl_runtime.inference.explanation import find_differing_terms, get_term_names
from zsl_runtime.utils.names import format_names

_RESAMPLE_COUNT = 200
_MAX_CONFUSIONS = 8
_MAX_EXAMPLES = 3
_MAX_DIFFERING_TERMS = 4
# The limits beyond which advice is given, in percent.
_MIN_CLASS_ACCURACY = 50
_MAX_SEEN_UNSEEN_GAP = 15
_MAX_REJECTED = 10


@dataclass(frozen=True)
class ClassResult:
    """One class's accuracy in percent, and its most frequent wrong prediction, if any."""

    name: str
    seen: bool
    sample_count: int
    accuracy: float
    confused_with: str


@dataclass(frozen=True)
class Confusion:
    """An off-diagonal cell of the confusion matrix.

    Attributes:
        error_count: The samples of the true class that were given the predicted class.
        sample_count: All samples of the true class.
        error_indices: A few of the misclassified samples.
        reference_indices: A few samples that do belong to the predicted class.
        differing_terms: Description terms, each with its value for the true and predicted class.
    """

    true_name: str
    predicted_name: str
    error_count: int
    sample_count: int
    error_indices: list[int]
    reference_indices: list[int]
    differing_terms: list[tuple[str, float, float]]


def compute_bootstrap_intervals(evaluation: Evaluation) -> dict[str, tuple[float, float]]:
    """Return the 95% interval of each accuracy, from a bootstrap that is stratified by class."""
    labels = evaluation.labels
    listed_indices = np.flatnonzero(labels >= 0)
    if not len(listed_indices):
        return {}
    sorted_indices = listed_indices[np.argsort(labels[listed_indices], kind="stable")]
    _, starts, counts = np.unique(labels[sorted_indices], return_index=True, return_counts=True)
    rng = np.random.default_rng(0)
    resampled_values: dict[str, list[float]] = {}
    for _ in range(_RESAMPLE_COUNT):
        indices = sorted_indices[starts.repeat(counts) + rng.integers(counts.repeat(counts))]
        for key, value in evaluation.compute_accuracies(indices).items():
            if value is not None:
                resampled_values.setdefault(key, []).append(value)
    return {
        key: (float(np.percentile(values, 2.5)), float(np.percentile(values, 97.5)))
        for key, values in resampled_values.items()
    }


def compute_class_results(evaluation: Evaluation) -> list[ClassResult]:
    """Return the result of each listed class that has samples, by ascending accuracy."""
    bank = evaluation.pipeline.bank
    results = []
    for label in np.unique(evaluation.labels[evaluation.labels >= 0]):
        predictions = evaluation.nearest[evaluation.labels == label]
        errors = predictions[predictions != label]
        results.append(
            ClassResult(
                name=bank.names[label],
                seen=bool(bank.seen[label]),
                sample_count=len(predictions),
                accuracy=100 * (1 - len(errors) / len(predictions)),
                confused_with=bank.names[np.bincount(errors).argmax()] if len(errors) else "",
            )
        )
    return sorted(results, key=lambda result: result.accuracy)


def find_confusions(evaluation: Evaluation) -> list[Confusion]:
    """Return the most frequent confusions, by descending count."""
    bank = evaluation.pipeline.bank
    sources = evaluation.pipeline.manifest.sources
    labels = evaluation.labels
    predictions = evaluation.nearest
    is_error = (labels >= 0) & (labels != predictions)
    counts = Counter(zip(labels[is_error].tolist(), predictions[is_error].tolist(), strict=True))
    term_names = get_term_names(sources)
    confusions = []
    for (label, prediction), error_count in counts.most_common(_MAX_CONFUSIONS):
        true_entry = bank.classes[label]
        predicted_entry = bank.classes[prediction]
        error_indices = np.flatnonzero((labels == label) & (predictions == prediction))
        term_indices = find_differing_terms(sources, true_entry, predicted_entry)
        differing_terms = [
            (
                term_names[index],
                float(true_entry.description[index]),
                float(predicted_entry.description[index]),
            )
            for index in term_indices[:_MAX_DIFFERING_TERMS]
        ]
        confusions.append(
            Confusion(
                true_name=true_entry.info.name,
                predicted_name=predicted_entry.info.name,
                error_count=error_count,
                sample_count=int((labels == label).sum()),
                error_indices=error_indices[:_MAX_EXAMPLES].tolist(),
                reference_indices=np.flatnonzero(labels == prediction)[:_MAX_EXAMPLES].tolist(),
                differing_terms=differing_terms,
            )
        )
    return confusions


def build_advice(
    metrics: Mapping[str, Any],
    class_results: Sequence[ClassResult],
    confusions: Sequence[Confusion],
) -> list[str]:
    """Return suggestions for `Evaluation.to_dict`'s `metrics`, the most promising first."""
    advice = []
    weak_classes = [result for result in class_results if result.accuracy < _MIN_CLASS_ACCURACY]
    if names := [result.name for result in weak_classes if not result.seen]:
        advice.append(
            f"Add examples of the least accurate unseen classes: {format_names(names, 4)}. One to "
            "five samples of each help most (zsl classes add --examples), as does unlabelled data "
            "(zsl adapt)."
        )
    if confusions and confusions[0].error_count > confusions[0].sample_count / 4:
        advice.append(
            f"Describe how {confusions[0].true_name!r} differs from "
            f"{confusions[0].predicted_name!r}, in terms that some seen classes show too."
        )
    if names := [result.name for result in weak_classes if result.seen]:
        advice.append(
            f"Check the labels of {format_names(names, 4)}, and collect more of their samples."
        )
    gap = 0 if metrics["h"] is None else metrics["seen"] - metrics["unseen"]
    if abs(gap) > _MAX_SEEN_UNSEEN_GAP:
        advice.append(
            f"{'Seen' if gap > 0 else 'Unseen'} classes are {abs(gap):.0f} points more accurate. "
            f"If the others matter more, try a {'higher' if gap > 0 else 'lower'} --gamma, and "
            "measure it on new samples."
        )
    if max(metrics["rejected_seen"] or 0, metrics["rejected_unseen"] or 0) > _MAX_REJECTED:
        advice.append(
            f"Over {_MAX_REJECTED}% of some listed classes' samples are rejected as unknown. Train "
            "on samples that are more like these, or lower --reject-rate."
        )
    if metrics["rejected_unlisted"] is None:
        advice.append(
            "Add samples of a class that is not listed, to measure how well it is rejected."
        )
    return advice
