"""A summary of each video's results: how many frames have each label, and when."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from zsl_runtime.inference.writers import escape_cell
from zsl_runtime.results import Predictions, RegionPrediction

SUMMARY_COLUMNS = (
    *("input", "status", "label", "frames", "fraction", "confidence", "first_time", "last_time"),
)
_MAX_NAMED_LABELS = 5


@dataclass
class _LabelTotals:
    first_time: float | None
    last_time: float | None = None
    last_frame: int | None = None
    frame_count: int = 0
    record_count: int = 0
    confidence_sum: float = 0


@dataclass
class ClipSummary:
    """The totals of one video. A label that is in several regions of a frame counts once."""

    first: RegionPrediction
    last: RegionPrediction
    frame_count: int = 1
    totals: dict[tuple[str, str | None], _LabelTotals] = field(default_factory=dict)

    def add(self, prediction: RegionPrediction) -> None:
        """Count the video's next result."""
        self.frame_count += prediction.frame != self.last.frame
        self.last = prediction
        key = (prediction.status, prediction.label)
        totals = self.totals.setdefault(key, _LabelTotals(prediction.time))
        totals.frame_count += prediction.frame != totals.last_frame
        totals.last_frame = prediction.frame
        totals.last_time = prediction.time
        totals.record_count += 1
        totals.confidence_sum += prediction.confidence or 0

    def list_records(self) -> list[dict[str, Any]]:
        """Return a record of `SUMMARY_COLUMNS` for each label, the most frequent first."""
        items = sorted(self.totals.items(), key=lambda item: -item[1].frame_count)
        return [
            {
                "input": self.first.input,
                "status": status,
                "label": label,
                "frames": totals.frame_count,
                "fraction": round(totals.frame_count / self.frame_count, 4),
                "confidence": round(totals.confidence_sum / totals.record_count, 4) or None,
                "first_time": totals.first_time,
                "last_time": totals.last_time,
            }
            for (status, label), totals in items
        ]

    def format_line(self) -> str:
        """Return the summary as a message."""
        records = self.list_records()
        items = [
            f"{record['label'] or record['status']} {record['fraction']:.0%}"
            for record in records[:_MAX_NAMED_LABELS]
        ]
        if len(records) > _MAX_NAMED_LABELS:
            items.append(f"and {len(records) - _MAX_NAMED_LABELS} more")
        return (
            f"{self.first.input}: {self.frame_count} of frames {self.first.frame} to "
            f"{self.last.frame} ({self.first.time:.1f} to {self.last.time:.1f} s): "
            f"{', '.join(items)}."
        )


def summarize_clips(
    results: Iterable[Predictions], report: Callable[[ClipSummary], None]
) -> Iterator[Predictions]:
    """Yield `results`, and call `report` at the end of each video, or when it is interrupted."""
    summary = None
    try:
        for predictions in results:
            for item in predictions:
                if not isinstance(item, RegionPrediction) or item.frame is None:
                    continue
                if summary and (
                    item.input != summary.last.input or item.frame < (summary.last.frame or 0)
                ):
                    report(summary)
                    summary = None
                summary = summary or ClipSummary(item, item)
                summary.add(item)
            yield predictions
    finally:
        if summary:
            report(summary)


def format_summaries(summaries: Iterable[ClipSummary], *, as_json: bool) -> bytes:
    """Return the records of `summaries` as JSON lines, or as CSV with a header."""
    records = [record for summary in summaries for record in summary.list_records()]
    if as_json:
        return "".join(f"{json.dumps(record)}\n" for record in records).encode()
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, SUMMARY_COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        record | {name: escape_cell(record[name]) for name in ("input", "label")}
        for record in records
    )
    return buffer.getvalue().encode(errors="backslashreplace")
