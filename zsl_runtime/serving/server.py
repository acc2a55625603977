"""The listening socket, and the uvicorn server that runs the application on it."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any

import uvicorn

from zsl_runtime.errors import InputError
from zsl_runtime.serving.app import Application
from zsl_runtime.serving.config import ServerConfig
from zsl_runtime.serving.connections import TimeoutProtocol
from zsl_runtime.serving.model import PredictorFactory
from zsl_runtime.serving.reloading import ModelReloader

_BACKLOG = 2048
_SPARE_CONNECTIONS = 1024  # beyond the queue's, for idle and uploading clients


class Server:
    """Loads a bundle, and listens. Connections wait in the backlog until `run` is called.

    Args:
        model_path: The bundle, which is reloaded when it changes.
        create_predictor: Creates the predictor of each version of the bundle.
        config: The address, the token and the limits.

    Attributes:
        url: The address, with the actual port.
    """

    def __init__(
        self, model_path: Path, create_predictor: PredictorFactory, config: ServerConfig
    ) -> None:
        family, address = _resolve_address(config)
        self.reloader = ModelReloader(model_path, create_predictor, low_latency=config.low_latency)
        uvicorn_config = uvicorn.Config(
            Application(self.reloader, config),
            http=TimeoutProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            limit_concurrency=config.max_queue + _SPARE_CONNECTIONS,
            timeout_keep_alive=config.timeout,  # type: ignore[arg-type]
        )
        self._server = uvicorn.Server(uvicorn_config)
        self._socket = _create_listener(family, address)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Serve until `stop`, SIGTERM or SIGINT, and then answer the requests in progress.

        Afterwards uvicorn raises the signal again, for the handler that was installed before.
        """
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Make `run` return. Any thread or signal handler may call it."""
        self._server.should_exit = True


def _resolve_address(config: ServerConfig) -> tuple[socket.AddressFamily, Any]:
    """Return the address to bind, or raise InputError if it needs a token and there is none."""
    try:
        results = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {config.host!r} cannot be resolved: {error}.") from None
    family, *_, address = min(results, key=lambda result: result[0] != socket.AF_INET)
    if config.token is None and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"--host {config.host} is reachable from other machines, so it needs a token. "
            "Set ZSL_TOKEN, or pass --token-file."
        )
    return family, address


def _create_listener(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address[0]} port {address[1]}: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
