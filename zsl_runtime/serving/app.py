"""The ASGI application: access control, error responses and metrics around the routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from zsl_runtime.errors import InputError
from zsl_runtime.serving.access import check_same_origin, check_token
from zsl_runtime.serving.config import ServerConfig
from zsl_runtime.serving.endpoints import PUBLIC_PATHS, Endpoints, create_json_response
from zsl_runtime.serving.reloading import ModelReloader

log = logging.getLogger(__name__)
_CLIENT_CLOSED_REQUEST = 499  # nginx's code, which appears only in the metrics


class Application:
    """Serves the model of `reloader`. Every error response is `{"error": message}`."""

    def __init__(self, reloader: ModelReloader, config: ServerConfig) -> None:
        self._reloader = reloader
        self._config = config
        self._endpoints = Endpoints(reloader, config)
        self._router = Router(
            self._endpoints.list_routes(), redirect_slashes=False, lifespan=self._manage_lifespan
        )

    @asynccontextmanager
    async def _manage_lifespan(self, _: object) -> AsyncIterator[None]:
        watcher = None
        if interval := self._config.reload_interval:
            on_reload = self._endpoints.metrics.record_reload
            watcher = asyncio.create_task(self._reloader.watch_file(interval, on_reload))
        try:
            yield
        finally:
            if watcher:
                watcher.cancel()
            self._endpoints.scheduler.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request, or the lifespan events."""
        scope["app"] = self  # makes the router raise its 404 and 405, instead of sending text
        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        start_time = time.perf_counter()
        exchange = _Exchange(scope, receive, send)
        error = await self._route_request(scope, exchange)
        handler = getattr(scope.get("endpoint"), "__name__", "none")
        status_code = error.status_code if error else exchange.status_code
        self._endpoints.metrics.record_request(
            handler, status_code, time.perf_counter() - start_time
        )
        if error:
            await exchange.send_error(error, self._config.timeout)

    async def _route_request(self, scope: Scope, exchange: "_Exchange") -> HTTPException | None:
        """Run the request's handler, and return the error to send if it fails."""
        try:
            if self._config.token is None:
                check_same_origin(exchange.headers)
            elif scope["path"] not in PUBLIC_PATHS:
                check_token(exchange.headers, self._config.token)
            if scope["path"] == "/predict" and scope["method"] == "POST":
                scope["endpoint"] = self._endpoints.predict  # the router would add 4% to a row
                response = await self._endpoints.predict(Request(scope, exchange.receive))
                await response(scope, exchange.receive, exchange.send)
            else:
                await self._router(scope, exchange.receive, exchange.send)
        except HTTPException as error:
            # A copy has no traceback, whose frames would keep the body in memory.
            return HTTPException(error.status_code, error.detail, error.headers)
        except InputError as error:
            return HTTPException(400, str(error))
        except ClientDisconnect:
            pass
        except Exception as error:
            log.exception("%s %r failed: %r", scope["method"], scope["path"], error)
            return HTTPException(500, "The request failed. The server's log has the cause.")
        return None


class _Exchange:
    """The ASGI callables of one request, which record its progress."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.status_code = _CLIENT_CLOSED_REQUEST
        self._has_unread_body = (
            self.headers.get(b"content-length", b"0") != b"0"
            or b"transfer-encoding" in self.headers
        )

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_unread_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        self.status_code = message.get("status", self.status_code)
        await self._send(message)

    async def send_error(self, error: HTTPException, timeout: float) -> None:
        """Send `error` now, and then discard the rest of the body for at most `timeout` seconds.

        Closing earlier would reset a client that is still sending, before it has read the error.
        """
        response = create_json_response({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        if self._has_unread_body:
            response.headers["Connection"] = "close"
        start = {"status": error.status_code, "headers": response.raw_headers}
        await self._send({"type": "http.response.start", **start})
        await self._send({"type": "http.response.body", "body": response.body, "more_body": True})
        if self._has_unread_body and error.status_code != 408:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._discard_body(), timeout)
        await self._send({"type": "http.response.body"})

    async def _discard_body(self) -> None:
        while self._has_unread_body:
            await self.receive()
