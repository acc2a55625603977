"""Predictions as CSV or JSON lines, and a file writer that can resume an interrupted job."""

import csv
import hashlib
import io
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from zsl_runtime.bundle.manifest import Manifest
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.record_columns import ExtraColumns, join_items
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.rows import get_kept_cells
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.results import Prediction, Predictions, Ranking
from zsl_runtime.utils.files import (
    commit_staging_file,
    create_staging_file,
    is_foreign_json,
    lock_output,
    write_atomically,
)
from zsl_runtime.utils.names import escape_control_characters

_COLUMNS = ("input", "status", "label", "nearest", "confidence", "novelty", "error")
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@](?![\d.]*$)")
_CHECKPOINT_INTERVAL_SECONDS = 0.5
_FRAME_HASH_STRIDE = 8  # these rows of pixels are enough to notice another video
_CHECKPOINT_KEYS = ("job", "records", "failed", "size", "inputs")


@lru_cache(maxsize=1024)
def escape_cell(cell: str | None) -> str:
    """Escape spreadsheet formulas and terminal control characters. None becomes ""."""
    cell = escape_control_characters(cell or "")
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


@dataclass(frozen=True)
class RecordFormat:
    """The format of output records: JSON lines, or CSV with the columns that `options` imply."""

    options: PredictionOptions
    as_json: bool
    extra_columns: ExtraColumns = ExtraColumns()  # noqa: RUF009

    def format_header(self) -> bytes:
        """Return the CSV header line, or nothing for JSON lines."""
        if self.as_json:
            return b""
        columns = list(_COLUMNS)
        if self.options.top_k > 1:
            columns.append("top")
        if self.options.explain:
            columns.append("explanation")
        buffer = io.StringIO()
        columns += map(escape_cell, self.extra_columns.list_names())
        csv.writer(buffer, lineterminator="\n").writerow(columns)
        return buffer.getvalue().encode(errors="backslashreplace")

    def format_records(self, predictions: Predictions, start: int = 0) -> bytes:
        """Return one UTF-8 record for each prediction from index `start`."""
        rows = zip(predictions, map(get_kept_cells, predictions.inputs), strict=True)
        return self.format_rows(islice(rows, start, None))

    def format_rows(self, rows: Iterable[tuple[Prediction, dict[str, Any]]]) -> bytes:
        """Return one UTF-8 record for each prediction and its kept cells."""
        extra = self.extra_columns
        if self.as_json:
            records = (extra.extend_record(item.to_dict(), cells) for item, cells in rows)
            return "".join(f"{json.dumps(record)}\n" for record in records).encode()
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        for prediction, kept_cells in rows:
            row = [
                escape_cell(prediction.input),
                prediction.status,
                escape_cell(prediction.label),
                escape_cell(prediction.nearest),
                "" if prediction.error else f"{prediction.confidence:.4f}",
                "" if prediction.error else f"{prediction.novelty:.4f}",
                escape_cell(prediction.error),
            ]
            if self.options.top_k > 1:
                row.append(_format_ranking(prediction.top))
            if self.options.explain:
                row.append(_format_ranking(prediction.explanation))
            row += map(escape_cell, map(join_items, extra.list_values(prediction, kept_cells)))
            writer.writerow(row)
        return buffer.getvalue().encode(errors="backslashreplace")


def _format_ranking(ranking: Ranking | None) -> str:
    return escape_cell("; ".join(f"{name} ({value:.3g})" for name, value in ranking or []))


class Checkpoint(msgspec.Struct):
    """The progress of a job. It is saved only after the records that it counts are on disk.

    Attributes:
        job_hash: The hash of the manifest, the record format and the reading options.
        record_count: The number of records written.
        error_count: The number of those whose status is "error".
        byte_count: The size of the partial file.
        input_hash: The hash of the inputs of those records.
    """

    job_hash: str = msgspec.field(name="job")
    record_count: int = msgspec.field(default=0, name="records")
    error_count: int = msgspec.field(default=0, name="failed")
    byte_count: int = msgspec.field(default=0, name="size")
    input_hash: str = msgspec.field(default="", name="inputs")


