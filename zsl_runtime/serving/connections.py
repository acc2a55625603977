"""The limits that uvicorn lacks: on the headers' size and duration, and on an unread response."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from zsl_runtime.serving.config import BODY_RECEIVED_KEY, MAX_HEADER_BYTES


class TimeoutProtocol(HttpToolsProtocol):
    """Aborts a connection that has waited `timeout_keep_alive` seconds for its client.

    uvicorn's own timer starts only after a response, and any received byte cancels it.
    """

    _is_reading_headers = True
    _header_byte_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the timer."""
        super().connection_made(transport)
        self._wait_start_time = self.loop.time()
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._check_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop the timer."""
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data`, and reject headers that exceed `MAX_HEADER_BYTES`."""
        if self._is_reading_headers:
            self._header_byte_count += len(data)
        super().data_received(data)
        if self._header_byte_count > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        """Start the request."""
        self._is_reading_headers = False
        self._header_byte_count = 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        """End the request's body."""
        self._is_reading_headers = True
        self.scope[BODY_RECEIVED_KEY] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """Start to wait for the client, which must read the response and send the next headers."""
        self._wait_start_time = self.loop.time()
        super().on_response_complete()

    def _check_timeout(self) -> None:
        delay = self._wait_start_time + self.timeout_keep_alive - self.loop.time()
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            delay = self.timeout_keep_alive  # the application has the request
        if delay > 0:
            self._timer = self.loop.call_later(max(delay, 0.01), self._check_timeout)
        else:
            self.transport.abort()  # `close` would wait for the client to read
