"""The timeline of a monitor's run: its abnormality, its true faults and its diagnoses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zsl_runtime.evaluation.detection_delay import RunSummary
from zsl_train.report.plots import (
    NEUTRAL_COLOR,
    SEEN_COLOR,
    UNSEEN_COLOR,
    create_figure,
    render_figure,
)

MAX_TIMELINES = 24
_MAX_POINTS = 4000
_MIN_ABNORMALITY = 1e-2


class Timeline(NamedTuple):
    """A run and the data URI of its plot."""

    run: RunSummary
    image: str


def plot_timelines(
    runs: Sequence[RunSummary], abnormality: np.ndarray, is_correct: np.ndarray
) -> list[Timeline]:
    """Plot the first `MAX_TIMELINES` runs. The arrays have a value for each row of all runs."""
    return [Timeline(run, _plot_run(run, abnormality, is_correct)) for run in runs[:MAX_TIMELINES]]


def _plot_run(run: RunSummary, abnormality: np.ndarray, is_correct: np.ndarray) -> str:
    figure, axes = create_figure("Row", "Abnormality", (4.8, 2.2))
    # Of a long run, each point is the most abnormal of several rows, so that no alarm is hidden.
    chunks = np.array_split(np.arange(run.start, run.end), min(run.end - run.start, _MAX_POINTS))
    indices = np.array([chunk[abnormality[chunk].argmax()] for chunk in chunks])
    values = np.maximum(abnormality[indices], _MIN_ABNORMALITY)
    rows = indices - run.start + 1
    axes.plot(rows, values, color=NEUTRAL_COLOR, linewidth=0.6)
    axes.axhline(1, color=NEUTRAL_COLOR, linestyle="--", linewidth=0.8)
    for name, color, mask in (
        ("right alarm", SEEN_COLOR, (values > 1) & is_correct[indices]),
        ("wrong alarm", UNSEEN_COLOR, (values > 1) & ~is_correct[indices]),
    ):
        if mask.any():
            axes.plot(rows[mask], values[mask], ".", color=color, markersize=2, label=name)
    spans = [(fault.start - run.start + 0.5, fault.end - fault.start) for fault in run.faults]
    transform = axes.get_xaxis_transform()
    axes.broken_barh(spans, (0, 1), transform=transform, color=NEUTRAL_COLOR, alpha=0.12, lw=0)
    axes.set_yscale("log")
    return render_figure(figure)
