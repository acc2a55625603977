"""The γ and the novelty thresholds of the final model, for jobs with few seen classes.

A class fold of a small job has scores on another scale than the final fit. So the class folds give
a rate, the fraction of seen samples that γ may lose to unseen classes. Sample folds, which have the
final fit's classes, give the γ that has this rate. A bounded rate means that both sides are
predicted.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from zsl_runtime.bundle.manifest import Calibration
from zsl_runtime.decision import THRESHOLD_MARGIN, DecisionRule
from zsl_runtime.metrics import Margins
from zsl_train.core.head import Head
from zsl_train.core.method import Method
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.purged_folds import create_purged_folds
from zsl_train.data.splits import (
    SMALL_CLASS_COUNT,
    TINY_CLASS_COUNT,
    create_sample_folds,
)
from zsl_train.data.statistics import FitData
from zsl_train.model_selection.fold_evaluation import FoldEvaluator, FoldPredictions

_SAMPLE_FOLD_COUNT = 5

_MIN_RATE = 0.02
_MAX_RATE = 0.3
_MAX_RATE_OF_THREE_CLASSES = 0.4  # their predicted prototypes lie in a plane
# A few held-out classes do not show how far from the training data a listed class can be.
_TINY_JOB_OOD_WIDENING = 4
_SURROGATE_COUNT = 2
_FIXED_GATES = ("bayes", "softmax")  # no γ, and a γ that holds for one list of classes


def transfer_calibration(calibration: Calibration, data: FitData, method: Method) -> Calibration:
    """Return the class folds' `calibration`, adjusted to `method`, the final fit on `data`."""
    seen_count = len(data.descriptions)
    if seen_count >= SMALL_CLASS_COUNT or method.iterative or calibration.gate in _FIXED_GATES:
        return calibration
    dataset = data.dataset if len(data.unseen_descriptions) else _add_surrogates(data)
    predictions = []
    for fold in create_purged_folds(dataset, _SAMPLE_FOLD_COUNT, data.seed, create_sample_folds):
        fold_data = FitData(dataset, fold, data.seed)
        head = Head.fit(fold_data, method.refit(fold_data))
        predictions.append(FoldPredictions.compute(FoldEvaluator(fold_data), head))
    gamma = _select_gamma(calibration, predictions, method.config.unseen_share)
    widening = _TINY_JOB_OOD_WIDENING if seen_count < TINY_CLASS_COUNT else 1
    slope, intercept = calibration.ood_transform
    ood_transform = (slope / widening, intercept / widening)
    calibration = replace_fields(calibration, gamma=gamma, ood_transform=ood_transform)
    return _raise_thresholds(calibration, predictions)


def _select_gamma(
    calibration: Calibration, predictions: Sequence[FoldPredictions], unseen_share: float
) -> float:
    margins = Margins.pool([fold.compute_margins() for fold in predictions])
    seen_count = predictions[0].evaluator.seen.sum()
    max_rate = 2 * unseen_share * (_MAX_RATE_OF_THREE_CLASSES if seen_count == 3 else _MAX_RATE)
    if seen_count >= TINY_CLASS_COUNT:
        return min(calibration.gamma, float(np.quantile(margins.margin, max_rate)))
    rate = np.clip(calibration.seen_to_unseen_rate, 2 * unseen_share * _MIN_RATE, max_rate)
    return float(np.quantile(margins.margin, rate))


def _raise_thresholds(
    calibration: Calibration, predictions: Sequence[FoldPredictions]
) -> Calibration:
    """Raise each novelty threshold that would reject more of the seen samples than its rate."""
    seen = predictions[0].evaluator.seen
    modes = dict(calibration.modes)
    for mode in ("gzsl", "seen"):
        rule = DecisionRule.create(calibration, seen, np.zeros(len(seen), np.float32), mode)
        novelty = np.concatenate(
            [rule.decide(fold.scores, fold.signals).novelty for fold in predictions]
        )
        curve = modes[mode]
        floor = np.quantile(novelty, 1 - np.array(curve.reject_rates)) + THRESHOLD_MARGIN
        curve = replace_fields(curve, thresholds=np.maximum(curve.thresholds, floor).tolist())
        if short_list := curve.short_list:
            thresholds = np.maximum(short_list.thresholds, floor).tolist()
            curve = replace_fields(
                curve, short_list=replace_fields(short_list, thresholds=thresholds)
            )
        modes[mode] = curve
    return replace_fields(calibration, modes=modes)


def _add_surrogates(data: FitData) -> TrainingDataset:
    """Return the dataset with stand-ins for the unseen classes that will be added later.

    A stand-in takes each column of its description from a random seen class.
    """
    dataset = data.dataset
    class_count, description_dim = data.descriptions.shape
    rng = np.random.default_rng(data.seed)
    donors = torch.from_numpy(rng.integers(class_count, size=(_SURROGATE_COUNT, description_dim)))
    surrogates = data.descriptions.gather(0, donors.to(data.device))
    return replace(
        dataset,
        names=dataset.names + [f"surrogate {index}" for index in range(_SURROGATE_COUNT)],
        descriptions=torch.cat([dataset.descriptions, surrogates]),
    )
