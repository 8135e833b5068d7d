"""One call on behalf of another client: what goes to the server, and what goes back.

Nothing here does I/O. A shell runs `Relay.state` with a driver, and reads `Relay.view` from it. The
status line goes out with the first item. An error before then becomes `error_response`, and one
after it becomes `error_event`.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl

import msgspec

from .._client.calls import call_context
from .._client.settings import EndpointOptions, Policy, Route, fallback_for
from .._core.call import create_message
from .._core.effects import may_cause_effects
from .._core.log import CallEnded, CallStarted, ChunkRead, Log, RequestSent, ResponseBegan
from .._core.routes import Fallback
from .._core.spec import CallSpec, RequestBody
from .._core.steps import Flow
from .._endpoints.base import BaseEndpoint
from .._json import Json, dump_json, encode_json, parse_json
from .._options import Timeouts, unstreamed
from .._stream.append_only import AppendOnly
from .._stream.revisable import Revisable
from .._stream.state import StreamState, View
from .._types.blocks import ToolUseBlock
from .._types.errors import APIStatusError, Error, NotFoundError
from .._types.events import Event, PlainDeltaEvent, block_start, block_stop, index_of, with_index
from .._types.http import Headers, Request, Response, Secrets
from .._types.message import Message
from .._types.record import wire_of
from .._wire.sse import encode_frame
from .http import (
    JSON_TYPE,
    MESSAGES_ENDING,
    NO_RETRY,
    OF_ENCODED_BODY,
    Advice,
    ErrorResponse,
    HeaderList,
    Refusal,
    document_of,
    end_to_end,
    error_document,
    status_of,
)

# The status line waits as long. Until then a failure can be an HTTP error, which clients prefer.
PING_SECONDS = 10.0
# Some clients give up after 300 s without an event, and pings do not count.
HOLD_SECONDS = 240.0
# A thread lasts for minutes, so this allows for hundreds of cut answers in each second.
MAX_LOST_THREADS = 100_000
PING = encode_frame({"type": "ping"})

_STREAM_TYPE = ("content-type", "text/event-stream; charset=utf-8")
_DELTA_OPENING = b"event: content_block_delta\ndata: "
_OWN_EVENTS = ("retry", "notice")
_encode = msgspec.json.Encoder().encode


class LostThreads:
    """The ids of answers that the server does not hold as their clients got them.

    A client keeps the id of the first response, even if another finished the answer. The server may
    have kept that first response whole, and would go on from words that the client never saw.
    """

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()  # an id may have any length

    def add(self, message_id: str) -> None:
        self._hashes[hash(message_id)] = None
        if len(self._hashes) > MAX_LOST_THREADS:
            self._hashes.popitem(last=False)

    def guarding(self, request: RequestBody, flow: Flow[Message]) -> Flow[Message]:
        """Refuses as the API does for an expired thread, so that the client sends its history."""
        previous = request.get_object("thread").get("previous_message_id")
        if not (isinstance(previous, str) and hash(previous) in self._hashes):
            return (yield from flow)
        error = NotFoundError(
            "rillet: That answer was cut and then finished, so the server does not hold it. "
            "Send the whole history."
        )
        document = error_document(404, error.cause, details={"error_code": "thread_not_found"})
        error.response = Response(404, Headers([JSON_TYPE]), dump_json(document).decode())
        raise error


class Relay:
    def __init__(
        self,
        policy: Policy,
        lost_threads: LostThreads,
        url: str,
        headers: Iterable[tuple[str, str]],
        body: bytes,
        timeouts: Timeouts,
        max_queue_wait: float | None = None,
    ) -> None:
        """Raises `Refusal` for a body that is not a JSON object."""
        endpoint = _CallerEndpoint(url, headers)
        must_repeat = endpoint.signs_the_body and policy.recovery != "off"
        request = _request_body(body)
        spec = self._spec = CallSpec(
            "messages",
            request,
            policy.retry,
            timeouts if request.get("stream") is True else unstreamed(timeouts),
            "restart" if must_repeat else policy.recovery,
            is_relayed=True,
            max_queue_wait=max_queue_wait,
        )
        self.model = spec.model
        fallbacks = endpoint.fallbacks(policy.routes)
        # The caller's own span has the tokens.
        context, _ = call_context(policy, endpoint, fallbacks, counts_tokens=False)
        log = self.log = context.log
        self.watcher = Watcher(endpoint.secrets, log, policy.clock.now)
        flow = lost_threads.guarding(request, create_message(spec, context))
        self.state = StreamState(log, flow, policy.hold)
        self.stream: StreamBody | None = None
        if spec.streamed:
            takes_block = "server-side-fallback" in endpoint.betas or bool(request.get("fallbacks"))
            lost = lost_threads if "thread" in request.fields else None
            self.stream = StreamBody(log, policy, takes_block, lost)
            self.view = View(self.stream.events, self.stream.next)
        else:
            events = Revisable(log)
            self.view = View(events, partial(_whole_message, events))

    @property
    def user_id(self) -> str | None:
        with suppress(ValueError):  # nested too deeply
            user_id = self._spec.body.get_object("metadata").get("user_id")
            return user_id if isinstance(user_id, str) else None
        return None

    def headers(self, *ours: tuple[str, str]) -> HeaderList:
        """For the status 200."""
        response = self.log.response
        theirs = response.headers.multi_items() if response and _is_success(response) else ()
        return _replacing(theirs, _STREAM_TYPE if self.stream else JSON_TYPE, *ours)

    def may_have_run_a_tool(self, error: Error) -> bool:
        """Whether the client must not send the request again, lest an effect be repeated."""
        if error.remedy == "allow_server_tool_rerun":
            return True
        # The core weighs that only before a retry, and it never retries these.
        attempts = self.log.attempts
        was_cut_short = bool(attempts) and attempts[-1].outcome in ("timeout", "closed")
        is_allowed = self._spec.retry.rerun_server_tools
        return was_cut_short and not is_allowed and may_cause_effects(self._spec.body)

    def error_response(self, error: Error, advice: Advice) -> ErrorResponse:
        error.__traceback__ = None  # or only a collection would free the request's body
        response = error.response if isinstance(error, APIStatusError) else None
        theirs = response.headers.multi_items() if response else ()
        refusal = response if response and not _is_success(response) else None
        # The client is free to retry only where rillet has not already decided against it.
        is_final = not refusal or len(self.log.attempts) > 1
        has_decided = is_final and self._spec.retry.max_retries > 0
        ours = [NO_RETRY] if has_decided or self.may_have_run_a_tool(error) else []
        if refusal:
            as_it_came = self.watcher.refusal if refusal.headers is self.log.headers else None
            body = bytes(as_it_came or refusal.text.encode())
            return ErrorResponse(refusal.status_code, _replacing(theirs, *ours), body)
        headers = _replacing(theirs, JSON_TYPE, *ours)
        return ErrorResponse(status_of(error), headers, dump_json(document_of(error, advice)))


def error_event(error: Error, advice: Advice) -> bytes:
    error.__traceback__ = None  # or only a collection would free the request's body
    return encode_frame(document_of(error, advice))


def _request_body(data: bytes) -> RequestBody:
    with suppress(ValueError, RecursionError):
        return RequestBody(msgspec.json.decode(data, type=dict[str, msgspec.Raw]), data)
    try:
        fields = parse_json(data)  # slower, but it takes half a surrogate pair or a BOM
    except ValueError as error:
        raise Refusal(400, f"The request's body is not a JSON object: {error}.") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "The request's body is JSON, but not a JSON object.")
    return RequestBody(RequestBody.of(fields).fields, data)


def _is_success(response: Response) -> bool:
    return response.status_code // 100 == 2


def _replacing(theirs: Iterable[tuple[str, str]], *ours: tuple[str, str]) -> HeaderList:
    return [*end_to_end(theirs, (*OF_ENCODED_BODY, *dict(ours))), *ours]


class _CallerEndpoint(BaseEndpoint):
    """The caller's own URL and headers, as they came."""

    def __init__(self, url: str, headers: Iterable[tuple[str, str]]) -> None:
        # Not `BaseEndpoint`'s own set-up, which adds headers.
        self._url = url
        path, _, query = url.partition("?")
        self.base_url = MESSAGES_ENDING.sub("", path)
        self._query = dict(parse_qsl(query))
        self._headers = dict(Headers(end_to_end(headers, OF_ENCODED_BODY)))
        self._password = ""
        self.betas = self._headers.get("anthropic-beta", "")
        self.signs_the_body = self._headers.get("authorization", "").startswith("AWS4-")
        """Whether the credential is good for no other body than the caller's."""

    def fallbacks(self, routes: Iterable[Route]) -> list[Fallback]:
        """What a route leaves unsaid comes from the caller's request."""
        caller = EndpointOptions(None, self.base_url, "", None, self._headers, self._query)
        fallbacks = [fallback_for(route, caller, self) for route in routes]
        if self.signs_the_body:  # a signature is good for nothing else
            return [each for each in fallbacks if each.withholds("authorization", "")]
        return fallbacks

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        yield from ()
        return Request("POST", self._url, self._headers, spec.body.encode(), self.secrets)


