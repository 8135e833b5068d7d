"""A step of the script as the bytes and the waits that play it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

from .._json import Json, dump_json
from .._types.errors import STATUS_OF_TYPE
from .._wire.sse import encode_frame
from ._rendering import RenderedReply
from ._script import Cut, ErrorEvent, Fault, Raw, Stall, Status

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
