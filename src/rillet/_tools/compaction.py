"""Shortening a run's history: the model writes a summary, which replaces the older turns."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from msgspec import Raw

from .._core.call import create_message
from .._core.continuation import thinking_budget
from .._core.effects import may_cause_effects
from .._core.join import APOLOGY
from .._core.log import AttemptEnded, Log, RequestSent, SideAttempt, unreported_attempt
from .._core.mends import with_valid_thinking
from .._core.routes import CallContext
from .._core.spec import CallSpec, RequestBody, blocks_in, encoded, estimated_tokens
from .._core.steps import Flow
from .._json import Json, as_object, load_json
from .._types.blocks import THINKING_TYPES
from .._types.errors import APIError, ContentTooLargeError, ContextOverflowError
from .._types.events import CompactionEvent, Event, NoticeEvent
from .._types.message import Message
from .._types.prices import all_input
from .history import COMPACTION_FAILED, HistoryEdited, for_summary, tool_changes

NO_SUMMARY = "No summary of the history could be had"
_ASK = (
    "Our conversation is getting too long, so I will replace everything after my first message "
    "with your summary of it. Please write that summary now, in at most {words} words, and call "
    "no tool. You will have nothing else to go on, so include my later requests, word for word "
    "if they are still open; what you have done and found, with exact names and numbers; the "
    "actions that must not be repeated; and what is left to do."
)
_INTRODUCTION = "Here is my summary of our conversation since your first message.\n\n"
_GO_ON = {"role": "user", "content": "Thank you. Please go on from there."}
_MOST_SUMMARY_TOKENS = 8192
# A summary may take a quarter of the input, and the turns that are kept a tenth.
_SUMMARY_SHARE, _KEPT_SHARE = 4, 10
_NOT_FOR_A_SUMMARY = ("thread", "resumption", "compaction", "fallback_credit_token", "diagnostics")
_REFUSAL = re.compile(
    rf"\W*(?:unfortunately,? )?(?:{APOLOGY}|i(?:'m| am) (?:afraid|unable|not able)\b"
    r"|i (?:can't|cannot|can not|won't|will not|(?:must|have to) decline)\b)",
    re.IGNORECASE,
)
_LONGEST_REFUSAL = 400


class _NoSummary(Exception):
    pass


class _Cut(NamedTuple):
    """The place before a message, or before one of its blocks."""

    message: int
    block: int = 0


class Compaction:
    """One try at shortening `turns`. `spec` is the run's request, and `log` its log."""

    def __init__(self, turns: list[Raw], spec: CallSpec, log: Log, compact_at: int) -> None:
        self._turns, self._spec, self._log = [*turns], spec, log
        self._end = _Cut(len(turns))
        total = self._tokens(_Cut(0), self._end)
        self._size = min(compact_at, max(total, all_input(log.latest_input())))
        self._start, *cuts = _cuts_between_turns(turns) or [self._end]
        last = cuts[-1] if cuts else self._start
        if self._tokens(last, self._end) > total // 2:
            cuts += _cuts_within_turns(turns, last.message)
        room = min(compact_at, total) // _KEPT_SHARE
        room -= self._tokens(cuts[-1], self._end) if cuts else 0
        while len(cuts) > 1 and (room := room - self._tokens(cuts[-2], cuts[-1])) >= 0:
            cuts.pop()
        self._cuts = cuts
        """Where a summary may end. All that follows the last of these is kept."""

    def _between(self, start: _Cut, end: _Cut) -> list[Raw]:
        turns = self._turns[start.message : end.message + bool(end.block)]
        if end.block:
            turns[-1] = _with_blocks(turns[-1], slice(end.block))
        if start.block:
            turns[0] = _with_blocks(turns[0], slice(start.block, None))
        return turns

    def _tokens(self, start: _Cut, end: _Cut) -> int:
        return sum(map(estimated_tokens, self._between(start, end)))

    @property
    def is_possible(self) -> bool:
        return bool(self._cuts)

    def run(self, new_context: Callable[[], CallContext]) -> Flow[str | None]:
        """Returns why the history has stayed as it was, if it has."""
        self._new_context = new_context
        try:
            summary = yield from self._summarise()
        except (_NoSummary, APIError) as error:
            why = f"{NO_SUMMARY}: {getattr(error, 'cause', error)}"
            notice = {"type": "notice", "kind": COMPACTION_FAILED, "message": why}
            self._log.append(NoticeEvent(notice))
            return why
        end, keep = self._cuts[-1], self._start.message
        turns = self._after(summary, end, self._end)
        edit = HistoryEdited({"keep": keep, "turns": turns, "is_compaction": True})
        event = {"type": "compaction", "summary": summary, "replaced": end.message - keep}
        self._log.extend([edit, CompactionEvent(event)])  # so that they are stored together
        return None

    def _summarise(self) -> Flow[str]:
        """Turns that do not fit into one request go piece by piece, each after the last summary."""
        summary, done, cuts = "", self._start, self._cuts
        while cuts:
            # At first the turns are as they were sent, so they are read from the cache.
            turns = self._between(_Cut(0), self._start if summary else cuts[-1])
            turns += map(encoded, self._after(summary, done, cuts[-1]) if summary else ())
            try:
                summary, done = (yield from self._summary_of(turns)), cuts[-1]
                cuts = [cut for cut in self._cuts if cut > done]
            except (ContextOverflowError, ContentTooLargeError):
                if not (cuts := cuts[: len(cuts) // 2]):
                    raise
        if estimated_tokens(summary.encode(errors="replace")) >= self._tokens(self._start, done):
            raise _NoSummary("It is no shorter than the turns that it would replace.")
        return summary

    def _summary_of(self, turns: list[Raw]) -> Flow[str]:
        body = for_summary(self._spec.body).changed(without=_NOT_FOR_A_SUMMARY)
        body = with_history(body, turns)
        length = min(self._size // _SUMMARY_SHARE, _MOST_SUMMARY_TOKENS)
        ask = encoded({"role": "user", "content": _ASK.format(words=max(length // 3, 50))})
        most = max(body.get("max_tokens"), length + thinking_budget(body))
        body = RequestBody({**body.fields, "messages": [*turns, ask]}).changed({"max_tokens": most})
        # Forbidding calls loses the cache, so the model is first only asked to make none.
        without_calls = body.changed({"tool_choice": {"type": "none"}} if body.get("tools") else {})
        message = yield from self._send(without_calls if may_cause_effects(body) else body)
        if message.tool_calls or message.stop_reason == "pause_turn":
            message = yield from self._send(without_calls)
        if message.tool_calls:
            raise _NoSummary("The model called a tool instead.")
        if message.stop_reason != "end_turn":
            raise _NoSummary(f"It stopped for {message.stop_reason}.")
        if not (text := message.text.strip()):
            raise _NoSummary("The model wrote none.")
        if len(text) <= _LONGEST_REFUSAL and _REFUSAL.match(text.replace("\u2019", "'")):
            raise _NoSummary("The model declined to write one.")
        return text

    def _send(self, body: RequestBody) -> Flow[Message]:
        context = self._new_context()
        side = context.log
        side.earlier_attempts, side.mends = self._log.all_attempts, [*self._log.mends]
        side.observers.append(partial(_report, self._log))
        spec = self._spec.with_body(body, max_answer_tokens=None, may_shorten=True)
        return create_message(spec, context)

    def _after(self, summary: str, start: _Cut, end: _Cut) -> list[Json]:
        """What follows the first turn, if `summary` stands for the turns before `start`."""
        standing = [kept for turn in self._between(self._start, start) for kept in _standing(turn)]
        later = [load_json(turn) for turn in self._between(start, end)]
        # A signature may cover all that came before. Models that take thinking of the type
        # "enabled" sign no such thing, and want a turn in progress to keep its thinking.
        body = with_valid_thinking(self._spec.body.changed({"messages": later}))
        if body.get_object("thinking").get("type") != "enabled":
            later = [turn for turn in map(_without_thinking, later) if blocks_in(turn)]
        said = {"role": "assistant", "content": [{"type": "text", "text": _INTRODUCTION + summary}]}
        needs_question = not later or later[0].get("role") != "user"
        return [*standing, said, *([_GO_ON] if needs_question else []), *later]


def with_history(request: RequestBody, turns: list[Raw]) -> RequestBody:
    """A turn whose opening thinking has been summarised can only go on with thinking off."""
    request = RequestBody({**request.fields, "messages": [*turns]})
    return with_valid_thinking(request) if encoded(_GO_ON) in turns else request


def _report(log: Log, event: Event) -> None:
    """Tell the run's `log` what a summary costs, why it waits, and what had to be mended."""
    if isinstance(event, RequestSent):
        attempt = unreported_attempt(event, log.latest_input(), {})
        log.append(SideAttempt({"attempt": attempt.to_dict()}))
    elif isinstance(event, AttemptEnded):
        log.append(SideAttempt({"attempt": event["attempt"]}))
    elif event.type == "retry" or (event.type == "notice" and "mend" in event):
        log.append(event)


def _with_blocks(encoded_turn: Raw, which: slice) -> Raw:
    turn = load_json(encoded_turn)
    return encoded(turn | {"content": blocks_in(turn)[which]})


def _cuts_between_turns(turns: list[Raw]) -> list[_Cut]:
    """Where a turn begins and nothing later refers to a call before it, in ascending order.

    Neighbours of one role are one turn. The first cut follows the user's first turn, and no other
    follows the last, which has no answer yet.
    """
    messages = [(at, as_object(load_json(turn))) for at, turn in enumerate(turns)]
    messages = [(at, message) for at, message in messages if message.get("role") != "system"]
    from_user = [at for at, message in messages if message.get("role") == "user"]
    cuts, needed = [], set[str]()
    for (_, before), (at, message) in reversed([*pairwise(messages)]):
        for block in reversed(blocks_in(message)):
            needed.discard(str(block.get("id")))
            calls = block.get("tool_use_id"), as_object(block.get("caller")).get("tool_id")
            needed.update(str(call) for call in calls if call)
        if not needed and message.get("role") != before.get("role"):
            cuts.append(at)
    cuts = [at for at in reversed(cuts) if from_user and at > from_user[0]]
    return [_Cut(at) for at in cuts if at == cuts[0] or at <= from_user[-1]]


def _cuts_within_turns(turns: list[Raw], first: int) -> Iterator[_Cut]:
    """Server-side calls can chain without a gap between turns, but there is one before a call that
    follows the results of all earlier ones. Thinking stays with the call that it leads to."""
    unanswered = set[str]()
    for at in range(first, len(turns)):
        after_last, has_result = 0, False
        for number, block in enumerate(blocks_in(load_json(turns[at])), 1):
            if str(block.get("type")).endswith("tool_use"):
                if has_result and not unanswered:
                    yield _Cut(at, after_last)
                unanswered.add(str(block.get("id")))
            elif "tool_use_id" in block:
                unanswered.discard(str(block["tool_use_id"]))
                has_result = True
            if block.get("type") not in THINKING_TYPES:
                after_last = number


def _standing(encoded_turn: Raw) -> list[Json]:
    """What no summary can stand for: a system message, or a change to the tools."""
    turn = as_object(load_json(encoded_turn))
    if turn.get("role") == "system":
        return [] if turn.get("clear_at") == "next_user_message" else [turn]
    changes = [*tool_changes(turn)]
    return [{"role": "system", "content": changes}] if changes else []


def _without_thinking(turn: Json) -> Json:
    blocks = blocks_in(turn)
    kept = [block for block in blocks if block.get("type") not in THINKING_TYPES]
    return turn if len(kept) == len(blocks) else turn | {"content": kept}
