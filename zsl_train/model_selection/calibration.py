"""Calibration of the decision rule on the validation predictions of class folds."""

from collections.abc import Sequence

import numpy as np

from zsl_runtime.bundle.manifest import MODES, Calibration
from zsl_runtime.decision import OOD_SCORE_INDEX
from zsl_runtime.metrics import (
    Margins,
    compute_hubness,
    compute_sample_weights,
    compute_weighted_quantiles,
)
from zsl_train.data.purged_folds import discount_missed_rows
from zsl_train.model_selection.confidence import (
    StackedFold,
    fit_mode_calibration,
    fit_temperature,
)
from zsl_train.model_selection.few_shot import fit_few_shot_calibration, list_held_out_classes
from zsl_train.model_selection.fold_evaluation import FoldPredictions

_BACKGROUND_QUANTILE = 0.02  # of the samples' best scores
# The OOD score decides only in its far tail: these quantiles map to a novelty of 0 and of 1.
_OOD_QUANTILES = (0.95, 0.997)
_MIN_OOD_RANGE = 0.05


def _compute_margins_and_gamma(
    predictions: Sequence[FoldPredictions], gamma: float | None
) -> tuple[list[Margins], float]:
    """Return each fold's margins, and γ: 0 for the Bayes gate, else `gamma` or the best one."""
    fold_margins = [
        discount_missed_rows(
            fold.compute_margins(), fold.evaluator.data.dataset, fold.evaluator.data.fold
        )
        for fold in predictions
    ]
    config = predictions[0].head.method.config
    if config.gate == "bayes":
        return fold_margins, 0.0
    if gamma is None:
        gamma = Margins.pool(fold_margins).find_best_gamma(config.unseen_share)
    return fold_margins, gamma


def compute_validation_metrics(
    predictions: Sequence[FoldPredictions], gamma: float | None = None
) -> dict[str, float]:
    """Return the manifest's `validation` metrics at `gamma`, by default the best γ."""
    fold_margins, gamma = _compute_margins_and_gamma(predictions, gamma)
    fold_metrics = [margins.compute_metrics(gamma) for margins in fold_margins]
    fold_hubness = []
    for fold in predictions:
        held_out_classes = list_held_out_classes(fold)
        scores = fold.scores[np.isin(fold.evaluator.labels, held_out_classes)][:, held_out_classes]
        fold_hubness.append(compute_hubness(scores) if scores.size else 0.0)
    return Margins.pool(fold_margins).compute_metrics(gamma) | {
        "ausuc": float(np.mean([metrics["ausuc"] for metrics in fold_metrics])),
        "zsl_deviation": float(np.std([metrics["zsl"] for metrics in fold_metrics])),
        "hubness": float(np.mean(fold_hubness)),
        "folds": len(fold_margins),
        "hidden_classes": len(list_held_out_classes(predictions[0])),
    }


def fit_calibration(
    predictions: Sequence[FoldPredictions], gamma: float | None = None
) -> Calibration:
    """Fit γ (unless `gamma` is given), confidence, novelty and the few-shot weights."""
    config = predictions[0].head.method.config
    fold_margins, gamma = _compute_margins_and_gamma(predictions, gamma)
    gamma = float(gamma)
    fold_weights = []
    seen_to_unseen_rates = []
    for fold, margins in zip(predictions, fold_margins, strict=True):
        labels = fold.evaluator.labels
        is_seen = fold.evaluator.seen[labels]
        seen_weights = compute_sample_weights(labels, is_seen)
        fold_weights.append(seen_weights + compute_sample_weights(labels, ~is_seen))
        seen_to_unseen_rates.append(seen_weights @ (margins.margin <= gamma))
    weights = np.concatenate(fold_weights)
    ood_scores = np.concatenate([fold.signals[:, OOD_SCORE_INDEX] for fold in predictions])
    ood_low, ood_high = compute_weighted_quantiles(ood_scores, weights, _OOD_QUANTILES)
    ood_slope = 1 / max(ood_high - ood_low, _MIN_OOD_RANGE)
    stacked_folds = [
        StackedFold(
            scores=fold.stack_scores(gamma),
            labels=fold.evaluator.labels,
            seen=fold.evaluator.seen,
            weights=sample_weights,
            ood_novelty=ood_slope * (fold.signals[:, OOD_SCORE_INDEX] - ood_low),
        )
        for fold, sample_weights in zip(predictions, fold_weights, strict=True)
    ]
    best_scores = np.concatenate([fold.scores.max(1) for fold in stacked_folds])
    background_score = float(compute_weighted_quantiles(best_scores, weights, _BACKGROUND_QUANTILE))
    temperature = fit_temperature(stacked_folds)
    fitted_modes = {
        mode: fit_mode_calibration(
            stacked_folds,
            mode,
            temperature,
            background_score,
            has_absolute_scores=predictions[0].head.method.has_absolute_scores,
        )
        for mode in MODES
    }
    assert fitted_modes["gzsl"]  # every validation sample is of a candidate class
    modes = {mode: fitted_modes[mode] or fitted_modes["gzsl"] for mode in MODES}
    return Calibration(
        gate=config.gate,
        gamma=gamma,
        temperature=temperature,
        background_score=background_score,
        ood_transform=(float(ood_slope), float(-ood_slope * ood_low)),
        modes=modes,
        reject_rate=config.reject_rate,
        few_shot=fit_few_shot_calibration(predictions, gamma),
        seen_to_unseen_rate=float(np.clip(np.mean(seen_to_unseen_rates), 0, 1)),
        novelty_gamma=gamma,
    )
