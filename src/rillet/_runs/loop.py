"""A call under a `run_id`: follow the run while another owns it, and otherwise own it."""

import logging
import math
import os
import re
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any

from .._client.arguments import CALL_OPTIONS, json_copy
from .._client.calls import output_format
from .._client.settings import Settings
from .._core.failures import timeout_error
from .._core.log import CallStarted
from .._core.spec import MCP_TOKEN, encoded, mcp_credentials
from .._core.steps import Flow, Invoke, Release, Send, Step, WaitForReader
from .._journal.store import Head, Row
from .._journal.worker import Lease, LeaseLost
from .._json import Json, as_object, load_json, objects_in
from .._tools.execution import RunTools, ToolExecution
from .._tools.history import HistoryEdited, RequestChanged, StartWithdrawn
from .._tools.loop import CALLERS_OPTIONS, RunOptions, ToolLoop
from .._tools.tool import functions_in
from .._types.blocks import ToolUseBlock
from .._types.errors import ApprovalPending, BadRequestError, NotFoundError, OutputError, UsageError
from .._types.events import Event
from .._types.http import CREDENTIAL_NAME
from .._types.message import Message
from .follower import Follower, RunStarted, approval_pending, call_for, result_of, stored_error

logger = logging.getLogger("rillet.journal")

_WITHHELD = ""
_NOT_STORED = ("tools", "mcp_servers", "output_format")


