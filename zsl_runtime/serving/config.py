"""The server's settings and fixed limits."""

from dataclasses import dataclass, field

from zsl_runtime.errors import InputError

MEGABYTE = 1_000_000
MAX_IMAGES_PER_REQUEST = 1024
MAX_ROWS_PER_REQUEST = 100_000
MAX_EXTRA_FIELDS = 10_000  # of a row, beyond the model's columns
MAX_RANKING_ENTRIES = 1_000_000  # the samples of a request, times its top_k
MAX_BUFFERED_BODIES = 16  # all bodies in memory total at most this many of the largest size
MAX_HEADER_BYTES = 65_536
MAX_STREAM_COUNT = 1024
BODY_RECEIVED_KEY = "zsl.body_received"  # in a request's ASGI scope, once all of it has arrived


@dataclass(frozen=True)
class ServerConfig:
    """The options of `zsl serve` that do not concern the model.

    Attributes:
        host: The address or name to listen on.
        port: 0 selects a free port.
        token: The bearer token that requests need. Without one, `host` must be a loopback address.
        max_body_bytes: The size limit of a request's body.
        max_queue: The most prediction requests that may be waiting or running.
        timeout: The seconds in which a client must send its headers, send its body, or read a
            response.
        reload_interval: The seconds between checks of the bundle's file; 0 disables reloading.
        stream_timeout: The seconds after which an unused stream is closed.
        low_latency: A request that is alone uses all cores.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    max_body_bytes: int = 32 * MEGABYTE
    max_queue: int = 256
    timeout: float = 30
    reload_interval: float = 1
    stream_timeout: float = 86_400
    low_latency: bool = False

    def __post_init__(self) -> None:
        if not (self.timeout > 0 and self.reload_interval >= 0):  # NaN fails too
            raise InputError(
                f"--timeout must be positive and --reload-interval at least 0, not {self.timeout} "
                f"and {self.reload_interval}."
            )
        if self.token is not None and not (
            self.token and all("!" <= character <= "~" for character in self.token)
        ):
            raise InputError(
                "The token must be one or more printable ASCII characters, without spaces. "
                "Generate one with: openssl rand -hex 32"
            )
