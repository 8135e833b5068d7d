"""A blocking tool loop."""

import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

from .._core.steps import Invoke, Step
from .._http.sync import ClientPool
from .._stream.views import TurnView
from .._tools.base_run import BaseRun
from .._tools.execution import RunTools, ToolExecution
from .._tools.loop import ToolLoop
from .._tools.tool import Tool
from .._types.errors import UsageError
from .._types.message import Message, Output
from .stream import Stream


class Run(Stream[Output], BaseRun):
    """A stream across turns. Tools run one after another, in the thread that reads."""

    def __init__(self, loop: ToolLoop, pool: ClientPool) -> None:
        if any(isinstance(tool, Tool) and tool._needs_event_loop for tool in loop.params["tools"]):
            raise UsageError(
                "MCP tools work only on the event loop of their session. Use AsyncClient there."
            )
        super().__init__(loop.state, pool)
        self._loop = loop

    def turns(self) -> Iterator[Message]:
        """Each turn's message, once its results are in `messages`."""
        return self._read(TurnView(self._state.inbox))

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Invoke):
            return _finished(step.function())
        if isinstance(step, RunTools):
            return _run(step.executions[0])
        return super()._perform(step)


def _run(execution: ToolExecution) -> None:
    try:
        with execution.traced(), execution.running():
            execution.returned(_finished(execution.invoke()))
    except BaseException as error:
        import asyncio

        if not isinstance(error, asyncio.CancelledError):
            raise
        execution.cancelled_itself()


def _finished(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    # Here, as they would slow the start of every program that has no async tool.
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    if asyncio._get_running_loop() is None:
        return asyncio.run(value)
    # This thread's loop, such as Jupyter's, is waiting for us and cannot run another.
    executor = ThreadPoolExecutor(1, thread_name_prefix="rillet-tool")
    try:
        return executor.submit(contextvars.copy_context().run, asyncio.run, value).result()
    finally:
        executor.shutdown(wait=False)
