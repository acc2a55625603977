"""The parts of `zsl predict` that keep an order in time: live input and alarm events."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from zsl_cli.output import write_stdout
from zsl_runtime import InputError, Predictions, Predictor
from zsl_runtime.inference.events import EventDetector, format_event_header, format_events
from zsl_runtime.inference.streaming import Stream, open_stream
from zsl_runtime.inference.writers import RecordFormat
from zsl_runtime.preprocessing.rows import RowPreprocessor, get_kept_cells
from zsl_runtime.readers.live_rows import read_live_rows
from zsl_runtime.utils.files import write_atomically
from zsl_runtime.utils.names import normalize_name

STANDARD_INPUT = Path("-")


class Record(NamedTuple):
    """A prediction, and the cells of its row that `--keep-columns` names."""

    prediction: Any
    kept_cells: dict[str, Any]


def validate_monitor_options(
    input_paths: Sequence[Path],
    output_path: Path | None,
    *,
    events: bool,
    resume: bool,
    engine: str,
) -> None:
    """Raise InputError for the options that live input or events exclude."""
    if STANDARD_INPUT in input_paths and (len(input_paths) > 1 or output_path or engine == "ray"):
        raise InputError(
            "Standard input (-) is answered row by row on stdout, so it excludes other inputs, "
            "--out and --engine ray. Redirect stdout to write a file."
        )
    if events and resume:
        raise InputError("--events cannot be resumed: run it again without --resume.")


def keep_columns(predictor: Predictor, names: Sequence[str]) -> tuple[str, ...]:
    """Make `predictor` carry the columns `names` of each table, and return them."""
    kept_columns = tuple(dict.fromkeys(names))
    if kept_columns:
        preprocessor = predictor.preprocessor
        if not (isinstance(preprocessor, RowPreprocessor) and preprocessor.columns):
            raise InputError("--keep-columns needs a model that was trained on a table of sensors.")
        predictor.preprocessor = replace(preprocessor, kept_columns=kept_columns)
    return kept_columns


def iter_records(results: Iterable[Predictions]) -> Iterator[Record]:
    """Yield the record of each row of `results`."""
    for predictions in results:
        yield from map(Record, predictions, map(get_kept_cells, predictions.inputs))


def predict_standard_input(
    stream: Stream, columns: Sequence[str], kept_columns: Sequence[str], encoding: str
) -> Iterator[Record]:
    """Yield the record of each row as soon as its line arrives. Its `input` is `stdin:line`."""
    try:
        lines = io.TextIOWrapper(sys.stdin.buffer, encoding, errors="replace")
    except LookupError:
        raise InputError(f"--encoding must be a text codec, not {encoding!r}.") from None
    for row in read_live_rows(lines, columns, kept_columns):
        name = f"stdin:{row.number}"
        prediction = (
            stream.reject(row.error, name) if row.error else stream.predict(row.values, name)
        )
        cells = row.values if kept_columns and isinstance(row.values, dict) else {}
        cells = {normalize_name(key): value for key, value in cells.items()}
        yield Record(prediction, {key: cells.get(normalize_name(key)) for key in kept_columns})


def write_events(
    records: Iterable[Record],
    detector: EventDetector,
    kept_columns: Sequence[str],
    output_path: Path | None,
    *,
    as_json: bool,
) -> int:
    """Write each event to stdout at once, or all to `output_path`. Return the number of errors."""
    error_count = 0
    buffer = io.BytesIO()
    write = buffer.write if output_path else write_stdout
    # The header follows the first record, so that an early error leaves stdout empty.
    header = format_event_header(kept_columns, as_json=as_json)
    for prediction, kept_cells in records:
        error_count += prediction.error is not None
        events = detector.update(prediction, kept_cells)
        if header or events:
            write(header + format_events(events, as_json=as_json))
            header = b""
    write(format_events(detector.close(), as_json=as_json))
    if output_path:
        write_atomically(output_path, buffer.getvalue())
    return error_count


def predict_live(
    predictor: Predictor, record_format: RecordFormat, encoding: str, *, events: bool
) -> int:
    """Answer the rows of standard input on stdout, and return the number of unreadable ones."""
    spec = predictor.pipeline.manifest.input
    if spec.has_encoder:
        raise InputError("Standard input carries rows of numbers, and this model takes images.")
    kept_columns = record_format.extra_columns.kept_columns
    stream = open_stream(lambda: predictor.pipeline, predictor.preprocessor, record_format.options)
    records = predict_standard_input(stream, spec.columns, kept_columns, encoding)
    if events:
        detector = EventDetector.create(predictor.pipeline)
        return write_events(records, detector, kept_columns, None, as_json=record_format.as_json)
    error_count = 0
    header = record_format.format_header()
    for record in records:
        write_stdout(header + record_format.format_rows([record]))
        header = b""
        error_count += record.prediction.error is not None
    return error_count
