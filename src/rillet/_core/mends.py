"""Changing a request that the server has refused, so that it can be sent again.

A request first goes as it came. A mend is plain data, carried by the `notice` that reports it, and
applies to every later request of the run on the same route.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .._json import Json, as_object, dump_json
from .._types.blocks import THINKING_TYPES
from .._types.errors import APIStatusError, ContextOverflowError, Error
from .._types.events import NoticeEvent
from .caching import without_request_for_marks
from .spec import CallSpec, RequestBody, blocks_in

_LEAST_THINKING_BUDGET = 1024
_POSITION = re.compile(r"messages[.\[](\d+)(?:\]?\.content[.\[](\d+))?")
_NOT_IN_AN_ID = re.compile(r"[^a-zA-Z0-9_-]")


def _without_thinking(spec: CallSpec, mend: Json) -> RequestBody:
    refused, turns = set(mend["blocks"]), []
    for turn in spec.body.get("messages"):
        blocks = blocks_in(turn)
        kept = [block for block in blocks if _digest_of_thinking(block) not in refused]
        if len(kept) == len(blocks):
            turns.append(turn)
        elif kept:
            turns.append(turn | {"content": kept})
    return with_valid_thinking(spec.body.changed({"messages": turns}))


def _digest_of_thinking(block: Json) -> str | None:
    if block.get("type") not in THINKING_TYPES:
        return None
    content = [block.get(name) for name in ("signature", "data", "thinking")]
    return hashlib.sha256(dump_json(content)).hexdigest()[:16]


def _refused_thinking(body: RequestBody, said: str) -> list[str]:
    """The block that the refusal names and all later thinking; all of it, if it names none."""
    named = _POSITION.search(said)
    first = (int(named[1]), int(named[2] or 0)) if named else (0, 0)
    found = {
        (number, index): digest
        for number, turn in enumerate(body.get("messages"))
        for index, block in enumerate(blocks_in(turn))
        if (digest := _digest_of_thinking(block))
    }
    return [digest for place, digest in found.items() if place >= first] or [*found.values()]


def _with_other_thinking(spec: CallSpec, mend: Json) -> RequestBody:
    thinking, most = spec.body.get_object("thinking"), spec.body.get("max_tokens")
    rest = {key: value for key, value in thinking.items() if key == "display"}
    forces_call = spec.body.get_object("tool_choice").get("type") in ("any", "tool")
    has_room = isinstance(most, int) and most > _LEAST_THINKING_BUDGET
    if thinking.get("type") in ("enabled", "between_tools"):
        return spec.body.changed({"thinking": {"type": "adaptive", **rest}})
    if thinking.get("type") == "adaptive" and has_room and not forces_call:
        budget = max(_LEAST_THINKING_BUDGET, most // 2)
        enabled = {"type": "enabled", "budget_tokens": budget}
        return with_valid_thinking(spec.body.changed({"thinking": enabled}))
    return _thinking_turned_off(spec.body)


def with_valid_thinking(body: RequestBody) -> RequestBody:
    """With thinking of the type "enabled", a turn that goes on must have begun with some."""
    if body.get_object("thinking").get("type") != "enabled":
        return body
    opening = None
    for turn in body.turns_from_last():
        kinds = [block.get("type") for block in blocks_in(turn)]
        if turn.get("role") == "assistant" and kinds:
            opening = kinds[0]
        elif turn.get("role") == "user" and "tool_result" not in kinds:
            break
    return body if opening in (None, *THINKING_TYPES) else _thinking_turned_off(body)


def _thinking_turned_off(body: RequestBody) -> RequestBody:
    """The API refuses an edit that clears thinking in a request that has none."""
    management = body.get_object("context_management")
    if not isinstance(edits := management.get("edits"), list):
        return body.changed(without=["thinking"])
    kept = [edit for edit in edits if "clear_thinking" not in str(as_object(edit).get("type"))]
    if not kept:
        return body.changed(without=["thinking", "context_management"])
    return body.changed({"context_management": management | {"edits": kept}}, without=["thinking"])


def _with_valid_call_ids(spec: CallSpec, mend: Json) -> RequestBody:
    """Each id becomes valid and unique. It is the same in every request, which keeps the cache."""
    turns, uses = spec.body.get("messages"), Counter[str]()
    unanswered: dict[str, list[str]] = {}
    for block in (block for turn in turns for block in blocks_in(turn)):
        if block.get("type") == "tool_use":
            old = str(block.get("id"))
            uses[old] += 1
            if not old or _NOT_IN_AN_ID.search(old) or uses[old] > 1:
                block["id"] = (
                    "toolu_" + hashlib.sha256(dump_json([old, uses[old]])).hexdigest()[:24]
                )
            unanswered.setdefault(old, []).append(block["id"])
        elif block.get("type") == "tool_result" and unanswered.get(str(block.get("tool_use_id"))):
            block["tool_use_id"] = unanswered[str(block["tool_use_id"])].pop(0)
    return spec.body.changed({"messages": turns})


def _without_thread(spec: CallSpec, mend: Json) -> RequestBody:
    holds_all = spec.body.get_object("thread").get("type") == "create"
    return spec.body.changed(without=["thread"]) if holds_all else spec.body


class _Mend(NamedTuple):
    refusal: str
    """A pattern, to be found in the error's code and text."""
    change: Callable[[CallSpec, Json], RequestBody]
    message: str
    only_on_fallback: bool = False


