"""Fitting a fault monitor to a dataset of sensor rows, whose features it then provides."""

import logging
from dataclasses import dataclass, fields
from numbers import Integral

import numpy as np
import torch
from msgspec.structs import replace

from zsl_runtime.bundle.monitor_spec import (
    MAX_FALSE_ALARM_RATE,
    MAX_SENSORS,
    MAX_WINDOW,
    MonitorSpec,
)
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.monitor_state import (
    MonitorColumns,
    MonitorState,
    compute_band_statistic,
)
from zsl_runtime.readers.arrays import find_invalid_rows
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.utils.names import NameIndex, format_names
from zsl_train.data import baseline, control_limits
from zsl_train.data.dataset import TrainingDataset

log = logging.getLogger(__name__)

DEFAULT_FALSE_ALARM_RATE = 0.01
NORMAL_CLASS_NAMES = ("normal", "healthy", "no fault", "fault free", "nominal", "ok", "good")
_MIN_NORMAL_ROWS = 20
_MIN_NORMAL_WINDOWS = 5
_MIN_BAND_SCALE = 0.05


@dataclass(frozen=True)
class MonitorConfig:
    """The monitoring options of `train`.

    Attributes:
        window: The number of rows that each row's features summarise.
        false_alarm_rate: The fraction of normal rows that may raise an alarm; by default 0.01.
        normal_class: The class of normal operation; by default it is recognised. "" for none.
    """

    window: int = 1
    false_alarm_rate: float | None = None
    normal_class: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.window, Integral) and 1 <= self.window <= MAX_WINDOW):
            raise InputError(f"--window must be from 1 to {MAX_WINDOW} rows, not {self.window}.")
        rate = self.false_alarm_rate
        if rate is not None and not 0 < rate <= MAX_FALSE_ALARM_RATE:
            raise InputError(
                "--false-alarm-rate must be a fraction above 0 and at most "
                f"{MAX_FALSE_ALARM_RATE}, not {rate}."
            )

    @property
    def requires_detector(self) -> bool:
        """Whether an option was given that only a detector can honour."""
        return self.false_alarm_rate is not None or bool(self.normal_class)

    @property
    def is_requested(self) -> bool:
        """Whether an option was given that only a monitor can honour."""
        return self.window > 1 or self.requires_detector

    def validate_samples(self, samples: Samples) -> None:
        """Raise InputError if a monitor is requested for images, or for too many columns."""
        if self.is_requested and (
            samples.kind == "image" or samples.features.shape[1] > MAX_SENSORS
        ):
            raise InputError(
                "--window, --false-alarm-rate and --normal-class are for tables of at most "
                f"{MAX_SENSORS} sensors; these samples are not."
            )


@dataclass(frozen=True, kw_only=True)
class MonitoredDataset(TrainingDataset):
    """A dataset whose `features` come from a monitor. `samples.features` are the readings.

    Attributes:
        monitor: The fitted monitor.
        normal_index: The index in `names` of the class that the detector decides, if there is one.
        run_offsets: The number of earlier rows in each row's run: its group and its class.
        is_alarm: Whether each row is abnormal. Without a detector, all are.
    """

    monitor: MonitorSpec
    normal_index: int | None
    run_offsets: np.ndarray
    is_alarm: np.ndarray


def add_monitor(dataset: TrainingDataset, config: MonitorConfig) -> TrainingDataset:
    """Return a `MonitoredDataset` for a table of sensors or if `config` asks, else `dataset`.

    Raises:
        InputError: The options do not suit the samples.
    """
    samples = dataset.samples
    config.validate_samples(samples)
    if not config.is_requested and not 0 < len(samples.columns) <= MAX_SENSORS:
        for index, cause in find_invalid_rows(samples.features).items():
            raise InputError(f"Sample {index + 1}: {cause}. Fill it in, or remove the sample.")
        return dataset
    run_offsets = _compute_run_offsets(dataset)
    _validate_runs(dataset, run_offsets, config.window)
    normal_index = _find_normal_class(dataset, config)
    spec = _fit_monitor(dataset, run_offsets, normal_index, config)
    columns = _compute_columns(spec, samples.features, run_offsets)
    is_alarm = np.ones(len(samples), bool)
    if spec.detector:
        is_alarm = columns.abnormality > 1
        confidence = _estimate_normal_confidence(dataset, is_alarm, normal_index, spec)
        spec = replace(spec, detector=replace(spec.detector, normal_confidence=confidence))
    values = {item.name: getattr(dataset, item.name) for item in fields(dataset)}
    values["features"] = torch.tensor(columns.features, device=dataset.features.device)
    return MonitoredDataset(
        **values,
        monitor=spec,
        normal_index=normal_index,
        run_offsets=run_offsets,
        is_alarm=is_alarm,
    )


