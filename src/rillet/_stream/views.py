"""The plain ways to read a stream. A view takes events off the queue, and gives items."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from .._types.errors import RewindError
from .._types.events import Event, RestartEvent
from .._types.message import Message
from .holdback import Holdback
from .inbox import Inbox

Item = TypeVar("Item", covariant=True)

RESTARTED = "The answer had to start again, and the new one"


class View(ABC, Generic[Item]):
    def __init__(self, inbox: Inbox, holdback: Holdback | None = None) -> None:
        self._inbox = inbox
        self._holdback = holdback or Holdback(inbox)

    @abstractmethod
    def next(self) -> Item | None:
        """The next item, or `None` if the events so far hold no more."""

    def leave(self) -> None:
        """The reader turns to another view."""
        self._holdback.put_back()

    def _peek(self) -> Event | None:
        holdback = self._holdback
        while holdback.ready or holdback.fill():
            if type(holdback.ready[0]) is not RestartEvent:
                return holdback.ready[0]
            holdback.ready.popleft()
        return None

    def _next_event(self) -> Event | None:
        if (event := self._peek()) is not None:
            self._inbox.deliver(self._holdback.ready.popleft())
        return event


class EventView(View[Event]):
    def next(self) -> Event | None:
        return self._next_event()


class DrainView(View[None]):
    """For a reader that wants only the result."""

    def next(self) -> None:
        while self._next_event() is not None:
            pass


class TurnView(View[Message]):
    def next(self) -> Message | None:
        while (event := self._next_event()) is not None:
            if event.type == "turn_end":
                return event.message
        return None


def rewind_error(cause: str, shown: Message | None) -> RewindError:
    error = RewindError(cause, remedy="read_new_answer")
    error.partial = shown
    return error
