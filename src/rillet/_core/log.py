"""All that happens in a call or a run, as one sequence of events.

The core appends, observers see each event as it is appended, and the reader takes events off the
front. Reading an event folds it into the message, and into a run's history. That is the only fold:
when the core needs to know more than the reader has had, it looks `ahead`.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from .._json import Json
from .._types.builder import MessageBuilder
from .._types.events import Event, MessageStartEvent, MessageStopEvent, Note, PlainDeltaEvent
from .._types.http import Headers, Request, Response
from .._types.message import Attempt, Message
from .._types.record import wire_of

logger = logging.getLogger("rillet")
logger.addHandler(logging.NullHandler())

Observer = Callable[[Event], None]
"""It runs wherever the call's steps do, so it must not block."""


class CallStarted(Note):
    """Of one answer, however many requests that takes."""

    provider: str
    base_url: str
    request_field: Callable[[str], Any]


class RequestSent(Note):
    model: str | None
    base_url: str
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


class CallEnded(Note):
    error: BaseException | None
    """`GeneratorExit` if the call was closed."""


class Log:
    def __init__(self) -> None:
        self.unread: deque[Event] = deque()
        self.held: Callable[[], Iterable[Event]] = tuple
        """What the reader's stream has taken from `unread`, but keeps back."""
        self.unstored: list[Event] | None = None
        """With a journal, events wait here until they are stored."""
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

        # These follow the events that have been appended, since no reader is shown them.
        self.attempts: list[Attempt] = []
        """Of the current call. The request in progress is added when it ends."""
        self.earlier_attempts: list[Attempt] = []
        self.opening: Json | None = None
        """The current message, as its first `message_start` has it."""
        self.mends: list[Json] = []
        self.response: Response | None = None
        self.opened = False
        """Whether a response has begun with a successful status."""
        self.has_retried = False

    def append(self, event: Event) -> None:
        """For any event but those of a response."""
        self._keep_count(event)
        if isinstance(event, ResponseBegan | ChunkRead | CallEnded):  # only observers need these
            for observe in self.observers:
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
        (self.unread if self.unstored is None else self.unstored).extend(events)

    def replay(self, event: Event) -> None:
        """Take in an event from a journal."""
        if type(event) is not PlainDeltaEvent:
            self._keep_count(event)
            if event.type == "message_stop":
                event = MessageStopEvent(wire_of(event), _attempts=tuple(self.attempts))
        self.unread.append(event)

    def _keep_count(self, event: Event) -> None:
        if isinstance(event, CallStarted):
            self.earlier_attempts += self.attempts
            self.attempts, self.opening = [], None
        elif isinstance(event, ResponseBegan):
            self.response = event.response
            self.opened |= event.response.status_code // 100 == 2
        elif isinstance(event, AttemptEnded):
            self.attempts.append(event.record)
        elif event.type == "message_start":
            self.opening = wire_of(event)["message"]
        elif event.type == "retry":
            self.has_retried = True
        elif event.type == "notice" and "mend" in event:
            self.mends.append(event["mend"])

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
        waiting = [*self.held(), *self.unread, *(self.unstored or ())]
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
        for event in [*self.held(), *self.unread, *(self.unstored or ())]:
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
