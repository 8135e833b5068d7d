"""Server-sent events, from bytes that may end anywhere, and the wire events that they hold."""

import io
import re
from codecs import BOM_UTF8

import msgspec

from .._json import Json, dump_json, parse_json
from .._types.events import PlainDeltaEvent
from .errors import IncompleteResponse, InStreamError, NotAnAPIResponse, TooLarge

# Far above any real event (a fetched PDF is the largest), and low enough that the few copies
# made while decoding one fit in a small container.
MAX_EVENT_BYTES = 64 << 20

Frame = tuple[bytes, bytes]
"""An event's name, empty if it has none, and its data."""


def encode_frame(event: Json) -> bytes:
    """One event as the API frames it."""
    # An unknown event's type is the server's text; a line break in it would start another field.
    name = " ".join(event["type"].splitlines()).encode(errors="replace")
    return b"event: %s\ndata: %s\n\n" % (name, dump_json(event))


class SSEDecoder:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._opening: bytes | None = b""  # the first bytes, while they may be a BOM
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Frame]:
        """The events that `chunk` completes. One left unfinished at the end is never given."""
        if self._opening is not None:
            chunk = self._without_bom(self._opening + chunk)
        if self._after_cr or 13 in chunk:
            chunk = self._with_lf_endings(chunk)
        if self._unfinished:
            if len(self._unfinished) + len(chunk) > MAX_EVENT_BYTES:
                self._check_size(chunk)
            if b"\n\n" not in self._unfinished[-1:] + chunk:
                self._unfinished += chunk
                return []
            chunk = b"".join((self._unfinished, chunk))
            self._unfinished.clear()
        events = chunk.split(b"\n\n")
        if len(chunk) > MAX_EVENT_BYTES and max(map(len, events)) > MAX_EVENT_BYTES:
            raise _too_large()
        del chunk  # one copy fewer of a huge event
        if rest := events.pop():
            self._unfinished += rest
        frames = []
        for event in events:
            name, _, data = event.partition(b"\ndata: ")
            # The two lines that nearly every server sends need no walk through the fields.
            if data and name[:7] == b"event: " and 10 not in name and 10 not in data:
                frames.append((name[7:], data))
            elif frame := _read_fields(event):
                frames.append(frame)
        return frames

    def _without_bom(self, opening: bytes) -> bytes:
        if len(opening) < len(BOM_UTF8) and BOM_UTF8.startswith(opening):
            self._opening = opening
            return b""
        self._opening = None
        return opening.removeprefix(BOM_UTF8)

    def _with_lf_endings(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _check_size(self, chunk: bytes) -> None:
        """Refuse an overlong event before it is copied."""
        rest_of_event = (self._unfinished[-1:] + chunk).partition(b"\n\n")[0]
        if len(self._unfinished) - 1 + len(rest_of_event) > MAX_EVENT_BYTES:
            raise _too_large()


def _read_fields(event: bytes) -> Frame | None:
    name, data = b"", bytearray()
    for line in io.BytesIO(event):
        field, _, value = line.removesuffix(b"\n").partition(b":")
        if field == b"data":
            data += value.removeprefix(b" ")
            data += b"\n"
        elif field == b"event":
            name = value.removeprefix(b" ")
    if not data:
        return None
    del data[-1]
    return name, bytes(data)


def _too_large() -> TooLarge:
    return TooLarge(f"one event is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")


decode_plain_delta = msgspec.json.Decoder(PlainDeltaEvent).decode
NOT_PLAIN = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_MARKER = re.compile(
    rb"\s*+(?:\[[a-z_-]++\]|done|ping|keep-?alive|heartbeat|null|\{\})?\s*+", re.IGNORECASE
)
_FIELDS_OF_OTHER_APIS = {
    "choices": "Chat Completions",
    "candidates": "Gemini",
    "messageStart": "Converse",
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
        elif not begun and (fields := event.keys() & _FIELDS_OF_OTHER_APIS):
            api = _FIELDS_OF_OTHER_APIS[min(fields)]
            raise NotAnAPIResponse(f"is a stream of the {api} API, not of the Messages API", data)
        elif kind in ("", "message") and not isinstance(event.get("content"), list):
            raise IncompleteResponse("an event has no type", data)
        event["type"] = kind or "message"
    elif kind == "error" and event["type"].endswith("_error"):  # the error without its envelope
        raise InStreamError({"type": "error", "error": event})
    elif not begun and event["type"].startswith("response."):
        raise NotAnAPIResponse("is a stream of the Responses API, not of the Messages API", data)
    return None if event["type"] == "ping" else event
