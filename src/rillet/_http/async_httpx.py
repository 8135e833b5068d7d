"""Async HTTP: through httpx2, or through the caller's aiohttp session."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakSet

import httpx2

from .._core.steps import Send
from .._core.transport_failure import TransportFailure
from .._types.errors import UsageError
from .._types.http import Response
from .async_pool import AsyncPool
from .common import origin_of
from .proxies import network_settings
from .trace import SOCKS_FAILED, RequestTrace
from .upload import LARGE_BODY, EarlyResponseReader, SlicedBody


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
        return _HttpxExchange(self._callers or self._own_client(url))

    def _own_client(self, url: str) -> httpx2.AsyncClient:
        key = asyncio.get_running_loop(), origin_of(url)
        if key not in self._own:
            self._own = {old: client for old, client in self._own.items() if not old[0].is_closed()}
            pool = AsyncPool(network_settings(url, self.uses_proxies))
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
    _trace: RequestTrace

    def __init__(self, client: httpx2.AsyncClient) -> None:
        self._client = client
        self._response: httpx2.Response | None = None

    async def open(self, step: Send) -> Response:
        if self._client.is_closed:
            raise TransportFailure("misuse", "the HTTP client is closed")
        trace = self._trace = RequestTrace(step)
        body = step.request.body
        hook = _TraceHook(trace, is_large := len(body) > LARGE_BODY)
        try:
            request = trace.build_request(self._client, trace=hook, rillet_trace=trace)
            if is_large:
                request.stream = SlicedBody(body)
            self._response = await self._client.send(request, stream=True, follow_redirects=False)
        except Exception as error:
            raise trace.failure(error) from error
        self._chunks = self._response.aiter_bytes()
        return trace.response(self._response)

    async def read(self) -> bytes:
        try:
            return await anext(self._chunks, b"")
        except Exception as error:
            raise self._trace.failure(error) from error

    async def release(self) -> None:
        if self._response is not None:
            with suppress(Exception):  # a caller's transport that fails to close spoils no answer
                try:
                    await self._chunks.aclose()
                finally:
                    await self._response.aclose()


class _TraceHook:
    def __init__(self, trace: RequestTrace, is_large: bool) -> None:
        self._trace = trace
        self._is_large = is_large
        self._reader: EarlyResponseReader | None = None

    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        trace = self._trace
        if reader := self._reader:  # the event that follows the upload's start is its end
            self._reader = None
            await reader.stop()
        trace.note(event, info)
        if event == SOCKS_FAILED:
            await trace.stream.aclose()
        uploading = event == "http11.send_request_body.started" and trace.phase == "request"
        if uploading and self._is_large and trace.stream:
            self._reader = EarlyResponseReader(trace.stream)
            await asyncio.sleep(0)  # so that it is reading before the first write
