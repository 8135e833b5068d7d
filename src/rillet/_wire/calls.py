"""Each client call once, under an id of its own.

A start with an earlier call's id and name may be that call again, the rest of it, or another
call. Only its input can tell, so it and all that follows it are held back until the response
ends. No reader is then given anything that would have to be taken back.
"""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from .._json import Json, dump_json
from .._types.blocks import takes_input
from .._types.events import (
    BlockStartEvent,
    BlockStopEvent,
    DeltaEvent,
    Event,
    InputJsonDelta,
    PlainDeltaEvent,
    rewind,
    with_index,
)
from .._types.record import wire_of
from .._types.tool_input import parse_tool_input
from .errors import IncompleteResponse

CALL = "call"
GROWING_FIELD = {"text": "text", "thinking": "thinking", CALL: "partial_json"}


class WireBlock:
    def __init__(self, index: int, start: Json) -> None:
        self.index = index
        self.start = start
        self.kind: str = CALL if takes_input(start) else start["type"]
        self.closed = False
        self.implied = False  # opened by us, for a delta that had no block
        self.signed = bool(start.get("signature"))
        self.high_surrogate = ""
        self.first_piece = ""
        self.started_again = False
        self.fragments: list[str] | None = [] if start["type"] == "tool_use" else None
        """A client call's input so far, to tell a repeat of it from another call."""

    def is_repeated_by(self, start: Json) -> bool:
        if self.closed and self.signed:  # more thinking would void the signature
            return False
        if self.kind not in GROWING_FIELD:
            return start == self.start
        return bool(
            start["type"] == self.start["type"]
            and start.get("id") == self.start.get("id")
            and start.get("name") in (None, "", self.start.get("name"))
        )

    @property
    def input_text(self) -> str:
        whole = self.start.get("input")
        return "".join(self.fragments or ()) or (dump_json(whole).decode() if whole else "")

    @property
    def input_may_be_whole(self) -> bool:
        """A cheap test, as some gateways start the block again before each fragment."""
        if self.fragments:
            return self.fragments[-1].rstrip()[-1:] in ("}", "")
        return bool(self.start.get("input"))


BlockEvent = BlockStartEvent | PlainDeltaEvent | DeltaEvent | BlockStopEvent


class _PossibleRepeat(NamedTuple):
    block: WireBlock
    original: WireBlock
    """The first call with this id and name."""
    may_continue: WireBlock | None
    """The call whose start this may merely repeat."""


class CallFilter:
    """Stands between the router and its output."""

    def __init__(self, emit: Callable[[Event], None], notice: Callable[[str, str], None]) -> None:
        self.repeats: dict[int, _PossibleRepeat] = {}
        """By index. While there are any, events are held."""
        self._emit = emit
        self._notice = notice
        self._held: list[BlockEvent] = []
        self._calls: dict[str, dict[str, WireBlock]] = {}  # by id, then by name

    def emit(self, event: BlockEvent) -> None:
        (self._held.append if self.repeats else self._emit)(event)

    def admit(self, block: WireBlock, may_continue: WireBlock | None) -> Json:
        """Take note of a new client call. Returns its start, with a usable id."""
        start = block.start
        call_id, name = start.get("id"), start.get("name")
        if not (name and isinstance(name, str)):
            raise IncompleteResponse("a tool call has no name", dump_json(start))
        namesakes = self._calls.setdefault(call_id, {}) if _is_id(call_id) else {}
        if may_continue and may_continue.index in self.repeats:
            original: WireBlock | None = self.repeats[may_continue.index].original
        else:
            original = may_continue or namesakes.get(name)
        if original:
            self.repeats[block.index] = _PossibleRepeat(block, original, may_continue)
            return start
        namesakes[name] = block
        return start if _is_id(call_id) and len(namesakes) == 1 else self._with_new_id(start)

    def _with_new_id(self, start: Json) -> Json:
        self._notice("call_id", "A tool call had no id of its own; it was given one.")
        # Random, as the API refuses an id that any other turn of the conversation has used.
        return start | {"id": f"toolu_{os.urandom(12).hex()}"}

    def forget(self, blocks: list[WireBlock], withdrawn: bool) -> None:
        """`blocks` are the last ones."""
        index = blocks[0].index
        if index < next(iter(self.repeats), index + 1):
            self._emit(rewind(index, withdrawn))
        for block in blocks:
            call_id, name = block.start.get("id"), block.start.get("name")
            if block.fragments is not None and not self.repeats.pop(block.index, None):
                self._calls.get(str(call_id), {}).pop(str(name), None)
        self._held = [event for event in self._held if event.index < index]
        if not self.repeats:
            self.release()

    def release(self) -> None:
        """Decide what each possible repeat is, and pass on what was held."""
        rests = self._rests()
        dropped = {part.index for parts in rests.values() for part in parts}
        dropped |= self._duplicates(rests, dropped)
        held = [event for event in self._held if event.index not in dropped]
        for index, parts in rests.items():
            if index not in dropped and (text := _input_of(parts)):
                held.append(PlainDeltaEvent(InputJsonDelta(text), index))
        held.sort(key=lambda event: (event.index, event.type == "content_block_stop"))
        first = next(iter(self.repeats), None)
        new_index: dict[int, int] = {}
        for event in held:
            if isinstance(event, BlockStartEvent) and first is not None:
                new_index[event.index] = first + len(new_index)
                if event.index in self.repeats:
                    wire = wire_of(event)
                    start = self._with_new_id(wire["content_block"])
                    event = BlockStartEvent(wire | {"content_block": start})
            self._emit(with_index(event, new_index.get(event.index, event.index)))
        self.repeats, self._held = {}, []

    def _rests(self) -> dict[int, list[WireBlock]]:
        """For a call's index, the later blocks that only carry more of its input."""
        rests: dict[int, list[WireBlock]] = {}
        belongs_to: dict[int, WireBlock] = {}
        is_whole: dict[int, bool] = {}
        for block, _, earlier in self.repeats.values():
            if earlier is None:
                continue
            call = belongs_to.get(earlier.index, earlier)
            if call.index not in is_whole:
                text = call.input_text
                is_whole[call.index] = bool(text) and parse_tool_input(text).input is not None
            if not (is_whole[call.index] and block.input_text.strip()):
                self._notice(
                    "repeated_block_start", "A block was started twice; read as one block."
                )
                belongs_to[block.index] = call
                rests.setdefault(call.index, []).append(block)
        return rests

    def _duplicates(self, rests: dict[int, list[WireBlock]], merged: set[int]) -> set[int]:
        def meaning(call: WireBlock) -> bytes:
            parsed = parse_tool_input(_input_of([call, *rests.get(call.index, ())]))
            value = parsed.raw_input if parsed.input is None else parsed.input
            return dump_json(value, sort_keys=True)

        inputs: dict[int, set[bytes]] = {}
        duplicates = set()
        for block, original, _ in self.repeats.values():
            if block.index in merged:
                continue
            if original.index not in inputs:
                inputs[original.index] = {meaning(original)}
            if (given := meaning(block)) in inputs[original.index]:
                self._notice("repeated_call", "A tool call came twice; it counts once.")
                duplicates.add(block.index)
            inputs[original.index].add(given)
        return duplicates


def _is_id(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())


def _input_of(parts: list[WireBlock]) -> str:
    return "".join(part.input_text for part in parts)
