"""What `Transport` and `AsyncTransport` share."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Unpack

import httpx2

from .._client.settings import with_timeout
from .._types.errors import APIConnectionError, APITimeoutError, Error, UsageError
from .errors import NO_RETRY, RELAY_ADVICE, describe
from .relay import Relay, relay_settings, request_body
from .target import MESSAGES_PATH

if TYPE_CHECKING:
    from .._client.params import RecoveryOptions

_CALLERS_OPTIONS = (
    "api_key",
    "auth_token",
    "base_url",
    "default_headers",
    "default_query",
    "http_client",
    "platform",
)
NO_LIMITS = httpx2.Limits(max_connections=None)


class BaseTransport:
    def __init__(self, **options: "Unpack[RecoveryOptions]") -> None:
        """The options are `rillet.Client`'s. Without `timeouts`, those of the request apply."""
        for name in _CALLERS_OPTIONS:
            if name in options:
                raise UsageError(f"A transport takes no {name}=. Give it to the SDK's client.")
        self._settings = relay_settings(options)
        self._has_timeouts = options.get("timeouts") is not None or "timeout" in options
        self._reset()

    def _reset(self) -> None:
        """Start with no connections. Like httpx2's own, a closed transport can be used again."""
        raise NotImplementedError

    def _relay(self, request: httpx2.Request, content: bytes) -> Relay | None:
        """`None` for a body that rillet cannot read: the server will say what is wrong with it."""
        try:
            body = request_body(content)
        except ValueError:
            return None
        timeouts = self._settings.timeouts
        if not self._has_timeouts and (callers := request.extensions.get("timeout")):
            timeouts = with_timeout(timeouts, httpx2.Timeout(None, **callers))
        headers = request.headers.multi_items()
        return Relay(self._settings, str(request.url), headers, body, timeouts, RELAY_ADVICE)


def creates_message(request: httpx2.Request) -> bool:
    return request.method == "POST" and request.url.path.endswith(MESSAGES_PATH)


def response_for(
    relay: Relay, stream: httpx2.SyncByteStream | httpx2.AsyncByteStream
) -> httpx2.Response:
    return httpx2.Response(200, headers=_encoded(relay.headers()), stream=stream)


def failure_before_output(relay: Relay, request: httpx2.Request, error: Error) -> httpx2.Response:
    """A network failure comes as httpx2's own would, so that the SDK raises its usual error."""
    if not isinstance(error, APIConnectionError):
        status, headers, body = relay.error_response(error)
        return httpx2.Response(status, headers=_encoded(headers), stream=httpx2.ByteStream(body))
    failure: httpx2.TransportError = httpx2.NetworkError(describe(error, RELAY_ADVICE))
    if isinstance(error, APITimeoutError):
        failure = httpx2.TimeoutException(*failure.args)
        # The SDK's message would name this limit, though another may have run out.
        request.extensions["timeout"] = {}
    if not relay.inbox.opened:
        raise failure from error
    # The server has begun an answer, perhaps by running a tool, so the SDK must not send it again.
    failure.__cause__ = error
    headers = [*relay.headers(), NO_RETRY]
    return httpx2.Response(200, headers=_encoded(headers), stream=_FailingStream(failure))


def _encoded(headers: list[tuple[str, str]]) -> httpx2.Headers:
    return httpx2.Headers(headers, encoding="utf-8")


class _FailingStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, failure: Exception) -> None:
        self._failure = failure

    def __iter__(self) -> Iterator[bytes]:
        raise self._failure

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
