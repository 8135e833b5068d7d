"""The events that wait for the caller, and the message as far as the caller has read it."""

from collections import deque

from .._types.builder import MessageBuilder
from .._types.events import Event
from .._types.http import Headers, Response
from .._types.message import Attempt, Message


class Outbox:
    def __init__(self) -> None:
        self.queue: deque[Event] = deque()
        self.seen = MessageBuilder()
        """The fold of the events that have left the queue."""
        self.attempts: list[Attempt] = []
        """Of the current call. The request in progress is added when it ends."""
        self.response: Response | None = None
        self.answered = False
        """Whether the first request has a response, or has failed in a way that is retried."""

    def begin_call(self) -> None:
        self.seen.fields, self.seen.blocks, self.attempts = None, [], []

    def ahead(self) -> MessageBuilder:
        """The message as it will be once the queue has been read."""
        draft = self.seen.copy()
        for event in self.queue:
            draft.apply(event)
        return draft

    @property
    def headers(self) -> Headers:
        return self.response.headers if self.response else Headers()

    def snapshot(self) -> Message:
        return self.seen.build(self.attempts, self.headers)
