"""After a cut: which blocks to keep, and how to ask for the rest."""

from collections import Counter
from typing import Literal, NamedTuple

from ..._json import Json
from ..._types.blocks import THINKING_TYPES, takes_input
from ..._types.builder import BlockBuilder
from ..._types.message import sendable
from ..spec import RequestBody, blocks_in
from .matchers import AnchorMatcher, Matcher, PrefillMatcher, unique_anchor
from .reply_check import TAGS, AnchorReplyCheck, ReplyCheck

# In a person's words: a model may take a notice about the transport for a forged system message.
_ASK_FOR_TEXT = (
    "My connection dropped, and your answer was cut off on my side. Could you send me the rest? "
    "I will paste it onto what I have, so please begin with exactly the text between these tags "
    "and go straight on from there, with no apology, introduction or tags:"
    "\n\n{tags[0]}{anchor}{tags[1]}"
)
_ASK_FOR_CALLS = (
    "My connection dropped, and your answer was cut off while you were calling tools, so none of "
    "the calls ran. I have your text, so please write no more of it. Could you make these calls "
    "again, each from its start, and then any others that you meant to make? They were: {names}."
)
_CHARACTERS_PER_TOKEN = 4
# Room for the anchor and a little more.
_LEAST_MAX_TOKENS = 64


class Continuation(NamedTuple):
    strategy: Literal["anchor", "prefill", "calls"]
    keep: int
    """How many blocks stay."""
    turns: list[Json]
    """To follow the request's messages."""
    matcher: Matcher | None
    """Finds where the reply's text joins the kept text. Without one, that text is dropped."""
    check: ReplyCheck
    calls: Counter[str]
    """The client calls that the reply must make, by name."""


def continuation(
    blocks: list[BlockBuilder], calls: Counter[str], prefill: bool
) -> Continuation | None:
    """How to go on from `blocks`, or `None` where only a restart is safe.

    `calls` are the client calls that have begun.
    """
    if calls:
        return _ask_for_calls(blocks, calls)
    kept = blocks_up_to_text(blocks)
    if not kept:
        return None
    text, said = text_in(kept), _assistant_turn(kept)
    content = said["content"]
    if prefill and not any(block.type in THINKING_TYPES for block in kept):
        content[-1]["text"] = content[-1]["text"].rstrip()
        matcher = PrefillMatcher(text, _first_type(kept))
        return Continuation("prefill", len(kept), [said], matcher, ReplyCheck(), calls)
    if (anchor := unique_anchor(text)) is None:
        return None
    ask = {"role": "user", "content": _ASK_FOR_TEXT.format(anchor=anchor, tags=TAGS)}
    # A reply that begins as the answer did is starting over, and not going on.
    next_calls = {"tool_use", "server_tool_use", "mcp_tool_use"} - {_first_type(kept)}
    finder = AnchorMatcher(text, anchor, next_calls if kept[-1].closed else ())
    check = AnchorReplyCheck(text, anchor)
    return Continuation("anchor", len(kept), [said, ask], finder, check, calls)


def _ask_for_calls(blocks: list[BlockBuilder], calls: Counter[str]) -> Continuation | None:
    kept = blocks[: max(_settled_counts(blocks), default=0)]
    if not (text_in(kept).strip() and all(block.closed for block in kept)):
        return None
    ask = {"role": "user", "content": _ASK_FOR_CALLS.format(names=", ".join(calls.elements()))}
    return Continuation("calls", len(kept), [_assistant_turn(kept), ask], None, ReplyCheck(), calls)


def blocks_up_to_text(blocks: list[BlockBuilder]) -> list[BlockBuilder]:
    """The blocks up to the last text that can be continued; none if there is no such text."""
    ends = (count for count in _settled_counts(blocks) if text_in([blocks[count - 1]]).strip())
    kept = blocks[: max(ends, default=0)]
    if kept and (kept[-1].citations or kept[-1].fields.get("citations")):
        return []
    return kept if all(block.closed for block in kept[:-1]) else []


def _settled_counts(blocks: list[BlockBuilder]) -> list[int]:
    """Each count of blocks that holds no client call, and no server call without its result."""
    counts, unanswered = [], set[str]()
    for count, block in enumerate(blocks, 1):
        if block.type == "tool_use":
            break
        if takes_input(block.fields):
            unanswered.add(str(block.fields.get("id")))
        unanswered.discard(str(block.fields.get("tool_use_id")))
        if not unanswered:
            counts.append(count)
    return counts


def text_in(blocks: list[BlockBuilder]) -> str:
    return "".join(block.text for block in blocks if block.type == "text")


def calls_in(blocks: list[BlockBuilder]) -> Counter[str]:
    return Counter(str(block.fields.get("name")) for block in blocks if block.type == "tool_use")


def _assistant_turn(kept: list[BlockBuilder]) -> Json:
    return {"role": "assistant", "content": sendable([block.build() for block in kept], None)}


def _first_type(kept: list[BlockBuilder]) -> str:
    said = (block for block in kept if block.type not in THINKING_TYPES)
    return next(block.type for block in said if block.type != "text" or block.text.strip())


def can_only_restart(request: RequestBody) -> bool:
    """Whether turns added to `request` would change its meaning, or could not be obeyed."""
    if request.get_object("output_config").get("format") or request.get("output_format"):
        return True
    if request.get_object("tool_choice").get("type") in ("any", "tool"):
        return True
    for turn in request.turns_from_last():
        if turn.get("role") != "system" or turn.get("clear_at") == "next_user_message":
            return turn.get("role") != "user"
    return True


def continued(request: RequestBody, plan: Continuation, kept_length: int) -> RequestBody:
    """The request that asks for the rest, after `kept_length` characters."""
    changed: Json = {}
    if isinstance(most := request.get("max_tokens"), int):
        budget = request.get_object("thinking").get("budget_tokens")
        least = _LEAST_MAX_TOKENS + (budget if isinstance(budget, int) else 0)
        changed["max_tokens"] = min(most, max(most - kept_length // _CHARACTERS_PER_TOKEN, least))
    # These tokens are bound to the first request's body.
    without = ["fallback_credit_token"]
    if request.get_object("resumption").get("token"):
        changed["resumption"] = {"type": "enabled"}
    # The server would keep our two turns in the thread, where the caller's history lacks them.
    if request.get_object("thread").get("type") == "create":
        without.append("thread")
    if mark := request.get("cache_control"):
        # It stands for the last block, and no later request will end in ours.
        request = with_cache_mark(request, mark)
        without.append("cache_control")
    return request.changed(changed, without=without).with_turns(plan.turns)


def with_cache_mark(request: RequestBody, mark: Json) -> RequestBody:
    """With `mark` on the last block of its history."""
    turn = next(request.turns_from_last(), {})
    *earlier, last = blocks_in(turn) or [{}]
    if last.get("type") in (None, *THINKING_TYPES) or last.get("cache_control"):
        return request
    marked = turn | {"content": [*earlier, last | {"cache_control": mark}]}
    return request.with_turns([marked], replacing=1)
