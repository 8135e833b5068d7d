"""A run's state: its history and how far each call has got. It is a fold of the run's events."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from msgspec import Raw

from .._client.arguments import InterruptedTurn, encode
from .._core.log import CallStarted, RequestSent
from .._core.spec import RequestBody, blocks_in, encoded
from .._json import Json, as_object, load_json, objects_in
from .._types.blocks import ToolUseBlock
from .._types.errors import UsageError
from .._types.events import Event, Note
from .._types.message import DISCARDED, Message, resumption_token, sendable

EFFECT_UNKNOWN = "It may or may not have had its effect."
INTERRUPTED = f"The tool was interrupted. {EFFECT_UNKNOWN}"
NOT_RUN = "The call was not run: the run ended first."
# A thread keeps these from the request that created it.
_CREATE_ONLY = frozenset({"system", "tools"})
_TOOL_CHANGE = re.compile(rb'"tool_(?:removal|addition)"')


class HistoryEdited(Note):
    """The history's turns from number `keep` on are replaced."""

    keep: int
    is_compaction: bool | None


class RequestChanged(Note):
    """In a journal: the fields that have been `changed` or `removed` since the last turn."""


class StartWithdrawn(Note):
    """In a journal: the run was left after a `tool_start`, but before the tool began."""


@dataclass
class Call:
    block: ToolUseBlock
    result: Json
    """Its block in the history, which is valid in every state."""
    state: Literal["pending", "started", "done"] = "pending"


