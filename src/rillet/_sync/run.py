"""A blocking tool loop."""

import inspect
from collections.abc import Awaitable, Iterator
from functools import partial
from typing import Any

from .._core.steps import Invoke, Step
from .._http.sync import ClientPool
from .._tools.execution import RunTools, ToolExecution, in_thread
from .._tools.loop import BaseRun, ToolLoop
from .._tools.tool import Tool
from .._types.errors import UsageError
from .._types.message import Message, Output
from .stream import Stream


class Run(Stream[Output], BaseRun):
    """A stream across turns. Tools run one after another, in the thread that reads.

    A tool with a `timeout` runs in a thread of its own, so that the run can go on without it.
    """

    def __init__(self, loop: ToolLoop, pool: ClientPool) -> None:
        if any(isinstance(tool, Tool) and tool._needs_event_loop for tool in loop.params["tools"]):
            raise UsageError(
                "MCP tools work only on the event loop of their session. Use AsyncClient there."
            )
        super().__init__(loop.state, pool)
        self._loop = loop

    def turns(self) -> Iterator[Message]:
        """Each turn's message, once its results are in `messages`."""
        return self._read(self._state.views.turns)

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Invoke):
            value = step.function()
            return _awaited(value) if inspect.isawaitable(value) else value
        if isinstance(step, RunTools):
            return _run(step.executions[0])
        return super()._perform(step)


def _run(execution: ToolExecution) -> None:
    timeout = execution.tool.timeout
    with execution.traced():
        try:
            if timeout is None:
                _call(execution)
            else:
                in_thread(partial(_call, execution), daemon=True).result(timeout)
        except TimeoutError:  # the tool's own exceptions have become its result
            execution.timed_out()
        except BaseException as error:
            import asyncio

            if not isinstance(error, asyncio.CancelledError):
                raise
            execution.cancelled_itself()


def _call(execution: ToolExecution) -> None:
    if (awaitable := execution.start()) is not None:
        _awaited(execution.finish(awaitable), execution.tool.timeout)


def _awaited(awaitable: Awaitable[Any], timeout: float | None = None) -> Any:
    import asyncio  # here, as it would slow the start of every program that has no async tool

    run = partial(asyncio.run, asyncio.wait_for(awaitable, timeout))
    if asyncio._get_running_loop() is None:
        return run()
    # This thread's loop, such as Jupyter's, is waiting for us and cannot run another.
    return in_thread(run, daemon=False).result()
