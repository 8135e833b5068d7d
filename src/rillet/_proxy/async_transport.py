"""The asyncio transport."""

from collections.abc import AsyncIterator
from functools import cached_property

import httpx2

from .._async.stream import AsyncReader, Driver
from .._http.async_httpx import ClientPool
from .._types.errors import Error
from .base_transport import (
    NO_LIMITS,
    BaseTransport,
    creates_message,
    failure_before_output,
    response_for,
)
from .relay import Relay


class AsyncTransport(BaseTransport, httpx2.AsyncBaseTransport):
    """`Transport` for asyncio:

    anthropic.AsyncAnthropic(http_client=httpx2.AsyncClient(transport=rillet.AsyncTransport()))
    """

    def _reset(self) -> None:
        self._pool = ClientPool(None)

    @cached_property
    def _other_routes(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(limits=NO_LIMITS)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        relay = self._relay(request, await request.aread()) if creates_message(request) else None
        if relay is None:
            return await self._other_routes.send(request, stream=True)
        stream = _RelayedStream(relay, self._pool)
        try:
            await stream.begin()
        except Error as error:
            return failure_before_output(relay, request, error)
        return response_for(relay, stream)

    async def aclose(self) -> None:
        await self._pool.close()
        if other_routes := vars(self).pop("_other_routes", None):
            await other_routes.aclose()
        self._reset()


class _RelayedStream(httpx2.AsyncByteStream):
    def __init__(self, relay: Relay, pool: ClientPool) -> None:
        self._relay = relay
        self._driver = Driver(relay.state, pool)
        self._chunks = AsyncReader(self._driver, relay.body)
        self._first = b""

    async def begin(self) -> None:
        """Wait for the first bytes."""
        try:
            self._first = await anext(self._chunks)
        except BaseException:
            await self.aclose()
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._first
        try:
            async for chunk in self._chunks:
                yield chunk
            self._relay.state.final()  # raises if the transport was closed under its reader
        except Error as error:
            await self.aclose()
            yield self._relay.error_event(error)

    async def aclose(self) -> None:
        await self._driver.close()
