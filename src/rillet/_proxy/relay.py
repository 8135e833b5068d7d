"""One call on behalf of another client: what goes to the server, and what goes back.

Nothing here does I/O. A shell runs `Relay.state` with a driver, and reads `Relay.body` from it.
The status line goes out with the first item. An error before then becomes `error_response`, and
one after it becomes `error_event`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from .._client.calls import call_context, tracing_for
from .._client.settings import Settings
from .._core import operations
from .._core.observer import Observer
from .._core.spec import CallSpec, RequestBody
from .._json import dump_json, parse_json
from .._options import Timeouts
from .._stream.append_only import AppendOnlyView
from .._stream.inbox import Inbox
from .._stream.state import StreamState
from .._targets.endpoint import DEFAULT_BASE_URL
from .._types.errors import APIStatusError, Error
from .._types.http import Request, Response
from .._wire.sse import encode_frame
from .body import StreamBody, WholeMessageBody
from .errors import JSON_TYPE, NO_RETRY, Advice, ErrorResponse, document_of, status_of
from .headers import OF_ENCODED_BODY, HeaderList, end_to_end
from .target import CallerTarget

_STREAM_TYPE = ("content-type", "text/event-stream; charset=utf-8")
_MAX_REFUSAL_BYTES = 8 << 20


def relay_settings(options: Mapping[str, Any]) -> Settings:
    """Each caller brings a URL and a credential, so neither is read from the environment."""
    return Settings({"base_url": DEFAULT_BASE_URL, "api_key": "", **options})


def request_body(data: bytes) -> RequestBody:
    """Raises `ValueError` unless `data` is a JSON object."""
    try:
        return RequestBody(msgspec.json.decode(data, type=dict[str, msgspec.Raw]), data)
    except (ValueError, RecursionError):  # slower, but it takes half a surrogate pair or a BOM
        fields = parse_json(data)
    if not isinstance(fields, dict):
        raise ValueError("it is another kind of JSON value")
    return RequestBody(RequestBody.of(fields).fields, data)


class Relay:
    def __init__(
        self,
        settings: Settings,
        url: str,
        headers: Iterable[tuple[str, str]],
        body: RequestBody,
        timeouts: Timeouts,
        advice: Advice,
    ) -> None:
        """`advice` has the sentence that follows the cause of each kind of error."""
        self.target = target = CallerTarget(url, headers)
        self.inbox = inbox = Inbox()
        self._refusal = _RefusalBytes(target)
        self._advice = advice
        must_repeat = target.signs_the_body and settings.recovery != "off"
        self.spec = CallSpec(
            "messages",
            body,
            settings.retry,
            timeouts,
            "restart" if must_repeat else settings.recovery,
            retry_broken_calls=True,
            is_relayed=True,
            max_error_bytes=_MAX_REFUSAL_BYTES,
        )
        context = call_context(settings, {}, inbox)
        context = context._replace(
            target=target,
            failover=target.fallbacks(settings.routes),
            observers=[*context.observers, self._refusal],
        )
        if tracing := tracing_for(settings):
            context = tracing.call(context, counts_tokens=False)  # the caller's own span has them
        flow = operations.create_message(self.spec, context)
        self.state = StreamState(inbox, flow, settings.hold)
        self.body: StreamBody | WholeMessageBody = WholeMessageBody(inbox)
        if self.spec.streamed:
            events = AppendOnlyView(inbox, settings.hold, whole_calls_only=True)
            self.body = StreamBody(inbox, events, settings.clock.now)

    def headers(self) -> HeaderList:
        """For the status 200."""
        response = self.inbox.response
        theirs = response.headers.items() if response and _is_success(response) else ()
        content_type = _STREAM_TYPE if self.spec.streamed else JSON_TYPE
        return _replacing(theirs, content_type)

    def error_response(self, error: Error) -> ErrorResponse:
        response = error.response if isinstance(error, APIStatusError) else None
        theirs = response.headers.items() if response else ()
        # The client is free to retry only where rillet has not already decided against it.
        retries_are_on = self.spec.retry.max_retries > 0
        if response and not _is_success(response):
            ours = [NO_RETRY] * (retries_are_on and len(self.inbox.attempts) > 1)
            body = self._refusal.data if self._refusal.is_callers else response.text.encode()
            return ErrorResponse(response.status_code, _replacing(theirs, *ours), bytes(body))
        headers = _replacing(theirs, JSON_TYPE, *[NO_RETRY] * retries_are_on)
        return ErrorResponse(status_of(error), headers, dump_json(document_of(error, self._advice)))

    def error_event(self, error: Error) -> bytes:
        return encode_frame(document_of(error, self._advice))


def _is_success(response: Response) -> bool:
    return response.status_code // 100 == 2


def _replacing(theirs: Iterable[tuple[str, str]], *ours: tuple[str, str]) -> HeaderList:
    return [*end_to_end(theirs, (*OF_ENCODED_BODY, *dict(ours))), *ours]


class _RefusalBytes(Observer):
    """The latest refusal's body as it came. An error has it only as text, less any credential."""

    def __init__(self, target: CallerTarget) -> None:
        self.data = bytearray()
        self.is_callers = True
        """Whether the request had the caller's credential, and so none to keep from the caller."""
        self._target = target

    def attempt_started(self, spec: CallSpec, request: Request) -> None:
        self.is_callers = request.secrets is self._target.secrets

    def response_started(self, response: Response) -> None:
        self.data.clear()
        self.wants_chunks = not _is_success(response)

    def chunk(self, data: bytes) -> None:
        self.data += data
