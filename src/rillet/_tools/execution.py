"""Running a turn's calls. The outcome of each becomes a `tool_result` event."""

import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.log import Log
from .._core.steps import Clock, Flow, Sleep, Step, WaitForReader
from .._json import Json, dump_json
from .._types.blocks import ToolUseBlock
from .._types.events import ToolResultEvent, ToolStartEvent
from .._types.tool_input import ToolInput
from .history import EFFECT_UNKNOWN, INTERRUPTED, NOT_RUN, Call
from .results import MAX_RESULT_BYTES, ToolFailure, capped_text, result_content
from .tool import Tool, Tools

if TYPE_CHECKING:
    from .._integrations.otel import Tracing

T = TypeVar("T")

_MAX_ECHOED_INPUT = 2000
_STOPPED = "the run was stopped"


class ToolExecution:
    tool: Tool[..., Any]
    _invoke: Callable[[], Any]

    def __init__(
        self, call: Call, run_is_over: Callable[[], bool], tracing: "Tracing | None"
    ) -> None:
        self.call = call.block
        self.was_interrupted = call.state == "started"
        """Whether it was begun by a process that has since died."""
        self.call_to_approve = call.block
        """With the input that the tool will get, such as an enum's value in its right case."""
        self.is_announced = self.has_begun = self._is_awaited = False
        self.outcome: Future[ToolResultEvent] = Future()
        self.work: Future[None] | None = None
        """Done once the tool's own code has ended, which may be after its result."""
        self.may_still_write = False
        """Whether the tool has effects, and was given up on before it returned."""
        self._max_bytes = MAX_RESULT_BYTES
        self._run_is_over = run_is_over
        self._tracing = tracing
        self._lock = threading.RLock()  # a tool's thread may return just as its time is up

    @property
    def done(self) -> bool:
        return self.outcome.done()

    @property
    def is_at_work(self) -> bool:
        return self.work is not None and not self.work.done()

    @property
    def runs_on(self) -> bool:
        """Whether it is in a thread that nothing will stop, and that is expected to end."""
        return self.is_at_work and not self._is_awaited and self.tool.timeout is None

    def prepare(self, tools: Tools) -> None:
        """Find the tool and check the input. Refuses the call if it must not run."""
        call = self.call
        if call.toolset_name:
            self.refuse(f"The tool {call.name!r} of the toolset {call.toolset_name!r} cannot run.")
        elif tool := tools.get(str(call.name)):
            self.tool, self._max_bytes = tool, tool.max_result_bytes
            self._read_input()
        else:
            self.refuse(f"There is no tool {call.name!r}. The tools are: {', '.join(tools)}.")

    def _read_input(self) -> None:
        call = self.call
        if self.was_interrupted and not self.tool.idempotent:
            self.refuse(INTERRUPTED)
        elif (text := input_text(call, self.tool)) is None:
            error = f"The call was not run. Its input is {call.status}: {call.reason}."
            report = {"INVALID_JSON": call.raw_input[:_MAX_ECHOED_INPUT], "error": error}
            self.refuse(dump_json(report).decode())
        else:
            try:
                self._invoke, value = self.tool._bind(text)
            except Exception as fault:  # a model's own validator may raise anything
                self.refuse(f"The call was not run. Its input does not fit the schema: {fault}")
                return
            if call.status == "complete" and value != call.input:
                wire = call.to_dict() | {"input": value}
                self.call_to_approve = ToolUseBlock(wire, _parsed=ToolInput(text, value))

    def withdraw(self) -> None:
        """Make sure that it does not begin, unless it has."""
        with self._lock:
            if not self.has_begun:
                self.refuse(NOT_RUN)

    def skip(self, why: str) -> None:
        self.refuse(f"The call was not run: {why}.")

    def refuse(self, why: str, error: Exception | None = None, **fields: Any) -> None:
        if self.was_interrupted and not self.has_begun:  # "not run" would be untrue
            why = INTERRUPTED
        content = capped_text(why, self._max_bytes)
        self._settle({"content": content, **fields, "is_error": True}, error)

    def _settle(self, result: Json, error: Exception | None = None) -> None:
        """The first result stands, since the model may have seen it."""
        fields = {"type": "tool_result", "tool_use_id": self.call.id, **result}
        with self._lock:
            if not self.done:
                self.outcome.set_result(ToolResultEvent(fields, error=error))

    def when_done(self, report: Callable[[ToolResultEvent], None]) -> None:
        """For a tool that may outlast its run. `report` may be called in the tool's thread."""
        self.outcome.add_done_callback(lambda outcome: report(outcome.result()))

    def traced(self) -> AbstractContextManager[None]:
        """Around `start` and `finish`."""
        if self._tracing is None:
            return nullcontext()
        return self._tracing.tool(
            self.call, lambda: self.outcome.result().error if self.done else None
        )

    def start(self) -> Awaitable[Any] | None:
        """Call the tool, unless it is too late for that. An awaitable must go to `finish`."""
        if self._run_is_over():
            self.skip(_STOPPED)
        with self._lock:
            if self.done:
                return None
            self.has_begun = True
        with self._errors_as_result():
            if inspect.isawaitable(value := self._invoke()):
                return value
            self._returned(value)
        return None

    async def finish(self, awaitable: Awaitable[Any]) -> None:
        self._is_awaited = True
        with self._errors_as_result():
            self._returned(await awaitable)

    @contextmanager
    def _errors_as_result(self) -> Iterator[None]:
        """An interrupt passes through."""
        work = self.work = Future()
        try:
            yield
        except Exception as error:
            is_worded = isinstance(error, ToolFailure)
            self.refuse(str(error) if is_worded else f"{type(error).__name__}: {error}", error)
        finally:
            work.set_result(None)

    def _returned(self, value: Any) -> None:
        try:
            content = result_content(value, self._max_bytes)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"the tool ran, but its result is not JSON: {error}") from error
        self._settle({"content": content, "is_error": False})

    def cancelled_itself(self) -> None:
        """The tool raised `CancelledError`, though nobody cancelled the run."""
        error = ToolFailure(f"The tool raised CancelledError. {EFFECT_UNKNOWN}")
        self.refuse(str(error), error)

    def timed_out(self) -> None:
        # Even a cancelled tool may have left a thread, a process or a server at work.
        self.may_still_write = not (self.done or self.tool.read_only)
        error = TimeoutError(
            f"The tool timed out after {self.tool.timeout:g} seconds, and may still be running. "
            + EFFECT_UNKNOWN
        )
        self.refuse(str(error), error)


