"""Content blocks."""

from functools import cached_property
from typing import Any, Literal

from .._json import Json, as_object
from .record import Record
from .tool_input import Status, ToolInput

THINKING_TYPES = ("thinking", "redacted_thinking")


class Block(Record):
    """Any content block. One of a type that rillet does not know is just this, kept whole."""

    type: Any
    unknown_deltas: tuple[Record, ...] = ()
    """Deltas of a type that rillet cannot fold, as they arrived."""

    def to_param(self) -> Json:
        """The block as the API accepts it in a request."""
        return self.to_dict()


class Citation(Record):
    type: str
    cited_text: str | None
    url: str | None
    title: str | None
    document_index: int | None
    document_title: str | None


class TextBlock(Block):
    type: Literal["text"]
    text: str

    @property
    def citations(self) -> list[Citation] | None:
        cited = self._wire.get("citations")
        return [Citation(as_object(item)) for item in cited] if isinstance(cited, list) else None

    def to_param(self) -> Json:
        param = self.to_dict()
        if not param.get("citations"):
            param.pop("citations", None)
        return param


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str
    signature: str | None
    _open: bool = False  # it was cut, so its signature may have been still to come


class RedactedThinkingBlock(Block):
    type: Literal["redacted_thinking"]
    data: str


class CallBlock(Block):
    """What client and server calls share. `input` is `None` unless `status` is "complete"."""

    id: str
    name: str
    _parsed: ToolInput | None = None  # unset on a start event, where nothing is judged yet

    @cached_property
    def input(self) -> Json | None:
        own_copy: Json | None = self.get("input")
        return own_copy

    @property
    def status(self) -> Status | None:
        """Complete, truncated or invalid; `None` only on a `content_block_start` event."""
        return self._parsed.status if self._parsed else None

    @property
    def raw_input(self) -> str:
        """The JSON text as it arrived."""
        return self._parsed.raw_input if self._parsed else ""

    @property
    def repaired_input(self) -> Json | None:
        """For a truncated call, what closing its open strings and brackets gives."""
        return self._parsed.repaired_input if self._parsed else None

    @property
    def reason(self) -> str | None:
        """Why the call is not complete."""
        return self._parsed.reason if self._parsed else None

    def to_param(self) -> Json:
        param = self.to_dict()
        return param | {"input": param.get("input") or {}}


class ToolUseBlock(CallBlock):
    """A call that the client is to run."""

    type: Literal["tool_use"]


class ServerToolUseBlock(CallBlock):
    """A call that the server runs."""

    type: Literal["server_tool_use", "mcp_tool_use"]


class ServerToolResultBlock(Block):
    tool_use_id: str
    content: Any


ContentBlock = (
    TextBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ServerToolUseBlock
    | ServerToolResultBlock
    | Block
)

_CLASSES: dict[str, type[Block]] = {
    "text": TextBlock,
    "thinking": ThinkingBlock,
    "redacted_thinking": RedactedThinkingBlock,
    "tool_use": ToolUseBlock,
}


def block_class(wire: Json) -> type[Block]:
    kind = wire["type"]
    if kind in _CLASSES:
        return _CLASSES[kind]
    if kind.endswith("_tool_use"):
        return ServerToolUseBlock
    return ServerToolResultBlock if kind.endswith("_tool_result") else Block


def takes_input(wire: Json) -> bool:
    return issubclass(block_class(wire), CallBlock) or wire.get("input") == {}
