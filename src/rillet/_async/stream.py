"""An asyncio stream."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from .._core.steps import Read, Release, Send, Sleep, Step, TransportFailure
from .._http.async_httpx import ClientPool, Exchange
from .._stream.base import BaseStream
from .._stream.state import Session
from .._stream.views import StreamEvent
from .._types.errors import Error
from .._types.events import Event
from .._types.message import Message
from .deadline import TaskDeadline

T = TypeVar("T")
Item = TypeVar("Item")


class _Reading(Generic[Item]):
    """Not an async generator: one that a `break` abandons leaves a clean-up task behind."""

    def __init__(self, driver: "Driver[Any]", view: Callable[[], Item | None]) -> None:
        self._driver = driver
        self._session = driver._session
        self._queue = driver._session.outbox.queue
        self._view = view

    def __aiter__(self) -> Self:
        self._session.reader = asyncio.current_task()
        return self

    async def __anext__(self) -> Item:
        session = self._session
        try:
            while True:
                if self._queue and not session.paused:
                    if (item := self._view()) is not None:
                        return item
                elif session.reader_must_wait():
                    await self._driver._wait_as_reader()
                elif step := session.take_step():
                    await self._driver._do(step)
                else:
                    break
        except Error as error:
            session.explain(error)
            raise
        session.end_iteration()
        raise StopAsyncIteration


class Driver(BaseStream[T]):
    """Performs a session's steps."""

    def __init__(self, session: Session[T], transport: ClientPool) -> None:
        super().__init__(session)
        self._transport = transport
        self._exchange: Exchange | None = None
        self._alarm = TaskDeadline()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._pump: asyncio.Task[None] | None = None
        transport.register(self)

    async def result(self) -> T:
        async for _ in _Reading(self, self._session.views.nothing):
            pass
        return self._session.final()

    async def _wait(self) -> None:
        loop = self._event_loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        await waiter

    async def _wait_as_reader(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._start_pump()
        try:
            if self._session.reader_must_wait():
                await self._wait()
        except asyncio.CancelledError:
            await self._close(None)
            raise

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _do(self, step: Step) -> None:
        session, alarm = self._session, self._alarm
        task: Any = asyncio.current_task(self._event_loop)  # finding the loop is a system call
        try:
            try:
                if type(step) is Read and self._exchange:
                    alarm.set(task, step.begin())
                    outcome: Any = await self._exchange.read()
                else:
                    outcome = await self._perform(step, task)
            except TransportFailure as failure:
                outcome = failure
            except asyncio.CancelledError:
                if not alarm.clear():
                    raise
                outcome = TransportFailure("deadline")
            finally:
                alarm.clear()
            session.advance(outcome)
        except BaseException as error:
            session.fail(error)
            raise
        finally:
            if session.ended or session.closed:
                await self._wind_up()
            elif self._waiters:
                self._wake()

    async def _perform(self, step: Step, task: "asyncio.Task[object]") -> Any:
        if isinstance(step, Release):
            await self._release()
            return None
        self._alarm.set(task, step.deadline if isinstance(step, Send) else math.inf)
        if isinstance(step, Send):
            self._exchange = self._transport.exchange(step.request.url)
            return await self._exchange.open(step)
        if isinstance(step, Sleep):
            await asyncio.sleep(step.until - time.monotonic())
        return None

    async def _release(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            await exchange.release()

    async def _wind_up(self) -> None:
        self._alarm.stop_timer()
        self._session.abandon()
        try:
            await self._release()
        finally:
            self._wake()

    def _start_pump(self) -> None:
        if self._pump is None and self._session.may_read_ahead:
            self._pump = asyncio.create_task(self._read_ahead(), name="rillet-pause")

    async def _read_ahead(self) -> None:
        session = self._session
        try:
            while session.may_read_ahead:
                if session.busy:
                    await self._wait()
                elif step := session.take_step():
                    with suppress(Exception):  # the session keeps it for the reader
                        await self._do(step)
        finally:
            self._pump = None

    async def close(self) -> None:
        """End the call at once, from any task. Closing a finished stream changes nothing."""
        await self._close(asyncio.current_task())

    async def _close(self, closer: object) -> None:
        session, pump = self._session, self._pump
        session.close(closer)
        if not session.busy:
            await self._wind_up()
        elif not self._is_inside_step():
            self._wake()
            self._alarm.ring()
            await self._wait()
        if pump:
            await asyncio.wait([pump])

    def _is_inside_step(self) -> bool:
        """Whether the step in progress is waiting for the current task."""
        return self._alarm.task is asyncio.current_task()


class AsyncStream(Driver[Message]):
    """One answer, as it is written. Use it in an `async with` block, and read it in one task.

    Reading raises a `rillet.Error`, with `partial`, if the answer cannot be had whole.
    Cancelling a read closes the stream.
    """

    _adds_sdk_events = True

    async def __aenter__(self) -> Self:
        """Send the first request. An error that no retry can mend is raised here."""
        session = self._session
        self._event_loop = asyncio.get_running_loop()
        try:
            while session.opening and (step := session.take_step()):
                await self._do(step)
        except Error as error:
            session.explain(error)
            raise
        session.check_opened()
        self._start_pump()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        """The official SDK's events. Raises `RewindError` rather than show text twice."""
        views = self._session.views
        view: Callable[[], StreamEvent | None]
        view = views.sdk_event if self._adds_sdk_events else views.raw_event
        return aiter(_Reading(self, view))

    async def __anext__(self) -> StreamEvent:
        return await anext(aiter(self))

    def events(self) -> AsyncIterator[Event]:
        """One well-formed response, with `retry`, `rewind` and `notice` events."""
        return _Reading(self, self._session.views.event)

    @property
    def text_stream(self) -> AsyncIterator[str]:
        """Each character of the answer once. Raises `RewindError` if a restart changes them."""
        return _Reading(self, self._session.views.text)

    def text_and_events(self) -> AsyncIterator[str | Event]:
        """`text_stream`, with the other events between its strings."""
        return _Reading(self, self._session.views.text_or_event)

    async def get_final_message(self) -> Message:
        """Read to the end, and return the whole message."""
        return await self.result()

    async def get_final_text(self) -> str:
        return (await self.result()).text

    async def until_done(self) -> None:
        await self.result()

    def pause(self) -> None:
        """Deliver nothing until `resume()`. The stream reads on into a bounded buffer.

        Neither is a coroutine, and both may be called from any thread.
        """
        self._session.paused = True
        self._soon(self._start_pump)

    def resume(self) -> None:
        self._session.paused = False
        self._soon(self._wake)

    def _soon(self, action: Callable[[], None]) -> None:
        if self._event_loop and not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(action)


class AsyncRawStream(AsyncStream):
    """What `create(stream=True)` returns: iterating gives the API's events alone."""

    _adds_sdk_events = False
