"""Admission control: the limits on a body's size and duration, and on the queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

from zsl_runtime.serving.config import (
    BODY_RECEIVED_KEY,
    MAX_BUFFERED_BODIES,
    MEGABYTE,
    ServerConfig,
)

_RETRY_HEADERS = {"Retry-After": "1"}


class RequestLimiter:
    """Reads the bodies of prediction requests, and bounds their number and memory.

    Attributes:
        queued_count: The requests that are waiting or running. One that is still uploading is not
            counted, so that stalled clients cannot fill the queue.
    """

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._buffered_bytes = 0
        self.queued_count = 0

    @asynccontextmanager
    async def admit_request(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the body while the request counts as queued, or raise a 4xx error."""
        headers = dict(request.scope["headers"])
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise HTTPException(415, "Content-Encoding is not supported. Send it uncompressed.")
        self._check_body_size(int(headers.get(b"content-length", 0)))
        self._check_queue()
        chunks: list[bytes] = []
        try:
            reading = self._read_chunks(request, chunks)
            if BODY_RECEIVED_KEY in request.scope:  # a timer would slow a small request by 4%
                await reading
            else:
                await asyncio.wait_for(reading, self._config.timeout)
        except asyncio.TimeoutError:
            raise HTTPException(
                408, f"The body did not arrive within {self._config.timeout:g} seconds (--timeout)."
            ) from None
        finally:
            self._buffered_bytes -= sum(map(len, chunks))
        self._check_queue()
        body = b"".join(chunks)
        chunks.clear()
        self._buffered_bytes += len(body)
        self.queued_count += 1
        try:
            yield body
        finally:
            self._buffered_bytes -= len(body)
            self.queued_count -= 1

    async def _read_chunks(self, request: Request, chunks: list[bytes]) -> None:
        body_size = 0
        async for chunk in request.stream():
            chunks.append(chunk)
            body_size += len(chunk)
            self._buffered_bytes += len(chunk)
            self._check_body_size(body_size)
            if self._buffered_bytes > MAX_BUFFERED_BODIES * self._config.max_body_bytes:
                raise HTTPException(
                    429, "The memory for request bodies is full. Retry later.", _RETRY_HEADERS
                )

    def _check_body_size(self, body_size: int) -> None:
        if body_size > self._config.max_body_bytes:
            limit = self._config.max_body_bytes / MEGABYTE
            raise HTTPException(413, f"The body exceeds {limit:g} MB (--max-body-mb).")

    def _check_queue(self) -> None:
        if self.queued_count >= self._config.max_queue:
            raise HTTPException(
                429,
                f"The queue is full, at {self.queued_count} requests (--max-queue). Retry later.",
                _RETRY_HEADERS,
            )
