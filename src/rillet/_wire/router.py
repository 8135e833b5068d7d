"""Block events as gateways send them, to block events that are well-formed.

An index on the wire is only a label. On the way out, blocks are numbered from 0 without gaps,
each is opened before its deltas, and each delta goes to a block that can take it.
"""

from collections.abc import Callable

from .._json import Json, dump_json, well_formed
from .._types.events import NO_INDEX, Event, block_start, block_stop, delta_event
from .calls import CALL, GROWING_FIELD, STARTED_TWICE, CallFilter, WireBlock
from .errors import IncompleteResponse

# For each delta that we can fold: the kind of block that takes it, and its string field.
_DELTAS = {
    "text_delta": ("text", "text"),
    "citations_delta": ("text", None),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": (CALL, "partial_json"),
    "compaction_delta": ("compaction", None),
}
_DELTA_BY_FIELD = {field: delta for delta, (_, field) in _DELTAS.items() if field}


class BlockRouter:
    def __init__(self, emit: Callable[[Event], None], notice: Callable[[str, str], None]) -> None:
        self.blocks: list[WireBlock] = []
        self.message_started_again = False
        self._calls = CallFilter(emit, notice)
        self._notice = notice
        self._labelled: dict[int, WireBlock] = {}
        self._latest: dict[str, WireBlock] = {}

    def start(self, event: Json) -> None:
        label, start = _label(event), event.get("content_block")
        if start is None:  # its deltas will say what it is
            self._notice("empty_start", "A block's start named no block; its deltas decide.")
            self._labelled.pop(label, None)
            return
        if not (isinstance(start, dict) and isinstance(start.get("type"), str)):
            raise IncompleteResponse("a block has no type", dump_json(event))
        known = self._labelled.get(label)
        repeated = self._repeated(known, label, start)
        if repeated and not _may_be_another_call(repeated, start, repeated is known):
            self._notice("repeated_block_start", STARTED_TWICE)
            self._labelled[label] = repeated
            repeated.started_again = self.message_started_again
            if start != repeated.start and not (repeated.kind == CALL and repeated.first_piece):
                self._play_content(repeated, start, whole_input_too=True)
            return
        if label != len(self.blocks) and not repeated:
            self._notice("index", "Block indexes did not count up from 0; they were renumbered.")
        if known and label != NO_INDEX and known is not repeated:
            self._close(known)
        block = self._labelled[label] = self._open(start, event, repeated)
        self._play_content(block, start)

    def _repeated(self, known: WireBlock | None, label: int, start: Json) -> WireBlock | None:
        if known and known.is_repeated_by(start):
            return None if label == NO_INDEX and known.closed and not start.get("id") else known
        call = self._latest.get(CALL)
        if call and not call.closed and start.get("id") and call.is_repeated_by(start):
            return call
        return None

    def _open(
        self, start: Json, event: Json | None = None, may_continue: WireBlock | None = None
    ) -> WireBlock:
        if self.blocks and self.blocks[-1].implied:
            self._close(self.blocks[-1])
        block = WireBlock(len(self.blocks), start)
        if block.fragments is not None:
            start = self._calls.admit(block, may_continue)
        self.blocks.append(block)
        self._latest[block.kind] = block
        if block.kind == CALL:
            start = start if isinstance(start.get("input"), dict) else start | {"input": {}}
        elif block.kind in GROWING_FIELD:
            start = start | {block.kind: ""}
        self._calls.emit(block_start(block.index, start, event))
        return block

    def _play_content(self, block: WireBlock, start: Json, whole_input_too: bool = False) -> None:
        """What a start already holds goes out as a delta, so that every view shows it."""
        if block.kind not in GROWING_FIELD:
            return
        content = start.get("input" if block.kind == CALL else block.kind)
        if block.kind == CALL and not isinstance(content, str | None):
            stays_in_start = isinstance(content, dict) and not (content and whole_input_too)
            content = None if stays_in_start else dump_json(content).decode()
        if content:
            field = GROWING_FIELD[block.kind]
            self._send(block, {"delta": {"type": _DELTA_BY_FIELD[field], field: content}})

    def delta(self, event: Json) -> WireBlock | None:
        """Route a delta. Returns its block if the next delta like it may go straight there."""
        label, delta = _label(event), event.get("delta")
        if delta is None or delta == {}:
            return None
        if not isinstance(delta, dict):
            raise IncompleteResponse("a delta is not an object", dump_json(event))
        if not isinstance(delta.get("type"), str):
            implied = next((_DELTA_BY_FIELD[key] for key in delta if key in _DELTA_BY_FIELD), "")
            delta = delta | {"type": implied}
        kind, field = _DELTAS.get(delta["type"], (None, None))
        if field and delta.get(field) is None:
            delta = delta | {field: ""}
        block = self._block_for(label, kind)
        if block is None:
            if field and not delta[field]:
                return None
            block = self._open_for(label, kind, delta)
        elif block.closed:
            self._notice("late_delta", "A delta came after its block's stop; it was added to it.")
        self._send(block, event | {"delta": delta})
        watched = block.high_surrogate or block.started_again or not block.first_piece
        return None if watched or self._calls.repeats else block

    def _block_for(self, label: int, kind: str | None) -> WireBlock | None:
        labelled = self._labelled.get(label)
        if kind is None:
            return labelled or (self.blocks[-1] if self.blocks else None)
        latest = self._latest.get(kind)
        if label == NO_INDEX:
            self._notice("no_index", "A delta had no index; it went to the latest fitting block.")
            # Thinking that is signed is finished.
            return None if latest and latest.closed and latest.signed else latest
        if labelled and labelled.kind == kind:
            return labelled
        if latest and (not latest.closed or (kind == "thinking" and not latest.signed)):
            self._notice("stray_delta", "A delta's index named no block that could take it.")
            return latest
        return None

    def _open_for(self, label: int, kind: str | None, delta: Json) -> WireBlock:
        if kind in (CALL, None):
            # Delivering the rest would pass off an answer that lacks a call as whole.
            raise IncompleteResponse("a delta belongs to no block", dump_json(delta))
        self._notice("no_block_start", f"A delta came without a {kind} block; one was opened.")
        block = self._open({"type": kind} | ({"signature": ""} if kind == "thinking" else {}))
        block.implied = True
        if label not in self._labelled or self._labelled[label].implied:
            self._labelled[label] = block
        return block

    def _send(self, block: WireBlock, event: Json) -> None:
        delta = event["delta"]
        _, field = _DELTAS.get(delta["type"], (None, None))
        if field:
            if not isinstance(delta[field], str):
                raise IncompleteResponse(f"a delta's {field} is not a string")
            if field == "signature":
                block.signed = bool(delta[field])
            else:
                delta = delta | {field: self._whole_characters(block, delta[field])}
                if block.fragments is not None and delta[field]:
                    block.fragments.append(delta[field])
        self._calls.emit(delta_event(event | {"delta": delta}, block.index))

    def _whole_characters(self, block: WireBlock, piece: str) -> str:
        if piece:
            if block.started_again and piece == block.first_piece:
                raise IncompleteResponse("the message started over under the same id")
            block.started_again = False
            block.first_piece = block.first_piece or piece
        piece, block.high_surrogate = block.high_surrogate + piece, ""
        if "\ud800" <= piece[-1:] <= "\udbff":
            piece, block.high_surrogate = piece[:-1], piece[-1]
        return well_formed(piece)

    def stop(self, event: Json) -> None:
        label = _label(event)
        block = self.blocks[-1] if label == NO_INDEX and self.blocks else self._labelled.get(label)
        if block is None:
            self._notice("stray_stop", "A block that was never started was stopped; skipped.")
        elif event.get("incomplete") is True:
            was_last = block is self.blocks[-1]
            self.forget_from(block.index, withdrawn=was_last)
            if not was_last:
                raise IncompleteResponse("a block was withdrawn after later ones had begun")
        else:
            self._close(block, event)

    def forget_from(self, index: int, withdrawn: bool = False) -> None:
        if index < len(self.blocks):
            self._calls.forget(self.blocks[index:], withdrawn)
            del self.blocks[index:]
            self._labelled = {key: b for key, b in self._labelled.items() if b.index < index}
            self._latest = {block.kind: block for block in self.blocks}

    def _close(self, block: WireBlock, event: Json | None = None) -> None:
        if block.high_surrogate:
            field, block.high_surrogate = GROWING_FIELD[block.kind], ""
            self._send(block, {"delta": {"type": _DELTA_BY_FIELD[field], field: "\ufffd"}})
        if not block.closed:
            block.closed = True
            self._calls.emit(block_stop(block.index, event))

    def close_all(self) -> None:
        for block in self.blocks:
            self._close(block)
        self._calls.release()


def _may_be_another_call(call: WireBlock, start: Json, same_label: bool) -> bool:
    if call.fragments is None or not start.get("name"):
        return False
    return not same_label or call.input_may_be_whole


def _label(event: Json) -> int:
    label = event.get("index")
    if isinstance(label, str) and label.isdecimal() and len(label) < 10:
        return int(label)
    return label if isinstance(label, int) else NO_INDEX