def _compute_run_offsets(dataset: TrainingDataset) -> np.ndarray:
    is_start = np.append(True, np.diff(dataset.labels) != 0)
    if len(run_names := np.array(dataset.samples.list_run_names(), object)):
        is_start[1:] |= run_names[1:] != run_names[:-1]
    indices = np.arange(len(is_start))
    return indices - np.maximum.accumulate(indices * is_start)


def _validate_runs(dataset: TrainingDataset, run_offsets: np.ndarray, window: int) -> None:
    columns = dataset.samples.columns
    if (is_empty := np.isnan(dataset.samples.features).all(axis=0)).any():
        names = [columns[index] if columns else index + 1 for index in np.flatnonzero(is_empty)]
        raise InputError(
            f"The training rows have no reading of {format_names(names)}. List the other sensors "
            "with --columns."
        )
    if len(indices := np.setdiff1d(dataset.labels, dataset.labels[run_offsets >= window - 1])):
        raise InputError(
            f"--window {window} needs that many consecutive rows with one label and one run, and "
            f"{format_names([dataset.names[index] for index in indices])} never has them. Keep the "
            "rows in time order, or shorten the window."
        )


def _find_normal_class(dataset: TrainingDataset, config: MonitorConfig) -> int | None:
    """Return the index of the normal class, if there is one with enough rows for a detector."""
    index = _recognize_normal_class(dataset, config.normal_class)
    if index is None:
        if config.requires_detector:
            raise InputError(
                "--false-alarm-rate needs training rows of normal operation. Label them 'normal', "
                "or name their class with --normal-class."
            )
        return None
    row_count = np.count_nonzero(dataset.labels == index)
    min_count = max(_MIN_NORMAL_ROWS, _MIN_NORMAL_WINDOWS * config.window)
    if row_count >= min_count:
        return index
    message = (
        f"The normal class {dataset.names[index]!r} has {row_count} training rows, and a false "
        f"alarm limit for a window of {config.window} needs {min_count}."
    )
    if config.requires_detector or config.window > 1:
        raise InputError(message)
    log.warning("%s It is treated like any other class.", message)
    return None


def _recognize_normal_class(dataset: TrainingDataset, name: str | None) -> int | None:
    """Return the class `name`; by default a seen class with a usual name or no attribute."""
    name_index = NameIndex(dataset.names, "class")
    if name is not None:
        return name_index[name] if name else None
    seen = dataset.seen
    for index in map(name_index.get, NORMAL_CLASS_NAMES):
        if index is not None and seen[index]:
            return index
    (indices,) = np.nonzero(seen & ~dataset.descriptions.any(dim=1).cpu().numpy())
    return int(indices[0]) if len(indices) == 1 else None


def _compute_columns(
    spec: MonitorSpec, rows: np.ndarray, run_offsets: np.ndarray
) -> MonitorColumns:
    """Run the monitor over `rows` as prediction does, with a new window for each run."""
    is_stateless = spec.window == 1 and not any(spec.checks.stuck_rows)
    run_ids = [] if is_stateless else np.cumsum(run_offsets == 0).tolist()
    values, errors = MonitorState(spec).update(rows, {}, run_ids)
    if errors:
        # Such a row does not advance the window, so it repeats the last usable row of its run.
        log.warning("Most readings are missing or stuck in %d training rows.", len(errors))
        is_usable = np.isin(np.arange(len(rows)), list(errors), invert=True)
        if not is_usable.any():
            raise InputError("Most readings are missing or stuck in every training row.")
        usable_indices = np.flatnonzero(is_usable)
        previous = np.searchsorted(usable_indices, np.arange(len(rows)), "right") - 1
        has_previous = (previous >= 0) & (
            np.arange(len(rows)) - usable_indices[previous] <= run_offsets
        )
        values = values[
            usable_indices[np.minimum(previous + ~has_previous, len(usable_indices) - 1)]
        ]
    return MonitorColumns.split(values, spec)


