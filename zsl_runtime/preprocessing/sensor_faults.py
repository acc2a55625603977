"""Detection of faulty readings, and their marginalisation under the model of normal operation."""

from functools import lru_cache

import numpy as np

from zsl_runtime.bundle.monitor_spec import BaselineSpec, SensorCheckSpec
from zsl_runtime.preprocessing.windows import MAX_DEVIATION
from zsl_runtime.readers.cells import MAX_VALUE
from zsl_runtime.readers.sentinels import SENTINELS

# A fault's code is its index here. 0 is a working sensor.
FAULT_KINDS = ("", "missing", "dropout", "stuck")
MISSING, DROPOUT, STUCK = 1, 2, 3
_DROPOUT_VALUES = np.union1d(SENTINELS, np.float32(0))  # sorted
_MAX_REPEAT_COUNT = 1 << 30  # counts are int32, which halves the time of a batch
_MAX_CACHED_MASKS = 32
_RIDGE = 1e-9  # so that no stored matrix is singular
_SENSORS_PER_STUCK_SENSOR = 4


class RepeatCounter:
    """Counts how many consecutive rows have had each sensor's current value."""

    def __init__(self, sensor_count: int) -> None:
        self._previous = np.full((1, sensor_count), np.nan, np.float32)
        self._counts = np.zeros((1, sensor_count), np.int64)

    def update(self, rows: np.ndarray) -> np.ndarray:
        """Append `rows`, and return each reading's count, which is 1 for a new value."""
        if len(rows) == 1:
            counts = self._counts * (rows == self._previous) + 1
        else:
            is_repeat = rows == np.concatenate([self._previous, rows[:-1]])
            indices = np.arange(len(rows), dtype=np.int32)[:, None]
            first_starts = -np.minimum(self._counts, _MAX_REPEAT_COUNT).astype(np.int32)
            starts = np.maximum.accumulate(np.where(is_repeat, first_starts, indices), axis=0)
            counts = (indices + 1) - starts
        self._previous = rows[-1:].copy()
        self._counts = counts[-1:].astype(np.int64, copy=False)
        return counts


class SensorChecker:
    """Finds the missing, dropped and stuck readings in one run of consecutive rows."""

    def __init__(self, spec: SensorCheckSpec) -> None:
        self._low = np.array([spec.low], np.float32)
        self._high = np.array([spec.high], np.float32)
        self._stuck_rows = np.array(
            [[limit or np.iinfo(np.int64).max for limit in spec.stuck_rows]]
        )
        shape = (max(map(len, spec.saturation_values)), 1, len(spec.low))
        self._saturation_values = np.full(shape, np.nan, np.float32)
        for sensor, values in enumerate(spec.saturation_values):
            self._saturation_values[: len(values), 0, sensor] = values
        self._checked_count = np.count_nonzero(spec.stuck_rows)
        self._max_stuck_count = max(1, self._checked_count // _SENSORS_PER_STUCK_SENSOR)
        self.reset()

    def reset(self) -> None:
        """Forget the earlier rows."""
        self._repeats = RepeatCounter(self._low.size)

    def update(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Append the float32 `rows`.

        Returns:
            None if every reading is valid. Otherwise each reading's fault code, and the indices of
            the rows at which a sensor becomes stuck.
        """
        counts = self._repeats.update(rows)
        is_in_range = (rows >= self._low) & (rows <= self._high)
        is_stuck = counts >= self._stuck_rows
        if np.count_nonzero(is_in_range > is_stuck) == rows.size:
            return None
        codes = np.zeros(rows.shape, np.int8)
        if np.count_nonzero(is_stuck):
            codes[is_stuck & np.logical_and.reduce(rows != self._saturation_values)] = STUCK
        indices = (~is_in_range).ravel().nonzero()[0]
        values = rows.take(indices)
        next_dropouts = _DROPOUT_VALUES.take(_DROPOUT_VALUES.searchsorted(values), mode="clip")
        codes.put(indices[values == next_dropouts], DROPOUT)
        codes.put(indices[~(np.abs(values) <= MAX_VALUE)], MISSING)
        if not np.count_nonzero(codes):
            return None
        return codes, ((codes == STUCK) & (counts == self._stuck_rows)).nonzero()[0]

    def find_unusable_readings(self, codes: np.ndarray) -> np.ndarray:
        """Return a mask of the readings that a row cannot be judged on.

        Sensors fail one at a time, so many stuck ones show a process that has stopped or saturated,
        and are evidence of that. If all are stuck, the source of the rows has frozen.
        """
        is_stuck = codes == STUCK
        counts = np.add.reduce(is_stuck, axis=1, keepdims=True)
        is_process_state = (counts > self._max_stuck_count) & (counts < self._checked_count)
        return (codes > 0) > (is_stuck & is_process_state)


class Marginalizer:
    """Replaces faulty readings with their conditional means, given the row's other readings.

    The result is a function of the working sensors alone, and its Hotelling's T² is exactly that
    of their marginal distribution. A faulty sensor therefore adds no evidence.
    """

    def __init__(self, baseline: BaselineSpec) -> None:
        self._center = np.array(baseline.center)
        self._scale = np.array(baseline.scale)
        whitening = np.array(baseline.whitening)
        self._precision = whitening @ whitening.T + _RIDGE * np.eye(len(whitening))
        self._get_weights = lru_cache(_MAX_CACHED_MASKS)(self._compute_weights)

    def _compute_weights(self, mask_bytes: bytes) -> np.ndarray:
        """Return the regression of the masked sensors on all, whose own inputs must be 0."""
        mask = np.frombuffer(mask_bytes, bool)
        weights = np.zeros_like(self._precision)
        weights[mask] = -np.linalg.solve(self._precision[mask][:, mask], self._precision[mask])
        return weights.T

    def apply(self, rows: np.ndarray, is_faulty: np.ndarray) -> np.ndarray:
        """Return a float64 copy of `rows` in which the readings of `is_faulty` are replaced."""
        result = np.where(is_faulty, self._center, rows)
        if len(rows) == 1:  # the same as below, in fewer calls
            return self._add_means(result, is_faulty.tobytes())
        rows_by_mask: dict[bytes, list[int]] = {}
        for index in is_faulty.any(axis=1).nonzero()[0].tolist():
            rows_by_mask.setdefault(is_faulty[index].tobytes(), []).append(index)
        for mask_bytes, indices in rows_by_mask.items():
            result[indices] = self._add_means(result[indices], mask_bytes)
        return result

    def _add_means(self, rows: np.ndarray, mask_bytes: bytes) -> np.ndarray:
        """Move the masked readings of `rows` from the centre to their conditional means."""
        standardized = (rows - self._center) / self._scale
        standardized = np.minimum(np.maximum(standardized, -MAX_DEVIATION), MAX_DEVIATION)
        return rows + standardized.dot(self._get_weights(mask_bytes)) * self._scale
