"""`zsl serve`: answer predictions over HTTP."""

import os
import signal
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from zsl_cli.options import (
    BatchSizeOption,
    CudaGraphsOption,
    DecoderOption,
    DeviceOption,
    GammaOption,
    MinConfidenceOption,
    ModelArgument,
    RejectRateOption,
    ThreadsOption,
)
from zsl_cli.output import print_result
from zsl_runtime import Predictor
from zsl_runtime.errors import import_optional
from zsl_runtime.serving.config import MEGABYTE, ServerConfig

_TOKEN_VARIABLE = "ZSL_TOKEN"
_MAX_SECONDS = 86_400


def serve_model(
    model_path: ModelArgument,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a token.")
    ] = ServerConfig.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = (
        ServerConfig.port
    ),
    token_path: Annotated[
        Path | None,
        Option(
            "--token-file", help=f"A file with the bearer token; by default ${_TOKEN_VARIABLE}."
        ),
    ] = None,
    max_body_mb: Annotated[int, Option(min=1, help="A larger body gets 413.")] = (
        ServerConfig.max_body_bytes // MEGABYTE
    ),
    max_queue: Annotated[
        int, Option(min=1, help="The most requests waiting or running. More get 429.")
    ] = ServerConfig.max_queue,
    timeout: Annotated[
        float, Option(min=0.1, max=_MAX_SECONDS, help="The seconds to wait for a stalled client.")
    ] = ServerConfig.timeout,
    reload_interval: Annotated[
        float,
        Option(min=0, max=_MAX_SECONDS, help="The seconds between checks of MODEL; 0 for none."),
    ] = ServerConfig.reload_interval,
    low_latency: Annotated[
        bool, Option("--low-latency", help="Use all cores for a request that is alone.")
    ] = False,
    min_confidence: MinConfidenceOption = None,
    reject_rate: RejectRateOption = None,
    gamma: GammaOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    batch_size: BatchSizeOption = None,
    decoder: DecoderOption = "pillow",
    cuda_graphs: CudaGraphsOption = False,
) -> None:
    """Serve a bundle over HTTP, and reload it when its file is replaced.

    Example: zsl serve model.zsl --port 8000
    """
    # Starlette imports without python_multipart, and would fail only at the first upload.
    for module in ("starlette", "python_multipart", "zsl_runtime.serving.server"):
        import_optional(module, "serve", "zsl serve")
    from zsl_runtime.serving.server import Server

    config = ServerConfig(
        host=host,
        port=port,
        token=_read_token(token_path),
        max_body_bytes=max_body_mb * MEGABYTE,
        max_queue=max_queue,
        timeout=timeout,
        reload_interval=reload_interval,
        low_latency=low_latency,
    )
    create_predictor = partial(
        Predictor,
        device=device,
        threads=threads,
        reject_rate=reject_rate,
        gamma=gamma,
        min_confidence=min_confidence,
        batch_size=batch_size,
        decoder=decoder,
        cuda_graphs=cuda_graphs,
    )
    server = Server(model_path, create_predictor, config)
    # With these handlers, the exit status after a drain is 0.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: server.stop())
    print_result(
        f"Serving {model_path} on {server.reloader.model.predictor.device} at {server.url}"
    )
    server.run()


def _read_token(token_path: Path | None) -> str | None:
    """Return the token. It is never an argument, which other users could read in `ps`."""
    if token_path:
        return token_path.read_text(encoding="utf-8-sig", errors="replace").strip()
    return os.environ.get(_TOKEN_VARIABLE, "").strip() or None
