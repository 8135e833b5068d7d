"""What the core has produced for the reader, and the message as far as the reader has got."""

import logging
from collections import deque

from .._core.observer import Observer
from .._core.spec import CallSpec, Target
from .._json import Json
from .._types.builder import MessageBuilder
from .._types.events import Event
from .._types.http import Headers, Response
from .._types.message import Attempt, Message

log = logging.getLogger("rillet")
log.addHandler(logging.NullHandler())


class Inbox(Observer):
    def __init__(self) -> None:
        self.queue: deque[Event] = deque()
        self.delivered = MessageBuilder()
        """The fold of the events that the reader has had."""
        self.attempts: list[Attempt] = []
        """Of the current call. The request in progress is added when it ends."""
        self.earlier_attempts: list[Attempt] = []
        """Of the calls before it, in a tool loop."""
        self.mends: list[Json] = []
        self.response: Response | None = None
        self.opened = False
        """Whether a response has begun with a successful status."""

    def call_started(self, spec: CallSpec, target: Target) -> None:
        self.earlier_attempts += self.attempts
        self.delivered.fields, self.delivered.blocks, self.attempts = None, [], []

    def response_started(self, response: Response) -> None:
        self.response = response
        self.opened |= response.status_code // 100 == 2

    def attempt_ended(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)

    @property
    def headers(self) -> Headers:
        return self.response.headers if self.response else Headers()

    def snapshot(self) -> Message:
        return self.delivered.build(self.attempts, self.headers)

    def deliver(self, event: Event) -> None:
        """The reader is being given `event`, or has no use for it."""
        self.delivered.apply(event)
        if event.type == "retry":
            line = "request %d failed; retry in %.1f s: %s"
            log.warning(line, event.attempt, event.delay, event.cause, extra={"event": event})
        elif event.type == "rewind":
            log.info("rewind to block %d", event.index, extra={"event": event})
        elif event.type == "notice":
            log.warning("notice (%s): %s", event.kind, event.message, extra={"event": event})

    def text_from(self, index: int) -> str:
        """The text that has been delivered in block `index` and after."""
        blocks = self.delivered.blocks[index:]
        return "".join(block.text for block in blocks if block.type == "text")