class JournaledLoop(ToolLoop):
    _lease: Lease
    """The latest. While it holds, it is the log's `writer`."""

    def __init__(
        self,
        settings: Settings,
        run_id: str,
        arguments: Mapping[str, Any],
        options: Json,
        is_resume: bool = False,
    ) -> None:
        """`options` are those of `RunOptions` that the caller gave."""
        self._run_id, self._is_resume = run_id, is_resume
        self._given = {*arguments, *options}
        self._request: Json = {}
        """The stored request, without its messages."""
        self._was_overruled = False
        self._stored_functions: list[str] = []
        self._approves_all = options.get("approve") is not None
        self._guarded: set[str] = set()
        """The tools that have ever required approval in this run."""
        self._undecided: list[ToolUseBlock] = []
        super().__init__(settings, arguments, RunOptions(**options))
        self._follower = Follower(settings, run_id, self.log, self._on_start)
        self._follower.new_options = {
            name: value for name, value in self._callers_options().items() if name in self._given
        }

    # The request. The stored one wins over the caller's, which gives the code and the credentials.

    def _open(self) -> None:
        tools = self.params["tools"] if self._options.runs_tools else []
        self._functions = functions_in(tools)
        if not self._is_resume:
            super()._open()
            servers = self._spec.body.get("mcp_servers")
        elif unknown := self.params.keys() - {*CALL_OPTIONS, *_NOT_STORED}:
            raise UsageError(f"resume takes no {min(unknown)}=. The request is the stored one.")
        else:
            _, self._output = output_format(self.params)
            servers = json_copy(self.params.get("mcp_servers"))
        self._mcp_servers = {_identity(server): server for server in objects_in(servers)}

    def _callers_request(self) -> Json:
        spec = self._spec
        request = {name: spec.body.get(name) for name in spec.body.fields if name != "messages"}
        for server in objects_in(request.get("mcp_servers")):
            if mcp_credentials(server):
                server |= {"url": _host(server), MCP_TOKEN: _WITHHELD}
        headers = {
            name: value
            for name, value in spec.headers.items()
            if name.lower().startswith("anthropic-") and not CREDENTIAL_NAME.search(name)
        }
        return request | {"betas": list(spec.betas), "extra_headers": headers}

    def _first_event(self) -> RunStarted:
        options = self._options
        self._request = self._callers_request()
        fields = {
            "request": self._request,
            "messages": [*map(load_json, self.history.turns)],
            "functions": [*self._functions],
            "guarded": self._guarded_now(),
            "runs_tools": options.runs_tools,
            "approves_all": self._approves_all,
        }
        return RunStarted(fields | self._callers_options())

    def _callers_options(self) -> Json:
        return {name: getattr(self._options, name) for name in CALLERS_OPTIONS}

    def _inherit_options(self, earlier: Json) -> None:
        """A limit holds until a caller gives another."""
        names = (earlier.keys() & CALLERS_OPTIONS) - self._given
        self._options = self._options._replace(**{name: earlier[name] for name in names})

    def _on_start(self, start: RunStarted) -> None:
        run_id, messages = self._run_id, start["messages"]
        if self._is_resume:
            self._options = self._options._replace(runs_tools=start["runs_tools"])
        elif messages != [*map(load_json, self.history.turns)]:
            raise UsageError(
                f"The run {run_id!r} began with other messages. Give a new run another id."
            )
        elif start["runs_tools"] != self._options.runs_tools:
            began = "run_tools" if start["runs_tools"] else "stream, create or parse"
            raise UsageError(f"The run {run_id!r} was begun by {began}, so it needs that too.")
        self._inherit_options(start.to_dict())
        self._approves_all |= start["approves_all"]
        self._guarded |= {*start["guarded"]}
        self._stored_functions, self._request = start["functions"], start["request"]
        self.history.begin([*map(encoded, messages)], self._options.runs_tools)
        self._use_stored_request()

    def _use_stored_request(self) -> None:
        if hasattr(self, "_spec"):
            self._read_params()
            if self._callers_request() == self._request:
                return
        request, params = json_copy(self._request), self.params
        for server in objects_in(request.get("mcp_servers")):
            given = self._mcp_servers.get(_identity(server))
            if given and server.get(MCP_TOKEN) == _WITHHELD:
                del server[MCP_TOKEN]
                server |= {name: given[name] for name in ("url", MCP_TOKEN) if name in given}
        headers = dict(params.get("extra_headers") or {})
        request["extra_headers"] = headers | request["extra_headers"]
        self._options = self._options._replace(streamed=request.pop("stream", None) is True)
        kept = {name: params[name] for name in CALL_OPTIONS if name in params}
        params.clear()
        params |= kept | request
        self._was_overruled = not self._is_resume
        self._read_params()

    def _read_params(self, messages: object = ()) -> None:
        output = self._output
        super()._read_params(messages)
        if "format" in as_object(self.params.get("output_config")):  # as the stored request has it
            self._output = output
        names = (str(as_object(definition).get("name")) for definition in self.params["tools"])
        by_name = {name: self._functions[name] for name in names if name in self._functions}
        self._tools = by_name | self._tools

    def _prepare_next_turn(self, message: Message) -> None:
        super()._prepare_next_turn(message)
        now, before = self._callers_request(), self._request
        changed = {
            name: now[name] for name in now if name not in before or now[name] != before[name]
        }
        if (removed := [name for name in before if name not in now]) or changed:
            fields = {"changed": changed, "removed": removed, "guarded": self._guarded_now()}
            self.log.append(RequestChanged(fields))

    def _on_read(self, event: Event) -> None:
        super()._on_read(event)
        if isinstance(event, RequestChanged):
            fields, removed = self._request | event["changed"], event["removed"]
            self._request = {name: fields[name] for name in fields if name not in removed}
            self._guarded |= {*event["guarded"]}
        if not self.log.writer:  # what the caller did at a turn that is over counts for nothing
            if isinstance(event, RequestChanged):
                self._use_stored_request()
            elif isinstance(event, CallStarted | HistoryEdited):
                self.history.discard_callers_edit()

    def _check_can_go_on(self) -> None:
        run_id = self._run_id
        if self._stored_functions and self._is_resume and "tools" not in self._given:
            names = ", ".join(self._stored_functions)
            raise UsageError(f"The run {run_id!r} needs its functions in tools=: {names}.")
        if missing := [name for name in self._stored_functions if name not in self._functions]:
            logger.warning("The run %r goes on without the functions %r.", run_id, missing)
        for server in objects_in(self._request.get("mcp_servers")):
            if server.get(MCP_TOKEN) == _WITHHELD and _identity(server) not in self._mcp_servers:
                raise UsageError(
                    f"The run {run_id!r} needs the URL and the token of the MCP server "
                    f"{server.get('name')!r}, which are not stored. Pass mcp_servers= again."
                )

    # Approval. With nobody to ask, the run waits in the journal.

    def _check_approver(self) -> None:
        pass

    def _guarded_now(self) -> list[str]:
        return [name for name, tool in self._tools.items() if tool.requires_approval]

    def _verdict(self, execution: ToolExecution) -> Flow[object]:
        head, call_id = self._lease.head, execution.call.id
        if head.turn == self.history.turns_ended and call_id in head.verdicts:
            return head.verdicts[call_id]
        is_guarded = execution.tool.requires_approval or execution.call.name in self._guarded
        if (approve := self._options.approve) is not None:
            ask = partial(call_for, head.owner, approve, execution.call_to_approve)
            return (yield Invoke(ask, is_user_hook=True))
        if self._approves_all or is_guarded:
            self._undecided.append(execution.call_to_approve)
        return True

    def _approve(self, executions: list[ToolExecution]) -> Flow[None]:
        self._undecided.clear()
        yield from super()._approve(executions)
        if self._undecided:
            raise approval_pending(self._run_id, [*self._undecided])
        for execution in executions:
            if not execution.done:
                execution._invoke = partial(call_for, self._lease.head.owner, execution._invoke)

    # Following and owning.

    def _turns(self) -> Flow[Message]:
        try:
            while True:
                row, was_followed = yield from self._follow()
                if row and row.status == "done":
                    self.history.discard_callers_edit()
                    return self._result()
                self._check_may_own(row, was_followed)
                try:
                    return (yield from self._own(row))
                except LeaseLost:
                    yield Release()
        except GeneratorExit:
            if self._has_its_one_answer():
                self.state.end_with(self._result())
            raise

    def _follow(self) -> Flow[tuple[Row | None, bool]]:
        """Until nobody owns the run. Also returns whether anybody did."""
        now, deadline = self._context.clock.now, math.inf
        first = yield from self._follower.read()
        if first and not self._options.runs_tools:  # in a run, the limit is for each answer
            deadline = now() + (self._spec.timeouts.total or math.inf)
        row = yield from self._follower.follow(
            first, lambda row: row.status != "running" or now() >= deadline
        )
        if row and row.status == "running":
            raise timeout_error("total", self._context.endpoint.base_url, self._spec.timeouts)
        return row, row is not first or self._follower.is_reconnecting

    def _has_its_one_answer(self) -> bool:
        """A tool loop is not done until it has been read to its end: its caller may add to it."""
        return bool(self.history.answer and not (self._options.runs_tools or self._invalid_output))

    def _check_may_own(self, row: Row | None, was_followed: bool) -> None:
        if row is None:
            if self._is_resume or self._follower.is_reconnecting:
                raise self._follower.error_for(row)
            return
        if row.status == "cancelled":
            self._keep_shown_text()
        has_just_failed = was_followed and row.head.status == "failed"
        if row.status == "cancelled" or row.pending or has_just_failed:
            raise self._follower.error_for(row)
        self._check_can_go_on()

    def _own(self, row: Row | None) -> Flow[Message]:
        follower, log = self._follower, self.log
        head = row.head if row else Head(nonce=os.urandom(8).hex())
        self._inherit_options(head.options)
        head = head.changed(
            options=self._callers_options(),
            status="running",
            owner=os.urandom(8).hex(),
            lease=follower.worker.lease_seconds,
            owners_lost=head.owners_lost + (row is not None and head.status == "running"),
            pending=[],
            error=None,
        )
        lease = Lease(follower.worker, follower.key, row, head, self.state.on_journal_change)
        self._lease = log.writer = lease
        if log.reader_keeps_text:
            log.defer_unread()
        try:
            yield from self._stored(lease.claim([] if row else [self._first_event()]))
            follower.new_options = {}
            follower.on_joined(head.nonce)
            return (yield from self._run_to_end(lease, row))
        except GeneratorExit:
            log.leaving = self._leave(lease)
            raise
        except Exception as error:
            log.collect(also_deferred=True)
            if isinstance(error, LeaseLost):
                follower.go_on_from(lease.row)
            log.writer = None
            raise

    def _leave(self, lease: Lease) -> Future[None]:
        status = "done" if self._has_its_one_answer() else "interrupted"
        if not (running := [each.work for each in self._executions if each.work and each.runs_on]):
            return lease.end(status=status)

        def end_after_the_last(_: object) -> None:
            if all(work.done() for work in running):
                lease.end(status=status)

        for work in running:  # the next owner must not work beside them, and needs their results
            work.add_done_callback(end_after_the_last)
        return lease.flush()

    def _take_late_result(self, execution: ToolExecution, result: Event) -> None:
        super()._take_late_result(execution, result)
        if execution.has_begun or not execution.is_announced:
            self._lease.write([result])
        elif not execution.was_interrupted:
            self._lease.write([StartWithdrawn({"tool_use_id": execution.call.id})])

    def _run_to_end(self, lease: Lease, row: Row | None) -> Flow[Message]:
        try:
            if row and row.status == "failed" and row.head.status == "running":
                raise self._follower.error_for(row)
            if row and not self.history.turn_has_ended:
                self._use_stored_request()
            message = yield from self._behind_journal(super()._turns(), lease)
        except Exception as error:
            if not lease.loss:
                yield from self._stored(lease.end(**self._ending(error, lease.head)))
            raise
        yield from self._stored(lease.end(status="done"))
        return message

    def _ending(self, error: Exception, head: Head) -> Json:
        if isinstance(error, ApprovalPending):
            turn, calls = self.history.turns_ended, [call.to_dict() for call in error.calls]
            verdicts = head.verdicts if head.turn == turn else {}
            return {"status": "waiting", "turn": turn, "pending": calls, "verdicts": verdicts}
        if self._was_overruled and isinstance(error, BadRequestError | NotFoundError | OutputError):
            error._extended("That was the run's stored request, not this call's.", "new_run")
        return {"status": "failed", "error": stored_error(error), "owners_lost": 0}

    def _behind_journal(self, flow: Flow[Message], lease: Lease) -> Flow[Message]:
        """`flow`, but nothing that it does is ahead of what is stored."""
        with closing(flow):
            resume, outcome = flow.send, None
            while True:
                try:
                    step = resume(outcome)
                except StopIteration as returned:
                    message: Message = returned.value
                    return message
                try:
                    yield from self._before(step, lease)
                    resume, outcome = flow.send, (yield step)
                except Exception as error:
                    resume, outcome = flow.throw, error

    def _before(self, step: Step, lease: Lease) -> Flow[None]:
        if self.log.unstored and not step.during_pause:
            yield from self._stored(lease.flush())
        if isinstance(step, RunTools):
            yield WaitForReader()  # who may take so long that the lease is lost
        if isinstance(step, RunTools | Send):
            yield from self._stored(lease.flush(sync=True))

    def _stored(self, flushed: Future[None]) -> Flow[None]:
        yield from result_of(flushed)
        self.log.collect()
        if self._lease.loss:
            raise self._lease.loss


def _host(server: Json) -> str:
    """All of an MCP server's URL that is stored, if the server has a credential."""
    found = re.match(r"\w+://(?:[^/?#]*@)?([\w.-]*)", str(server.get("url")))
    return f"https://{found[1]}" if found else ""


def _identity(server: Json) -> str:
    return f"{server.get('name')} at {_host(server)}"
