"""Content blocks."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from .._json import Json, as_object, dump_json
from .record import Record, classes_by_type
from .tool_input import Status, ToolInput

THINKING_TYPES = ("thinking", "redacted_thinking")


class Block(Record):
    """Any content block."""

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
    file_id: str | None
    source: str | None
    encrypted_index: str | None
    search_result_index: int | None
    start_char_index: int | None
    end_char_index: int | None
    start_page_number: int | None
    end_page_number: int | None
    start_block_index: int | None
    end_block_index: int | None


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
    caller: Any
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
    toolset_name: str | None


class ServerToolUseBlock(CallBlock):
    """A call that the server runs."""

    type: Literal["server_tool_use", "mcp_tool_use"]
    server_name: str | None


class ServerToolResultBlock(Block):
    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "mcp_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    tool_use_id: str
    content: Any
    caller: Any
    is_error: bool | None


class CompactionBlock(Block):
    type: Literal["compaction"]
    content: str | None
    encrypted_content: str | None
    signature: str | None
    tool_changes: Any


class OtherBlock(Block):
    """A block of any other type, kept whole."""

    # At run time it may be any string. A wider annotation would keep type checkers from telling
    # the other blocks apart by their `type`.
    type: Literal["connector_text", "container_upload", "fallback", "mcp_tool_listing"]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


ContentBlock = (
    TextBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ServerToolUseBlock
    | ServerToolResultBlock
    | CompactionBlock
    | OtherBlock
)

_CLASSES: dict[str, type[ContentBlock]] = classes_by_type(ContentBlock)


def block_class(wire: Json) -> type[ContentBlock]:
    kind = wire["type"]
    if kind in _CLASSES:
        return _CLASSES[kind]
    if kind.endswith("_tool_use"):
        return ServerToolUseBlock
    return ServerToolResultBlock if kind.endswith("_tool_result") else OtherBlock


def restored_block(wire: Json) -> ContentBlock:
    """A block from its `to_dict()`, which does not hold the text of a call that was cut."""
    kind, value = block_class(wire), wire.get("input")
    if not issubclass(kind, CallBlock):
        return kind(wire)
    is_whole = isinstance(value, dict)
    parsed = ToolInput(dump_json(value).decode(), value) if is_whole else ToolInput("")
    return kind(wire, _parsed=parsed)


def takes_input(wire: Json) -> bool:
    return issubclass(block_class(wire), CallBlock) or wire.get("input") == {}
