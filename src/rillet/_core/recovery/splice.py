"""Joins a later response onto the blocks that the caller already has.

Nothing is rewound until the new response has something to put in its place, so that a call which
fails in the end still carries all that arrived.
"""

from ..._types.blocks import THINKING_TYPES
from ..._types.events import (
    DeltaEvent,
    Event,
    PlainDeltaEvent,
    TextDelta,
    block_start,
    block_stop,
    rewind,
    text_of,
)
from ..._types.record import wire_of
from ..._wire.errors import AmbiguousContinuation
from .continuation import Continuation
from .transcript import Transcript

_DROPPED, _JOINT = -1, -2
_CITED = "the reply has citations at the seam"


class PassThrough:
    """The first response goes to the reader as it is."""

    joined = False

    def __init__(self, transcript: Transcript) -> None:
        self.feed = transcript.extend

    def finish(self, stop_reason: str) -> None: ...


class RestartSplice:
    """The new response replaces everything."""

    def __init__(self, transcript: Transcript) -> None:
        self.joined = False
        """Whether the reader has been given any of the new response."""
        self._transcript = transcript

    def feed(self, events: list[Event]) -> None:
        for event in events:
            if event.type == "content_block_start":
                self._join()
            if event.type != "message_start":
                self._transcript.append(event)

    def _join(self) -> None:
        if not self.joined and self._transcript.folded().blocks:
            self._transcript.append(rewind(0))
        self.joined = True

    def finish(self, stop_reason: str) -> None:
        self._join()


class ContinueSplice:
    """The new response goes on from the kept text, once the matcher has found the joint."""

    def __init__(self, transcript: Transcript, plan: Continuation) -> None:
        blocks = transcript.folded().blocks
        self.keep = plan.keep
        self.joined = False
        self._emit = transcript.append
        self._stale = len(blocks) > plan.keep
        self._matcher = plan.matcher
        self._places: list[int] = []  # for each block of the response, the caller's index
        self._next_index = plan.keep
        was_cut = not blocks[plan.keep - 1].closed
        # The caller's block for the text after the joint. One that has closed gets a successor.
        self._joint = plan.keep - 1 if was_cut else None
        self._joint_open = was_cut
        self._more_is_due = was_cut or self._stale

    def feed(self, events: list[Event]) -> None:
        for event in events:
            if event.type != "message_start":
                self._feed(event)

    def _feed(self, event: Event) -> None:
        if event.type == "content_block_delta":
            self._delta(event)
        elif event.type == "content_block_start":
            self._start(event)
        elif event.type == "content_block_stop":
            place = self._places[event.index]
            if place >= 0:
                self._emit(block_stop(place, wire_of(event)))
            elif place == _JOINT and self.joined and not self._more_is_due:
                self._close_joint()
        elif event.type == "rewind":
            self._rewind(event.index)
        else:
            self._emit(event)

    def _start(self, event: Event) -> None:
        wire = event.to_dict()
        block = wire["content_block"]
        if block["type"] in THINKING_TYPES:
            # Its signature is bound to the request to go on, which the caller will never send.
            self._places.append(_DROPPED)
        elif block["type"] == "text" and not self.joined:
            if block.get("citations"):
                raise AmbiguousContinuation(_CITED)
            self._places.append(_JOINT)
        else:
            self._settle(block["type"])
            self._close_joint()
            self._more_is_due = False
            self._places.append(self._next_index)
            self._emit(block_start(self._next_index, block, wire))
            self._next_index += 1

    def _delta(self, event: PlainDeltaEvent | DeltaEvent) -> None:
        place = self._places[event.index]
        if place == _DROPPED:
            return
        text = text_of(event)
        if not self.joined:
            if text is None:
                raise AmbiguousContinuation(_CITED)
            self._pass(self._matcher.feed(text))
            return
        if place == _JOINT:
            if text == "":
                return
            place, self._more_is_due = self._open_joint(), False
        if isinstance(event, PlainDeltaEvent):
            self._emit(PlainDeltaEvent(event.delta, place))
        else:
            self._emit(DeltaEvent(wire_of(event) | {"index": place}))

    def _pass(self, text: str | None) -> None:
        if text is not None:
            self.joined = True
        if text:
            self._more_is_due = False
            self._emit(PlainDeltaEvent(TextDelta(text), self._open_joint()))

    def _settle(self, next_block: str | None = None) -> None:
        if not self.joined:
            self._pass(self._matcher.end(next_block))

    def _drop_stale(self) -> None:
        if self._stale:
            self._stale = False
            self._emit(rewind(self.keep))

    def _open_joint(self) -> int:
        self._drop_stale()
        if self._joint is None:
            self._joint, self._joint_open = self._next_index, True
            self._next_index += 1
            self._emit(block_start(self._joint, {"type": "text", "text": ""}))
        return self._joint

    def _close_joint(self) -> None:
        self._drop_stale()
        if self._joint is not None and self._joint_open:
            self._joint_open = False
            self._emit(block_stop(self._joint))

    def _rewind(self, index: int) -> None:
        forgotten = self._places[index:]
        placed = [place for place in forgotten if place >= 0]
        if _JOINT in forgotten or (placed and (self._joint or 0) > placed[0]):
            raise AmbiguousContinuation("the reply took back the text at the seam")
        del self._places[index:]
        if placed:
            self._next_index = placed[0]
            self._emit(rewind(placed[0]))

    def finish(self, stop_reason: str) -> None:
        if stop_reason != "refusal":
            self._settle()
            if self._more_is_due:
                raise AmbiguousContinuation("the reply ends at the seam, though more was coming")
        self._close_joint()


Splice = PassThrough | RestartSplice | ContinueSplice
