"""A blocking stream."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self, TypeVar

from .._core.steps import Read, Release, Send, Sleep, Step, TransportFailure
from .._http.sync import ClientPool, Exchange
from .._stream.base import BaseStream
from .._stream.state import Session
from .._stream.views import StreamEvent
from .._types.errors import Error
from .._types.events import Event
from .._types.message import Message

T = TypeVar("T")
Item = TypeVar("Item")

# How long `close()` waits for an interrupted thread to let go of its socket.
_HANDOVER_SECONDS = 0.25


class Driver(BaseStream[T]):
    """Performs a session's steps. The lock guards the session; no step is performed under it."""

    def __init__(self, session: Session[T], transport: ClientPool) -> None:
        super().__init__(session)
        self._transport = transport
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting = 0
        self._exchange: Exchange | None = None
        self._performer: int | None = None
        self._pump: threading.Thread | None = None
        transport.register(self)

    def result(self) -> T:
        for _ in self._read(self._session.views.nothing):
            pass
        return self._session.final()

    def _read(self, view: Callable[[], Item | None]) -> Iterator[Item]:
        session, queue, lock = self._session, self._session.outbox.queue, self._lock
        session.reader = threading.get_ident()
        while True:
            try:
                with lock:
                    while session.reader_must_wait():
                        self._start_pump()
                        self._wait()
                    if queue:
                        step, item = None, view()
                    elif (step := session.take_step()) is None:
                        break
                if step is not None:
                    self._do(step)
                    continue
            except Error as error:
                session.explain(error)
                raise
            except BaseException:
                self._close(None)
                raise
            if item is not None:
                yield item
        session.end_iteration()

    def _wait(self, seconds: float | None = None) -> None:
        self._waiting += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._waiting -= 1

    def _do(self, step: Step) -> None:
        session = self._session
        self._performer = threading.get_ident()
        try:
            try:
                if type(step) is Read and self._exchange:
                    outcome: Any = self._exchange.read(step)
                else:
                    outcome = self._perform(step)
            except TransportFailure as failure:
                outcome = failure
            with self._lock:
                session.advance(outcome)
                self._after_step()
        except BaseException as error:
            with self._lock:
                session.fail(error)
                self._after_step()
            raise

    def _after_step(self) -> None:
        if self._session.over:
            self._release()
            self._session.abandon()
        if self._waiting:
            self._changed.notify_all()

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Send):
            exchange = self._exchange = Exchange()
            return None if self._session.closed else exchange.open(self._transport, step)
        if isinstance(step, Release):
            self._release()
        elif isinstance(step, Sleep):
            with self._lock:
                while not self._session.closed and (left := step.until - time.monotonic()) > 0:
                    self._wait(min(left, threading.TIMEOUT_MAX))
        return None

    def _release(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.release()

    def _start_pump(self) -> None:
        if self._pump is None and self._session.may_read_ahead:
            self._pump = threading.Thread(target=self._read_ahead, name="rillet-pause", daemon=True)
            self._pump.start()

    def _read_ahead(self) -> None:
        session = self._session
        while True:
            with self._lock:
                while session.busy and session.may_read_ahead:
                    self._wait()
                if not session.may_read_ahead or (step := session.take_step()) is None:
                    self._pump = None
                    return
            with suppress(Exception):  # the session keeps it for the reader
                self._do(step)

    def close(self) -> None:
        """End the call at once, from any thread. Closing a finished stream changes nothing."""
        self._close(threading.get_ident())

    def _close(self, closer: int | None) -> None:
        session = self._session
        with self._lock:
            session.close(closer)
            self._changed.notify_all()
            if session.busy:
                if exchange := self._exchange:
                    exchange.line.interrupt()
                if self._performer != threading.get_ident():
                    self._wait(_HANDOVER_SECONDS)
            if not session.busy:
                self._after_step()
            pump = self._pump
        if pump and pump is not threading.current_thread():
            pump.join(_HANDOVER_SECONDS)


class Stream(Driver[Message]):
    """One answer, as it is written. Use it in a `with` block, and read it in one thread.

    Reading raises a `rillet.Error`, with `partial`, if the answer cannot be had whole.
    Ctrl-C during a read closes the stream.
    """

    _adds_sdk_events = True

    def __enter__(self) -> Self:
        """Send the first request. An error that no retry can mend is raised here."""
        session = self._session
        try:
            while session.opening:
                with self._lock:
                    step = session.take_step()
                if step:
                    self._do(step)
            session.check_opened()
        except BaseException as error:
            self._close(None)
            session.explain(error)
            raise
        with self._lock:
            self._start_pump()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[StreamEvent]:
        """The official SDK's events. Raises `RewindError` rather than show text twice."""
        views = self._session.views
        return self._read(views.sdk_event if self._adds_sdk_events else views.raw_event)

    def __next__(self) -> StreamEvent:
        return next(iter(self))

    def events(self) -> Iterator[Event]:
        """One well-formed response, with `retry`, `rewind` and `notice` events."""
        return self._read(self._session.views.event)

    @property
    def text_stream(self) -> Iterator[str]:
        """Each character of the answer once. Raises `RewindError` if a restart changes them."""
        return self._read(self._session.views.text)

    def text_and_events(self) -> Iterator[str | Event]:
        """`text_stream`, with the other events between its strings."""
        return self._read(self._session.views.text_or_event)

    def get_final_message(self) -> Message:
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
            self._session.paused = True
            self._start_pump()

    def resume(self) -> None:
        with self._lock:
            self._session.paused = False
            self._changed.notify_all()


class RawStream(Stream):
    """What `create(stream=True)` returns: iterating gives the API's events alone."""

    _adds_sdk_events = False