_MENDS = {
    "thread_left_out": _Mend(
        r"thread_unsupported_request",
        _without_thread,
        "The server takes no thread for this request, so the whole history is sent without one.",
    ),
    "thread_replayed": _Mend(
        r"thread_(not_found|already_continued|continue_in_flight|fingerprint_mismatch)",
        lambda spec, mend: spec.body,
        "The server cannot continue the thread, so the whole history is sent.",
    ),
    "thinking_changed": _Mend(
        r"thinking\W{0,3}type|thinking: input tag|(adaptive|enabled|disabled|extended) thinking"
        r"|thinking.{0,40}(not |un)supported|not support.{0,30}thinking(?!.{0,3}block)",
        _with_other_thinking,
        "The fallback does not take this kind of thinking, so it is asked with the kind it takes.",
        only_on_fallback=True,
    ),
    "thinking_left_out": _Mend(
        r"thinking.{0,30}(block|signature)|(signature|start with).{0,30}thinking|redacted_thinking"
        r"|content\.\d+\.(thinking|signature)|bound to a different conversation",
        _without_thinking,
        "The server refused earlier thinking, so that is left out of the request.",
    ),
    "call_ids_changed": _Mend(
        r"tool_use.{0,3}ids?\b.{0,40}(pattern|unique|invalid|empty)|(invalid|duplicate).{0,20}"
        r"(tool_use|call).{0,3}id",
        _with_valid_call_ids,
        "The server refused the ids of earlier tool calls, so they are sent under new ones.",
    ),
    # A gateway may not say which field it does not know, or may give no reason in the API's form.
    "cache_mark_left_out": _Mend(
        r"cache.?control|cach(e|ing)\b.{0,30}support|prompt.cach|^HTTP 4(00|22)( from [^:]+)?:"
        r"|(unknown|unrecognized|unexpected|unsupported|extra\w*|additional|invalid)( \w+)? "
        r"(field|param|argument|inputs|propert)",
        lambda spec, mend: spec.body if spec.is_relayed else without_request_for_marks(spec.body),
        "The server may not take rillet's mark for the prompt cache, so that is left out.",
    ),
}


def mended(spec: CallSpec, mends: Iterable[Json], route: int) -> CallSpec:
    """What to send on `route`, given the mends of the run so far."""
    for mend in mends:
        if mend["route"] == route:
            spec = spec.with_body(_MENDS[mend["kind"]].change(spec, mend))
    return spec


def possible_mends(sent: CallSpec, error: Error, route: int) -> Iterator[NoticeEvent]:
    """Those that answer `error`, and would change the request `sent`."""
    if not (isinstance(error, APIStatusError) and error.response.status_code >= 400):
        return
    if error.status_code not in (400, 403, 404, 409, 422) or not sent.body.encoded_turns:
        return
    if isinstance(error, ContextOverflowError):  # a mend would outlast the overflow, and not help
        return
    for kind, row in _MENDS.items():
        if re.search(row.refusal, error.cause, re.I) and (route or not row.only_on_fallback):
            mend: Json = {"kind": kind, "route": route}
            if row.change is _without_thinking:
                mend["blocks"] = _refused_thinking(sent.body, error.cause)
            leaves_thread = sent.thread_body and kind != "cache_mark_left_out"
            if leaves_thread or _differ(row.change(sent, mend), sent.body):
                fields = {"type": "notice", "kind": kind, "message": row.message}
                yield NoticeEvent(fields | {"mend": mend})


def _differ(one: RequestBody, other: RequestBody) -> bool:
    return any(one.get(name) != other.get(name) for name in {*one.fields, *other.fields})
