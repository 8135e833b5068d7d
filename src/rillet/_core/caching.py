"""Marking a request for the prompt cache, as it is sent.

The marks are never part of a history, so each request of a run begins with the one before it.
"""

import msgspec

from .._json import Json, as_object, load_json, objects_in
from .._types.blocks import THINKING_TYPES
from .spec import CACHE_MARK, CallSpec, Endpoint, RequestBody, blocks_in, encoded

AUTO = "auto"
"""As a request's `cache_control`, it leaves the marks to rillet."""

_MARK = {"type": "ephemeral"}
# How many blocks the server searches, from a mark backward, for what an earlier request wrote.
_LOOK_BACK = 20
_ADDED_TURNS: dict[str | None, int] = {"anchor": 2, "calls": 2, "prefill": 1}


def wants_marks(spec: CallSpec) -> bool:
    return not spec.is_relayed and spec.body.get("cache_control") == AUTO


def unless_marked(spec: CallSpec) -> CallSpec:
    """`spec`, which does not ask for marks if it has any of its own."""
    if not (wants_marks(spec) and _has_own_mark(spec.body)):
        return spec
    short = spec.thread_body and without_request_for_marks(spec.thread_body)
    return msgspec.structs.replace(
        spec, body=without_request_for_marks(spec.body), thread_body=short
    )


def without_request_for_marks(body: RequestBody) -> RequestBody:
    return body.changed(without=["cache_control"]) if body.get("cache_control") == AUTO else body


def _has_own_mark(body: RequestBody) -> bool:
    if not CACHE_MARK.search(body.encode()):  # which spares parsing the history
        return False
    turns = (load_json(turn) for turn in body.encoded_turns if CACHE_MARK.search(memoryview(turn)))
    blocks = [block for turn in turns for block in blocks_in(turn)]
    blocks += [inner for block in blocks for inner in objects_in(block.get("content"))]
    blocks += objects_in(body.get("system")) + objects_in(body.get("tools"))
    return any(block.get("cache_control") for block in blocks)


def marked(spec: CallSpec, endpoint: Endpoint) -> CallSpec:
    """With its marks where `endpoint` takes them, and where the next request can use them."""
    body, is_ours = spec.body, wants_marks(spec)
    if not spec.is_relayed and "cache_control" in body.fields and body.get("cache_control") is None:
        return spec.with_body(body.changed(without=["cache_control"]))  # some refuse even a null
    mark = _MARK if is_ours else body.get_object("cache_control")
    if not mark:
        return spec
    # A top-level mark stands for the last block, and no later request will end in turns of ours.
    added = _ADDED_TURNS.get(spec.follow_up, 0)
    end = len(body.encoded_turns) - added
    # Without a second mark, a run with wide turns would pay for every write and never read.
    last_end = _out_of_reach(body, end) if is_ours or spec.is_turn_of_run else -1
    if last_end >= 0 and (is_ours or not _has_own_mark(body)):
        body = _with_mark(body, last_end, mark)
    if added or (is_ours and not endpoint.takes_top_level_mark):
        body = _with_mark(body.changed(without=["cache_control"]), end - 1, mark)
    elif is_ours:
        body = body.changed({"cache_control": mark})
    return spec if body is spec.body else spec.with_body(body)


def _out_of_reach(body: RequestBody, end: int) -> int:
    """The turn with which the last request ended, if a mark at `end` is too far from it; or -1."""
    distance, has_passed_answer = 0, False
    for position in reversed(range(end)):
        turn = load_json(body.encoded_turns[position])
        is_answer = as_object(turn).get("role") == "assistant"
        if has_passed_answer and not is_answer:
            return position if distance >= _LOOK_BACK else -1
        distance += len(blocks_in(turn))
        has_passed_answer |= is_answer
    return -1


def _with_mark(body: RequestBody, position: int, mark: Json) -> RequestBody:
    """On the last block that can take one, of the turn at `position`."""
    turns = [*body.encoded_turns]
    turn = load_json(turns[position]) if position >= 0 else {}
    blocks = blocks_in(turn)
    last = next((b for b in reversed(blocks) if b.get("type") not in (None, *THINKING_TYPES)), None)
    if last is None or last.get("cache_control"):
        return body
    last["cache_control"] = mark
    turns[position] = encoded(turn | {"content": blocks})
    return RequestBody({**body.fields, "messages": turns})
