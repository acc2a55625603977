"""Fitting a monitor's model of normal operation, its sensor checks and its frequency bands."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zsl_runtime.bundle.monitor_spec import (
    MAX_SATURATION_VALUES,
    MAX_SEGMENT_LENGTH,
    BaselineSpec,
    SensorCheckSpec,
    SpectrumSpec,
)
from zsl_runtime.preprocessing.sensor_faults import Marginalizer, RepeatCounter
from zsl_runtime.preprocessing.windows import compute_band_powers

MIN_SPECTRUM_WINDOW = 32
_MAX_BASELINE_ROWS = 50_000
_CENTRAL_FRACTION = 0.4  # of the rows, which stand for normal operation without a normal class
_MIN_RIDGE = 0.02
_RIDGE_PER_DIM = 0.2  # × sensors / rows
_MIN_RELATIVE_SCALE = 1e-3
_MIN_INNOVATION_SCALE = 0.1
_EM_ITERATIONS = 3
_RANGE_MARGIN = 3  # standard deviations beyond the training range
_MIN_VALUE_CHANGES = 20  # a sensor that changes less often is a state or a set point
_STUCK_FACTOR = 3  # × the longest usual run of equal readings
_MAX_SPECTRUM_SENSORS = 16
_MAX_BANDS = 24
_MAX_SEGMENTS = 2000  # of one class
_MIN_PEAK_RATIO = 8
_MIN_RELATIVE_POWER = 1e-6


def _subsample(indices: np.ndarray, max_count: int) -> np.ndarray:
    return indices[:: len(indices) // max_count + 1]


def compute_min_scale(rows: np.ndarray) -> np.ndarray:
    """Return a floor for each sensor's scale, since one may be constant in normal operation."""
    sample = rows[_subsample(np.arange(len(rows)), _MAX_BASELINE_ROWS)].astype(float)
    sample = np.ma.masked_invalid(sample)
    deviation = sample.std(0).filled(0)
    magnitude = np.abs(sample.mean(0).filled(0))
    is_constant = deviation <= 1e-9 * magnitude
    floor = _MIN_RELATIVE_SCALE * np.where(is_constant, np.maximum(magnitude, 1), deviation)
    return np.maximum(floor, 1e-6 * magnitude)  # the resolution of float32


