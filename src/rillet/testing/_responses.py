"""A step of the script as the bytes and the waits that play it."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

from .._json import Json, as_object, dump_json
from .._types.builder import BlockBuilder
from .._types.errors import STATUS_OF_TYPE
from .._wire.sse import encode_frame
from ._cache import BYTES_PER_TOKEN, count_tokens
from ._script import Cut, ErrorEvent, Fault, Part, Raw, Reply, Stall, Status, Thinking, ToolCall


class Limit(NamedTuple):
    tokens: int
    stop_reason: str


class RenderedReply:
    def __init__(
        self,
        reply: Reply,
        request: Json,
        number: int,
        input_usage: Json | None = None,
        limit: Limit | None = None,
        replayed: int = 0,
    ) -> None:
        """`number` is the request's, and makes the ids. `replayed` is how many characters of the
        first part an earlier response has sent."""
        self.reply, self._replayed = reply, replayed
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
        self.rest: list[Part] = []
        """If the reply has met its `limit`: the part that was cut, and those after it."""
        self.cut_at = 0
        self.token: str | None = None
        self._incomplete: list[Json] = []
        output = max(count_tokens(self.blocks) - replayed // BYTES_PER_TOKEN, 1)
        if limit:
            self._cut(limit, as_object(request.get("resumption")).get("type") == "enabled")
            output = limit.tokens if self.rest else min(output, limit.tokens)
        usage = input_usage or {"input_tokens": count_tokens(request["messages"])}
        self._usage: Json = self._stop.pop("usage", None) or usage | {"output_tokens": output}

    def _cut(self, limit: Limit, may_resume: bool) -> None:
        left = limit.tokens * BYTES_PER_TOKEN + self._replayed
        lengths = [len(_streamed(part)[3]) for part in self._parts]
        at = next((at for at, end in enumerate(accumulate(lengths)) if end > left), None)
        if at is None:
            return
        self.rest, self.cut_at = self._parts[at:], left - sum(lengths[:at])
        said = _streamed(part := self._parts[at])[3][: self.cut_at]
        if isinstance(part, ToolCall):
            part = replace(part, input=said)
        else:
            part = replace(part, text=said) if isinstance(part, Thinking) else said
        self._parts[at:] = [part]
        self.blocks[at:] = [_block(part) | ({"input": {}} if isinstance(part, ToolCall) else {})]
        self._stop["stop_reason"] = limit.stop_reason
        if may_resume and limit.stop_reason == "max_tokens":
            self.token = f"resume_{self._header['id']}"
            self._stop["stop_details"] = {"resumption": {"type": "available", "token": self.token}}
            cut = BlockBuilder(self.blocks.pop())
            cut.pieces.append(said)
            self._incomplete = [cut.as_incomplete()]

    def message(self) -> Json:
        incomplete = {"incomplete_content": self._incomplete} if self._incomplete else {}
        return (
            self._header | {"content": self.blocks, "usage": self._usage} | incomplete | self._stop
        )

    def events(self) -> Iterator[tuple[Json, str]]:
        """Each event, and the text, thinking or tool input that it adds."""
        start: Json = {
            "content": [],
            "stop_reason": None,
            "usage": self._usage | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": self._header | start}, ""
        for index, part in enumerate(self._parts):
            emptied, kind, field, whole = _streamed(part)
            at = {"index": index}
            yield {"type": "content_block_start", **at, "content_block": _block(part) | emptied}, ""
            old, size = 0 if index else self._replayed, self.reply.delta_size
            for text, flag in ((whole[:old], {"replayed": True}), (whole[old:], {})):
                for piece in (text[offset : offset + size] for offset in range(0, len(text), size)):
                    delta = {"type": kind, field: piece}
                    yield {"type": "content_block_delta", **at, "delta": delta, **flag}, piece
            is_incomplete = index == len(self.blocks)
            if isinstance(part, Thinking) and not is_incomplete:
                delta = {"type": "signature_delta", "signature": part.signature}
                yield {"type": "content_block_delta", **at, "delta": delta}, ""
            flag = {"incomplete": True} if is_incomplete else {}
            yield {"type": "content_block_stop", **at, **flag}, ""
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
