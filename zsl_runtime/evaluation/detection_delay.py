"""The runs of a monitor's test rows: each fault's detection delay, and the false events."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from zsl_runtime.inference.events import EventDetector
from zsl_runtime.inference.monitor_results import MonitorPrediction


class FaultPeriod(NamedTuple):
    """Consecutive rows of one run that have the same fault label.

    Attributes:
        label: The true class.
        start: The index of its first row among all rows.
        end: The index after its last row.
        delay: The number of rows from `start` until an event is open; None if none is by `end`.
    """

    label: str
    start: int
    end: int
    delay: int | None


class RunSummary(NamedTuple):
    """One group of consecutive rows.

    Attributes:
        name: Its group; empty if there are no groups.
        start: The index of its first row.
        end: The index after its last row.
        faults: Its fault periods.
        false_events: The number of events that were confirmed on a normal row.
    """

    name: str
    start: int
    end: int
    faults: list[FaultPeriod]
    false_events: int


def _list_spans(keys: Sequence[str], offset: int) -> list[tuple[str, int, int]]:
    """Return the key, the start and the end of each run of equal `keys`."""
    spans = []
    for key, items in groupby(keys):
        start, offset = offset, offset + len(list(items))
        spans.append((key, start, offset))
    return spans


def _find_open_rows(abnormality: np.ndarray, detector: EventDetector) -> np.ndarray:
    """Return whether an event is open after each row of one run."""
    changes = np.zeros(len(abnormality), int)
    for index, value in enumerate(abnormality.tolist()):
        for event in detector.update(MonitorPrediction("", "seen", abnormality=value)):
            changes[index] += 1 if event.state == "open" else -1
    detector.close()
    return changes.cumsum() > 0


def summarize_runs(
    abnormality: np.ndarray,
    labels: Sequence[str],
    is_normal: np.ndarray,
    groups: Sequence[str],
    detector: EventDetector,
) -> list[RunSummary]:
    """Debounce each run's alarms with `detector`, and compare its events with the labels.

    Args:
        abnormality: That of each row, in time order.
        labels: The true class of each row.
        is_normal: Whether that class is the normal one.
        groups: The group of each row; empty if all rows are one run.
        detector: One that reports open events.
    """
    runs = []
    for name, start, end in _list_spans(groups or [""] * len(labels), 0):
        is_open = _find_open_rows(abnormality[start:end], detector)
        is_confirmation = np.diff(is_open.astype(int), prepend=0) > 0
        faults = []
        for label, fault_start, fault_end in _list_spans(labels[start:end], start):
            if not is_normal[fault_start]:
                open_rows = np.flatnonzero(is_open[fault_start - start : fault_end - start])
                delay = int(open_rows[0]) if len(open_rows) else None
                faults.append(FaultPeriod(label, fault_start, fault_end, delay))
        false_events = int((is_confirmation & is_normal[start:end]).sum())
        runs.append(RunSummary(name, start, end, faults, false_events))
    return runs


def compute_event_metrics(runs: Sequence[RunSummary]) -> dict[str, float | None]:
    """Return the keys that `zsl evaluate --json` adds for a monitor. The delay is in rows."""
    faults = [fault for run in runs for fault in run.faults]
    delays = [fault.delay for fault in faults if fault.delay is not None]
    return {
        "false_alarm_events": sum(run.false_events for run in runs),
        "fault_periods": len(faults),
        "detected_periods": len(delays),
        "median_detection_delay": float(np.median(delays)) if delays else None,
    }
