"""All that happens in a call or a run, as one sequence of events.

The core appends, observers see each event as it is appended, and the reader takes events off the
front. Reading an event folds it into the message, and into a run's history. That is the only fold:
when the core needs to know more than the reader has had, it looks `ahead`.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import islice
from typing import Any, Protocol

from .._json import Json, as_object
from .._types.builder import MessageBuilder, length_of
from .._types.events import Event, MessageStartEvent, Note, PlainDeltaEvent
from .._types.http import Headers, Request, Response
from .._types.message import Attempt, Message, Usage, billed_usage
from .._types.prices import INPUT_COUNTS, all_input, count
from .._types.record import wire_of
from .spec import CHARACTERS_PER_TOKEN

logger = logging.getLogger("rillet")
logger.addHandler(logging.NullHandler())

_GOES_ON = ("content_block_start", "content_block_delta", "rewind", "message_delta", "message_stop")

Observer = Callable[[Event], None]
"""It runs wherever the call's steps do, so it must not block."""


class CallStarted(Note):
    """Of one answer, however many requests that takes."""

    provider: str
    base_url: str
    request_field: Callable[[str], Any]


class CallResumed(CallStarted):
    """The answer was begun by an earlier owner of the run."""


class RequestSent(Note):
    model: str | None
    base_url: str
    provider: str
    follow_up: str | None
    request: Request


class ResponseBegan(Note):
    response: Response


class ChunkRead(Note):
    """Part of a body, in the format of Anthropic's API. Only with `Log.wants_chunks`."""

    data: bytes


class AttemptEnded(Note):
    @property
    def record(self) -> Attempt:
        return Attempt.from_dict(wire_of(self)["attempt"])


def unreported_attempt(sent: RequestSent, estimate: Json, start: Json) -> Attempt:
    """For a request whose end nobody saw. `start` is its message, as far as that is known."""
    where = {name: sent[name] for name in ("model", "base_url", "provider")}
    usage = Usage(as_object(start.get("usage")))
    return Attempt(None, "interrupted", usage, None, start.get("id"), estimate=estimate, **where)


class StoppedShort(Note):
    """A response has stopped for `max_tokens`. The answer's last block is left open."""

    closing: Json
    """The `message_delta` with which the answer ends, if it gets no further."""
    is_withdrawn: bool
    """Whether the server has called the last block incomplete."""
    hides_block: bool
    """Whether such a block was left out altogether, as from a response that is not streamed."""
    token: str | None
    extent: list[int]
    """How far the answer had got."""
    max_tokens: int


class SideAttempt(Note):
    """A request for a summary, which is part of no answer.

    It is noted as "interrupted" when it is sent, and the note at its end replaces that one.
    """


class CallEnded(Note):
    error: BaseException | None
    """`GeneratorExit` if the call was closed."""


class Writer(Protocol):
    """Stores a log's events in a journal, in the background."""

    loss: Exception | None
    """Why no more can be stored."""

    def write(self, events: Iterable[Event]) -> None: ...

    def newly_stored(self) -> int: ...


