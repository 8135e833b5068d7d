"""One response's wire events, to well-formed events. Strict about meaning, tolerant about form.

The closing `message_delta` and `message_stop` are not made here: whether this response ends the
answer is the core's to say. What the deltas said is gathered in `fields` and `extra_event_fields`.
"""

from .._json import Json, as_object, without_nulls
from .._types.events import (
    NO_INDEX,
    Event,
    MessageStartEvent,
    NoticeEvent,
    PlainDeltaEvent,
    UnknownEvent,
)
from .._types.prices import INPUT_COUNTS
from .errors import IncompleteResponse, InStreamError
from .router import BlockRouter
from .sse import NOT_PLAIN, Frame, decode_event, decode_plain_delta

_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details")
_FAILED_STOPS = ("error", "network_error")
# Gateways add these as a matter of course, even after the model's own reason.
_ROUTINE_STOPS = ("end_turn", "tool_use")
_CONTENT_FIELDS = ("text", "thinking", "partial_json")
_GUARDRAIL = "amazon-bedrock-guardrailAction"
_NO_ROUTE: tuple[int, type | None, int, list[str] | None] = (NO_INDEX, None, NO_INDEX, None)
_OUR_TYPES = (
    *("retry", "rewind", "notice", "tool_start", "tool_result", "turn_end", "compaction"),
    *("text", "thinking", "input_json", "citation", "signature"),
)


