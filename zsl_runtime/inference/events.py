"""Debouncing of a monitor's rows into alarm events, each with a start, an end and a diagnosis."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from zsl_runtime.errors import InputError
from zsl_runtime.inference.monitor_pipeline import MonitorPipeline
from zsl_runtime.inference.monitor_results import MonitorPrediction
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.inference.record_columns import join_items
from zsl_runtime.inference.writers import escape_cell

START_ROWS = 5
MIN_CLEAR_ROWS = 20


@dataclass(frozen=True)
class Event:
    """A period of abnormal operation.

    Attributes:
        event: Its number, from 1.
        state: "open" when it is confirmed, "cleared" when normal rows end it, or "interrupted" when
            the file, the group or the input does.
        start: The `input` of its first alarm row.
        end: The `input` of its last alarm row; None while it is open.
        alarm_rows: The number of its rows that raised an alarm.
        label: The diagnosis: the class with the largest sum of confidences. None if most alarm rows
            were unknown.
        nearest: That class, even if `label` is None.
        agreement: The fraction of the alarm rows whose nearest class it is.
        sensor_faults: The sensors that were faulty in any alarm row.
        start_columns: The kept columns of the first alarm row.
        end_columns: Those of the last; empty while it is open.
    """

    event: int
    state: str
    start: str
    end: str | None
    alarm_rows: int
    label: str | None
    nearest: str
    agreement: float
    sensor_faults: dict[str, str]
    start_columns: dict[str, Any]
    end_columns: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name. A kept column `time` is `start_time` and `end_time`."""
        values = asdict(self)
        start_columns = values.pop("start_columns")
        end_columns = values.pop("end_columns")
        for name, value in start_columns.items():
            values |= {f"start_{name}": value, f"end_{name}": end_columns.get(name)}
        return values


@dataclass
class _Tally:
    """The alarm rows of one event so far, in memory that does not grow with their number."""

    first: tuple[str, dict[str, Any]]
    last: tuple[str, dict[str, Any]]
    confidences: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    unknown_count: int = 0
    sensor_faults: dict[str, str] = field(default_factory=dict)


class EventDetector:
    """Opens an event after `start_rows` consecutive alarms, and clears it after normal rows.

    Args:
        start_rows: The number of consecutive alarm rows that confirm an event.
        clear_rows: The number of consecutive normal rows that end it.
        reports_open: Also return each event when it is confirmed, as live input needs.
    """

    def __init__(
        self,
        start_rows: int = START_ROWS,
        clear_rows: int = MIN_CLEAR_ROWS,
        *,
        reports_open: bool = True,
    ) -> None:
        if min(start_rows, clear_rows) < 1:
            raise InputError(
                f"start_rows and clear_rows must be at least 1, not {start_rows} and {clear_rows}."
            )
        self._start_rows = start_rows
        self._clear_rows = clear_rows
        self._reports_open = reports_open
        self._tally: _Tally | None = None
        self._is_open = False
        self._normal_count = 0
        self._event_count = 0

    @classmethod
    def create(cls, pipeline: Pipeline, *, reports_open: bool = True) -> "EventDetector":
        """Return the default detector for a model, or raise InputError if it has no alarms."""
        if not isinstance(pipeline, MonitorPipeline) or pipeline.normal_index is None:
            raise InputError(
                "--events needs a model that was trained on sensor rows with a normal class."
            )
        return cls(
            START_ROWS, max(MIN_CLEAR_ROWS, pipeline.monitor.window), reports_open=reports_open
        )

    def update(
        self, prediction: MonitorPrediction, kept_cells: dict[str, Any] | None = None
    ) -> list[Event]:
        """Add the next row, and return the events that it opens or ends.

        A row with an error neither raises nor clears an alarm.
        """
        events = self.close() if prediction.is_first else []
        if prediction.abnormality is None:
            return events
        if prediction.abnormality > 1:
            return events + self._add_alarm(prediction, kept_cells or {})
        self._normal_count += 1
        if not self._is_open or self._normal_count >= self._clear_rows:
            events += self.close("cleared")
        return events

    def _add_alarm(self, prediction: MonitorPrediction, kept_cells: dict[str, Any]) -> list[Event]:
        row = (prediction.input, kept_cells)
        tally = self._tally = self._tally or _Tally(row, row)
        nearest = str(prediction.nearest)
        tally.last = row
        tally.counts[nearest] += 1
        tally.confidences[nearest] = tally.confidences.get(nearest, 0) + (
            prediction.confidence or 0
        )
        tally.unknown_count += prediction.status == "unknown"
        tally.sensor_faults |= prediction.sensor_faults
        self._normal_count = 0
        if self._is_open or tally.counts.total() < self._start_rows:
            return []
        self._is_open = True
        self._event_count += 1
        return [self._create_event(tally, "open")] if self._reports_open else []

    def close(self, state: str = "interrupted") -> list[Event]:
        """End the open event, if there is one, and return it. Call this after the last row."""
        events = [self._create_event(self._tally, state)] if self._tally and self._is_open else []
        self._tally = None
        self._is_open = False
        return events

    def _create_event(self, tally: _Tally, state: str) -> Event:
        nearest = max(tally.confidences, key=tally.confidences.__getitem__)
        row_count = tally.counts.total()
        end, end_columns = (None, {}) if state == "open" else tally.last
        return Event(
            event=self._event_count,
            state=state,
            start=tally.first[0],
            end=end,
            alarm_rows=row_count,
            label=None if 2 * tally.unknown_count > row_count else nearest,
            nearest=nearest,
            agreement=round(tally.counts[nearest] / row_count, 4),
            sensor_faults=dict(tally.sensor_faults),
            start_columns=tally.first[1],
            end_columns=end_columns,
        )


def format_event_header(kept_columns: Iterable[str], *, as_json: bool) -> bytes:
    """Return the CSV header line of events, or nothing for JSON lines."""
    names = [item.name for item in fields(Event) if not item.name.endswith("_columns")]
    names += [f"{edge}_{name}" for name in kept_columns for edge in ("start", "end")]
    return b"" if as_json else _format_csv_rows([names])


def format_events(events: Iterable[Event], *, as_json: bool) -> bytes:
    """Return one UTF-8 record for each event."""
    records = [event.to_dict() for event in events]
    if as_json:
        return "".join(f"{json.dumps(record)}\n" for record in records).encode()
    return _format_csv_rows(record.values() for record in records)


def _format_csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows([escape_cell(join_items(value)) for value in row] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")
