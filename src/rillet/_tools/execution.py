"""Running one call. Its outcome becomes a `tool_result` event."""

import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.steps import Clock, Flow, Sleep, Step
from .._json import dump_json
from .._types.blocks import ToolUseBlock
from .._types.events import ToolResultEvent
from .._types.tool_input import ToolInput
from .history import EFFECT_UNKNOWN, INTERRUPTED, NOT_RUN, Call
from .results import MAX_RESULT_BYTES, ToolFailure, capped_text, result_content
from .tool import Tool

if TYPE_CHECKING:
    from .._integrations.otel import Tracing

T = TypeVar("T")

_MAX_ECHOED_INPUT = 2000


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
        self.has_begun = self._is_awaited = self._was_denied = False
        self.result: ToolResultEvent | None = None
        self.may_still_write = False
        """Whether the tool has effects, and was given up on before it returned."""
        self.work: Future[None] | None = None
        """Done once the tool's own code has ended, which may be after its result."""
        self._max_bytes = MAX_RESULT_BYTES
        self._run_is_over = run_is_over
        self._tracing = tracing
        self._on_result: Callable[[ToolResultEvent], None] | None = None
        self._lock = threading.RLock()  # a tool's thread may return just as its time is up

    @property
    def done(self) -> bool:
        return self.result is not None

    @property
    def runs_on(self) -> bool:
        """Whether it is in a thread that nothing will stop, and that is expected to end."""
        is_at_work = self.work is not None and not self.work.done()
        return is_at_work and not self._is_awaited and self.tool.timeout is None

    def withdraw(self) -> None:
        """Make sure that it does not begin, unless it has."""
        with self._lock:
            if not self.has_begun:
                self.refuse(NOT_RUN)

    def when_done(self, report: Callable[[ToolResultEvent], None]) -> None:
        """For a tool that may outlast its run. `report` may be called in the tool's thread."""
        with self._lock:
            self._on_result = report
            if self.result:
                report(self.result)

    def prepare(self, tools: dict[str, Tool[..., Any]]) -> None:
        """Find the tool and check the input. Refuses the call if it must not run."""
        call = self.call
        if call.toolset_name:
            self.refuse(f"The tool {call.name!r} of the toolset {call.toolset_name!r} cannot run.")
            return
        if str(call.name) not in tools:
            self.refuse(f"There is no tool {call.name!r}. The tools are: {', '.join(tools)}.")
            return
        self.tool = tools[str(call.name)]
        self._max_bytes = self.tool.max_result_bytes
        if self.was_interrupted and not self.tool.idempotent:
            self.refuse(INTERRUPTED)
            return
        is_whole = call.status == "complete"
        if not (is_whole or (self.tool.accept_repaired and call.repaired_input is not None)):
            report = {
                "INVALID_JSON": call.raw_input[:_MAX_ECHOED_INPUT],
                "error": f"The call was not run. Its input is {call.status}: {call.reason}.",
            }
            self.refuse(dump_json(report).decode())
            return
        # The text has digits that `call.input` may have lost.
        text = call.raw_input if is_whole else dump_json(call.repaired_input).decode()
        try:
            self._invoke, value = self.tool._bind(text.strip() or "{}")
            if is_whole and value != call.input:
                wire = call.to_dict() | {"input": value}
                self.call_to_approve = ToolUseBlock(wire, _parsed=ToolInput(text, value))
        except Exception as error:  # a model's own validator may raise anything
            self.refuse(f"The call was not run. Its input does not fit the schema: {error}")

    def refuse(self, why: str, error: Exception | None = None) -> None:
        if self.was_interrupted and not self.has_begun:  # "not run" would be untrue
            why = INTERRUPTED
        self._settle(capped_text(why, self._max_bytes), is_error=True, error=error)

    def deny(self, why: str) -> None:
        """Its approval was refused."""
        self._was_denied = True
        self.refuse(why)

    def _settle(self, content: Any, is_error: bool, error: Exception | None = None) -> None:
        """The first result stands, since the model may have seen it."""
        with self._lock:
            if self.done:
                return
            fields = {"type": "tool_result", "tool_use_id": self.call.id, "content": content}
            denied = {"denied": True} if self._was_denied else {}
            self.result = ToolResultEvent(fields | denied | {"is_error": is_error}, error=error)
            if self._on_result:
                self._on_result(self.result)

    def traced(self) -> AbstractContextManager[None]:
        """Around `start` and `finish`."""
        if self._tracing:
            return self._tracing.tool(self.call, lambda: self.result.error if self.result else None)
        return nullcontext()

    def start(self) -> Awaitable[Any] | None:
        """Call the tool, unless it is too late for that. An awaitable must go to `finish`."""
        if self._run_is_over():
            self.refuse("The call was not run: the run was stopped.")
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
        self._settle(content, is_error=False)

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


def wait_for_writers(
    timed_out: list[ToolExecution], pending: list[ToolExecution], clock: Clock
) -> Flow[None]:
    """A write that timed out could undo a later one. It gets its time again, in which to end.

    If it does not, the `pending` calls that write are refused.
    """
    writers = [each for each in pending if not (each.done or each.tool.read_only)]
    for late in timed_out if writers else ():
        if late.work and not late.work.done():
            yield Sleep(clock.now() + (late.tool.timeout or 0), late.work)
        if late.work and not late.work.done():
            why = f"an earlier call of {late.tool.name} timed out, and is still running"
            for execution in writers:
                execution.refuse(f"The call was not run: {why}.")
            return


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
