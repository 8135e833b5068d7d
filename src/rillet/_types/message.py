"""The message, its usage and the record of the requests behind it."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

import msgspec

from .._json import Json, as_object, objects_in
from .blocks import (
    THINKING_TYPES,
    Block,
    ContentBlock,
    ServerToolResultBlock,
    ServerToolUseBlock,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    restored_block,
)
from .http import Headers
from .prices import price
from .record import Record, wire_of

CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "server_timeout")
"""The model had more to say."""

DISCARDED = ("refusal", "schema_enforcement_failed")
"""The turn must not be used, or sent back."""

SERVER_GOES_ON = ("pause_turn", "compaction")
"""The turn is unfinished, and goes on when it is sent back."""

CALLS_RUN = ("tool_use", "end_turn", "max_tokens", "server_timeout", *SERVER_GOES_ON)
"""Its complete calls may run. Some gateways say `end_turn` after a call."""


# The API refuses a turn without content, so one with nothing to send back says this.
EMPTY_TURN = "[no answer]"

NEVER_SENT = ("unreachable", "proxy", "proxy_auth", "certificate", "no_credentials")
"""The outcomes of a request that no model can have worked on."""

# The type in `output_format`. With its default, a bare `Message` is a message of any output.
if TYPE_CHECKING:
    import typing_extensions

    Output = typing_extensions.TypeVar("Output", default=Any, covariant=True)
else:
    Output = TypeVar("Output", covariant=True)


class Usage(Record):
    """Token counts. One that the server did not report is `None`, not zero."""

    input_tokens: int | None
    output_tokens: int | None
    cache_creation_input_tokens: int | None
    cache_read_input_tokens: int | None
    cache_creation: Any
    server_tool_use: Any
    output_tokens_details: Any
    service_tier: str | None
    inference_geo: str | None
    speed: str | None
    iterations: Any
    fallback_credit: Any
    incomplete: bool = False
    """Whether a request was cut before its final counts, so that more may be billed."""

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(_add(self._wire, other._wire), incomplete=self.incomplete or other.incomplete)

    def __radd__(self, zero: Literal[0]) -> "Usage":
        """For `sum()`."""
        return self if zero == 0 else NotImplemented


class Attempt(msgspec.Struct, frozen=True, dict=True):
    """One request. `outcome` is "complete", "closed" or the name of what went wrong."""

    request_id: str | None
    outcome: str
    usage: Usage
    status_code: int | None = None
    message_id: str | None = None
    model: str | None = None
    """The model that was asked."""
    duration: float | None = None
    """Seconds from sending the request to its end."""
    base_url: str | None = None
    """Of the server that was asked."""
    provider: str | None = None
    estimate: Json | None = None
    """Estimates of the token counts that the server did not get to report."""

    def __post_init__(self) -> None:
        is_counted = self.outcome in ("complete", "stale_connection", "misuse", *NEVER_SENT)
        if not is_counted and (self.status_code or 0) < 300:
            msgspec.structs.force_setattr(self, "usage", _marked_incomplete(self.usage))

    @cached_property
    def cost(self) -> Decimal | None:
        """At list prices, in US dollars. `None` if a price is unknown."""
        return price(billed_usage(self), self.model, self.provider)

    def to_dict(self) -> Json:
        return msgspec.structs.asdict(self) | {"usage": self.usage.to_dict()}

    @classmethod
    def from_dict(cls, data: Json) -> Self:
        fields: Json = data | {"usage": Usage(data["usage"])}
        return cls(**fields)


class Message(Record, Generic[Output]):
    """An answer. It is partial while `stop_reason` is `None`."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: str | None
    stop_sequence: str | None
    stop_details: Any
    container: Any
    diagnostics: Any
    context_management: Any
    incomplete_content: Any
    """With `resumption` enabled, a list of the block that the server did not finish."""
    input_transformations: Any
    parsed_output: Output
    """The answer as a value of the call's `output_format`; `None` until there is one."""
    attempts: tuple[Attempt, ...]
    headers: Headers
    """The last response's headers."""

    def __init__(
        self,
        fields: Json,
        content: Sequence[Block] | None = None,
        attempts: Sequence[Attempt] = (),
        headers: Headers | None = None,
    ) -> None:
        if content is None:
            content = [restored_block(block) for block in _stored_blocks(fields)]
        super().__init__(
            fields | {"content": [wire_of(block) for block in content]},
            content=list(content),
            attempts=tuple(attempts),
            headers=headers or Headers(),
        )

    @classmethod
    def from_dict(cls, data: Json) -> Self:
        """The message whose `to_dict()` gave `data`. Raises `ValueError` if it is no message."""
        if not (isinstance(data, dict) and "content" in data):
            raise ValueError("A message is a dict with `content`, as Message.to_dict() gives it.")
        return cls(msgspec.to_builtins(data))

    @cached_property
    def text(self) -> str:
        """The text blocks, joined, with one that `max_tokens` has left in `incomplete_content`."""
        texts = [block.text for block in self.content if isinstance(block, TextBlock)]
        if self.stop_reason == "max_tokens":
            cut = objects_in(self._wire.get("incomplete_content"))
            texts += [text for item in cut if isinstance(text := item.get("text"), str)]
        return "".join(texts)

    @property
    def tool_calls(self) -> list[ToolUseBlock]:
        """The calls for the client to answer, complete or not."""
        current = self.content[_last_fallback(self.content) :]
        return [block for block in current if isinstance(block, ToolUseBlock)]

    @property
    def usage(self) -> Usage:
        """What the last request used."""
        return Usage(as_object(self._wire.get("usage")), incomplete=self.stop_reason is None)

    @property
    def total_usage(self) -> Usage:
        """What all the requests reported, summed, with those of any compaction or advisor."""
        total = total_usage(self.attempts) if self.attempts else _sum([self.usage])
        return _marked_incomplete(total) if self.stop_reason is None else total

    @property
    def cost(self) -> Decimal | None:
        """Of all the requests, at list prices, in US dollars. `None` if a price is unknown."""
        if self.attempts:
            return total_cost(self.attempts)
        return price(wire_of(self.usage), self.get("model"), None)

    @property
    def request_id(self) -> str | None:
        return self.headers.request_id or (self.attempts[-1].request_id if self.attempts else None)

    _request_id = request_id  # the official SDK's spelling

    @property
    def rate_limits(self) -> dict[str, str]:
        """The `anthropic-ratelimit-*` headers, by the rest of their names."""
        prefix = "anthropic-ratelimit-"
        return {
            name.removeprefix(prefix): value
            for name, value in self.headers.items()
            if name.startswith(prefix)
        }

    def to_param(self) -> Json:
        """The turn as the API accepts it back, less any block that it would refuse."""
        content = sendable(self.content, self.stop_reason)
        return {"role": "assistant", "content": content or [{"type": "text", "text": EMPTY_TURN}]}


