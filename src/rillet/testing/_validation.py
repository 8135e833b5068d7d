"""The API's rules on a request, so that one which it would refuse fails in a test too."""

import base64
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

from .._core.spec import blocks_in
from .._json import Json, as_object, dump_json, objects_in
from .._schema.rewrite import PROPERTY_NAME, map_parts
from .._tools.results import MAX_IMAGE_SIDE, MAX_MEDIA_BYTES, image_size, media_type_of
from .._types.blocks import THINKING_TYPES


class Turn(NamedTuple):
    position: int
    """Of its first message."""
    role: object
    blocks: list[Json]


def validation_error(body: Json) -> str | None:
    """Why the API would answer 400, if it would. `SentThinking` has the rules on signatures."""
    for position, tool in enumerate(map(as_object, body.get("tools") or ())):
        schema, is_strict = json.dumps(tool.get("input_schema", {})), bool(tool.get("strict"))
        if "input_schema" in tool and (problem := _schema_error(schema, is_strict)):
            return f"tools.{position}.custom.input_schema: {problem}"
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages):
        return "messages: at least one message is required"
    for position, message in enumerate(map(as_object, messages)):
        if message.get("role") not in ("user", "assistant", "system"):
            return f"messages.{position}: role must be user, assistant or system"
        if not blocks_in(message):
            return f"messages.{position}: content must not be empty"
    call_ids: set[str] = set()
    previous = Turn(0, None, [])
    for turn in turns_of(body):
        for problems in (_content_problems(turn, call_ids), _answer_problems(turn, previous)):
            if problem := next(problems, None):
                return f"messages.{turn.position}: {problem}"
        previous = turn
    if calls := _of_type(turn.blocks, "tool_use"):
        return f"messages.{turn.position}: the tool_use {calls[0]['id']} has no tool_result"
    if turn.role == "assistant" and str(turn.blocks[-1].get("text", ""))[-1:].isspace():
        return "messages: final assistant content cannot end with trailing whitespace"
    return None


@lru_cache(maxsize=4096)
def _schema_error(text: str, is_strict: bool) -> str | None:
    """Cached, since the check is slow and each turn of a run repeats the tools."""
    from jsonschema import Draft202012Validator, SchemaError

    schema = json.loads(text)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        return f"JSON schema is invalid. It must match JSON Schema draft 2020-12: {error.message}"
    if as_object(schema).keys() & {"oneOf", "allOf", "anyOf"}:
        return "input_schema does not support oneOf, allOf, or anyOf at the top level"
    parts: list[Any] = [schema]
    for part in map(as_object, parts):
        map_parts(part, parts.append)
        if not all(map(PROPERTY_NAME.fullmatch, part.get("properties", ()))):
            return f"Property keys should match pattern '^{PROPERTY_NAME.pattern}$'"
        members = part.get("allOf", [])
        if is_strict and members[1:] and any("$ref" in as_object(member) for member in members):
            return "a strict schema does not support allOf with $ref"
    return None


def unmarked(value: object) -> object:
    """Less the marks for the cache and the empty fields, which do not change a prompt."""
    if isinstance(value, list):
        return list(map(unmarked, value))
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if key != "cache_control" and value[key] not in (None, []))
    return {key: unmarked(value[key]) for key in kept}


def essence(value: object) -> bytes:
    return dump_json(unmarked(value), sort_keys=True)


def conversation_key(messages: list[Json]) -> bytes:
    return essence([[message.get("role"), blocks_in(message)] for message in messages])


def turns_of(body: Json) -> list[Turn]:
    """The messages, with neighbours of one role merged, as the API reads them."""
    turns: list[Turn] = []
    for position, message in enumerate(objects_in(body.get("messages"))):
        if not turns or turns[-1].role != message.get("role"):
            turns.append(Turn(position, message.get("role"), []))
        turns[-1].blocks.extend(blocks_in(message))
    return turns


def _of_type(blocks: list[Json], *types: str) -> list[Json]:
    return [block for block in blocks if block.get("type") in types]


def _unanswered_server_calls(blocks: list[Json]) -> list[Json]:
    answered = [block.get("tool_use_id") for block in blocks]
    return [call for call in _of_type(blocks, "server_tool_use") if call.get("id") not in answered]


