"""Access control: a bearer token or, without one, only clients that address the loopback host."""

import hmac
import ipaddress
import re
from functools import lru_cache

from starlette.exceptions import HTTPException

_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d+)?")


def check_token(headers: dict[bytes, bytes], token: str) -> None:
    """Raise a 401 error unless the request has `token`."""
    scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(credentials.strip(), token.encode()):
        raise HTTPException(
            401,
            "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'.",
            {"WWW-Authenticate": "Bearer"},
        )


def check_same_origin(headers: dict[bytes, bytes]) -> None:
    """Raise a 403 error if a page of another site could have sent the request.

    A browser lets any page post to a loopback port, but reveals the page in `Origin`. A page whose
    own name has been rebound to a loopback address is same-origin, but reveals that name in `Host`.
    """
    host = headers.get(b"host", b"localhost")  # only HTTP/1.0 may omit it, and no browser does
    if not _is_loopback_host(host):
        raise HTTPException(
            403,
            f"The Host header must name localhost or a loopback address, not "
            f"{host.decode('latin-1')!r}. To serve other names, set a token.",
        )
    origin = headers.get(b"origin")
    if origin is not None and origin != b"http://" + host:
        raise HTTPException(
            403, f"Requests from the origin {origin.decode('latin-1')!r} are refused."
        )


@lru_cache(maxsize=16)
def _is_loopback_host(host: bytes) -> bool:
    match = _HOST_PATTERN.fullmatch(host.decode("latin-1").lower())
    if not match:
        return False
    name = match[1] or match[2]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
