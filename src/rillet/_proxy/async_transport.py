"""The asyncio transport."""

from collections.abc import AsyncIterator
from functools import cached_property

import httpx2

from .._async.stream import AsyncReader, Driver
from .._http.async_httpx import ClientPool
from .._types.errors import Error
from .._types.message import Message
from .http import RELAY_ADVICE
from .relay import Relay, error_event
from .transport import (
    NO_LIMITS,
    RelayingTransport,
    creates_message,
    failure_before_output,
    response_of,
)


class AsyncTransport(RelayingTransport[httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport):
    """`Transport` for asyncio:

    anthropic.AsyncAnthropic(http_client=httpx2.AsyncClient(transport=rillet.AsyncTransport()))
    """

    _inner_type = httpx2.AsyncBaseTransport

    def _reset(self) -> None:
        self._pool = ClientPool(None if self._inner is None else self._client)

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self._inner, limits=NO_LIMITS)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        relay = self._relay(request, await request.aread()) if creates_message(request) else None
        if relay is None:
            return await self._client.send(request, stream=True)
        stream = _RelayedStream(relay, self._pool)
        try:
            await stream.begin()
        except Error as error:
            return failure_before_output(relay, request, error)
        return response_of(200, relay.headers(), stream)

    async def aclose(self) -> None:
        await self._pool.close()
        if client := vars(self).pop("_client", None):
            await client.aclose()
        self._reset()


class _RelayedStream(Driver[Message], httpx2.AsyncByteStream):
    def __init__(self, relay: Relay, pool: ClientPool) -> None:
        super().__init__(relay.state, pool)
        self._chunks = AsyncReader(self, relay.view)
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
            self._state.final()  # raises if the transport was closed under its reader
        except Error as error:
            await self.aclose()
            yield error_event(error, RELAY_ADVICE)

    async def aclose(self) -> None:
        await self.close()
