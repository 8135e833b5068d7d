"""An asyncio stream."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, Self, TypeVar

from .._core.steps import Invoke, Read, Release, Send, Sleep, Step
from .._core.transport_failure import TransportFailure
from .._http.async_httpx import ClientPool, Exchange
from .._stream.base import BaseStream
from .._stream.sdk_view import StreamEvent
from .._stream.state import END, WAIT, Reader, StreamState
from .._stream.text_view import TextAndEventsView
from .._stream.views import DrainView, EventView, View
from .._types.events import Event
from .._types.message import Message, Output
from .deadline import TaskDeadline
from .sleep import sleep

T = TypeVar("T")
Item = TypeVar("Item")


def _is_running(task: "asyncio.Task[object] | None") -> bool:
    return task is not None and not task.done()


class AsyncReader(Reader[Item]):
    """Not an async generator: one that a `break` abandons leaves a clean-up task behind."""

    def __init__(self, driver: "Driver[Any]", view: View[Item]) -> None:
        super().__init__(view, _is_running)
        self._driver = driver

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        driver = self._driver
        task: Any = asyncio.current_task(driver._event_loop)  # finding the loop is a system call
        while True:
            action = driver._state.next_action(self, task)
            if isinstance(action, Step):
                await driver._do(action, task)
            elif action is WAIT:
                await driver._wait_as_reader()
            elif action is END:
                raise StopAsyncIteration
            else:
                return action


class Driver(BaseStream[T]):
    """Performs a stream's steps."""

    def __init__(self, state: StreamState[T], pool: ClientPool) -> None:
        super().__init__(state)
        self._pool = pool
        self._exchange: Exchange | None = None
        self._deadline = TaskDeadline()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._read_ahead_worker: asyncio.Task[None] | None = None
        pool.register(self)

    async def result(self) -> T:
        async for _ in AsyncReader(self, DrainView(self._state.inbox)):
            pass
        return self._state.final()

    async def _wait(self) -> None:
        loop = self._event_loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        await waiter

    async def _wait_as_reader(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._start_read_ahead()
        try:
            # Another thread may have resumed it before there was a loop to tell.
            if self._state.paused or self._state.busy:
                await self._wait()
        except asyncio.CancelledError:
            await self._close(None)
            raise

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _do(self, step: Step, task: Any) -> None:
        state, deadline = self._state, self._deadline
        try:
            if type(step) is Read and self._exchange:
                deadline.set(task, step.deadlines.begin_read())
                outcome: Any = await self._exchange.read()
            else:
                outcome = await self._perform(step, task)
            deadline.clear()
            state.advance(outcome)
        except BaseException as error:
            if deadline.clear() and isinstance(error, asyncio.CancelledError):
                state.fail(TransportFailure("deadline"))
            else:
                state.fail(error)
                if not isinstance(error, Exception):
                    raise
        finally:
            if state.ended or state.closed:
                await self._clean_up()
            elif self._waiters:
                self._wake()

    async def _perform(self, step: Step, task: "asyncio.Task[object]") -> Any:
        if isinstance(step, Release):
            await self._release()
            return None
        self._deadline.set(task, step.deadline if isinstance(step, Send | Invoke) else math.inf)
        if isinstance(step, Send):
            self._event_loop = task.get_loop()
            self._exchange = self._pool.exchange(step.request.url)
            with step.scope():
                return await self._exchange.open(step)
        if isinstance(step, Invoke):
            value = await asyncio.to_thread(step.function)
            return await value if inspect.isawaitable(value) else value
        if isinstance(step, Sleep):
            await sleep(step)
        return None

    async def _release(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            await exchange.release()

    async def _clean_up(self) -> None:
        self._deadline.stop_timer()
        self._state.close_flow()
        try:
            await self._release()
        finally:
            self._wake()

    def _start_read_ahead(self) -> None:
        if self._read_ahead_worker is None and self._state.may_read_ahead:
            self._read_ahead_worker = asyncio.create_task(self._read_ahead(), name="rillet-pause")

    async def _read_ahead(self) -> None:
        try:
            while (action := self._state.next_read_ahead()) is not END:
                await (self._wait() if action is WAIT else self._do(action, asyncio.current_task()))
        finally:
            self._read_ahead_worker = None

    async def close(self) -> None:
        """End the call at once, from any task. Closing a finished stream changes nothing."""
        await self._close(asyncio.current_task())

    async def _close(self, closer: object) -> None:
        state, worker = self._state, self._read_ahead_worker
        state.close(closer)
        if not state.busy:
            await self._clean_up()
        elif not self._is_inside_step():
            self._wake()
            self._deadline.cancel_wait()
            await self._wait()
        if worker:
            await asyncio.wait([worker])

    def _is_inside_step(self) -> bool:
        """Whether the step in progress is waiting for the current task."""
        return self._deadline.task is asyncio.current_task()


class AsyncStream(Driver[Message[Output]]):
    """One answer, as it is written. Use it in an `async with` block, and read it in one task.

    Reading raises a `rillet.Error`, with `partial`, if the answer cannot be had whole.
    Cancelling a read closes the stream.
    """

    _adds_sdk_events = True

    async def __aenter__(self) -> Self:
        """Send the first request. An error that no retry can mend is raised here."""
        self._event_loop = asyncio.get_running_loop()
        while step := self._state.next_opening_step():
            await self._do(step, asyncio.current_task())
        self._start_read_ahead()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        """The official SDK's events. Raises `RewindError` rather than show text twice."""
        state = self._state
        return AsyncReader(
            self, state.sdk_view if self._adds_sdk_events else state.append_only_view
        )

    async def __anext__(self) -> StreamEvent:
        return await anext(aiter(self))

    def events(self) -> AsyncIterator[Event]:
        """One well-formed response, with `retry`, `rewind` and `notice` events."""
        return AsyncReader(self, EventView(self._state.inbox))

    @property
    def text_stream(self) -> AsyncIterator[str]:
        """Each character of the answer once. Raises `RewindError` if a restart changes them."""
        return AsyncReader(self, self._state.text_view)

    def text_and_events(self) -> AsyncIterator[str | Event]:
        """`text_stream`, with the other events between its strings."""
        return AsyncReader(self, TextAndEventsView(self._state.inbox, self._state.text_view))

    async def get_final_message(self) -> Message[Output]:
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
        self._state.paused = True
        self._soon(self._start_read_ahead)

    def resume(self) -> None:
        self._state.paused = False
        self._soon(self._wake)

    def _soon(self, action: Callable[[], None]) -> None:
        if self._event_loop and not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(action)


class AsyncRawStream(AsyncStream):
    """What `create(stream=True)` returns: iterating gives the append-only view."""

    _adds_sdk_events = False
