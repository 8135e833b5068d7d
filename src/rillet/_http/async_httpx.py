"""Async HTTP: through httpx2, or through the caller's aiohttp session."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import httpx2

from .._core.steps import Send, TransportFailure
from .._types.errors import UsageError
from .._types.http import Response
from .connections import Connection, Connections, Registry, origin_of, reporting_no_descriptor
from .request import SOCKS_FAILED, RequestTrace

_Connections = Connections[httpx2.AsyncClient]


class Exchange(Protocol):
    """One request and its response. Failures are `TransportFailure`."""

    async def open(self, step: Send) -> Response: ...
    async def read(self) -> bytes: ...
    async def release(self) -> None: ...


class _Closable(Protocol):
    async def close(self) -> None: ...


class ClientPool:
    def __init__(self, http_client: Any) -> None:
        aiohttp = sys.modules.get("aiohttp")
        self._is_aiohttp = bool(aiohttp and isinstance(http_client, aiohttp.ClientSession))
        if not (self._is_aiohttp or isinstance(http_client, httpx2.AsyncClient | None)):
            raise UsageError(
                "http_client must be an httpx2.AsyncClient or an aiohttp.ClientSession, "
                f"not {type(http_client)}."
            )
        self.uses_proxies = True
        self._callers = http_client
        # A connection belongs to the event loop that made it.
        self._own: dict[tuple[asyncio.AbstractEventLoop, tuple[str, str]], _Connections] = {}
        self._streams: Registry[_Closable] = Registry()
        self._closed = False

    def register(self, stream: _Closable) -> None:
        if self._closed:
            raise UsageError("The client is closed. Make a new one.")
        self._streams.add(stream)

    def exchange(self, url: str) -> Exchange:
        if self._is_aiohttp:
            with reporting_no_descriptor(was_sent=lambda: False):
                from .async_aiohttp import AiohttpExchange

            return AiohttpExchange(self._callers)
        return _HttpxExchange(self._callers or self._connections_to(url))

    def _connections_to(self, url: str) -> _Connections:
        loop = asyncio.get_running_loop()
        if (key := (loop, origin_of(url))) not in self._own:
            self._own = {old: kept for old, kept in self._own.items() if not old[0].is_closed()}
            close_soon = partial(_close_soon, loop)
            self._own[key] = Connections(httpx2.AsyncClient, url, self.uses_proxies, close_soon)
        return self._own[key]

    async def close(self) -> None:
        self._closed = True
        for stream in self._streams.members():
            await stream.close()
        for (loop, _), connections in list(self._own.items()):
            if loop is asyncio.get_running_loop():
                for client in connections.close():
                    await client.aclose()


def _close_soon(loop: asyncio.AbstractEventLoop, client: httpx2.AsyncClient) -> None:
    if loop.is_running():  # else only a garbage collection can close it
        asyncio.run_coroutine_threadsafe(client.aclose(), loop)


class _HttpxExchange:
    _chunks: AsyncGenerator[bytes, None]
    _trace: RequestTrace

    def __init__(self, source: httpx2.AsyncClient | _Connections) -> None:
        """`source` is the caller's client, or our own connections."""
        self._source = source
        self._connection: Connection[httpx2.AsyncClient] | None = None
        self._response: httpx2.Response | None = None

    async def open(self, step: Send) -> Response:
        trace = self._trace = RequestTrace(step, isinstance(self._source, Connections))

        async def hook(event: str, info: dict[str, Any]) -> None:
            trace.note(event, info)
            if event == SOCKS_FAILED:
                await trace.stream.aclose()

        with reporting_no_descriptor(trace.was_sent):
            client = self._client_for(step)
            try:
                request = trace.build_request(client, hook)
                self._response = await client.send(request, stream=True, follow_redirects=False)
            except Exception as error:
                raise trace.failure(error) from error
        self._chunks = self._response.aiter_bytes()
        return trace.response(self._response)

    def _client_for(self, step: Send) -> httpx2.AsyncClient:
        if isinstance(self._source, Connections):
            self._connection = self._source.take(step.new_connection)
            return self._connection.client
        if self._source.is_closed:
            raise TransportFailure("misuse", "the HTTP client is closed")
        return self._source

    async def read(self) -> bytes:
        try:
            return await anext(self._chunks, b"")
        except Exception as error:
            raise self._trace.failure(error) from error

    async def release(self) -> None:
        response, connection, self._connection = self._response, self._connection, None
        if response is not None:
            with suppress(Exception):  # a caller's transport that fails to close spoils no answer
                try:
                    await self._chunks.aclose()
                finally:
                    await response.aclose()
        if connection and isinstance(self._source, Connections):
            connection.stream = response and response.extensions.get("network_stream")
            for client in self._source.put_back(connection):
                await client.aclose()