class History:
    def __init__(self) -> None:
        self.turns: list[Raw] = []
        """Each as its JSON text, so that it is encoded once. Results join them at `turn_end`."""
        self.answer: Message | None = None
        """The current turn's message, once it is whole."""
        self.calls: dict[str, Call] = {}
        self.turns_ended = 0
        self.turn_has_ended = False
        self._messages: list[Json] | None = None
        self._length_at_turn_end = 0
        # The unfinished turn as it came. A resumption token needs it so, even if it ends in a
        # block, such as thinking, that the history may not end in.
        self._turn_so_far: list[Json] = []
        self._finishing: Message | None = None
        """The message whose turn the current call is to finish."""
        self._thread = _Thread()
        self._answers_calls = True
        self.asked_for_summary = False
        """Whether the current call has the API's own `compaction` field."""

    def begin(self, turns: list[Raw], answers_calls: bool) -> None:
        self._answers_calls = answers_calls
        self._replace(0, turns)

    @property
    def messages(self) -> list[Json]:
        """For the caller, who may change it. Only a run that hands it out pays for that."""
        if self._messages is None:
            self._messages = [*map(load_json, self.turns), *self._open_results()]
        return self._messages

    @messages.setter
    def messages(self, messages: list[Json]) -> None:
        self._messages = list(messages)

    def callers_edit(self) -> HistoryEdited | None:
        """What the caller has changed in `messages`, as an event."""
        if self._messages is None:
            return None
        now = [encode(turn) for turn in self._messages]
        if now == self.turns:
            return None
        keep = len([*takewhile(bool, map(operator.eq, now, self.turns))])
        return HistoryEdited({"keep": keep, "turns": [*map(load_json, now[keep:])]})

    def discard_callers_edit(self) -> None:
        if self._messages is not None:
            self._messages[:] = map(load_json, self.turns)

    def apply(self, event: Event) -> None:
        """Also tells the event what it refers to, which a stored one does not hold."""
        if isinstance(event, CallStarted):
            self._finishing = self._unfinished()
            self.answer, self.calls, self.turn_has_ended = None, {}, False
            self.asked_for_summary = "asks_for_summary" in event
        elif isinstance(event, RequestSent):
            self._thread.was_left = event.follow_up not in (None, "restart")
        elif isinstance(event, HistoryEdited):
            length = len(self.turns)
            self._replace(event.keep, [*map(encoded, event["turns"])])
            if event.is_compaction:  # a new question stays one
                self._length_at_turn_end += len(self.turns) - length
        elif isinstance(event, RequestChanged):
            self._thread.has_changed |= bool({*event["changed"], *event["removed"]} & _CREATE_ONLY)
        elif isinstance(event, StartWithdrawn):
            call = self.calls[event["tool_use_id"]]
            call.state, call.result["content"] = "pending", NOT_RUN
        elif event.type == "message_stop":
            self._add(event.message)
        elif event.type in ("tool_start", "tool_result"):
            call = self.calls[event["tool_use_id"]]
            vars(event)["call"] = call.block
            call.state = "started" if event.type == "tool_start" else "done"
            call.result["content"] = event.get("content", INTERRUPTED)
            if event.get("is_error") is False:
                call.result.pop("is_error", None)
        elif event.type == "turn_end":
            vars(event)["message"] = self.answer
            self.turns += map(encoded, self._open_results())
            self._length_at_turn_end = len(self.turns)
            self.turns_ended, self.turn_has_ended = self.turns_ended + 1, True

    def _replace(self, keep: int, turns: list[Raw]) -> None:
        self.turns[keep:] = turns
        if self._messages is not None:
            self._messages[keep:] = map(load_json, turns)
        self._thread.has_changed |= keep < self._thread.length

    def _open_results(self) -> list[Json]:
        """The turn that answers the current calls, until it has joined `turns`."""
        if self.turn_has_ended or not self.calls:
            return []
        return [{"role": "user", "content": [call.result for call in self.calls.values()]}]

    def _add(self, message: Message) -> None:
        self.answer, content = message, []
        if self.asked_for_summary and message.stop_reason == "compaction":
            self._take_servers_summary(message)
            return
        if message.stop_reason not in DISCARDED:
            is_resumed = self._finishing and resumption_token(self._finishing)
            begun = self._turn_so_far if is_resumed else self._closing_blocks()
            came = [block.to_param() for block in message.content if block.get("text") != ""]
            self._turn_so_far = begun + came
            if content := sendable(message.content, message.stop_reason):
                self._end_with({"role": "assistant", "content": begun + content})
        self._thread.replied(message, len(self.turns))
        for block in message.tool_calls if content and self._answers_calls else ():
            toolset = {"toolset_name": block.toolset_name} if block.toolset_name else {}
            result = {"type": "tool_result", "tool_use_id": block.id, **toolset}
            self.calls[block.id] = Call(block, result | {"content": NOT_RUN, "is_error": True})
        if not self.calls and message.stop_reason == "max_tokens":
            self._add_unfinished_text(message)
        if self._messages is not None:
            self._messages += self._open_results()

    def _add_unfinished_text(self, message: Message) -> None:
        """The server has left it out of the content, but it is part of the answer's text."""
        cut = objects_in(message.get("incomplete_content"))
        if (text := "".join(str(block.get("text") or "") for block in cut)).strip():
            begun = self._turn_so_far
            turn = {"role": "assistant", "content": [*begun, {"type": "text", "text": text}]}
            self._end_with(turn)
            self.messages[-1] = InterruptedTurn(turn, begun)

    def _take_servers_summary(self, message: Message) -> None:
        """It stands first, in place of all that was sent. One that is empty has failed."""
        blocks = [block.to_param() for block in message.content]
        if any(block.get("content") or block.get("encrypted_content") for block in blocks):
            self._replace(0, [encoded({"role": "assistant", "content": blocks})])

    def add_interrupted(self, shown: Message) -> None:
        """The run was closed, or has reached its budget, in the middle of an answer."""
        if shown.text.strip():
            begun = self._closing_blocks()
            turn = {"role": "assistant", "content": begun + sendable(shown.content, None)}
            self.messages[len(self.turns) - bool(begun) :] = [InterruptedTurn(turn, begun)]

    def _closing_blocks(self) -> list[Json]:
        """Those of a last assistant turn, which the next answer adds to."""
        last = as_object(load_json(self.turns[-1])) if self.turns else {}
        return blocks_in(last) if last.get("role") == "assistant" else []

    def _end_with(self, turn: Json) -> None:
        replaced = 1 if self._closing_blocks() else 0
        self.turns[len(self.turns) - replaced :] = [encoded(turn)]
        if self._messages is not None:
            self._messages[len(self._messages) - replaced :] = [load_json(self.turns[-1])]

    def withdrawn_tools(self) -> set[str]:
        turns = [turn for turn in self.turns if _TOOL_CHANGE.search(memoryview(turn))]
        last_change = {}
        for turn in map(load_json, turns):
            for change in tool_changes(as_object(turn)):
                tool = as_object(change.get("tool"))
                if tool.get("type") in ("tool_reference", "tool_definition"):
                    name = as_object(tool.get("definition", tool)).get("name")
                    last_change[str(name)] = change.get("type")
        return {name for name, change in last_change.items() if change == "tool_removal"}

    @property
    def has_new_question(self) -> bool:
        """Whether the caller has added to the history since the turn ended."""
        return len(self.turns) > self._length_at_turn_end and not self._closing_blocks()

    @property
    def unanswered_calls(self) -> list[str]:
        blocks = self._closing_blocks()
        return [str(block.get("id")) for block in blocks if block.get("type") == "tool_use"]

    def _unfinished(self) -> Message | None:
        return None if self.calls or self.has_new_question else self.answer

    def next_request(self, body: RequestBody) -> tuple[RequestBody, RequestBody | None]:
        """`body` as it must be sent, and its short form if a thread holds the earlier turns."""
        if not self._answers_calls:
            return body, None
        body = for_summary(body) if body.get("compaction") else body
        unfinished = self._unfinished() if self.answer else self._finishing
        if unfinished and (token := resumption_token(unfinished)):
            turn = {"role": "assistant", "content": self._turn_so_far}
            replaced = 1 if self._closing_blocks() else 0
            body = body.with_turns([turn] if self._turn_so_far else [], replacing=replaced)
            body = body.changed({"resumption": {"type": "enabled", "token": token}})
        elif unfinished and unfinished.stop_reason == "pause_turn":
            is_enabled = body.get_object("resumption").get("type") == "enabled"
            body = body.changed({"resumption": {"type": "disabled"}}) if is_enabled else body
        return self._thread.requests(body, self.turns)


