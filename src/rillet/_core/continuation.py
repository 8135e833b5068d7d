"""After a cut: which blocks to keep, and whether to ask for the rest or for all of it again."""

from collections import Counter
from typing import Literal, NamedTuple

from .._json import Json, as_object
from .._types.blocks import THINKING_TYPES, takes_input
from .._types.builder import BlockBuilder, length_of
from .._types.errors import APIStatusError, ContextOverflowError
from .._types.message import Attempt, billed_usage, sendable
from .._types.prices import count
from .effects import may_cause_effects, may_repeat_effect
from .failures import Failure, GiveUp, closes_route
from .join import (
    TAGS,
    AnchorMatcher,
    AnchorReplyCheck,
    Matcher,
    PrefillMatcher,
    ReplyCheck,
    unique_anchor,
)
from .log import Log, StoppedShort
from .spec import CHARACTERS_PER_TOKEN, CallSpec, RequestBody, blocks_in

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
# Room for the anchor and a little more.
_LEAST_MAX_TOKENS = 64


class Continuation(NamedTuple):
    strategy: Literal["anchor", "prefill", "calls", "token"]
    keep: int
    """How many blocks stay."""
    turns: list[Json]
    """To follow the request's messages."""
    matcher: Matcher | None
    """Finds where the reply's text joins the kept text. Without one, that text is dropped."""
    check: ReplyCheck
    calls: Counter[str]
    """The client calls that the reply must make, by name."""
    token: str | None = None
    may_have_effects: bool = False
    """Whether the server may run a tool for it that must not run twice."""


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
    ends = (end for end in _settled_counts(blocks) if text_in([blocks[end - 1]]).strip())
    kept = blocks[: max(ends, default=0)]
    if kept and (kept[-1].citations or kept[-1].fields.get("citations")):
        return []
    return kept if all(block.closed for block in kept[:-1]) else []


