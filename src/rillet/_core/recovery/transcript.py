"""The core's own record of the events that it has given to the reader."""

from collections import deque

from ..._types.builder import MessageBuilder
from ..._types.events import Event

# Folding each delta as it comes would slow a paced stream. In batches it costs next to nothing.
_BATCH = 64


class Transcript:
    def __init__(self, queue: deque[Event]) -> None:
        self._queue = queue
        self._builder = MessageBuilder()
        self._unfolded: list[Event] = []

    def append(self, event: Event) -> None:
        self.extend([event])

    def extend(self, events: list[Event]) -> None:
        self._queue.extend(events)
        self._unfolded += events
        if len(self._unfolded) > _BATCH:
            self.folded()

    def folded(self) -> MessageBuilder:
        """The message as the reader will have it once it has read every event so far."""
        for event in self._unfolded:
            self._builder.apply(event)
        self._unfolded.clear()
        return self._builder
