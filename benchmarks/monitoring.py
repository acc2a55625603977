"""Tennessee Eastman as a fault monitor: train on the training runs, test on independent ones."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from benchmarks.common import TEP_DIRECTORY, TEP_SAMPLES, export_predictor, print_header, print_row
from benchmarks.sensors import FAULT_COUNT, PUBLISHED_GROUPS
from zsl_runtime import Predictor, evaluate
from zsl_runtime.metrics import compute_roc_auc
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_train import Run, train
from zsl_train.data.multiple_tables import read_training_tables

WINDOW = 20
GROUP_COUNT = 40
_NORMAL_RUN = "d00_te"
_INVISIBLE_FAULTS = ["fault_3", "fault_9", "fault_15"]
_COLUMNS = (
    "ZSL",
    "H",
    "False alarms, %",
    "False events",
    "Missed, %",
    "Missed without 3, 9, 15, %",
    "Seen rejected, %",
    "Novelty ROC area",
)


@cache
def read_training_runs() -> Samples:
    """Return the fifteen faults' training rows, then the normal ones."""
    return read_training_tables([TEP_SAMPLES, TEP_DIRECTORY / "normal.csv"])


@cache
def read_test_runs() -> Samples:
    """Return the rows of the test runs."""
    return read_samples(TEP_DIRECTORY / "test_runs.csv", columns=read_training_runs().columns)


def draw_groups() -> list[tuple[int, ...]]:
    """Return the seeded random groups of three unseen faults."""
    groups = list(combinations(range(1, FAULT_COUNT + 1), 3))
    return [
        groups[index] for index in np.random.default_rng(0).permutation(len(groups))[:GROUP_COUNT]
    ]


def train_monitor(unseen_faults: Sequence[int], window: int, samples: Samples | None = None) -> Run:
    """Train with the default settings, by default on the training runs."""
    classes = TEP_DIRECTORY / "attributes_with_normal.csv"
    unseen = [f"fault_{fault}" for fault in unseen_faults]
    return train(samples or read_training_runs(), classes, unseen=unseen, window=window)


def measure_monitor(predictor: Predictor) -> list[float]:
    """Return the values of `_COLUMNS`. False alarms and events are those of the normal run."""
    evaluation = evaluate(predictor, read_test_runs())
    metrics = evaluation.to_dict()
    labels = np.array(evaluation.samples.labels)
    is_alarm = evaluation.abnormality > 1
    is_listed_fault = (evaluation.labels >= 0) & (labels != "normal")
    (normal_run,) = (run for run in evaluation.runs if run.name == _NORMAL_RUN)
    is_seen_fault = is_listed_fault & predictor.pipeline.bank.seen[evaluation.labels]
    novelty = evaluation.novelty
    return [
        metrics["zsl"],
        metrics["h"],
        100 * is_alarm[normal_run.start : normal_run.end].mean(),
        normal_run.false_events,
        100 * (~is_alarm[is_listed_fault]).mean(),
        100 * (~is_alarm[is_listed_fault & ~np.isin(labels, _INVISIBLE_FAULTS)]).mean(),
        100 * evaluation.unknown[is_seen_fault].mean(),
        compute_roc_auc(novelty[evaluation.labels < 0], novelty[is_listed_fault]),
    ]


def accuracy(
    windows: Sequence[int] = (1, WINDOW),
    create_predictor: Callable[[Run], Predictor] = export_predictor,
) -> None:
    """Print the means over the published groups and over the random ones."""
    print_header("Window", "Groups", *_COLUMNS)
    for window in windows:
        for name, groups in (("A to D", PUBLISHED_GROUPS.values()), ("Random", draw_groups())):
            rows = [
                measure_monitor(create_predictor(train_monitor(group, window))) for group in groups
            ]
            print_row(window, name, *np.mean(rows, axis=0))


def _get_normal_run() -> np.ndarray:
    samples = read_test_runs()
    return samples.features[np.array(samples.runs) == _NORMAL_RUN]


def dead_sensors(create_predictor: Callable[[Run], Predictor] = export_predictor) -> None:
    """Print the largest rise in false alarms on the normal run, when one sensor dies at row 100."""
    rows = _get_normal_run()
    print_header("Window", "Blank", "Zero", "Frozen", "Frozen at 10 deviations")
    for window in (1, WINDOW):
        predictor = create_predictor(train_monitor(PUBLISHED_GROUPS["A"], window))
        normal_index = predictor.classes.index("normal")
        baseline = (predictor.predict_batch(rows).nearest != normal_index).mean()
        rises = []
        for values in (np.nan * rows[0], 0 * rows[0], rows[99], rows[99] + 10 * rows.std(0)):
            rates = []
            for sensor, value in enumerate(values):
                changed = rows.copy()
                changed[100:, sensor] = value
                rates.append((predictor.predict_batch(changed).nearest != normal_index).mean())
            rises.append(100 * (max(rates) - baseline))
        print_row(window, *rises)


def stream_speed(
    windows: Sequence[int] = (1, WINDOW, 200),
    create_predictor: Callable[[Run], Predictor] = export_predictor,
) -> None:
    """Print the CPU time of `open_stream().predict` for a row, at best of five runs."""
    samples = read_training_runs()
    # A window of 200 needs 1,000 normal rows, so these models also get the normal test run.
    normal_rows = _get_normal_run()
    samples = replace(
        samples,
        labels=samples.labels + ["normal"] * len(normal_rows),
        features=np.vstack([samples.features, normal_rows]),
        runs=samples.runs + [_NORMAL_RUN] * len(normal_rows),
    )
    print_header("Window", "Normal row, µs", "Alarm row, µs")
    for window in windows:
        predictor = create_predictor(train_monitor(PUBLISHED_GROUPS["A"], window, samples))
        cells = []
        for label in ("normal", "fault_4"):
            rows = list(samples.features[np.array(samples.labels) == label])
            stream = predictor.open_stream()
            durations = []
            for _ in range(5):
                start_time = time.process_time()
                for row in rows:
                    stream.predict(row)
                durations.append(time.process_time() - start_time)
            cells.append(1e6 * min(durations) / len(rows))
        print_row(window, *cells)


def main() -> None:
    """Run every part."""
    accuracy()
    dead_sensors()
    stream_speed()
