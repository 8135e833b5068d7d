"""`for event in stream`: the revisable stream, with the events that the official SDK adds.

Their snapshots are built only when they are read.
"""

from typing import Any, ClassVar, Literal

import msgspec

from .._core.log import Log
from .._json import Json, as_object
from .._options import Hold
from .._types.blocks import Block, Citation
from .._types.builder import BlockBuilder
from .._types.events import BlockStopEvent, Event
from .._types.record import Record, Serializable, wire_of
from .._types.tool_input import Change, InputPreview
from .revisable import Revisable


class Progress:
    """How far the helper events have got in one block."""

    def __init__(self, block: BlockBuilder) -> None:
        self.block = block
        self.fragments: list[str] = []
        self.length = 0
        self._preview = InputPreview()
        self._previewed = 0
        self._changes: list[Change] = []

    def preview_after(self, count: int) -> tuple[InputPreview, list[Change]]:
        """The preview after `count` fragments, and what the last of them changed."""
        if count < self._previewed:
            self._preview, self._previewed = InputPreview(), 0
        while self._previewed < count:
            self._changes = self._preview.feed(self.fragments[self._previewed])
            self._previewed += 1
        return self._preview, self._changes


class HelperEvent(Serializable):
    index: int
    _field: ClassVar[str]  # the one that holds what is new

    def __init__(self, index: int, piece: str, progress: Progress, count: int) -> None:
        """`count` is the characters, citations or fragments that the block has, with this event."""
        self.index, self._piece, self._progress, self._count = index, piece, progress, count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HelperEvent) and self.to_dict() == other.to_dict()

    def _as_dict(self) -> Any:
        fields = {name: getattr(self, name) for name in ("type", self._field, "snapshot")}
        return msgspec.to_builtins(fields, enc_hook=wire_of)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._field}={getattr(self, self._field)!r})"


class _GrowingEvent(HelperEvent):
    @property
    def snapshot(self) -> str:
        """The block's text up to and with this delta."""
        return self._progress.block.text[: self._count]


class TextEvent(_GrowingEvent):
    type: ClassVar[Literal["text"]] = "text"
    _field = "text"

    @property
    def text(self) -> str:
        return self._piece


class ThinkingEvent(_GrowingEvent):
    type: ClassVar[Literal["thinking"]] = "thinking"
    _field = "thinking"

    @property
    def thinking(self) -> str:
        return self._piece


class SignatureEvent(Record):
    type: Literal["signature"]
    signature: str
    index: int


class CitationEvent(HelperEvent):
    type: ClassVar[Literal["citation"]] = "citation"
    _field = "citation"

    @property
    def citation(self) -> Citation:
        return Citation(as_object(self._progress.block.citations[self._count - 1]))

    @property
    def snapshot(self) -> list[Citation]:
        return [Citation(as_object(item)) for item in self._progress.block.citations[: self._count]]


class InputJsonEvent(HelperEvent):
    """A fragment of tool input. `changes` and `snapshot` are for display only."""

    type: ClassVar[Literal["input_json"]] = "input_json"
    _field = "partial_json"

    @property
    def partial_json(self) -> str:
        return self._piece

    @property
    def changes(self) -> list[Change]:
        """What this fragment added to the input."""
        return self._progress.preview_after(self._count)[1]

    @property
    def snapshot(self) -> Json:
        """The whole input so far, partial strings included."""
        return self._progress.preview_after(self._count)[0].value or {}


AnyHelperEvent = TextEvent | ThinkingEvent | SignatureEvent | CitationEvent | InputJsonEvent
StreamEvent = Event | AnyHelperEvent

_GROWING: dict[str, type[TextEvent | ThinkingEvent]] = {
    "text_delta": TextEvent,
    "thinking_delta": ThinkingEvent,
}


class WithHelperEvents(Revisable):
    """`for event in stream`."""

    def __init__(self, log: Log, hold: Hold) -> None:
        super().__init__(log, hold, keeps_text=True)
        # With "all", a withdrawn block is never shown, so its replay is new to the reader.
        self._hides_replayed = hold != "all"
        # Not returned together with its delta, so that a pause can come between the two.
        self._pending: AnyHelperEvent | None = None
        self._progress: dict[int, Progress] = {}

    def next_with_helpers(self) -> StreamEvent | None:
        if helper := self._pending:
            self._pending = None
            return helper
        if (event := self.next()) is None:
            return None
        if event.type == "content_block_delta":
            if not (self._hides_replayed and event.replayed):
                self._pending = self._helper(event)
            if not self._pending:
                self._progress.pop(event.index, None)
        elif event.type == "content_block_stop":
            return BlockStopEvent(wire_of(event), content_block=self._finished(event.index))
        return event

    def _finished(self, index: int) -> Block:
        """Only the stop reason tells whether `max_tokens` has cut the last call."""
        block = self.log.message.blocks[index]
        is_released = self._holdback and self._ready and block.type.endswith("tool_use")
        if not is_released or any(e.type == "content_block_start" for e in self._ready):
            return block.build()
        whole = self.log.message.copy()
        for event in self._ready:
            whole.apply(event)
        return whole.build_block(index)

    def leave(self) -> None:
        super().leave()
        self._pending = None
        self._progress.clear()

    def _helper(self, event: Any) -> AnyHelperEvent | None:
        index, delta = event.index, event.delta
        block = self.log.message.blocks[index]
        progress = self._progress.get(index)
        if progress is None or progress.block is not block:
            progress = self._progress[index] = Progress(block)
        if delta.type in _GROWING:
            piece = block.pieces[-1]
            # Another view may have read the block's beginning.
            progress.length = progress.length + len(piece) if progress.length else len(block.text)
            return _GROWING[delta.type](index, piece, progress, progress.length)
        if delta.type == "input_json_delta":
            progress.fragments = progress.fragments or ["".join(block.pieces[:-1])]
            progress.fragments.append(delta.partial_json)
            return InputJsonEvent(index, delta.partial_json, progress, len(progress.fragments))
        if delta.type == "citations_delta":
            return CitationEvent(index, "", progress, len(block.citations))
        if delta.type == "signature_delta":
            return SignatureEvent({"type": "signature", "signature": delta.signature}, index=index)
        return None
