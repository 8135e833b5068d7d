"""The sync client's own connections, whose sockets are known to their request in every phase.

httpx2's stock transport hides a socket while it connects, and until the headers when it is reused.
"""

import math
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import httpcore2
import httpx2

from .chunked import read_plain_chunks
from .common import SOCKET_OPTIONS
from .idle import IDLE_SECONDS, IdleConnections
from .interrupter import SocketInterrupter
from .proxies import NetworkSettings
from .socket_stream import SocketStream, map_socket_errors


class _Backend(httpcore2.NetworkBackend):
    """Makes the socket of one connection, and shows it to the request that is using it."""

    interrupter: SocketInterrupter

    def __init__(self) -> None:
        self.stream: SocketStream | None = None

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> SocketStream:
        with map_socket_errors(httpcore2.ConnectTimeout, httpcore2.ConnectError):
            *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for address in others:
                with suppress(OSError):
                    return self._connect(address, timeout)
            return self._connect(last, timeout)

    def _connect(self, address: tuple[Any, ...], timeout: float | None) -> SocketStream:
        sock = socket.socket(*address[:3])
        try:
            for option in (*SOCKET_OPTIONS, (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)):
                sock.setsockopt(*option)
            sock.settimeout(timeout)
            self.interrupter.attach(sock)
            if self.interrupter.interrupted:
                raise ConnectionAbortedError
            sock.connect(address[4])
        except BaseException:
            sock.close()
            raise
        self.stream = SocketStream(sock)
        return self.stream


class _Connection:
    """One connection, which httpcore makes again if it has expired or the server has closed it."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._backend = _Backend()
        proxy = None
        if given := settings.proxy:
            proxy = httpcore2.Proxy(str(given.url), given.raw_auth, ssl_context=given.ssl_context)
        self.pool = httpcore2.ConnectionPool(
            ssl_context=settings.ssl_context,
            proxy=proxy,
            keepalive_expiry=IDLE_SECONDS,
            network_backend=self._backend,
        )

    def send(self, request: httpx2.Request) -> httpcore2.Response:
        backend, extensions = self._backend, request.extensions
        backend.interrupter = extensions["rillet_interrupter"]
        if backend.stream:
            backend.stream.deadline = math.inf
            backend.interrupter.attach(backend.stream.socket)

        def trace(event: str, info: dict[str, Any]) -> None:
            if backend.stream:
                backend.stream.reading_head = event == "http11.receive_response_headers.started"
            extensions["trace"](event, info)

        return self.pool.handle_request(
            httpcore2.Request(
                request.method,
                str(request.url),
                headers=request.headers.raw,
                content=request.stream,
                extensions=extensions | {"trace": trace},
            )
        )


class _Body(httpx2.SyncByteStream):
    def __init__(
        self, response: httpcore2.Response, timeout: float | None, release: Callable[[], None]
    ) -> None:
        self._response = response
        self._timeout = timeout
        self._release = release

    def __iter__(self) -> Iterator[bytes]:
        response = self._response
        chunked = httpx2.Headers(response.headers).get("transfer-encoding") == "chunked"
        if chunked and response.status not in (101, 204, 304):  # these have no body
            stream: SocketStream = response.extensions["network_stream"]
            stream.unread((yield from read_plain_chunks(partial(stream.receive, self._timeout))))
        yield from response.iter_stream()

    def close(self) -> None:
        self._response.close()
        self._release()


class Pool(httpx2.BaseTransport):
    """The connections to one origin."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._settings = settings
        self._idle: IdleConnections[_Connection] = IdleConnections()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        idle = None if request.extensions["rillet_new_connection"] else self._idle.take()
        connection = idle or _Connection(self._settings)
        response = connection.send(request)
        timeout = request.extensions["timeout"]["read"]
        return httpx2.Response(
            response.status,
            headers=response.headers,
            stream=_Body(response, timeout, partial(self._release, connection)),
            extensions=response.extensions,
        )

    def _release(self, connection: _Connection) -> None:
        if connection.pool.connections:  # it is still open
            for surplus in self._idle.put(connection):
                surplus.pool.close()

    def close(self) -> None:
        for connection in self._idle.close():
            connection.pool.close()
