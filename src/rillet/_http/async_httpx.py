"""Async HTTP: through httpx2, or through the caller's aiohttp session."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from typing import Any, Protocol
from weakref import WeakSet

import httpx2

from .._core.steps import Send
from .._types.errors import UsageError
from .._types.http import Response
from . import common as network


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
        self._own: dict[tuple[asyncio.AbstractEventLoop, tuple[str, str]], httpx2.AsyncClient] = {}
        self._streams: WeakSet[_Closable] = WeakSet()
        self._closed = False

    def register(self, stream: _Closable) -> None:
        if self._closed:
            raise UsageError("The client is closed. Make a new one.")
        self._streams.add(stream)

    def exchange(self, url: str) -> Exchange:
        if self._is_aiohttp:
            from .async_aiohttp import AiohttpExchange

            return AiohttpExchange(self._callers)
        return _HttpxExchange(self._callers or self._own_client(network.origin_of(url)))

    def _own_client(self, origin: tuple[str, str]) -> httpx2.AsyncClient:
        key = asyncio.get_running_loop(), origin
        if key not in self._own:
            self._own = {old: client for old, client in self._own.items() if not old[0].is_closed()}
            proxy, trust = network.route_to(origin, self.uses_proxies)
            limits = httpx2.Limits(
                max_connections=None,
                max_keepalive_connections=network.MAX_IDLE_CONNECTIONS,
                keepalive_expiry=network.IDLE_SECONDS,
            )
            pool = httpx2.AsyncHTTPTransport(
                verify=trust, proxy=proxy, limits=limits, socket_options=network.SOCKET_OPTIONS
            )
            self._own[key] = httpx2.AsyncClient(transport=pool)
        return self._own[key]

    async def close(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            await stream.close()
        for (loop, _), client in list(self._own.items()):
            if loop is asyncio.get_running_loop():
                await client.aclose()


class _HttpxExchange:
    _chunks: AsyncGenerator[bytes, None]

    def __init__(self, client: httpx2.AsyncClient) -> None:
        self._client = client
        self._response: httpx2.Response | None = None

    async def open(self, step: Send) -> Response:
        try:
            request = network.httpx_request(self._client, step)
            self._response = await self._client.send(request, stream=True, follow_redirects=False)
        except network.HTTPX_ERRORS as error:
            raise network.failure_of(error) from None
        self._chunks = self._response.aiter_bytes()
        return network.response_of(self._response)

    async def read(self) -> bytes:
        try:
            return await anext(self._chunks, b"")
        except network.HTTPX_ERRORS as error:
            raise network.failure_of(error) from None

    async def release(self) -> None:
        if self._response is not None:
            try:
                await self._chunks.aclose()
            finally:
                await self._response.aclose()
