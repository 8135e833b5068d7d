"""Turn after turn: ask, run the calls, answer them.

Tools run only after their message is complete, so no retry can run one twice. The loop keeps no
state of its own: it looks at the `History`, does what comes next, and appends events.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import partial
from io import IOBase
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from .._client.arguments import call_spec, checked_count, json_copy
from .._client.calls import client_context, output_format
from .._client.settings import Settings
from .._core.caching import AUTO
from .._core.call import check_budget
from .._core.routes import CallContext
from .._core.spec import CallSpec
from .._core.steps import Flow, Invoke, WaitForReader
from .._json import Json, as_object
from .._options import DEFAULT_MAX_TURNS
from .._stream.state import StreamState
from .._types.blocks import ToolUseBlock
from .._types.errors import BudgetError, OutputError, TurnLimitError, UsageError
from .._types.events import Event, TurnEndEvent
from .._types.message import (
    CALLS_RUN,
    SERVER_GOES_ON,
    Message,
    Usage,
    resumption_token,
    total_cost,
    total_usage,
)
from .._types.prices import price
from .compaction import Compactor, with_history
from .execution import ToolExecution, input_text, run_calls, wait_for_writers
from .history import History
from .tool import Tools, as_tool, functions_in, refusal_in

if TYPE_CHECKING:
    from .._schema.output import OutputFormat

MAX_UNPARSED_TURNS = 3
CALLERS_OPTIONS = ("max_turns", "sequential", "compact_at", "max_cost", "max_answer_tokens")
"""A stored run keeps each until a later call gives another."""


class RunOptions(NamedTuple):
    approve: Callable[[ToolUseBlock], Any] | None = None
    max_turns: int | None = DEFAULT_MAX_TURNS
    sequential: bool | None = None
    compact_at: int | None = None
    max_cost: float | Decimal | str | None = None
    max_answer_tokens: int | None = None
    can_overlap: bool = False
    """Whether the shell can run two tools at once."""
    runs_tools: bool = True
    """False for a plain call in a journal, which is a run of one answer."""
    streamed: bool = True


class ToolLoop:
    _tools: Tools
    _spec: CallSpec

    def __init__(
        self, settings: Settings, arguments: Mapping[str, Any], options: RunOptions
    ) -> None:
        is_number = isinstance(options.max_turns, int | float)
        if options.max_turns is not None and not (is_number and options.max_turns >= 1):
            raise UsageError(f"max_turns must be 1 or more, or None, not {options.max_turns!r}.")
        if not (options.approve is None or callable(options.approve)):
            raise UsageError("approve= takes a function of the call, such as lambda call: False.")
        checked_count("compact_at", options.compact_at)
        _dollars(options.max_cost)
        self.params = _own_params(arguments)
        self.stopped = False
        self._settings, self._options = settings, options
        self._context, self._tracing = client_context(settings, arguments)
        self.log = self._context.log
        self.log.on_read = self._on_read
        self._invalid_output: OutputError | None = None
        self._unparsed_turns = 0
        self._executions: list[ToolExecution] = []
        """Those of the latest turn, after the earlier ones that timed out and are still at work."""
        self._output: OutputFormat | None = None
        self.history = History()
        self._compactor = Compactor(self.history, self._context, self._context_for_summary)
        self._open()
        flow = self._run()
        if self._tracing and options.runs_tools:
            flow = self._tracing.run(flow, self.params.get("model"), settings.endpoint.provider)
        self.state = StreamState(self.log, flow, settings.hold)

    def _open(self) -> None:
        self._read_params(self.params.pop("messages", []))
        self._check_prices()
        self.history.begin(self._spec.body.encoded_turns, self._options.runs_tools)
        if self._options.runs_tools and (unanswered := self.history.unanswered_calls):
            raise UsageError(
                f"The history ends in tool calls that have no result: {', '.join(unanswered)}. "
                "Whether they ran is not known. Add a user turn with a tool_result for each, "
                "or remove the last turn to have the model decide again."
            )

    def _read_params(self, messages: object = ()) -> None:
        """Check and encode the next request's keywords, which the caller may have changed."""
        if not isinstance(tools := self.params.get("tools"), list):
            self.params["tools"] = list(tools or ())
        self.params |= _lasting(self.params)
        definitions, self._tools = self.params["tools"], {}
        if self._options.runs_tools:
            definitions = [as_tool(item) for item in definitions]
            self._tools = functions_in(definitions)
            self._check_approver()
        fields: Json = {"max_answer_tokens": self._options.max_answer_tokens} | self.params
        fields |= {"messages": messages, "tools": definitions}
        if not definitions:
            del fields["tools"]
        fields, self._output = output_format(fields)
        self._spec = call_spec(self._settings, "messages", fields, self._options.streamed)
        is_on_server = self._spec.body.get_object("thread").get("type") == "continue"
        if self._options.compact_at and is_on_server:
            raise UsageError("compact_at needs the whole history, but the server holds the thread.")

    def _check_prices(self) -> None:
        if self._options.max_cost is None:
            return
        context, own = self._context, self._spec.model
        fallbacks = [(route.model or own, route.endpoint) for route in context.failover]
        for model, endpoint in [(own, context.endpoint), *fallbacks]:
            if price({"input_tokens": 1}, model, endpoint.provider) is None:
                raise UsageError(
                    f"max_cost needs the price of {model!r}, which is unknown. "
                    'The latest prices come with: pip install -U "rillet[cost]" genai-prices'
                )

    def _check_approver(self) -> None:
        guarded = [name for name, tool in self._tools.items() if tool.requires_approval]
        if guarded and self._options.approve is None:
            raise UsageError(
                f"The tool {guarded[0]} requires approval. Give run_tools approve=, or a run_id= "
                "so that it waits in a journal."
            )

    def _on_read(self, event: Event) -> None:
        self._compactor.apply(event)
        self.history.apply(event)
        if event.type == "message_stop":
            self._invalid_output = None
            try:
                if self._output:
                    self._output.parse(event.message)
            except OutputError as error:  # raised only if the run ends here: more may be asked for
                self._invalid_output = error
        elif event.type == "turn_end":
            calls = [call.block for call in self.history.calls.values()]
            inputs = [input_text(call, self._tools.get(str(call.name))) for call in calls]
            self._unparsed_turns = self._unparsed_turns + 1 if calls and not any(inputs) else 0

    def _run(self) -> Flow[Message]:
        try:
            return (yield from self._turns())
        except GeneratorExit:
            self._keep_shown_text()
            raise
        except BudgetError:
            if self.log.call_is_open:  # text that a reader was holding back is paid for too
                self.history.add_interrupted(self.log.shown or self.log.ahead().build())
            raise

    def _keep_shown_text(self) -> None:
        if self.log.whole is None:
            self.history.add_interrupted(self.log.shown or self.log.snapshot())

    def _turns(self) -> Flow[Message]:
        history, self._unparsed_turns = self.history, 0
        while not self._is_finished():
            if history.answer is None:
                yield from self._ask()
            elif not history.turn_has_ended:
                yield from self._answer_calls(history.answer)
                self.log.append(TurnEndEvent({"type": "turn_end", "turn": history.turns_ended + 1}))
            elif edit := history.callers_edit():
                self.log.append(edit)
            else:
                self._check_limits()
                self._prepare_next_turn(history.answer)
                yield from self._ask()
            yield WaitForReader()  # who folds the new events into the history
        return self._result()

    def _is_finished(self) -> bool:
        history = self.history
        if "messages" in self.params:
            raise UsageError("run.params does not hold the history. Change run.messages.")
        if not self._options.runs_tools:
            return history.answer is not None
        has_more = not self.stopped and (_goes_on(history) or history.has_new_question)
        return history.turn_has_ended and not (has_more or history.callers_edit())

    def _result(self) -> Message:
        if self._invalid_output:
            raise self._invalid_output
        assert self.history.answer
        return self.history.answer

    def _ask(self) -> Flow[None]:
        request = with_history(self._spec.body, self.history.turns)
        if self._options.runs_tools and "cache_control" not in request.fields:
            request = request.changed({"cache_control": AUTO})
        body, thread_body = self.history.next_request(request)
        spec = msgspec.structs.replace(
            self._spec,
            body=body,
            thread_body=thread_body,
            max_cost=_dollars(self._options.max_cost),
            is_turn_of_run=self._options.runs_tools,
        )
        self._check_prices()
        if not self.log.call_is_open:
            check_budget(spec, self.log)
        return self._compactor.answer_or_compact(spec, self._options.compact_at)

    def _context_for_summary(self) -> CallContext:
        context, tracing = client_context(self._settings, self.params)
        if tracing and self._tracing:
            tracing.parent = self._tracing.parent
        return context

    def _answer_calls(self, message: Message) -> Flow[None]:
        withdrawn = self.history.withdrawn_tools()
        tools = {name: tool for name, tool in self._tools.items() if name not in withdrawn}
        calls = (call for call in self.history.calls.values() if call.state != "done")
        pending = [ToolExecution(call, self._is_over, self._tracing) for call in calls]
        for execution in pending:
            if message.stop_reason in CALLS_RUN:
                execution.prepare(tools)
            else:
                execution.skip(f"the turn stopped for {message.stop_reason}")
        late = [each for each in self._executions if each.may_still_write and each.is_at_work]
        self._executions = late + pending
        sequential = self._options.sequential if self._options.can_overlap else True
        try:
            yield from self._approve(pending)
            yield from wait_for_writers(self._executions, self._context.clock)
            yield from run_calls(pending, self.log, sequential, lambda: self.stopped)
        except GeneratorExit:
            # No reader is left, but the history must still say what came of each call.
            for execution in pending:
                if execution.is_announced:
                    execution.withdraw()
                execution.when_done(partial(self._take_late_result, execution))
            raise

    def _approve(self, executions: list[ToolExecution]) -> Flow[None]:
        for execution in executions:
            if not (execution.done or execution.was_interrupted or self.stopped):
                verdict = yield from self._verdict(execution)
                if why := refusal_in(verdict):
                    execution.refuse(why, denied=True)

    def _verdict(self, execution: ToolExecution) -> Flow[object]:
        if self._options.approve is None:
            return True
        ask = partial(self._options.approve, execution.call_to_approve)
        return (yield Invoke(ask, is_user_hook=True))

    def _take_late_result(self, execution: ToolExecution, result: Event) -> None:
        self.history.apply(result)

    def _is_over(self) -> bool:
        return self.stopped or self.state.closed

    def _check_limits(self) -> None:
        turns, most = self.history.turns_ended, self._options.max_turns
        if self._unparsed_turns >= MAX_UNPARSED_TURNS:
            call = [*self.history.calls.values()][-1].block
            raise TurnLimitError(
                f"For {self._unparsed_turns} turns in a row, no tool call had input that parses. "
                f"The last input for {call.name!r} is {call.status}: {call.reason}.",
                remedy="raise_max_tokens" if call.status == "truncated" else "check_tool_input",
            )
        if most is not None and turns >= most:
            cause = f"The model was not done after {turns} turns, which is max_turns."
            if as_object(self.params.get("tool_choice")).get("type") in ("any", "tool"):
                why = "It could not finish, since tool_choice forces a call in every turn."
                raise TurnLimitError(f"{cause} {why}", remedy="relax_tool_choice")
            raise TurnLimitError(cause, remedy="raise_max_turns")

    def _prepare_next_turn(self, message: Message) -> None:
        """Change the fields that this answer has outdated, and take up the caller's changes."""
        container = as_object(message.get("container")).get("id")
        given = self.params.get("container")
        if container and not isinstance(given, str):
            self.params["container"] = {**as_object(given), "id": container} if given else container
        if as_object(self.params.get("resumption")).get("token"):
            self.params["resumption"] = {"type": "enabled"}
        if self.history.asked_for_summary:
            self.params.pop("compaction", None)
        self._read_params()