class _BatchBoundary(NamedTuple):
    """The number and the hash of all inputs up to the end of one batch."""

    input_count: int
    input_hash: str


class RecordWriter:
    """Appends records to `<path>.partial`, and renames it to `path` when all are written.

    The checkpoint, `<path>.partial.json`, exists whenever the partial file does. A partial file
    without one is therefore another program's, and is never overwritten.

    Args:
        path: The file to write. A symbolic link is followed.
        record_format: The format of its records.
        manifest: The model's manifest. A job resumes only with the same model and options.
        resume: Continue from the last checkpoint, if there is one.
        read_options: The options with which the inputs are read.
        job_options: Any other values that the records depend on.
        warmup_count: The number of earlier inputs that a record depends on. A job that resumes
            predicts them again.

    Attributes:
        checkpoint: The job's progress so far.
    """

    def __init__(
        self,
        path: Path,
        record_format: RecordFormat,
        manifest: Manifest,
        *,
        resume: bool,
        read_options: ReadOptions = DEFAULT_READ_OPTIONS,
        job_options: Sequence[object] = (),
        warmup_count: int = 0,
    ) -> None:
        self._path = Path(os.path.realpath(path)) if path.is_symlink() else path
        self._format = record_format
        self._resume = resume
        self._warmup_count = warmup_count
        self._partial_path = self._path.with_name(f"{self._path.name}.partial")
        self._checkpoint_path = self._path.with_name(f"{self._path.name}.partial.json")
        self._input_digest = hashlib.sha256()
        # Later options join the hash only if they are used, so that earlier releases' jobs resume.
        stored_format = msgspec.to_builtins(record_format)
        if record_format.options.only is None:
            del stored_format["options"]["only"]
        if not record_format.extra_columns.list_names():
            del stored_format["extra_columns"]
        job: list[object] = [manifest, stored_format, *job_options]
        if read_options != DEFAULT_READ_OPTIONS:
            job.append(read_options)
        self.checkpoint = Checkpoint(hashlib.sha256(msgspec.json.encode(job)).hexdigest())

    def _check_file_ownership(self) -> None:
        """Raise InputError if the partial file or the checkpoint is not that of a zsl job."""
        if is_foreign_json(self._checkpoint_path, _CHECKPOINT_KEYS):
            foreign_path = self._checkpoint_path
        elif os.path.lexists(self._partial_path) and not self._checkpoint_path.exists():
            foreign_path = self._partial_path
        else:
            return
        raise InputError(
            f"{foreign_path} is not part of an interrupted zsl job, and writing {self._path} "
            "would overwrite it. Move or delete it, or choose another name."
        )

    def _prepare_partial_file(self) -> None:
        """Load the checkpoint of a job that resumes, or else create both files anew."""
        self._check_file_ownership()
        if self._resume and self._partial_path.exists():
            self.checkpoint = self._load_checkpoint()
        if not self.checkpoint.record_count:
            self._write_checkpoint()
            self._partial_path.unlink(missing_ok=True)
            create_staging_file(self._partial_path, self._path)

    def _load_checkpoint(self) -> Checkpoint:
        try:
            checkpoint = msgspec.json.decode(self._checkpoint_path.read_bytes(), type=Checkpoint)
        except msgspec.DecodeError as error:
            raise self._create_resume_error("its checkpoint is damaged") from error
        if not checkpoint.record_count:
            return self.checkpoint
        if checkpoint.job_hash != self.checkpoint.job_hash:
            raise self._create_resume_error("it was started with another model or other options")
        if self._partial_path.stat().st_size < checkpoint.byte_count:
            raise self._create_resume_error("it is shorter than its checkpoint says")
        return checkpoint

    def _create_resume_error(self, cause: str) -> InputError:
        return InputError(f"{self._partial_path} cannot be resumed: {cause}. Run without --resume.")

    def _hash_inputs(self, batch: Batch, count: int) -> None:
        """Hash the first `count` inputs of `batch`: arrays by value, files by size and mtime."""
        for name, value in zip(batch.names[:count], batch.values, strict=False):
            if isinstance(value, SampleRef) and isinstance(value.source, np.ndarray):
                value = value.source[::_FRAME_HASH_STRIDE]
            elif isinstance(value, SampleRef) and value.source and os.path.exists(value.source):
                file_status = os.stat(value.source)
                value = file_status.st_size, file_status.st_mtime_ns
            content = value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
            self._input_digest.update(ascii(name).encode() + content)

    def _skip_completed(
        self, batches: Iterable[Batch], boundaries: deque[_BatchBoundary]
    ) -> Iterator[Batch]:
        """Yield the warm-up and the later inputs. Append each new batch's end to `boundaries`."""
        completed_count = self.checkpoint.record_count
        expected_hash = self.checkpoint.input_hash
        input_count = 0
        for batch in batches:
            skip_count = min(max(completed_count - input_count, 0), len(batch.names))
            drop_count = max(completed_count - self._warmup_count - input_count, 0)
            input_count += len(batch.names)
            if skip_count:
                self._hash_inputs(batch, skip_count)
                is_last_skipped = input_count >= completed_count
                if is_last_skipped and self._input_digest.hexdigest() != expected_hash:
                    raise self._create_resume_error("the inputs have changed")
            if skip_count < len(batch.names):
                remainder = batch.drop_first(skip_count)
                self._hash_inputs(remainder, len(remainder.names))
                boundaries.append(_BatchBoundary(input_count, self._input_digest.hexdigest()))
            if drop_count < len(batch.names):
                yield batch.drop_first(drop_count)
        if input_count < completed_count:
            raise self._create_resume_error("there are fewer inputs than before")

    def write(
        self, batches: Iterable[Batch], predict: Callable[[Iterable[Batch]], Iterable[Predictions]]
    ) -> None:
        """Write the record of every input that the checkpoint does not cover.

        Args:
            batches: All inputs of the job, including those that are complete.
            predict: Maps the remaining batches to their predictions, in order.

        Raises:
            InputError: Another job is writing the file, another program's file would be
                overwritten, or the job differs from that of the checkpoint.
        """
        # Holding the checkpoint's lock saves acquiring it for each of the many checkpoints.
        with lock_output(self._path), lock_output(self._checkpoint_path):
            self._prepare_partial_file()
            self._append_records(batches, predict)
            commit_staging_file(self._partial_path, self._path, self._path)
            self._checkpoint_path.unlink(missing_ok=True)

    def _append_records(
        self, batches: Iterable[Batch], predict: Callable[[Iterable[Batch]], Iterable[Predictions]]
    ) -> None:
        checkpoint = self.checkpoint
        warmup_count = min(self._warmup_count, checkpoint.record_count)
        last_save_time = time.monotonic()
        boundaries: deque[_BatchBoundary] = deque()
        with self._partial_path.open("r+b") as file:
            file.truncate(file.seek(checkpoint.byte_count))
            file.write(b"" if checkpoint.record_count else self._format.format_header())
            for predictions in predict(self._skip_completed(batches, boundaries)):
                start = min(warmup_count, len(predictions))
                warmup_count -= start
                if start == len(predictions):
                    continue
                file.write(self._format.format_records(predictions, start))
                checkpoint.record_count += len(predictions) - start
                checkpoint.error_count += sum(index >= start for index in predictions.errors)
                while boundaries[0].input_count < checkpoint.record_count:
                    boundaries.popleft()
                # A worker may regroup the batches, and the hash is known only at their ends.
                is_at_boundary = boundaries[0].input_count == checkpoint.record_count
                is_due = time.monotonic() - last_save_time > _CHECKPOINT_INTERVAL_SECONDS
                if is_at_boundary and is_due:
                    self._save_checkpoint(file, boundaries[0].input_hash)
                    last_save_time = time.monotonic()

    def _save_checkpoint(self, partial_file: BinaryIO, input_hash: str) -> None:
        partial_file.flush()
        os.fsync(partial_file.fileno())
        self.checkpoint.byte_count = partial_file.tell()
        self.checkpoint.input_hash = input_hash
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        content = msgspec.json.encode(self.checkpoint)
        write_atomically(self._checkpoint_path, content, permission_source=self._path)
