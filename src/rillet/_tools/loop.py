"""Turn after turn: ask, run the calls, answer them.

Tools run only after their message is complete, so no retry can run one twice.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from .._client.calls import message_flow, output_format, tracing_for
from .._client.settings import Settings
from .._core.steps import Flow, Invoke, WaitForReader
from .._json import Json, as_object
from .._stream.inbox import Inbox
from .._stream.state import StreamState
from .._types.blocks import ToolUseBlock
from .._types.errors import OutputError, TurnLimitError, UsageError
from .._types.events import TurnEndEvent
from .._types.message import Attempt, Message, resumption_token
from .._types.stop_reasons import CALLS_RUN, SERVER_GOES_ON
from .execution import RunTools, ToolExecution
from .history import History, Thread, holds_iterator, lasting
from .tool import Tool, check_fields

MAX_UNPARSED_TURNS = 3

Tools = dict[str, Tool[..., Any]]


class _Turn(NamedTuple):
    request: Flow[Message]
    tools: Tools
    parse: Callable[[Message], None] | None


class ToolLoop:
    def __init__(
        self,
        settings: Settings,
        arguments: Mapping[str, Any],
        approve: Callable[[ToolUseBlock], Any] | None,
        max_turns: int | None,
        sequential: bool | None,
    ) -> None:
        if max_turns is not None and max_turns < 1:
            raise UsageError(f"max_turns must be 1 or more, or None, not {max_turns}.")
        self.params = _own_params(arguments)
        self.history = History(self.params.pop("messages", []))
        self.stopped = False
        self._settings = settings
        self._approve = approve
        self._max_turns = max_turns
        self._sequential = sequential
        self._thread = Thread()
        self._inbox = Inbox()
        self._tracing = tracing_for(settings)
        self._unparsed_turns = 0
        flow = self._run(self._next_turn(None))
        if self._tracing:
            flow = self._tracing.run(flow, self.params.get("model"), settings.target)
        self.state = StreamState(self._inbox, flow, settings.hold)

    @property
    def attempts(self) -> list[Attempt]:
        return self._inbox.earlier_attempts + self._inbox.attempts

    def _run(self, turn: _Turn) -> Flow[Message]:
        number = 0
        while True:
            number += 1
            message = yield from turn.request
            executions = self._add_to_history(message)
            invalid = _parse(turn, message)
            yield WaitForReader()
            yield from self._answer(message, executions, turn.tools)
            length = len(self.history.messages)
            fields = {"type": "turn_end", "turn": number}
            self._inbox.queue.append(TurnEndEvent(fields, message=message))
            yield WaitForReader()
            added = self.history.messages[length:]
            caller_has_more = bool(added) and added[-1].get("role") != "assistant"
            if self.stopped or not (_goes_on(message, executions) or caller_has_more):
                if invalid:
                    raise invalid
                return message
            self._check_limits(number, executions)
            self._carry_over(message)
            turn = self._next_turn(None if executions or caller_has_more else message)

    def _next_turn(self, unfinished: Message | None) -> _Turn:
        _make_lasting(self.params)
        definitions = [_as_tool(item) for item in self.params["tools"]]
        tools = _by_name(definitions)
        guarded = [name for name, tool in tools.items() if tool.requires_approval]
        if guarded and self._approve is None:
            raise UsageError(f"The tool {guarded[0]} requires approval. Give run_tools approve=.")
        fields = self.params | self.history.next_request(self.params, unfinished)
        fields["tools"] = definitions
        if not definitions:
            del fields["tools"]
        if fields.get("thread"):
            fields = self._thread.request(fields, self.history.messages)
        fields, output = output_format(fields)
        request = message_flow(self._settings, fields, self._inbox, True, self._tracing)
        return _Turn(request, tools, output.parse if output else None)

    def _add_to_history(self, message: Message) -> list[ToolExecution]:
        calls = message.tool_calls if self.history.add(message) else []
        if self.params.get("thread"):
            self._thread.replied(message, self.history.messages)
        executions = [ToolExecution(call, self._is_over, self._tracing) for call in calls]
        if executions:
            results = [execution.result for execution in executions]
            self.history.messages.append({"role": "user", "content": results})
        return executions

    def _answer(self, message: Message, pending: list[ToolExecution], tools: Tools) -> Flow[None]:
        reason = message.stop_reason
        withdrawn = self.history.withdrawn_tools() if pending else set()
        tools = {name: tool for name, tool in tools.items() if name not in withdrawn}
        for execution in pending:
            if reason in CALLS_RUN:
                execution.prepare(tools)
            else:
                execution.refuse(f"The call was not run: the turn stopped for {reason}.")
            if self._approve is not None and not execution.done and not self.stopped:
                ask = partial(self._approve, execution.call_to_approve)
                verdict = yield Invoke(ask, is_user_hook=True)
                if isinstance(verdict, str) or not verdict:
                    execution.refuse(f"The call was refused. {verdict or ''}".strip())
        yield from self._run_calls(pending)

    def _run_calls(self, pending: list[ToolExecution]) -> Flow[None]:
        while pending:
            finished = [execution for execution in pending if execution.done]
            self._inbox.queue.extend(execution.event() for execution in finished)
            pending = [execution for execution in pending if execution not in finished]
            if self._sequential is not False and any(e.may_still_write for e in finished):
                for execution in pending:
                    execution.refuse(
                        "The call was not run: an earlier call timed out, and may still be running."
                    )
            elif pending:
                yield RunTools(self._together(pending))

    def _together(self, pending: list[ToolExecution]) -> list[ToolExecution]:
        if self._sequential is None:
            return list(takewhile(lambda each: each.tool.read_only, pending)) or pending[:1]
        return pending[:1] if self._sequential else pending

    def _is_over(self) -> bool:
        return self.stopped or self.state.closed

    def _check_limits(self, turns: int, executions: list[ToolExecution]) -> None:
        is_unparsed = bool(executions) and all(execution.unparsed for execution in executions)
        self._unparsed_turns = self._unparsed_turns + 1 if is_unparsed else 0
        if self._unparsed_turns >= MAX_UNPARSED_TURNS:
            call = executions[-1].call
            raise TurnLimitError(
                f"For {self._unparsed_turns} turns in a row, no tool call had input that parses. "
                f"The last input for {call.name!r} is {call.status}: {call.reason}.",
                remedy="raise_max_tokens" if call.status == "truncated" else "check_tool_input",
            )
        if self._max_turns is not None and turns >= self._max_turns:
            cause = f"The model was not done after {turns} turns, which is max_turns."
            if as_object(self.params.get("tool_choice")).get("type") in ("any", "tool"):
                why = "It could not finish, since tool_choice forces a call in every turn."
                raise TurnLimitError(f"{cause} {why}", remedy="relax_tool_choice")
            raise TurnLimitError(cause, remedy="raise_max_turns")

    def _carry_over(self, message: Message) -> None:
        """Change the fields that this answer has outdated."""
        container = as_object(message.get("container")).get("id")
        given = self.params.get("container")
        if container and not isinstance(given, str):
            self.params["container"] = {**as_object(given), "id": container} if given else container
        if as_object(self.params.get("resumption")).get("token"):
            self.params["resumption"] = {"type": "enabled"}


def _own_params(arguments: Mapping[str, Any]) -> Json:
    params = dict(arguments, tools=list(arguments.get("tools") or ()))
    if extra := dict(params.get("extra_body") or {}):
        # Left in `extra_body`, these would overrule what the loop sets for each turn.
        params |= {name: extra.pop(name) for name in ("thread", "resumption") if name in extra}
        params["extra_body"] = extra
    return params


def _make_lasting(params: Json) -> None:
    """Before each turn, since the caller may have set a field since the last."""
    tools = params.get("tools") or []
    params["tools"] = tools = tools if isinstance(tools, list) else list(tools)
    for position, item in enumerate(tools):
        if isinstance(item, Mapping) and holds_iterator(item):
            tools[position] = {name: lasting(value) for name, value in item.items()}
    params.update({name: lasting(value) for name, value in params.items()})


def _parse(turn: _Turn, message: Message) -> OutputError | None:
    """The error is raised only if the run ends here: the caller may yet ask for more."""
    try:
        if turn.parse:
            turn.parse(message)
    except OutputError as error:
        return error
    return None


def _goes_on(message: Message, executions: list[ToolExecution]) -> bool:
    reason = message.stop_reason
    resumable = reason == "server_timeout" and resumption_token(message) is not None
    return (bool(executions) and reason in CALLS_RUN) or reason in SERVER_GOES_ON or resumable


def _as_tool(item: Any) -> Any:
    """A function becomes a tool. A plain definition, such as a server tool's, passes through."""
    if isinstance(item, Mapping) and "function" in item:
        return Tool(**item)
    if isinstance(item, Mapping):
        check_fields(item)
    return Tool(item) if callable(item) and not isinstance(item, Tool) else item


def _by_name(definitions: Iterable[Any]) -> Tools:
    tools: Tools = {}
    for item in definitions:
        if isinstance(item, Tool) and tools.setdefault(item.name, item) is not item:
            raise UsageError(f"Two tools are named {item.name}. Give one of them another name=.")
    return tools
