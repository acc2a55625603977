from dataclasses import replace

import numpy as np
import pytest
import torch

from zsl_export.optimization.accuracy_check import AccuracyCheck
from zsl_train import train
from zsl_train.api import fit_run
from zsl_train.data.loading import build_dataset
from zsl_train.data.splits import create_class_folds
from zsl_train.model_selection.search import create_method_folds


def test_baseline_reproduces_validation_of_run(synthetic_data):
    samples = synthetic_data.train
    run = train(samples, synthetic_data.classes, method="prototype")
    dataset = build_dataset(samples, synthetic_data.classes, device=torch.device("cpu"))
    # Only an image run stores its folds, so those of its validation are created again.
    fold_count = int(run.manifest.validation["folds"])
    folds = create_method_folds(dataset, fold_count, run.head.method.config, run.record.seed)
    run = replace(run, folds=folds)
    baseline = AccuracyCheck(run, dataset, max_drop=1).baseline

    assert len(run.folds) > 1
    rows = [(fold, index) for fold in run.folds for index in fold.validation_indices]
    assert baseline.sample_indices.tolist() == [index for _, index in rows]
    assert np.array(dataset.names)[baseline.labels].tolist() == [samples[1][i] for _, i in rows]
    assert baseline.is_unseen.tolist() == [
        run.labels[index] in fold.unseen_classes for fold, index in rows
    ]

    # The columns are the dataset's classes, and no fold contains one that has no samples.
    assert baseline.probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert not baseline.probabilities[:, ~dataset.seen].any()
    predicted = baseline.predicted[:, baseline.predicted.shape[1] // 2]  # at the run's γ
    np.testing.assert_array_equal(predicted, baseline.probabilities.argmax(axis=1))
    is_correct = predicted == baseline.labels
    confidence = baseline.probabilities.max(axis=1)
    assert confidence.mean() == pytest.approx(is_correct.mean(), abs=0.05)

    for metric, mask in (("seen", ~baseline.is_unseen), ("unseen", baseline.is_unseen)):
        labels = np.unique(baseline.labels[mask])
        accuracies = [is_correct[mask & (baseline.labels == label)].mean() for label in labels]
        assert 100 * np.mean(accuracies) == pytest.approx(run.manifest.validation[metric], abs=0.5)


@pytest.mark.parametrize("seen_count", [5, 12])
def test_recalibration_on_float_features_keeps_calibration_of_small_job(synthetic_data, seen_count):
    features, labels = synthetic_data.train
    mask = np.isin(labels, np.unique(labels)[:seen_count])
    samples = features[mask], np.array(labels)[mask].tolist()
    dataset = build_dataset(samples, synthetic_data.classes, device=torch.device("cpu"))
    folds = create_class_folds(dataset, fold_count=5, seed=0, match_final_model=True)
    run = fit_run(dataset, "prototype", {}, seed=0, folds=folds)
    check = AccuracyCheck(replace(run, folds=folds), dataset, max_drop=1)

    actual = check.recalibrate(check.predict(dataset.features).folds)

    expected = run.manifest.calibration
    assert actual.gamma == pytest.approx(expected.gamma, abs=0.02)
    assert actual.ood_transform == pytest.approx(expected.ood_transform, rel=0.1)
    thresholds = actual.modes["gzsl"].thresholds
    assert thresholds == pytest.approx(expected.modes["gzsl"].thresholds, rel=0.1, abs=0.05)
