"""Fitting the softmax temperature, and each mode's confidence and novelty models."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from zsl_runtime.bundle.manifest import REJECT_RATES, Mode, ModeCalibration, ShortListCalibration
from zsl_runtime.classes.logistic import fit_logistic_regression, standardize_terms
from zsl_runtime.decision import THRESHOLD_MARGIN, DecisionFeatures, get_candidate_classes
from zsl_runtime.metrics import compute_weighted_quantiles

_UNLISTED_PRIOR = 0.02  # so that confidence falls for a sample that fits no class
_NOVELTY_QUANTILES = (0.5, 0.98)  # of listed samples; they map to a novelty of 0 and of 1
_MAX_TEMPERATURE_SAMPLES = 1000  # of each fold
_MAX_SAMPLE_LOSS = 20  # so that a few outliers do not flatten all other probabilities


class StackedFold(NamedTuple):
    """The validation samples of one fold, after calibrated stacking.

    Attributes:
        scores: The stacked scores, (samples, classes).
        labels: Each sample's column in `scores`.
        seen: Whether each class is seen.
        weights: Sample weights as in H: equal for seen and unseen, and for each class within.
        ood_novelty: Each sample's transformed OOD score.
    """

    scores: np.ndarray
    labels: np.ndarray
    seen: np.ndarray
    weights: np.ndarray
    ood_novelty: np.ndarray


_CandidateList = tuple[StackedFold, np.ndarray]  # a fold, and the classes to choose among


class _CalibrationSet(NamedTuple):
    """The decision rule's view of validation samples, each under some list of candidates."""

    terms: np.ndarray  # `DecisionFeatures.get_terms`, (samples, 5)
    is_listed: np.ndarray  # whether the true class is a candidate
    is_correct: np.ndarray
    weights: np.ndarray
    ood_novelty: np.ndarray

    def select(self, *, is_listed: bool) -> "_CalibrationSet":
        return _CalibrationSet(*(column[self.is_listed == is_listed] for column in self))


