"""Refitting a loaded bundle's calibration to labelled field samples."""

import numpy as np
import pytest
from msgspec import UNSET
from msgspec.structs import replace

from tests.support.stored_cases import FORMAT_1_DIRECTORY, read_json
from tests.support.synthetic import list_photos
from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.bundle.manifest import MODES, ModeCalibration
from zsl_runtime.readers.datasets import Samples


def draw_field_samples(data, count, seed, noise=1.5):
    """Return rows and labels that are noisier than the training data."""
    random = np.random.default_rng(seed)
    rows, labels = data.test
    indices = random.integers(len(rows), size=count)
    return rows[indices] + random.normal(0, noise, (count, rows.shape[1])), labels[indices]


def compute_metrics(predictor, samples):
    return evaluate(predictor, Samples.from_arrays(*samples)).to_dict()


def test_calibrate_corrects_confidence_and_rejection_after_shift(predictor, synthetic_data):
    test_samples = draw_field_samples(synthetic_data, 2000, seed=1)
    before = compute_metrics(predictor, test_samples)
    report = predictor.calibrate(*draw_field_samples(synthetic_data, 400, seed=0))
    after = compute_metrics(predictor, test_samples)
    assert after["calibration_error"] < min(0.05, before["calibration_error"])
    assert after["rejected_seen"] < 6 < before["rejected_seen"]
    assert report.after["rejected_listed"] < report.before["rejected_listed"]


def test_calibrate_recovers_gamma_that_excludes_unseen_classes(predictor, synthetic_data):
    test_samples = draw_field_samples(synthetic_data, 1000, seed=1, noise=0.3)
    expected_h = compute_metrics(predictor, test_samples)["h"]
    biased = Predictor(predictor.bundle, gamma=predictor.info()["gamma"] - 1000)
    assert compute_metrics(biased, test_samples)["h"] == 0
    biased.calibrate(*draw_field_samples(synthetic_data, 200, seed=0, noise=0.3))
    assert compute_metrics(biased, test_samples)["h"] > expected_h - 3


@pytest.mark.parametrize("seed", range(3))
def test_calibrate_with_20_samples_keeps_metrics(predictor, synthetic_data, seed):
    before = compute_metrics(predictor, synthetic_data.test)
    predictor.calibrate(*draw_field_samples(synthetic_data, 20, seed, noise=0.01))
    after = compute_metrics(predictor, synthetic_data.test)
    assert after["h"] > before["h"] - 2
    assert after["calibration_error"] < before["calibration_error"] + 0.02
    assert after["rejected_seen"] < before["rejected_seen"] + 2


@pytest.mark.parametrize("is_unseen", [False, True])
def test_calibrate_with_one_side_keeps_gamma_and_confidence(
    predictor, synthetic_data, is_unseen, caplog
):
    rows, labels = draw_field_samples(synthetic_data, 400, seed=0, noise=0.01)
    mask = np.isin(labels, synthetic_data.unseen) == is_unseen
    before = predictor.predict_batch(rows)
    report = predictor.calibrate(rows[mask], labels[mask])
    assert report.after["gamma"] == report.before["gamma"]
    assert report.after["novelty_threshold"] >= report.before["novelty_threshold"] - 0.01
    assert predictor.predict_batch(rows).confidence == pytest.approx(before.confidence)
    assert "γ and confidence stay" in caplog.text


def test_calibrate_stores_threshold_that_gives_precision(predictor, synthetic_data, tmp_path):
    predictor.calibrate(*draw_field_samples(synthetic_data, 300, seed=0, noise=1), precision=0.95)
    predictor.save(tmp_path / "model.zsl")
    test_samples = draw_field_samples(synthetic_data, 2000, seed=1, noise=1)
    metrics = compute_metrics(tmp_path / "model.zsl", test_samples)
    assert metrics["precision"] > 94 > metrics["accuracy"]
    assert metrics["coverage"] > 20
    without_threshold = Predictor(tmp_path / "model.zsl", min_confidence=0)
    assert compute_metrics(without_threshold, test_samples)["coverage"] > 90


def test_calibrate_refuses_unreachable_precision_and_changes_nothing(predictor, synthetic_data):
    rows, labels = draw_field_samples(synthetic_data, 100, seed=0)
    initial = predictor.bundle
    with pytest.raises(InputError, match=r"precision of 0\.9 is unreachable"):
        predictor.calibrate(rows, labels[::-1], precision=0.9)
    assert predictor.bundle.manifest == initial.manifest
    assert len(predictor.bundle.fingerprints) == len(initial.fingerprints)


