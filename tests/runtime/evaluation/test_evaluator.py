"""`evaluate` on synthetic rows."""

import numpy as np
import pytest

from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.readers.datasets import Samples


def test_unknown_fraction_follows_reject_rate(table_directory, synthetic_data):
    samples = Samples.from_arrays(*synthetic_data.test)

    def measure_unknown_fraction(reject_rate):
        predictor = Predictor(table_directory / "model.zsl", reject_rate=reject_rate)
        return evaluate(predictor, samples).unknown.mean()

    assert measure_unknown_fraction(0) == 0
    assert measure_unknown_fraction(None) < 0.04
    assert 0.1 < measure_unknown_fraction(0.2) < 0.3


def test_evaluate_separates_training_and_unlisted_samples(predictor, synthetic_data):
    test_rows, test_labels = synthetic_data.test
    train_rows, train_labels = synthetic_data.train
    noise = np.random.default_rng(0).normal(0, 5, (50, 20))
    rows = np.vstack([test_rows, train_rows[:7], noise])
    labels = [*test_labels, *train_labels[:7], *["noise"] * 50]
    metrics = evaluate(predictor, Samples.from_arrays(rows, labels)).to_dict()
    assert metrics["training_samples_left_out"] == 7
    assert metrics["unlisted_samples"] == 50
    assert metrics["rejected_unlisted"] > 95
    assert metrics["novelty_roc_area"] > 0.98
    assert metrics["calibration_error"] < 0.08
    nearest = np.array([prediction.nearest for prediction in predictor.predict_many(test_rows)])
    is_unseen = np.isin(test_labels, synthetic_data.unseen)
    assert metrics["unseen"] == pytest.approx(100 * (nearest == test_labels)[is_unseen].mean())


def test_evaluate_refuses_only_training_samples(predictor, synthetic_data):
    with pytest.raises(InputError, match="trained on all"):
        evaluate(predictor, Samples.from_arrays(*synthetic_data.train))
