"""The API's rules on thinking that comes back, which depend on what the server has sent."""

import re
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

from .._json import Json, as_object, dump_json
from .._types.blocks import THINKING_TYPES
from ._validation import Turn, turns_of

# On these models a signature also covers `system`, `tools` and all the content before it.
_BINDING_MODELS = re.compile(r"claude-((fable|mythos)-5-[12]|\w+-5-5)\b")


class _Thought(NamedTuple):
    position: int
    signature: str
    text: str
    before: bytes
    """A digest of all that comes before it, but for other thinking."""
    last_signature: str | None
    """Of the thinking before it."""


class SentThinking:
    """Thinking that this server has never seen is taken on trust, as long as it is signed."""

    def __init__(self) -> None:
        self.takes_unsigned = False
        """Set once the server has played one of those that never sign."""
        self._known: dict[str, list[_Thought]] = {}
        self._called_without_thinking: set[str] = set()

    def remember(self, request: Json, reply: list[Json]) -> None:
        turns = [*turns_of(request), Turn(len(request["messages"]), "assistant", reply)]
        for thought in _thoughts(request, turns):
            self.takes_unsigned |= not thought.signature
            if thought not in self._known.setdefault(thought.signature, []):
                self._known[thought.signature].append(thought)
        if reply and reply[0].get("type") not in THINKING_TYPES:
            self._called_without_thinking.update(str(block.get("id")) for block in reply)

    def validation_error(self, request: Json) -> str | None:
        turns = turns_of(request)
        binds = bool(_BINDING_MODELS.search(str(request.get("model"))))
        for thought in _thoughts(request, turns):
            if problem := self._problem(thought, binds):
                return f"messages.{thought.position}: {problem}"
        if as_object(request.get("thinking")).get("type") == "enabled":
            turn = _turn_being_continued(turns)
            if turn and self._lost_its_thinking(turn):
                return f"messages.{turn.position}: a turn that goes on must start with thinking"
        return None

    def _problem(self, thought: _Thought, binds: bool) -> str | None:
        if not thought.signature:
            return None if self.takes_unsigned else "a thinking block must have its signature"
        if thought.signature not in self._known:
            return None
        same = [sent for sent in self._known[thought.signature] if sent.text == thought.text]
        if not same:
            return "thinking blocks cannot be modified"
        if binds and all(sent.before != thought.before for sent in same):
            return "a thinking block is bound to a different conversation"
        if thought.last_signature and all(
            sent.last_signature not in (None, thought.last_signature) for sent in same
        ):
            return "thinking blocks cannot be reordered, or left out in the middle"
        return None

    def _lost_its_thinking(self, turn: Turn) -> bool:
        """A script that does not think is not held against the program under test."""
        return turn.blocks[0].get("type") not in THINKING_TYPES and any(
            block.get("type") == "tool_use" and block["id"] not in self._called_without_thinking
            for block in turn.blocks
        )


def _turn_being_continued(turns: list[Turn]) -> Turn | None:
    """The first assistant turn since the user last sent anything but results."""
    first = None
    for turn in turns:
        if turn.role == "assistant":
            first = first or turn
        elif turn.role == "user" and turn.blocks[0].get("type") != "tool_result":
            first = None
    return first


def _thoughts(request: Json, turns: list[Turn]) -> Iterator[_Thought]:
    before = sha256(_essence([request.get("system"), request.get("tools")]))
    last_signature = None
    for turn in turns:
        for block in turn.blocks:
            if block.get("type") in THINKING_TYPES:
                signature = str(block.get("signature") or block.get("data") or "")
                text = str(block.get("thinking") or "")
                yield _Thought(turn.position, signature, text, before.digest(), last_signature)
                last_signature = signature
            elif block.get("text") != "":  # empty text cannot come back
                # A call is known by its id, since input that does not parse goes back empty.
                before.update(_essence([turn.role, block.get("id") or block]))


def _essence(value: object) -> bytes:
    return dump_json(_significant(value), sort_keys=True)


def _significant(value: object) -> object:
    if isinstance(value, list):
        return list(map(_significant, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _significant(item)
        for key, item in value.items()
        if key != "cache_control" and item not in (None, [])
    }
