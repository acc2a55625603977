"""Causal statistics of the last rows, for training, batches and streams alike.

Each class takes any number of rows at a time, and gives results that do not depend on how the rows
are split into calls. The time for a row does not depend on the window's length.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zsl_runtime.bundle.monitor_spec import MonitorSpec, SpectrumSpec

# Standardised readings are clipped, so that an outlier leaves no rounding error in a running sum.
MAX_DEVIATION = 1e4
ENERGY_SCALE = 4  # an energy e becomes log(1 + e / ENERGY_SCALE), which keeps noise near 0
_MAX_POWER_RATIO = 1e8
_MIN_POWER_RATIO = 1e-4


class RollingSum:
    """The sums of the last `length` rows of `dim` values.

    Attributes:
        row_count: The number of rows since the start or the last `reset`.
    """

    def __init__(self, length: int, dim: int) -> None:
        self._length = length
        self._ring = np.zeros((length, dim))
        self._sums: np.ndarray = np.zeros((1, dim))
        self.row_count = 0

    def reset(self) -> None:
        """Start an empty window."""
        self._ring[: self.row_count] = 0
        self._sums = np.zeros_like(self._sums)
        self.row_count = 0

    def update(self, rows: np.ndarray) -> np.ndarray:
        """Append `rows`, and return the sum of the window that ends at each. Do not modify it."""
        start = self.row_count
        self.row_count += len(rows)
        if len(rows) == 1:  # the same arithmetic as below, in fewer calls
            slot = self._ring[start % self._length]
            self._sums = self._sums + (rows - slot)
            slot[:] = rows[0]
            return self._sums
        ring_count = min(len(rows), self._length)
        oldest = self._ring[np.arange(start, start + ring_count) % self._length]
        changes = rows - np.concatenate([oldest, rows[: len(rows) - ring_count]])
        changes[:1] += self._sums
        sums = changes.cumsum(axis=0)
        self._sums = sums[-1:].copy()
        ring_indices = np.arange(self.row_count - ring_count, self.row_count) % self._length
        self._ring[ring_indices] = rows[-ring_count:]
        return sums


def compute_band_powers(segments: np.ndarray, band_starts: np.ndarray) -> np.ndarray:
    """Return the power in each band of the Hann-tapered `segments`, along their last axis."""
    length = segments.shape[-1]
    spectra = np.fft.rfft(segments)
    spectra[..., 0] = 0  # removes the mean
    # A Hann taper is this convolution of the spectrum. The bin beyond the last is a mirror image.
    spectra = np.concatenate([spectra, spectra[..., -2:-1].conj()], axis=-1)
    tapered = spectra[..., 1:-1] - (spectra[..., :-2] + spectra[..., 2:]) / 2
    return np.add.reduceat((tapered * tapered.conj()).real, band_starts - 1, axis=-1) / length


class BandDeviations:
    """Welch's estimate of each band's power over the window, as a deviation from normal."""

    def __init__(self, spec: SpectrumSpec, window: int) -> None:
        self._sensors = np.array(spec.sensors)
        self._band_starts = np.array(spec.band_starts)
        shape = (len(spec.sensors), len(spec.band_starts))
        self._power = np.reshape(spec.power, shape)
        self._scale = np.reshape(spec.scale, shape) * window**0.5
        self._length = spec.segment_length
        self._sums = RollingSum(window, shape[0] * (shape[1] + 1))
        self.reset()

    def reset(self) -> None:
        """Start an empty window."""
        self._tail = np.full((len(self._sensors), self._length - 1), np.nan)
        self._sums.reset()

    def update(self, standardized: np.ndarray, is_faulty: np.ndarray | None) -> np.ndarray:
        """Return the log power ratios in standard deviations, (rows, sensors × bands).

        A segment that is incomplete or has a faulty reading is skipped. A ratio from fewer
        segments than the window has rows is noisier, and is shrunk towards 0 accordingly.
        """
        readings = standardized if is_faulty is None else np.where(is_faulty, np.nan, standardized)
        history = np.concatenate([self._tail, readings.T[self._sensors]], axis=1)
        self._tail = history[:, 1 - self._length :]
        if len(readings) == 1:
            segments = history[None]
        else:
            segments = sliding_window_view(history, self._length, axis=1).swapaxes(0, 1)
        ratios = compute_band_powers(segments, self._band_starts) / self._power
        is_valid = ratios[..., :1] >= 0
        terms = np.concatenate([is_valid, np.minimum(np.fmax(ratios, 0), _MAX_POWER_RATIO)], axis=2)
        sums = self._sums.update(terms.reshape(len(terms), -1)).reshape(terms.shape)
        counts = sums[..., :1]
        mean_ratios = np.maximum(sums[..., 1:] / np.maximum(counts, 1), _MIN_POWER_RATIO)
        return (np.log(mean_ratios) * np.sqrt(counts) / self._scale).reshape(len(terms), -1)


class WindowResult(NamedTuple):
    """The statistics of the window that ends at each row.

    Attributes:
        blocks: The features that `MonitorSpec` describes, as blocks of columns.
        t_squared: The mean of Hotelling's T² over the window, divided by the number of sensors.
        row_counts: The number of rows in each window; one number if it is the same for all.
    """

    blocks: list[np.ndarray]
    t_squared: np.ndarray
    row_counts: np.ndarray | int


class WindowStatistics:
    """The features of a monitor, for one run of consecutive rows."""

    def __init__(self, spec: MonitorSpec) -> None:
        baseline = spec.baseline
        self._window = spec.window
        self._sensor_count = spec.sensor_count
        self._center = np.array([baseline.center])
        self._scale = np.array([baseline.scale])
        self._whitening = np.array(baseline.whitening)
        self._transition = np.array(baseline.transition)
        self._innovation_scale = np.array([baseline.innovation_scale])
        self._mean_weights = np.full(spec.sensor_count, 1 / spec.sensor_count)
        self._sums = RollingSum(spec.window, 3 * spec.sensor_count)
        self._bands = BandDeviations(spec.spectrum, spec.window) if spec.spectrum else None
        self._previous: np.ndarray | None = None

    def reset(self) -> None:
        """Start an empty window."""
        self._sums.reset()
        self._previous = None
        if self._bands:
            self._bands.reset()

    def update(self, readings: np.ndarray, is_faulty: np.ndarray | None = None) -> WindowResult:
        """Append at least one row.

        Args:
            readings: (rows, sensors), in which `Marginalizer` has replaced the faulty ones.
            is_faulty: The mask of those; None if there are none.
        """
        standardized = (readings - self._center) / self._scale
        standardized = np.minimum(np.maximum(standardized, -MAX_DEVIATION), MAX_DEVIATION)
        energies = np.square(standardized.dot(self._whitening))
        if is_faulty is not None:
            energies += is_faulty  # the expected value of each degree of freedom that T² lacks
        if self._window == 1:
            return WindowResult([readings], energies.dot(self._mean_weights), 1)
        innovations = self._compute_innovations(standardized)
        if is_faulty is not None:
            innovations[is_faulty] = 1
        means, row_counts = self._compute_means(
            np.concatenate([standardized, energies, np.square(innovations)], axis=1)
        )
        count = self._sensor_count
        levels = means[:, :count]
        variances = means[:, count : 2 * count]
        t_squared = variances.dot(self._mean_weights)
        variances -= np.square(levels.dot(self._whitening))
        blocks = [levels * self._scale + self._center, np.log1p(means[:, count:] / ENERGY_SCALE)]
        if self._bands:
            blocks.insert(1, self._bands.update(standardized, is_faulty))
        return WindowResult(blocks, t_squared, row_counts)

    def _compute_innovations(self, standardized: np.ndarray) -> np.ndarray:
        """Return the standardised errors of the first-order vector autoregression."""
        previous = standardized[:1] if self._previous is None else self._previous
        if len(standardized) > 1:
            previous = np.concatenate([previous, standardized[:-1]])
        self._previous = standardized[-1:]
        return (standardized - previous.dot(self._transition)) / self._innovation_scale

    def _compute_means(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
        first_count = self._sums.row_count + 1
        sums = self._sums.update(terms)
        if first_count >= self._window or len(terms) == 1:
            row_count = min(first_count, self._window)
            return sums / row_count, row_count
        row_counts = np.minimum(np.arange(first_count, first_count + len(terms)), self._window)
        return sums / row_counts[:, None], row_counts
