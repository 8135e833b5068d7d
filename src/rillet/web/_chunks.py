"""A run's events as chunks of the AI SDK's UI message stream.

The same events always give the same chunks, which lets any process go on where another has stopped.
Chunks are built from named fields, so nothing else that an event holds can reach a browser.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from .._json import Json, as_object, objects_in
from .._tools.history import EFFECT_UNKNOWN
from .._types import errors
from .._types.blocks import Block, CallBlock, ServerToolResultBlock, block_class
from .._types.builder import BlockBuilder, MessageBuilder
from .._types.errors import ApprovalPending, StreamClosedError
from .._types.events import Event, ToolResultEvent
from .._types.message import CUT_SHORT

T = TypeVar("T")
Outcome = Literal["done", "waiting", "cancelled", "failed"]

_PROSE = {"text": "text", "thinking": "reasoning"}
_ONLY_FOR_THE_API = ("encrypted_", "signature")
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool-calls",
    "refusal": "content-filter",
    **dict.fromkeys(CUT_SHORT, "length"),
}

# Where a route's own exceptions go. The "rillet" logger is silent until logging is set up.
logger = logging.getLogger("uvicorn.error")


def default_error_text(error: Exception) -> str:
    if isinstance(error, errors.RateLimitError | errors.OverloadedError):
        return "The model is busy. Try again in a moment."
    if isinstance(error, errors.ContextOverflowError):
        return "The conversation is too long for the model."
    return "The answer could not be finished."


def outcome_of(error: Exception | None) -> Outcome:
    if error is None:
        return "done"
    if isinstance(error, ApprovalPending):
        return "waiting"
    # A cancel alone is for good, and so has no remedy.
    return "cancelled" if isinstance(error, StreamClosedError) and not error.remedy else "failed"


class Chunks:
    """Each of the model's answers is one step of the message."""

    def __init__(
        self, show_tool: Callable[[str], bool], error_text: Callable[[Exception], str]
    ) -> None:
        self._show_tool, self._error_text = show_tool, error_text
        self._step = 0
        self._message = MessageBuilder()
        self._sources: set[str] = set()
        self._earlier_calls: dict[str, bool] = {}
        self._calls: dict[str, bool] = {}
        """The ids of this step's calls, and whether each call's input and result are shown."""
        self._status = "answering"
        self._keeps_prose_open = False
        """Until the step ends, once a block has grown after its stop. The format forbids that."""

    def opening(self, message_id: str) -> list[Json]:
        return [{"type": "start", "messageId": message_id}, self._new_status("waiting")]

    def of(self, event: Event) -> list[Json]:
        if event.type == "retry":
            return [self._new_status("retrying", attempt=event.attempt, delay=event.delay)]
        if event.type == "turn_end":
            return [self._new_status("waiting")] if self._calls else []
        if event.type == "tool_result":
            return self._result(event)
        self._message.apply(event)
        chunks = self._content(event)
        if self._status != "answering" and chunks:
            chunks.append(self._new_status("answering"))
        return chunks

    def ending(self, error: Exception | None) -> dict[str, Json]:
        """The last chunks, each under a name. The very last is under that of the outcome."""
        outcome = outcome_of(error)
        if isinstance(error, ApprovalPending):
            pending = {call.id for call in error.calls}
            ending = {}
            for place, id in enumerate(self._calls):
                if id in pending:
                    request = {"type": "tool-approval-request", "approvalId": id, "toolCallId": id}
                    ending[f"call{place}"] = request
            return ending | {outcome: {"type": "finish", "finishReason": "tool-calls"}}
        if outcome == "cancelled":  # useChat passes an `abort` on to nobody
            return {"status": self._new_status("stopped"), outcome: {"type": "abort"}}
        if error:
            text = _asked(self._error_text, error, otherwise=default_error_text(error))
            return {outcome: {"type": "error", "errorText": text}}
        reason = str(as_object(self._message.fields).get("stop_reason"))
        return {outcome: {"type": "finish", "finishReason": _FINISH_REASONS.get(reason, "other")}}

    def _new_status(self, state: str, **details: object) -> Json:
        self._status = state
        return {"type": "data-status", "data": {"state": state, **details}, "transient": True}

    def _content(self, event: Event) -> list[Json]:
        if event.type == "content_block_delta":
            block, delta = self._message.blocks[event.index], event.delta
            if block.closed and block.type in _PROSE and not self._keeps_prose_open:
                self._keeps_prose_open = True
                return self._again()
            if delta.type == "text_delta":
                return self._grown(event.index, delta.text)
            if delta.type == "thinking_delta":
                return self._grown(event.index, delta.thinking)
            if delta.type == "input_json_delta":
                return self._grown(event.index, delta.partial_json)
            return self._cited([delta.get("citation")])
        if event.type == "content_block_start":
            return self._begun(event.index)
        if event.type == "content_block_stop":
            return self._closed(event.index)
        if event.type == "rewind":
            return self._again()
        if event.type == "message_start":
            self._earlier_calls |= self._calls
            self._step, self._calls, self._sources = self._step + 1, {}, set()
            return [{"type": "start-step"}]
        if event.type == "message_stop":
            return self._end_step()
        return []

    def _end_step(self) -> list[Json]:
        chunks = []
        for index, block in enumerate(self._message.blocks):
            if block.type == "tool_use":  # only now is a call certain, and a page may act on it
                chunks.append(self._input(self._message.build_block(index)))
            elif block.type in _PROSE and self._keeps_prose_open:
                chunks.append(self._prose(index, "end"))
        self._keeps_prose_open = False
        return [*chunks, {"type": "finish-step"}]

    def _again(self) -> list[Json]:
        """The format can only take back a whole step, so the blocks that stay are sent again."""
        self._calls, self._sources = {}, set()
        chunks: list[Json] = [{"type": "reset-step"}]
        for index, block in enumerate(self._message.blocks):
            chunks += self._begun(index) + self._grown(index, block.text)
            chunks += self._cited(block.citations) + (self._closed(index) if block.closed else [])
        return chunks

    def _begun(self, index: int) -> list[Json]:
        block = self._message.blocks[index]
        if block.type in _PROSE:
            return [self._prose(index, "start"), *self._cited(block.fields.get("citations"))]
        if not _is_call(block):
            return []
        call = _about_call(block.fields)
        self._calls[call["toolCallId"]] = _asked(self._show_tool, call["toolName"], otherwise=False)
        return [{"type": "tool-input-start", **call}]

    def _grown(self, index: int, piece: str) -> list[Json]:
        block = self._message.blocks[index]
        if piece and block.type in _PROSE:
            return [self._prose(index, "delta") | {"delta": piece}]
        if piece and _is_call(block) and self._calls[id := str(block.fields.get("id"))]:
            return [{"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": piece}]
        return []

    def _closed(self, index: int) -> list[Json]:
        block = self._message.blocks[index]
        if block.type in _PROSE:
            return [] if self._keeps_prose_open else [self._prose(index, "end")]
        if block_class(block.fields) is ServerToolResultBlock:
            return self._server_result(block.fields)
        return [self._input(block.build())] if _is_call(block) and block.type != "tool_use" else []

    def _prose(self, index: int, stage: str) -> Json:
        kind = _PROSE[self._message.blocks[index].type]
        return {"type": f"{kind}-{stage}", "id": f"{self._step}-{index}"}

    def _input(self, call: Block) -> Json:
        about, value = _about_call(call.to_dict()), call.get("input")
        if value is None:
            problem = "The tool's input is incomplete."
            return {"type": "tool-input-error", **about, "input": {}, "errorText": problem}
        shown = _parsable(value) if self._calls[about["toolCallId"]] else {}
        return {"type": "tool-input-available", **about, "input": shown}

    def _result(self, event: ToolResultEvent) -> list[Json]:
        if event.denied:
            return [{"type": "tool-output-denied", "toolCallId": event.tool_use_id}]
        return self._output(event.tool_use_id, event["content"], event.is_error)

    def _server_result(self, block: Json) -> list[Json]:
        content = _parsable(block.get("content"), left_out=_ONLY_FOR_THE_API)
        has_failed = block.get("is_error") or str(as_object(content).get("type")).endswith("_error")
        chunks = self._output(str(block.get("tool_use_id")), content, bool(has_failed))
        found = chunks[0].get("output") if chunks else None
        return chunks + self._cited(found if isinstance(found, list) else [found])

    def _output(self, id: str, content: object, has_failed: bool) -> list[Json]:
        is_shown = self._calls.get(id, self._earlier_calls.get(id))
        if is_shown is None:  # the call is in an earlier message
            return []
        if has_failed:
            # A flat failure would invite the user to repeat what may have been done.
            is_open = isinstance(content, str) and EFFECT_UNKNOWN in content
            text = f"The tool did not finish. {EFFECT_UNKNOWN}" if is_open else "The tool failed."
            return [{"type": "tool-output-error", "toolCallId": id, "errorText": text}]
        output = _parsable(content) if is_shown else None
        return [{"type": "tool-output-available", "toolCallId": id, "output": output}]

    def _cited(self, citations: object) -> list[Json]:
        chunks = []
        for citation in objects_in(citations):
            url, title = str(citation.get("url")), citation.get("title")
            # A page makes a link of it, and another scheme could run a script.
            if url.startswith(("https://", "http://")) and url not in self._sources:
                self._sources.add(url)
                id = f"{self._step}-source-{len(self._sources)}"
                named = {"title": title} if isinstance(title, str) else {}
                chunks.append({"type": "source-url", "sourceId": id, "url": url, **named})
        return chunks


def _asked(option: Callable[[Any], T], argument: object, otherwise: T) -> T:
    """An exception would drop the connection, and the browser would come back for the same."""
    try:
        return option(argument)
    except Exception:
        logger.exception("An option of RunResponse has raised.")
        return otherwise


def _parsable(value: Any, left_out: tuple[str, ...] = ()) -> Any:
    """The AI SDK gives up the whole message at a key that could pollute a prototype.

    A key that begins with one of `left_out` is dropped.
    """
    if isinstance(value, list):
        return [_parsable(item, left_out) for item in value]
    if not isinstance(value, dict):
        return value
    safe = {}
    for key, item in value.items():
        if key == "__proto__" or (key == "constructor" and "prototype" in as_object(item)):
            while key in value:
                key += " "
        if not key.startswith(left_out):
            safe[key] = _parsable(item, left_out)
    return safe


def _is_call(block: BlockBuilder) -> bool:
    return issubclass(block_class(block.fields), CallBlock)


def _about_call(block: Json) -> Json:
    about: Json = {"toolCallId": str(block.get("id")), "toolName": str(block.get("name"))}
    return about if block["type"] == "tool_use" else about | {"providerExecuted": True}
