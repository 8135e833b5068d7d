"""Turn after turn: ask, run the calls, answer them.

Tools run only after their message is complete, so no retry can run one twice.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from .._client.arguments import json_copy
from .._client.calls import message_flow
from .._client.settings import Settings
from .._core.steps import Flow, Invoke, WaitForReader
from .._json import Json, as_object
from .._stream.inbox import Inbox
from .._stream.state import StreamState
from .._types.blocks import ToolUseBlock
from .._types.errors import TurnLimitError, UsageError
from .._types.events import TurnEndEvent
from .._types.message import Attempt, Message, resumption_token, sendable
from .execution import RunTools, ToolExecution
from .tool import Tool

DEFAULT_MAX_TURNS = 50

_DISCARDED = ("refusal", "schema_enforcement_failed")
_SERVER_GOES_ON = ("pause_turn", "compaction")
# Some gateways say `end_turn` after a call. After `max_tokens`, a cut call gets an error result.
_CALLS_RUN = ("tool_use", "end_turn", "max_tokens", "server_timeout", *_SERVER_GOES_ON)


class ToolLoop:
    def __init__(
        self,
        settings: Settings,
        arguments: Mapping[str, Any],
        approve: Callable[[ToolUseBlock], Any] | None,
        max_turns: int | None,
    ) -> None:
        if max_turns is not None and max_turns < 1:
            raise UsageError(f"max_turns must be 1 or more, or None, not {max_turns}.")
        self.params = dict(arguments, tools=list(arguments.get("tools") or ()))
        history = json_copy({"messages": self.params.pop("messages", [])})
        self.messages: list[Json] = history["messages"]
        self.stopped = False
        self._settings = settings
        self._approve = approve
        self._max_turns = max_turns
        self._inbox = Inbox()
        self.state = StreamState(self._inbox, self._run(*self._next_request({})))

    @property
    def attempts(self) -> list[Attempt]:
        return self._inbox.earlier_attempts + self._inbox.attempts

    def _next_request(self, carried: Json) -> tuple[Flow[Message], dict[str, Tool[..., Any]]]:
        definitions = [_as_tool(item) for item in self.params.get("tools") or ()]
        arguments = {**self.params, **carried, "messages": self.messages, "tools": definitions}
        if not definitions:
            del arguments["tools"]
        return message_flow(self._settings, arguments, self._inbox, streamed=True), _by_name(
            definitions
        )

    def _run(self, request: Flow[Message], tools: dict[str, Tool[..., Any]]) -> Flow[Message]:
        queue, number = self._inbox.queue, 0
        while True:
            message = yield from request
            jobs = self._add_to_history(message)
            yield WaitForReader()
            if message.stop_reason not in _CALLS_RUN:
                for job in jobs:
                    job.refuse(f"The call was not run: the turn stopped for {message.stop_reason}.")
            yield from self._answer(jobs, tools)
            number += 1
            length = len(self.messages)
            queue.append(TurnEndEvent({"type": "turn_end", "turn": number}, message=message))
            yield WaitForReader()
            caller_has_more = (
                len(self.messages) > length and _role(self.messages[-1]) != "assistant"
            )
            if self.stopped or not (_goes_on(message, jobs) or caller_has_more):
                return message
            if self._max_turns is not None and number >= self._max_turns:
                raise TurnLimitError(
                    f"The model was not done after {number} turns.", remedy="raise_max_turns"
                )
            request, tools = self._next_request(self._carried_over(message, jobs))

    def _add_to_history(self, message: Message) -> list[ToolExecution]:
        content = sendable(message.content, message.stop_reason)
        if message.stop_reason in _DISCARDED or not content:
            return []
        if self.messages and _role(self.messages[-1]) == "assistant":  # one turn, in parts
            begun = json_copy({"turn": self.messages.pop()})["turn"]["content"]
            content = (
                [{"type": "text", "text": begun}] if isinstance(begun, str) else begun
            ) + content
        self.messages.append({"role": "assistant", "content": content})
        jobs = [ToolExecution(call) for call in message.tool_calls]
        if jobs:
            self.messages.append({"role": "user", "content": [job.result for job in jobs]})
        return jobs

    def _answer(self, jobs: list[ToolExecution], tools: dict[str, Tool[..., Any]]) -> Flow[None]:
        for job in jobs:
            if not job.done:
                job.prepare(tools)
            if self._approve and not job.done and not self.stopped:
                verdict = yield Invoke(partial(self._approve, job.call), is_user_hook=True)
                if isinstance(verdict, str) or not verdict:
                    job.refuse(f"The call was refused. {verdict or ''}".strip())
            if self.stopped and not job.done:
                job.refuse("The call was not run: the run was stopped.")
        while jobs:
            finished = [job for job in jobs if job.done]
            self._inbox.queue.extend(job.event() for job in finished)
            if jobs := [job for job in jobs if job not in finished]:
                yield RunTools(jobs)

    def _carried_over(self, message: Message, jobs: list[ToolExecution]) -> Json:
        """Fields that the next request needs because of this answer."""
        container = as_object(message.get("container")).get("id")
        given = self.params.get("container")
        if container and not isinstance(given, str):
            self.params["container"] = {**as_object(given), "id": container} if given else container
        token = resumption_token(message)
        if token and not jobs and _role(self.messages[-1]) == "assistant":
            return {"resumption": {"type": "enabled", "token": token}}
        return {}


def _goes_on(message: Message, jobs: list[ToolExecution]) -> bool:
    reason = message.stop_reason
    resumable = reason == "server_timeout" and resumption_token(message) is not None
    return (bool(jobs) and reason in _CALLS_RUN) or reason in _SERVER_GOES_ON or resumable


def _role(turn: Any) -> object:
    return turn.get("role")


def _as_tool(item: Any) -> Any:
    """A function becomes a tool. A plain definition, such as a server tool's, passes through."""
    if isinstance(item, Mapping) and "function" in item:
        return Tool(**item)
    return Tool(item) if callable(item) and not isinstance(item, Tool) else item


def _by_name(definitions: Iterable[Any]) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for item in definitions:
        if isinstance(item, Tool) and tools.setdefault(item.name, item) is not item:
            raise UsageError(f"Two tools are named {item.name}. Give one of them another name=.")
    return tools
