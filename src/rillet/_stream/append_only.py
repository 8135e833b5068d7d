"""A plain Messages stream, for readers that can take nothing back.

Blocks come one after another. Each is started once and gets no delta after its stop, and there is
no `rewind`. So whatever recovery might replace has to wait: a block until text that is not blank
follows it, and from the first client call on, everything until the turn is whole.
"""

from .._options import Hold
from .._types.blocks import ToolUseBlock
from .._types.errors import RewindError
from .._types.events import (
    BlockStopEvent,
    Event,
    PlainDeltaEvent,
    RestartEvent,
    RewindEvent,
    block_stop,
    text_of,
    with_index,
)
from .._types.message import Message
from .._types.tool_input import parse_tool_input
from .holdback import Buffering
from .inbox import Inbox
from .views import RESTARTED, View, rewind_error

_OURS = ("retry", "notice")


class AppendOnlyView(View[Event]):
    """Gives the API's events, and `retry` and `notice`. Raises `RewindError` if it cannot go on."""

    def __init__(self, inbox: Inbox, hold: Hold, whole_calls_only: bool = False) -> None:
        """With `whole_calls_only`, a client call whose input does not parse is never ended."""
        self._blocks = _HoldBlocks(inbox, hold, whole_calls_only)
        super().__init__(inbox, self._blocks)

    def next(self) -> Event | None:
        # Nearly every event is a delta of the block being delivered, and needs no holding.
        if (index := self._blocks.flowing) is not None:
            if not (queue := self._inbox.queue):
                return None
            if type(event := queue[0]) is PlainDeltaEvent and event.index == index:
                self._inbox.deliver(queue.popleft())
                return event
        return self._next_event()

    def next_deltas(self) -> list[PlainDeltaEvent] | None:
        """All that is ready, if it is only deltas of the block being delivered. Else `None`."""
        if (index := self._blocks.flowing) is None:
            return None
        queue = self._inbox.queue
        deltas: list[PlainDeltaEvent] = []
        while queue:
            if type(event := queue[0]) is not PlainDeltaEvent or event.index != index:
                return deltas or None
            self._inbox.delivered.apply(queue.popleft())
            deltas.append(event)
        return deltas

    def let_go(self) -> None:
        """Hold as little as possible from now on, at the risk of a `RewindError`."""
        self._blocks.hold, self._blocks.flowing = "nothing", None


class _Waiting:
    """The events of one block that have not been delivered."""

    def __init__(self, is_call: bool = False) -> None:
        self.is_call = is_call
        self.events: list[Event] = []
        self.stop: BlockStopEvent | None = None


class _HoldBlocks(Buffering):
    def __init__(self, inbox: Inbox, hold: Hold, whole_calls_only: bool) -> None:
        super().__init__(inbox)
        self.hold = hold
        self._whole_calls_only = whole_calls_only
        self._error: RewindError | None = None
        self._reset()

    def _reset(self) -> None:
        self.flowing: int | None = None
        """The open block that is being delivered, while nothing else can be released."""
        self._opening: list[Event] = []  # `message_start`, which a restart may yet replace
        self._waiting: dict[int, _Waiting] = {}
        self._closing: list[Event] = []
        self._text_at = -1  # the last block with text that may be delivered

    def fill(self) -> bool:
        if self._error:
            raise self._error
        queue, self.flowing = self._inbox.queue, None
        while not self.ready:
            if not self._release_first_block():
                if not queue:
                    delivered = self._inbox.delivered.blocks
                    if delivered and not delivered[-1].closed:
                        self.flowing = len(delivered) - 1
                    return False
                self._take(queue[0])
                queue.popleft()  # only now, as another view needs an event that raised
        return True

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
        block = self._inbox.delivered.blocks[index]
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
        elif type(event) is RestartEvent:
            self._opening[:1] = [event.start] * bool(self._opening)
        elif event.type == "message_delta":
            self._closing.append(event)
        elif event.type == "message_stop":
            self._release_all(event.message)
            self.ready.append(event)
        elif event.type == "message_start" or (self._opening and event.type not in _OURS):
            self._opening.append(event)
        else:
            self.ready.append(event)

    def _take_delta(self, event: Event, index: int) -> None:
        delivered = self._inbox.delivered.blocks
        if index < len(delivered):
            if not delivered[index].closed:
                self.ready.append(event)
            elif text_of(event) != "":
                raise self._fail("The server added to a block that it had already ended.")
            return
        self._waiting[index].events.append(event)
        if self.hold == "auto" and index > self._text_at and (text_of(event) or "").strip():
            earlier = (block for at, block in self._waiting.items() if at < index)
            if all(block.stop and not block.is_call for block in earlier):
                self._text_at = index

    def _rewind(self, event: RewindEvent) -> None:
        delivered = self._inbox.delivered.blocks
        if event.index < len(delivered):
            if not event._withdrawn or delivered[event.index].closed:
                raise self._fail(f"{RESTARTED} replaces what was already delivered.")
            # The server's own way to take a block back, which the clients that ask for it know.
            self.ready.append(block_stop(event.index, {"incomplete": True}))
        while self._waiting and next(reversed(self._waiting)) >= event.index:
            self._waiting.popitem()
        self._text_at = min(self._text_at, event.index - 1)

    def _release_all(self, message: Message) -> None:
        broken = {
            index
            for index, block in enumerate(message.content)
            if self._whole_calls_only and isinstance(block, ToolUseBlock) and block.input is None
        }
        if min(broken, default=len(message.content)) < len(self._inbox.delivered.blocks):
            raise self._fail("A tool call that had begun to be delivered was never completed.")
        self.ready += self._opening
        left_out = 0
        for index, block in self._waiting.items():
            if index in broken:
                left_out += 1
            else:
                self.ready += (with_index(event, index - left_out) for event in _all_of(block))
        self.ready += self._closing
        self._reset()

    def _fail(self, cause: str) -> RewindError:
        self._error = rewind_error(cause, self._inbox.snapshot())
        return self._error

    def put_back(self) -> None:
        blocks = [event for block in self._waiting.values() for event in _all_of(block)]
        self._return_to_queue([*self._opening, *blocks, *self._closing])
        self._reset()


def _all_of(block: _Waiting) -> list[Event]:
    return [*block.events, block.stop] if block.stop else block.events
