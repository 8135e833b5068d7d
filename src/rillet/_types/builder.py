"""The fold: well-formed events to a message."""

from collections.abc import Sequence
from typing import Any

from .._json import MAX_INPUT_DEPTH, Json, as_object, dump_json, nests_deeper
from .blocks import Block, block_class, takes_input
from .events import Event
from .http import Headers
from .message import Attempt, Message
from .record import Record, wire_of
from .tool_input import ToolInput, parse_tool_input

# Gateways close the JSON of a call that these have cut short, so its parsing proves nothing.
_TRUNCATING_STOPS = ("max_tokens", "model_context_window_exceeded")


class BlockBuilder:
    def __init__(self, start: Json) -> None:
        self.fields = dict(start)
        self.type: str = start["type"]
        self.pieces: list[str] = []
        """Its text, thinking or tool input. It only grows."""
        self.citations: list[Json] = []
        self.unknown_deltas: list[Record] = []
        self.closed = False

    def copy(self) -> "BlockBuilder":
        twin = BlockBuilder(self.fields)
        twin.pieces, twin.citations = [*self.pieces], [*self.citations]
        twin.unknown_deltas, twin.closed = [*self.unknown_deltas], self.closed
        return twin

    @property
    def text(self) -> str:
        if len(self.pieces) > 1:
            self.pieces[:] = ["".join(self.pieces)]
        return self.pieces[0] if self.pieces else ""

    def apply_other_delta(self, delta: Record) -> None:
        wire = wire_of(delta)
        match wire["type"]:
            case "signature_delta":
                self.fields["signature"] = wire["signature"]
            case "citations_delta":
                self.citations.append(wire.get("citation", {}))
            case "compaction_delta":
                self.fields |= {key: value for key, value in wire.items() if key != "type"}
            case _:
                self.unknown_deltas.append(delta)

    def build(self, may_lack_input: bool = False, cut_off: bool = False) -> Block:
        """With `may_lack_input`, a call without input text was cut before that text began.

        With `cut_off`, the model was stopped in this block, whatever its input looks like.
        """
        wire = dict(self.fields)
        local: dict[str, Any] = {"unknown_deltas": tuple(self.unknown_deltas)}
        if self.type in ("text", "thinking"):
            wire[self.type] = self.text
            local["_open"] = not self.closed
        elif takes_input(self.fields):
            parsed = self._parse_input(may_lack_input, finished=self.closed and not cut_off)
            wire["input"], local["_parsed"] = parsed.input, parsed
        if self.citations:
            earlier = wire.get("citations")
            wire["citations"] = (earlier if isinstance(earlier, list) else []) + self.citations
        return block_class(wire)(wire, **local)

    def as_incomplete(self) -> Json:
        """As the API shows a block that it did not finish, in `incomplete_content`."""
        item = self.build().to_dict() | {"type": f"incomplete_{self.type}"}
        if takes_input(self.fields):
            item |= {"tool_use_id": item.get("id"), "partial_json": self.text}
        return {key: item[key] for key in item if key not in ("id", "input", "signature")}

    def _parse_input(self, may_lack_input: bool, finished: bool) -> ToolInput:
        if self.text and not self.text.isspace():
            return parse_tool_input(self.text) if finished else ToolInput(self.text)
        whole = self.fields["input"]
        has_input = bool(whole) or not may_lack_input
        usable = finished and has_input and not nests_deeper(whole, MAX_INPUT_DEPTH)
        return ToolInput(dump_json(whole).decode() if whole else "", whole if usable else None)


def length_of(blocks: Sequence[BlockBuilder]) -> int:
    """The characters of their text, thinking and tool input."""
    return sum(len(block.text) for block in blocks)


class MessageBuilder:
    """A message in the making."""

    def __init__(self) -> None:
        self.fields: Json | None = None
        self.blocks: list[BlockBuilder] = []

    def copy(self) -> "MessageBuilder":
        twin = MessageBuilder()
        twin.fields, twin.blocks = self.fields, [block.copy() for block in self.blocks]
        return twin

    def apply(self, event: Event) -> None:
        if event.type == "content_block_delta":
            delta = event.delta
            if delta.type == "text_delta":
                self.blocks[event.index].pieces.append(delta.text)
            elif delta.type == "input_json_delta":
                self.blocks[event.index].pieces.append(delta.partial_json)
            elif delta.type == "thinking_delta":
                self.blocks[event.index].pieces.append(delta.thinking)
            else:
                self.blocks[event.index].apply_other_delta(delta)
        elif event.type == "content_block_start":
            self.blocks.append(BlockBuilder(wire_of(event)["content_block"]))
        elif event.type == "content_block_stop":
            self.blocks[event.index].closed = True
            if event.get("incomplete") is True:
                del self.blocks[event.index :]
        elif event.type == "rewind":
            del self.blocks[event.index :]
        elif event.type == "message_start":
            self.fields, self.blocks = wire_of(event)["message"], []
        elif event.type == "message_delta":
            beside = dict(wire_of(event))
            del beside["type"]
            delta_fields = beside.pop("delta")
            self.fields = (self.fields or {}) | delta_fields | beside

    def build_block(self, index: int) -> Block:
        """A block as the message has it. How the last call is judged depends on the stop reason."""
        block = self.blocks[index]
        later = (self.blocks[at] for at in range(index + 1, len(self.blocks)))
        if not takes_input(block.fields) or any(b.type != "text" or b.text for b in later):
            return block.build()
        fields = self.fields or {}
        reason = fields.get("stop_reason")
        if reason and fields.get("incomplete_content"):  # the model was stopped in a later block
            return block.build()
        is_paused = reason == "pause_turn" and block.type != "tool_use"
        is_whole = is_paused or reason in ("tool_use", "end_turn")
        return block.build(may_lack_input=not is_whole, cut_off=reason in _TRUNCATING_STOPS)

    def build(self, attempts: Sequence[Attempt] = (), headers: Headers | None = None) -> Message:
        fields = dict(self.fields or {"type": "message", "role": "assistant", "stop_reason": None})
        content = [self.build_block(index) for index in range(len(self.blocks))]
        for block in self.blocks:
            if block.type == "fallback":
                successor = as_object(block.fields.get("to"))
                fields["model"] = successor.get("model", fields.get("model"))
        return Message(fields, content, attempts, headers)
