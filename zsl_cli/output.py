"""Terminal output: results go to stdout, and messages to stderr.

Class names and paths come from users' files, so they are never parsed as markup, and their control
characters are escaped.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

import msgspec
import typer

from zsl_runtime.utils.names import escape_control_characters

EXIT_PARTIAL_FAILURE = 1  # the command finished, but some inputs, methods or checks failed
EXIT_ERROR = 2
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE, as a shell reports it

_COLUMN_GAP = "  "
# The control characters and line separators that JSON permits in a string, unescaped.
_JSON_CONTROL_PATTERN = re.compile(r"[\x7f-\x9f\u2028\u2029]")


def print_result(text: str) -> None:
    """Print a line to stdout."""
    typer.echo(escape_control_characters(text))


def print_message(text: str) -> None:
    """Print a line to stderr."""
    typer.echo(escape_control_characters(text), err=True)


def write_stdout(content: bytes) -> None:
    """Write and flush `content`. If the reader has closed the pipe, exit without a message."""
    try:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The interpreter flushes stdout at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(EXIT_BROKEN_PIPE) from None


def print_json(value: object) -> None:
    """Print any value that msgspec can encode, as indented JSON."""
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    typer.echo(_JSON_CONTROL_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print aligned columns of plain text, or nothing if there are no rows.

    Under a header, a column whose first value is a number is right-aligned. No cell is wrapped or
    truncated, so the output is the same in a pipe and in a terminal of any width.
    """
    body = list(rows)
    if not body:
        return
    cells = [
        [escape_control_characters(_format_cell(value)).expandtabs() for value in row]
        for row in ([header, *body] if header else body)
    ]
    right_aligned = [bool(header) and type(value) in (int, float) for value in body[0]]
    typer.echo("\n".join(_render_table(cells, right_aligned)))


def print_fields(fields: Mapping[str, object], labels: Mapping[str, str] | None = None) -> None:
    """Print a row of label and value for each field that is not None.

    Args:
        fields: The values, by key.
        labels: The label of each key; by default, the key with spaces for underscores.
    """
    labels = labels or {}
    print_table(
        [labels.get(key, key.replace("_", " ")), value]
        for key, value in fields.items()
        if value is not None
    )


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 or value == 0 else f"{value:.3g}"
    if isinstance(value, Mapping):
        return ", ".join(
            f"{key}={_format_cell(item)}"
            for key, item in value.items()
            if item not in (None, [], ())
        )
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_cell, value))
    return str(value)


def _render_table(cells: Sequence[Sequence[str]], right_aligned: Sequence[bool]) -> Iterator[str]:
    # Imported here so that commands without a table, such as `zsl predict`, start without rich.
    from rich.cells import cell_len

    # rich's Table would take about a millisecond for each row, so only its text widths are used.
    lines = [
        line
        for row in cells
        for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")
    ]
    columns = []
    for column, is_right_aligned in zip(zip(*lines, strict=True), right_aligned, strict=True):
        widths = [len(text) if text.isascii() else cell_len(text) for text in column]
        column_width = max(widths)
        justify = str.rjust if is_right_aligned else str.ljust
        columns.append(
            [
                justify(text, len(text) + column_width - width)
                for text, width in zip(column, widths, strict=True)
            ]
        )
    return (_COLUMN_GAP.join(line).rstrip() for line in zip(*columns, strict=True))
