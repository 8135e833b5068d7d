"""A request on its way: its body, how far it has come, and so what its failure means.

httpcore reports each step to a trace hook. That works on the caller's own client too.
"""

import math
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import httpcore2
import httpx2

from .._core.steps import FailureKind, Send, TransportFailure, causes
from .._types.http import Headers, Response
from .connections import host_and_port

# Not every OSError: a hook of the caller's may fail to read a file.
SOCKET_ERRORS = (ConnectionError, TimeoutError, ssl.SSLError)
SOCKS_FAILED = "socks.setup_socks5_connection.failed"
"""The event after which httpcore leaves its socket open."""

# httpx2 and httpcore2 name their errors alike.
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
_NETWORK_ERRORS = (
    httpx2.RequestError,
    httpcore2.NetworkError,
    httpcore2.TimeoutException,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    *SOCKET_ERRORS,
)
# httpcore gives a proxy's refusal as text alone: an HTTP status, or one of two SOCKS messages.
_LOGIN_REFUSED = re.compile(r"407 |Invalid username/password|Requested .* from proxy server")
# A probe each minute keeps a NAT from forgetting a connection during a long think.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, name)
]
_SLICE_SIZE = 1 << 18


class SlicedBody(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A whole body would have one write timeout, and be encrypted while every other task waits."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._body), _SLICE_SIZE):
            yield self._body[start : start + _SLICE_SIZE]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class RequestTrace:
    """One request through httpx2."""

    def __init__(self, step: Send, is_own_client: bool, seconds_left: float = math.inf) -> None:
        """No timeout is longer than `seconds_left`."""
        self.stream: Any = None
        """The network stream, if the connection is new."""
        self._phase: Literal["start", "proxy", "connect", "request", "response"] = "start"
        self._step = step
        self._is_own_client = is_own_client
        self._seconds_left = max(seconds_left, 0.001)
        self._may_be_stale = False
        self._proxy = ""
        self._timeouts: dict[str, float | None] = {}  # httpcore looks here again at each step
        given = step.timeouts
        self._limit(connect=given.connect, pool=given.connect, read=given.read, write=given.write)

    def _limit(self, **timeouts: float | None) -> None:
        for name, given in timeouts.items():
            seconds = min(given or math.inf, self._seconds_left)
            self._timeouts[name] = None if seconds == math.inf else seconds

    def build_request(
        self, client: httpx2.Client | httpx2.AsyncClient, hook: Callable[..., object]
    ) -> httpx2.Request:
        """`hook` must pass each event on to `note`."""
        request = self._step.request
        built = client.build_request(
            request.method,
            request.url,
            headers=request.headers,
            content=request.body or None,
            extensions={"timeout": self._timeouts, "trace": hook},
        )
        if len(request.body) > _SLICE_SIZE:
            built.stream = SlicedBody(request.body)
        self._origin = host_and_port(built.url)
        return built

    def note(self, event: str, info: dict[str, Any]) -> None:
        layer, _, name = event.partition(".")
        timeouts = self._step.timeouts
        if name == "connect_tcp.started":
            self._phase = "proxy" if self._note_peer(info["host"], info["port"]) else "connect"
            # A proxy's handshake is made of reads and writes, but it is a part of connecting.
            self._limit(read=timeouts.connect, write=timeouts.connect)
        elif name == "connect_tcp.complete":
            self.stream = info["return_value"]
            if self._is_own_client:
                _keep_alive(self.stream.get_extra_info("socket"))
        elif name == "connect_unix_socket.started":
            self._phase = "connect"
        elif name == "start_tls.started" and layer != "connection":
            self._phase = "connect"  # the proxy has done its part
        elif name == "send_request_headers.started" and info["request"].method != b"CONNECT":
            reused, self._phase = self._phase not in ("proxy", "connect"), "request"
            # An HTTP/2 connection outlives a failed request, so it may be blamed only once.
            self._may_be_stale = reused and (layer == "http11" or not self._step.new_connection)
            peer = info["request"].url.origin
            self._note_peer(peer.host.decode(), peer.port)
            self._limit(read=timeouts.read, write=timeouts.write)
        elif name == "receive_response_headers.complete" and self._phase == "request":
            self._phase = "response"

    def _note_peer(self, host: str, port: int) -> bool:
        """Whether the peer is a proxy."""
        if is_proxy := (host, port) != self._origin:
            self._proxy = address_of(host, port)
        return is_proxy

    def was_sent(self) -> bool:
        return self._phase in ("request", "response")

    def response(self, response: httpx2.Response) -> Response:
        self._phase = "response"
        if response.status_code == 407 and self._proxy:
            raise TransportFailure("proxy_auth", f"{self._proxy}: 407 {response.reason_phrase}")
        return Response(response.status_code, Headers(response.headers.multi_items()))

    def failure(self, error: Exception) -> TransportFailure:
        if isinstance(error, httpx2.InvalidURL | UnicodeError):
            return failure_of(error, "misuse")
        kind = _KINDS.get(type(error).__name__, "dropped")
        if self._phase == "proxy":  # where the SOCKS library raises errors of its own
            if kind.endswith("timeout"):
                return failure_of(error, "connect_timeout", self._proxy)
            refused = _LOGIN_REFUSED.match(str(error))
            return failure_of(error, "proxy_auth" if refused else "proxy", self._proxy)
        if not isinstance(error, _NETWORK_ERRORS):
            return client_failure(error)
        is_stale = kind == "dropped" and self._may_be_stale and self._phase == "request"
        return failure_of(error, "stale_connection" if is_stale else kind)


def _keep_alive(sock: socket.socket) -> None:
    """httpx2 takes socket options only on a transport, which ignores the proxy variables."""
    with suppress(OSError):  # the peer has hung up, as the next step will find
        for option in _KEEP_ALIVE:
            sock.setsockopt(*option)


def address_of(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def failure_of(error: BaseException, kind: FailureKind, proxy: str = "") -> TransportFailure:
    """`proxy` is the address of the proxy that is to blame."""
    for cause in causes(error):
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
