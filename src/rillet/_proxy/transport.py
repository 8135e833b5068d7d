"""The blocking transport, and what the asyncio one shares with it."""

from collections.abc import AsyncIterator, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar, Unpack

import httpx2

from .._client.settings import ENDPOINT_OPTIONS, Policy, with_timeout
from .._http.sync import ClientPool
from .._sync.stream import Driver
from .._types.errors import APIConnectionError, APITimeoutError, Error, UsageError
from .._types.message import Message
from .http import MESSAGES_ENDING, NO_RETRY, RELAY_ADVICE, HeaderList, Refusal, describe
from .relay import LostThreads, Relay, error_event

if TYPE_CHECKING:
    from .._client.params import RecoveryOptions

Inner = TypeVar("Inner")

NO_LIMITS = httpx2.Limits(max_connections=None)


class RelayingTransport(Generic[Inner]):
    _inner_type: type

    def __init__(
        self, transport: Inner | None = None, **options: "Unpack[RecoveryOptions]"
    ) -> None:
        """`transport` sends every request in place of rillet's own, and is closed with this one.

        The options are `rillet.Client`'s. Without `timeouts`, those of the request apply.
        """
        if not (transport is None or isinstance(transport, self._inner_type)):
            raise UsageError(
                f"{type(self).__name__} wraps an httpx2.{self._inner_type.__name__}, "
                f"not {type(transport)}."
            )
        for name in (*ENDPOINT_OPTIONS, "http_client"):
            if name in options:
                raise UsageError(f"A transport takes no {name}=. Give it to the SDK's client.")
        self._inner = transport
        self._policy = Policy(options)
        self._lost_threads = LostThreads()
        self._has_timeouts = options.get("timeouts") is not None or "timeout" in options
        self._reset()

    def _reset(self) -> None:
        """Start with no connections. Like httpx2's own, a closed transport can be used again."""
        raise NotImplementedError

    def _relay(self, request: httpx2.Request, content: bytes) -> Relay | None:
        """`None` for a body that rillet cannot read: the server will say what is wrong with it."""
        policy, callers = self._policy, request.extensions.get("timeout") or {}
        timeouts = policy.timeouts
        if callers and not self._has_timeouts:
            timeouts = with_timeout(timeouts, httpx2.Timeout(None, **callers))
        # Without rillet, the SDK would wait as long for a response to begin.
        queue_wait = None if self._has_timeouts else callers.get("read")
        url, headers = str(request.url), request.headers.multi_items()
        try:
            return Relay(policy, self._lost_threads, url, headers, content, timeouts, queue_wait)
        except Refusal:
            return None


class Transport(RelayingTransport[httpx2.BaseTransport], httpx2.BaseTransport):
    """Gives rillet's retries and recovery to the official SDK, and to what is built on it:

        anthropic.Anthropic(http_client=httpx2.Client(transport=rillet.Transport()))

    Only `POST /v1/messages` is affected. Closing a response ends its call.
    """

    _inner_type = httpx2.BaseTransport

    def _reset(self) -> None:
        self._pool = ClientPool(None if self._inner is None else self._client)

    @cached_property
    def _client(self) -> httpx2.Client:
        """For other routes, and for all of them where there is a transport to wrap."""
        return httpx2.Client(transport=self._inner, limits=NO_LIMITS)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        relay = self._relay(request, request.read()) if creates_message(request) else None
        if relay is None:
            return self._client.send(request, stream=True)
        try:
            stream = _RelayedStream(relay, self._pool)
        except Error as error:
            return failure_before_output(relay, request, error)
        return response_of(200, relay.headers(), stream)

    def close(self) -> None:
        self._pool.close()
        if client := vars(self).pop("_client", None):
            client.close()
        self._reset()


class _RelayedStream(Driver[Message], httpx2.SyncByteStream):
    def __init__(self, relay: Relay, pool: ClientPool) -> None:
        """Waits for the first bytes."""
        super().__init__(relay.state, pool)
        self._view = relay.view
        self._first = next(self._chunks())

    def _chunks(self) -> Iterator[bytes]:
        try:
            yield from self._read(self._view)
            self._state.final()  # raises if the transport was closed under its reader
        except Exception:
            self.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        try:
            yield from self._chunks()
        except Error as error:
            yield error_event(error, RELAY_ADVICE)


def creates_message(request: httpx2.Request) -> bool:
    return request.method == "POST" and bool(MESSAGES_ENDING.search(request.url.path))


def response_of(
    status: int, headers: HeaderList, stream: httpx2.SyncByteStream | httpx2.AsyncByteStream
) -> httpx2.Response:
    return httpx2.Response(status, headers=httpx2.Headers(headers, encoding="utf-8"), stream=stream)


def failure_before_output(relay: Relay, request: httpx2.Request, error: Error) -> httpx2.Response:
    """A network failure comes as httpx2's own would, so that the SDK raises its usual error."""
    if not isinstance(error, APIConnectionError):
        status, headers, body = relay.error_response(error, RELAY_ADVICE)
        return response_of(status, headers, httpx2.ByteStream(body))
    if isinstance(error, APITimeoutError):
        # The SDK's message would name this limit, though another may have run out.
        request.extensions["timeout"] = {}
    if not (relay.log.opened or relay.may_have_run_a_tool(error)):
        raise _httpx_error(error) from error
    # The SDK retries every exception, unless a response came before it and said not to.
    return response_of(200, relay.headers(NO_RETRY), _FailingStream(error))


def _httpx_error(error: APIConnectionError) -> httpx2.TransportError:
    kind = httpx2.TimeoutException if isinstance(error, APITimeoutError) else httpx2.NetworkError
    return kind(describe(error, RELAY_ADVICE))


class _FailingStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, error: APIConnectionError) -> None:
        self._error = error

    def __iter__(self) -> Iterator[bytes]:
        raise _httpx_error(self._error) from self._error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
