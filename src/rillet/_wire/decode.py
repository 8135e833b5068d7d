"""SSE frames, or a whole JSON body, to wire events."""

import re
from collections.abc import Iterator

import msgspec

from .._json import Json, parse_json
from .._types.events import PlainDeltaEvent
from .errors import IncompleteResponse, InStreamError, NotAnAPIResponse

decode_plain_delta = msgspec.json.Decoder(PlainDeltaEvent).decode
NOT_PLAIN = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_MARKER = re.compile(
    rb"\s*+(?:\[[a-z_-]++\]|done|ping|keep-?alive|heartbeat|null|\{\})?\s*+", re.IGNORECASE
)


def decode_event(name: bytes, data: bytes) -> Json | None:
    """The event, with a string `type`; `None` for a frame that only keeps the connection warm."""
    kind = name.decode(errors="replace").strip()
    if _MARKER.fullmatch(data):
        bare_stop = kind in ("message_stop", "content_block_stop") and b"{" in data
        return {"type": kind} if bare_stop else None
    try:
        event = parse_json(data)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        if kind == "ping":
            return None
        raise IncompleteResponse("an event does not decode", data)
    if not isinstance(event.get("type"), str):
        if event.get("error"):
            kind = "error"
        if kind in ("", "message"):
            raise IncompleteResponse("an event has no type", data)
        event["type"] = kind
    elif kind == "error" and event["type"].endswith("_error"):  # the error without its envelope
        raise InStreamError({"type": "error", "error": event})
    return None if event["type"] == "ping" else event


def decode_document(body: bytes | bytearray) -> Json:
    """A body that is one JSON object, and not an error."""
    try:
        document: Json = parse_json(body)
    except ValueError:
        raise IncompleteResponse("the JSON body does not decode", bytes(body[:4096])) from None
    if not isinstance(document, dict):
        raise NotAnAPIResponse("is not a JSON object", bytes(body[:4096]))
    if document.get("type") == "error" or document.get("error"):
        raise InStreamError(document)
    return document


def play_message(body: bytes | bytearray) -> Iterator[Json]:
    """A whole message, as the events that would have streamed it."""
    message = decode_document(body)
    if message.get("type") != "message" and not isinstance(message.get("content"), list):
        raise NotAnAPIResponse("is not a message", bytes(body[:4096]))
    yield {"type": "message_start", "message": message}
    yield {"type": "message_stop"}
