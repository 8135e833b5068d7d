"""Our own connection pool, whose sockets are known to their request in every phase.

httpx2's stock transport hides a socket while it connects, and until the headers when it is reused.
"""

import socket
import ssl
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import httpcore2
import httpx2
from httpcore2._backends.sync import SyncStream  # not exported, but it alone does TLS in TLS

from .chunks import ChunkJoiner
from .common import IDLE_SECONDS, MAX_IDLE_CONNECTIONS, SOCKET_OPTIONS, route_to
from .interrupter import SocketInterrupter

_line: ContextVar[SocketInterrupter] = ContextVar("rillet_line")


class _Stream(httpcore2.NetworkStream):
    def __init__(self, inner: httpcore2.NetworkStream) -> None:
        self._inner = inner
        self.joiner = ChunkJoiner()

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        while data := self.joiner.take_held() or self._inner.read(max_bytes, timeout):
            if joined := self.joiner.feed(data):
                return joined
        return b""

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self.joiner = ChunkJoiner()
        _line.get().attach(self.get_extra_info("socket"))
        self._inner.write(buffer, timeout)

    def close(self) -> None:
        self._inner.close()

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> "_Stream":
        return _Stream(self._inner.start_tls(ssl_context, server_hostname, timeout))

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)


class _Backend(httpcore2.NetworkBackend):
    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> _Stream:
        try:
            *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for address in others:
                with suppress(OSError):
                    return _connect(address, timeout)
            return _connect(last, timeout)
        except TimeoutError as error:
            raise httpcore2.ConnectTimeout(error) from error
        except OSError as error:
            raise httpcore2.ConnectError(error) from error


def _connect(address: tuple[Any, ...], timeout: float | None) -> _Stream:
    line = _line.get()
    sock = socket.socket(*address[:3])
    try:
        for option in (*SOCKET_OPTIONS, (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)):
            sock.setsockopt(*option)
        sock.settimeout(timeout)
        line.attach(sock)
        if line.cut:
            raise ConnectionAbortedError
        sock.connect(address[4])
    except BaseException:
        sock.close()
        raise
    return _Stream(SyncStream(sock))


class _Body(httpx2.SyncByteStream):
    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._response.stream)  # type: ignore[arg-type]

    def close(self) -> None:
        self._response.close()


class Pool(httpx2.BaseTransport):
    def __init__(self, origin: tuple[str, str], uses_proxies: bool) -> None:
        proxy, trust = route_to(origin, uses_proxies)
        self._pool = httpcore2.ConnectionPool(
            ssl_context=trust,
            proxy=httpcore2.Proxy(str(proxy.url), proxy.raw_auth) if proxy else None,
            max_connections=None,
            max_keepalive_connections=MAX_IDLE_CONNECTIONS,
            keepalive_expiry=IDLE_SECONDS,
            network_backend=_Backend(),
        )

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        token = _line.set(request.extensions["rillet_line"])
        try:
            response = self._pool.handle_request(
                httpcore2.Request(
                    request.method,
                    str(request.url),
                    headers=request.headers.raw,
                    content=request.stream,
                    extensions=request.extensions,
                )
            )
        finally:
            _line.reset(token)
        answer = httpx2.Response(
            response.status,
            headers=response.headers,
            stream=_Body(response),
            extensions=response.extensions,
        )
        if isinstance(stream := response.extensions["network_stream"], _Stream):
            stream.joiner.begin_body(answer.headers.get("transfer-encoding") == "chunked")
        return answer

    def close(self) -> None:
        self._pool.close()