class Normalizer:
    def __init__(self, model: str | None) -> None:
        self.events: list[Event] = []
        """The output so far; the reader empties it."""
        self.router = BlockRouter(self.events.append, self.notice)
        self.stopped = False
        """Whether `message_stop` has ended the response. More content makes it false again."""
        self.stop_came_early = False
        self.slow_path_frames = 0
        """How many frames were not plain deltas."""
        self._idle_frames = 0  # of the latest ones, those that did not move the answer on
        self.stop_fields: Json = {}
        self._model = model
        self._noticed: set[str] = set()
        self.begun = False
        self.unknown_types: set[str] = set()
        """Of the events that came before the message began."""
        self._stream_repeats = False
        self._garbled: IncompleteResponse | None = None  # a frame after the stop reason
        # The last delta's label and type, and its block's index and fragments. The next one like
        # it goes to the same block.
        self._route = _NO_ROUTE
        self._begin({})

    def _begin(self, message: Json) -> None:
        apart = ("content", "usage", *_STOP_FIELDS)
        self.header = {key: value for key, value in message.items() if key not in apart}
        self.usage = as_object(message.get("usage"))
        self.fields = {key: message[key] for key in _STOP_FIELDS if key in message}
        self.extra_event_fields: Json = {}
        # A reason in the start counts only once the message is seen to be whole.
        self._reason_in_start = self.fields.pop("stop_reason", None)
        self.stop_reason: str | None = None

    def notice(self, kind: str, message: str) -> None:
        if kind not in self._noticed:
            self._noticed.add(kind)
            self.events.append(NoticeEvent({"type": "notice", "kind": kind, "message": message}))

    def feed(self, frames: list[Frame]) -> bool:
        """Returns whether the answer moved on, as it does not with pings."""
        self._idle_frames = 0
        for name, data in frames:
            try:
                event = decode_plain_delta(data)
            except NOT_PLAIN:
                self._general_frame(name, data)
                continue
            label, kind, index, fragments = self._route
            if event.index != label or type(event.delta) is not kind:
                self._find_route(event)
                continue
            self.events.append(event if label == index else PlainDeltaEvent(event.delta, index))
            if fragments is not None:
                fragments.append(event.delta.partial_json)  # type: ignore[union-attr]
        return len(frames) > self._idle_frames

    def _find_route(self, event: PlainDeltaEvent) -> None:
        self._route, wire = _NO_ROUTE, event.to_dict()
        block = self.router.delta(wire) if self._before_block_event(wire) else None
        if block and self.stop_reason is None:
            self._route = (event.index, type(event.delta), block.index, block.fragments)

    def _general_frame(self, name: bytes, data: bytes) -> None:
        self.slow_path_frames += 1
        try:
            event = decode_event(name, data, self.begun)
        except IncompleteResponse as garbled:
            if self.stop_reason is None:
                raise
            self._garbled, event = garbled, None  # an error may still follow it
        if event is None:
            self._idle_frames += 1
        else:
            self.play(event)

    def play(self, event: Json) -> None:
        self._route = _NO_ROUTE
        if event.get(_GUARDRAIL) == "INTERVENED":  # the stop reason does not show it
            self.extra_event_fields |= {_GUARDRAIL: "INTERVENED"}
            self.notice("guardrail", "A Bedrock guardrail blocked or changed the answer.")
        match event["type"]:
            case "content_block_start":
                if self._before_block_event(event):
                    self.router.start(event)
            case "content_block_delta":
                if self._before_block_event(event):
                    self.router.delta(event)
            case "content_block_stop" if not self._stream_repeats:
                self.router.stop(event)
            case "error":
                raise InStreamError(event)
            case kind if self.stopped:
                self._stream_repeats |= kind == "message_start" and bool(self.router.blocks)
                self._idle_frames += 1
            case "message_start":
                self._message_start(event)
            case "message_delta":
                self._message_delta(event)
            case "message_stop":
                self._message_stop(event)
            case "message" if "content" in event:
                self._whole_message(event)
            case _:
                self._unknown(event)

    def _before_block_event(self, event: Json) -> bool:
        """Content voids a stop that came before it. Returns whether the event is to be read."""
        self._ensure_start()
        has_ended = self.stop_reason is not None or self.stop_came_early
        is_final = self._stream_repeats or self.stop_reason in _FAILED_STOPS
        if has_ended and not is_final and _adds_content(event):
            if not self._reason_in_start:
                self.notice("content_after_stop", "Content came after the stop, which it voids.")
            self.fields = {k: v for k, v in self.fields.items() if k not in _STOP_FIELDS or not v}
            self.stop_reason, self.stop_fields = None, {}
            self.stopped = self.stop_came_early = False
            if self._garbled:
                raise self._garbled
        return not self._stream_repeats

    def _ensure_start(self) -> None:
        if not self.begun:
            self._emit_start({"type": "message_start"}, {})
            self.notice("no_message_start", "There was no message_start; one was supplied.")

    def _emit_start(self, event: Json, message: Json) -> None:
        self.begun = True
        usual = {"type": "message", "role": "assistant", "model": self._model}
        start = message | without_nulls(usual) | without_nulls(message)
        start |= {key: None for key in _STOP_FIELDS if key in message}
        start |= {"content": [], "stop_reason": None, "usage": self.usage}
        self.events.append(MessageStartEvent(event | {"message": start}))

    def _message_start(self, event: Json) -> None:
        message = as_object(event.get("message"))
        if not self.begun:
            self._begin(message)
            self._emit_start(event, message)
        elif self._is_another(message):
            self.notice("second_message", "A second message began; it replaces the first.")
            self.router.forget_from(0)
            self._begin(message)
        else:
            self.notice("repeated_message_start", "message_start came twice; read as one message.")
            self.router.message_started_again = True
            self.header["id"] = self.header.get("id") or message.get("id")
            self.usage = as_object(message.get("usage")) | without_nulls(self.usage)
            if self.router.blocks:
                return
        self._play_content(message.get("content"))

    def _whole_message(self, message: Json) -> None:
        """A frame that holds a message, in place of the events that would have built it."""
        start = {"type": "message_start", "message": message}
        is_another = self._is_another(message)
        if (self.stop_reason and not is_another) or (self.router.blocks and not message["content"]):
            self._unknown(message)  # it only sums up what has been streamed
        elif not message.get("stop_reason"):
            self._message_start(start)
        else:
            self.router.forget_from(0)
            self._begin(message)
            if not self.begun:
                self._emit_start(start, message)
            self.notice("message_in_a_frame", "A whole message came in one frame.")
            self._play_content(message["content"])
            self._message_stop({"type": "message_stop"})

    def _is_another(self, message: Json) -> bool:
        known_id, new_id = self.header.get("id"), message.get("id")
        return bool(known_id and new_id and known_id != new_id)

    def _play_content(self, content: object) -> None:
        if content and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if content and isinstance(content, list):
            for index, block in enumerate(content):
                self.router.start({"index": index, "content_block": block})
                # Without a stop reason, deltas may yet follow for the last one.
                if self._reason_in_start or index < len(content) - 1:
                    self.router.stop({"index": index})
            self._set_reason(self._reason_in_start)

    def _message_delta(self, event: Json) -> None:
        self._ensure_start()
        rest = dict(event)
        del rest["type"]
        delta = dict(as_object(rest.pop("delta", None)))
        for usage in (delta.pop("usage", None), rest.pop("usage", None)):
            self.usage = _later_usage(self.usage, as_object(usage))
        misplaced_reason = rest.pop("stop_reason", None)
        if reason := delta.pop("stop_reason", None) or misplaced_reason:
            if self._reason_in_start:
                self._reason_in_start = self.stop_reason = None
            self._set_reason(reason)
        self.fields = _merge(self.fields, delta)
        self.extra_event_fields = _merge(self.extra_event_fields, rest)

    def _set_reason(self, reason: object) -> None:
        may_replace = self.stop_reason in (None, "end_turn") or reason not in _ROUTINE_STOPS
        if reason and isinstance(reason, str) and may_replace:
            self.stop_reason = reason

    def _message_stop(self, event: Json) -> None:
        self._set_reason(self._reason_in_start)
        self.stop_fields = event
        self.stopped = self.stop_reason is not None
        self.stop_came_early = not self.stopped

    def _unknown(self, event: Json) -> None:
        self._idle_frames += 1
        if not self.begun and len(self.unknown_types) < 8:
            self.unknown_types.add(event["type"])
        if event["type"] in _OUR_TYPES or event["type"].startswith("rillet."):
            # It must not pass for one of ours.
            event = {"type": "unknown", "event": event}
        self.events.append(UnknownEvent(event))

    def finish(self, follows_a_call: bool = False) -> str:
        """Close what is open and return the stop reason, or raise `IncompleteResponse`."""
        reason = self.stop_reason
        if reason is None:
            raise IncompleteResponse("the response ended without a stop reason")
        if reason in _FAILED_STOPS:
            raise IncompleteResponse(f"the gateway stopped the response with {reason!r}")
        has_call = any(block.start["type"] == "tool_use" for block in self.router.blocks)
        if reason == "tool_use" and not (has_call or follows_a_call):
            raise IncompleteResponse("the response stopped for a tool call that it does not hold")
        if not self.stop_fields:
            self.notice("no_message_stop", "There was no message_stop after the stop reason.")
        self.router.close_all()
        return reason


def _adds_content(event: Json) -> bool:
    """Not so an empty block or delta, or a signature, which gateways send late."""
    block = as_object(event.get("content_block"))
    part = block or as_object(event.get("delta"))
    is_other_block = bool(block) and block.get("type") not in _CONTENT_FIELDS
    return is_other_block or any(part.get(field) for field in _CONTENT_FIELDS)


def _later_usage(known: Json, update: Json) -> Json:
    """Gateways send 0 for a count that they lack. A true one comes with tokens moved elsewhere."""
    moved = any(update.get(name) not in (None, 0, known.get(name)) for name in INPUT_COUNTS)
    lacking = ("output_tokens",) if moved else ("output_tokens", *INPUT_COUNTS)
    kept = {name: known[name] for name in lacking if update.get(name) == 0 and known.get(name)}
    return _merge(known, update) | kept


def _merge(known: Json, update: Json) -> Json:
    """The last value that is not null wins."""
    return known | update | without_nulls(known) | without_nulls(update)
