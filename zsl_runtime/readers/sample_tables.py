"""What tables of images and of sensors share: the header, and the label, group and split."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.long_format import pivot_long_table
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.names import coerce_name, format_names, format_suggestion, normalize_name

Split = Literal["train", "test"]

RESERVED_COLUMNS = ("path", "label", "split", "group")
RUN_COLUMN = "run"  # not reserved, since a sensor may have this name
# Validation rows are accepted, but belong to neither split.
SPLITS_BY_NAME: dict[str, Split | None] = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "test": "test",
    "testing": "test",
    "val": None,
    "valid": None,
    "validation": None,
}


@dataclass
class Annotations:
    """The label, group, split name and run of each sample. A list is empty if the data has none."""

    labels: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Annotations":
        """Return the annotations of the samples at `indices`."""

        def select_items(items: list[str]) -> list[str]:
            return [items[index] for index in indices] if items else []

        return Annotations(
            labels=select_items(self.labels),
            groups=select_items(self.groups),
            splits=select_items(self.splits),
            runs=select_items(self.runs),
        )

    def add_rows(
        self, table: Table, rows: Sequence[Row], read_label: Callable[[Row], str] | None
    ) -> None:
        """Append the annotations of `rows`. If `read_label` is None, their labels are empty."""
        self.labels += map(read_label, rows) if read_label else [""] * len(rows)
        if (split_column := table.index.get("split")) is not None:
            self.splits += [row.cells[split_column] for row in rows]
        if (group_column := table.index.get("group")) is not None:
            self.groups += [table.get_text(row, group_column) for row in rows]
        if (run_column := table.index.get(RUN_COLUMN)) is not None:
            self.runs += [row.cells[run_column].strip() for row in rows]


def open_sample_table(
    path: Path,
    columns: Sequence[str] = (),
    *,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    schema: Sequence[ColumnSchema] = (),
) -> Table:
    """Open a table of samples. The sensor names in `columns` help to locate its header."""
    hints = [*filter(None, [options.label_column]), *columns, *RESERVED_COLUMNS]
    table = Table(path, hints=hints, options=options, schema=schema)
    return pivot_long_table(table, options=options, schema=schema)


def parse_split(value: str, location: str) -> Split | None:
    """Return the split that `value` names; None for validation."""
    key = normalize_name(value)
    if key not in SPLITS_BY_NAME:
        raise InputError(f"{location}: the split must be 'train', 'test' or 'val', not {value!r}.")
    return SPLITS_BY_NAME[key]


def filter_rows(table: Table, split: Split | None) -> Iterable[Row]:
    """Return the rows in `split`; all rows if it is None or `table` has no `split` column."""
    column = table.index.get("split")
    if not split or column is None:
        return table
    return (
        row
        for row in table
        if parse_split(row.cells[column], table.format_location(row, column)) == split
    )


def create_label_reader(table: Table, options: ReadOptions) -> Callable[[Row], str] | None:
    """Return a function that gives a row's label; None if `table` has no label column."""
    column = table.index[options.label_column] if options.label_column else table.index.get("label")
    if column is None:
        return None
    get_label = cache(coerce_name)  # rows of one class then share one string
    return lambda row: get_label(table.get_text(row, column))


def create_missing_label_error(table: Table) -> InputError:
    """Return the error for a table that has no label column."""
    return InputError(
        f"{table.path}: there is no column 'label'.{format_suggestion('label', table.columns)} "
        f"Name the column of labels with --label-column: the columns are "
        f"{format_names(table.columns, max_count=10)}."
    )


def read_frame_annotations(
    table: Table, frame: Any, annotations: Annotations, split: Split | None
) -> tuple[np.ndarray, Annotations]:
    """Return the indices of a frame's rows in `split`, and their annotations.

    Args:
        table: The head of `frame`.
        frame: A pandas frame.
        annotations: The labels of all rows, and any groups that replace the `group` column.
        split: The split to select; None for all rows.
    """

    def read_column(column: int) -> list[str]:
        series = frame.iloc[indices, column]
        if (is_missing := series.isna().to_numpy()).any():
            raise InputError(
                f"Sample {indices[is_missing.argmax()] + 1}: column {table.columns[column]!r} is "
                "empty. Fill it in, or remove the sample."
            )
        return list(map(coerce_name, series.tolist()))

    indices = np.arange(len(frame))
    split_column = table.index.get("split")
    splits = [] if split_column is None else read_column(split_column)
    if split and splits:
        location = f"{table.path}, column 'split'"
        indices = indices[[parse_split(name, location) == split for name in splits]]
        if not len(indices):
            raise InputError(f"{table.path}: there are no {split} samples in it.")
        annotations = annotations.take(indices)
    groups = annotations.groups
    if not groups and (group_column := table.index.get("group")) is not None:
        groups = read_column(group_column)
    run_column = table.index.get(RUN_COLUMN)
    runs = [] if run_column is None else list(map(str, frame.iloc[indices, run_column].tolist()))
    return indices, Annotations(annotations.labels, groups, [] if split else splits, runs)
