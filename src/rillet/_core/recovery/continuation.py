"""After a cut: what to keep, and what to ask for."""

from typing import NamedTuple

from ..._json import Json, as_object
from ..._types.blocks import THINKING_TYPES, takes_input
from ..._types.builder import BlockBuilder
from ..._types.message import sendable
from .matchers import END_TAG, AnchorMatcher, Matcher, PrefillMatcher, anchor_of, repeats_itself

_ASK = (
    "Your last message was cut off by a network fault. It ended with the text between these "
    "tags:\n\n<anchor>{anchor}{end_tag}\n\nBegin your reply by repeating exactly that text, "
    "without the tags, then go straight on to the end of the message as if nothing had happened. "
    "Write nothing before it, and do not mention the interruption."
)
_HARMLESS_SERVER_TOOLS = ("web_search", "web_fetch", "tool_search", "advisor")


class Continuation(NamedTuple):
    keep: int
    """How many blocks stay."""
    turns: list[Json]
    """To follow the request's messages."""
    matcher: Matcher

    @property
    def is_prefill(self) -> bool:
        return isinstance(self.matcher, PrefillMatcher)


def continuation(body: Json, blocks: list[BlockBuilder], prefill: bool) -> Continuation | None:
    """How to go on from `blocks`, or `None` where only a restart is safe."""
    kept = blocks[: _keepable(blocks)]
    if not kept or constrains_output(body) or not all(block.closed for block in kept[:-1]):
        return None
    if kept[-1].citations or kept[-1].fields.get("citations"):
        return None
    text = "".join(block.text for block in kept if block.type == "text")
    content = sendable([block.build() for block in kept], None)
    said = {"role": "assistant", "content": content}
    thinks = as_object(body.get("thinking")).get("type", "disabled") != "disabled"
    if prefill and not thinks and not any(block.type in THINKING_TYPES for block in kept):
        content[-1]["text"] = content[-1]["text"].rstrip()
        first = next(block for block in content if block.get("text", "x").strip())
        return Continuation(len(kept), [said], PrefillMatcher(text, first["type"]))
    if repeats_itself(text):
        return None
    ask = {"role": "user", "content": _ASK.format(anchor=anchor_of(text), end_tag=END_TAG)}
    return Continuation(len(kept), [said, ask], AnchorMatcher(text))


def _keepable(blocks: list[BlockBuilder]) -> int:
    """Up to the last non-blank text before any client call or unanswered server call."""
    keep = 0
    unanswered: set[str] = set()
    for count, block in enumerate(blocks, 1):
        if block.type == "tool_use":
            break
        if takes_input(block.fields):
            unanswered.add(str(block.fields.get("id")))
        unanswered.discard(str(block.fields.get("tool_use_id")))
        if block.type == "text" and not unanswered and block.text.strip():
            keep = count
    return keep


def constrains_output(body: Json) -> bool:
    """Whether the request leaves the model no freedom to begin with an anchor."""
    messages = body.get("messages")
    last = as_object(messages[-1]) if isinstance(messages, list) and messages else {}
    return bool(
        as_object(body.get("output_config")).get("format")
        or body.get("output_format")
        or as_object(body.get("tool_choice")).get("type") in ("any", "tool")
        or last.get("role", "assistant") == "assistant"
    )


def may_have_changed_something(block: Json) -> bool:
    """Whether `block` shows a server-side call that is not known to be read-only."""
    kind = block["type"]
    if kind == "server_tool_use":
        return not str(block.get("name")).startswith(_HARMLESS_SERVER_TOOLS)
    is_server_side = kind.endswith(("_tool_use", "_tool_result"))
    return bool(is_server_side and not kind.startswith(_HARMLESS_SERVER_TOOLS))
