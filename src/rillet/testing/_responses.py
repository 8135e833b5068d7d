"""A step of the script as the bytes and the waits that play it."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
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


class _Streamed(NamedTuple):
    block: Json
    emptied: Json
    """The fields that the block's start leaves empty."""
    delta_type: str = ""
    delta_field: str = ""
    text: str = ""
    """What its deltas add up to."""


def _streamed(part: Part, call_id: str) -> _Streamed:
    if isinstance(part, str):
        return _Streamed({"type": "text", "text": part}, {"text": ""}, "text_delta", "text", part)
    if isinstance(part, Thinking):
        block: Json = {"type": "thinking", "thinking": part.text, "signature": part.signature}
        emptied = {"thinking": "", "signature": ""}
        return _Streamed(block, emptied, "thinking_delta", "thinking", part.text)
    if isinstance(part, ToolCall):
        value = part.input if isinstance(part.input, str) else dict(part.input)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        call_id = call_id if part.id is None else part.id
        block = {"type": "tool_use", "id": call_id, "name": part.name, "input": value}
        return _Streamed(block, {"input": {}}, "input_json_delta", "partial_json", text)
    return _Streamed(part, {})


class RenderedReply:
    def __init__(
        self,
        reply: Reply,
        request: Json,
        number: int,
        input_usage: Json | None = None,
        limit: Limit | None = None,
        resumed: "RenderedReply | None" = None,
    ) -> None:
        """`number` is the request's, and makes the ids. Of `resumed`, it sends the rest."""
        self.reply = reply
        parts = [_streamed(p, f"toolu_fake_{number}_{at}") for at, p in enumerate(reply.content)]
        self._parts: list[_Streamed] = [*resumed.rest] if resumed else parts
        self._replayed: int = resumed._cut_at if resumed else 0
        """How many characters of the first part an earlier response has sent."""
        self.blocks = [part.block for part in self._parts]
        self.rest: list[_Streamed] = []
        """If the reply has met its `limit`: the part that was cut, and those after it."""
        self._cut_at: int = 0
        self.token: str | None = None
        self._header = {
            "id": f"msg_fake_{number}",
            "type": "message",
            "role": "assistant",
            "model": request.get("model"),
        }
        self._stop: Json = {"stop_reason": reply.stop_reason, "stop_sequence": None, **reply.fields}
        output = max(count_tokens(self.blocks) - self._replayed // BYTES_PER_TOKEN, 1)
        if limit:
            self._cut(limit, as_object(request.get("resumption")).get("type") == "enabled")
            output = limit.tokens if self.rest else min(output, limit.tokens)
        usage = input_usage or {"input_tokens": count_tokens(request["messages"])}
        self._usage: Json = self._stop.pop("usage", None) or usage | {"output_tokens": output}

    def _cut(self, limit: Limit, may_resume: bool) -> None:
        left, at = limit.tokens * BYTES_PER_TOKEN + self._replayed, 0
        while at < len(self._parts) and len(self._parts[at].text) <= left:
            left, at = left - len(self._parts[at].text), at + 1
        if at == len(self._parts):
            return
        self.rest, self._cut_at, part = self._parts[at:], left, self._parts[at]
        self._parts[at:] = [part._replace(text=(said := part.text[:left]))]
        shortened = part.emptied if "input" in part.block else {part.delta_field: said}
        self.blocks[at:] = [part.block | shortened]
        self._stop["stop_reason"] = limit.stop_reason
        if may_resume and limit.stop_reason == "max_tokens":
            self.token = f"resume_{self._header['id']}"
            self._stop["stop_details"] = {"resumption": {"type": "available", "token": self.token}}
            self.blocks.pop()

    def message(self) -> Json:
        message = self._header | {"content": self.blocks, "usage": self._usage}
        if self.token:
            cut = BlockBuilder(self._parts[-1].block | self._parts[-1].emptied)
            cut.pieces.append(self._parts[-1].text)
            message["incomplete_content"] = [cut.as_incomplete()]
        return message | self._stop

    def events(self) -> Iterator[tuple[Json, str]]:
        """Each event, and the text, thinking or tool input that it adds."""
        usage = self._usage | {"output_tokens": 1}
        start: Json = {**self._header, "content": [], "stop_reason": None, "usage": usage}
        yield {"type": "message_start", "message": start}, ""
        for index, (block, emptied, delta_type, field, whole) in enumerate(self._parts):
            at = {"index": index}
            yield {"type": "content_block_start", **at, "content_block": block | emptied}, ""
            old, size = 0 if index else self._replayed, self.reply.delta_size
            for text, flag in ((whole[:old], {"replayed": True}), (whole[old:], {})):
                for piece in (text[offset : offset + size] for offset in range(0, len(text), size)):
                    delta = {"type": delta_type, field: piece}
                    yield {"type": "content_block_delta", **at, "delta": delta, **flag}, piece
            flag = {"incomplete": True} if index == len(self.blocks) else {}
            if "signature" in emptied and not flag:
                delta = {"type": "signature_delta", "signature": block["signature"]}
                yield {"type": "content_block_delta", **at, "delta": delta}, ""
            yield {"type": "content_block_stop", **at, **flag}, ""
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage}, ""
        yield {"type": "message_stop"}, ""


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
    whole = Playback(200, headers, _paced([chunk for chunk, _ in events], step.delay))
    if fault is None:
        return whole

    before, after = _split(events, fault)
    sent = _paced(before, step.delay)
    if isinstance(fault, Stall):
        seconds = math.inf if fault.seconds is None else fault.seconds
        if fault.before_headers:
            return whole._replace(wait_first=seconds)
        sent = chain(sent, _stall(seconds, fault.ping_every), _paced(after, step.delay))
    elif isinstance(fault, ErrorEvent):
        sent = chain(sent, [encode_frame(_error(fault.type, fault.message))])
    drops = isinstance(fault, Cut) and not fault.clean
    return Playback(200, headers, sent, "drop" if drops else "finish")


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


def _split(events: list[tuple[bytes, str]], fault: Fault) -> tuple[list[bytes], list[bytes]]:
    """The chunks before the fault and after it. One that adds events falls between two."""
    adds_events = isinstance(fault, ErrorEvent) or (isinstance(fault, Stall) and fault.ping_every)
    chunks, at = [chunk for chunk, _ in events], _position(fault, events)
    for count, chunk in enumerate(chunks):
        if at < len(chunk):
            inside = 0 if adds_events else at
            return [*chunks[:count], chunk[:inside]], [chunk[inside:], *chunks[count + 1 :]]
        at -= len(chunk)
    return chunks, []


def _paced(chunks: list[bytes], delay: float) -> Iterator[bytes | float]:
    for chunk in chunks:
        yield chunk
        if delay:
            yield delay


def _stall(seconds: float, ping_every: float | None) -> Iterator[bytes | float]:
    while ping_every and seconds > ping_every:
        yield ping_every
        yield encode_frame({"type": "ping"})
        seconds -= ping_every
    yield seconds