class Watcher:
    """What a relay learns from the log's events as they happen."""

    def __init__(self, callers_secrets: Secrets, log: Log, now: Callable[[], float]) -> None:
        self.refusal = bytearray()
        """The latest one's body as it came, unless it may hold a key that is not the caller's."""
        self.queue_wait = 0.0
        self._due = math.inf  # when the next request would go, but for a rate limit
        self._secrets, self._log, self._now = callers_secrets, log, now
        log.observers.append(self._observe)

    @property
    def is_queued(self) -> bool:
        return self._now() >= self._due

    def _observe(self, event: Event) -> None:
        if type(event) is PlainDeltaEvent:
            return
        if isinstance(event, RequestSent | CallEnded):
            self.queue_wait += max(self._now() - self._due, 0)
            self._due = math.inf
        elif isinstance(event, ResponseBegan) and (sent := self._log.open_request):
            self.refusal.clear()
            has_callers_key = sent.request.secrets is self._secrets
            self._log.wants_chunks = has_callers_key and not _is_success(event.response)
        elif isinstance(event, ChunkRead):
            self.refusal += event.data
        elif event.type == "retry":
            self._due = self._now() + event.delay
        elif isinstance(event, CallStarted) or (event.type == "notice" and "mend" in event):
            self._due = self._now()


