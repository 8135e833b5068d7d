"""`for event in stream`: the API's events, and those that the official SDK adds after a delta."""

from typing import Any

from .._options import Hold
from .._types.errors import RewindError
from .._types.events import BlockStopEvent, Event
from .._types.record import wire_of
from .holdback import Holdback, HoldCallStops, HoldTurn
from .inbox import Inbox
from .sdk_events import (
    AnyHelperEvent,
    CitationEvent,
    InputJsonEvent,
    Progress,
    SignatureEvent,
    TextEvent,
    ThinkingEvent,
)
from .views import RESTARTED, View, rewind_error

StreamEvent = Event | AnyHelperEvent

_GROWING: dict[str, type[AnyHelperEvent]] = {
    "text_delta": TextEvent,
    "thinking_delta": ThinkingEvent,
    "input_json_delta": InputJsonEvent,
}


class SDKView(View[StreamEvent]):
    def __init__(self, inbox: Inbox, hold: Hold) -> None:
        holdback = {"auto": HoldCallStops, "all": HoldTurn, "nothing": Holdback}[hold]
        super().__init__(inbox, holdback(inbox))
        # With "all", a withdrawn block is never shown, so its replay is new to the reader.
        self._hides_replayed = hold != "all"
        self._rewind_error: RewindError | None = None
        # Not returned together with its delta, so that a pause can come between the two.
        self._pending: AnyHelperEvent | None = None
        self._progress: dict[int, Progress] = {}

    def next(self) -> StreamEvent | None:
        if helper := self._pending:
            self._pending = None
            return helper
        if self._rewind_error:
            raise self._rewind_error
        if (event := self._peek()) is None:
            return None
        if event.type == "rewind" and not event._withdrawn and self._inbox.text_from(event.index):
            cause = f"{RESTARTED} replaces text already delivered."
            self._rewind_error = rewind_error(cause, self._inbox.snapshot())
            raise self._rewind_error
        self._inbox.deliver(self._holdback.ready.popleft())
        if event.type == "content_block_delta":
            if not (self._hides_replayed and getattr(event, "replayed", False)):
                self._pending = self._helper(event)
            if not self._pending:
                self._progress.pop(event.index, None)
        elif event.type == "content_block_stop":
            # Only the whole message knows whether `max_tokens` has cut the last call.
            whole, so_far = self._holdback.whole, self._inbox.delivered.blocks[event.index]
            block = whole.content[event.index] if whole else so_far.build()
            return BlockStopEvent(wire_of(event), content_block=block)
        return event

    def leave(self) -> None:
        super().leave()
        self._pending = None
        self._progress.clear()

    def _helper(self, event: Any) -> AnyHelperEvent | None:
        index, delta = event.index, event.delta
        block = self._inbox.delivered.blocks[index]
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
