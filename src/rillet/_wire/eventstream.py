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
# By a header's type. The two that are missing, bytes and text, give their own length.
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_SIZED_TYPES = (6, 7)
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
        # Nearly every frame has the same headers as the one before.
        self._last_headers: tuple[bytes, dict[str, str]] = (b"", {})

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
                events.append(self._translate(*frame))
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

    def _translate(self, raw_headers: bytes, payload: bytes) -> bytes:
        if raw_headers != self._last_headers[0]:
            self._last_headers = raw_headers, _read_headers(raw_headers)
        headers = self._last_headers[1]
        if headers.get(":message-type") in ("exception", "error"):
            return encode_frame(_error_event(headers, payload))
        if headers.get(":event-type") != "chunk":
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


def _read_headers(data: bytes) -> dict[str, str]:
    """Those whose values are text or bytes. We have no use for the others."""
    headers, position = {}, 0
    while position < len(data):
        name_end = position + 1 + data[position]
        name, kind = data[position + 1 : name_end], data[name_end] if name_end < len(data) else -1
        if kind in _SIZED_TYPES:
            start = name_end + 3
            position = start + int.from_bytes(data[name_end + 1 : start])
            headers[name.decode(errors="replace")] = data[start:position].decode(errors="replace")
        elif kind in _VALUE_BYTES:
            position = name_end + 1 + _VALUE_BYTES[kind]
        else:
            break
    if position != len(data):
        raise IncompleteResponse("a frame's headers do not decode")
    return headers


def _error_event(headers: dict[str, str], payload: bytes) -> Json:
    name = headers.get(":exception-type") or headers.get(":error-code") or "api_error"
    try:
        details = as_object(parse_json(payload))
    except ValueError:
        details = {"message": payload.decode(errors="replace")}
    said = details.get("message") or details.get("Message") or headers.get(":error-message")
    # A stream that broke is worth another try, whatever the model's own status was.
    original = details.get("originalStatusCode")
    usual = original if original in (429, 503, 529) else 500
    status = _STATUS_OF_EXCEPTION.get(name.lower(), usual)
    report = {"type": name, "message": said or details.get("originalMessage"), "status": status}
    return {"type": "error", "error": details | report}
