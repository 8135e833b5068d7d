"""The scheduler that both shells share: what a stream does next, and how it ends.

The reader performs the flow's steps whenever it has nothing to deliver. During a pause a helper
thread or task performs them instead. `busy` keeps the two from doing so at once.
"""

import weakref
from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from typing import Any, Final, Generic, TypeVar

from .._core.steps import Flow, Read, Step, WaitForReader
from .._options import Hold
from .._types.errors import Error, StreamClosedError, UsageError
from .append_only import AppendOnlyView
from .inbox import Inbox
from .sdk_view import SDKView
from .text_view import TextView
from .views import DrainView, View

T = TypeVar("T")
Item = TypeVar("Item")

# About the longest answer that a model writes today, so the server seldom has to wait.
PAUSE_BUFFER_BYTES = 4 << 20


class Signal(Enum):
    WAIT = auto()
    """Ask again once the stream has been resumed, or another thread's step is done."""
    END = auto()


WAIT: Final = Signal.WAIT
END: Final = Signal.END


class Reader(Generic[Item]):
    """One loop over a stream. It may be handed from one thread or task to another."""

    def __init__(self, view: View[Item], is_running: Callable[[Any], bool]) -> None:
        """`is_running` says whether a thread or task is still alive."""
        self.view = view
        self.is_running = is_running
        self.owner: object = None
        self.waiting = False
        self.displaced = False


def _second_reader() -> UsageError:
    return UsageError(
        "Another thread or task is reading this stream, and two readers would each get only a "
        "part of it. Read it in one place, and pass on what you read."
    )


def _nobody() -> None:
    return None


class StreamState(Generic[T]):
    result: T

    def __init__(self, inbox: Inbox, flow: Flow[T], hold: Hold = "auto") -> None:
        self.inbox = inbox
        self.text_view = TextView(inbox, hold)
        self.hold = hold
        self.paused = False
        self.busy = False
        self.closed = False
        self.ended = False
        """Whether the flow has returned or failed. Its last events may still be queued."""
        self._flow = flow
        self._step: Step = WaitForReader()  # reporting it starts the flow
        self._failure: Exception | None = None
        self._closer: object = None
        self._read_ahead = 0
        # Weak, since a loop that was left with `break` reads no more.
        self._reader: Callable[[], Reader[Any] | None] = _nobody
        self._view: View[Any] | None = None

    @cached_property
    def sdk_view(self) -> SDKView:
        return SDKView(self.inbox, self.hold)

    @cached_property
    def append_only_view(self) -> AppendOnlyView:
        return AppendOnlyView(self.inbox, self.hold)

    @property
    def over(self) -> bool:
        return self.ended or self.closed

    def next_action(self, reader: Reader[Item], owner: object) -> Item | Step | Signal:
        """An item to deliver, a step to perform and then report, or a signal.

        `owner` is the thread or task that asks. If the answer cannot be had whole, this raises.
        """
        if self.closed:
            return self._end(owner)
        if owner is not reader.owner or reader is not self._reader():
            self._admit(reader, owner)
        if not self.paused:
            try:
                item = reader.view.next()
            except Error as error:
                self._reader = _nobody
                raise self.attach_partial(error) from None
            if item is not None:
                reader.waiting = False
                return item
        reader.waiting = True
        if self.paused or self.busy:
            return WAIT
        if self.ended:
            if self._failure:  # the error carries what was held back too
                reader.view.leave()
                DrainView(self.inbox).next()
            return self._end(owner)
        self._read_ahead, self.busy = 0, True
        return self._step

    def _admit(self, reader: Reader[Any], owner: object) -> None:
        current = self._reader()
        if reader.displaced:
            raise _second_reader()
        if current and current.owner is not owner and current.is_running(current.owner):
            # A loop that is between two items may have been left for good. So it does not stand in
            # the way of asking for the result, but it is told if it comes back.
            wants_result = isinstance(reader.view, DrainView)
            if current.waiting or not (current is reader or wants_result):
                raise _second_reader()
            current.displaced = current is not reader
        reader.owner, self._reader = owner, weakref.ref(reader)
        if reader.view is not self._view:
            if self._view:
                self._view.leave()
            self._view = reader.view

    def _end(self, owner: object) -> Signal:
        """Raise, unless the answer is whole or the reader itself asked for no more."""
        self._reader = _nobody
        if self._failure or self._closer is not owner:
            self.final()
        return END

    def next_opening_step(self) -> Step | None:
        """The next step until a response begins or a retry is due. Raises if neither comes."""
        if self.inbox.opened or self.inbox.queue:
            return None
        if self.over:
            self.final()
            return None
        self.busy = True
        return self._step

    @property
    def may_read_ahead(self) -> bool:
        if self.over or not self.paused:
            return False
        has_room = self._read_ahead < PAUSE_BUFFER_BYTES or not self.inbox.queue
        return has_room and self._step.during_pause

    def next_read_ahead(self) -> Step | Signal:
        """The next action of the helper that reads on during a pause."""
        if not self.may_read_ahead:
            return END
        if self.busy:
            return WAIT
        self.busy = True
        return self._step

    def advance(self, outcome: Any) -> None:
        """Report a step's result."""
        step = self._step
        if type(step) is not Read or not outcome or self.closed:
            self._resume(self._flow.send, outcome)
            return
        # Sending each chunk through the flow would resume seven nested generators for each delta.
        self.busy = False
        if self.paused:
            self._read_ahead += len(outcome)
        try:
            step.deadlines.end_read(step.feed(outcome))
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """Report what a step raised. An interrupt, such as Ctrl-C, closes the stream."""
        if isinstance(error, Exception):
            self._resume(self._flow.throw, error)
        else:
            self.busy = False
            self.close()

    def _resume(self, method: Callable[[Any], Step], outcome: Any) -> None:
        self.busy = False
        if self.closed:
            return
        try:
            self._step = method(outcome)
        except StopIteration as returned:
            self.result, self.ended = returned.value, True
        except Exception as error:  # the reader gets it after the events that came before it
            self._failure, self.ended = error, True

    def close(self, closer: object = None) -> None:
        """`closer` is the thread or task that asks for it, if one does."""
        if self.closed:
            return
        self.closed, self.paused, self._closer = True, False, closer
        if self.inbox.queue and self._failure:  # the reader never got as far as that failure
            self._failure, self.ended = None, False
        self.inbox.queue.clear()

    def close_flow(self) -> None:
        """Let a closed flow record its last attempt. Only while no step is being performed."""
        self._flow.close()

    def final(self) -> T:
        if self.ended and not self._failure:
            return self.result
        cause = "The stream was closed before the answer was complete."
        raise self.attach_partial(self._failure or StreamClosedError(cause, remedy="read_to_end"))

    def attach_partial(self, failure: Exception) -> Exception:
        """Put on an error what had arrived."""
        if isinstance(failure, Error):
            if failure.partial is None and self.inbox.delivered.fields is not None:
                failure.partial = self.text_view.shown or self.inbox.snapshot()
            failure.attempts = tuple(self.inbox.attempts)
            failure.request_id = failure.request_id or self.inbox.headers.request_id
        return failure