def find_central_rows(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that stand for normal operation if there is no normal class.

    Most faults do not affect most sensors, so these are the rows nearest the median class.
    """
    indices = _subsample(np.arange(len(rows)), _MAX_BASELINE_ROWS)
    sample = np.ma.masked_invalid(rows[indices].astype(float))
    classes = [sample[labels[indices] == label] for label in np.unique(labels[indices])]
    center = np.ma.median(np.ma.stack([values.mean(0) for values in classes]), axis=0)
    deviations = np.ma.stack([values.std(0) for values in classes]).filled(np.nan)
    scale = np.fmax(np.nanquantile(deviations, 0.25, axis=0), compute_min_scale(rows))
    distances = (((sample - center) / scale) ** 2).mean(1).filled(np.finfo(float).max)
    return indices[distances <= np.quantile(distances, _CENTRAL_FRACTION, method="higher")]


def fit_pooled_baseline(
    rows: np.ndarray, labels: np.ndarray, indices: np.ndarray, *, has_window: bool = False
) -> BaselineSpec:
    """Fit the baseline to the central rows at `indices`, each moved by its own class's offset.

    The differences between those classes would otherwise pass for normal variation.
    """
    sample = np.ma.masked_invalid(rows)
    classes, class_indices = np.unique(labels, return_inverse=True)
    means = np.ma.stack([sample[labels == label].mean(0, float) for label in classes])
    offsets = (means - np.ma.median(means, axis=0)).filled(0).astype(np.float32)
    centered = rows - offsets[class_indices]
    return fit_baseline(centered, indices, compute_min_scale(rows), has_window=has_window)


def _compute_ridge(rows: np.ndarray) -> np.ndarray:
    row_count, dim = rows.shape
    return max(_MIN_RIDGE, _RIDGE_PER_DIM * dim / row_count) * np.eye(dim)


def fit_baseline(
    rows: np.ndarray, indices: np.ndarray, min_scale: np.ndarray, *, has_window: bool = False
) -> BaselineSpec:
    """Fit the model of normal operation to the `rows` at `indices`. NaN is a missing reading."""
    indices = _subsample(indices, _MAX_BASELINE_ROWS)
    sample = np.ma.masked_invalid(rows[indices].astype(float))
    is_missing = np.ma.getmaskarray(sample)
    # A sensor with no reading in these rows has its centre and scale from all rows.
    fallback = np.ma.masked_invalid(rows[:, is_missing.all(0)].astype(float))
    center = sample.mean(0).filled(0)
    scale = sample.std(0).filled(0)
    center[is_missing.all(0)] = fallback.mean(0).filled(0)
    scale[is_missing.all(0)] = fallback.std(0).filled(0)
    scale = np.maximum(scale, min_scale)
    readings = np.where(is_missing, center, sample.data)
    for _ in range(_EM_ITERATIONS if is_missing.any() else 1):
        standardized = (readings - center) / scale
        correlation = standardized.T @ standardized / len(standardized)
        np.fill_diagonal(correlation, 1)  # conditional means and constants have less variance
        eigenvalues, eigenvectors = np.linalg.eigh(correlation + _compute_ridge(standardized))
        baseline = BaselineSpec(
            center=center.tolist(),
            scale=scale.tolist(),
            whitening=_round(eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T),
            transition=[],
            innovation_scale=[],
        )
        readings = Marginalizer(baseline).apply(readings, is_missing)
    return _add_transition(baseline, rows, indices) if has_window else baseline


def _round(matrix: np.ndarray) -> list[list[float]]:
    """Return `matrix` with few enough digits to keep the manifest small."""
    return matrix.round(6).tolist()


def standardize_rows(rows: np.ndarray, baseline: BaselineSpec) -> np.ndarray:
    """Return `rows` in standard deviations from normal, with missing readings marginalised."""
    return (Marginalizer(baseline).apply(rows, np.isnan(rows)) - baseline.center) / baseline.scale


def _add_transition(baseline: BaselineSpec, rows: np.ndarray, indices: np.ndarray) -> BaselineSpec:
    """Fit the first-order vector autoregression, on the pairs of rows that are both normal."""
    current = standardize_rows(rows[indices], baseline)
    previous = standardize_rows(rows[np.maximum(indices - 1, 0)], baseline)
    # The row before the first of a run belongs to another class, and may be far from normal.
    is_pair = np.square(previous).sum(1) <= np.square(current).sum(1).max()
    current = current[is_pair] if is_pair.any() else current
    previous = previous[is_pair] if is_pair.any() else current
    covariance = previous.T @ previous / len(previous) + _compute_ridge(previous)
    transition = np.linalg.solve(covariance, previous.T @ current / len(previous))
    innovation_scale = np.maximum((current - previous @ transition).std(0), _MIN_INNOVATION_SCALE)
    return BaselineSpec(
        center=baseline.center,
        scale=baseline.scale,
        whitening=baseline.whitening,
        transition=_round(transition),
        innovation_scale=innovation_scale.tolist(),
    )


def _count_repeats(readings: np.ndarray) -> np.ndarray:
    return RepeatCounter(1).update(readings[:, None])[:, 0]


def _fit_stuck_limit(readings: np.ndarray) -> int:
    """Return a run of equal readings that is too long for a working sensor; 0 if there is none."""
    counts = _count_repeats(readings[~np.isnan(readings)]) if not np.isnan(readings).all() else [1]
    run_lengths = np.asarray(counts)[np.append(np.diff(counts) <= 0, True)]
    if len(run_lengths) < _MIN_VALUE_CHANGES:
        return 0
    # A quantile, because the sensor may have been stuck in the training data too.
    usual_length = np.quantile(run_lengths, 0.995, method="higher")
    return int(_STUCK_FACTOR * usual_length + 2)


def _find_saturation_values(readings: np.ndarray, labels: np.ndarray, limit: int) -> list[float]:
    """Return the values that repeat beyond `limit` as an extreme, or in most of a class's rows."""
    if not limit:
        return []
    is_stuck = _count_repeats(readings) >= limit
    values, counts = np.unique(readings[is_stuck], return_counts=True)
    extremes = (np.nanmin(readings), np.nanmax(readings))
    class_sizes = np.bincount(labels)
    return [
        float(value)
        for value in values[np.argsort(-counts)[:MAX_SATURATION_VALUES]]
        if value in extremes or (2 * np.bincount(labels, readings == value) > class_sizes).any()
    ]


def fit_sensor_checks(
    rows: np.ndarray, labels: np.ndarray, scale: list[float], reference_indices: np.ndarray
) -> SensorCheckSpec:
    """Fit the checks. The rows at `reference_indices` show how long working sensors repeat.

    With no such rows, no sensor is ever stuck.
    """
    margin = _RANGE_MARGIN * np.array(scale)
    stuck_rows = [_fit_stuck_limit(column[reference_indices]) for column in rows.T]
    return SensorCheckSpec(
        low=(np.nanmin(rows, axis=0) - margin).tolist(),
        high=(np.nanmax(rows, axis=0) + margin).tolist(),
        stuck_rows=stuck_rows,
        saturation_values=[
            _find_saturation_values(column, labels, limit)
            for column, limit in zip(rows.T, stuck_rows, strict=True)
        ],
    )


def _compute_mean_powers(
    rows: np.ndarray, ends: np.ndarray, length: int, band_starts: np.ndarray
) -> np.ndarray:
    """Return the mean band powers of the segments that end at `ends`, (sensors, bands)."""
    starts = _subsample(ends, _MAX_SEGMENTS) - length + 1
    powers = [
        compute_band_powers(sliding_window_view(column, length)[starts].astype(float), band_starts)
        for column in rows.T
    ]
    return np.ma.masked_invalid(powers).mean(1).filled(0)


def fit_spectrum(
    rows: np.ndarray,
    labels: np.ndarray,
    run_offsets: np.ndarray,
    normal_indices: np.ndarray,
    baseline: BaselineSpec,
    window: int,
) -> SpectrumSpec | None:
    """Choose the sensors and the bands, and fit their normal power. Each `scale` is left at 1.

    A few sensors all get bands. Of many, only those do whose spectrum has a peak in some class.

    Args:
        rows: All readings.
        labels: The class of each row.
        run_offsets: The number of earlier rows in each row's run.
        normal_indices: The rows of normal operation.
        baseline: Its model.
        window: The window's length.
    """
    if window < MIN_SPECTRUM_WINDOW:
        return None
    length = min(MAX_SEGMENT_LENGTH, 1 << (window.bit_length() - 2))
    bin_count = length // 2 + 1
    # Bands widen with frequency, as harmonics and sidebands spread.
    edges = np.unique((np.linspace(1, bin_count**0.5, _MAX_BANDS + 1) ** 2).round().astype(int))
    is_end = run_offsets >= length - 1
    normal_ends = normal_indices[is_end[normal_indices]]
    sensors = np.flatnonzero(np.nanmax(rows, axis=0) > np.nanmin(rows, axis=0))
    if len(sensors) > _MAX_SPECTRUM_SENSORS:
        peak_ratios = np.zeros(rows.shape[1])
        for label in np.unique(labels[is_end]):
            ends = np.flatnonzero(is_end & (labels == label))
            density = _compute_mean_powers(rows, ends, length, edges[:-1]) / np.diff(edges)
            peak_ratios = np.maximum(peak_ratios, density.max(1) / (density[:, 0] + 1e-300))
        sensors = np.sort(np.argsort(-peak_ratios)[:_MAX_SPECTRUM_SENSORS])
        sensors = sensors[peak_ratios[sensors] >= _MIN_PEAK_RATIO]
    if not len(sensors) or not len(normal_ends):
        return None
    power = _compute_mean_powers(rows[:, sensors], normal_ends, length, edges[:-1])
    power = np.maximum(power / np.square(baseline.scale)[sensors, None], _MIN_RELATIVE_POWER)
    return SpectrumSpec(
        sensors=sensors.tolist(),
        segment_length=length,
        band_starts=edges[:-1].tolist(),
        power=power.ravel().tolist(),
        scale=[1.0] * power.size,
    )
