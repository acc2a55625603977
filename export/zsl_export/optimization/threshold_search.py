"""The search for the threshold at which the fewest images get a cascade's fine stage."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from zsl_export.optimization.accuracy_check import AccuracyCheck, CandidatePredictions
from zsl_export.optimization.accuracy_drop import AccuracyDrop
from zsl_runtime.decision import compute_top_margin
from zsl_train.model_selection.fold_evaluation import FoldPredictions

_TOP_SCORE_WEIGHTS = (0.2, 0.0)  # for some methods, a low top score shows poor coarse features
# With a whole fine stage, two or three disagreements set the threshold, and new images have others.
_SAFETY_FACTOR = 1.25


class CascadeThreshold(NamedTuple):
    """A threshold, and the predictions that a cascade makes with it."""

    fine_fraction: float
    top_score_weight: float
    min_margin: float
    predictions: CandidatePredictions
    drop: AccuracyDrop


def _merge_stages(
    coarse: FoldPredictions, fine: FoldPredictions, is_refined: np.ndarray
) -> FoldPredictions:
    mask = is_refined[:, None]
    tensor_mask = torch.from_numpy(mask).to(coarse.embeddings.device)
    return replace(
        coarse,
        embeddings=fine.embeddings.where(tensor_mask, coarse.embeddings),
        signals=np.where(mask, fine.signals, coarse.signals),
        scores=np.where(mask, fine.scores, coarse.scores),
    )


def _apply_threshold(
    coarse: CandidatePredictions,
    fine: CandidatePredictions,
    fold_margins: Sequence[np.ndarray],
    min_margin: float,
    top_score_weight: float,
) -> CandidatePredictions:
    masks = (margins < min_margin for margins in fold_margins)
    folds = list(map(_merge_stages, coarse.folds, fine.folds, masks))
    if coarse.unlabelled is None or fine.unlabelled is None:
        return CandidatePredictions(folds)
    is_refined = compute_top_margin(coarse.unlabelled, top_score_weight) < min_margin
    return CandidatePredictions(
        folds, np.where(is_refined[:, None], fine.unlabelled, coarse.unlabelled)
    )


def search_threshold(
    check: AccuracyCheck,
    coarse: CandidatePredictions,
    fine: CandidatePredictions,
    fine_fractions: Sequence[float],
    *,
    excluded_classes: Collection[int],
    is_fine_whole: bool,
) -> CascadeThreshold:
    """Lower the fine fraction for as long as the drop's upper bound passes `check`.

    Args:
        check: The accuracy check.
        coarse: The coarse stage's predictions.
        fine: The fine stage's predictions.
        fine_fractions: The fractions to try, in descending order.
        excluded_classes: The classes that the stages were distilled on.
        is_fine_whole: The fine stage is the whole int8 encoder. Quantisation alone needs no margin
            for sampling error, so only the predictions that differ from that stage's get one.

    Returns:
        The passing threshold with the lowest fraction or, if none passes, the first one.
    """

    def estimate_drop(predictions: CandidatePredictions) -> AccuracyDrop:
        drop = check.estimate_drop(predictions, excluded_classes)
        if not is_fine_whole:
            return drop
        margin = check.estimate_drop(predictions, excluded_classes, reference=fine).margin
        return AccuracyDrop.create(drop.measured, drop.expected, margin)

    def is_passing(threshold: CascadeThreshold) -> bool:
        return threshold.drop.upper_bound <= check.max_drop

    def search_fractions(weight: float) -> CascadeThreshold:
        margins = [
            compute_top_margin(fold.stack_scores(check.fold_gamma), weight) for fold in coarse.folds
        ]

        def evaluate_fraction(fraction: float) -> CascadeThreshold:
            min_margin = float(np.quantile(np.concatenate(margins), fraction))
            predictions = _apply_threshold(coarse, fine, margins, min_margin, weight)
            drop = estimate_drop(predictions)
            return CascadeThreshold(fraction, weight, min_margin, predictions, drop)

        best = evaluate_fraction(fine_fractions[0])
        for fraction in fine_fractions[1:]:
            if not (is_passing(best) and is_passing(lower := evaluate_fraction(fraction))):
                break
            best = lower
        if is_fine_whole and best.fine_fraction < fine_fractions[0]:
            return evaluate_fraction(min(_SAFETY_FACTOR * best.fine_fraction, fine_fractions[0]))
        return best

    thresholds = map(search_fractions, _TOP_SCORE_WEIGHTS)
    return min(
        thresholds, key=lambda threshold: (not is_passing(threshold), threshold.fine_fraction)
    )
