"""One response's wire events, to well-formed events. Strict about meaning, tolerant about form.

The closing `message_delta` and `message_stop` are not made here: whether this response ends the
answer is the turn's to say. What the deltas said is gathered in `fields` and `extra_event_fields`.
"""

from collections.abc import Iterable

from .._json import Json, as_object, without_nulls
from .._types.events import (
    NO_INDEX,
    Event,
    MessageStartEvent,
    NoticeEvent,
    PlainDeltaEvent,
    UnknownEvent,
)
from .decode import NOT_PLAIN, decode_event, decode_plain_delta
from .errors import IncompleteResponse, InStreamError
from .router import BlockRouter
from .sse import Frame

_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details")
_FAILED_STOPS = ("error", "network_error")
_NO_ROUTE: tuple[int, type | None, int] = (NO_INDEX, None, NO_INDEX)
_OUR_TYPES = (
    *("retry", "rewind", "notice", "tool_result", "turn_end"),
    *("text", "thinking", "input_json", "citation", "signature"),
)


class Normalizer:
    def __init__(self, model: str | None) -> None:
        self.events: list[Event] = []
        """The output so far; the reader empties it."""
        self.router = BlockRouter(self.events.append, self.notice)
        self.stopped = False
        """Whether `message_stop` has ended the response."""
        self.stop_came_early = False
        self.slow_path_frames = 0
        """How many frames were not plain deltas."""
        self.idle_frames = 0
        """How many of those did not move the answer on."""
        self.stop_fields: Json = {}
        self._model = model
        self._noticed: set[str] = set()
        self._begun = False
        # The last delta's label, type and block. The next one like it goes to the same block.
        self._route = _NO_ROUTE
        self._begin({})

    def _begin(self, message: Json) -> None:
        self.header = {key: value for key, value in message.items() if key not in _STOP_FIELDS}
        self.header.pop("content", None)
        self.usage = as_object(self.header.pop("usage", None))
        self.fields = {key: message[key] for key in _STOP_FIELDS if key in message}
        self.extra_event_fields: Json = {}
        # A reason in the start counts only once the message is seen to be whole.
        self._reason_in_start = self.fields.pop("stop_reason", None)
        self.stop_reason: str | None = None

    def notice(self, kind: str, message: str) -> None:
        if kind not in self._noticed:
            self._noticed.add(kind)
            self.events.append(NoticeEvent({"type": "notice", "kind": kind, "message": message}))

    def feed(self, frames: list[Frame]) -> None:
        emit = self.events.append
        label, kind, index = self._route
        for name, data in frames:
            try:
                event = decode_plain_delta(data)
            except NOT_PLAIN:
                self._general_frame(name, data)
                if self.stopped:
                    return
            else:
                if event.index == label and type(event.delta) is kind:
                    emit(event if label == index else PlainDeltaEvent(event.delta, index))
                    continue
                self._find_route(event)
            label, kind, index = self._route

    def _find_route(self, event: PlainDeltaEvent) -> None:
        self._before_content()
        block = self.router.delta(event.to_dict())
        self._route = (event.index, type(event.delta), block.index) if block else _NO_ROUTE

    def _general_frame(self, name: bytes, data: bytes) -> None:
        self.slow_path_frames += 1
        if (event := decode_event(name, data)) is None:
            self.idle_frames += 1
        else:
            self.play([event])

    def play(self, events: Iterable[Json]) -> None:
        self._route = _NO_ROUTE
        for event in events:
            match event["type"]:
                case "content_block_start":
                    self._before_content()
                    self.router.start(event)
                case "content_block_delta":
                    self._before_content()
                    self.router.delta(event)
                case "content_block_stop":
                    self.router.stop(event)
                case "message_start":
                    self._message_start(event)
                case "message_delta":
                    self._message_delta(event)
                case "message_stop":
                    self._message_stop(event)
                case "error":
                    raise InStreamError(event)
                case _:
                    self._unknown(event)

    def _before_content(self) -> None:
        self._ensure_start()
        if self._reason_in_start:
            self.stop_reason = None

    def _ensure_start(self) -> None:
        if not self._begun:
            self._emit_start({"type": "message_start"}, {})
            self.notice("no_message_start", "There was no message_start; one was supplied.")

    def _emit_start(self, event: Json, message: Json) -> None:
        self._begun = True
        usual = {"type": "message", "role": "assistant", "model": self._model}
        start = message | without_nulls(usual) | without_nulls(message)
        start |= {key: None for key in _STOP_FIELDS if key in message}
        start |= {"content": [], "stop_reason": None, "usage": self.usage}
        self.events.append(MessageStartEvent(event | {"message": start}))

    def _message_start(self, event: Json) -> None:
        message = as_object(event.get("message"))
        known_id, new_id = self.header.get("id"), message.get("id")
        if not self._begun:
            self._begin(message)
            self._emit_start(event, message)
        elif known_id and new_id and known_id != new_id:
            self.notice("second_message", "A second message began; it replaces the first.")
            self.router.forget_from(0)
            self._begin(message)
        else:
            self.notice("repeated_message_start", "message_start came twice; read as one message.")
            self.router.message_started_again = True
            self.header["id"] = known_id or new_id
            self.usage = as_object(message.get("usage")) | without_nulls(self.usage)
            if self.router.blocks:
                return
        self._play_content(message.get("content"))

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
            self.usage = _merge(self.usage, as_object(usage))
        misplaced_reason = rest.pop("stop_reason", None)
        if reason := delta.pop("stop_reason", None) or misplaced_reason:
            self._reason_in_start = None
            self._set_reason(reason)
        self.fields = _merge(self.fields, delta)
        self.extra_event_fields = _merge(self.extra_event_fields, rest)

    def _set_reason(self, reason: object) -> None:
        if reason and isinstance(reason, str):
            self.stop_reason = reason

    def _message_stop(self, event: Json) -> None:
        self._set_reason(self._reason_in_start)
        self.stop_fields = event
        self.stopped = self.stop_reason is not None
        self.stop_came_early = not self.stopped

    def _unknown(self, event: Json) -> None:
        self.idle_frames += 1
        if event["type"] in _OUR_TYPES:  # it must not pass for one of ours
            event = {"type": "unknown", "event": event}
        self.events.append(UnknownEvent(event))

    def finish(self) -> str:
        """Close what is open and return the stop reason, or raise `IncompleteResponse`."""
        reason = self.stop_reason
        if reason is None:
            raise IncompleteResponse("the response ended without a stop reason")
        if reason in _FAILED_STOPS:
            raise IncompleteResponse(f"the gateway stopped the response with {reason!r}")
        has_call = any(block.start["type"] == "tool_use" for block in self.router.blocks)
        if reason == "tool_use" and not has_call:
            raise IncompleteResponse("the response stopped for a tool call that it does not hold")
        if not self.stop_fields:
            self.notice("no_message_stop", "There was no message_stop after the stop reason.")
        self.router.close_all()
        return reason


def _merge(known: Json, update: Json) -> Json:
    """The last value that is not null wins."""
    return known | update | without_nulls(known) | without_nulls(update)
