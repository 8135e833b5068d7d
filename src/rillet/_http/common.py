"""What the sync and async transports have in common."""

import math
import socket
import ssl
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpcore2
import httpx2

from .._core.steps import FailureKind, Send, TransportFailure
from .._types.errors import UsageError
from .._types.http import Headers, Response

# A probe each minute keeps a NAT from forgetting a connection during a long think.
SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, name)
]
MAX_IDLE_CONNECTIONS = 100
IDLE_SECONDS = 30.0

_KINDS: dict[str, FailureKind] = {
    "ConnectTimeout": "connect_timeout",
    "PoolTimeout": "connect_timeout",
    "WriteTimeout": "write_timeout",
    "ReadTimeout": "read_timeout",
    "ConnectError": "unreachable",
    "ProxyError": "unreachable",
    "UnsupportedProtocol": "misuse",
    "LocalProtocolError": "misuse",
}
HTTPX_ERRORS = (
    httpx2.RequestError,
    httpx2.InvalidURL,
    httpcore2.NetworkError,
    httpcore2.TimeoutException,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    OSError,
    UnicodeError,
)


def origin_of(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


def route_to(
    origin: tuple[str, str], uses_proxies: bool
) -> tuple[httpx2.Proxy | None, ssl.SSLContext]:
    """The proxy and the trust store that the environment gives for an origin."""
    scheme, host = origin
    proxies = getproxies() if uses_proxies else {}
    address = proxies.get(scheme) or proxies.get("all")
    try:
        proxy = None
        if address and not proxy_bypass(host):
            proxy = httpx2.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx2.InvalidURL):
        raise UsageError(f"{scheme.upper()}_PROXY or ALL_PROXY is not a proxy's URL.") from None
    if proxy and proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
        raise UsageError('A SOCKS proxy needs one more package: pip install "httpx2[socks]".')
    if scheme == "http":  # loading the certificates takes longer than a local answer does
        return proxy, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return proxy, httpx2.create_ssl_context()
    except OSError as error:
        raise UsageError(
            f"The CA certificates do not load ({error}). Check SSL_CERT_FILE."
        ) from None


def httpx_request(
    client: httpx2.Client | httpx2.AsyncClient, step: Send, cap: float = math.inf, **extensions: Any
) -> httpx2.Request:
    """`cap` shortens the wait for a connection."""
    if client.is_closed:
        raise TransportFailure("misuse", "the HTTP client is closed")
    request, limits = step.request, step.timeouts
    connect = limits.connect if cap == math.inf else max(min(limits.connect or cap, cap), 0.001)
    return client.build_request(
        request.method,
        request.url,
        headers=request.headers,
        content=request.body or None,
        timeout=httpx2.Timeout(connect=connect, read=limits.read, write=limits.write, pool=connect),
        extensions=extensions,
    )


def response_of(response: httpx2.Response) -> Response:
    return Response(response.status_code, Headers(response.headers.items()))


def failure_of(error: BaseException, kind: FailureKind | None = None) -> TransportFailure:
    """httpx2 and httpcore2 name their errors alike, so without `kind` the name decides."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return TransportFailure("certificate", getattr(cause, "verify_message", str(cause)))
    if isinstance(error, httpx2.InvalidURL | UnicodeError):
        kind = "misuse"
    name = type(error).__name__
    return TransportFailure(kind or _KINDS.get(name, "dropped"), str(error) or name)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
