"""How far a request through httpx2 has come, and so what its failure means.

httpcore reports each step to a trace hook. That works on the caller's own client too.
"""

import math
import re
from typing import Any, Literal

import httpcore2
import httpx2

from .._core.steps import Send
from .._core.transport_failure import FailureKind, TransportFailure
from .._types.http import Headers, Response
from .common import SOCKET_ERRORS, address_of, client_failure, failure_of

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
_LAST_LOOK_SECONDS = 0.05

SOCKS_FAILED = "socks.setup_socks5_connection.failed"
"""The event after which httpcore leaves its socket open."""


class RequestTrace:
    def __init__(self, step: Send, seconds_left: float = math.inf) -> None:
        """`seconds_left` shortens the wait for a connection."""
        self.stream: Any = None
        """The connection's network stream. httpcore does not tell of one that it reuses."""
        self.phase: Literal["start", "proxy", "connect", "request", "response"] = "start"
        self._step = step
        self._may_be_stale = False
        self._proxy = ""
        self._write_timed_out = False
        connect = step.timeouts.connect
        if seconds_left != math.inf:
            connect = max(min(connect or seconds_left, seconds_left), 0.001)
        # httpcore looks here again at each step.
        self._timeouts = {"connect": connect, "pool": connect}
        self._set_timeouts(step.timeouts.read, step.timeouts.write)

    def _set_timeouts(self, read: float | None, write: float | None) -> None:
        self._timeouts.update(read=read, write=write)

    def build_request(
        self, client: httpx2.Client | httpx2.AsyncClient, **extensions: Any
    ) -> httpx2.Request:
        request = self._step.request
        extensions.update(timeout=self._timeouts, rillet_new_connection=self._step.new_connection)
        built = client.build_request(
            request.method,
            request.url,
            headers=request.headers,
            content=request.body or None,
            extensions=extensions,
        )
        self._url = built.url
        return built

    def note(self, event: str, info: dict[str, Any]) -> None:
        layer, _, name = event.partition(".")
        if name == "connect_tcp.started":
            self.phase = "proxy" if self._note_peer(info["host"], info["port"]) else "connect"
            # A proxy's handshake is made of reads and writes, but it is a part of connecting.
            self._set_timeouts(self._timeouts["connect"], self._timeouts["connect"])
        elif name == "connect_unix_socket.started":
            self.phase = "connect"
        elif name == "start_tls.started" and layer != "connection":
            self.phase = "connect"  # the proxy has done its part
        elif name in ("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete"):
            self.stream = info["return_value"]
        elif name == "send_request_headers.started" and info["request"].method != b"CONNECT":
            reused, self.phase = self.phase not in ("proxy", "connect"), "request"
            # An HTTP/2 connection outlives a failed request, so it may be blamed only once.
            self._may_be_stale = reused and (layer == "http11" or not self._step.new_connection)
            peer = info["request"].url.origin
            self._note_peer(peer.host.decode(), peer.port)
            self._set_timeouts(self._step.timeouts.read, self._step.timeouts.write)
        elif name == "receive_response_headers.complete" and self.phase == "request":
            self.phase = "response"
        elif event == "http11.send_request_body.failed":
            self._look_for_refusal(info["exception"])

    def _note_peer(self, host: str, port: int) -> bool:
        """Whether the peer is a proxy."""
        url = self._url
        origin = url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
        if is_proxy := (host, port) != origin:
            self._proxy = address_of(host, port)
        return is_proxy

    def _look_for_refusal(self, error: BaseException) -> None:
        """A server may stop reading because it has answered, as with a 413."""
        if isinstance(error, httpcore2.WriteTimeout):
            self._write_timed_out = True
            self._timeouts["read"] = _LAST_LOOK_SECONDS
            raise httpcore2.WriteError from error  # after which httpcore reads the response

    def response(self, response: httpx2.Response) -> Response:
        self.phase = "response"
        if response.status_code == 407 and self._proxy:
            raise TransportFailure("proxy_auth", f"{self._proxy}: 407 {response.reason_phrase}")
        return Response(response.status_code, Headers(response.headers.multi_items()))

    def failure(self, error: Exception) -> TransportFailure:
        if isinstance(error, httpx2.InvalidURL | UnicodeError):
            return failure_of(error, "misuse")
        kind = _KINDS.get(type(error).__name__, "dropped")
        if self.phase == "proxy":  # where the SOCKS library raises errors of its own
            if kind.endswith("timeout"):
                return failure_of(error, "connect_timeout", self._proxy)
            refused = _LOGIN_REFUSED.match(str(error))
            return failure_of(error, "proxy_auth" if refused else "proxy", self._proxy)
        if not isinstance(error, _NETWORK_ERRORS):
            return client_failure(error)
        if self._write_timed_out:
            kind = "write_timeout"
        elif kind == "dropped" and self._may_be_stale and self.phase == "request":
            kind = "stale_connection"
        return failure_of(error, kind)
