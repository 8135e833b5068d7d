"""A blocking stream."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar

from .._core.steps import Invoke, Read, Release, Send, Sleep, Step
from .._http.sync import ClientPool, Exchange
from .._stream.state import END, WAIT, BaseStream, Reader, StreamState, View
from .._types.events import Event
from .._types.message import Message, Output

if TYPE_CHECKING:
    from .._stream.sdk_events import StreamEvent

T = TypeVar("T")
Item = TypeVar("Item")

# How long `close()` waits for an interrupted thread to let go of its socket.
_HANDOVER_SECONDS = 0.25


class Driver(BaseStream[T]):
    """Performs a stream's steps. The lock guards its state; no step is performed under it."""

    def __init__(self, state: StreamState[T], pool: ClientPool) -> None:
        super().__init__(state)
        self._pool = pool
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting = 0
        self._exchange: Exchange | None = None
        self._alarm: SimpleQueue[object] | None = None
        self._busy_thread: int | None = None
        self._read_ahead_worker: threading.Thread | None = None
        state.attach(self._on_journal_change)
        pool.register(self)

    def result(self) -> T:
        for _ in self._read(self._state.views.result):
            pass
        return self._state.final()

    def _read(self, view: View[Item]) -> Iterator[Item]:
        state, reader = self._state, Reader(view, threading.Thread.is_alive)
        while True:
            thread = threading.current_thread()
            try:
                with self._lock:
                    while (action := state.next_action(reader, thread)) is WAIT:
                        self._start_read_ahead()
                        self._wait()
                if isinstance(action, Step):
                    self._do(action)
                    continue
            except Exception:  # the state has seen to it
                raise
            except BaseException:
                self._close(None)
                raise
            if action is END:
                return
            yield action

    def _wait(self, seconds: float | None = None) -> None:
        self._waiting += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._waiting -= 1

    def _do(self, step: Step, reads_ahead: bool = False) -> None:
        state = self._state
        self._busy_thread = threading.get_ident()
        try:
            if type(step) is Read and self._exchange:
                outcome: Any = self._exchange.read(step)
            else:
                outcome = self._perform(step)
            with self._lock:
                state.advance(outcome)
                if not (reads_ahead and state.may_read_ahead):
                    self._after_step()
        except BaseException as error:
            with self._lock:
                state.fail(error)
                self._after_step()
            if not isinstance(error, Exception):
                raise

    def _after_step(self) -> None:
        if self._state.over:
            self._release()
            self._state.close_flow()
        if self._waiting:
            self._changed.notify_all()

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Send):
            exchange = self._exchange = Exchange()
            with step.scope():
                return None if self._state.step_is_void else exchange.open(self._pool, step)
        if isinstance(step, Invoke):
            return step.function()
        if isinstance(step, Release):
            self._release()
        elif isinstance(step, Sleep):
            self._sleep(step)
        return None

    def _sleep(self, step: Sleep) -> None:
        # Not `_changed`: the call that wakes this one holds its own lock, and must not need ours.
        alarm = self._alarm = SimpleQueue()
        if step.wakeup:
            step.wakeup.add_done_callback(alarm.put)
        while not self._state.step_is_void and (left := step.until - time.monotonic()) > 0:
            with suppress(Empty):
                alarm.get(timeout=min(left, threading.TIMEOUT_MAX))
                return

    def _release(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.release()

    def _start_read_ahead(self) -> None:
        if self._read_ahead_worker is None and self._state.may_read_ahead:
            worker = threading.Thread(target=self._read_ahead, name="rillet-read", daemon=True)
            self._read_ahead_worker = worker
            worker.start()

    def _read_ahead(self) -> None:
        while True:
            with self._lock:
                while (action := self._state.next_read_ahead()) is WAIT:
                    self._wait()
                if action is END:
                    self._read_ahead_worker = None
                    self._changed.notify_all()
                    return
            self._do(action, reads_ahead=True)

    def _on_journal_change(self) -> None:
        with self._lock:
            if self._state.take_loss():
                self._interrupt_step()
            self._changed.notify_all()

    def _interrupt_step(self) -> None:
        if self._alarm:
            self._alarm.put(None)
        if exchange := self._exchange:
            exchange.interrupt()

    def close(self) -> None:
        """End the call at once, from any thread. Closing a finished stream changes nothing."""
        self._close(threading.current_thread())

    def _close(self, closer: threading.Thread | None) -> None:
        state = self._state
        with self._lock:
            state.close(closer)
            self._changed.notify_all()
            if state.busy:
                self._interrupt_step()
                if self._busy_thread != threading.get_ident():
                    self._wait(_HANDOVER_SECONDS)
            if not state.busy:
                self._after_step()
            worker = self._read_ahead_worker
        if worker and worker is not threading.current_thread():
            worker.join(_HANDOVER_SECONDS)
        if leaving := state.leaving:
            leaving.result()


class Stream(Driver[Message[Output]]):
    """One answer, as it is written. Use it in a `with` block, and read it in one thread.

    Reading raises a `rillet.Error`, with `partial`, if the answer cannot be had whole.
    Ctrl-C during a read closes the stream.
    """

    _adds_sdk_events = True

    def __enter__(self) -> Self:
        """Send the first request. An error that no retry can mend is raised here."""
        try:
            while True:
                with self._lock:
                    step = self._state.next_opening_step()
                if step is None:
                    break
                self._do(step)
        except BaseException:
            self._close(None)
            raise
        with self._lock:
            self._start_read_ahead()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator["StreamEvent"]:
        """The official SDK's events. Raises `RewindError` rather than show text twice."""
        views = self._state.views
        return self._read(views.sdk_events if self._adds_sdk_events else views.plain_events)

    def __next__(self) -> "StreamEvent":
        return next(iter(self))

    def events(self) -> Iterator[Event]:
        """One well-formed response, with `retry`, `rewind` and `notice` events."""
        return self._read(self._state.views.events)

    @property
    def text_stream(self) -> Iterator[str]:
        """Each character of the answer once. Raises `RewindError` if a restart changes them."""
        return self._read(self._state.views.text)

    def text_and_events(self) -> Iterator[str | Event]:
        """`text_stream`, with the other events between its strings."""
        return self._read(self._state.views.text_and_events)

    def get_final_message(self) -> Message[Output]:
        """Read to the end, and return the whole message."""
        return self.result()

    def get_final_text(self) -> str:
        return self.result().text

    def until_done(self) -> None:
        self.result()

    @property
    def snapshot(self) -> Message:
        """The message as far as it has been read."""
        with self._lock:
            return super().snapshot

    def pause(self) -> None:
        """Deliver nothing until `resume()`. The stream reads on into a bounded buffer."""
        with self._lock:
            self._state.paused = True
            self._start_read_ahead()

    def resume(self) -> None:
        with self._lock:
            self._state.paused = False
            self._changed.notify_all()


class StoredEvents(Stream):
    """What `runs.events` returns: iterating gives the events, each with its `number`."""

    def __iter__(self) -> Iterator[Event]:
        return self.events()


class RawStream(Stream):
    """What `create(stream=True)` returns: iterating gives the append-only stream."""

    _adds_sdk_events = False
