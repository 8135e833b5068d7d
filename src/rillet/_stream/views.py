"""The ways to read a stream. Each takes the next event off the queue and folds it.

A view returns `None` for an event that it has nothing to say about.
"""

import logging
from collections import deque
from typing import Any

from .._types.errors import RewindError
from .._types.events import BlockStopEvent, Event, PlainDeltaEvent, TextDelta, text_of
from .._types.message import Message, resumption_token
from .._types.record import wire_of
from .outbox import Outbox
from .sdk_events import (
    AnyHelperEvent,
    CitationEvent,
    InputJsonEvent,
    Progress,
    SignatureEvent,
    TextEvent,
    ThinkingEvent,
)

StreamEvent = Event | AnyHelperEvent

log = logging.getLogger("rillet")
log.addHandler(logging.NullHandler())


class Views:
    def __init__(self, outbox: Outbox) -> None:
        self.shown: Message | None = None
        """While the text view is ahead of the fold: the message that it showed."""
        self._outbox = outbox
        self._queue: deque[Any] = outbox.queue
        self._fold = outbox.seen.apply
        self._owed = ""  # text that was yielded and then rewound, which must come again
        self._matched = 0
        self._progress: dict[int, Progress] = {}
        self._refusal: RewindError | None = None

    def event(self) -> Event | None:
        event: Event = self._queue.popleft()
        if event.type == "content_block_delta":
            self._fold(event)
            return event
        if isinstance(event, AnyHelperEvent):  # left behind by a loop over the stream
            return None
        self._fold(event)
        if event.type == "retry":
            line = "request %d failed; retry in %.1f s: %s"
            log.warning(line, event.attempt, event.delay, event.cause, extra={"event": event})
        elif event.type == "rewind":
            log.info("rewind to block %d", event.index, extra={"event": event})
        elif event.type == "notice":
            log.warning("notice (%s): %s", event.kind, event.message, extra={"event": event})
        return event

    def nothing(self) -> None:
        self.event()

    def turn(self) -> Message | None:
        event = self.event()
        return event.message if event is not None and event.type == "turn_end" else None

    def text(self) -> str | None:
        event = self._queue[0]
        is_plain_text = type(event) is PlainDeltaEvent and type(event.delta) is TextDelta
        if is_plain_text and not (self._owed or self._refusal):  # no rule below can apply
            self._fold(self._queue.popleft())
            return event.delta.text or None
        item = self.text_or_event()
        return item if isinstance(item, str) else None

    def text_or_event(self) -> str | Event | None:
        """New text as a string, each character once; anything else as its event."""
        if self._refusal:
            raise self._refusal
        if self._queue[0].type == "rewind" and (dropped := self._text_from(self._queue[0].index)):
            self.shown = self.shown or self._outbox.snapshot()
            self._owed, self._matched = dropped + self._owed[self._matched :], 0
        event = self.event()
        if event is None:
            return None
        text = text_of(event)
        if text is None:
            if self._owed and event.type == "message_stop":
                self._end_without_owed_text(event.message)
            return event
        if self._owed:
            text = self._past_owed(text)
        return None if getattr(event, "replayed", False) else text or None

    def _past_owed(self, text: str) -> str:
        expected = self._owed[self._matched : self._matched + len(text)]
        if not text.startswith(expected):
            raise self._refuse("differs from the text already delivered", self.shown)
        self._matched += len(expected)
        if self._matched == len(self._owed):
            self._owed, self._matched, self.shown = "", 0, None
        return text[len(expected) :]

    def _end_without_owed_text(self, message: Message) -> None:
        if not resumption_token(message):  # with one, the next request replays that text
            raise self._refuse("ends before the text already delivered does", self.shown)
        self._owed, self._matched, self.shown = "", 0, None

    def raw_event(self) -> Event | None:
        """For a loop that knows no `rewind`."""
        if self._refusal:
            raise self._refusal
        if self._queue[0].type == "rewind" and self._text_from(self._queue[0].index):
            raise self._refuse("replaces text already delivered", self._outbox.snapshot())
        return self.event()

    def sdk_event(self) -> StreamEvent | None:
        if isinstance(self._queue[0], AnyHelperEvent):
            helper: AnyHelperEvent = self._queue.popleft()
            return helper
        event = self.raw_event()
        if event is None:
            return None
        if event.type == "content_block_delta":
            # Queued, not returned with its delta, so that a pause can come between the two.
            if not getattr(event, "replayed", False) and (follower := self._helper(event)):
                self._queue.appendleft(follower)
            else:
                self._progress.pop(event.index, None)
        elif event.type == "content_block_stop":
            block = self._outbox.seen.blocks[event.index].build()
            return BlockStopEvent(wire_of(event), content_block=block)
        return event

    def _helper(self, event: Any) -> AnyHelperEvent | None:
        index, delta = event.index, event.delta
        block = self._outbox.seen.blocks[index]
        progress = self._progress.get(index)
        if progress is None or progress.block is not block:
            progress = self._progress[index] = Progress(block)
        if delta.type == "signature_delta":
            return SignatureEvent(index, delta.signature, progress, 0)
        if delta.type == "citations_delta":
            return CitationEvent(index, "", progress, len(block.citations))
        if delta.type not in _GROWING:
            return None
        piece = block.pieces[-1]
        if not progress.fragments:  # another view may have read the block's beginning
            progress.fragments.append("".join(block.pieces[:-1]))
            progress.length = len(progress.fragments[0])
        progress.length += len(piece)
        if delta.type == "input_json_delta":
            progress.fragments.append(piece)
            return InputJsonEvent(index, piece, progress, len(progress.fragments))
        return _GROWING[delta.type](index, piece, progress, progress.length)

    def _text_from(self, index: int) -> str:
        dropped = self._outbox.seen.blocks[index:]
        return "".join(block.text for block in dropped if block.type == "text")

    def _refuse(self, what: str, shown: Message | None) -> RewindError:
        self._refusal = RewindError(
            f"The answer had to start again, and the new one {what}. Call get_final_message() "
            "for the whole new answer, or read stream.events(), which has a rewind event."
        )
        # A later error carries what another view has read since.
        self._refusal.partial, self.shown = shown, None
        return self._refusal


_GROWING: dict[str, type[AnyHelperEvent]] = {
    "text_delta": TextEvent,
    "thinking_delta": ThinkingEvent,
    "input_json_delta": InputJsonEvent,
}
