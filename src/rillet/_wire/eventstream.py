"""Bedrock's binary event stream, to the server-sent events that it stands for.

A frame is its total length, its headers' length, a CRC-32 of those eight bytes, the headers, the
payload, and a CRC-32 of all that. A chunk may end anywhere.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from zlib import crc32

import msgspec

from .._json import Json, as_object, parse_json
from .errors import IncompleteResponse, ResponseError, TooLarge
from .sse import encode_frame

CONTENT_TYPE = "application/vnd.amazon.eventstream"
# AWS's own limits.
MAX_HEADER_BYTES = 128 << 10
MAX_PAYLOAD_BYTES = 24 << 20

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
# How text, or its byte order mark, begins. A frame of any allowed length begins with 0 or 1.
_TEXT = re.compile(rb"[\s!-~\xef]")
_STATUS_OF_EXCEPTION = {
    "validationexception": 400,
    "servicequotaexceededexception": 400,
    "accessdeniedexception": 403,
    "resourcenotfoundexception": 404,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
    "modelnotreadyexception": 429,
    "serviceunavailableexception": 503,
}


class _Chunk(msgspec.Struct):
    event: bytes = msgspec.field(name="bytes")  # msgspec decodes the base64


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class EventStreamTranslator:
    def __init__(self, content_type: str = CONTENT_TYPE) -> None:
        self._is_binary = True if CONTENT_TYPE in content_type.lower() else None
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if self._is_binary is None:
            self._is_binary = not _TEXT.match(chunk)
        if not self._is_binary:  # a gateway's own stream, or its login page
            yield chunk
            return
        self._unfinished += chunk
        events, fault = [], None
        try:
            while frame := self._take_frame():
                events.append(_translate(*frame))
        except ResponseError as error:
            fault = error
        if translated := b"".join(events):
            yield translated
        if fault:
            raise fault

    def end(self) -> bytes:
        return b""  # half a frame is dropped; whether the answer is whole is for its reader to say

    def _take_frame(self) -> tuple[bytes, bytes] | None:
        """The next frame's headers and payload, if all of it has arrived."""
        data = self._unfinished
        if len(data) < _PRELUDE.size:
            return None
        total, header_size, checksum = _PRELUDE.unpack_from(data)
        if crc32(data[:8]) != checksum:
            raise IncompleteResponse("a frame's length has a bad checksum")
        payload_start, payload_end = _PRELUDE.size + header_size, total - _CHECKSUM_BYTES
        if header_size > MAX_HEADER_BYTES or payload_end - payload_start > MAX_PAYLOAD_BYTES:
            raise TooLarge(
                f"one frame is larger than the limit of {MAX_PAYLOAD_BYTES >> 20} MiB, "
                f"with {MAX_HEADER_BYTES >> 10} KiB of headers"
            )
        if payload_end < payload_start:
            raise IncompleteResponse("a frame is shorter than its own headers")
        if len(data) < total:
            return None
        frame = bytes(data[:payload_end])
        if crc32(frame) != int.from_bytes(data[payload_end:total]):
            raise IncompleteResponse("a frame has a bad checksum")
        del data[:total]
        return frame[_PRELUDE.size : payload_start], frame[payload_start:]


def _translate(headers: bytes, payload: bytes) -> bytes:
    if _header(headers, b":message-type") in ("exception", "error"):
        return encode_frame(_error_event(headers, payload))
    if not (event_type := _header(headers, b":event-type")):
        raise IncompleteResponse("a frame's headers do not decode")
    if event_type != "chunk":
        return b""
    try:
        event = _decode_chunk(payload).event
    except (ValueError, RecursionError):
        # Not quoted, since base64 could hide a credential from redaction.
        raise IncompleteResponse("a frame's payload does not decode") from None
    return b"event: message\ndata: %s\n\n" % b"\ndata: ".join(event.splitlines())


def as_sse(body: bytes) -> bytes:
    """A whole saved body, up to any frame that is damaged. One that is not binary is unchanged."""
    if not body.startswith(b"\0"):
        return body
    with suppress(ResponseError):
        return next(EventStreamTranslator().feed(body), b"")
    return b""


def _header(headers: bytes, name: bytes) -> str:
    """A header of text is its name's length, the name, a 7, the value's length and the value."""
    _, _, rest = headers.partition(b"%c%b\x07" % (len(name), name))
    return rest[2 : 2 + int.from_bytes(rest[:2])].decode(errors="replace")


def _error_event(headers: bytes, payload: bytes) -> Json:
    name = _header(headers, b":exception-type") or _header(headers, b":error-code") or "api_error"
    try:
        details = as_object(parse_json(payload))
    except ValueError:
        details = {"message": payload.decode(errors="replace")}
    said = details.get("message") or details.get("Message") or _header(headers, b":error-message")
    # A stream that broke is worth another try, whatever the model's own status was.
    original = details.get("originalStatusCode")
    usual = original if original in (429, 503, 529) else 500
    status = _STATUS_OF_EXCEPTION.get(name.lower(), usual)
    report = {"type": name, "message": said or details.get("originalMessage"), "status": status}
    return {"type": "error", "error": details | report}
