"""Explanation by sensor: which readings deviate from normal operation, and in which direction."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.preprocessing.monitor_state import MonitorColumns
from zsl_runtime.preprocessing.windows import ENERGY_SCALE
from zsl_runtime.results import Ranking

_MIN_DEVIATION = 3.0  # standard deviations
_MAX_REPORTED_TERMS = 5


def _list_signed_terms(spec: MonitorSpec, names: Sequence[str]) -> list[tuple[int, str]]:
    """Return the sensor and the name of each signed feature. Frequencies are in cycles a row."""
    terms = list(enumerate(names))
    if spectrum := spec.spectrum:
        length = spectrum.segment_length
        edges = [(start - 0.5) / length for start in spectrum.band_starts] + [0.5]
        terms += [
            (sensor, f"{names[sensor]} band {low:.3f}-{high:.3f}")
            for sensor in spectrum.sensors
            for low, high in pairwise(edges)
        ]
    return terms


def explain_sensors(
    spec: MonitorSpec, names: Sequence[str], columns: MonitorColumns
) -> list[Ranking]:
    """Return each row's largest deviations over its window, such as ("flow high", 8.1).

    A term is "high" or "low" for a mean or a band's power, and "fluctuating" for the standard
    deviation of a decorrelated reading. A faulty sensor has no term.
    """
    count = spec.sensor_count
    levels = columns.features[:, : spec.level_dim].astype(float)
    levels[:, :count] = (levels[:, :count] - spec.baseline.center) / spec.baseline.scale
    log_variances = columns.features[:, spec.level_dim : spec.level_dim + count]
    fluctuations = np.sqrt(ENERGY_SCALE * np.expm1(log_variances).clip(min=0))
    signed_terms = _list_signed_terms(spec, names)
    terms = [
        (sensor, f"{name} {word}") for word in ("high", "low") for sensor, name in signed_terms
    ]
    terms += [(sensor, f"{names[sensor]} fluctuating") for sensor in range(fluctuations.shape[1])]
    deviations = np.hstack([levels, -levels, fluctuations])
    deviations[columns.fault_codes[:, [sensor for sensor, _ in terms]] > 0] = 0
    order = np.argsort(-deviations, axis=1, kind="stable")[:, :_MAX_REPORTED_TERMS]
    largest = np.take_along_axis(deviations, order, axis=1)
    return [
        [
            (terms[term][1], value)
            for term, value in zip(*row, strict=True)
            if value >= _MIN_DEVIATION
        ]
        for row in zip(order.tolist(), largest.tolist(), strict=True)
    ]
