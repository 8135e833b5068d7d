"""The scheduler that both shells share: what a stream does next, and how it ends.

The reader performs the flow's steps whenever it has nothing to deliver. During a pause a helper
thread or task performs them instead, and also while events are on their way into a journal, so that
the reader is free to take them once they are stored. `busy` keeps the two from doing so at once.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from enum import Enum, auto
from functools import cached_property
from typing import Any, Final, Generic, NamedTuple, TypeVar

from .._core.log import Log
from .._core.steps import Flow, Nested, Step, WaitForReader
from .._options import Hold
from .._types.errors import Error, StreamClosedError, UsageError
from .._types.events import Event
from .._types.http import Response
from .._types.message import Message
from .append_only import AppendOnly
from .revisable import EventStream, Revisable
from .sdk_events import StreamEvent, WithHelperEvents

T = TypeVar("T")
Item = TypeVar("Item", covariant=True)

# About the longest answer that a model writes today, so the server seldom has to wait.
PAUSE_BUFFER_BYTES = 4 << 20


class Signal(Enum):
    WAIT = auto()
    """Ask again once the stream has been resumed, or another thread's step is done."""
    END = auto()


WAIT: Final = Signal.WAIT
END: Final = Signal.END


class View(NamedTuple, Generic[Item]):
    """A way to read: one of the two streams, and a function that makes items of its events."""

    stream: EventStream
    next: Callable[[], Item | None]


