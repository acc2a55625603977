"""The accuracy check: a candidate's features against the float encoder's, on the run's folds."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET
from scipy.special import softmax
from torch import Tensor

from zsl_export.optimization.accuracy_drop import (
    AccuracyDrop,
    BaselinePredictions,
    estimate_accuracy_drop,
    pool_drops,
    predict_near_gamma,
)
from zsl_export.optimization.unlabelled import UnlabelledScorer
from zsl_runtime.bundle.manifest import Calibration
from zsl_runtime.decision import find_best_seen_unseen
from zsl_train.core.head import Head
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.splits import Fold, create_full_fold
from zsl_train.data.statistics import FitData
from zsl_train.methods.prompts import Prompts
from zsl_train.model_selection.calibration import fit_calibration
from zsl_train.model_selection.fold_evaluation import FoldEvaluator, FoldPredictions
from zsl_train.model_selection.small_jobs import transfer_calibration
from zsl_train.run import Run

log = logging.getLogger(__name__)


class CandidatePredictions(NamedTuple):
    """A candidate's predictions on each fold, and its stacked scores of the unlabelled images."""

    folds: list[FoldPredictions]
    unlabelled: np.ndarray | None = None


class AccuracyCheck:
    """Evaluates features. It neither creates nor changes an encoder.

    Args:
        run: An image run.
        dataset: Its training set, with the pretrained encoder's features.
        max_drop: The points of H that a candidate may lose.
        unlabelled_features: The float encoder's features of unlabelled images.
    """

    def __init__(
        self,
        run: Run,
        dataset: TrainingDataset,
        max_drop: float,
        unlabelled_features: Tensor | None = None,
    ) -> None:
        self.run = run
        self.dataset = dataset
        self.max_drop = max_drop
        # A sample has a row for each fold that validates on it.
        self._sample_indices = np.concatenate([fold.validation_indices for fold in run.folds])
        self.validation_indices = np.unique(self._sample_indices)
        self._baselines: dict[frozenset[int], tuple[np.ndarray, BaselinePredictions]] = {}
        self._unlabelled = None
        if unlabelled_features is not None:
            scorer = UnlabelledScorer(run, unlabelled_features)
            if scorer.has_seen_and_unseen:
                self._unlabelled = scorer
            else:
                log.warning(
                    "The unlabelled images do not tighten the accuracy check, because they do "
                    "not show both seen and unseen classes."
                )

    def _create_fit_data(self, features: Tensor, fold: Fold) -> FitData:
        return FitData(replace(self.dataset, features=features), fold, self.run.record.seed)

    def _fit_head(self, data: FitData) -> Head:
        return Head.fit(data, self.run.head.method.refit(data))

    def refit_head(self, features: Tensor) -> Head:
        """Return the run's head, fitted again on all of `features` with the same settings."""
        return self._fit_head(self._create_fit_data(features, create_full_fold(self.dataset)))

    def predict_with_refitted_heads(self, features: Tensor) -> list[FoldPredictions]:
        """Return each fold's predictions with a head that is fitted on `features`."""
        fold_data = (self._create_fit_data(features, fold) for fold in self.run.folds)
        return [
            FoldPredictions.compute(FoldEvaluator(data), self._fit_head(data)) for data in fold_data
        ]

    def predict_with_float_heads(self, fold_features: Sequence[Tensor]) -> list[FoldPredictions]:
        """Return each fold's predictions on its own features, with the float encoder's head."""
        folds = zip(self._float_predictions, self.run.folds, fold_features, strict=True)
        return [
            FoldPredictions.compute(
                baseline.evaluator, baseline.head, features[fold.validation_indices]
            )
            for baseline, fold, features in folds
        ]

    @cached_property
    def _float_predictions(self) -> list[FoldPredictions]:
        run, dataset = self.run, self.dataset
        if not run.fold_heads:
            return self.predict_with_refitted_heads(dataset.features)
        folds = zip(run.folds, run.fold_heads, run.fold_encoder_weights, strict=True)
        return [
            FoldPredictions.compute(
                FoldEvaluator(FitData(dataset, fold, run.record.seed)),
                head.to(dataset.features.device),
                dataset.get_features(fold.validation_indices, encoder_weights),
            )
            for fold, head, encoder_weights in folds
        ]

    @property
    def fold_gamma(self) -> float:
        """The γ of the class folds. In a small job, the final model has another."""
        calibration = self.run.manifest.calibration
        return (
            calibration.gamma if calibration.novelty_gamma is UNSET else calibration.novelty_gamma
        )

    @cached_property
    def _unseen_fraction(self) -> float:
        """The fraction of validation samples that the float encoder predicts as unseen."""
        margins, _ = _compare_seen_unseen(self._float_predictions)
        return float(np.mean(margins <= self.fold_gamma))

    def match_gamma(self, predictions: Sequence[FoldPredictions]) -> float:
        """Return the γ at which the folds predict as many samples unseen as the float encoder's.

        The best γ is the peak of a flat and jagged curve, so choosing it again would add noise.
        """
        margins, _ = _compare_seen_unseen(predictions)
        return float(np.quantile(margins, self._unseen_fraction))

    def recalibrate(
        self, predictions: Sequence[FoldPredictions], refit_features: Tensor | None = None
    ) -> Calibration:
        """Return training's calibration of `predictions`, with γ moved as far as `match_gamma`."""
        calibration, method = self.run.manifest.calibration, self.run.head.method
        if isinstance(method, Prompts):  # its calibration is not fitted
            return calibration
        gamma = self.match_gamma(predictions)
        refitted = fit_calibration(predictions, gamma)
        if calibration.novelty_gamma is UNSET:  # a run of format 1 gives a bundle of format 1
            modes = {
                mode: msgspec.structs.replace(curve, short_list=UNSET)
                for mode, curve in refitted.modes.items()
            }
            return msgspec.structs.replace(refitted, modes=modes, novelty_gamma=UNSET)
        features = self.dataset.features if refit_features is None else refit_features
        data = self._create_fit_data(features, create_full_fold(self.dataset))
        return msgspec.structs.replace(
            transfer_calibration(refitted, data, method),
            gamma=gamma + (calibration.gamma - self.fold_gamma),
        )

    def _predict_classes(self, predictions: Sequence[FoldPredictions]) -> np.ndarray:
        return predict_near_gamma(*_compare_seen_unseen(predictions), self._unseen_fraction)

    @cached_property
    def baseline(self) -> BaselinePredictions:
        """The float encoder's predictions, with a row for each fold and validation sample."""
        calibration = self.run.manifest.calibration
        probabilities, is_unseen = [], []
        for predictions, fold in zip(self._float_predictions, self.run.folds, strict=True):
            logits = predictions.stack_scores(self.fold_gamma) / calibration.temperature
            probabilities.append(np.zeros((len(logits), len(self.dataset.names)), np.float32))
            probabilities[-1][:, fold.classes] = softmax(logits, axis=1)
            is_unseen.append(~predictions.evaluator.seen[predictions.evaluator.labels])
        return BaselinePredictions(
            predicted=self._predict_classes(self._float_predictions),
            probabilities=np.concatenate(probabilities),
            labels=self.run.labels[self._sample_indices],
            sample_indices=self._sample_indices,
            is_unseen=np.concatenate(is_unseen),
        )

    def predict(self, features: Tensor) -> CandidatePredictions:
        """Apply the float encoder's heads to the rows of `TrainingImages.encode_with_graph`."""
        folds = self.predict_with_float_heads([features] * len(self.run.folds))
        if self._unlabelled is None:
            return CandidatePredictions(folds)
        return CandidatePredictions(
            folds, self._unlabelled.stack_scores(features[len(self.run.labels) :])
        )

    def _select_baseline(
        self, excluded_classes: frozenset[int]
    ) -> tuple[np.ndarray, BaselinePredictions]:
        """Return the mask and the baseline of the rows whose class is not in `excluded_classes`."""
        if excluded_classes not in self._baselines:
            mask = ~np.isin(self.baseline.labels, list(excluded_classes))
            columns = (column[mask] for column in self.baseline)
            self._baselines[excluded_classes] = mask, BaselinePredictions(*columns)
        return self._baselines[excluded_classes]

    def estimate_drop(
        self,
        predictions: CandidatePredictions,
        excluded_classes: Collection[int] = (),
        reference: CandidatePredictions | None = None,
    ) -> AccuracyDrop:
        """Return the drop in H from the float encoder, or from `reference`, to `predictions`.

        Args:
            predictions: A candidate's predictions.
            excluded_classes: The candidate's distillation classes, which would bias the drop.
            reference: Another candidate's predictions.
        """
        mask, baseline = self._select_baseline(frozenset(excluded_classes))
        if reference:
            baseline = baseline._replace(predicted=self._predict_classes(reference.folds)[mask])
        drop = estimate_accuracy_drop(
            baseline,
            self._predict_classes(predictions.folds)[mask],
            unseen_class_count=int((~self.dataset.seen).sum()),
        )
        scorer = self._unlabelled
        if scorer is None or predictions.unlabelled is None:
            return drop
        unlabelled_baseline = scorer.baseline
        if reference and reference.unlabelled is not None:
            reference_classes = scorer.predict_classes(reference.unlabelled)
            unlabelled_baseline = unlabelled_baseline._replace(predicted=reference_classes)
        unlabelled_drop = estimate_accuracy_drop(
            unlabelled_baseline,
            scorer.predict_classes(predictions.unlabelled),
            unseen_class_count=None,
        )
        size = unlabelled_baseline.compute_effective_size()
        return pool_drops(drop, unlabelled_drop, size / (size + baseline.compute_effective_size()))


def _compare_seen_unseen(predictions: Sequence[FoldPredictions]) -> tuple[np.ndarray, np.ndarray]:
    """Return `find_best_seen_unseen` of all folds, with the dataset's class indices."""
    all_margins, all_classes = [], []
    for fold in predictions:
        margins, classes = find_best_seen_unseen(fold.stack_scores(), fold.evaluator.seen)
        all_margins.append(margins)
        all_classes.append(fold.evaluator.data.fold.classes[classes])
    return np.concatenate(all_margins), np.concatenate(all_classes)
