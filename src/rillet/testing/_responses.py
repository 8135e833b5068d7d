"""A step of the script as the bytes and the waits that play it."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

from .._json import Json, dump_json
from .._types.errors import STATUS_OF_TYPE
from .._wire.sse import encode_frame
from ._script import Cut, ErrorEvent, Fault, Part, Raw, Reply, Stall, Status, Thinking, ToolCall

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


_TYPE_OF_STATUS = {status: kind for kind, status in STATUS_OF_TYPE.items()}
_JSON = {"content-type": "application/json"}
_SSE = {"content-type": "text/event-stream"}


class Playback(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: Iterable[bytes | float]
    """Chunks, and waits in seconds."""
    ending: Literal["finish", "drop", "silence"] = "finish"
    wait_first: float = 0.0


def document(value: Json) -> Playback:
    return Playback(200, _JSON, [dump_json(value)])


def raw(step: Raw) -> Playback:
    body = [step.body] if isinstance(step.body, bytes) else step.body
    return Playback(step.status, _SSE | dict(step.headers), body, step.ending)


def status(step: Status) -> Playback:
    kind = _TYPE_OF_STATUS.get(step.code, _TYPE_OF_STATUS[500 if step.code >= 500 else 400])
    body = _error(kind, step.message)
    if step.error_code:
        body["error"]["details"] = {"error_code": step.error_code}
    wait = {} if step.retry_after is None else {"retry-after": f"{step.retry_after:g}"}
    return Playback(step.code, _JSON | wait | dict(step.headers), [dump_json(body)])


def reply(rendered: RenderedReply, fault: Fault | None, streamed: bool) -> Playback:
    step = rendered.reply
    if streamed:
        events = [(encode_frame(event), added) for event, added in rendered.events()]
        headers = _SSE | step.headers
    elif isinstance(fault, ErrorEvent):
        return status(Status(STATUS_OF_TYPE.get(fault.type, 500), fault.message))
    else:
        events, headers = [(dump_json(rendered.message()), "")], _JSON | step.headers
    chunks = [chunk for chunk, _ in events]
    if fault is None:
        return Playback(200, headers, _paced(chunks, step.delay))

    splits_events = isinstance(fault, Cut) or (isinstance(fault, Stall) and not fault.ping_every)
    before, after = _split(chunks, _position(fault, events), splits_events)
    if isinstance(fault, ErrorEvent):
        before.append(encode_frame(_error(fault.type, fault.message)))
    elif isinstance(fault, Stall) and fault.before_headers:
        return Playback(200, headers, _paced(chunks, step.delay), wait_first=_length(fault))
    elif isinstance(fault, Stall):
        parts = _paced(before, step.delay), _stall(fault), _paced(after, step.delay)
        return Playback(200, headers, (item for part in parts for item in part))
    drops = isinstance(fault, Cut) and not fault.clean
    return Playback(200, headers, _paced(before, step.delay), "drop" if drops else "finish")


def _error(kind: str, message: str) -> Json:
    return {"type": "error", "error": {"type": kind, "message": message}}


def _position(fault: Fault, events: list[tuple[bytes, str]]) -> int:
    if fault.at is not None:
        return fault.at
    ends = list(accumulate(len(chunk) for chunk, _ in events))
    text = "".join(added for _, added in events)
    if fault.after is None or not text:
        return ends[-1] // 2
    if fault.after not in text:
        raise ValueError(f"the reply does not hold the text {fault.after!r}")
    needed = text.index(fault.after) + len(fault.after)
    sent = accumulate(len(added) for _, added in events)
    return next(end for end, length in zip(ends, sent, strict=True) if length >= needed)


def _split(chunks: list[bytes], at: int, exactly: bool) -> tuple[list[bytes], list[bytes]]:
    for count, chunk in enumerate(chunks):
        if at < len(chunk):
            inside = at if exactly else 0
            return [*chunks[:count], chunk[:inside]], [chunk[inside:], *chunks[count + 1 :]]
        at -= len(chunk)
    return chunks, []


def _paced(chunks: list[bytes], delay: float) -> Iterator[bytes | float]:
    for chunk in chunks:
        yield chunk
        if delay:
            yield delay


def _length(stall: Stall) -> float:
    return math.inf if stall.seconds is None else stall.seconds


def _stall(stall: Stall) -> Iterator[bytes | float]:
    left = _length(stall)
    while stall.ping_every and left > stall.ping_every:
        yield stall.ping_every
        yield encode_frame({"type": "ping"})
        left -= stall.ping_every
    yield left
