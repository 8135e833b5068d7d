"""An asyncio tool loop."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

from .._core.steps import Invoke, Step
from .._http.async_httpx import ClientPool
from .._tools.execution import RunTools, ToolExecution, in_thread
from .._tools.loop import BaseRun, ToolLoop
from .._types.message import Message, Output
from .stream import AsyncReader, AsyncStream


class AsyncRun(AsyncStream[Output], BaseRun):
    """A stream across turns. Calls run in order; neighbours that only read run together.

    A sync tool runs in a thread. Closing or cancelling the run cancels the async tools. A thread
    cannot be stopped, so a sync tool runs on, and its result enters `messages` when it is done.
    """

    def __init__(self, loop: ToolLoop, pool: ClientPool) -> None:
        super().__init__(loop.state, pool)
        self._loop = loop
        self._tasks: dict[ToolExecution, asyncio.Task[None]] = {}

    def turns(self) -> AsyncIterator[Message]:
        """Each turn's message, once its results are in `messages`."""
        return AsyncReader(self, self._state.views.turns)

    async def _perform(self, step: Step, task: "asyncio.Task[object]") -> Any:
        if isinstance(step, Invoke) and step.is_user_hook:
            self._deadline.set(task, math.inf)
            # A daemon, or a question that nobody answers would outlast Ctrl-C.
            value = await _call(step.function, step.function, daemon=True)
            return await value if inspect.isawaitable(value) else value
        if not isinstance(step, RunTools):
            return await super()._perform(step, task)
        self._deadline.set(task, math.inf)
        tasks = {
            execution: self._tasks.get(execution) or asyncio.create_task(_run(execution))
            for execution in step.executions
        }
        # Those of a lost lease run on, since stopping one halfway would help nobody.
        self._tasks = {each: old for each, old in self._tasks.items() if not old.done()} | tasks
        done, _ = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        for execution, finished in tasks.items():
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
    tool = execution.tool
    with execution.traced():
        try:
            async with asyncio.timeout(tool.timeout):
                rest = await _call(execution.start, tool.function, daemon=tool.timeout is not None)
                if rest is not None:
                    await execution.finish(rest)
        except TimeoutError:  # the tool's own exceptions have become its result
            execution.timed_out()


async def _call(start: Callable[[], Any], function: object, *, daemon: bool) -> Any:
    """`start` calls the user's `function`, which may block unless it is async."""
    if inspect.iscoroutinefunction(function):
        return start()
    return await asyncio.wrap_future(in_thread(start, daemon=daemon))