def for_summary(body: RequestBody) -> RequestBody:
    """Without what shapes an answer, and would spoil a summary or be refused beside one."""
    without = ["stop_sequences", "output_format"]
    if body.get_object("tool_choice").get("type") in ("any", "tool"):
        without.append("tool_choice")
    if body.get("compaction"):
        without.append("context_management")
    config = body.get_object("output_config")
    if config.pop("format", None):
        body = body.changed({"output_config": config})
        without += [] if config else ["output_config"]
    return body.changed(without=without)


def tool_changes(turn: Json) -> Iterator[Json]:
    """A compaction block holds those of the system messages that it replaces."""
    for block in blocks_in(turn):
        if turn.get("role") == "system":
            yield block
        elif turn.get("role") == "assistant" and block.get("type") == "compaction":
            yield from objects_in(block.get("tool_changes"))


class _Thread:
    """A conversation that the server holds. A request continues it from the last reply's id, and
    sends only the turns that the server lacks."""

    def __init__(self) -> None:
        self.length = 0
        """How many turns the server holds."""
        self.has_changed = False
        self.was_left = False
        """Whether the last request went on from a cut, with turns that the history lacks."""
        self._last_id: str | None = None
        self._is_current = False
        self._created_with: list[object] | None = None

    def requests(
        self, body: RequestBody, turns: list[Raw]
    ) -> tuple[RequestBody, RequestBody | None]:
        if not (thread := body.get_object("thread")):
            return body, None
        has_whole_history = thread.get("type") != "continue"
        create_only = [body.get(name) or None for name in _CREATE_ONLY]
        is_unchanged = not self.has_changed and self._created_with in (None, create_only)
        self._created_with = create_only
        going_on = {"type": "continue", "previous_message_id": self._last_id}
        short = RequestBody({**body.fields, "messages": turns[self.length :]})
        short = short.changed({"thread": going_on}, without=_CREATE_ONLY)
        if has_whole_history:
            return body, short if self._is_current and is_unchanged else None
        if self._last_id and not is_unchanged:
            raise UsageError(
                "The server holds this thread, so its system prompt, tools and earlier messages "
                'cannot change. Send the whole history with thread={"type": "create"}.'
            )
        return short if self._last_id else body.changed(without=_CREATE_ONLY), None

    def replied(self, message: Message, length: int) -> None:
        # The server stores no turn that a fallback model wrote, and a discarded one must not stay.
        is_fallback = any(block.type == "fallback" for block in message.content)
        is_stored = not (is_fallback or message.stop_reason in DISCARDED)
        self._is_current = is_stored and not self.was_left
        if is_stored:
            last_reply = message.attempts[-1].message_id if message.attempts else None
            self._last_id, self.length = last_reply or message.get("id"), length
            self.has_changed = False
