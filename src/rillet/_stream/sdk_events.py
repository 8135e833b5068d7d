"""`for event in stream`: the revisable stream, with the events that the official SDK adds.

Their snapshots are built only when they are read.
"""

from typing import Any, ClassVar, Literal

from .._core.log import Log
from .._json import Json, as_object
from .._options import Hold
from .._types.blocks import Block, Citation
from .._types.builder import BlockBuilder
from .._types.events import BlockStopEvent, Event
from .._types.record import Serializable, wire_of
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
    __slots__ = ("_count", "_piece", "_progress", "index")
    _fields: ClassVar[tuple[str, ...]]

    def __init__(self, index: int, piece: str, progress: Progress, count: int) -> None:
        self.index = index
        self._piece = piece
        self._progress = progress
        self._count = count

    def _as_dict(self) -> Json:
        return {name: _plain(getattr(self, name)) for name in ("type", *self._fields)}

    def __repr__(self) -> str:
        first = self._fields[0]
        return f"{type(self).__name__}({first}={getattr(self, first)!r})"


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.to_dict() if isinstance(value, Citation) else value


class _GrowingEvent(HelperEvent):
    __slots__ = ()

    @property
    def snapshot(self) -> str:
        """The block's text up to and with this delta."""
        return self._progress.block.text[: self._count]


class TextEvent(_GrowingEvent):
    __slots__ = ()
    _fields = ("text", "snapshot")
    type: ClassVar[Literal["text"]] = "text"

    @property
    def text(self) -> str:
        return self._piece


class ThinkingEvent(_GrowingEvent):
    __slots__ = ()
    _fields = ("thinking", "snapshot")
    type: ClassVar[Literal["thinking"]] = "thinking"

    @property
    def thinking(self) -> str:
        return self._piece


class SignatureEvent(HelperEvent):
    __slots__ = ()
    _fields = ("signature",)
    type: ClassVar[Literal["signature"]] = "signature"

    @property
    def signature(self) -> str:
        return self._piece


class CitationEvent(HelperEvent):
    __slots__ = ()
    _fields = ("citation", "snapshot")
    type: ClassVar[Literal["citation"]] = "citation"

    @property
    def citation(self) -> Citation:
        return Citation(as_object(self._progress.block.citations[self._count - 1]))

    @property
    def snapshot(self) -> list[Citation]:
        return [Citation(as_object(item)) for item in self._progress.block.citations[: self._count]]


class InputJsonEvent(HelperEvent):
    """A fragment of tool input. `changes` and `snapshot` are for display only."""

    __slots__ = ()
    _fields = ("partial_json", "snapshot")
    type: ClassVar[Literal["input_json"]] = "input_json"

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

_GROWING: dict[str, type[AnyHelperEvent]] = {
    "text_delta": TextEvent,
    "thinking_delta": ThinkingEvent,
    "input_json_delta": InputJsonEvent,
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
