"""A successful response's body, whatever its content type claims: a stream, or one message."""

import re
from codecs import BOM_UTF8
from contextlib import suppress

from .._json import Json
from .errors import IncompleteResponse, InStreamError, NotAnAPIResponse, TooLarge
from .normalize import Normalizer
from .sse import SSEDecoder, decode_document, decode_event, play_message

MAX_MESSAGE_BYTES = 256 << 20
# An event that is more than a plain delta takes more memory than its bytes. Charging for that
# makes the limit hold against a flood of tiny blocks too.
_EVENT_OVERHEAD = 512
_OPENING_BYTES = 4096
_SSE_FIELD = re.compile(rb"^(?:data|event|id|retry)?:", re.MULTILINE)


class Document:
    """A body that should be one JSON object."""

    def __init__(self) -> None:
        self.data = bytearray()

    def feed(self, chunk: bytes) -> None:
        _check_size(len(self.data) + len(chunk))
        self.data += chunk

    def finish(self, field: str, kind: type) -> Json:
        opening = _significant(bytes(self.data[:_OPENING_BYTES]))
        if opening[:1] not in (b"{", b""):
            raise NotAnAPIResponse("is not a JSON object", opening)
        document = decode_document(self.data)
        if not isinstance(document.get(field), kind):
            raise NotAnAPIResponse(f"has no {field!r}", opening)
        return document


class MessageBody:
    def __init__(self, normalizer: Normalizer, streamed: bool, size: int = 0) -> None:
        """`size` is what earlier responses have already put into this message."""
        self.size = size
        self._normalizer = normalizer
        self._streamed = streamed
        self._sse = SSEDecoder()
        self._document: Document | None = None
        self._opening = b""
        self._is_stream = False

    def feed(self, chunk: bytes) -> bool:
        """Returns whether the answer moved on, as it does not with pings."""
        if not self._is_stream:
            chunk = self._sniff(chunk)
            if self._document is not None:
                self._document.feed(chunk)
                return True
        normalizer = self._normalizer
        general, idle = normalizer.slow_path_frames, normalizer.idle_frames
        frames = self._sse.feed(chunk)
        normalizer.feed(frames)
        self.size += len(chunk) + (normalizer.slow_path_frames - general) * _EVENT_OVERHEAD
        if self.size > MAX_MESSAGE_BYTES:
            _check_size(self.size)
        return len(frames) > normalizer.idle_frames - idle

    def _sniff(self, chunk: bytes) -> bytes:
        if self._document is None:
            earlier = self._opening
            self._opening += chunk[: _OPENING_BYTES * 2]
            opening = _significant(self._opening)
            if opening.startswith(b"{"):
                self._document = Document()
                return earlier + chunk
            self._is_stream = bool(
                _SSE_FIELD.search(opening[:_OPENING_BYTES].replace(b"\r", b"\n"))
            )
            if not opening:
                self._opening = self._opening[: len(BOM_UTF8)]
            elif not self._is_stream and len(opening) >= _OPENING_BYTES:
                raise self._foreign()
        return chunk

    def end(self) -> None:
        """The body has ended cleanly."""
        if self._document is not None:
            if self._streamed:
                self._normalizer.notice("not_a_stream", "A whole message came in place of events.")
            self._normalizer.play(play_message(self._document.data))
        elif not self._is_stream:
            opening = _significant(self._opening)
            if not any(field.startswith(opening) for field in (b"event", b"data", b"id", b"retry")):
                raise self._foreign()
            raise IncompleteResponse("the response was empty")
        else:
            self._check_unfinished_frame()
            # One unknown event may be a gateway's own, before a cut.
            if not self._normalizer.begun and len(self._normalizer.unknown_types) > 1:
                raise NotAnAPIResponse("is a stream of some other API", _significant(self._opening))

    def _check_unfinished_frame(self) -> None:
        """A frame that lacks its blank line is dropped, but an error must not be missed."""
        for name, data in self._sse.feed(b"\n\n"):
            with suppress(IncompleteResponse):
                event = decode_event(name, data) if data.rstrip().endswith(b"}") else None
                if event and event["type"] == "error":
                    raise InStreamError(event)

    def _foreign(self) -> NotAnAPIResponse:
        return NotAnAPIResponse(
            "is neither an event stream nor a message", _significant(self._opening)
        )


def _significant(opening: bytes) -> bytes:
    return b"" if BOM_UTF8.startswith(opening) else opening.removeprefix(BOM_UTF8).lstrip()


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise TooLarge(f"the message is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
