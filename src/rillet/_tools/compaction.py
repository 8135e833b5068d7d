"""Shortening a run's history: the model writes a summary, which replaces the older turns."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec import Raw, structs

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
from .._types.record import wire_of
from .history import History, HistoryEdited, for_summary, tool_changes

_NO_SUMMARY = "No summary of the history could be had"
_FAILED = "compaction_failed"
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


class Compactor:
    """Follows how many input tokens a run's history has, and shortens it when that is due."""

    def __init__(
        self, history: History, context: CallContext, new_context: Callable[[], CallContext]
    ) -> None:
        self._history, self._context, self._new_context = history, context, new_context
        self._overflow: ContextOverflowError | None = None
        self._has_tried = self._is_compacted = False
        """Both since the last answer."""
        self._reported = self._at_start = self._estimated = self._after_last_try = 0
        self._counted = 0
        """How many turns the reported tokens cover."""

    def apply(self, event: Event) -> None:
        """Before the history takes in `event`."""
        if event.type == "message_start":  # the final count adds up the rounds of server-side tools
            self._at_start = all_input(wire_of(event.message.usage))
        elif event.type == "message_stop":
            self._reported = self._at_start or all_input(wire_of(event.message.usage))
            is_summary = event.message.stop_reason == "compaction"
            self._counted = 0 if is_summary else len(self._history.turns)
            if self._has_tried:
                self._has_tried = self._is_compacted = False
                self._after_last_try = self._reported or self._estimated
        elif isinstance(event, HistoryEdited) and event.keep < self._counted:
            self._counted = 0
        elif event.type == "compaction":
            self._has_tried = self._is_compacted = True
        elif event.type == "notice" and event.kind == _FAILED:
            self._has_tried = True

    def answer_or_compact(self, spec: CallSpec, compact_at: int | None) -> Flow[None]:
        """Get the answer to `spec`, or shorten the history so that it can be had."""
        history, log, obstacle = self._history, self._context.log, self._obstacle(spec.body)
        if compact_at and not obstacle and (len(history.turns) > 2 or history.turns_ended):
            spec = structs.replace(spec, may_shorten=True)
            if not log.call_is_open and self._is_due(spec.body, compact_at):
                compaction = _Compaction(history.turns, spec, log, compact_at)
                if compaction.cuts:
                    yield from compaction.run(self._new_context)
                    return
        try:
            after, self._overflow = self._overflow, None
            yield from create_message(spec, self._context, after=after)
        except ContextOverflowError as overflow:
            if not compact_at:
                raise
            compaction = _Compaction(history.turns, spec, log, compact_at)
            if why_not := obstacle or (yield from compaction.run(self._new_context)):
                overflow._extended(why_not)
                raise
            self._overflow = overflow

    def _obstacle(self, request: RequestBody) -> str | None:
        if self._is_compacted:
            return "The history has just been summarised."
        if request.get_object("resumption").get("token") or request.get("compaction"):
            return f"{_NO_SUMMARY}: The server needs it unchanged for this request."
        return None

    def _is_due(self, request: RequestBody, limit: int) -> bool:
        """Where a try has gained little, the next waits for more turns to work on."""
        if self._reported and self._counted:
            new = request.encoded_turns[self._counted :]
            tokens = self._reported + sum(map(estimated_tokens, new))
        else:
            tokens = self._estimated = estimated_tokens(request.encode())
        return not self._has_tried and tokens > max(limit, self._after_last_try + limit // 4)


class _NoSummary(Exception):
    pass


class _Cut(NamedTuple):
    """The place before a message, or before one of its blocks."""

    message: int
    block: int = 0


class _Compaction:
    """One try at shortening `turns`. `spec` is the run's request, and `log` its log."""

    def __init__(self, turns: list[Raw], spec: CallSpec, log: Log, compact_at: int) -> None:
        self._turns, self._spec, self._log = [*turns], spec, log
        self._end = _Cut(len(turns))
        total = self._tokens(_Cut(0), self._end)
        self._size = min(compact_at, max(total, all_input(log.latest_input())))
        self._start, *cuts = _cuts(turns) or [self._end]
        last = max(cut for cut in [self._start, *cuts] if not cut.block)
        is_huge = self._tokens(last, self._end) > total // 2  # only then is a message divided
        cuts = [cut for cut in cuts if not cut.block or (is_huge and cut > last)]
        room = min(compact_at, total) // _KEPT_SHARE
        room -= self._tokens(cuts[-1], self._end) if cuts else 0
        while len(cuts) > 1 and (room := room - self._tokens(cuts[-2], cuts[-1])) >= 0:
            cuts.pop()
        self.cuts = cuts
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

    def run(self, new_context: Callable[[], CallContext]) -> Flow[str | None]:
        """Returns why the history has stayed as it was, if it has."""
        if not self.cuts:
            return f"{_NO_SUMMARY}: It has no older turns that can be replaced."
        self._log.opened = True  # entering a `with` block reads no event, and ours must be read
        self._new_context = new_context
        try:
            summary = yield from self._summarise()
        except (_NoSummary, APIError) as error:
            why = f"{_NO_SUMMARY}: {getattr(error, 'cause', error)}"
            notice = {"type": "notice", "kind": _FAILED, "message": why}
            self._log.append(NoticeEvent(notice))
            return why
        end, keep = self.cuts[-1], self._start.message
        turns = self._after(summary, end, self._end)
        edit = HistoryEdited({"keep": keep, "turns": turns, "is_compaction": True})
        event = {"type": "compaction", "summary": summary, "replaced": end.message - keep}
        self._log.extend([edit, CompactionEvent(event)])  # so that they are stored together
        return None

    def _summarise(self) -> Flow[str]:
        """Turns that do not fit into one request go piece by piece, each after the last summary."""
        summary, done, cuts = "", self._start, self.cuts
        while cuts:
            # At first the turns are as they were sent, so they are read from the cache.
            turns = self._between(_Cut(0), self._start if summary else cuts[-1])
            turns += map(encoded, self._after(summary, done, cuts[-1]) if summary else ())
            try:
                summary, done = (yield from self._summary_of(turns)), cuts[-1]
                cuts = [cut for cut in self.cuts if cut > done]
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


def _cuts(turns: list[Raw]) -> list[_Cut]:
    """From the end of the user's first turn, the places where every earlier call has its result.

    One is where a turn begins, unless that follows the user's last turn, which has no answer yet.
    Neighbours of one role are one turn. Server-side calls can chain without such a place, so one is
    also before a call that follows a result. Thinking stays with the call that it leads to.
    """
    messages = [as_object(load_json(turn)) for turn in turns]
    from_user = [at for at, message in enumerate(messages) if message.get("role") == "user"]
    answered = {str(block.get("tool_use_id")) for each in messages for block in blocks_in(each)}
    cuts, unanswered, role = list[_Cut](), set[str](), None
    for at, message in enumerate(messages):
        if message.get("role") == "system":
            continue
        if message.get("role") == "user" and at < from_user[-1]:
            unanswered &= answered  # a call that was abandoned must not block every later cut
        is_in_range = from_user and at > from_user[0] and (at <= from_user[-1] or not cuts)
        if is_in_range and message.get("role") != role and not unanswered:
            cuts.append(_Cut(at))
        role, after_last, has_result = message.get("role"), 0, False
        for number, block in enumerate(blocks_in(message), 1):
            if str(block.get("type")).endswith("tool_use"):
                if cuts and has_result and not unanswered:
                    cuts.append(_Cut(at, after_last))
                unanswered.add(str(block.get("id")))
            elif "tool_use_id" in block:
                unanswered.discard(str(block["tool_use_id"]))
                has_result = True
            if block.get("type") not in THINKING_TYPES:
                after_last = number
    return cuts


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