class Views:
    """Each is kept, so that a second loop goes on where the first one stopped."""

    def __init__(self, log: Log, hold: Hold) -> None:
        self._log, self._hold = log, hold
        revisable, text = Revisable(log), AppendOnly(log, hold, "text")
        self.events: View[Event] = View(revisable, revisable.next)
        self.result: View[None] = View(revisable, revisable.drain)
        self.turns: View[Message] = View(revisable, revisable.next_turn)
        self.text: View[str] = View(text, text.next_text)
        self.text_and_events: View[str | Event] = View(text, text.next_text_or_event)

    @cached_property
    def plain_events(self) -> View[Event]:
        stream = AppendOnly(self._log, self._hold, "blocks")
        return View(stream, stream.next)

    @cached_property
    def sdk_events(self) -> View[StreamEvent]:
        stream = WithHelperEvents(self._log, self._hold)
        return View(stream, stream.next_with_helpers)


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

    def __init__(self, log: Log, flow: Flow[T], hold: Hold = "auto") -> None:
        self.log = log
        self.views = Views(log, hold)
        self.paused = False
        self.busy = False
        self.closed = False
        self.ended = False
        """Whether the flow has returned or failed. Its last events may still be unread."""
        self._flows: list[Flow[Any]] = [flow]  # each waits for the next
        self._step: Step = WaitForReader()  # reporting it starts the flow
        self._failure: Exception | None = None
        self._closer: object = None
        self._read_ahead = 0
        # Weak, since a loop that was left with `break` reads no more.
        self._reader: Callable[[], Reader[Any] | None] = _nobody
        self._stream = self.views.events.stream
        self._shell: Callable[[], Callable[[], None] | None] = _nobody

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
                while item is None and self.log.unstored and self.log.collect():
                    item = reader.view.next()
            except Error as error:
                self._reader = _nobody
                # The stream keeps its error, and a traceback there would keep the shell alive.
                raise self.attach_partial(copy(error.with_traceback(None))) from None
            if item is not None:
                reader.waiting = False
                return item
        reader.waiting = True
        if self.reader_must_wait:
            return WAIT
        if self.ended:
            if self._failure:  # the error carries what was held back too
                self._turn_to(self.views.result.stream)
                self.views.result.next()
            return self._end(owner)
        self._read_ahead, self.busy = 0, True
        return self._step

    @property
    def reader_must_wait(self) -> bool:
        return self.paused or self.busy or bool(self.log.unstored and self.may_read_ahead)

    def _admit(self, reader: Reader[Any], owner: object) -> None:
        current = self._reader()
        if reader.displaced:
            raise _second_reader()
        if current and current.owner is not owner and current.is_running(current.owner):
            # A loop that is between two items may have been left for good. So it does not stand in
            # the way of asking for the result, but it is told if it comes back.
            wants_result = reader.view is self.views.result
            if current.waiting or not (current is reader or wants_result):
                raise _second_reader()
            current.displaced = current is not reader
        reader.owner, self._reader = owner, weakref.ref(reader)
        self._turn_to(reader.view.stream)

    def _turn_to(self, stream: EventStream) -> None:
        if stream is not self._stream:
            self._stream.leave()
            self._stream = stream
            stream.enter()

    def _end(self, owner: object) -> Signal:
        """Raise, unless the answer is whole or the reader itself asked for no more."""
        self._reader = _nobody
        if self._failure or self._closer is not owner:
            self.final()
        return END

    def next_opening_step(self) -> Step | None:
        """The next step until a response begins or a retry is due. Raises if neither comes."""
        if self.log.opened or self.log.has_retried:
            return None
        if self.over:
            self.final()
            return None
        self.busy = True
        return self._step

    @property
    def may_read_ahead(self) -> bool:
        if self.over or not (self.paused or self.log.unstored):
            return False
        has_room = self._read_ahead < PAUSE_BUFFER_BYTES or not self.log.unread
        return has_room and self._step.during_pause

    def next_read_ahead(self) -> Step | Signal:
        """The next action of the helper that reads on during a pause."""
        if not self.may_read_ahead:
            return END
        if self.busy:
            return WAIT
        self.busy = True
        return self._step

    def advance(self, outcome: Any, is_error: bool = False) -> None:
        """Report a step's result, and run the flow up to its next step."""
        self.busy = False
        if self.paused or self.log.writer:
            self._read_ahead += len(outcome) if type(outcome) is bytes else 0
            if self._loss:
                outcome, is_error = self._loss, True
        flows = self._flows
        while flows and not self.closed:
            try:
                step = flows[-1].throw(outcome) if is_error else flows[-1].send(outcome)
            except StopIteration as returned:
                outcome, is_error = returned.value, False
                flows.pop()
            except Exception as error:  # the reader gets it after the events that came before it
                outcome, is_error = error, True
                flows.pop()
            else:
                if type(step) is not Nested:
                    self._step = step
                    return
                flows.append(step.flow)
                outcome, is_error = None, False
        if not flows:
            self.ended = True
            if is_error:
                self._failure = outcome
            else:
                self.result = outcome

    def fail(self, error: BaseException) -> None:
        """Report what a step raised. An interrupt, such as Ctrl-C, closes the stream."""
        if isinstance(error, Exception):
            self.advance(error, is_error=True)
        else:
            self.busy = False
            self.close()

    def attach(self, on_change: Callable[[], None]) -> None:
        """`on_change` is a method of the shell, and is called in the journal's thread."""
        self._shell = weakref.WeakMethod(on_change)

    def on_journal_change(self) -> None:
        if tell := self._shell():
            tell()

    @property
    def _loss(self) -> Exception | None:
        return self.log.writer.loss if self.log.writer else None

    @property
    def step_is_void(self) -> bool:
        """Whether the step in progress should end at once, as its result will not be used."""
        return self.closed or self._loss is not None

    def take_loss(self) -> bool:
        """Tell the flow if its run is lost. Returns true if a step must be interrupted first."""
        if self._loss and not self.over:
            if self.busy:
                return True
            self.advance(None)
        return False

    @property
    def leaving(self) -> Future[None] | None:
        """Once a closed flow has ended: done when its journal knows."""
        return None if self._flows else self.log.leaving

    def end_with(self, result: T) -> None:
        """For a flow that is closed when all that was left to do was to return."""
        self.result, self.ended = result, True

    def close(self, closer: object = None) -> None:
        """`closer` is the thread or task that asks for it, if one does."""
        if self.closed:
            return
        self.closed, self.paused, self._closer = True, False, closer
        if self._failure and self.log.has_news:  # the reader never got as far as that failure
            self._failure, self.ended = None, False
        self.log.close()

    def close_flow(self) -> None:
        """Let a closed flow record its last attempt. Only while no step is being performed."""
        while self._flows:
            self._flows.pop().close()

    def final(self) -> T:
        if self.ended and not self._failure:
            return self.result
        cause = "The stream was closed before the answer was complete."
        raise self.attach_partial(self._failure or StreamClosedError(cause, remedy="read_to_end"))

    def attach_partial(self, failure: Exception) -> Exception:
        """Put on an error what had arrived."""
        if isinstance(failure, Error):
            # What a closed stream was holding back is never read, but it had arrived.
            arrived = self.log.ahead() if self.closed else self.log.message
            if failure.partial is None and arrived.fields is not None:
                failure.partial = self.log.shown or arrived.build(
                    self.log.attempts, self.log.headers
                )
            failure.attempts = tuple(self.log.attempts)
            failure.request_id = failure.request_id or self.log.headers.request_id
        return failure


class BaseStream(Generic[T]):
    """What a sync and an async stream can say without waiting."""

    def __init__(self, state: StreamState[T]) -> None:
        self._state = state

    def __del__(self) -> None:
        # Or a run that was left with `break` would keep every other process out.
        if (state := getattr(self, "_state", None)) and state.log.writer:
            state.close()
            state.close_flow()

    @property
    def snapshot(self) -> Message:
        """The message as far as it has been read."""
        return self._state.log.snapshot()

    @property
    def current_message_snapshot(self) -> Message:
        """The official SDK's spelling."""
        return self.snapshot

    @property
    def response(self) -> Response | None:
        """The latest response's status and headers."""
        return self._state.log.response

    @property
    def request_id(self) -> str | None:
        return self._state.log.headers.request_id

    @property
    def paused(self) -> bool:
        return self._state.paused