def input_text(call: ToolUseBlock, tool: Tool[..., Any] | None) -> str | None:
    """The JSON that `tool` would run on, if any. It has digits that `call.input` may have lost."""
    if call.status == "complete":
        return call.raw_input.strip() or "{}"
    if tool and tool.accept_repaired and call.repaired_input is not None:
        return dump_json(call.repaired_input).decode()
    return None


def wait_for_writers(executions: list[ToolExecution], clock: Clock) -> Flow[None]:
    """A write that timed out could undo a later one. It gets its time again, in which to end.

    If it does not, the later calls that write are refused.
    """
    writers = [each for each in executions if not (each.done or each.tool.read_only)]
    for late in executions:
        if writers and late.is_at_work:
            yield Sleep(clock.now() + (late.tool.timeout or 0), late.work)
            if late.is_at_work:
                why = f"an earlier call of {late.tool.name} timed out, and is still running"
                _skip_the_rest(writers, why)
                return


def run_calls(
    pending: list[ToolExecution], log: Log, sequential: bool | None, is_stopped: Callable[[], bool]
) -> Flow[None]:
    """Leaves in `pending` those whose result has not been reported."""
    while pending:
        finished = [execution for execution in pending if execution.done]
        log.extend([execution.outcome.result() for execution in finished])
        pending[:] = [execution for execution in pending if execution not in finished]
        if any(execution.may_still_write for execution in finished):
            _skip_the_rest(pending, "an earlier call timed out, and may still be running")
        yield WaitForReader()  # who may stop the run at a result
        if is_stopped():
            _skip_the_rest(pending, _STOPPED)
        if pending and not any(each.done and not each.is_announced for each in pending):
            together = _together(pending, sequential)
            for execution in together:
                if not execution.is_announced:
                    execution.is_announced = True
                    start = {"type": "tool_start", "tool_use_id": execution.call.id}
                    log.append(ToolStartEvent(start))
            yield RunTools(together)


def _together(pending: list[ToolExecution], sequential: bool | None) -> list[ToolExecution]:
    if sequential is None:
        return list(takewhile(lambda each: each.tool.read_only, pending)) or pending[:1]
    return pending[:1] if sequential else [*pending]


def _skip_the_rest(pending: list[ToolExecution], why: str) -> None:
    for execution in pending:
        if not execution.is_announced:
            execution.skip(why)


class RunTools(Step, frozen=True):
    """Run `executions`, each only once, until at least one more is done. They may overlap."""

    executions: list[ToolExecution]

    @property
    def during_pause(self) -> bool:
        return False


def in_thread(function: Callable[[], T], *, daemon: bool) -> Future[T]:
    """An executor would queue a turn's calls, and keep the process alive for one that hangs."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(function())
        except StopIteration as error:  # an asyncio future cannot hold it, and would never end
            future.set_exception(RuntimeError(f"The function raised {error!r}."))
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[work], name="rillet-tool", daemon=daemon).start()
    return future
