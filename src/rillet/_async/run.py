"""An asyncio tool loop."""

import asyncio
import contextvars
import inspect
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._core.steps import Step
from .._http.async_httpx import ClientPool
from .._stream.views import TurnView
from .._tools.base_run import BaseRun
from .._tools.execution import RunTools, ToolExecution
from .._tools.loop import ToolLoop
from .._types.message import Message, Output
from .stream import AsyncReader, AsyncStream


class AsyncRun(AsyncStream[Output], BaseRun):
    """A stream across turns. One turn's calls run at once, unless `sequential`.

    A sync tool runs in a thread. Closing or cancelling the run cancels the async tools. A thread
    cannot be stopped, so a sync tool runs on, and its result enters `messages` when it is done.
    """

    def __init__(self, loop: ToolLoop, pool: ClientPool) -> None:
        super().__init__(loop.state, pool)
        self._loop = loop
        self._tasks: dict[ToolExecution, asyncio.Task[None]] = {}

    def turns(self) -> AsyncIterator[Message]:
        """Each turn's message, once its results are in `messages`."""
        return AsyncReader(self, TurnView(self._state.inbox))

    async def _perform(self, step: Step, task: "asyncio.Task[object]") -> Any:
        if not isinstance(step, RunTools):
            return await super()._perform(step, task)
        self._deadline.set(task, math.inf)
        self._tasks = {
            execution: self._tasks.get(execution) or asyncio.create_task(_run(execution))
            for execution in step.executions
        }
        done, _ = await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        for execution, finished in self._tasks.items():
            if finished.cancelled():  # not by us: we cancel only once this step has ended
                execution.cancelled_itself()
            elif finished in done:
                finished.result()
        return None

    def _is_inside_step(self) -> bool:
        return super()._is_inside_step() or asyncio.current_task() in self._tasks.values()

    async def _clean_up(self) -> None:
        tasks = [task for task in self._tasks.values() if task is not asyncio.current_task()]
        self._tasks = {}
        for task in tasks:
            task.cancel()
        await super()._clean_up()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _run(execution: ToolExecution) -> None:
    with execution.traced(), execution.running():
        value = execution.invoke() if execution.is_async else await _in_thread(execution)
        if not execution.done:
            execution.returned(await value)


async def _in_thread(execution: ToolExecution) -> Any:
    """Returns an awaitable if that is what the tool gave; else the thread has set the result."""

    def work() -> Any:
        with execution.running():
            if inspect.isawaitable(value := execution.invoke()):
                return value
            execution.returned(value)
        return None

    # The loop's default executor has few threads, so a turn's calls would queue behind each other.
    executor = ThreadPoolExecutor(1, thread_name_prefix="rillet-tool")
    future = executor.submit(contextvars.copy_context().run, work)
    executor.shutdown(wait=False)
    return await asyncio.wrap_future(future)
