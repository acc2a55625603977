"""The pipeline of a fault monitor, whose batches come from `MonitorPreprocessor`."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.decision import DecisionRule
from zsl_runtime.errors import InputError
from zsl_runtime.inference.detection import ABNORMALITY_INDEX, DetectionRule, gate_scores
from zsl_runtime.inference.monitor_results import MonitorPredictions
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions, ScoredBatch
from zsl_runtime.inference.sensor_explanation import explain_sensors
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.monitor_state import MonitorColumns
from zsl_runtime.preprocessing.sensor_faults import FAULT_KINDS


def _get_arguments(instance: Any) -> dict[str, Any]:
    return {item.name: getattr(instance, item.name) for item in fields(instance) if item.init}


@dataclass(frozen=True, kw_only=True)
class MonitorPipeline(Pipeline):
    """Adds the detector's decision, the sensor faults and the explanation by sensor.

    The signals of `embed` and `score` have the abnormality as one more column.
    """

    monitor: MonitorSpec

    @classmethod
    def extend(cls, pipeline: Pipeline, monitor: MonitorSpec) -> "MonitorPipeline":
        """Return the stages of `pipeline` behind `monitor`."""
        return cls(**_get_arguments(pipeline), monitor=monitor)

    @cached_property
    def normal_index(self) -> int | None:
        """The class that the detector decides; None without one, or if it has been removed."""
        detector = self.monitor.detector
        return self.bank.index.get(detector.normal_class) if detector else None

    @cached_property
    def sensor_names(self) -> list[str]:
        """The name of each sensor; its number if the columns have no names."""
        numbers = range(1, self.monitor.sensor_count + 1)
        return self.manifest.input.columns or [f"sensor {number}" for number in numbers]

    def get_rule(self, *args: Any, **kwargs: Any) -> DecisionRule:
        """Return the decision rule, which detects first if the normal class is a candidate."""
        rule = super().get_rule(*args, **kwargs)
        detector = self.monitor.detector
        if not detector or self.normal_index is None or self.normal_index not in rule.candidates:
            return rule
        return DetectionRule(
            **_get_arguments(rule),
            normal_index=self.normal_index,
            normal_confidence=detector.normal_confidence,
            diagnosis_rule=rule,
        )

    def list_samples(self, batch: Batch) -> Any:
        """Return the readings of `batch`, which identify its samples."""
        return MonitorColumns.split(batch.values, self.monitor).readings

    def _split_batch(self, batch: Batch) -> tuple[Batch, np.ndarray]:
        """Return the batch of features alone, and the abnormality."""
        columns = MonitorColumns.split(batch.values, self.monitor)
        return batch._replace(values=np.ascontiguousarray(columns.features)), columns.abnormality

    def embed(self, batch: Batch) -> EmbeddedBatch:
        """Return the embeddings of `batch`."""
        batch, abnormality = self._split_batch(batch)
        return _append_signal(super().embed(batch), abnormality)

    def score(self, batch: Batch, *, low_latency: bool = False) -> ScoredBatch:
        """Return the raw scores of `batch`, in which the detector ranks the normal class."""
        batch, abnormality = self._split_batch(batch)
        scored = super().score(batch, low_latency=low_latency)
        if self.normal_index is not None:
            scores = gate_scores(scored.scores, abnormality > 1, self.normal_index)
            scored = scored._replace(scores=scores)
        return scored._replace(embedded=_append_signal(scored.embedded, abnormality))

    def select_alarms(self, pool: EmbeddedBatch) -> EmbeddedBatch:
        """Return the rows of `pool` that are diagnosed, or raise InputError if there is none."""
        if self.normal_index is None:
            return pool
        is_alarm = pool.signals[:, ABNORMALITY_INDEX] > 1
        if not is_alarm.any():
            raise InputError("No row raises an alarm, so there is no fault to adapt to.")
        return EmbeddedBatch(pool.embeddings[is_alarm], pool.signals[is_alarm], pool.errors)

    def name_sensor_faults(self, fault_codes: np.ndarray) -> dict[str, str]:
        """Return the kind of fault of each faulty sensor in one row."""
        return {
            self.sensor_names[sensor]: FAULT_KINDS[int(fault_codes[sensor])]
            for sensor in fault_codes.nonzero()[0].tolist()
        }

    def predict(
        self, batch: Batch, options: PredictionOptions, *, low_latency: bool = False
    ) -> MonitorPredictions:
        """Run every stage on `batch`."""
        predictions = super().predict(batch, options, low_latency=low_latency)
        columns = MonitorColumns.split(batch.values, self.monitor)
        sensors = (
            explain_sensors(self.monitor, self.sensor_names, columns) if options.explain else []
        )
        if options.explain and self.normal_index is not None:
            # The detector chose the normal class, and it reads no attribute.
            for index in np.flatnonzero(predictions.nearest == self.normal_index).tolist():
                predictions.explanations[index] = []
        return MonitorPredictions(
            **_get_arguments(predictions),
            abnormality=columns.abnormality + (0 if self.monitor.detector else np.nan),
            sensor_faults={
                index: self.name_sensor_faults(columns.fault_codes[index])
                for index in np.flatnonzero((columns.fault_codes > 0).any(axis=1)).tolist()
            },
            sensors=sensors,
            is_first=columns.is_first > 0,
        )


def add_monitor(pipeline: Pipeline) -> Pipeline:
    """Return `pipeline` behind its manifest's monitor, if there is one."""
    monitor = pipeline.manifest.input.monitor
    return MonitorPipeline.extend(pipeline, monitor) if monitor else pipeline


def _append_signal(embedded: EmbeddedBatch, signal: np.ndarray) -> EmbeddedBatch:
    return embedded._replace(signals=np.column_stack([embedded.signals, signal]))
