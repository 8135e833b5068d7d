"""The append-only stream, for readers that can take nothing back.

When an answer restarts, it skips new text that repeats what it gave, and raises `RewindError` where
the two differ. For a reader of blocks, each block is also started once and gets no delta after its
stop. So whatever recovery might replace has to wait: a block until text that is not blank follows
it, and from the first client call on, everything until the turn is whole.
"""

from typing import Literal

from .._core.log import Log
from .._options import Hold
from .._types.blocks import THINKING_TYPES, ToolUseBlock
from .._types.builder import BlockBuilder
from .._types.errors import RewindError
from .._types.events import (
    NO_INDEX,
    BlockStopEvent,
    Event,
    Note,
    PlainDeltaEvent,
    Restarted,
    RewindEvent,
    TextDelta,
    block_stop,
    index_of,
    text_of,
    with_index,
)
from .._types.message import resumption_token
from .._types.tool_input import parse_tool_input
from .revisable import (
    NEVER_HELD,
    RESTARTED,
    EventStream,
    Holdback,
    HoldTurn,
    drop_rewound,
    rewind_error,
)

Reads = Literal["text", "blocks", "whole calls"]
"""What the reader cannot take back. With "whole calls", it would also repair and run a client call
whose input does not parse, so such a call is never ended."""


class AppendOnly(EventStream):
    def __init__(self, log: Log, hold: Hold, reads: Reads) -> None:
        holdback: Holdback | None = HoldTurn(log, hold) if hold == "all" else None
        if reads != "text":
            holdback = HoldBlocks(log, hold, whole_calls_only=reads == "whole calls")
        super().__init__(log, holdback)
        self._reads_blocks = reads != "text"
        # With "all", a withdrawn block is never shown, so its replay is new to the reader.
        self._hides_replayed = reads == "text" and hold != "all"
        self._to_skip, self._skipped = "", 0
        self._offset = 0
        """From a block's index in the answer to its index for the reader."""
        self._last_block = NO_INDEX
        """The reader's index of the last block that it was given."""
        self._error: RewindError | None = None

    def next(self) -> Event | None:
        if self._error:
            raise self._error
        if self.log.has_replayed_rewind:
            drop_rewound(self.log)
        ready = self._ready
        while ready or (self._holdback and self._holdback.fill()):
            event = ready.popleft()
            if type(event) is PlainDeltaEvent and not (self._to_skip or self._offset):
                self.log.read(event)
                return event
            if (given := self._read(event)) is not None:
                return given
        return None

    def next_text(self) -> str | None:
        while (event := self.next()) is not None:
            if event.type == "content_block_delta":
                delta = event.delta
                if delta.type == "text_delta" and delta.text:
                    return delta.text
        return None

    def next_text_or_event(self) -> str | Event | None:
        while (event := self.next()) is not None:
            if (text := text_of(event)) != "":
                return text or event
        return None

    def _read(self, event: Event) -> Event | None:
        """What the reader gets for `event`, if anything."""
        if event.type == "rewind":
            return self._rewind(event)
        self.log.read(event)
        if isinstance(event, Note):
            return None
        if event.type == "message_stop":
            # With a token, the next request replays the text.
            is_kept = (
                event.message.text.endswith(self._to_skip) and event.message.incomplete_content
            )
            if self._to_skip and not (is_kept or resumption_token(event.message)):
                raise self._fail("ends before the text already delivered does")
            self._offset = 0
            self._skip_no_more()
        if (text := text_of(event)) is not None:
            if self._hides_replayed and event.get("replayed"):
                self._new_part(text)
                return None
            if self._to_skip:
                return self._after_repeat(index_of(event), text)
        if not self._reads_blocks or (index := index_of(event)) == NO_INDEX:
            return event
        if self._to_skip:
            self._check_repeated_block(index)
            return None
        if event.type == "content_block_start":
            self._last_block = index + self._offset
        return with_index(event, index + self._offset)

    def _rewind(self, rewind: RewindEvent) -> Event | None:
        replaced, text = self.log.message.blocks[rewind.index :], self.log.text_from(rewind.index)
        if self._reads_blocks and not self._to_skip:
            if rewind.withdrawn and not replaced[0].closed:
                # The server's own way to take a block back, which clients that ask for it know.
                self.log.read(rewind)
                return block_stop(rewind.index + self._offset, {"incomplete": True})
            is_plain = all(map(_is_plain, replaced))
            last = replaced[-1]  # if it stayed empty, the API would refuse it in a later request
            if not (is_plain and last.type == "text" and last.text and not last.closed):
                self._ready.appendleft(rewind)  # for the stream that the reader turns to
                raise self._fail("replaces what was already delivered")
        if text:
            self.log.shown = self.log.shown or self.log.snapshot()
            self._to_skip, self._skipped = text + self._to_skip[self._skipped :], 0
        self.log.read(rewind)
        return None if self._reads_blocks else rewind

    def _after_repeat(self, index: int, text: str) -> Event | None:
        new = self._new_part(text)
        if self._reads_blocks and not self._to_skip:  # this block goes on in the reader's open one
            self._offset = self._last_block - index
        return PlainDeltaEvent(TextDelta(new), index + self._offset) if new else None

    def _check_repeated_block(self, index: int) -> None:
        if not _is_plain(self.log.message.blocks[index]):
            raise self._fail("has other blocks than those already delivered")

    def _new_part(self, text: str) -> str:
        expected = self._to_skip[self._skipped : self._skipped + len(text)]
        if not text.startswith(expected):
            raise self._fail("differs from the text already delivered")
        self._skipped += len(expected)
        if self._skipped == len(self._to_skip):
            self._skip_no_more()
        return text[len(expected) :]

    def _skip_no_more(self) -> None:
        self._to_skip, self._skipped, self.log.shown = "", 0, None

    def _fail(self, what: str) -> RewindError:
        self._error = rewind_error(f"{RESTARTED} {what}.", self.log.shown or self.log.snapshot())
        self.log.shown = None  # a later error carries what another stream has read since
        return self._error

    def let_go(self) -> None:
        """Hold as little as possible from now on, at the risk of a `RewindError`."""
        if isinstance(self._holdback, HoldBlocks):
            self._holdback.hold = "nothing"