class Log:
    def __init__(self) -> None:
        self.unread: deque[Event] = deque()
        self.held: Callable[[], Iterable[Event]] = tuple
        """What the reader's stream has taken from `unread`, but keeps back."""
        self.follower: object = None
        """What reads a stored run into this log."""
        self.writer: Writer | None = None
        self.unstored: deque[Event] = deque()
        """With a `writer`, events wait here until they are stored."""
        self.leaving: Future[None] | None = None
        self._collectable = 0
        self._is_deferring = False
        self.reader_keeps_text = False
        """Whether the reader's stream is one that cannot take text back."""
        self.has_replayed_rewind = False
        self.observers: list[Observer] = []
        self.wants_chunks = False

        # These follow the events that have been read.
        self.message = MessageBuilder()
        self.whole: Message | None = None
        """The message, from its `message_stop` on."""
        self.shown: Message | None = None
        """While a restarted answer is catching up with text that was given: that older message."""
        self.on_read: Observer | None = None
        """A run's history. It is given every event but the plain deltas."""

        self.response: Response | None = None
        self.opened = False
        """Whether a response has begun with a successful status."""
        self.has_retried = False
        self._reset_counts()

    def _reset_counts(self) -> None:
        """These follow the events that have been appended, since no reader is shown them."""
        self.attempts: list[Attempt] = []
        """Of the current call. The request in progress is added when it ends."""
        self.earlier_attempts: list[Attempt] = []
        self.opening: Json | None = None
        """The current message, as its first `message_start` has it."""
        self.stopped_short: StoppedShort | None = None
        self.token: str | None = None
        """For resuming the current answer. It is void once the rest is asked for in another way."""
        self.mends: list[Json] = []
        self.open_request: RequestSent | None = None
        self.call_is_open = False
        """From `CallStarted` until `message_stop`."""

    def append(self, event: Event) -> None:
        """For any event but those of a response."""
        self.count(event)
        if isinstance(event, ResponseBegan | ChunkRead | CallResumed | CallEnded):
            for observe in self.observers:  # nobody else needs these
                observe(event)
        else:
            self.extend([event])

    def extend(self, events: list[Event]) -> None:
        if self.opening is None:
            starts = (event for event in events if isinstance(event, MessageStartEvent))
            self.opening = next((wire_of(start)["message"] for start in starts), None)
        for observe in self.observers:
            for event in events:
                observe(event)
        if self.writer:
            self.unstored.extend(events)
            self.writer.write(events)
        else:
            self.unread.extend(events)

    def collect(self, also_deferred: bool = False) -> bool:
        """Let the reader have what has been stored. Returns whether there is any."""
        count = self.writer.newly_stored() if self.writer else 0
        if self._is_deferring:
            newest = islice(self.unstored, self._collectable, self._collectable + count)
            self._is_deferring = not (also_deferred or any(e.type in _GOES_ON for e in newest))
            self.has_replayed_rewind |= not self._is_deferring
        self._collectable += count
        if self._is_deferring or not self._collectable:
            return False
        self.unread += [self.unstored.popleft() for _ in range(self._collectable)]
        self._collectable = 0
        return True

    def defer_unread(self) -> None:
        """Keep a replayed answer from the reader until it goes on, since it may restart instead."""
        self.unstored += self.unread
        self._collectable, self._is_deferring = len(self.unread), bool(self.unread)
        self.unread.clear()

    def forget_unstored(self) -> None:
        """They will never be stored. The stored events must then be given to `count` again."""
        self.unstored.clear()
        self._reset_counts()

    def replay(self, event: Event) -> None:
        """Take in an event from a journal."""
        if type(event) is not PlainDeltaEvent:
            self.count(event)
            self.has_replayed_rewind |= event.type == "rewind"
            vars(event).update(_is_replayed=True)
            if event.type == "message_stop":
                vars(event).update(_attempts=tuple(self.attempts))
        self.unread.append(event)

    def count(self, event: Event) -> None:
        if type(event) is CallStarted:
            self.earlier_attempts += self.attempts
            self.attempts, self.opening, self.call_is_open = [], None, True
            self.stopped_short = self.token = None
        elif isinstance(event, RequestSent):
            self.open_request = event
            self.token = self.token if event.follow_up == "token" else None
        elif isinstance(event, StoppedShort):
            self.stopped_short, self.token = event, event.token
        elif isinstance(event, SideAttempt):
            if (attempt := Attempt.from_dict(event["attempt"])).outcome != "interrupted":
                self.earlier_attempts.pop()
            self.earlier_attempts.append(attempt)
        elif isinstance(event, ResponseBegan):
            self.response = event.response
            self.opened |= event.response.status_code // 100 == 2
        elif isinstance(event, AttemptEnded):
            self.attempts.append(event.record)
            self.open_request = None
        elif event.type == "message_start":
            self.opening = wire_of(event)["message"]
        elif event.type == "message_stop":
            self.call_is_open = False
        elif event.type == "retry":
            self.has_retried = True
        elif event.type == "notice" and "mend" in event:
            self.mends.append(event["mend"])

    def interrupted_attempt(self) -> Attempt:
        """The `open_request`, of a process that has died. Only a first response's start is kept."""
        assert self.open_request
        was_first = not any(attempt.message_id or attempt.usage.keys() for attempt in self.attempts)
        start = as_object(self.opening if was_first else None)
        sent = self.open_request
        output = length_of(self.ahead().blocks) // CHARACTERS_PER_TOKEN
        if sent.follow_up not in (None, "restart"):
            output -= sum(count(billed_usage(each), "output_tokens") for each in self.attempts)
        estimate = {} if start.get("usage") else self.latest_input()
        return unreported_attempt(sent, estimate | {"output_tokens": max(output, 0)}, start)

    def latest_input(self) -> Json:
        """The input counts of the last request that has any, as an estimate of the next one's."""
        for counts in map(billed_usage, reversed(self.all_attempts)):
            if all_input(counts):
                return {name: counts[name] for name in INPUT_COUNTS if name in counts}
        return {}

    @property
    def all_attempts(self) -> list[Attempt]:
        return self.earlier_attempts + self.attempts

    def read(self, event: Event) -> None:
        """The reader is being given `event`, or has no use for it."""
        self.message.apply(event)
        if type(event) is PlainDeltaEvent:
            return
        if isinstance(event, CallStarted):
            self.message, self.whole = MessageBuilder(), None
        elif event.type == "message_stop":
            self.whole = vars(event).get("message") or self.message.build(event._attempts)
            vars(event)["message"] = self.whole
        elif "_is_replayed" in vars(event):
            pass  # its owner has logged it
        elif event.type == "retry":
            line = "request %d failed; retry in %.1f s: %s"
            logger.warning(line, event.attempt, event.delay, event.cause, extra={"event": event})
        elif event.type == "rewind":
            logger.info("rewind to block %d", event.index, extra={"event": event})
        elif event.type == "notice":
            logger.warning("notice (%s): %s", event.kind, event.message, extra={"event": event})
        if self.on_read:
            self.on_read(event)

    def ahead(self) -> MessageBuilder:
        """The message as it will be once every event so far has been read. Do not change it."""
        waiting = [*self.held(), *self.unread, *self.unstored]
        message = self.message.copy() if waiting else self.message
        for event in waiting:
            if type(event) is CallStarted:
                message = MessageBuilder()
            message.apply(event)
        return message

    @property
    def has_news(self) -> bool:
        return not all(isinstance(event, Note) for event in self.unread)

    def close(self) -> None:
        """Nothing more is read. A run's history still learns what came of its tools."""
        for event in [*self.held(), *self.unread, *self.unstored]:
            if event.type == "message_stop":  # the history lacks the calls of any later result
                break
            if event.type == "tool_result":
                self.read(event)
        self.unread.clear()

    @property
    def headers(self) -> Headers:
        return self.response.headers if self.response else Headers()

    def snapshot(self) -> Message:
        """The message as far as it has been read."""
        return self.message.build(self.attempts, self.headers)

    def text_from(self, index: int) -> str:
        """The text that has been read in block `index` and after."""
        return "".join(block.text for block in self.message.blocks[index:] if block.type == "text")
