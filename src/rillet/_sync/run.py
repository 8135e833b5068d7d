"""A blocking tool loop."""

import inspect
from collections.abc import Iterator
from typing import Any

from .._core.steps import Step
from .._http.sync import ClientPool
from .._tools.base_run import BaseRun
from .._tools.execution import Approve, RunTools, ToolExecution
from .._tools.loop import ToolLoop
from .._types.message import Message
from .stream import Stream


class Run(Stream, BaseRun):
    """A stream across turns. Tools run one after another, in the thread that reads."""

    def __init__(self, loop: ToolLoop, transport: ClientPool) -> None:
        super().__init__(loop.session, transport)
        self._loop = loop

    def turns(self) -> Iterator[Message]:
        """Each turn's message, once its results are in `messages`."""
        return self._read(self._session.views.turn)

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Approve):
            return _finished(step.hook(step.call))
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
