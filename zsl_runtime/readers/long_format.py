"""A historian's long format, with one (time, tag, value) on each line, as rows of sensors."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.errors import InputError
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.table_header import LONG_FORMAT_NAMES
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.names import normalize_name

_QUALITY_NAMES = ("quality", "status")
_ANNOTATION_NAMES = ("label", "group", "run", "split")
_BAD_QUALITY_PREFIX = "bad"
_MAX_CELLS = 1 << 28


class LongLayout(NamedTuple):
    """The keys of a line's fields: the indices of a table's cells, or the keys of a mapping."""

    time: Any
    tag: Any
    value: Any
    quality: Any
    copied: dict[str, Any]  # the time and the annotations, by their names in a row
    run_keys: list[Any]  # of the `group` and `run` fields that exist

    @classmethod
    def find(cls, keys: dict[str, Any], label_column: str | None = None) -> "LongLayout | None":
        """Return the layout of a header, which `keys` has by name; None if it is not long."""
        names = {normalize_name(name): name for name in keys}

        def find_name(candidates: Iterable[str]) -> str | None:
            return next((names[key] for key in candidates if key in names), None)

        time, tag, value = map(find_name, LONG_FORMAT_NAMES)
        if time is None or tag is None or value is None:
            return None
        annotations = [*_ANNOTATION_NAMES, normalize_name(label_column or "label")]
        copied = {name: keys[name] for name in [time, *map(names.get, annotations)] if name}
        quality = find_name(key for key in _QUALITY_NAMES if key not in annotations)
        run_keys = [keys[names[key]] for key in ("group", "run") if key in names]
        return cls(keys[time], keys[tag], keys[value], keys.get(quality or ""), copied, run_keys)

    def get_run(self, line: Any) -> tuple[Any, ...]:
        """Return the group and the run of `line`, as far as it has them."""
        return tuple(line[key] for key in self.run_keys)


class Pivot:
    """Joins consecutive lines of one time into a row.

    A historian records a tag only when it changes, so a tag that a time lacks keeps its last value.
    It is blank before its first value in a group, and after a line of bad quality.

    Args:
        layout: The fields of a line.
        tags: The columns of a row. Lines of other tags are ignored.
    """

    def __init__(self, layout: LongLayout, tags: Sequence[str]) -> None:
        self._layout = layout
        self._tags = {normalize_name(tag): tag for tag in tags}
        self._blank_row: dict[str, Any] = dict.fromkeys(tags, "")
        self._row = dict(self._blank_row)
        self._key: tuple[Any, Any] | None = None
        self._updated_tags: set[str] = set()
        self._is_pending = False

    def add_line(self, line: Any) -> list[dict[str, Any]]:
        """Return the rows that `line` completes: by a new time, or as the last of all tags."""
        layout = self._layout
        tag = self._tags.get(normalize_name(str(line[layout.tag])))
        if tag is None:
            return []
        rows = []
        key = (layout.get_run(line), line[layout.time])
        if key != self._key:
            rows = self.flush()
            if self._key and key[0] != self._key[0]:
                self._row = dict(self._blank_row)
            self._key = key
            self._updated_tags.clear()
            self._is_pending = True
        quality = "" if layout.quality is None else str(line[layout.quality])
        is_bad = quality.strip().lower().startswith(_BAD_QUALITY_PREFIX)
        self._row[tag] = "" if is_bad else line[layout.value]
        self._row.update((name, line[field]) for name, field in layout.copied.items())
        self._updated_tags.add(tag)
        return rows + self.flush() if len(self._updated_tags) == len(self._tags) else rows

    def flush(self) -> list[dict[str, Any]]:
        """Return the row of the last time, unless it has been returned."""
        rows = [dict(self._row)] if self._is_pending else []
        self._is_pending = False
        return rows


class _PivotedFrame:
    """The part of a pandas frame that `Table` reads."""

    def __init__(self, lines: list[list[str]], layout: LongLayout, tags: list[str]) -> None:
        self.columns = [*layout.copied, *tags]
        self._lines = lines
        self._layout = layout
        self._tags = tags

    def itertuples(self, index: bool) -> Iterator[list[str]]:
        pivot = Pivot(self._layout, self._tags)
        for line in self._lines:
            yield from ([row[name] for name in self.columns] for row in pivot.add_line(line))
        yield from ([row[name] for name in self.columns] for row in pivot.flush())


def _parse_times(texts: Collection[str]) -> list[Any] | None:
    """Return comparable times, if all are numbers or all are in ISO 8601."""
    with suppress(ValueError):
        return list(map(float, texts))
    with suppress(ValueError):
        times = [datetime.fromisoformat(text.strip().replace("Z", "+00:00")) for text in texts]
        if len({time.tzinfo is None for time in times}) == 1:
            return times
    return None


def _sort_lines(table: Table, lines: list[list[str]], layout: LongLayout) -> None:
    """Sort `lines` by group, in the order of appearance, and then by time."""
    texts = dict.fromkeys(line[layout.time] for line in lines)
    times = _parse_times(texts)
    groups = list(map(layout.get_run, lines))
    group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    if times is None:
        _validate_order(table, lines, groups, layout)
    ranks = dict(zip(texts, times or range(len(texts)), strict=True))
    lines.sort(key=lambda line: (group_indices[layout.get_run(line)], ranks[line[layout.time]]))


def _validate_order(
    table: Table, lines: list[list[str]], groups: list[Any], layout: LongLayout
) -> None:
    """Raise InputError unless the order in which times first appear is every tag's order."""
    ranks: dict[str, int] = {}
    last_ranks: dict[tuple[Any, str], int] = {}
    for line, group in zip(lines, groups, strict=True):
        rank = ranks.setdefault(line[layout.time], len(ranks))
        if rank < last_ranks.get((group, line[layout.tag]), 0):
            raise InputError(
                f"{table.path}: the order of times such as {line[layout.time]!r} is unknown. "
                "Write them in ISO 8601, as 2026-01-31T08:00:00, or sort the lines by time."
            )
        last_ranks[group, line[layout.tag]] = rank


def pivot_long_table(
    table: Table,
    *,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    schema: Sequence[ColumnSchema] = (),
) -> Table:
    """Return a table with a row for each time of a long `table`, or any other `table` as it is.

    An export may be ordered by tag, so all its lines are held in memory. The arguments are those of
    `Table`.
    """
    keys = {name: column for column, name in enumerate(table.columns)}
    layout = LongLayout.find(keys, options.label_column)
    expected_tags = [column.name for column in schema] or list(options.columns)
    if layout is None or (expected_tags and all(tag in table.index for tag in expected_tags)):
        return table
    lines = []
    for row in table:
        table.get_text(row, layout.time)  # raises for an invalid row or an empty time
        lines.append(row.cells)
    _sort_lines(table, lines, layout)
    names = dict.fromkeys(line[layout.tag].strip() for line in lines)
    tags = {normalize_name(name): name for name in names if name}
    # A tag with no line is a sensor with no reading, unless all are: then the file is another's.
    if any(normalize_name(tag) in tags for tag in expected_tags):
        tags = {normalize_name(tag): tag for tag in expected_tags}
    if len(tags) * len({line[layout.time] for line in lines}) > _MAX_CELLS:
        raise InputError(f"{table.path}: its tags and times exceed {_MAX_CELLS:,} values.")
    frame: Any = _PivotedFrame(lines, layout, list(tags.values()))
    return Table(table.path, list(layout.copied), frame, options=options, schema=schema)