@pytest.mark.parametrize("rate", [0.04, 0.2])
def test_calibrate_meets_false_alarm_rate(predictor, synthetic_data, rate):
    predictor.calibrate(*draw_field_samples(synthetic_data, 1000, seed=0), false_alarm_rate=rate)
    metrics = compute_metrics(predictor, draw_field_samples(synthetic_data, 3000, seed=1))
    assert predictor.info()["reject_rate"] == rate
    assert 100 - metrics["coverage"] == pytest.approx(100 * rate, rel=0.35)


def test_calibrate_creates_novelty_model_if_bundle_has_none(predictor, synthetic_data):
    softmax = ModeCalibration([0, 1, 0, 0, 0, 0], [0] * 6, reject_rates=[0], thresholds=[0])
    calibration = replace(
        predictor.bundle.manifest.calibration,
        modes=dict.fromkeys(MODES, softmax),
        ood_transform=(0, 0),
        reject_rate=0,
    )
    predictor = Predictor(predictor.bundle.replace_manifest(calibration=calibration))
    predictor.calibrate(*draw_field_samples(synthetic_data, 500, seed=0), false_alarm_rate=0.1)
    metrics = compute_metrics(predictor, draw_field_samples(synthetic_data, 2000, seed=1))
    assert metrics["coverage"] == pytest.approx(90, abs=3)


def test_calibrate_reports_skipped_unlisted_and_unreadable(predictor, synthetic_data, caplog):
    rows, labels = (list(array[:30]) for array in synthetic_data.test)
    rows += [rows[0], synthetic_data.train[0][0], synthetic_data.test[0][-1], [np.nan] * 20]
    labels += [labels[0], "class 00", "clas 31", "class 00"]
    report = predictor.calibrate(rows, labels)
    assert (report.sample_count, report.skipped_count, report.unlisted_count) == (31, 2, 1)
    assert len(report.errors) == 1
    assert "Did you mean 'class 31'?" in caplog.text
    assert compute_metrics(predictor, synthetic_data.test)["training_samples_left_out"] == 31
    with pytest.raises(InputError, match="calibrated on all 30"):
        predictor.calibrate(rows[:30], labels[:30])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["class 00"], {}, "2 samples and 1 labels"),
        (["okapi"] * 2, {}, "No sample is of a class"),
        (["class 00"] * 2, {"precision": 95}, "above 0 and below 1"),
        (["class 00"] * 2, {"precision": np.nan}, "above 0 and below 1"),
        (["class 00"] * 2, {"precision": 0.95}, "unreachable"),
        (["class 00"] * 2, {"false_alarm_rate": 5}, "from 0 to 0.5"),
    ],
)
def test_calibrate_refuses_invalid_arguments(predictor, synthetic_data, labels, options, message):
    with pytest.raises(InputError, match=message):
        predictor.calibrate(synthetic_data.test[0][:2], labels, **options)


def test_calibrate_keeps_novelty_of_format_1_bundle():
    predictor = Predictor(FORMAT_1_DIRECTORY / "model.zsl")
    assert predictor.bundle.manifest.calibration.novelty_gamma is UNSET
    rows = np.repeat(read_json(FORMAT_1_DIRECTORY / "expected.json")["rows"], 10, axis=0)
    rows += np.random.default_rng(0).normal(0, 1, rows.shape)
    before = predictor.predict_batch(rows)
    labels = [prediction.nearest for prediction in predictor.predict_many(rows, mode="zsl")]
    labels[::2] = [
        prediction.nearest for prediction in predictor.predict_many(rows[::2], mode="seen")
    ]
    report = predictor.calibrate(rows, labels)
    assert report.after["gamma"] != report.before["gamma"]
    assert predictor.predict_batch(rows).novelty == pytest.approx(before.novelty, abs=1e-3)
    assert predictor.bundle.manifest.required_format == 2


def test_calibrate_reports_every_missing_file(photo_directory, tmp_path):
    paths = [*list_photos(photo_directory / "test")[:2], tmp_path / "a.jpg", tmp_path / "b.jpg"]
    report = Predictor(photo_directory / "model.zsl").calibrate(paths, ["colour 000"] * 4)
    assert (report.sample_count, report.skipped_count, len(report.errors)) == (2, 0, 2)
