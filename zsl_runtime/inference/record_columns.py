"""The columns that a monitor, regions, frames and `--keep-columns` add to a record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import InputError
from zsl_runtime.results import Prediction

_RESERVED_NAMES = {*Prediction.__dataclass_fields__, "abnormality", "sensor_faults", "sensors"}
_CONFLICT_PREFIX = "input_"


def get_output_name(column: str) -> str:
    """Return a kept column's name in a record, which has a prefix if the record has that name."""
    return _CONFLICT_PREFIX + column if column in _RESERVED_NAMES else column


class ExtraColumns(NamedTuple):
    """The columns after the usual ones.

    Attributes:
        is_monitor: Whether the predictions are `MonitorPrediction`.
        explain: Whether they have `sensors`.
        kept_columns: The input's columns that are repeated.
        has_detector: Whether they have an `abnormality`.
        location_columns: The fields of `RegionPrediction` that any of them may have.
    """

    is_monitor: bool = False
    explain: bool = False
    kept_columns: Sequence[str] = ()
    has_detector: bool = False
    location_columns: Sequence[str] = ()

    @classmethod
    def create(cls, spec: InputSpec, explain: bool, kept_columns: Sequence[str]) -> "ExtraColumns":
        """Return the columns for a model that has the input `spec`."""
        monitor = spec.monitor
        return cls(bool(monitor), explain, kept_columns, bool(monitor and monitor.detector))

    def list_names(self) -> list[str]:
        """Return the names in a CSV header, or raise InputError if one repeats."""
        names = list(self.location_columns)
        names += ["abnormality"] if self.has_detector else []
        names += ["sensor_faults"] if self.is_monitor else []
        names += ["sensors"] if self.is_monitor and self.explain else []
        names += map(get_output_name, self.kept_columns)
        if len(set(names)) < len(names):
            raise InputError(f"--keep-columns repeats a name: {','.join(self.kept_columns)}.")
        return names

    def list_values(self, prediction: Any, kept_cells: dict[str, Any]) -> list[object]:
        """Return the values of `list_names`, for `join_items`."""
        values: list[object] = [getattr(prediction, name, None) for name in self.location_columns]
        if self.has_detector:
            abnormality = prediction.abnormality
            values.append(None if abnormality is None else f"{abnormality:.4f}")
        if self.is_monitor:
            values.append(prediction.sensor_faults)
            if self.explain:
                values.append({name: f"{value:.3g}" for name, value in prediction.sensors or []})
        return values + [kept_cells.get(name) for name in self.kept_columns]

    def extend_record(self, record: dict[str, Any], kept_cells: dict[str, Any]) -> dict[str, Any]:
        """Return a JSON `record` with every location column and the kept cells."""
        for name in self.location_columns:
            record[name] = record.pop(name, None)
        return record | {get_output_name(name): kept_cells.get(name) for name in self.kept_columns}


def join_items(value: object) -> str | None:
    """Return the text of a cell. A mapping is "name (value); name (value)"."""
    if isinstance(value, dict):
        return "; ".join(f"{name} ({item})" for name, item in value.items())
    return None if value is None else str(value)
