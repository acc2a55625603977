"""Refitting a fault monitor to labelled field rows: first its detector, then its diagnosis."""

import dataclasses
import math

import numpy as np
from msgspec.structs import replace

from zsl_runtime.classes.field_samples import FieldSamples
from zsl_runtime.classes.recalibration import (
    CalibrationTargets,
    create_report,
    measure_calibration,
    recalibrate,
)
from zsl_runtime.errors import InputError
from zsl_runtime.inference.detection import ABNORMALITY_INDEX, gate_scores
from zsl_runtime.inference.monitor_pipeline import MonitorPipeline
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.results import CalibrationReport

_LIMIT_MARGIN = 1.001  # so that rounding cannot raise an alarm on a row that ties with the limit


def recalibrate_monitor(
    pipeline: Pipeline, samples: FieldSamples, targets: CalibrationTargets
) -> tuple[Pipeline, CalibrationReport]:
    """Do what `recalibrate` does, but apply the false-alarm rate to the detector, if there is one.

    The diagnosis is refitted on the fault rows that raise an alarm, since only those reach it.
    """
    if not isinstance(pipeline, MonitorPipeline) or pipeline.normal_index is None:
        return recalibrate(pipeline, samples, targets)
    normal_index = pipeline.normal_index
    before = measure_calibration(pipeline, samples)
    is_normal = samples.labels == normal_index
    signals = samples.signals.copy()
    if (rate := targets.false_alarm_rate) is not None:
        factor = _compute_limit_factor(signals[is_normal, ABNORMALITY_INDEX], rate)
        pipeline = _scale_limits(pipeline, factor, rate)
        signals[:, ABNORMALITY_INDEX] /= factor
    is_alarm = signals[:, ABNORMALITY_INDEX] > 1
    samples = samples._replace(
        scores=gate_scores(samples.scores, is_alarm, normal_index), signals=signals
    )
    is_diagnosed = is_alarm & ~is_normal
    if (samples.labels[is_diagnosed] >= 0).any():
        faults = samples._replace(
            scores=samples.scores[is_diagnosed],
            signals=signals[is_diagnosed],
            labels=samples.labels[is_diagnosed],
        )
        pipeline, _ = recalibrate(pipeline, faults, CalibrationTargets(targets.precision))
    elif rate is None or targets.precision is not None:
        raise InputError(
            "No row of a listed fault raises an alarm, so there is no diagnosis to calibrate. "
            "Normal rows alone can set only --false-alarm-rate."
        )
    return pipeline, create_report(before, pipeline, samples)


def _compute_limit_factor(normal_abnormality: np.ndarray, rate: float) -> float:
    """Return the abnormality that at most `rate` of new normal rows exceed."""
    if rate == 0 or (len(normal_abnormality) + 1) * rate < 1:
        needed = f"{math.ceil(1 / rate) - 1} normal rows" if rate else "a rate above 0"
        raise InputError(
            f"A false-alarm rate of {rate} needs at least {needed}, and there are "
            f"{len(normal_abnormality)} normal rows."
        )
    rank = min(math.ceil((len(normal_abnormality) + 1) * (1 - rate)), len(normal_abnormality))
    return max(float(np.sort(normal_abnormality)[rank - 1]), 1e-6) * _LIMIT_MARGIN


def _scale_limits(pipeline: MonitorPipeline, factor: float, rate: float) -> MonitorPipeline:
    detector = pipeline.monitor.detector
    assert detector is not None
    detector = replace(
        detector,
        false_alarm_rate=float(rate),
        limits=[factor * limit for limit in detector.limits],
        spectrum_limit=factor * detector.spectrum_limit,
    )
    monitor = replace(pipeline.monitor, detector=detector)
    manifest = replace(pipeline.manifest, input=replace(pipeline.manifest.input, monitor=monitor))
    return dataclasses.replace(pipeline, manifest=manifest, monitor=monitor)
