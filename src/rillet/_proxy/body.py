"""The body of a relayed answer, as views whose items are bytes."""

from collections.abc import Callable

import msgspec

from .._json import encode_json
from .._stream.append_only import AppendOnlyView
from .._stream.inbox import Inbox
from .._stream.views import View
from .._types.blocks import ToolUseBlock
from .._types.errors import Error
from .._types.events import PlainDeltaEvent
from .._types.record import wire_of
from .._wire.sse import encode_frame

# Until the status line has gone, a failure can be an HTTP error, which clients handle best.
STATUS_SECONDS = 15.0
PING_SECONDS = 10.0
# Some clients give up after 300 s without an event, and pings do not count.
HOLD_SECONDS = 240.0

_PING = encode_frame({"type": "ping"})
_DELTA_OPENING = b"event: content_block_delta\ndata: "
_OWN_EVENTS = ("retry", "notice")
_encode = msgspec.json.Encoder().encode


class StreamBody(View[bytes]):
    """A Messages stream. Each item has all the events that are ready."""

    def __init__(self, inbox: Inbox, events: AppendOnlyView, now: Callable[[], float]) -> None:
        super().__init__(inbox)
        self._events = events
        self._now = now
        self._error: Error | None = None
        self._has_begun = False
        self._last_event = self._last_ping = now()

    def next(self) -> bytes | None:
        # Nearly every call finds a few deltas of the open block, or nothing.
        if (deltas := self._events.next_deltas()) is not None:
            if not deltas:
                return None
            self._last_event = self._now()
            parts: list[bytes] = []
            for delta in deltas:
                parts += (_DELTA_OPENING, _encode(delta), b"\n\n")
            return b"".join(parts)
        if frames := self._take_frames():
            return frames
        if self._error:
            raise self._error
        # For a shell with no timer: its caller needs a response in order to close it.
        if not self._has_begun and self._inbox.opened and self._now() >= self.keep_alive_due:
            return self.keep_alive()
        return None

    def _take_frames(self) -> bytes:
        """An error waits until the frames before it have been given."""
        if self._error:
            return b""
        frames: list[bytes] = []
        try:
            while (event := self._events.next()) is not None:
                if isinstance(event, PlainDeltaEvent):
                    frames += (_DELTA_OPENING, _encode(event), b"\n\n")
                elif event.type not in _OWN_EVENTS:
                    frames.append(encode_frame(wire_of(event)))
        except Error as error:
            self._error = error
        if frames:
            self._has_begun, self._last_event = True, self._now()
        return b"".join(frames)

    @property
    def keep_alive_due(self) -> float:
        """The time at which to send `keep_alive()`, unless an item comes first."""
        wait = PING_SECONDS if self._has_begun else STATUS_SECONDS
        return max(self._last_event, self._last_ping) + wait

    def keep_alive(self) -> bytes:
        """A ping, or what has been held for too long."""
        self._has_begun, self._last_ping = True, self._now()
        if self._last_ping - self._last_event >= HOLD_SECONDS:
            self._events.let_go()
        return self._take_frames() or _PING


class WholeMessageBody(View[bytes]):
    """One whole message, for a call that is not streamed."""

    def next(self) -> bytes | None:
        while (event := self._next_event()) is not None:
            if event.type == "message_stop":
                content = [
                    wire_of(block)
                    for block in event.message.content
                    if not isinstance(block, ToolUseBlock) or block.status == "complete"
                ]
                return encode_json(wire_of(event.message) | {"content": content})
        return None