def _fit_monitor(
    dataset: TrainingDataset,
    run_offsets: np.ndarray,
    normal_index: int | None,
    config: MonitorConfig,
) -> MonitorSpec:
    rows = dataset.samples.features
    labels = dataset.labels
    window = int(config.window)
    min_scale = baseline.compute_min_scale(rows)
    if normal_index is None:
        normal_indices = baseline.find_central_rows(rows, labels)
        model = baseline.fit_pooled_baseline(rows, labels, normal_indices, has_window=window > 1)
        # Without a window either, nothing shows that the rows are a time series.
        reference_indices = np.arange(len(rows) if window > 1 else 0)
    else:
        normal_indices = reference_indices = np.flatnonzero(labels == normal_index)
        model = baseline.fit_baseline(rows, normal_indices, min_scale, has_window=window > 1)
    checks = baseline.fit_sensor_checks(rows, labels, model.scale, reference_indices)
    spectrum = baseline.fit_spectrum(rows, labels, run_offsets, normal_indices, model, window)
    try:
        spec = MonitorSpec(window=window, baseline=model, checks=checks, spectrum=spectrum)
    except ValueError as error:
        raise InputError(f"--window {window} is too long: {error}.") from error
    spec, band_statistics = _fit_band_scales(spec, rows, run_offsets, normal_indices)
    if normal_index is None:
        return spec
    detector = control_limits.fit_detector(
        control_limits.compute_held_out_statistics(rows, normal_indices, min_scale, window),
        band_statistics,
        window,
        dataset.names[normal_index],
        float(config.false_alarm_rate or DEFAULT_FALSE_ALARM_RATE),
    )
    return replace(spec, detector=detector)


def _fit_band_scales(
    spec: MonitorSpec, rows: np.ndarray, run_offsets: np.ndarray, normal_indices: np.ndarray
) -> tuple[MonitorSpec, np.ndarray | None]:
    """Return `spec` with the scales of its bands, and their statistic on held-out normal rows."""
    if spec.spectrum is None:
        return spec, None
    offsets = run_offsets[normal_indices]
    full_indices = normal_indices[offsets >= min(spec.lookback_rows, np.median(offsets))]
    features = _compute_columns(spec, rows, run_offsets).features
    log_ratios = features[full_indices, spec.sensor_count : spec.level_dim].astype(float)
    scale = _compute_band_scale(log_ratios)
    spec = replace(spec, spectrum=replace(spec.spectrum, scale=scale.tolist()))
    first, second = log_ratios[: len(log_ratios) // 2 + 1], log_ratios[len(log_ratios) // 2 :]
    held_out = [
        (half - other.mean(0)) / _compute_band_scale(other - other.mean(0))
        for half, other in ((first, second), (second, first))
    ]
    return spec, compute_band_statistic(np.vstack(held_out))


def _compute_band_scale(log_ratios: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.square(log_ratios).mean(0)), _MIN_BAND_SCALE)


def _estimate_normal_confidence(
    dataset: TrainingDataset, is_alarm: np.ndarray, normal_index: int | None, spec: MonitorSpec
) -> float:
    """Return P(normal | no alarm), if half of all rows are normal and faults are equally likely."""
    assert spec.detector is not None
    faults = np.setdiff1d(dataset.labels, [normal_index])
    miss_rates = (
        np.bincount(dataset.labels, ~is_alarm)[faults] / np.bincount(dataset.labels)[faults]
    )
    if len(missed := faults[miss_rates > 0.5]):
        log.warning(
            "The detector misses most training rows of %s, which resemble normal operation.",
            format_names([dataset.names[index] for index in missed]),
        )
    specificity = 1 - spec.detector.false_alarm_rate
    return float(specificity / (specificity + miss_rates.mean()))
