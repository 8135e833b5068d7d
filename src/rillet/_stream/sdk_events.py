"""The events that the official SDK adds after each delta. A snapshot is built only when read."""

from typing import ClassVar, Literal

from .._json import Json, as_object
from .._types.blocks import Citation
from .._types.builder import BlockBuilder
from .._types.partial_json import Change, InputPreview
from .._types.record import Serializable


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
