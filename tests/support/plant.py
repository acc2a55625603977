"""Synthetic time series of a plant and of a motor, with faults. It imports no torch."""

import numpy as np

from zsl_runtime.bundle.monitor_spec import (
    BaselineSpec,
    DetectorSpec,
    MonitorSpec,
    SensorCheckSpec,
    SpectrumSpec,
)
from zsl_runtime.readers.datasets import Samples

SENSORS = [f"s{index}" for index in range(8)]
_PLANT_FAULTS = ["a", "b", "c", "d", "ab", "cd", "ac", "bd", "ad"]
PLANT_CLASSES = {
    name: {part: int(part in parts) for part in "abcd"}
    for name, parts in [*zip(_PLANT_FAULTS, _PLANT_FAULTS, strict=True), ("normal", "")]
}
PLANT_UNSEEN = ["bd", "ad"]
MOTOR_TONES = {"a": 0.11, "b": 0.2, "c": 0.31, "d": 0.42}  # in cycles a row
CORRELATION = 0.5 + 0.5 * np.eye(len(SENSORS))


def simulate_plant(name, row_count, seed):
    """Return correlated readings around 100. Each of a fault's attributes shifts one sensor."""
    random = np.random.default_rng(seed)
    rows = random.normal(size=(row_count, len(SENSORS))) @ np.linalg.cholesky(CORRELATION).T
    rows[:, :4] += 7 * np.array(list(PLANT_CLASSES[name].values()))
    return (100 + rows).astype(np.float32)


def simulate_motor(name, row_count, seed):
    """Return two vibration signals and a constant. Each attribute adds a tone; the power is 1."""
    random = np.random.default_rng(seed)
    phases = 2 * np.pi * (np.arange(row_count)[:, None] + 100 * random.random() + [0, 4])
    signals = np.sin(0.04 * phases) + 0.3 * random.normal(size=phases.shape)
    for part, is_present in PLANT_CLASSES[name].items():
        signals += is_present * 0.5 * np.sin(MOTOR_TONES[part] * phases)
    return np.column_stack([signals / signals.std(0), np.full(row_count, 50)]).astype(np.float32)


def create_samples(simulate, names, row_count, seed=0):
    """Return one run of each class in `names`."""
    rows = [simulate(name, row_count, seed + index) for index, name in enumerate(names)]
    labels = np.repeat(list(names), row_count).tolist()
    return Samples("table", labels, features=np.vstack(rows), columns=SENSORS[: rows[0].shape[1]])


def create_monitor_spec(window, *, has_spectrum=False):
    """Return the true model of `simulate_plant`'s normal rows."""
    count = len(SENSORS)
    eigenvalues, eigenvectors = np.linalg.eigh(CORRELATION)
    spectrum = SpectrumSpec(
        sensors=[1, 5], segment_length=16, band_starts=[1, 3, 6], power=[3.0] * 6, scale=[0.5] * 6
    )
    return MonitorSpec(
        window=window,
        baseline=BaselineSpec(
            center=[100.0] * count,
            scale=[1.0] * count,
            whitening=(eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T).tolist(),
            transition=(0.1 * np.eye(count)).tolist(),
            innovation_scale=[1.0] * count,
        ),
        checks=SensorCheckSpec(
            low=[90.0] * count,
            high=[115.0] * count,
            stuck_rows=[5] * count,
            saturation_values=[[112.0], *[[]] * (count - 1)],
        ),
        spectrum=spectrum if has_spectrum else None,
        detector=DetectorSpec(
            normal_class="normal",
            false_alarm_rate=0.01,
            row_counts=[1],
            limits=[3.5],
            spectrum_limit=20.0,
        ),
    )
