"""An asyncio stream."""

import asyncio
import inspect
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from .._core.steps import Invoke, Read, Release, Send, Sleep, Step, TransportFailure
from .._http.async_httpx import ClientPool, Exchange
from .._stream.sdk_events import StreamEvent
from .._stream.state import END, WAIT, BaseStream, Reader, StreamState, View
from .._types.events import Event
from .._types.message import Message, Output

T = TypeVar("T")
Item = TypeVar("Item")

# The HTTP library cancels the task too, for timers of its own, and swallows a cancellation of
# ours that comes in the same moment. So ours is repeated until the wait is over.
_REPEAT_SECONDS = 0.1


class TaskDeadline:
    """Ends a task's wait, at a deadline or on demand, without ending the task.

    It does what `asyncio.timeout` does, but keeps one timer across reads instead of one for each.
    """

    def __init__(self) -> None:
        self.task: asyncio.Task[object] | None = None
        """The task that is waiting."""
        self._deadline = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._cancellations = 0
        self._earlier_cancellations = 0

    def set(self, task: "asyncio.Task[object]", deadline: float) -> None:
        self.task, self._deadline = task, deadline
        self._earlier_cancellations = task.cancelling()
        if deadline < self._timer_due:
            self._start_timer(task)

    def _start_timer(self, task: "asyncio.Task[object]") -> None:
        self.stop_timer()
        self._timer_due = self._deadline
        self._timer = task.get_loop().call_later(self._deadline - time.monotonic(), self._check)

    def _check(self) -> None:
        self.stop_timer()
        if self.task is None or self._deadline == math.inf:
            return
        if time.monotonic() >= self._deadline:
            self.cancel_wait()
        else:
            self._start_timer(self.task)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = None, math.inf

    def cancel_wait(self) -> None:
        if self.task:
            self._cancellations += 1
            self.task.cancel()
            self._deadline = time.monotonic() + _REPEAT_SECONDS
            self._start_timer(self.task)

    def clear(self) -> bool:
        """The wait is over. Returns whether this deadline, and nothing else, has cancelled it."""
        task, self.task = self.task, None
        if not self._cancellations or task is None:
            return False
        for _ in range(self._cancellations):
            task.uncancel()
        self._cancellations = 0
        return task.cancelling() <= self._earlier_cancellations


async def _sleep(step: Sleep) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    if step.wakeup:
        step.wakeup.add_done_callback(wake)
    timer = loop.call_later(step.until - time.monotonic(), woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()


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
        state.attach(self._on_journal_change)
        pool.register(self)

    async def result(self) -> T:
        async for _ in AsyncReader(self, self._state.views.result):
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
            if self._state.reader_must_wait:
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
            elif self._waiters and not (task is self._read_ahead_worker and state.may_read_ahead):
                self._wake()

    async def _perform(self, step: Step, task: "asyncio.Task[object]") -> Any:
        if isinstance(step, Release):
            await self._release()
            return None
        self._event_loop = task.get_loop()
        self._deadline.set(task, step.deadline if isinstance(step, Send | Invoke) else math.inf)
        if isinstance(step, Send):
            self._exchange = self._pool.exchange(step.request.url)
            with step.scope():
                return await self._exchange.open(step)
        if isinstance(step, Invoke):
            value = await asyncio.to_thread(step.function)
            return await value if inspect.isawaitable(value) else value
        if isinstance(step, Sleep):
            await _sleep(step)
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
            if leaving := self._state.leaving:
                await _sleep(Sleep(math.inf, leaving))
        finally:
            self._wake()

    def _on_journal_change(self) -> None:
        self._soon(self._take_journal_change)

    def _take_journal_change(self) -> None:
        if self._state.take_loss():
            self._deadline.cancel_wait()
        self._wake()

    def _soon(self, action: Callable[[], None]) -> None:
        if self._event_loop:
            with suppress(RuntimeError):  # the loop has closed
                self._event_loop.call_soon_threadsafe(action)

    def _start_read_ahead(self) -> None:
        if self._read_ahead_worker is None and self._state.may_read_ahead:
            self._read_ahead_worker = asyncio.create_task(self._read_ahead(), name="rillet-read")

    async def _read_ahead(self) -> None:
        try:
            while (action := self._state.next_read_ahead()) is not END:
                await (self._wait() if action is WAIT else self._do(action, asyncio.current_task()))
        finally:
            self._read_ahead_worker = None
            self._wake()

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
        views = self._state.views
        return AsyncReader(self, views.sdk_events if self._adds_sdk_events else views.plain_events)

    async def __anext__(self) -> StreamEvent:
        return await anext(aiter(self))

    def events(self) -> AsyncIterator[Event]:
        """One well-formed response, with `retry`, `rewind` and `notice` events."""
        return AsyncReader(self, self._state.views.events)

    @property
    def text_stream(self) -> AsyncIterator[str]:
        """Each character of the answer once. Raises `RewindError` if a restart changes them."""
        return AsyncReader(self, self._state.views.text)

    def text_and_events(self) -> AsyncIterator[str | Event]:
        """`text_stream`, with the other events between its strings."""
        return AsyncReader(self, self._state.views.text_and_events)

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


class AsyncStoredEvents(AsyncStream):
    """What `runs.events` returns: iterating gives the events, each with its `number`."""

    _after = 0

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()


class AsyncRawStream(AsyncStream):
    """What `create(stream=True)` returns: iterating gives the append-only stream."""

    _adds_sdk_events = False