class BaseRun:
    """What a sync and an async run can say and do without waiting."""

    _loop: ToolLoop

    @property
    def messages(self) -> list[Json]:
        """The history, which the API accepts at every moment. Change it at a `turn_end`."""
        return self._loop.history.messages

    @messages.setter
    def messages(self, messages: list[Json]) -> None:
        self._loop.history.messages = messages

    @property
    def params(self) -> Json:
        """The request's other keywords, `tools` included. Change them at a `turn_end`."""
        return self._loop.params

    @property
    def total_usage(self) -> Usage:
        """What every request so far has reported, summed."""
        return total_usage(self._loop.log.all_attempts)

    @property
    def cost(self) -> Decimal | None:
        """Of every request so far, at list prices, in US dollars. `None` if a price is unknown."""
        return total_cost(self._loop.log.all_attempts)

    def stop(self) -> None:
        """End the run after this turn. Its calls are not run, unless they have already begun."""
        self._loop.stopped = True


def _own_params(arguments: Mapping[str, Any]) -> Json:
    params = dict(arguments, tools=list(arguments.get("tools") or ()))
    if extra := dict(params.get("extra_body") or {}):
        # Left in `extra_body`, these would overrule what the loop sets for each turn.
        names = ("thread", "resumption", "compaction")
        params |= {name: extra.pop(name) for name in names if name in extra}
        params["extra_body"] = extra
    return params


def _dollars(max_cost: object) -> Decimal | None:
    if max_cost is None:
        return None
    with suppress(InvalidOperation):
        if (dollars := Decimal(str(max_cost))).is_finite() and dollars >= 0:
            return dollars
    raise UsageError(f"max_cost must be a number of US dollars, or None, not {max_cost!r}.")


def _lasting(value: Any) -> Any:
    """`value`, or a copy if it holds an iterator or a file, which only one request could read."""
    if isinstance(value, dict) and value.get("type") == "base64":
        return json_copy(value)
    if isinstance(value, Mapping):
        fields = {name: _lasting(item) for name, item in value.items()}
        return value if fields == value else fields
    if isinstance(value, list | tuple | Iterator) and not isinstance(value, IOBase):
        items = list(map(_lasting, value))
        return items if isinstance(value, Iterator) or items != list(value) else value
    return value


def _goes_on(history: History) -> bool:
    message = history.answer
    reason = message and message.stop_reason
    resumable = message and reason == "server_timeout" and resumption_token(message)
    return bool((history.calls and reason in CALLS_RUN) or reason in SERVER_GOES_ON or resumable)