def fit_temperature(folds: Sequence[StackedFold]) -> float:
    """Return the temperature that maximises the softmax likelihood of the stacked scores."""
    relative_scores = []  # minus the true class's score
    weights = []
    for fold in folds:
        subsample = slice(None, None, len(fold.labels) // _MAX_TEMPERATURE_SAMPLES + 1)
        scores = fold.scores[subsample]
        relative_scores.append(scores - np.take_along_axis(scores, fold.labels[subsample, None], 1))
        weights.append(fold.weights[subsample])
    all_scores = np.concatenate([scores.ravel() for scores in relative_scores])
    score_scale = float(np.median(np.abs(all_scores))) + 1e-6

    def compute_loss(log_ratio: float) -> float:
        temperature = score_scale * np.exp(log_ratio)
        return sum(
            float(fold_weights @ logsumexp(scores / temperature, axis=1).clip(max=_MAX_SAMPLE_LOSS))
            for scores, fold_weights in zip(relative_scores, weights, strict=True)
        )

    solution = minimize_scalar(compute_loss, bounds=(-3.5, 3), options={"xatol": 0.02})
    return score_scale * float(np.exp(solution.x))


def fit_mode_calibration(
    folds: Sequence[StackedFold],
    mode: Mode,
    temperature: float,
    background_score: float,
    *,
    has_absolute_scores: bool = False,
) -> ModeCalibration | None:
    """Fit the logistic confidence and novelty models of `mode`, and its novelty thresholds.

    With `has_absolute_scores`, novelty is minus the best score, which a fit to a few held-out
    classes only makes noisier. The result is None if no fold has a sample of a class that `mode`
    chooses among.
    """
    folds = [fold for fold in folds if _is_candidate(fold.seen, mode)[fold.labels].any()]
    if not folds:
        return None
    build_set = partial(
        _build_calibration_set, temperature=temperature, background_score=background_score
    )
    full_lists = [(fold, get_candidate_classes(fold.seen, mode)) for fold in folds]
    listed = build_set(full_lists).select(is_listed=True)
    reduced = build_set(_iter_reduced_lists(full_lists))
    unlisted = reduced.select(is_listed=False)
    unlisted_scale = _UNLISTED_PRIOR * listed.weights.sum() / (unlisted.weights.sum() or 1)
    confidence_model = _fit_linear_model(
        terms=np.vstack([listed.terms, unlisted.terms]),
        targets=np.append(listed.is_correct, unlisted.is_correct),
        weights=np.append(listed.weights, unlisted_scale * unlisted.weights),
    )
    if has_absolute_scores:
        novelty_model = np.array([-1.0, 0, 0, 0, 0, 0])
    else:
        novelty_model = _fit_linear_model(reduced.terms, ~reduced.is_listed, reduced.weights)
    logits = listed.terms @ novelty_model[:-1] + novelty_model[-1]
    median, upper_quantile = compute_weighted_quantiles(logits, listed.weights, _NOVELTY_QUANTILES)
    novelty_model[-1] -= median
    novelty_model /= max(upper_quantile - median, 1e-3)
    thresholds = _compute_thresholds(listed, novelty_model)
    short_list_thresholds = [
        _compute_thresholds(build_set(lists).select(is_listed=True), novelty_model)
        for lists in _iter_short_lists(full_lists)
    ]
    seen_lists = [fold.seen[candidates] for fold, candidates in full_lists]
    seen_count, unseen_count = np.mean([(seen.sum(), (~seen).sum()) for seen in seen_lists], axis=0)
    return ModeCalibration(
        confidence=confidence_model.tolist(),
        novelty=novelty_model.tolist(),
        reject_rates=list(REJECT_RATES),
        thresholds=thresholds.tolist(),
        short_list=ShortListCalibration(
            class_counts=(float(seen_count), float(unseen_count)),
            thresholds=np.max([thresholds, *short_list_thresholds], axis=0).tolist(),
        ),
    )


def _is_candidate(seen: np.ndarray, mode: Mode) -> np.ndarray:
    return np.ones_like(seen) if mode == "gzsl" else seen == (mode == "seen")


def _compute_thresholds(listed: _CalibrationSet, novelty_model: np.ndarray) -> np.ndarray:
    """Return the novelty that each of `REJECT_RATES` of the `listed` samples exceed."""
    novelty = np.maximum(listed.terms @ novelty_model[:-1] + novelty_model[-1], listed.ood_novelty)
    levels = 1 - np.array(REJECT_RATES)
    return compute_weighted_quantiles(novelty, listed.weights, levels) + THRESHOLD_MARGIN


def _iter_reduced_lists(full_lists: Iterable[_CandidateList]) -> Iterator[_CandidateList]:
    """Yield candidates without each half of the held-out classes, which simulate unlisted ones."""
    for fold, candidates in full_lists:
        held_out_classes = np.unique(fold.labels[~fold.seen[fold.labels]])
        if not len(held_out_classes):
            held_out_classes = np.unique(fold.labels)
        for omitted_classes in (held_out_classes[0::2], held_out_classes[1::2]):
            is_omitted = np.isin(candidates, omitted_classes)
            if not is_omitted.all():
                yield fold, candidates[~is_omitted]


def _iter_short_lists(full_lists: Sequence[_CandidateList]) -> Iterator[list[_CandidateList]]:
    """Yield lists of a sample's side alone and of its class alone, for each of the two sides."""
    for is_seen in (True, False):
        side_lists = []
        single_lists = []
        for fold, candidates in full_lists:
            side_classes = candidates[fold.seen[candidates] == is_seen]
            indices = np.flatnonzero(np.isin(fold.labels, side_classes))
            if len(indices):
                side_lists.append((fold, side_classes))
                single_class_fold = StackedFold(
                    scores=fold.scores[indices, fold.labels[indices], None],
                    labels=np.zeros_like(indices),
                    seen=np.array([is_seen]),
                    weights=fold.weights[indices],
                    ood_novelty=fold.ood_novelty[indices],
                )
                single_lists.append((single_class_fold, np.array([0])))
        if side_lists:
            yield side_lists
            yield single_lists


def _build_calibration_set(
    candidate_lists: Iterable[_CandidateList],
    temperature: float,
    background_score: float,
) -> _CalibrationSet:
    """Concatenate the samples of each (fold, candidate classes) pair."""
    subsets = []
    for fold, candidates in candidate_lists:
        features = DecisionFeatures.compute(
            fold.scores[:, candidates], fold.seen[candidates], temperature, background_score
        )
        subsets.append(
            _CalibrationSet(
                terms=features.stack_terms(),
                is_listed=np.isin(fold.labels, candidates),
                is_correct=candidates[features.best_index] == fold.labels,
                weights=fold.weights,
                ood_novelty=fold.ood_novelty,
            )
        )
    return _CalibrationSet._make(map(np.concatenate, zip(*subsets, strict=True)))


def _fit_linear_model(terms: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the logistic regression's slope for each term, followed by its intercept."""
    design, transform = standardize_terms(terms)
    is_intercept = np.arange(design.shape[1]) == terms.shape[1]
    # A mean sample with each target keeps the fit defined when all `targets` are equal.
    return transform @ fit_logistic_regression(
        terms=np.vstack([design, is_intercept, is_intercept]),
        targets=np.append(targets, [1.0, 0.0]),
        weights=np.append(weights / weights.mean(), [1, 1]),
        prior_precision=1.0 - is_intercept,
    )
