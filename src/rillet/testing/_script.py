"""The words of a script, and what the fake model says when it is asked to go on."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from .._core.spec import blocks_in
from .._json import Json, as_object
from ._validation import conversation_key


@dataclass(frozen=True)
class Request:
    """What the server was sent. Header names are in lower case; `path` holds the query too."""

    method: str
    path: str
    headers: dict[str, str]
    body: Json


@dataclass(frozen=True)
class Thinking:
    text: str
    signature: str = "fake-signature"


@dataclass(frozen=True)
class ToolCall:
    """A call for the client to run. A string `input` is sent as it is, valid JSON or not."""

    name: str
    input: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None


Part = str | Thinking | ToolCall | Json


class Reply:
    """What the model says: text, `Thinking`, `ToolCall`, or any block in the wire's shape.

    It is streamed `delta_size` characters at a time, `delay` seconds apart. `stop_reason` is
    "tool_use" after a call and otherwise "end_turn". `fields` go into the message as they are.

    After a cut, the model goes on exactly as it is asked to, or else says the same again. With
    `on_continue` it answers every request to go on with that reply, or with what that function
    makes of the anchor and the rest of the text. With `on_restart` it says that when asked afresh.
    """

    def __init__(
        self,
        *content: Part,
        stop_reason: str | None = None,
        delta_size: int = 8,
        delay: float = 0.0,
        headers: Mapping[str, str] | None = None,
        on_continue: "Reply | Callable[[str, str], Reply] | None" = None,
        on_restart: "Reply | None" = None,
        **fields: Any,
    ) -> None:
        if delta_size < 1:
            raise ValueError(f"delta_size must be 1 or more, not {delta_size}.")
        calls = any(isinstance(block, ToolCall) for block in content)
        self.content = content
        self.stop_reason = stop_reason or ("tool_use" if calls else "end_turn")
        self.delta_size = delta_size
        self.delay = delay
        self.headers = dict(headers or {})
        self.on_continue = on_continue
        self.on_restart = on_restart
        self.fields = fields


@dataclass(frozen=True)
class Status:
    """An error response, in the API's shape."""

    code: int
    message: str = "A scripted failure"
    _: KW_ONLY
    retry_after: float | None = None
    error_code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """Exactly these bytes, to play a gateway. Each item of an iterable is one HTTP chunk.

    Then the body is finished, the connection is dropped, or the server falls silent.
    """

    body: bytes | Iterable[bytes] = b""
    _: KW_ONLY
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    ending: Literal["finish", "drop", "silence"] = "finish"


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Strikes the next `Reply`: at byte `at` of its body, or once the text `after` has been sent
    in deltas, or else halfway."""

    at: int | None = None
    after: str | None = None


@dataclass(frozen=True, kw_only=True)
class Cut(Fault):
    """The connection drops. With `clean`, the body ends as if nothing were missing."""

    clean: bool = False


@dataclass(frozen=True, kw_only=True)
class Stall(Fault):
    """The server falls silent, or sends only a ping every `ping_every` seconds.

    It goes on after `seconds`; without them, it waits until the client leaves.
    """

    seconds: float | None = None
    ping_every: float | None = None
    before_headers: bool = False


@dataclass(frozen=True)
class ErrorEvent(Fault):
    """An `error` event, under HTTP 200, ends the stream."""

    type: str = "overloaded_error"
    message: str = "A scripted failure"


Step = Reply | Status | Raw | Fault
Answer = Reply | Status | Raw | tuple[Fault, Reply]


_ANCHOR = re.compile(r"<anchor>(.*)</anchor>", re.DOTALL)
_ASKS_FOR_CALLS = "was cut off"


class FollowUp(NamedTuple):
    """A request to go on."""

    question: bytes
    """The messages of the request whose answer was cut."""
    said: str
    anchor: str = ""
    wants_calls: bool = False


def answer_to(request: Json, reply: Reply, may_disobey: bool = False) -> tuple[Reply, bool]:
    """What the model says of `reply`, and whether that disobeys a request to go on."""
    follow_up = follow_up_in(request)
    if not (follow_up and (rest := _rest(list(reply.content), follow_up))):
        return reply, False
    text, later = rest
    if may_disobey and (wayward := reply.on_continue):
        return wayward if isinstance(wayward, Reply) else wayward(follow_up.anchor, text), True
    obedient, text = copy.copy(reply), follow_up.anchor + text
    obedient.content = (text, *later) if text else tuple(later)
    return obedient, False


def follow_up_in(request: Json) -> FollowUp | None:
    if not request["messages"]:  # a thread goes on with a paused turn
        return None
    *earlier, last = map(as_object, request["messages"])
    if last["role"] == "assistant":
        return FollowUp(conversation_key(earlier), _text_of(last))
    if not (earlier and earlier[-1]["role"] == "assistant"):
        return None
    question, said, asked = conversation_key(earlier[:-1]), _text_of(earlier[-1]), _text_of(last)
    if anchor := _ANCHOR.search(asked):
        return FollowUp(question, said, anchor[1])
    return FollowUp(question, said, wants_calls=True) if _ASKS_FOR_CALLS in asked else None


def _rest(parts: list[Part], follow_up: FollowUp) -> tuple[str, list[Part]] | None:
    """The rest of the text that was cut, and the parts after it, if that text is in `parts`."""
    said = follow_up.said
    if follow_up.wants_calls:
        first = next((at for at, part in enumerate(parts) if _is_call(part)), None)
        lead = "".join(part for part in parts[:first] if isinstance(part, str))
        return ("", parts[first:]) if first is not None and lead.strip() == said.strip() else None
    for position, part in enumerate(parts):
        if not (said and isinstance(part, str)):
            continue
        if part.startswith(said):
            return part.removeprefix(said), parts[position + 1 :]
        if not said.startswith(part):
            break
        said = said.removeprefix(part)
    return None


def _is_call(part: Part) -> bool:
    return isinstance(part, ToolCall) or as_object(part).get("type") == "tool_use"


def _text_of(message: Json) -> str:
    return "".join(str(block.get("text", "")) for block in blocks_in(message))
