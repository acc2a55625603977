"""The limits of a monitor's detector, from held-out blocks of normal rows."""

import numpy as np
from scipy.special import stdtrit

from zsl_runtime.bundle.monitor_spec import DetectorSpec
from zsl_runtime.preprocessing.windows import RollingSum
from zsl_train.data.baseline import fit_baseline, standardize_rows

_BLOCK_COUNT = 5
# A window averages out noise and leaves slow drift, which only long blocks keep from the fit.
_WINDOW_BLOCK_COUNT = 2
_MIN_EFFECTIVE_COUNT = 4
_MAX_AUTOCORRELATION = 0.99
_MIN_LIMIT = 1e-3


def compute_held_out_statistics(
    rows: np.ndarray, normal_indices: np.ndarray, min_scale: np.ndarray, window: int
) -> np.ndarray:
    """Return each normal row's T² for one sensor, under a baseline fitted without its block.

    Blocks are contiguous, because a row's neighbours would reveal it.
    """
    statistics = []
    for block in np.array_split(
        normal_indices, _WINDOW_BLOCK_COUNT if window > 1 else _BLOCK_COUNT
    ):
        baseline = fit_baseline(rows, np.setdiff1d(normal_indices, block), min_scale)
        whitened = standardize_rows(rows[block], baseline) @ np.array(baseline.whitening)
        statistics.append((np.square(whitened) + np.isnan(rows[block])).mean(1))
    return np.concatenate(statistics)


def compute_limit(statistics: np.ndarray, effective_count: float, rate: float) -> float:
    """Return the value that a new statistic exceeds with a probability of at most about `rate`.

    Overlapping windows are few independent samples, whose empirical quantile is too low. The limit
    is therefore at least Student's prediction limit of the cube roots, which are nearly Gaussian
    for a chi-squared statistic (Wilson and Hilferty).
    """
    count = max(effective_count, _MIN_EFFECTIVE_COUNT)
    roots = np.cbrt(statistics)
    margin = stdtrit(count - 1, 1 - rate) * roots.std() * np.sqrt((count + 1) / (count - 1))
    return float(max(np.quantile(statistics, 1 - rate), (roots.mean() + margin) ** 3, _MIN_LIMIT))


def _estimate_correlation_time(statistics: np.ndarray) -> float:
    """Return the number of rows that are worth one independent sample, as in an AR(1) process."""
    centered = np.cbrt(statistics) - np.cbrt(statistics).mean()
    correlation = centered[1:] @ centered[:-1] / (centered @ centered + 1e-300)
    correlation = np.clip(correlation, 0, _MAX_AUTOCORRELATION)
    return float((1 + correlation) / (1 - correlation))


def fit_detector(
    statistics: np.ndarray,
    band_statistics: np.ndarray | None,
    window: int,
    normal_class: str,
    false_alarm_rate: float,
) -> DetectorSpec:
    """Return the detector whose limits give `false_alarm_rate` on normal rows.

    Args:
        statistics: The result of `compute_held_out_statistics`, in time order.
        band_statistics: `compute_band_statistic` of full normal windows, if there are bands.
        window: The window's length.
        normal_class: The name of the normal class.
        false_alarm_rate: Divided equally between the two statistics.
    """
    rate = false_alarm_rate if band_statistics is None else false_alarm_rate / 2
    correlation_time = _estimate_correlation_time(statistics)
    row_counts = sorted({window, *(1 << power for power in range(window.bit_length()))})
    limits = []
    for count in row_counts:
        means = RollingSum(count, 1).update(statistics[:, None])[count - 1 :, 0] / count
        limits.append(compute_limit(means, len(means) / (count - 1 + correlation_time), rate))
    spectrum_limit = 1.0
    if band_statistics is not None:
        spectrum_limit = compute_limit(band_statistics, len(band_statistics) / window, rate)
    return DetectorSpec(
        normal_class=normal_class,
        false_alarm_rate=false_alarm_rate,
        row_counts=row_counts,
        limits=limits,
        spectrum_limit=spectrum_limit,
    )
