from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.plant import PLANT_CLASSES, create_samples, simulate_motor, simulate_plant
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.monitor_state import MonitorColumns, MonitorState
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.monitoring import MonitorConfig, add_monitor
from zsl_train.data.purged_folds import create_purged_folds

NAMES = list(PLANT_CLASSES)


def create_dataset(samples, names=NAMES, **options):
    dataset = TrainingDataset(
        samples=samples,
        fingerprints=np.zeros(len(samples), np.uint64),
        labels=np.array(list(map(NAMES.index, samples.labels))),
        features=torch.from_numpy(samples.features),
        names=names,
        sources=[],
        descriptions=torch.tensor([[*values.values()] for values in PLANT_CLASSES.values()]),
    )
    return add_monitor(dataset, MonitorConfig(**options))


def measure_alarm_rate(monitor, rows):
    values, _ = MonitorState(monitor).update(rows, {})
    return (MonitorColumns.split(values, monitor).abnormality > 1).mean()


@pytest.mark.parametrize(
    ("window", "rate", "minimum"), [(1, 0.01, 0.003), (1, 0.1, 0.06), (10, 0.05, 0.005)]
)
def test_detector_keeps_its_false_alarm_rate(window, rate, minimum):
    samples = create_samples(simulate_plant, NAMES, 1000)
    monitor = create_dataset(samples, window=window, false_alarm_rate=rate).monitor
    assert minimum < measure_alarm_rate(monitor, simulate_plant("normal", 10_000, 99)) < 1.3 * rate
    assert measure_alarm_rate(monitor, simulate_plant("bd", 200, 99)) > 0.99


def test_detector_finds_a_tone_at_equal_power():
    monitor = create_dataset(
        create_samples(simulate_motor, ["a", "b", "normal"], 2000), window=64
    ).monitor
    assert monitor.spectrum.sensors == [0, 1]  # the third is constant
    assert measure_alarm_rate(monitor, simulate_motor("normal", 3000, 99)) < 0.03
    assert measure_alarm_rate(monitor, simulate_motor("d", 1000, 99)) > 0.9


def test_add_monitor_trains_through_gaps():
    samples = create_samples(simulate_plant, NAMES, 300)
    samples.features[np.random.default_rng(0).random(samples.features.shape) < 0.05] = np.nan
    samples.features[[0, 300, 301, -1]] = np.nan
    dataset = create_dataset(samples, window=5)
    assert dataset.features.isfinite().all()
    assert measure_alarm_rate(dataset.monitor, simulate_plant("normal", 3000, 99)) < 0.03


def test_normal_class_is_recognized_or_named():
    samples = create_samples(simulate_plant, NAMES, 40)
    assert (
        create_dataset(samples, [*NAMES[:-1], "class 0"]).monitor.detector.normal_class == "class 0"
    )
    assert create_dataset(samples, normal_class="B").monitor.detector.normal_class == "b"
    assert create_dataset(samples, normal_class="").monitor.detector is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "--window must be"),
        ({"window": 41}, "time order"),
        ({"window": 10}, "needs 50"),
        ({"false_alarm_rate": 1}, "must be a fraction"),
        ({"false_alarm_rate": 0.01, "normal_class": ""}, "normal operation"),
    ],
)
def test_add_monitor_rejects_unsuitable_options(options, message):
    with pytest.raises(InputError, match=message):
        create_dataset(create_samples(simulate_plant, NAMES, 40), **options)


def test_purged_folds_share_no_reading_and_always_train_on_normal():
    samples = create_samples(simulate_plant, NAMES, 60)
    dataset = create_dataset(replace(samples, groups=samples.labels), window=8)
    for fold in create_purged_folds(dataset, 5, 0):
        train, validation = fold.train_indices[:, None], fold.validation_indices
        is_same_run = dataset.labels[train] == dataset.labels[validation]
        assert np.abs(train - validation)[is_same_run].min() == 9
        assert (dataset.labels[fold.train_indices] == dataset.normal_index).sum() == 60
        assert dataset.normal_index not in dataset.labels[validation]
