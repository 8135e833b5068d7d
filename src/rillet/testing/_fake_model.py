"""What the fake model says when it is asked for an answer again, or to go on from a cut."""

import copy
import re
from typing import NamedTuple

from .._json import Json, as_object, dump_json
from ._script import Part, Reply, ToolCall
from ._validation import blocks_of

_ANCHOR = re.compile(r"<anchor>(.*)</anchor>", re.DOTALL)
_ASKS_FOR_CALLS = "was cut off"


class _FollowUp(NamedTuple):
    """A request to go on."""

    question: bytes
    """The messages of the request whose answer was cut."""
    said: str
    anchor: str = ""
    wants_calls: bool = False


class FakeModel:
    def __init__(self) -> None:
        # Only replies that are scripted to change are followed from one request to the next.
        self._unfinished: dict[bytes, Reply] = {}
        self._disobeyed: set[bytes] = set()

    def unsettled_reply(self, request: Json) -> Reply | None:
        """The reply that `request` asks for again, if the model disobeyed when it last did."""
        question = self._question(request) if self._disobeyed else b""
        return self._unfinished[question] if question in self._disobeyed else None

    def answer(self, reply: Reply, request: Json, will_be_cut: bool) -> Reply:
        question, follow_up = self._question(request), _follow_up(request)
        goes_on = follow_up is not None and follow_up.question == question
        self._disobeyed.discard(question)
        if earlier := self._unfinished.pop(question, None):
            reply = earlier if goes_on else earlier.on_restart or earlier
        if will_be_cut and (earlier or reply.on_continue or reply.on_restart):
            self._unfinished[question] = reply
        rest = _rest(list(reply.content), follow_up) if follow_up else None
        if follow_up is None or rest is None:
            return reply
        text, later = rest
        if goes_on and (wayward := reply.on_continue):
            self._unfinished[question] = reply
            self._disobeyed.add(question)
            return wayward if isinstance(wayward, Reply) else wayward(follow_up.anchor, text)
        obedient, text = copy.copy(reply), follow_up.anchor + text
        obedient.content = (*[text] * bool(text), *later)
        return obedient

    def _question(self, request: Json) -> bytes:
        follow_up = _follow_up(request)
        if follow_up and follow_up.question in self._unfinished:
            return follow_up.question
        return dump_json(request["messages"])


def _follow_up(request: Json) -> _FollowUp | None:
    if not request["messages"]:  # a thread goes on with a paused turn
        return None
    *earlier, last = map(as_object, request["messages"])
    if last["role"] == "assistant":
        return _FollowUp(dump_json(earlier), _text_of(last))
    if not (earlier and earlier[-1]["role"] == "assistant"):
        return None
    question, said, asked = dump_json(earlier[:-1]), _text_of(earlier[-1]), _text_of(last)
    if anchor := _ANCHOR.search(asked):
        return _FollowUp(question, said, anchor[1])
    return _FollowUp(question, said, wants_calls=True) if _ASKS_FOR_CALLS in asked else None


def _rest(parts: list[Part], follow_up: _FollowUp) -> tuple[str, list[Part]] | None:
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
    return "".join(str(block.get("text", "")) for block in blocks_of(message))