def _is_plain(block: BlockBuilder) -> bool:
    """Thinking stays valid beside the same text. A search's results or a citation do not."""
    is_cited = block.citations or block.fields.get("citations")
    return block.type in ("text", *THINKING_TYPES) and not is_cited


class _Waiting:
    """The events of one block that have not been delivered."""

    def __init__(self, is_call: bool = False) -> None:
        self.is_call = is_call
        self.events: list[Event] = []
        self.stop: BlockStopEvent | None = None

    def all_events(self) -> list[Event]:
        return [*self.events, self.stop] if self.stop else self.events


class HoldBlocks(Holdback):
    """Gives the blocks one after another, each once it is certain."""

    def __init__(self, log: Log, hold: Hold, whole_calls_only: bool) -> None:
        super().__init__(log)
        self.hold = hold
        self._whole_calls_only = whole_calls_only
        self._error: RewindError | None = None
        self._reset()

    def _reset(self) -> None:
        self._opening: list[Event] = []  # `message_start`, which a restart may yet replace
        self._waiting: dict[int, _Waiting] = {}
        self._closing: list[Event] = []
        self._text_at = NO_INDEX  # the last block with text that may be delivered

    def fill(self) -> bool:
        if self._error:
            raise self._error
        unread = self._log.unread
        while not self.ready:
            if unread and type(event := unread[0]) is PlainDeltaEvent and self._flows(event.index):
                self.ready.append(unread.popleft())
            elif not self._release_first_block():
                if not unread:
                    return False
                self._take(unread[0])
                unread.popleft()  # only now, as another stream needs an event that raised
        return True

    def _flows(self, index: int) -> bool:
        delivered = self._log.message.blocks
        return index < len(delivered) and not delivered[index].closed

    def _release_first_block(self) -> bool:
        if self._opening and self.hold == "nothing":
            self.ready.append(self._opening.pop(0))
            return True
        if not self._waiting:
            return False
        index = next(iter(self._waiting))
        block, at_once = self._waiting[index], self.hold == "nothing"
        if block.events:
            if at_once or index <= self._text_at:
                self.ready += self._opening + block.events
                self._opening, block.events = [], []
        # A stop waits for the next text, since some gateways send a delta after it.
        elif block.stop and (index < self._text_at or (at_once and self._may_end(index))):
            self.ready.append(block.stop)
            del self._waiting[index]
        return bool(self.ready)

    def _may_end(self, index: int) -> bool:
        block = self._log.message.blocks[index]
        if not (self._whole_calls_only and block.type == "tool_use"):
            return True
        # The last block may yet turn out to have been cut by `max_tokens`.
        return len(self._waiting) > 1 and parse_tool_input(block.text).input is not None

    def _take(self, event: Event) -> None:
        if event.type == "content_block_delta":
            self._take_delta(event, event.index)
        elif event.type == "content_block_start":
            self._waiting[event.index] = _Waiting(event.content_block.type == "tool_use")
            self._waiting[event.index].events.append(event)
        elif event.type == "content_block_stop":
            self._waiting.setdefault(event.index, _Waiting()).stop = event
        elif event.type == "rewind":
            self._rewind(event)
        elif type(event) is Restarted:
            self._opening[:1] = [event.start] if self._opening else []
        elif event.type == "message_delta":
            self._closing.append(event)
        elif event.type == "message_stop":
            self._release_all(event)
        elif event.type == "message_start" or (self._opening and event.type not in NEVER_HELD):
            self._opening.append(event)
        else:
            self.ready.append(event)

    def _take_delta(self, event: Event, index: int) -> None:
        if index < len(self._log.message.blocks):
            if self._flows(index):
                self.ready.append(event)
            elif text_of(event) != "":
                raise self._fail("The server added to a block that it had already ended.")
            return
        self._waiting[index].events.append(event)
        if self.hold == "auto" and index > self._text_at and (text_of(event) or "").strip():
            earlier = (block for at, block in self._waiting.items() if at < index)
            if all(block.stop and not block.is_call for block in earlier):
                self._text_at = index

    def _rewind(self, rewind: RewindEvent) -> None:
        if rewind.index < len(self._log.message.blocks):
            self.ready.append(rewind)
        while self._waiting and next(reversed(self._waiting)) >= rewind.index:
            self._waiting.popitem()
        self._text_at = min(self._text_at, rewind.index - 1)

    def _release_all(self, stop: Event) -> None:
        content = stop.message.content if self._whole_calls_only else ()  # type: ignore[union-attr]
        broken = [
            index
            for index, block in enumerate(content)
            if isinstance(block, ToolUseBlock) and block.input is None
        ]
        if broken and broken[0] < len(self._log.message.blocks):
            raise self._fail("A tool call that had begun to be delivered was never completed.")
        self.ready += self._opening
        left_out = 0
        for index, block in self._waiting.items():
            if index in broken:
                left_out += 1
            else:
                self.ready += (with_index(event, index - left_out) for event in block.all_events())
        self.ready += (*self._closing, stop)
        self._reset()

    def _fail(self, cause: str) -> RewindError:
        self._error = rewind_error(cause, self._log.shown or self._log.snapshot())
        return self._error

    def waiting(self) -> list[Event]:
        blocks = [event for block in self._waiting.values() for event in block.all_events()]
        return [*self.ready, *self._opening, *blocks, *self._closing]

    def clear(self) -> None:
        super().clear()
        self._reset()
