"""The results of a fault monitor, which add to those of any model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

import numpy as np

from zsl_runtime.results import Prediction, Predictions, Ranking

_get_prediction_fields = attrgetter(*(item.name for item in fields(Prediction)))


@dataclass(frozen=True, slots=True)
class MonitorPrediction(Prediction):
    """The result for one row of a fault monitor.

    Attributes:
        abnormality: The detector's statistic divided by its limit: above 1 is an alarm. None if
            the model has no normal class, or the row has an error.
        sensor_faults: "missing", "dropout" or "stuck", for each sensor that was not used.
        sensors: The sensors that deviate most, in standard deviations, if `explain` is set.
        is_first: Whether the row starts a file, a group or a stream. It is not in `to_dict`.
    """

    abnormality: float | None = None
    sensor_faults: dict[str, str] = field(default_factory=dict)
    sensors: Ranking | None = None
    is_first: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name, omitting the rankings that were not asked for."""
        values = Prediction.to_dict(self)
        del values["is_first"]
        if self.sensors is None:
            del values["sensors"]
        return values


@dataclass(frozen=True, kw_only=True)
class MonitorPredictions(Predictions):
    """The results for many rows of a fault monitor. See `MonitorPrediction`.

    Attributes:
        abnormality: NaN if the model has no normal class.
        sensor_faults: The faults of each index whose row has any.
        sensors: Each row's deviating sensors; empty unless `explain` is set.
        is_first: Whether each row starts a file or a group.
    """

    abnormality: np.ndarray
    sensor_faults: dict[int, dict[str, str]]
    sensors: list[Ranking]
    is_first: np.ndarray

    @classmethod
    def concatenate(cls, classes: Sequence[str], parts: Sequence[Any]) -> "MonitorPredictions":
        """Join the results of at least one consecutive batch."""
        offsets = np.cumsum([0, *map(len, parts)]).tolist()
        return cls(
            **vars(Predictions.concatenate(classes, parts)),
            abnormality=np.concatenate([part.abnormality for part in parts]),
            sensor_faults={
                offset + index: faults
                for offset, part in zip(offsets, parts, strict=False)
                for index, faults in part.sensor_faults.items()
            },
            sensors=[ranking for part in parts for ranking in part.sensors],
            is_first=np.concatenate([part.is_first for part in parts]),
        )

    def __iter__(self) -> Iterator[MonitorPrediction]:
        rows = zip(
            super().__iter__(), self.abnormality.tolist(), self.is_first.tolist(), strict=True
        )
        for index, (prediction, abnormality, is_first) in enumerate(rows):
            is_judged = prediction.error is None
            yield MonitorPrediction(
                *_get_prediction_fields(prediction),
                abnormality=abnormality if is_judged and abnormality >= 0 else None,  # type: ignore[misc]
                sensor_faults=self.sensor_faults.get(index, {}),
                sensors=self.sensors[index] if self.sensors and is_judged else None,
                is_first=is_first,
            )
