"""A successful response's body, whatever its content type claims: a stream, or one message."""

import re
from codecs import BOM_UTF8
from contextlib import suppress

from .._json import Json, parse_json
from .errors import IncompleteResponse, InStreamError, NotAnAPIResponse, TooLarge
from .normalize import Normalizer
from .sse import SSEDecoder, decode_event

MAX_MESSAGE_BYTES = 256 << 20
# An event that is more than a plain delta takes more memory than its bytes. Charging for that
# makes the limit hold against a flood of tiny blocks too.
_EVENT_OVERHEAD = 512
_OPENING_BYTES = 4096
_SSE_FIELD = re.compile(rb"^(?:data|event|id|retry)?:", re.MULTILINE)
_JSON_LINES = re.compile(rb"\{.*\}\r?\n\{")
_NEITHER = "is neither an event stream nor a message"


class Document:
    """A body that should be one JSON object."""

    def __init__(self) -> None:
        self.data = bytearray()

    def feed(self, chunk: bytes) -> None:
        _check_size(len(self.data) + len(chunk))
        self.data += chunk

    @property
    def opening(self) -> bytes:
        return _significant(bytes(self.data[:_OPENING_BYTES]))

    def finish(self, field: str, kind: type) -> Json:
        """The object, which must have a `field` of that `kind`."""
        document = self.parse()
        if not isinstance(document.get(field), kind):
            raise NotAnAPIResponse(f"has no {field!r}", self.opening)
        return document

    def parse(self) -> Json:
        opening = self.opening
        try:
            document = parse_json(self.data)
        except ValueError:
            if _JSON_LINES.match(opening):
                raise NotAnAPIResponse("is JSON lines, not a Messages stream", opening) from None
            if opening[:1] in (b"{", b""):
                raise IncompleteResponse("the JSON body does not decode", opening) from None
            document = None
        if not isinstance(document, dict):
            raise NotAnAPIResponse("is not a JSON object", opening)
        if document.get("type") == "error" or document.get("error"):
            raise InStreamError(document)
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
        """Returns whether the answer moved on."""
        if not self._is_stream:
            chunk = self._sniff(chunk)
            if self._document is not None:
                self._document.feed(chunk)
                return True
        earlier = self._normalizer.slow_path_frames
        moved_on = self._normalizer.feed(self._sse.feed(chunk))
        self.size += len(chunk) + (self._normalizer.slow_path_frames - earlier) * _EVENT_OVERHEAD
        if self.size > MAX_MESSAGE_BYTES:
            _check_size(self.size)
        return moved_on

    def _sniff(self, chunk: bytes) -> bytes:
        if self._document is None:
            earlier = self._opening
            self._opening += chunk[: _OPENING_BYTES * 2]
            opening = _significant(self._opening)
            if opening.startswith(b"{"):
                self._document = Document()
                return earlier + chunk
            lines = opening[:_OPENING_BYTES].replace(b"\r", b"\n")
            self._is_stream = bool(_SSE_FIELD.search(lines))
            if not opening:
                self._opening = self._opening[: len(BOM_UTF8)]
            elif not self._is_stream and len(opening) >= _OPENING_BYTES:
                raise NotAnAPIResponse(_NEITHER, opening)
        return chunk

    def end(self) -> None:
        """The body has ended cleanly."""
        opening = _significant(self._opening)
        if self._document is not None:
            self._play_message(self._document)
        elif self._is_stream:
            self._check_unfinished_frame()
            # One unknown event may be a gateway's own, before a cut.
            if not self._normalizer.begun and len(self._normalizer.unknown_types) > 1:
                raise NotAnAPIResponse("is a stream of some other API", opening)
        elif any(field.startswith(opening) for field in (b"event", b"data", b"id", b"retry")):
            raise IncompleteResponse("the response was empty")
        else:
            raise NotAnAPIResponse(_NEITHER, opening)

    def _play_message(self, document: Document) -> None:
        if self._streamed:
            self._normalizer.notice("not_a_stream", "A whole message came in place of events.")
        message = document.parse()
        if message.get("type") != "message" and not isinstance(message.get("content"), list):
            raise NotAnAPIResponse("is not a message", document.opening)
        self._normalizer.play({"type": "message_start", "message": message})
        self._normalizer.play({"type": "message_stop"})

    def _check_unfinished_frame(self) -> None:
        """A frame that lacks its blank line is dropped, but an error must not be missed."""
        for name, data in self._sse.feed(b"\n\n"):
            with suppress(IncompleteResponse):
                event = decode_event(name, data) if data.rstrip().endswith(b"}") else None
                if event and event["type"] == "error":
                    raise InStreamError(event)


def _significant(opening: bytes) -> bytes:
    return b"" if BOM_UTF8.startswith(opening) else opening.removeprefix(BOM_UTF8).lstrip()


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise TooLarge(f"the message is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
