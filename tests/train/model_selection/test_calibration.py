"""Calibration of the decision rule."""

import msgspec
import numpy as np
import pytest
import torch

from tests.support.synthetic import create_synthetic_data
from zsl_runtime.bundle.manifest import Calibration
from zsl_train import train
from zsl_train.core.head import Head
from zsl_train.data.loading import DataConfig, build_dataset
from zsl_train.data.splits import Fold
from zsl_train.data.statistics import FitData
from zsl_train.methods.prototype import Prototype
from zsl_train.model_selection.calibration import compute_validation_metrics, fit_calibration
from zsl_train.model_selection.fold_evaluation import FoldEvaluator, FoldPredictions


def test_calibration_favors_seen_classes_for_low_unseen_share():
    data = create_synthetic_data(noise=2)
    balanced = train(data.train, data.classes, settings={"unseen_share": 0.5}).manifest
    mostly_seen = train(data.train, data.classes, settings={"unseen_share": 0.1}).manifest
    assert mostly_seen.calibration.gamma < balanced.calibration.gamma
    assert mostly_seen.validation["seen"] > balanced.validation["seen"]


@torch.no_grad()
@pytest.mark.parametrize("held_out_count", [0, 1, 3])
@pytest.mark.parametrize("distractor_count", [0, 4])
def test_fit_calibration_accepts_any_held_out_and_distractor_counts(
    synthetic_data, held_out_count, distractor_count
):
    dataset = build_dataset(
        synthetic_data.train, synthetic_data.classes, DataConfig(), device=torch.device("cpu")
    )
    seen_classes = np.flatnonzero(dataset.seen)[held_out_count:]
    is_train = np.isin(dataset.labels, seen_classes) & (np.arange(len(dataset.labels)) % 4 > 0)
    distractors = np.flatnonzero(~dataset.seen)[:distractor_count]
    unseen_classes = np.append(distractors, np.arange(held_out_count))
    fold = Fold(np.flatnonzero(is_train), np.flatnonzero(~is_train), seen_classes, unseen_classes)
    data = FitData(dataset, fold, 0)
    head = Head.fit(data, Prototype.fit(data, Prototype.config_type()))
    predictions = [FoldPredictions.compute(FoldEvaluator(data), head)]
    calibration = fit_calibration(predictions, 0.1)
    # JSON has no NaN, so this fails for a value that is not finite.
    assert msgspec.json.decode(msgspec.json.encode(calibration), type=Calibration) == calibration
    assert calibration.gamma == calibration.novelty_gamma == 0.1
    assert (len(calibration.few_shot) > 1) == (held_out_count > 0)
    assert compute_validation_metrics(predictions)["hidden_classes"] == held_out_count