def _whole_message(events: Revisable) -> bytes | None:
    """The body of a call that is not streamed."""
    while (event := events.next()) is not None:
        if event.type == "message_stop":
            content = [
                wire_of(block)
                for block in event.message.content
                if not isinstance(block, ToolUseBlock) or block.status == "complete"
            ]
            return encode_json(wire_of(event.message) | {"content": content})
    return None


class StreamBody:
    """A Messages stream. Each item has all the events that are ready."""

    def __init__(
        self, log: Log, policy: Policy, takes_fallback_block: bool, lost_threads: LostThreads | None
    ) -> None:
        self.events = AppendOnly(log, policy.hold, "whole calls")
        self.offer: Callable[[bytes], bool] | None = None
        """Is shown each item first, and returns whether it has sent it. That spares a turn."""
        self._log, self._hold, self._now = log, policy.hold, policy.clock.now
        self._takes_fallback_block = takes_fallback_block
        self._error: Error | None = None
        self._lost_threads = lost_threads
        self._opening: Json = {}  # as the `message_start` that has gone has it
        self._has_begun = False
        self._last_event = self._last_ping = self._now()

    def next(self) -> bytes | None:
        if (frames := self._take_frames()) and not (self.offer and self.offer(frames)):
            return frames
        if self._error:
            raise self._error
        # For a shell with no timer: its caller needs a response in order to close it.
        if not self._has_begun and self._log.opened and self._now() >= self.keep_alive_due:
            return self.keep_alive()
        return None

    @property
    def keep_alive_due(self) -> float:
        """The time at which to send `keep_alive()`, unless an item comes first."""
        return max(self._last_event, self._last_ping) + PING_SECONDS

    def keep_alive(self) -> bytes:
        """A ping, or what has been held for too long."""
        self._has_begun, self._last_ping = True, self._now()
        if self._hold == "auto" and self._last_ping - self._last_event >= HOLD_SECONDS:
            self.events.let_go()
        return self._take_frames() or PING

    def _take_frames(self) -> bytes:
        """An error waits until the frames before it have been given."""
        events: list[Event] = []
        unread = self._log.unread
        lone = unread[0] if len(unread) == 1 else None
        try:
            while not self._error and (event := self.events.next()) is not None:
                # A live server sends most deltas alone. One that is not held releases nothing else.
                if event is lone and type(event) is PlainDeltaEvent and not events:
                    self._last_event = self._now()
                    return _frame(event)
                if event.type not in _OWN_EVENTS:
                    events.append(event)
        except Error as error:
            self._error = error
        if not events:
            return b""
        self._has_begun, self._last_event = True, self._now()
        if not self._opening:
            starts = (event for event in events if event.type == "message_start")
            self._opening = next((wire_of(start)["message"] for start in starts), {})
        if (last := events[-1]).type == "message_stop":
            events = self._naming_the_model(events, last.message)
            known_id = self._opening.get("id")
            if self._lost_threads and known_id != self._log.attempts[-1].message_id:
                self._lost_threads.add(str(known_id))
        return b"".join(map(_frame, events))

    def _naming_the_model(self, events: list[Event], message: Message) -> list[Event]:
        """A stream's last events, for an answer that another model may have finished.

        The official SDKs take the model from `message_start`, and their beta streams from a
        `fallback` block too. They ignore the one that our `message_delta` has.
        """
        model, first = message.get("model"), events[0]
        if any(block.type == "fallback" for block in message.content):  # the server has named it
            return events
        if first.type == "message_start":
            opening = wire_of(first)["message"] | {"model": model}
            return [type(first)(wire_of(first) | {"message": opening}), *events[1:]]
        if model == self._opening.get("model") or not self._takes_fallback_block:
            return events
        hop = {"from": {"model": self._opening.get("model")}, "to": {"model": model}}
        return _with_fallback_block(events, message, {"type": "fallback", **hop})


def _with_fallback_block(events: list[Event], message: Message, block: Json) -> list[Event]:
    """A client leaves out the tool calls before such a block, so it must come ahead of them."""
    starts = (event.index for event in events if event.type == "content_block_start")
    index = next(starts, len(message.content))
    if any(sent.type == "tool_use" for sent in message.content[:index]):
        return events
    before = [event for event in events if 0 <= index_of(event) < index]
    after = [
        with_index(event, index_of(event) + 1) if index_of(event) >= index else event
        for event in events
        if not 0 <= index_of(event) < index
    ]
    return [*before, block_start(index, block), block_stop(index), *after]


def _frame(event: Event) -> bytes:
    if isinstance(event, PlainDeltaEvent):
        return b"%b%b\n\n" % (_DELTA_OPENING, _encode(event))
    return encode_frame(wire_of(event))
