"""Shortening a run's history: the model writes a summary, which replaces the older turns."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

from msgspec import Raw

from .._core.call import create_message
from .._core.continuation import thinking_budget
from .._core.effects import may_cause_effects
from .._core.log import AttemptEnded, Log, RequestSent, SideAttempt, unreported_attempt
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


class _NoSummary(Exception):
    pass


class Compaction:
    """One try at shortening `turns`. `spec` is the run's request, and `log` its log."""

    def __init__(self, turns: list[Raw], spec: CallSpec, log: Log, compact_at: int) -> None:
        self._turns, self._spec, self._log = [*turns], spec, log
        self._start = next((at + 1 for at, turn in enumerate(turns) if _role(turn) == "user"), 0)
        *before, total = accumulate(map(estimated_tokens, turns), initial=0)
        self._size = min(compact_at, max(total, all_input(log.latest_input())))
        self._cuts = [cut for cut in _safe_cuts(turns) if cut > self._start]
        """Where a summary may end. The turns after the last of these are kept."""
        room = min(compact_at, total) // _KEPT_SHARE
        while len(self._cuts) > 1 and total - before[self._cuts[-2]] <= room:
            self._cuts.pop()

    @property
    def is_possible(self) -> bool:
        return bool(self._cuts)

    def run(self, new_context: Callable[[], CallContext]) -> Flow[str | None]:
        """Returns why the history has stayed as it was, if it has."""
        self._new_context = new_context
        try:
            summary = yield from self._summarise()
        except (_NoSummary, APIError) as error:
            why = f"No summary of the history could be had: {getattr(error, 'cause', error)}"
            notice = {"type": "notice", "kind": COMPACTION_FAILED, "message": why}
            self._log.append(NoticeEvent(notice))
            return why
        end = self._cuts[-1]
        turns = self._after(summary, end, len(self._turns))
        edit = HistoryEdited({"keep": self._start, "turns": turns, "is_compaction": True})
        event = {"type": "compaction", "summary": summary, "replaced": end - self._start}
        self._log.extend([edit, CompactionEvent(event)])  # so that they are stored together
        return None

    def _summarise(self) -> Flow[str]:
        """Turns that do not fit into one request go piece by piece, each after the last summary."""
        summary, done, cuts = "", self._start, self._cuts
        while cuts:
            # At first the turns are as they were sent, so they are read from the cache.
            turns = self._turns[: self._start if summary else cuts[-1]]
            turns += map(encoded, self._after(summary, done, cuts[-1]) if summary else ())
            try:
                summary, done = (yield from self._summary_of(turns)), cuts[-1]
                cuts = [cut for cut in self._cuts if cut > done]
            except (ContextOverflowError, ContentTooLargeError):
                if not (cuts := cuts[: len(cuts) // 2]):
                    raise
        return summary

    def _summary_of(self, turns: list[Raw]) -> Flow[str]:
        body = for_summary(self._spec.body).changed(without=_NOT_FOR_A_SUMMARY)
        length = min(self._size // _SUMMARY_SHARE, _MOST_SUMMARY_TOKENS)
        ask = encoded({"role": "user", "content": _ASK.format(words=max(length // 3, 50))})
        most = max(body.get("max_tokens"), length + thinking_budget(body))
        body = RequestBody({**body.fields, "messages": [*turns, ask]}).changed({"max_tokens": most})
        # Forbidding calls loses the cache, so the model is first only asked to make none.
        without_calls = body.changed({"tool_choice": {"type": "none"}} if body.get("tools") else {})
        message = yield from self._send(without_calls if may_cause_effects(body) else body)
        if message.tool_calls or message.stop_reason == "pause_turn":
            message = yield from self._send(without_calls)
        if message.stop_reason != "end_turn" or message.tool_calls:
            raise _NoSummary(f"It stopped for {message.stop_reason}.")
        if not message.text.strip():
            raise _NoSummary("The model wrote none.")
        return message.text.strip()

    def _send(self, body: RequestBody) -> Flow[Message]:
        context = self._new_context()
        side = context.log
        side.earlier_attempts, side.mends = self._log.all_attempts, [*self._log.mends]
        side.observers.append(partial(_report, self._log))
        spec = self._spec.with_body(body, max_answer_tokens=None, may_shorten=True)
        return create_message(spec, context)

    def _after(self, summary: str, start: int, end: int) -> list[Json]:
        """What follows the first message, if `summary` stands for the turns before `start`."""
        standing = [kept for turn in self._turns[self._start : start] for kept in _standing(turn)]
        later = [load_json(turn) for turn in self._turns[start:end]]
        # A signature may cover all that came before. Models that take thinking of the type
        # "enabled" sign no such thing, and want a turn in progress to keep its thinking.
        if self._spec.body.get_object("thinking").get("type") != "enabled":
            later = [turn for turn in map(_without_thinking, later) if blocks_in(turn)]
        said = {"role": "assistant", "content": [{"type": "text", "text": _INTRODUCTION + summary}]}
        needs_question = not later or later[0].get("role") != "user"
        return [*standing, said, *([_GO_ON] if needs_question else []), *later]


def _report(log: Log, event: Event) -> None:
    """Tell the run's `log` what a summary costs, why it waits, and what had to be mended."""
    if isinstance(event, RequestSent):
        attempt = unreported_attempt(event, log.latest_input(), {})
        log.append(SideAttempt({"attempt": attempt.to_dict()}))
    elif isinstance(event, AttemptEnded):
        log.append(SideAttempt({"attempt": event["attempt"]}))
    elif event.type == "retry" or (event.type == "notice" and "mend" in event):
        log.append(event)


def _role(turn: Raw) -> object:
    return as_object(load_json(turn)).get("role")


def _safe_cuts(turns: list[Raw]) -> list[int]:
    """The positions from which on the turns refer to no call before them, in ascending order."""
    cuts, needed = [], set[str]()
    for position in reversed(range(len(turns))):
        turn = as_object(load_json(turns[position]))
        for block in reversed(blocks_in(turn)):
            needed.discard(str(block.get("id")))
            calls = block.get("tool_use_id"), as_object(block.get("caller")).get("tool_id")
            needed.update(str(call) for call in calls if call)
        if not needed and turn.get("role") != "system":
            cuts.append(position)
    return cuts[::-1]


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
