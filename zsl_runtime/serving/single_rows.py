"""The requests of a fault monitor that have one row and no stream."""

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.inference.streaming import StreamPool
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.preprocessing.monitor_state import MonitorState
from zsl_runtime.results import Prediction


class SingleRowPredictor:
    """Treats each row as the first of a run. It is for one thread.

    It resets and reuses the monitor's state, since creating one takes longer than a row.
    """

    def __init__(self, preprocessor: MonitorPreprocessor) -> None:
        self._preprocessor = preprocessor
        self._state = MonitorState(preprocessor.monitor)
        self._stream_pool = StreamPool()

    def check_window(self) -> None:
        """Raise InputError if the model needs earlier rows, as `Predictor.predict` does."""
        if (window := self._preprocessor.monitor.window) > 1:
            raise InputError(
                f"This model reads a window of {window} rows, and the request has one. Send "
                "consecutive rows together, or open a stream with POST /streams and add ?stream=ID."
            )

    def predict_row(
        self, pipeline: Pipeline, options: PredictionOptions, row: object
    ) -> Prediction:
        """Label `row` with the lowest latency."""
        return self._stream_pool.predict(pipeline, self._preprocessor, options, row)

    def batch_row(self, row: object) -> Batch:
        """Return a batch of `row`, which can be merged with those of other requests."""
        try:
            readings = np.array([self._preprocessor.parse_row(row)], np.float32)
        except (TypeError, ValueError, OverflowError):
            return next(self._preprocessor.batch_samples([row], 1))  # it has the error's message
        self._state.reset()
        return Batch(range(1), *self._state.update_run(readings))
