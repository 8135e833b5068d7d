"""One call and its result. The result is valid at every moment, so the history always is."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from .._core.steps import Step
from .._json import Json, dump_json
from .._types.blocks import ToolUseBlock
from .._types.events import ToolResultEvent
from .results import ToolFailure, result_content
from .tool import Tool

if TYPE_CHECKING:
    from .._integrations.otel import Tracing

_MAX_ECHOED_INPUT = 2000


class ToolExecution:
    invoke: Callable[[], Any]

    def __init__(self, call: ToolUseBlock, tracing: "Tracing | None") -> None:
        self.call = call
        self.done = False
        self.is_async = False
        self.unparsed = False
        """Whether it was refused for input that is not JSON."""
        self.result: Json = {"type": "tool_result", "tool_use_id": call.id}
        """The block in the history. It is changed in place."""
        if "toolset_name" in call:
            self.result["toolset_name"] = call["toolset_name"]
        self._tracing = tracing
        self._error: Exception | None = None
        self._set_error_result("The call was not run: the run ended first.")

    def prepare(self, tools: dict[str, Tool[..., Any]]) -> None:
        """Find the tool and check the input. Refuses the call if it must not run."""
        call, tool = self.call, tools.get(str(self.call.name))
        if tool is None:
            self.refuse(f"There is no tool {call.name!r}. The tools are: {', '.join(tools)}.")
            return
        value = call.get("input")
        if value is None and tool.accept_repaired:
            value = copy.deepcopy(call.repaired_input)
        if value is None:
            report = {
                "INVALID_JSON": call.raw_input[:_MAX_ECHOED_INPUT],
                "error": f"The call was not run. Its input is {call.status}: {call.reason}.",
            }
            self.unparsed = True
            self.refuse(dump_json(report).decode())
            return
        try:
            self.invoke = tool._bind(value)
        except Exception as error:  # a model's own validator may raise anything
            self.refuse(f"The call was not run. Its input does not fit the schema: {error}")
        self.is_async = inspect.iscoroutinefunction(tool.function)

    def refuse(self, why: str) -> None:
        self._set_error_result(why)
        self.done = True

    def _set_error_result(self, why: str) -> None:
        self.result.update(content=why, is_error=True)

    def traced(self) -> AbstractContextManager[None]:
        """Around `running`, once."""
        if self._tracing:
            return self._tracing.tool(self.call, lambda: self._error)
        return nullcontext()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the tool. An exception becomes the result; an interrupt passes through."""
        self._set_error_result("The tool was interrupted. It may or may not have had its effect.")
        try:
            yield
        except Exception as error:
            self._error = error
            is_worded = isinstance(error, ToolFailure)
            self.refuse(str(error) if is_worded else f"{type(error).__name__}: {error}")

    def cancelled_itself(self) -> None:
        """The tool raised `CancelledError`, though nobody cancelled the run."""
        self._error = ToolFailure(
            "The tool raised CancelledError. It may or may not have had its effect."
        )
        self.refuse(str(self._error))

    def returned(self, value: Any) -> None:
        try:
            content = result_content(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"the tool ran, but its result is not JSON: {error}") from error
        self.result["content"] = content
        del self.result["is_error"]
        self.done = True

    def event(self) -> ToolResultEvent:
        return ToolResultEvent({"is_error": False} | self.result, call=self.call, error=self._error)


class RunTools(Step, frozen=True):
    """Run `executions`, each only once, until at least one more is done."""

    executions: list[ToolExecution]

    @property
    def during_pause(self) -> bool:
        return False
