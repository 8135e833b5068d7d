"""What both shells share about a stream: whose move it is, and how it ends.

The reader performs the flow's steps whenever it has nothing to deliver. During a pause a helper
thread or task performs them instead. `busy` keeps the two from doing so at once.
"""

from typing import Any, Generic, TypeVar

from .._core.steps import Flow, Step, TransportFailure, WaitForReader
from .._types.errors import Error, StreamClosedError
from .outbox import Outbox
from .views import Views

T = TypeVar("T")

# About the longest answer that a model writes today, so the server seldom has to wait.
PAUSE_BUFFER_BYTES = 4 << 20


class Session(Generic[T]):
    result: T

    def __init__(self, outbox: Outbox, flow: Flow[T]) -> None:
        self.outbox = outbox
        self.views = Views(outbox)
        self.paused = False
        self.busy = False
        self.closed = False
        self.ended = False
        """Whether the flow has returned or failed. Its last events may still be queued."""
        self.reader: object = None
        """The thread or task that last began to read."""
        self._flow = flow
        self._step: Step = WaitForReader()  # reporting it starts the flow
        self._failure: BaseException | None = None
        self._closed_by_reader = False
        self._read_ahead = 0

    @property
    def over(self) -> bool:
        return self.ended or self.closed

    def reader_must_wait(self) -> bool:
        return (self.paused or (self.busy and not self.outbox.queue)) and not self.closed

    def take_step(self) -> Step | None:
        """The next step, to be performed and then reported. `None` if there are no more."""
        if self.ended or self.closed:
            return None
        if not self.outbox.queue:
            self._read_ahead = 0
        self.busy = True
        return self._step

    def advance(self, outcome: Any) -> None:
        self.busy = False
        if self.closed:
            return
        try:
            if isinstance(outcome, TransportFailure):
                self._step = self._flow.throw(outcome)
            else:
                if self.paused and isinstance(outcome, bytes):
                    self._read_ahead += len(outcome)
                self._step = self._flow.send(outcome)
        except StopIteration as returned:
            self.result, self.ended = returned.value, True
        except Error as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """A step or the flow has raised. An interrupt, such as Ctrl-C, closes the stream."""
        self.busy = False
        if not isinstance(error, Exception):
            self.close()
        elif not self.closed:
            self._failure, self.ended = error, True

    @property
    def opening(self) -> bool:
        return not (self.outbox.answered or self.over)

    @property
    def may_read_ahead(self) -> bool:
        if self.over or not self.paused:
            return False
        has_room = self._read_ahead < PAUSE_BUFFER_BYTES or not self.outbox.queue
        return has_room and self._step.during_pause

    def close(self, closer: object = None) -> None:
        """`closer` is the thread or task that asks for it, if one does."""
        if self.closed:
            return
        self.closed = True
        self.paused = False
        self._closed_by_reader = closer is not None and closer == self.reader
        if self.outbox.queue and self._failure:  # the reader never got as far as that failure
            self._failure, self.ended = None, False
        self.outbox.queue.clear()

    def abandon(self) -> None:
        """Let a closed flow record its last attempt. Only while no step is being performed."""
        self._flow.close()

    def end_iteration(self) -> None:
        """Raise, unless the answer is whole or the reader itself asked for no more."""
        if self._failure or not self._closed_by_reader:
            self.final()

    def check_opened(self) -> None:
        if not self.outbox.answered:
            self.final()

    def final(self) -> T:
        if self.ended and not self._failure:
            return self.result
        failure = self._failure or StreamClosedError(
            "The stream was closed before the answer was complete. What arrived is in "
            "error.partial; for all of it, read to the end inside the with block."
        )
        raise self.explain(failure)

    def explain(self, failure: BaseException) -> BaseException:
        """Put on an error what had arrived."""
        if isinstance(failure, Error):
            if failure.partial is None and self.outbox.seen.fields is not None:
                failure.partial = self.views.shown or self.outbox.snapshot()
            failure.attempts = tuple(self.outbox.attempts)
            failure.request_id = failure.request_id or self.outbox.headers.request_id
        return failure
