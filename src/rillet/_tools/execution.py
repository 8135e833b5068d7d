"""One call and its result. The result is valid at every moment, so the history always is."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import msgspec

from .._core.steps import Step
from .._json import Json, dump_json
from .._types.blocks import ToolUseBlock
from .._types.events import ToolResultEvent
from .._types.record import Record
from .tool import Tool

# Each type of block that a result may hold, and a field that tells it from look-alike data.
_RESULT_BLOCKS = {
    "text": "text",
    "image": "source",
    "document": "source",
    "search_result": "content",
    "tool_reference": "tool_name",
}
_MAX_ECHOED_INPUT = 2000


class ToolExecution:
    invoke: Callable[[], Any]

    def __init__(self, call: ToolUseBlock) -> None:
        self.call = call
        self.done = False
        self.is_async = False
        self.result: Json = {"type": "tool_result", "tool_use_id": call.id}
        """The block in the history. It is changed in place."""
        if "toolset_name" in call:
            self.result["toolset_name"] = call["toolset_name"]
        self._error: Exception | None = None
        self._set_error_result("The call was not run: the run ended first.")

    def prepare(self, tools: dict[str, Tool[..., Any]]) -> None:
        """Find the tool and check the input. Refuses the job if it must not run."""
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

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the tool. An exception becomes the result; an interrupt passes through."""
        self._set_error_result("The tool was interrupted. It may or may not have had its effect.")
        try:
            yield
        except Exception as error:
            self._error = error
            self.refuse(f"{type(error).__name__}: {error}")

    def returned(self, value: Any) -> None:
        try:
            content = _content(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"the tool ran, but its result is not JSON: {error}") from error
        self.result["content"] = content
        del self.result["is_error"]
        self.done = True

    def event(self) -> ToolResultEvent:
        return ToolResultEvent({"is_error": False} | self.result, call=self.call, error=self._error)


def _content(value: Any) -> str | list[Json]:
    if value is None or isinstance(value, str):
        return value or ""
    data = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
    blocks = list(data) if isinstance(data, list | tuple) else [data]
    blocks = [{"type": "text", "text": item} if isinstance(item, str) else item for item in blocks]
    only_strings = isinstance(data, list | tuple) and all(isinstance(item, str) for item in data)
    if only_strings or isinstance(data, str) or not all(map(_is_block, blocks)):
        return data if isinstance(data, str) else dump_json(data).decode()
    # The API refuses a blank text block.
    return [
        block for block in blocks if block["type"] != "text" or str(block["text"]).strip()
    ] or ""


def _is_block(item: object) -> bool:
    return isinstance(item, dict) and _RESULT_BLOCKS.get(str(item.get("type"))) in item


def _plain(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"it holds a {type(value).__name__}")


class Approve(Step):
    """Ask `hook` about `call`; the result is its answer."""

    during_pause = False

    def __init__(self, hook: Callable[[ToolUseBlock], Any], call: ToolUseBlock) -> None:
        self.hook = hook
        self.call = call


class RunTools(Step):
    """Run `jobs`, each only once, until at least one more is done."""

    during_pause = False

    def __init__(self, jobs: list[ToolExecution]) -> None:
        self.jobs = jobs
