"""A feature cache, keyed by the encoder, the preprocessor and each sample's fingerprint."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.base import Preprocessor
from zsl_runtime.utils.concurrency import iter_chunks
from zsl_runtime.utils.files import get_cache_path, warn_about_cache
from zsl_runtime.utils.progress import track_progress

# A sample's index, and its float32 features or the error that prevents reading it.
EncodedSample = tuple[int, np.ndarray | InputError]

_LOCK_TIMEOUT_SECONDS = 600
_ROWS_PER_COMMIT = 64  # small, so that an interrupted run keeps its work


def get_cached_features(
    encoder_key: str,
    preprocessor: Preprocessor | None,
    fingerprints: np.ndarray,
    encode_missing: Callable[[list[int]], Iterable[EncodedSample]],
    progress_label: str,
) -> tuple[np.ndarray, dict[int, str]]:
    """Read the features of some samples from the cache, and compute and store the missing ones.

    A cache that cannot be read or written is skipped with a warning.

    Args:
        encoder_key: A hash of the encoder.
        preprocessor: The preprocessor that gives the encoder's input; None if the fingerprints
            are of that input itself.
        fingerprints: The uint64 hash of each sample.
        encode_missing: Encodes the samples at the given indices of `fingerprints`.
        progress_label: The label of the progress bar.

    Returns:
        The features, (samples, feature_dim), and the error message of each unreadable sample by
        index. The features of those samples are zero.
    """
    preprocessor_key = preprocessor.cache_key if preprocessor else ""
    key = hashlib.sha256(f"{encoder_key} {preprocessor_key}".encode()).hexdigest()[:32]
    sample_ids = fingerprints.view(np.int64).tolist()
    errors: dict[int, str] = {}
    with closing(_FeatureStore(get_cache_path(f"features/{key}.sqlite"))) as store:
        rows = store.read_rows(sample_ids)
        missing = [index for index in range(len(sample_ids)) if index not in rows]
        results = encode_missing(missing) if missing else []
        progress = track_progress(results, progress_label, len(missing))
        for chunk in iter_chunks(progress, _ROWS_PER_COMMIT):
            errors |= {index: str(row) for index, row in chunk if isinstance(row, InputError)}
            new_rows = {index: row.tobytes() for index, row in chunk if index not in errors}
            rows |= new_rows
            store.write_rows([(sample_ids[index], row) for index, row in new_rows.items()])
    if not rows:
        raise InputError(f"None of the images can be read. {next(iter(errors.values()))}")
    zero_row = bytes(len(next(iter(rows.values()))))
    buffer = bytearray().join(rows.get(index, zero_row) for index in range(len(sample_ids)))
    return np.frombuffer(buffer, np.float32).reshape(len(sample_ids), -1), errors


class _FeatureStore:
    """An SQLite table of feature rows. After its first error, it reads and writes nothing."""

    def __init__(self, path: Path) -> None:
        import sqlite3  # prediction needs no cache, and runs on a Python that was built without it

        self._error_types = (OSError, sqlite3.Error)
        self._path = path
        self._connection: sqlite3.Connection | None = None
        with self._close_on_error():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)
            self._connection.execute(
                "CREATE TABLE IF NOT EXISTS features (id INTEGER PRIMARY KEY, row BLOB)"
            )

    @contextmanager
    def _close_on_error(self) -> Iterator[None]:
        try:
            yield
        except self._error_types as error:
            warn_about_cache(self._path, str(error))
            self.close()

    def read_rows(self, sample_ids: Sequence[int]) -> dict[int, bytes]:
        """Return the cached rows by their index in `sample_ids`."""
        if self._connection is None:
            return {}
        rows = {}
        with self._close_on_error():
            for index, sample_id in enumerate(sample_ids):
                query = "SELECT row FROM features WHERE id=?"
                if record := self._connection.execute(query, [sample_id]).fetchone():
                    rows[index] = record[0]
        return rows

    def write_rows(self, records: Sequence[tuple[int, bytes]]) -> None:
        """Store each (sample id, row) in one transaction."""
        if self._connection is None:
            return
        with self._close_on_error(), self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", records)

    def close(self) -> None:
        """Close the connection, if it is open."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None
