"""A reply as the API would send it."""

import json
from collections.abc import Iterator
from dataclasses import replace

from .._json import Json, dump_json
from ._script import Part, Reply, Thinking, ToolCall

_BYTES_PER_TOKEN = 4


def count_tokens(value: object) -> int:
    """A rough count, by size."""
    return max(1, len(dump_json(value)) // _BYTES_PER_TOKEN)


class RenderedReply:
    def __init__(self, reply: Reply, request: Json, number: int) -> None:
        """`number` is the request's, and makes the ids."""
        self.reply = reply
        self._parts = [
            replace(part, id=f"toolu_fake_{number}_{position}")
            if isinstance(part, ToolCall) and part.id is None
            else part
            for position, part in enumerate(reply.content)
        ]
        self._header = {
            "id": f"msg_fake_{number}",
            "type": "message",
            "role": "assistant",
            "model": request.get("model"),
        }
        self._stop: Json = {"stop_reason": reply.stop_reason, "stop_sequence": None, **reply.fields}
        self.blocks = list(map(_block, self._parts))
        self._usage: Json = self._stop.pop("usage", None) or {
            "input_tokens": count_tokens(request["messages"]),
            "output_tokens": count_tokens(self.blocks),
        }

    def message(self) -> Json:
        return self._header | {"content": self.blocks, "usage": self._usage} | self._stop

    def events(self) -> Iterator[tuple[Json, str]]:
        """Each event, and the text, thinking or tool input that it adds."""
        start: Json = {
            "content": [],
            "stop_reason": None,
            "usage": self._usage | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": self._header | start}, ""
        for index, (part, block) in enumerate(zip(self._parts, self.blocks, strict=True)):
            emptied, kind, field, whole = _streamed(part)
            at = {"index": index}
            yield {"type": "content_block_start", **at, "content_block": block | emptied}, ""
            size = self.reply.delta_size
            for piece in (whole[offset : offset + size] for offset in range(0, len(whole), size)):
                delta = {"type": kind, field: piece}
                yield {"type": "content_block_delta", **at, "delta": delta}, piece
            if isinstance(part, Thinking):
                delta = {"type": "signature_delta", "signature": part.signature}
                yield {"type": "content_block_delta", **at, "delta": delta}, ""
            yield {"type": "content_block_stop", **at}, ""
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage}, ""
        yield {"type": "message_stop"}, ""


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Thinking):
        return {"type": "thinking", "thinking": part.text, "signature": part.signature}
    if isinstance(part, ToolCall):
        value = part.input if isinstance(part.input, str) else dict(part.input)
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": value}
    return part


def _streamed(part: Part) -> tuple[Json, str, str, str]:
    """The fields that a block's start leaves empty; its deltas' type and field; their text."""
    if isinstance(part, str):
        return {"text": ""}, "text_delta", "text", part
    if isinstance(part, Thinking):
        return {"thinking": "", "signature": ""}, "thinking_delta", "thinking", part.text
    if isinstance(part, ToolCall):
        value = part.input
        text = value if isinstance(value, str) else json.dumps(dict(value), ensure_ascii=False)
        return {"input": {}}, "input_json_delta", "partial_json", text
    return {}, "", "", ""
