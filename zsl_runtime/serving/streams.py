"""The open streams of a fault monitor, each of which keeps one client's window between requests."""

import asyncio
import secrets
import time
from collections.abc import Iterable

from starlette.exceptions import HTTPException

from zsl_runtime.errors import InputError
from zsl_runtime.inference.streaming import open_stream
from zsl_runtime.results import Prediction
from zsl_runtime.serving.config import MAX_STREAM_COUNT
from zsl_runtime.serving.model import ServedModel
from zsl_runtime.serving.options import RequestOptions


class ClientStream:
    """A `Stream` that outlives a reload. Its window restarts only if the monitor has changed.

    Attributes:
        lock: Serialises the requests, in their order of arrival.
    """

    def __init__(self, model: ServedModel, options: RequestOptions) -> None:
        self.options = options
        self.lock = asyncio.Lock()
        self.last_used_time = time.monotonic()
        self._row_count = 0
        self._open(model)

    def _open(self, model: ServedModel) -> None:
        self._pipeline, options = model.resolve_options(self.options)
        self._stream = open_stream(lambda: self._pipeline, model.predictor.preprocessor, options)
        self._spec = model.spec

    def predict_rows(self, model: ServedModel, rows: Iterable[object]) -> list[Prediction]:
        """Append `rows`. Each record's `input` is the row's index in the stream."""
        if model.spec is self._spec:
            self._pipeline = model.resolve_options(self.options).pipeline
        else:
            self._open(model)
        predictions = [
            self._stream.predict(row, str(index)) for index, row in enumerate(rows, self._row_count)
        ]
        self._row_count += len(predictions)
        return predictions


class StreamRegistry:
    """The streams by ID. The IDs are random, so no client can reach another's stream.

    Args:
        timeout: The seconds after which an unused stream is closed.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._streams: dict[str, ClientStream] = {}

    def _is_expired(self, stream: ClientStream) -> bool:
        return time.monotonic() - stream.last_used_time > self._timeout

    def count_streams(self) -> int:
        """Close the expired streams, and return the number that remain."""
        self._streams = {
            key: stream for key, stream in self._streams.items() if not self._is_expired(stream)
        }
        return len(self._streams)

    def open_stream(self, model: ServedModel, options: RequestOptions) -> str:
        """Open a stream whose predictions all use `options`, and return its ID."""
        if not model.spec.monitor:
            raise InputError("This model keeps no state between samples, so it needs no stream.")
        if options.stream is not None:
            raise InputError("The server chooses a stream's ID. Omit the parameter 'stream'.")
        if self.count_streams() >= MAX_STREAM_COUNT:
            raise HTTPException(
                429, f"{MAX_STREAM_COUNT} streams are open. Close one with DELETE /streams/ID."
            )
        stream_id = secrets.token_hex(16)
        self._streams[stream_id] = ClientStream(model, options)
        return stream_id

    def get_stream(self, stream_id: str) -> ClientStream:
        """Return an open stream, and restart its timeout."""
        stream = self._streams.get(stream_id)
        if stream is None or self._is_expired(stream):
            raise HTTPException(
                404, f"There is no open stream {stream_id!r}. Open one with POST /streams."
            )
        stream.last_used_time = time.monotonic()
        return stream

    def close_stream(self, stream_id: str) -> None:
        """Close an open stream."""
        self.get_stream(stream_id)
        del self._streams[stream_id]
