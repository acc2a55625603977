"""Temporal smoothing: a weighted moving average of consecutive frames' class probabilities."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.results import STATUSES, Prediction, Predictions, Ranking, SampleLocation

MAX_SMOOTHING_FRAMES = 1000
_MIN_RANKED_CLASSES = 10  # of each frame; the others count as 0


class _Average(NamedTuple):
    ranking: Ranking
    novelty: float
    explanation: Ranking


def compute_weights(frame_count: int) -> np.ndarray:
    """Return a triangular window, which a frame enters and leaves gradually."""
    return np.bartlett(frame_count + 2)[1:-1]


class Smoother:
    """Replaces each result by the average of the last `frame_count` results for its box.

    It works on results, so it follows any engine. It remembers nothing older than its window,
    so that a job which resumes can restore its state.

    Attributes:
        input_options: The options to predict with, before `smooth`.
    """

    def __init__(self, frame_count: int, options: PredictionOptions) -> None:
        if not isinstance(frame_count, Integral) or not 1 <= frame_count <= MAX_SMOOTHING_FRAMES:
            raise InputError(
                f"smooth must be from 1 to {MAX_SMOOTHING_FRAMES} frames, not {frame_count!r}."
            )
        self._weights: list[float] = compute_weights(frame_count).tolist()
        self._options: PredictionOptions = options
        self.input_options: PredictionOptions = options
        if frame_count > 1:
            self.input_options = replace(options, top_k=max(options.top_k, _MIN_RANKED_CLASSES))
        self._windows: dict[Hashable, deque[Prediction]] = {}
        self._classes: Sequence[str] = ()
        self._location: SampleLocation = SampleLocation("")

    def reset(self) -> None:
        """Forget the earlier frames."""
        self._windows.clear()

    def smooth_all(
        self, results: Iterable[Predictions], pipeline: Pipeline
    ) -> Iterator[Predictions]:
        """Smooth the frames of each video in `results`. Photos are left as they are."""
        for predictions in results:
            yield self.smooth(predictions, pipeline, only_frames=True)

    def smooth(
        self, predictions: Predictions, pipeline: Pipeline, *, only_frames: bool = False
    ) -> Predictions:
        """Return the next results, smoothed. A change of video or of classes empties the window."""
        if len(self._weights) == 1:
            return predictions
        if predictions.classes is not self._classes and predictions.classes != self._classes:
            self.reset()
        self._classes = predictions.classes
        rule = pipeline.get_rule(self._options.mode, self._options.only)
        min_confidence = rule.calibration.min_confidence or 0
        result = replace(
            predictions,
            status=predictions.status.copy(),
            nearest=predictions.nearest.copy(),
            confidence=predictions.confidence.copy(),
            novelty=predictions.novelty.copy(),
            top=[ranking[: self._options.top_k] for ranking in predictions.top],
            explanations=list(predictions.explanations),
        )
        for index, (name, item) in enumerate(zip(predictions.inputs, predictions, strict=True)):
            location = name if isinstance(name, SampleLocation) else SampleLocation("")
            window = self._add_frame(location, item)
            if item.error or (only_frames and location.frame is None):
                continue
            average = self._compute_average(window)
            label, confidence = average.ranking[0]
            nearest = pipeline.bank.index[label]
            status = "seen" if pipeline.bank.seen[nearest] else "unseen"
            if average.novelty > rule.novelty_threshold or confidence < min_confidence:
                status = "unknown"
            result.status[index] = STATUSES.index(status)
            result.nearest[index] = nearest
            result.confidence[index] = confidence
            result.novelty[index] = average.novelty
            result.top[index] = average.ranking
            if result.explanations:
                result.explanations[index] = average.explanation
        return result if self._options.top_k > 1 else replace(result, top=[])

    def _add_frame(self, location: SampleLocation, prediction: Prediction) -> deque[Prediction]:
        """Return the window of `location`, newest first, after adding `prediction`."""
        previous = self._location
        if location.input != previous.input or (location.frame or 0) < (previous.frame or 0):
            self.reset()
        self._location = location
        window = self._windows.setdefault(location.box, deque(maxlen=len(self._weights)))
        window.appendleft(prediction)
        return window

    def _compute_average(self, window: Iterable[Prediction]) -> _Average:
        frames = [
            (weight, frame)
            for weight, frame in zip(self._weights, window, strict=False)
            if not frame.error
        ]
        total_weight = sum(weight for weight, _ in frames)
        probabilities: defaultdict[str, float] = defaultdict(float)
        novelty = 0.0
        for weight, frame in frames:
            novelty += weight / total_weight * (frame.novelty or 0)
            for label, probability in frame.top or []:
                probabilities[label] += weight / total_weight * probability
        ranking = sorted(probabilities.items(), key=lambda item: -item[1])[: self._options.top_k]
        explanations = (
            frame.explanation or [] for _, frame in frames if frame.nearest == ranking[0][0]
        )
        return _Average(ranking, novelty, next(explanations, []))
