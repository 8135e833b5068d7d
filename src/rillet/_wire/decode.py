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
_JSON_LINES = re.compile(rb"\s*+\{.*\}\r?\n\{")
_FIELDS_OF_OTHER_APIS = {
    "choices": "the Chat Completions API",
    "candidates": "the Gemini API",
    "messageStart": "the Converse API",
}


def decode_event(name: bytes, data: bytes, begun: bool = True) -> Json | None:
    """The event, with a string `type`; `None` for a frame that only keeps the connection warm.

    `begun` is whether the stream has shown itself to be a Messages stream.
    """
    kind = name.decode(errors="replace").strip()
    if kind != "error" and _MARKER.fullmatch(data):
        bare_stop = kind in ("message_stop", "content_block_stop") and b"{" in data
        return {"type": kind} if bare_stop else None
    try:
        event = parse_json(data)
    except ValueError:
        event = data.decode(errors="replace")
    if not isinstance(event, dict):
        if kind == "error":
            raise InStreamError({"type": "error", "error": {"message": str(event)}})
        if kind == "ping":
            return None
        raise IncompleteResponse("an event does not decode", data)
    if not isinstance(event.get("type"), str):
        if event.get("error"):
            kind = "error"
        elif not begun and (api := _other_api(event)):
            raise NotAnAPIResponse(f"is a stream of {api}, not of the Messages API", data)
        elif kind in ("", "message") and not isinstance(event.get("content"), list):
            raise IncompleteResponse("an event has no type", data)
        event["type"] = kind or "message"
    elif kind == "error" and event["type"].endswith("_error"):  # the error without its envelope
        raise InStreamError({"type": "error", "error": event})
    elif not begun and event["type"].startswith("response."):
        raise NotAnAPIResponse("is a stream of the Responses API, not of the Messages API", data)
    return None if event["type"] == "ping" else event


def _other_api(event: Json) -> str | None:
    return next((api for field, api in _FIELDS_OF_OTHER_APIS.items() if field in event), None)


def decode_document(body: bytes | bytearray) -> Json:
    """A body that is one JSON object, and not an error."""
    try:
        document: Json = parse_json(body)
    except ValueError:
        opening = bytes(body[:4096])
        if _JSON_LINES.match(opening):
            raise NotAnAPIResponse("is JSON lines, not a Messages stream", opening) from None
        raise IncompleteResponse("the JSON body does not decode", opening) from None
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
