"""The stateful step of a fault monitor: from rows of readings to rows that stand alone.

Everything after this step is stateless, so threads, Ray and a resumed job need no history.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.preprocessing.sensor_faults import STUCK, Marginalizer, SensorChecker
from zsl_runtime.preprocessing.windows import WindowStatistics

_CHUNK_ROWS = 512  # bounds the memory of the overlapping FFT segments


class MonitorColumns(NamedTuple):
    """Views of the columns of the matrix that `MonitorState` returns.

    Attributes:
        features: The input of the `embed` graph.
        abnormality: The detector's statistic divided by its limit; above 1 is an alarm.
        is_first: 1 for the first readable row of a file or a group, else 0.
        fault_codes: Each sensor's index in `FAULT_KINDS`.
        readings: The row as it was read, which identifies the sample.
    """

    features: np.ndarray
    abnormality: np.ndarray
    is_first: np.ndarray
    fault_codes: np.ndarray
    readings: np.ndarray

    @classmethod
    def split(cls, values: np.ndarray, spec: MonitorSpec) -> "MonitorColumns":
        """Return the views of `values`."""
        dim = spec.feature_dim
        end = dim + 2 + spec.sensor_count
        return cls(
            values[:, :dim],
            values[:, dim],
            values[:, dim + 1],
            values[:, dim + 2 : end],
            values[:, end:],
        )


class MonitorState:
    """Checks the sensors, slides the window and runs the detector, over consecutive rows."""

    def __init__(self, spec: MonitorSpec) -> None:
        self._spec = spec
        self._feature_dim = spec.feature_dim
        self._output_dim = spec.feature_dim + 2 + 2 * spec.sensor_count
        self._checker = SensorChecker(spec.checks)
        self._marginalizer = Marginalizer(spec.baseline)
        self._statistics = WindowStatistics(spec)
        self._limits = np.full(spec.window + 1, np.inf)  # by the number of rows in the window
        if detector := spec.detector:
            self._limits = np.interp(range(spec.window + 1), detector.row_counts, detector.limits)
        self._group: object = ()
        self._is_first = True

    def set_group(self, group: object) -> None:
        """Start a new run, with an empty window, if `group` is not that of the previous row."""
        if group != self._group:
            self._group = group
            self.reset()

    def reset(self) -> None:
        """Forget the earlier rows."""
        self._checker.reset()
        self._statistics.reset()
        self._is_first = True

    def update(
        self, rows: np.ndarray, errors: dict[int, str], groups: Sequence[object] = ()
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Append `rows`. One that has an error does not enter the window.

        Args:
            rows: float32, (rows, sensors), with NaN for a missing reading.
            errors: The message for each index whose row could not be read.
            groups: Each row's group, if there are groups.

        Returns:
            The float32 matrix that `MonitorColumns` describes; and `errors`, with those of the rows
            in which most sensors are faulty.
        """
        values = np.zeros((len(rows), self._output_dim), np.float32)
        if not errors:
            return values, self._append_runs(rows, values, groups)
        indices = [index for index in range(len(rows)) if index not in errors]
        readable_values = values[indices]
        readable_groups = [groups[index] for index in indices] if len(groups) else ()
        new_errors = self._append_runs(rows[indices], readable_values, readable_groups)
        values[indices] = readable_values
        return values, errors | {indices[index]: error for index, error in new_errors.items()}

    def _append_runs(
        self, rows: np.ndarray, values: np.ndarray, groups: Sequence[object]
    ) -> dict[int, str]:
        """Fill in `values` for readable `rows` of any groups, and return their errors."""
        starts = {*range(0, len(rows), _CHUNK_ROWS)}
        starts.update(start for start, (a, b) in enumerate(pairwise(groups), 1) if a != b)
        errors: dict[int, str] = {}
        for start, end in pairwise([*sorted(starts), len(rows)]):
            if len(groups):
                self.set_group(groups[start])
            chunk_errors = self._append_run(rows[start:end], values[start:end])
            errors.update((start + index, message) for index, message in chunk_errors.items())
        return errors

    def update_run(self, rows: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
        """Append at least one readable row of the current group. See `update`."""
        values = np.zeros((len(rows), self._output_dim), np.float32)
        return values, self._append_run(rows, values)

    def _append_run(self, rows: np.ndarray, values: np.ndarray) -> dict[int, str]:
        values[:, -rows.shape[1] :] = rows
        errors: dict[int, str] = {}
        if faults := self._checker.update(rows):
            errors = self._append_faulty_rows(rows, values, *faults)
        else:
            self._write_features(rows, None, values)
        if self._is_first:
            values[0, self._feature_dim + 1] = 1
            self._is_first = False
        return errors

    def _append_faulty_rows(
        self, rows: np.ndarray, values: np.ndarray, codes: np.ndarray, stuck_indices: np.ndarray
    ) -> dict[int, str]:
        """Fill in `values`, and return the errors of the rows that have too few readings."""
        is_faulty = self._checker.find_unusable_readings(codes)
        fault_counts = np.add.reduce(is_faulty, axis=1)
        is_usable = fault_counts <= self._spec.sensor_count // 2
        readings = self._marginalizer.apply(rows, is_faulty)
        MonitorColumns.split(values, self._spec).fault_codes[:] = codes
        if not len(stuck_indices) and is_usable.all():
            self._write_features(readings, is_faulty, values)
            return {}
        resets = {
            index
            for index in stuck_indices.tolist()
            if is_faulty[index, codes[index] == STUCK].any()
        }
        for start, end in pairwise(sorted({0, *resets, len(rows)})):
            if start in resets:  # the window holds readings that are now known to be false
                self._statistics.reset()
            indices = start + is_usable[start:end].nonzero()[0]
            if len(indices):
                block = values[indices]
                self._write_features(readings[indices], is_faulty[indices], block)
                values[indices] = block
        return {
            index: f"This row cannot be judged: {fault_counts[index]} of its "
            f"{self._spec.sensor_count} readings are missing or stuck, which is more than half."
            for index in (~is_usable).nonzero()[0].tolist()
        }

    def _write_features(
        self, readings: np.ndarray, is_faulty: np.ndarray | None, values: np.ndarray
    ) -> None:
        """Fill in the features and the abnormality. See `WindowStatistics.update`."""
        if self._spec.window == 1 and not self._spec.detector:  # nothing reads the statistics
            values[:, : self._feature_dim] = readings
            return
        result = self._statistics.update(readings, is_faulty)
        np.concatenate(result.blocks, axis=1, out=values[:, : self._feature_dim])
        abnormality = result.t_squared / self._limits[result.row_counts]
        if self._spec.spectrum and (detector := self._spec.detector):
            band_ratio = compute_band_statistic(result.blocks[1]) / detector.spectrum_limit
            abnormality = np.maximum(abnormality, band_ratio)
        values[:, self._feature_dim] = abnormality


def compute_band_statistic(deviations: np.ndarray) -> np.ndarray:
    """Return the detector's statistic of the bands' `deviations`: their mean square."""
    return np.add.reduce(deviations * deviations, axis=1) / deviations.shape[1]
