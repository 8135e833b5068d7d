"""The async client's own connections."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import httpx2

from .common import SOCKET_OPTIONS
from .idle import IDLE_SECONDS, IdleConnections
from .proxies import NetworkSettings


class _Connection:
    """One connection, which httpcore makes again if it has expired or the server has closed it."""

    def __init__(self, settings: NetworkSettings) -> None:
        self.transport = httpx2.AsyncHTTPTransport(
            verify=settings.ssl_context,
            proxy=settings.proxy,
            limits=httpx2.Limits(keepalive_expiry=IDLE_SECONDS),
            socket_options=SOCKET_OPTIONS,
        )
        self.stream: Any = None


class _Body(httpx2.AsyncByteStream):
    def __init__(self, body: Any, release: Callable[[], Awaitable[None]]) -> None:
        self._body: httpx2.AsyncByteStream = body
        self._release = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._body)

    async def aclose(self) -> None:
        await self._body.aclose()
        await self._release()


class AsyncPool(httpx2.AsyncBaseTransport):
    """The connections to one origin, on one event loop."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._settings = settings
        self._idle: IdleConnections[_Connection] = IdleConnections()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        idle = None if request.extensions["rillet_new_connection"] else self._idle.take()
        connection = idle or _Connection(self._settings)
        request.extensions["rillet_trace"].stream = connection.stream
        response = await connection.transport.handle_async_request(request)
        connection.stream = response.extensions["network_stream"]
        response.stream = _Body(response.stream, partial(self._release, connection))
        return response

    async def _release(self, connection: _Connection) -> None:
        if connection.stream.get_extra_info("is_readable"):  # one side has closed it
            await connection.transport.aclose()
        else:
            for surplus in self._idle.put(connection):
                await surplus.transport.aclose()

    async def aclose(self) -> None:
        for connection in self._idle.close():
            await connection.transport.aclose()