def _content_problems(turn: Turn, call_ids: set[str]) -> Iterator[str]:
    blocks = turn.blocks
    texts = [str(block.get("text") or "") for block in _of_type(blocks, "text")]
    if not all(texts) or (len(texts) == len(blocks) and "".join(texts).isspace()):
        yield "text content blocks must contain non-whitespace text"
    if blocks[-1].get("type") in THINKING_TYPES:
        yield "the final block in an assistant message cannot be thinking"
    for call in _of_type(blocks, "tool_use"):
        if not isinstance(call.get("input"), dict):
            yield "the input of a tool_use must be an object"
        if not call.get("id") or str(call["id"]) in call_ids:
            yield f"tool_use ids must be unique and not empty, unlike {call.get('id')!r}"
        if not re.fullmatch(r"[a-zA-Z0-9_-]+", str(call["id"])):
            yield "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
        call_ids.add(str(call["id"]))
    results = list(map(blocks_in, _of_type(blocks, "tool_result")))
    for content in results:
        if 0 < len(_of_type(content, "search_result")) < len(content):
            yield "if any block in a tool_result is a search_result, all must be"
    for content in (blocks, *results):
        for image in _of_type(content, "image"):
            yield from _image_problems(as_object(image.get("source")))
    last = max(
        (at for at, block in enumerate(blocks) if block.get("type") == "fallback"), default=0
    )
    superseded = _of_type(blocks[:last], *THINKING_TYPES, "connector_text", "tool_use")
    for block in superseded + _unanswered_server_calls(blocks[:last]):
        yield f"a {block['type']} block cannot stand before the last fallback block"


def _image_problems(source: Json) -> Iterator[str]:
    if source.get("type") != "base64":
        return
    text, label = str(source.get("data")), str(source.get("media_type"))
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        yield "image.source.base64: invalid base64 data"
        return
    if media_type_of(data) != label or not label.startswith("image/"):
        yield f"Image does not match the provided media type {label}"
    if max(image_size(data)) > MAX_IMAGE_SIDE:
        yield f"image dimensions exceed max allowed size: {MAX_IMAGE_SIDE} pixels"
    if len(text) > MAX_MEDIA_BYTES:
        yield f"image exceeds {MAX_MEDIA_BYTES >> 20} MB maximum"


def _answer_problems(turn: Turn, previous: Turn) -> Iterator[str]:
    calls = {call["id"]: call for call in _of_type(previous.blocks, "tool_use")}
    results = _of_type(turn.blocks, "tool_result")
    answered = [result.get("tool_use_id") for result in results]
    if sorted(map(str, answered)) != sorted(map(str, calls)):
        yield f"the tool_result blocks {answered} do not answer the tool_use blocks {list(calls)}"
    if turn.blocks[: len(results)] != results:
        yield "tool_result blocks must come first"
    for result in results:
        if "status" in result and "is_error" in result:
            yield "a tool_result cannot have both status and is_error"
        toolset = calls[result["tool_use_id"]].get("toolset_name")
        if toolset and result.get("toolset_name") != toolset:
            yield f"a tool_result must repeat its call's toolset_name, {toolset!r}"
    if _unanswered_server_calls(previous.blocks) and turn.blocks != results:
        yield "only tool_result blocks may follow a server_tool_use that has no result yet"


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
        self._known: dict[str, set[_Thought]] = {}
        self._called_without_thinking: set[str] = set()

    def remember(self, request: Json, reply: list[Json]) -> None:
        turns = [*turns_of(request), Turn(len(request["messages"]), "assistant", reply)]
        for thought in _thoughts(request, turns):
            self.takes_unsigned |= not thought.signature
            self._known.setdefault(thought.signature, set()).add(thought)
        opening = (_turn_being_continued(turns) or turns[-1]).blocks
        if opening and opening[0].get("type") not in THINKING_TYPES:
            self._called_without_thinking.update(str(block.get("id")) for block in reply)

    def problem(self, request: Json) -> str | None:
        turns = turns_of(request)
        binds = bool(_BINDING_MODELS.search(str(request.get("model"))))
        for thought in _thoughts(request, turns):
            if problem := self._problem_with(thought, binds):
                return f"messages.{thought.position}: {problem}"
        if as_object(request.get("thinking")).get("type") == "enabled":
            turn = _turn_being_continued(turns)
            if turn and self._lost_its_thinking(turn):
                return f"messages.{turn.position}: a turn that goes on must start with thinking"
        return None

    def _problem_with(self, thought: _Thought, binds: bool) -> str | None:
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
        """A script that begins a turn without thinking is not held against the program."""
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
    before = sha256(essence([request.get("system"), request.get("tools")]))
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
                before.update(essence([turn.role, block.get("id") or block]))
