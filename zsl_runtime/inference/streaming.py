"""Prediction of one sample at a time, as each arrives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.inference.detection import NORMAL_NOVELTY_OFFSET, DetectionRule, get_normal_score
from zsl_runtime.inference.monitor_pipeline import MonitorPipeline
from zsl_runtime.inference.monitor_results import MonitorPrediction
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.inference.row_rule import RowRule
from zsl_runtime.inference.smoothing import Smoother
from zsl_runtime.preprocessing.base import Batch, Preprocessor
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.preprocessing.monitor_state import MonitorColumns, MonitorState
from zsl_runtime.preprocessing.rows import format_row_error
from zsl_runtime.readers.cells import MAX_VALUE
from zsl_runtime.results import Prediction


class Stream:
    """Labels the samples of one source, in order. It is for one thread at a time.

    Args:
        get_pipeline: Returns the current pipeline, so that a change of classes takes effect.
        preprocessor: The model's preprocessor.
        options: The options of every prediction.
        smooth: The number of consecutive samples whose probabilities are averaged.
    """

    def __init__(
        self,
        get_pipeline: Callable[[], Pipeline],
        preprocessor: Preprocessor,
        options: PredictionOptions,
        smooth: int = 1,
    ) -> None:
        self._smoother = Smoother(smooth, options)
        self._get_pipeline = get_pipeline
        self._preprocessor = preprocessor
        self._options = options
        self._sample_count = 0

    def _create_name(self, name: str | None) -> str:
        self._sample_count += 1
        return str(self._sample_count - 1) if name is None else name

    def _predict_batch(self, batch: Batch) -> Any:
        pipeline = self._get_pipeline()
        predictions = pipeline.predict(batch, self._smoother.input_options, low_latency=True)
        (prediction,) = self._smoother.smooth(predictions, pipeline)
        return prediction

    def reset(self) -> None:
        """Forget the earlier samples."""
        self._sample_count = 0
        self._smoother.reset()

    def predict(self, sample: object, name: str | None = None) -> Prediction:
        """Label the next sample. Its `input` is `name`, or else its index in the stream."""
        (batch,) = self._preprocessor.batch_samples([sample], 1)
        return self._predict_batch(batch._replace(names=[self._create_name(name)]))

    def reject(self, cause: object, name: str | None = None) -> Prediction:
        """Return the record of the next sample, which cannot be read because of `cause`."""
        return Prediction(self._create_name(name), "error", error=format_row_error(cause))


class MonitorStream(Stream):
    """The stream of a fault monitor, which owns a window. Its records are those of a batch."""

    _get_pipeline: Callable[[], MonitorPipeline]
    _preprocessor: MonitorPreprocessor

    def __init__(
        self,
        get_pipeline: Callable[[], Any],
        preprocessor: MonitorPreprocessor,
        options: PredictionOptions,
    ) -> None:
        super().__init__(get_pipeline, preprocessor, options)
        self._monitor = preprocessor.monitor
        self._state = MonitorState(self._monitor)
        self._row_shape = (preprocessor.feature_dim,)
        self._needs_ranking = options.top_k > 1 or options.explain
        self._use_pipeline(get_pipeline())

    def _use_pipeline(self, pipeline: MonitorPipeline) -> None:
        rule = pipeline.get_rule(self._options.mode, self._options.only)
        self._row_rule = RowRule(rule.diagnosis_rule if isinstance(rule, DetectionRule) else rule)
        self._rule = rule
        self._pipeline = pipeline
        if pipeline.monitor is not self._monitor:  # calibration has moved the limits
            self._monitor = pipeline.monitor
            self._state = MonitorState(self._monitor)

    def reset(self) -> None:
        """Forget the earlier rows."""
        self._sample_count = 0
        self._state.reset()

    def reject(self, cause: object, name: str | None = None) -> MonitorPrediction:
        """Return the record of the next row, which cannot be read because of `cause`."""
        return MonitorPrediction(self._create_name(name), "error", error=format_row_error(cause))

    def predict(self, sample: object, name: str | None = None) -> MonitorPrediction:
        """Label the next row. Its `input` is `name`, or else its index in the stream."""
        try:
            row = self._parse_row(sample)
        except (TypeError, ValueError, OverflowError) as error:
            return self.reject(error, name)
        name = self._create_name(name)
        if (pipeline := self._get_pipeline()) is not self._pipeline:
            self._use_pipeline(pipeline)
        self._state.set_group(
            () if type(sample) is np.ndarray else self._preprocessor.get_run(sample)
        )
        values, errors = self._state.update_run(row)
        if errors or self._needs_ranking:
            return self._predict_batch(Batch([name], values, errors))
        return self._predict_row(name, values)

    def _parse_row(self, sample: Any) -> np.ndarray:
        """Return the float32 readings, (1, sensors)."""
        if not (
            type(sample) is np.ndarray
            and sample.shape == self._row_shape
            and sample.dtype.kind == "f"
        ):
            sample = np.array(self._preprocessor.parse_row(sample), np.float64)
        if sample.dtype != np.float32:  # a reading beyond float32 is missing, and no overflow
            sample = np.where(np.abs(sample) <= MAX_VALUE, sample, np.nan).astype(np.float32)
        return sample[None]

    def _predict_row(self, name: str, values: np.ndarray) -> MonitorPrediction:
        """Do what `MonitorPipeline.predict` does, without its arrays for many rows."""
        pipeline = self._pipeline
        rule = self._rule
        columns = MonitorColumns.split(values, pipeline.monitor)
        abnormality = columns.abnormality.item()
        if isinstance(rule, DetectionRule) and abnormality <= 1:  # no graph needs to run
            nearest = rule.normal_index
            confidence = float(np.float32(rule.normal_confidence))
            novelty = float(np.float32(abnormality + NORMAL_NOVELTY_OFFSET))
            is_unknown = False
        else:
            nearest, confidence, novelty, is_unknown = self._diagnose(columns)
        class_name = pipeline.bank.names[nearest]
        return MonitorPrediction(
            name,
            "unknown" if is_unknown else "seen" if pipeline.bank.seen[nearest] else "unseen",
            None if is_unknown else class_name,
            class_name,
            confidence,
            novelty,
            abnormality=abnormality if pipeline.monitor.detector else None,
            sensor_faults=pipeline.name_sensor_faults(columns.fault_codes[0]),
            is_first=columns.is_first.item() > 0,
        )

    def _diagnose(self, columns: MonitorColumns) -> tuple[int, float, float, bool]:
        """Return the nearest class, its confidence, the novelty and whether the row is unknown."""
        pipeline = self._pipeline
        embeddings, signals = pipeline.head.embed(columns.features)
        scores = pipeline.head.score(embeddings, pipeline.bank)
        if pipeline.normal_index is not None:
            scores[0, pipeline.normal_index] = get_normal_score(columns.abnormality.item() > 1)
        nearest, confidence, novelty, is_unknown = self._row_rule.decide(scores, signals)
        return nearest, confidence, novelty, is_unknown or nearest == pipeline.normal_index


class StreamPool:
    """Labels unrelated rows with reused streams, since creating one takes longer than a row."""

    def __init__(self) -> None:
        self._idle_streams: list[tuple[Pipeline, PredictionOptions, MonitorStream]] = []

    def predict(
        self,
        pipeline: Pipeline,
        preprocessor: MonitorPreprocessor,
        options: PredictionOptions,
        sample: object,
    ) -> MonitorPrediction:
        """Label `sample` as the first row of a stream. Threads may call this concurrently."""
        try:
            stream_pipeline, stream_options, stream = self._idle_streams.pop()
            is_reusable = stream_pipeline is pipeline and stream_options == options
        except IndexError:
            is_reusable = False
        if not is_reusable:
            stream = MonitorStream(lambda: pipeline, preprocessor, options)
        stream.reset()
        prediction = stream.predict(sample)
        self._idle_streams.append((pipeline, options, stream))
        return prediction


def open_stream(
    get_pipeline: Callable[[], Pipeline],
    preprocessor: Preprocessor,
    options: PredictionOptions,
    smooth: int = 1,
) -> Stream:
    """Return the stream that suits the model, or raise InputError if `options` do not."""
    if isinstance(preprocessor, MonitorPreprocessor):
        if smooth != 1:
            raise InputError("smooth is for frames. Train a sensor model with --window instead.")
        return MonitorStream(get_pipeline, preprocessor, options)
    get_pipeline().get_rule(options.mode, options.only)
    return Stream(get_pipeline, preprocessor, options, smooth)
