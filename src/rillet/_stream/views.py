"""The plain ways to read a stream. A view takes events off the queue, and gives items."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from .._types.errors import RewindError
from .._types.events import Event
from .._types.message import Message
from .inbox import Inbox

Item = TypeVar("Item", covariant=True)


class View(ABC, Generic[Item]):
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox

    @abstractmethod
    def next(self) -> Item | None:
        """The next item, or `None` if the events so far hold no more."""

    def leave(self) -> None:
        """The reader turns to another view."""

    def _next_event(self) -> Event | None:
        if not self._inbox.queue:
            return None
        self._inbox.deliver(event := self._inbox.queue.popleft())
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


def rewind_error(what: str, shown: Message | None) -> RewindError:
    cause = f"The answer had to start again, and the new one {what}."
    error = RewindError(cause, remedy="read_new_answer")
    error.partial = shown
    return error
