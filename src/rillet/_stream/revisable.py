"""The revisable stream, which may take blocks back with a `rewind`."""

from collections import deque
from collections.abc import Iterable

from .._core.log import Log
from .._options import Hold
from .._types.errors import RewindError
from .._types.events import Event, Note, PlainDeltaEvent, Restarted, RewindEvent, index_of
from .._types.message import Message

RESTARTED = "The answer had to start again, and the new one"
# A history may be shortened in the middle of an answer, which goes on only once that is read.
NEVER_HELD = ("retry", "notice", "compaction", "rillet.HistoryEdited")


class Holdback:
    """Keeps events from a reader that could not undo them, until they are certain."""

    def __init__(self, log: Log) -> None:
        self.ready: deque[Event] = deque()
        self._log = log

    def fill(self) -> bool:
        """Called when nothing is ready. Returns whether something is now."""
        raise NotImplementedError

    def waiting(self) -> Iterable[Event]:
        """All that it has taken from the log, in an order that folds to the same message."""
        raise NotImplementedError

    def clear(self) -> None:
        self.ready.clear()


class EventStream:
    """A log's events, for one kind of reader."""

    keeps_text = True

    def __init__(self, log: Log, holdback: Holdback | None = None) -> None:
        self.log = log
        self._holdback = holdback
        self._ready = holdback.ready if holdback else log.unread

    def next(self) -> Event | None:
        """`None` if the log has no more for now."""
        raise NotImplementedError

    def enter(self) -> None:
        self.log.held = self._holdback.waiting if self._holdback else tuple
        self.log.reader_keeps_text = self.keeps_text

    def leave(self) -> None:
        """The reader turns to another stream, which gets what this one has kept back."""
        if self._holdback:
            self.log.unread.extendleft(reversed([*self._holdback.waiting()]))
            self._holdback.clear()


class Revisable(EventStream):
    def __init__(self, log: Log, hold: Hold = "nothing", keeps_text: bool = False) -> None:
        """With `keeps_text`, it raises `RewindError` rather than take text back."""
        super().__init__(log, None if hold == "nothing" else HoldTurn(log, hold))
        self.keeps_text = keeps_text
        self._error: RewindError | None = None

    def next(self) -> Event | None:
        if self._error:
            raise self._error
        if self.keeps_text and self.log.has_replayed_rewind:
            drop_rewound(self.log)
        ready = self._ready
        while ready or (self._holdback and self._holdback.fill()):
            event = ready[0]
            if type(event) is RewindEvent and self.keeps_text:
                self._check_rewind(event)
            self.log.read(ready.popleft())
            if not isinstance(event, Note):
                return event
        return None

    def _check_rewind(self, rewind: RewindEvent) -> None:
        if not rewind.withdrawn and self.log.text_from(rewind.index):
            cause = f"{RESTARTED} replaces text already delivered."
            self._error = rewind_error(cause, self.log.snapshot())
            raise self._error

    def drain(self) -> None:
        """For a reader that wants only the result."""
        while self.next() is not None:
            pass

    def next_turn(self) -> Message | None:
        while (event := self.next()) is not None:
            if event.type == "turn_end":
                return event.message
        return None


class HoldTurn(Holdback):
    """Holds the rest of a turn until it is whole.

    With "all" it holds from the start. With "auto" it holds from a client call's stop, at which a
    loop may run the call.
    """

    def __init__(self, log: Log, hold: Hold) -> None:
        super().__init__(log)
        self._holds_all = hold == "all"
        self._held: list[Event] = []

    def _begins_holding(self, event: Event) -> bool:
        if self._holds_all:
            return event.type == "message_start" or event.type.startswith("content_block_")
        if event.type != "content_block_stop":
            return False
        return self._log.message.blocks[event.index].type == "tool_use"

    def fill(self) -> bool:
        unread, held, ready = self._log.unread, self._held, self.ready
        while unread and not ready:
            event = unread.popleft()
            if type(event) is PlainDeltaEvent:
                (held if held or self._holds_all else ready).append(event)
            elif event.type == "message_stop":
                ready += (*held, event)
                held.clear()
            elif event.type == "rewind":
                self._rewind(event)
            elif type(event) is Restarted:
                if held and held[0].type == "message_start":
                    held[0] = event.start
            elif event.type not in NEVER_HELD and (held or self._begins_holding(event)):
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
        if rewind.index < len(self._log.message.blocks):
            self.ready.append(rewind)

    def waiting(self) -> list[Event]:
        return [*self.ready, *self._held]

    def clear(self) -> None:
        super().clear()
        self._held.clear()


def drop_rewound(log: Log) -> None:
    """Of a stored run, give no block that is known already to be taken back."""
    kept: list[Event] = []
    starts: dict[int, int] = {}  # from a block's index to its place in `kept`
    for event in log.unread:
        if event.type == "content_block_start":
            starts[event.index] = len(kept)
        elif event.type == "message_stop":
            starts = {}
        elif event.type == "rewind":
            place = starts.get(event.index)
            starts = {index: at for index, at in starts.items() if index < event.index}
            if place is not None and not event.withdrawn:
                kept[place:] = [other for other in kept[place:] if index_of(other) < event.index]
                continue
        kept.append(event)
    log.unread.clear()
    log.unread.extend(kept)
    log.has_replayed_rewind = False


def rewind_error(cause: str, shown: Message | None) -> RewindError:
    error = RewindError(cause, remedy="read_new_answer")
    error.partial = shown
    return error
