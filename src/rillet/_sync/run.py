"""A blocking tool loop."""

import inspect
from collections.abc import Iterator
from typing import Any

from .._core.steps import Invoke, Step
from .._http.sync import ClientPool
from .._stream.views import TurnView
from .._tools.base_run import BaseRun
from .._tools.execution import RunTools, ToolExecution
from .._tools.loop import ToolLoop
from .._types.message import Message
from .stream import Stream


class Run(Stream, BaseRun):
    """A stream across turns. Tools run one after another, in the thread that reads."""

    def __init__(self, loop: ToolLoop, pool: ClientPool) -> None:
        super().__init__(loop.state, pool)
        self._loop = loop

    def turns(self) -> Iterator[Message]:
        """Each turn's message, once its results are in `messages`."""
        return self._read(TurnView(self._state.inbox))

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Invoke):
            return _finished(step.function())
        if isinstance(step, RunTools):
            return _run(step.jobs[0])
        return super()._perform(step)


def _run(job: ToolExecution) -> None:
    with job.running():
        job.returned(_finished(job.invoke()))


def _finished(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    import asyncio  # here, as it would slow the start of every program that has no async tool

    return asyncio.run(value)
