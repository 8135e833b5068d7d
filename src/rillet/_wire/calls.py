"""Each client call once, under an id of its own.

A start with an earlier call's id and name may be that call again, the rest of it, or another
call. Only its input can tell, so it and all that follows it are held back until the response
ends. No reader is then given anything that would have to be taken back.
"""

import os
from collections.abc import Callable
from functools import cached_property

from .._json import Json, dump_json
from .._types.blocks import takes_input
from .._types.events import (
    BlockStartEvent,
    BlockStopEvent,
    DeltaEvent,
    Event,
    InputJsonDelta,
    PlainDeltaEvent,
    block_start,
    rewind,
    with_index,
)
from .._types.record import wire_of
from .._types.tool_input import parse_tool_input
from .errors import IncompleteResponse

CALL = "call"
GROWING_FIELD = {"text": "text", "thinking": "thinking", CALL: "partial_json"}
STARTED_TWICE = "A block was started twice; read as one block."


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
        self.rest: list[str] = []
        """The input of later blocks that turned out to carry more of this call."""
        self.original: WireBlock | None = None
        """Of a possible repeat, the first call with this id and name."""
        self.continues: WireBlock | None = None
        """The call whose start this may merely repeat."""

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

    @cached_property
    def was_whole(self) -> bool:
        """Whether its own input parses. Only for a response that has ended."""
        return bool(self.input_text) and parse_tool_input(self.input_text).input is not None

    def meaning(self) -> bytes:
        """The same for two calls with the same input, however it is spelled."""
        parsed = parse_tool_input([self.input_text, *self.rest])
        return dump_json(parsed.raw_input if parsed.input is None else parsed.input, sort_keys=True)


BlockEvent = BlockStartEvent | PlainDeltaEvent | DeltaEvent | BlockStopEvent


class CallFilter:
    """Stands between the router and its output."""

    def __init__(self, emit: Callable[[Event], None], notice: Callable[[str, str], None]) -> None:
        self.repeats: dict[int, WireBlock] = {}
        """The possible repeats, by index. While there are any, events are held."""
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
        has_id = isinstance(call_id, str) and bool(call_id.strip())
        namesakes = self._calls.setdefault(str(call_id), {}) if has_id else {}
        if earlier := may_continue or namesakes.get(name):
            block.original, block.continues = earlier.original or earlier, may_continue
            self.repeats[block.index] = block
            return start
        namesakes[name] = block
        return start if has_id and len(namesakes) == 1 else self._with_new_id(start)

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
        first = next(iter(self.repeats), None)
        dropped = self._merge_rests() | self._duplicates()
        held = [event for event in self._held if event.index not in dropped]
        held.sort(key=lambda event: (event.index, event.type == "content_block_stop"))
        new_index: dict[int, int] = {}
        for event in held:
            if isinstance(event, BlockStartEvent) and first is not None:
                new_index[event.index] = first + len(new_index)
                if event.index in self.repeats:
                    start = self._with_new_id(event["content_block"])
                    event = block_start(event.index, start, wire_of(event))
            self._emit(with_index(event, new_index.get(event.index, event.index)))
        self.repeats, self._held = {}, []

    def _merge_rests(self) -> set[int]:
        """Join to its call each block that only carries more input. Returns their indexes."""
        merged: dict[int, WireBlock] = {}
        for index, block in list(self.repeats.items()):
            if block.continues is None:
                continue
            call = merged.get(block.continues.index, block.continues)
            if not (call.was_whole and block.input_text.strip()):
                self._notice("repeated_block_start", STARTED_TWICE)
                merged[index] = call
                del self.repeats[index]
                if text := block.input_text:
                    call.rest.append(text)
                    self._held.append(PlainDeltaEvent(InputJsonDelta(text), call.index))
        return set(merged)

    def _duplicates(self) -> set[int]:
        """The indexes of the repeats that say what an earlier call has said."""
        originals = {block.original for block in self.repeats.values()}
        seen: set[object] = {(call, call.meaning()) for call in originals if call}
        duplicates = set()
        for block in self.repeats.values():
            if (identity := (block.original, block.meaning())) in seen:
                self._notice("repeated_call", "A tool call came twice; it counts once.")
                duplicates.add(block.index)
            seen.add(identity)
        return duplicates