def _settled_counts(blocks: list[BlockBuilder]) -> list[int]:
    """Each count of blocks that holds no client call, and no server call without its result."""
    counts, unanswered = [], set[str]()
    for number, block in enumerate(blocks, 1):
        if block.type == "tool_use":
            break
        if takes_input(block.fields):
            unanswered.add(str(block.fields.get("id")))
        unanswered.discard(str(block.fields.get("tool_use_id")))
        if not unanswered:
            counts.append(number)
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
        least = _LEAST_MAX_TOKENS + thinking_budget(request)
        changed["max_tokens"] = min(most, max(most - kept_length // CHARACTERS_PER_TOKEN, least))
    # These tokens are bound to the first request's body.
    without = ["fallback_credit_token"]
    if request.get_object("resumption").get("token"):
        changed["resumption"] = {"type": "enabled"}
    # The server would keep our two turns in the thread, where the caller's history lacks them.
    if request.get_object("thread").get("type") == "create":
        without.append("thread")
    return request.changed(changed, without=without).with_turns(plan.turns)


def _resumption(blocks: list[BlockBuilder], token: str) -> Continuation:
    """`blocks` are those that were complete when the server gave `token`."""
    content = [block.build().to_param() for block in blocks if block.text or block.type != "text"]
    turn = {"role": "assistant", "content": content}
    return Continuation("token", len(blocks), [turn], None, ReplyCheck(), calls_in(blocks), token)


def _resumed(request: RequestBody, plan: Continuation) -> RequestBody:
    """The same request, with the turn's complete blocks and the token."""
    last = next(request.turns_from_last(), {})
    begun = blocks_in(last) if last.get("role") == "assistant" else []
    content = begun + plan.turns[0]["content"]
    turns = [{"role": "assistant", "content": content}] if content else []
    request = request.with_turns(turns, replacing=1 if begun else 0)
    return request.changed({"resumption": {"type": "enabled", "token": plan.token}})


def extent_of(blocks: list[BlockBuilder]) -> list[int]:
    """How many are complete, and two figures that change with any more of the answer."""
    return [sum(block.closed for block in blocks), len(blocks), length_of(blocks)]


def thinking_budget(request: RequestBody) -> int:
    return count(request.get("thinking"), "budget_tokens")


# The statuses with which a server turns down a request to go on.
_REFUSALS = (400, 413, 422)
_MOST_DOUBTS = 2
WOULD_REPEAT_EFFECT = GiveUp(
    "It was not retried, since a server-side tool that may have changed something would run again.",
    "allow_server_tool_rerun",
)
NO_ROOM = GiveUp("The answer has used its max_answer_tokens.")


class RecoveryPlanner:
    def __init__(self, spec: CallSpec, log: Log) -> None:
        self.continuation: Continuation | None = None
        """What the next request asks for; `None` for the whole answer."""
        self._spec, self._log = spec, log
        self._mode = spec.recovery
        self._doubts = 0
        self._calls_begun: Counter[str] = Counter()
        self.kept_length = 0
        self._container_id: str | None = None
        self._is_follow_up = False
        self._token_was_refused = False
        self._max_tokens: int | None = None
        """Of the next request, once the answer has passed the caller's own."""
        self._own_max_tokens = most if isinstance(most := spec.body.get("max_tokens"), int) else 0
        self._model_limit = spec.max_answer_tokens or 0
        """The most that the model may take as `max_tokens`, going by its refusals."""

    def next_spec(self, spec: CallSpec) -> CallSpec:
        plan, body = self.continuation, spec.body
        if not (plan or self._is_follow_up):
            return spec
        if plan:
            body = _resumed(body, plan) if plan.token else continued(body, plan, self.kept_length)
        if self._max_tokens:
            body = body.changed({"max_tokens": self._max_tokens})
        if not plan:
            return spec.with_body(body, follow_up="restart")
        if self._container_id and not isinstance(given := body.get("container"), str):
            with_id = as_object(given) | {"id": self._container_id}
            body = body.changed({"container": with_id if given else self._container_id})
        return spec.with_body(body, follow_up=plan.strategy)

    def note_response(self, joined: bool, container: object) -> None:
        """A response has ended. `joined` is whether the reader was given any of it."""
        if joined and self.continuation is None:  # it has replaced all that came before
            self._calls_begun, self._doubts, self._container_id = Counter(), 0, None
        elif joined and self.continuation and self.continuation.strategy != "calls":
            self._doubts = 0
        self._container_id = as_object(container).get("id") or self._container_id

    def follow_up_failed(self, failure: Failure) -> bool:
        """Whether it was the way of going on that failed. One that keeps failing is given up."""
        error = failure.error
        bad_request = isinstance(error, APIStatusError) and error.response.status_code in _REFUSALS
        overflows = type(error) is ContextOverflowError
        refused = (
            failure.kind == "final" and (bad_request or overflows) and not closes_route(failure)
        )
        asked = self._max_tokens or 0
        if refused and asked > self._own_max_tokens and (overflows or "max_tokens" in error.cause):
            self._model_limit = asked // 2
            return True
        if overflows and self._spec.may_shorten:
            return False
        if refused and asked and not self.continuation:  # no other way of going on is left
            self._model_limit = 0
            return True
        if not (self.continuation and (refused or failure.kind == "ambiguous_reply")):
            return False
        if self.continuation.token:
            self._token_was_refused = True
        elif refused and self.continuation.strategy == "prefill":
            self._mode = "continue"
        else:
            self._doubts += _MOST_DOUBTS if refused else 1
        return True

    def plan(
        self, blocks: list[BlockBuilder], unseen: list[Json], begun: bool, failure: Failure | None
    ) -> GiveUp | None:
        """Set `continuation`, or say why no further request may be sent.

        `blocks` is the answer so far, and `unseen` the blocks of a reply that was turned down.
        `begun` is whether any response has begun. Without a `failure`, `max_tokens` was reached.
        """
        short = self._log.stopped_short
        is_as_it_stopped = short is not None and short.extent == extent_of(blocks)
        is_cut = self._spec.streamed and not is_as_it_stopped and any(map(has_content, blocks))
        if self._mode == "off" and is_cut:
            return GiveUp('It was not retried, since recovery is "off".')
        self._is_follow_up = begun
        # The calls of a follow-up replace those before them, which are due all the same.
        self._calls_begun |= calls_in(blocks)
        self.continuation = self._choose(blocks)
        token = self._usable_token() if short else None
        if short and token and (is_as_it_stopped or not self.continuation):
            self.continuation = _resumption(blocks[: short.extent[0]], token)
        guards_effects = not self._spec.retry.rerun_server_tools
        if self.continuation and guards_effects and may_cause_effects(self._spec.body):
            self.continuation = self.continuation._replace(may_have_effects=True)
        keep = self.continuation.keep if self.continuation else 0
        self.kept_length = length_of(blocks[:keep])
        if short and not self._make_room(short, length_of(blocks[keep:])):
            return NO_ROOM
        kept = [block.fields for block in blocks[:keep]]
        # A call that the server is to resume has not run yet.
        is_resumed = is_as_it_stopped and self.continuation and self.continuation.token
        lost = [*(block.fields for block in blocks[keep:] if not is_resumed), *unseen]
        may_repeat = guards_effects and may_repeat_effect(self._spec, kept, lost, failure)
        return WOULD_REPEAT_EFFECT if may_repeat else None

    def _usable_token(self) -> str | None:
        return None if self._token_was_refused else self._log.token

    def _make_room(self, short: StoppedShort, lost_length: int) -> bool:
        """Choose the next request's `max_tokens`. Returns whether it can get the answer further."""
        own, thinking = self._own_max_tokens, thinking_budget(self._spec.body)
        left = (self._spec.max_answer_tokens or 0) - sum(map(self._output, self._log.attempts))
        strategy = self.continuation.strategy if self.continuation else "restart"
        room, needed = min(left, self._model_limit), 0
        if strategy == "token":
            room = min(own, left)
        elif strategy in ("anchor", "prefill") and not (self._doubts or short.hides_block):
            room = min(room, max(own, thinking + _LEAST_MAX_TOKENS))
        else:  # what is written again must fit into one response, so it gets all the room there is
            needed = lost_length // CHARACTERS_PER_TOKEN
            if strategy == "restart" or short.max_tokens > own:
                needed = max(needed, short.max_tokens)
        self._max_tokens = room
        return room > max(needed, thinking)

    def _output(self, attempt: Attempt) -> int:
        """A gateway may repeat the count from `message_start`, which would never add up."""
        tokens = count(billed_usage(attempt), "output_tokens")
        return self._own_max_tokens if attempt.outcome == "complete" and tokens <= 1 else tokens

    def _choose(self, blocks: list[BlockBuilder]) -> Continuation | None:
        request = self._spec.body
        if self._mode == "restart" or self._doubts >= _MOST_DOUBTS or not blocks:
            return None
        # Nobody has seen part of a response that is not streamed, so it can simply start again.
        if not (self._spec.streamed or self._log.stopped_short) or can_only_restart(request):
            return None
        thinks = request.get_object("thinking").get("type", "disabled") != "disabled"
        return continuation(blocks, self._calls_begun, self._mode == "prefill" and not thinks)


def has_content(block: BlockBuilder) -> bool:
    return bool(block.text) or block.type not in ("text", "thinking")
