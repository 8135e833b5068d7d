"""Keeping events back from a reader that could not undo them, until they are certain."""

from collections import deque
from collections.abc import Iterable

from .._types.events import Event, RestartEvent, RewindEvent, index_of
from .._types.message import Message
from .inbox import Inbox


class Holdback:
    """Stands between the queue and a view. This one holds nothing."""

    whole: Message | None = None
    """While the held events of a turn are being delivered: the message that they lead to."""

    def __init__(self, inbox: Inbox) -> None:
        self.ready = inbox.queue
        """The events that the view may take."""

    def fill(self) -> bool:
        """Called when nothing is ready. Returns whether something is now."""
        return False

    def put_back(self) -> None:
        """Return to the queue all that the view has not taken."""


class Buffering(Holdback):
    def __init__(self, inbox: Inbox) -> None:
        self.ready = deque()
        self._inbox = inbox

    def _return_to_queue(self, held: Iterable[Event]) -> None:
        self._inbox.queue.extendleft(reversed([*self.ready, *held]))
        self.ready.clear()


class HoldTurn(Buffering):
    """Holds all of a turn until it is whole."""

    def __init__(self, inbox: Inbox) -> None:
        super().__init__(inbox)
        self._held: list[Event] = []

    def _begins_holding(self, event: Event) -> bool:
        return event.type == "message_start" or event.type.startswith("content_block_")

    def fill(self) -> bool:
        queue, held, ready = self._inbox.queue, self._held, self.ready
        self.whole = None
        while queue and not ready:
            event = queue.popleft()
            if event.type == "message_stop":
                ready += (*held, event)
                held.clear()
                self.whole = event.message
            elif event.type == "rewind":
                self._rewind(event)
            elif type(event) is RestartEvent:
                if held and held[0].type == "message_start":
                    held[0] = event.start
            elif event.type not in ("retry", "notice") and (held or self._begins_holding(event)):
                held.append(event)
            else:
                ready.append(event)
        return bool(ready)

    def _rewind(self, rewind: RewindEvent) -> None:
        survivors = []
        while self._held:
            event = self._held.pop()
            if index_of(event) < rewind.index:
                survivors.append(event)
            elif event.type == "content_block_start" and event.index == rewind.index:
                break
        self._held += reversed(survivors)
        if rewind.index < len(self._inbox.delivered.blocks):
            self.ready.append(rewind)

    def put_back(self) -> None:
        self._return_to_queue(self._held)
        self._held.clear()


class HoldCallStops(HoldTurn):
    """Holds a client call's stop, at which a loop may run the call, and all after it."""

    def _begins_holding(self, event: Event) -> bool:
        if event.type != "content_block_stop":
            return False
        return self._inbox.delivered.blocks[event.index].type == "tool_use"