def set_parsed_output(message: Message, value: object) -> None:
    """Only before a reader has the message."""
    vars(message)["parsed_output"] = value


def _stored_blocks(fields: Json) -> list[Json]:
    content = fields.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    blocks = content if isinstance(content, list | tuple) else [None]
    if not all(isinstance(as_object(block).get("type"), str) for block in blocks):
        raise ValueError("A message's content is a list of blocks, each a dict with a `type`.")
    return list(content)


def sendable(blocks: Sequence[Block], stop_reason: str | None) -> list[Json]:
    """The blocks as they came, less those that the API would refuse, as parameters.

    Blank text stays, since the signature of later thinking covers it. So does thinking that
    closed without a signature: a server that never signs still wants it back.
    """
    answered = {
        str(block.tool_use_id) for block in blocks if isinstance(block, ServerToolResultBlock)
    }
    fallback = _last_fallback(blocks)

    def accepted(block: Block, superseded: bool) -> bool:
        if isinstance(block, TextBlock):
            return bool(block.text)
        if isinstance(block, ToolUseBlock):
            return stop_reason is not None and not superseded
        if isinstance(block, ServerToolUseBlock):
            pending = stop_reason in ("pause_turn", "tool_use") and not superseded
            return pending or str(block.id) in answered
        if isinstance(block, ThinkingBlock) and block._open and not block.signature:
            return False
        if block.type == "compaction":
            return stop_reason is not None or bool(block.get("content"))
        return not (superseded and block.type in (*THINKING_TYPES, "connector_text"))

    kept = [block for at, block in enumerate(blocks) if accepted(block, superseded=at < fallback)]
    if all(block.type in THINKING_TYPES or _is_blank(block) for block in kept):
        return []
    # A paused turn goes back as the request's last, which may not end in white space.
    paused = stop_reason == "pause_turn"
    while kept[-1].type in THINKING_TYPES or (paused and _is_blank(kept[-1])):
        kept.pop()
    return [block.to_param() for block in kept]


def _is_blank(block: Block) -> bool:
    return isinstance(block, TextBlock) and not block.text.strip()


def resumption_token(message: Message | Json) -> str | None:
    """The token with which the server offers to go on from where this message stopped."""
    offer = as_object(as_object(message.get("stop_details")).get("resumption"))
    return offer.get("token") if offer.get("type") == "available" else None


def _last_fallback(blocks: Sequence[Block]) -> int:
    return max((at for at, block in enumerate(blocks) if block.type == "fallback"), default=0)


def total_usage(attempts: Iterable[Attempt]) -> Usage:
    return _sum([attempt.usage for attempt in attempts])


def billed_usage(attempt: Attempt) -> Json:
    return wire_of(attempt.usage) | (attempt.estimate or {})


def total_cost(attempts: Iterable[Attempt]) -> Decimal | None:
    costs = [attempt.cost for attempt in attempts]
    return None if None in costs else sum(filter(None, costs), Decimal(0))


def _sum(usages: Sequence[Usage]) -> Usage:
    total: Json = {}
    for usage in usages:
        total = _add(total, wire_of(usage))
        # The API reports the tokens of a compaction or an advisor here alone.
        for part in objects_in(usage.get("iterations")):
            if part.get("type") in ("compaction", "advisor_message"):
                total = _add(total, {key: part[key] for key in part.keys() - {"type", "model"}})
    return Usage(total, incomplete=any(usage.incomplete for usage in usages))


def _marked_incomplete(usage: Usage) -> Usage:
    return Usage(wire_of(usage), incomplete=True)


def _add(total: Any, more: Any) -> Any:
    if isinstance(total, dict) and isinstance(more, dict):
        return total | {key: _add(total.get(key), value) for key, value in more.items()}
    if type(total) is type(more) and type(more) in (int, float, list):
        return total + more
    return total if more is None else more


class TokenCount(Record):
    input_tokens: int
    context_management: Any


class ModelInfo(Record):
    id: str
    display_name: str | None
    created_at: str | None
    lifecycle: str | None
    max_input_tokens: int | None
    max_tokens: int | None
    type: Literal["model"]
    line: str | None
    deprecated_at: str | None
    retires_at: str | None
    capabilities: Any
    allowed_fallback_models: list[str] | None


class ModelList(list[ModelInfo]):
    """Every page's models."""

    @property
    def data(self) -> list[ModelInfo]:
        """The official SDK's spelling."""
        return self
