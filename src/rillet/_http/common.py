"""What the transports have in common."""

import re
import socket
import ssl
from collections.abc import Iterator
from urllib.parse import urlsplit

from .._core.transport_failure import FailureKind, TransportFailure

# A probe each minute keeps a NAT from forgetting a connection during a long think.
SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, name)
]
# Not every OSError: a hook of the caller's may fail to read a file.
SOCKET_ERRORS = (ConnectionError, TimeoutError, ssl.SSLError)
ERROR_STATUS_LINE = re.compile(rb"HTTP/1\.\d [3-5]\d\d")


def origin_of(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


def address_of(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def failure_of(error: BaseException, kind: FailureKind, proxy: str = "") -> TransportFailure:
    """`proxy` is the address of the proxy that is to blame."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = getattr(cause, "verify_message", str(cause))
            return TransportFailure(
                "certificate", f"the proxy {proxy}: {reason}" if proxy else reason
            )
    reason = str(error) or type(error).__name__
    return TransportFailure(kind, f"{proxy}: {reason}" if proxy else reason)


def client_failure(error: Exception) -> TransportFailure:
    """For an error that is not the network's, such as one from a hook of the caller's."""
    return TransportFailure("client_error", f"{type(error).__name__}: {error}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
