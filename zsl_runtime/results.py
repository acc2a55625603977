"""The result types of prediction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

Ranking = list[tuple[str, float]]
Status = Literal["seen", "unseen", "unknown", "error"]
STATUSES: tuple[Status, ...] = ("seen", "unseen", "unknown", "error")
_REQUIRED_FIELDS = ("input", "status", "label", "nearest", "confidence", "novelty", "error")
_OPTIONAL_FIELDS = ("top", "explanation")


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one sample.

    Attributes:
        input: The path, `file:row`, or the index of a sample from memory.
        status: Whether the class is seen or unseen, or the sample was rejected or unreadable.
        label: The predicted class; None if `status` is "unknown" or "error".
        nearest: The best class, even if `status` is "unknown".
        confidence: The calibrated probability that `nearest` is correct.
        novelty: Higher means less similar to every listed class.
        error: Why the sample could not be read.
        top: The best classes and their probabilities, if `top_k` exceeds 1.
        explanation: Attributes or words and their effects, if `explain` is set.
    """

    input: str
    status: Status
    label: str | None = None
    nearest: str | None = None
    confidence: float | None = None
    novelty: float | None = None
    error: str | None = None
    top: Ranking | None = None
    explanation: Ranking | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name, omitting `top` and `explanation` if they are None."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return {
            name: value
            for name, value in values.items()
            if value is not None or name not in _OPTIONAL_FIELDS
        }


@dataclass(frozen=True, slots=True)
class RegionPrediction(Prediction):
    """The result for a region of an image, a frame of a video, or a region of a frame.

    Attributes:
        frame: The frame's index in its video, from 0.
        time: The seconds since the video's first frame.
        x_min: The box's left edge, in pixels of the upright image.
        y_min: Its top edge.
        x_max: Its right edge, exclusive.
        y_max: Its bottom edge, exclusive.
        detection_category: The detector's class of the box.
        detection_confidence: The detector's confidence in the box.
    """

    frame: int | None = None
    time: float | None = None
    x_min: float | None = None
    y_min: float | None = None
    x_max: float | None = None
    y_max: float | None = None
    detection_category: str | None = None
    detection_confidence: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name, omitting those that do not apply."""
        values = Prediction.to_dict(self).items()
        return {
            name: value for name, value in values if value is not None or name in _REQUIRED_FIELDS
        }


class SampleLocation(NamedTuple):
    """The name of a region or a frame in a batch. See `RegionPrediction`."""

    input: str
    frame: int | None = None
    time: float | None = None
    box: tuple[float, float, float, float] | None = None
    detection_category: str | None = None
    detection_confidence: float | None = None

    def __str__(self) -> str:
        return self.input

    def extend_prediction(self, prediction: Prediction) -> RegionPrediction:
        """Return `prediction` with this location."""
        # JSON has no NaN, and a whole number of pixels is written as an integer.
        x_min, y_min, x_max, y_max = (
            None if not math.isfinite(value) else int(value) if value % 1 == 0 else value
            for value in self.box or [math.nan] * 4
        )
        return RegionPrediction(
            **{item.name: getattr(prediction, item.name) for item in fields(Prediction)},
            frame=self.frame,
            time=self.time,
            x_min=x_min,
            y_min=y_min,
            x_max=x_max,
            y_max=y_max,
            detection_category=self.detection_category,
            detection_confidence=self.detection_confidence,
        )


@dataclass(frozen=True)
class Predictions:
    """The results for many samples, as arrays. Iterating yields a `Prediction` for each.

    At the indices in `errors`, every array but `status` is undefined.

    Attributes:
        classes: The class names at the time of prediction.
        inputs: Each sample's path, `file:row` or index, or its `SampleLocation`.
        status: Indices into `STATUSES`.
        nearest: Indices into `classes`.
        confidence: See `Prediction`.
        novelty: See `Prediction`.
        errors: The message for each index whose sample could not be read.
        top: Each sample's best classes; empty unless `top_k` exceeds 1.
        explanations: Each sample's explanation; empty unless `explain` is set.
    """

    classes: Sequence[str]
    inputs: Sequence[object]
    status: np.ndarray
    nearest: np.ndarray
    confidence: np.ndarray
    novelty: np.ndarray
    errors: dict[int, str]
    top: list[Ranking] = field(default_factory=list)
    explanations: list[Ranking] = field(default_factory=list)

    @classmethod
    def concatenate(cls, classes: Sequence[str], parts: Sequence["Predictions"]) -> "Predictions":
        """Join the results of consecutive batches that were predicted with `classes`."""
        offsets = np.cumsum([0, *map(len, parts)]).tolist()
        inputs: Sequence[object] = range(offsets[-1])
        if not all(isinstance(part.inputs, range) for part in parts):
            inputs = list(chain.from_iterable(part.inputs for part in parts))
        return cls(
            classes=classes,
            inputs=inputs,
            status=_concatenate_arrays([part.status for part in parts]),
            nearest=_concatenate_arrays([part.nearest for part in parts]),
            confidence=_concatenate_arrays([part.confidence for part in parts]),
            novelty=_concatenate_arrays([part.novelty for part in parts]),
            errors={
                offset + index: message
                for offset, part in zip(offsets, parts, strict=False)
                for index, message in part.errors.items()
            },
            top=[ranking for part in parts for ranking in part.top],
            explanations=[ranking for part in parts for ranking in part.explanations],
        )

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator[Prediction]:
        arrays = (self.status, self.nearest, self.confidence, self.novelty)
        rows = zip(self.inputs, *(array.tolist() for array in arrays), strict=True)
        for index, (name, status, nearest, confidence, novelty) in enumerate(rows):
            if index in self.errors:
                prediction = Prediction(str(name), "error", error=self.errors[index])
            else:
                # Positional arguments are faster, and this runs for every row of a table.
                prediction = Prediction(
                    str(name),
                    STATUSES[status],
                    None if STATUSES[status] == "unknown" else self.classes[nearest],
                    self.classes[nearest],
                    confidence,
                    novelty,
                    None,
                    self.top[index] if self.top else None,
                    self.explanations[index] if self.explanations else None,
                )
            yield name.extend_prediction(prediction) if type(name) is SampleLocation else prediction

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return `Prediction.to_dict()` of each sample."""
        return [prediction.to_dict() for prediction in self]


@dataclass(frozen=True)
class CalibrationReport:
    """The result of `Predictor.calibrate`.

    Attributes:
        before: The parameters, and the metrics on the calibration samples, before the refit.
        after: The same after it. These metrics are optimistic, as the refit saw the samples.
        sample_count: The number of samples that were used.
        unlisted_count: The number of those whose label is not a listed class.
        skipped_count: The number of training samples, earlier examples and repeats.
        errors: The message for each sample that could not be read.
    """

    before: dict[str, float | None]
    after: dict[str, float | None]
    sample_count: int
    unlisted_count: int
    skipped_count: int
    errors: list[str]


def _concatenate_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.empty(0, int)
