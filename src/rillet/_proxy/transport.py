"""The blocking transport."""

from collections.abc import Iterator
from functools import cached_property

import httpx2

from .._http.sync import ClientPool
from .._sync.stream import Driver
from .._types.errors import Error
from .._types.message import Message
from .base_transport import (
    NO_LIMITS,
    BaseTransport,
    creates_message,
    failure_before_output,
    response_for,
)
from .relay import Relay


class Transport(BaseTransport, httpx2.BaseTransport):
    """Gives rillet's retries and recovery to the official SDK, and to what is built on it:

        anthropic.Anthropic(http_client=httpx2.Client(transport=rillet.Transport()))

    Only `POST /v1/messages` is affected. Closing a response ends its call.
    """

    def _reset(self) -> None:
        self._pool = ClientPool(None)

    @cached_property
    def _other_routes(self) -> httpx2.Client:
        return httpx2.Client(limits=NO_LIMITS)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        relay = self._relay(request, request.read()) if creates_message(request) else None
        if relay is None:
            return self._other_routes.send(request, stream=True)
        stream = _RelayedStream(relay, self._pool)
        try:
            stream.begin()
        except Error as error:
            return failure_before_output(relay, request, error)
        return response_for(relay, stream)

    def close(self) -> None:
        self._pool.close()
        if other_routes := vars(self).pop("_other_routes", None):
            other_routes.close()
        self._reset()


class _RelayedStream(Driver[Message], httpx2.SyncByteStream):
    def __init__(self, relay: Relay, pool: ClientPool) -> None:
        super().__init__(relay.state, pool)
        self._relay = relay
        self._first = b""

    def begin(self) -> None:
        """Wait for the first bytes."""
        try:
            self._first = next(self._chunks())
        except BaseException:
            self.close()
            raise

    def _chunks(self) -> Iterator[bytes]:
        yield from self._read(self._relay.body)
        self._state.final()  # raises if the transport was closed under its reader

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        try:
            yield from self._chunks()
        except Error as error:
            self.close()
            yield self._relay.error_event(error)
