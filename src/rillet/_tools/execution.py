"""One call and its result. The result is valid at every moment, so the history always is."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from .._core.steps import Step
from .._json import Json, dump_json
from .._types.blocks import ToolUseBlock
from .._types.events import ToolResultEvent
from .._types.tool_input import ToolInput
from .results import MAX_RESULT_BYTES, ToolFailure, capped_text, result_content
from .tool import Tool

if TYPE_CHECKING:
    from .._integrations.otel import Tracing

_MAX_ECHOED_INPUT = 2000
_EFFECT_UNKNOWN = "It may or may not have had its effect."


class ToolExecution:
    tool: Tool[..., Any]
    _invoke: Callable[[], Any]

    def __init__(
        self, call: ToolUseBlock, run_is_over: Callable[[], bool], tracing: "Tracing | None"
    ) -> None:
        self.call = call
        self.call_to_approve = call
        """With the input that the tool will get, such as an enum's value in its right case."""
        self.done = False
        self.unparsed = False
        """Whether it was refused for input that is not JSON."""
        self.may_still_write = False
        """Whether the tool has effects, and was given up on before it returned."""
        self.result: Json = {"type": "tool_result", "tool_use_id": call.id}
        """The block in the history. It is changed in place, until the call is done."""
        if call.toolset_name:
            self.result["toolset_name"] = call.toolset_name
        self.result.update(content="The call was not run: the run ended first.", is_error=True)
        self._max_bytes = MAX_RESULT_BYTES
        self._run_is_over = run_is_over
        self._tracing = tracing
        self._error: Exception | None = None
        self._lock = threading.Lock()  # a tool's thread may return just as its time is up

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
        is_whole = call.status == "complete"
        if not (is_whole or (self.tool.accept_repaired and call.repaired_input is not None)):
            report = {
                "INVALID_JSON": call.raw_input[:_MAX_ECHOED_INPUT],
                "error": f"The call was not run. Its input is {call.status}: {call.reason}.",
            }
            self.unparsed = True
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
        self._settle(capped_text(why, self._max_bytes), is_error=True, error=error)

    def _settle(self, content: Any, is_error: bool, error: Exception | None = None) -> None:
        """The first result stands, since the model may have seen it."""
        with self._lock:
            if not self.done:
                self.result["content"] = content
                if not is_error:
                    del self.result["is_error"]
                self._error, self.done = error, True

    def traced(self) -> AbstractContextManager[None]:
        """Around `start` and `finish`."""
        if self._tracing:
            return self._tracing.tool(self.call, lambda: self._error)
        return nullcontext()

    def start(self) -> Awaitable[Any] | None:
        """Call the tool, unless it is too late for that. An awaitable must go to `finish`."""
        if self._run_is_over():
            self.refuse("The call was not run: the run was stopped.")
        with self._lock:
            if self.done:
                return None
            self.result["content"] = f"The tool was interrupted. {_EFFECT_UNKNOWN}"
        with self._errors_as_result():
            if inspect.isawaitable(value := self._invoke()):
                return value
            self._returned(value)
        return None

    async def finish(self, awaitable: Awaitable[Any]) -> None:
        with self._errors_as_result():
            self._returned(await awaitable)

    @contextmanager
    def _errors_as_result(self) -> Iterator[None]:
        """An interrupt passes through."""
        try:
            yield
        except Exception as error:
            is_worded = isinstance(error, ToolFailure)
            self.refuse(str(error) if is_worded else f"{type(error).__name__}: {error}", error)

    def _returned(self, value: Any) -> None:
        try:
            content = result_content(value, self._max_bytes)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"the tool ran, but its result is not JSON: {error}") from error
        self._settle(content, is_error=False)

    def cancelled_itself(self) -> None:
        """The tool raised `CancelledError`, though nobody cancelled the run."""
        error = ToolFailure(f"The tool raised CancelledError. {_EFFECT_UNKNOWN}")
        self.refuse(str(error), error)

    def timed_out(self) -> None:
        # Even a cancelled tool may have left a thread, a process or a server at work.
        self.may_still_write = not (self.done or self.tool.read_only)
        error = TimeoutError(
            f"The tool timed out after {self.tool.timeout:g} seconds, and may still be running. "
            + _EFFECT_UNKNOWN
        )
        self.refuse(str(error), error)

    def event(self) -> ToolResultEvent:
        return ToolResultEvent({"is_error": False} | self.result, call=self.call, error=self._error)


class RunTools(Step, frozen=True):
    """Run `executions`, each only once, until at least one more is done. They may overlap."""

    executions: list[ToolExecution]

    @property
    def during_pause(self) -> bool:
        return False
