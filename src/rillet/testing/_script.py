"""The words of a script: replies, and the faults that come before them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from .._json import Json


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
