"""The preprocessor of a fault monitor, whose rows are in time order and may have gaps."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.monitor_state import MonitorState
from zsl_runtime.preprocessing.rows import RowPreprocessor
from zsl_runtime.readers.cells import MAX_VALUE
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.gaps import is_gap, parse_rows_with_gaps
from zsl_runtime.readers.number_parser import NumberParser
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.readers.sample_tables import RUN_COLUMN
from zsl_runtime.utils.concurrency import iter_chunks
from zsl_runtime.utils.names import normalize_name


@lru_cache(maxsize=16)
def _find_run_keys(keys: tuple[object, ...], run_columns: tuple[str, ...]) -> list[object]:
    return [key for key in keys if normalize_name(str(key)) in run_columns]


def _parse_plain_value(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        if is_gap(value):
            return math.nan
        raise
    return number if abs(number) <= MAX_VALUE else math.nan


@dataclass(frozen=True, kw_only=True)
class MonitorPreprocessor(RowPreprocessor):
    """Converts rows of `feature_dim` readings to the matrix that `MonitorColumns` describes.

    Each file and each call has a window of its own, which restarts when `group` or `run` changes.
    """

    monitor: MonitorSpec

    @cached_property
    def _run_columns(self) -> tuple[str, ...]:
        sensors = set(map(normalize_name, self.columns))
        return tuple(name for name in ("group", RUN_COLUMN) if name not in sensors)

    def get_run(self, row: Any) -> tuple[str, ...]:
        """Return the `group` and the `run` of a row, as far as it has them."""
        keys = _find_run_keys(tuple(row.keys()), self._run_columns) if hasattr(row, "keys") else []
        return tuple(str(row[key]).strip() for key in keys)

    def batch_labeled_samples(
        self, samples: Any, labels: Sequence[str], batch_size: int
    ) -> Iterator[Batch]:
        """Batch rows that a model is fitted to. As in training, a window has one label and run."""
        if self.monitor.window == 1:
            yield from super().batch_labeled_samples(samples, labels, batch_size)
            return
        run_names = samples.list_run_names() if isinstance(samples, Samples) else []
        rows = samples.features if isinstance(samples, Samples) else samples
        if isinstance(rows, Iterator):
            rows = list(map(self._copy_sample, rows))
        start = 0
        for _, keys in groupby(zip_longest(labels, run_names)):
            end = start + len(list(keys))
            # Rows beyond `labels` are kept, so that the caller can report their number.
            yield from self.batch_samples(
                rows[start : end if end < len(labels) else None], batch_size
            )
            start = end

    def batch_runs(
        self, samples: Samples, is_selected: np.ndarray, batch_size: int
    ) -> Iterator[Batch]:
        """Batch the rows of `samples` that `is_selected` marks. The others still fill the window.

        A window does not restart when the label changes, as prediction has no labels.
        """
        batches = super()._batch_matrix(samples.features, batch_size, "The samples")
        for names, values, errors in self._apply_monitor(batches, deque(samples.list_run_names())):
            indices = np.flatnonzero(is_selected[names[0] : names[-1] + 1]).tolist()
            if indices:
                errors = {new: errors[old] for new, old in enumerate(indices) if old in errors}
                yield Batch([names[index] for index in indices], values[indices], errors)

    def _apply_monitor(self, batches: Iterable[Batch], groups: deque[object]) -> Iterator[Batch]:
        """Run one monitor over `batches`. `groups` is empty, or is filled as they are read."""
        state = MonitorState(self.monitor)
        for batch in batches:
            batch_groups = [groups.popleft() for _ in batch.names] if groups else ()
            values, errors = state.update(batch.values, batch.errors, batch_groups)
            yield batch._replace(values=values, errors=errors)

    def _batch_matrix(self, matrix: Any, batch_size: int, location: str) -> Iterator[Batch]:
        keys = _find_run_keys(tuple(getattr(matrix, "columns", ())), self._run_columns)
        groups = zip(*(map(str, matrix[key].tolist()) for key in keys), strict=True)
        return self._apply_monitor(
            super()._batch_matrix(matrix, batch_size, location), deque(groups)
        )

    def _batch_rows(self, rows: Iterable[Any], batch_size: int) -> Iterator[Batch]:
        groups: deque[object] = deque()

        def read_rows() -> Iterator[Any]:
            for row in rows:
                groups.append(self.get_run(row))
                yield row

        return self._apply_monitor(super()._batch_rows(read_rows(), batch_size), groups)

    def _batch_table(self, path: Path, batch_size: int, options: ReadOptions) -> Iterator[Batch]:
        table = self._open_table(path, options)
        columns = [table.index[name] for name in self.columns]
        run_columns = [table.index[name] for name in self._run_columns if name in table.index]
        state = MonitorState(self.monitor)
        for rows in iter_chunks(table, batch_size):
            batch = self._parse_table_rows(table, rows)
            errors = parse_rows_with_gaps(table, rows, columns, batch.values, batch.errors)
            cells = ([row.cells[column].strip() for row in rows] for column in run_columns)
            groups = list(zip(*cells, strict=True))
            values, errors = state.update(batch.values, errors, groups)
            yield batch._replace(values=values, errors=errors)

    def _parse_values(
        self, row: Any, is_named: bool, parser: NumberParser | None = None
    ) -> list[float]:
        if not self._has_percent_column and (parser is None or parser.decimal_mark == "."):
            with suppress(TypeError, ValueError):  # shortcuts for plain numbers, and with gaps
                if abs(sum(values := list(map(float, row)))) <= MAX_VALUE:
                    return values
            with suppress(ValueError):
                return list(map(_parse_plain_value, row))
        gaps = list(map(is_gap, row))
        readings = [0 if gap else value for value, gap in zip(row, gaps, strict=True)]
        values = super()._parse_values(readings, is_named, parser)
        return [math.nan if gap else value for value, gap in zip(values, gaps, strict=True)]

    def _create_batch(self, features: np.ndarray, errors: dict[int, str], start: int) -> Batch:
        """Keep the non-finite readings, which are sensor faults."""
        return Batch(range(start, start + len(features)), features, errors)
