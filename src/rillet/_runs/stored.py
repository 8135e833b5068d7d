"""What `client.runs` does: look at stored runs, and make the changes that anybody may make."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, get_args

from .._client.settings import Settings
from .._core.log import Log
from .._core.spec import encoded
from .._core.steps import Flow
from .._journal.store import Head, Row, Status
from .._json import Json
from .._options import is_given
from .._stream.state import StreamState
from .._tools.history import History
from .._tools.loop import CALLERS_OPTIONS
from .._types.blocks import ToolUseBlock
from .._types.errors import Error, UnknownRunError, UsageError
from .._types.events import DeltaEvent, Event, Note, PlainDeltaEvent
from .._types.message import Attempt, Message, Usage, total_cost, total_usage
from .follower import Follower, RunStarted, encoded_id, result_of, unknown_run, worker_of
from .loop import JournaledLoop

_ROWS_AT_ONCE = 500


@dataclass(frozen=True)
class RunSummary:
    id: str
    status: Status
    pending: list[ToolUseBlock]
    """The calls that wait for a verdict."""


@dataclass(frozen=True)
class StoredRun(RunSummary):
    messages: list[Json]
    """The history, with the text of an answer that is not finished."""
    total_usage: Usage
    error: Error | None
    """What a run that has failed raised."""
    _attempts: tuple[Attempt, ...] = field(repr=False)

    @property
    def cost(self) -> Decimal | None:
        return total_cost(self._attempts)


class StoredRuns:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._worker = settings, worker_of(settings)

    def resume(self, run_id: str, arguments: Mapping[str, Any], can_overlap: bool) -> JournaledLoop:
        given = {name: value for name, value in arguments.items() if is_given(value)}
        options = {name: given.pop(name) for name in ("approve", *CALLERS_OPTIONS) if name in given}
        options["can_overlap"] = can_overlap
        return JournaledLoop(self._settings, run_id, given, options, is_resume=True)

    def events(self, run_id: str, after: int) -> StreamState[Message]:
        if not (type(after) is int and after >= 0):
            raise UsageError(f"after must be an event's number or 0, not {after!r}.")
        reader = RunReader(self._settings, run_id, after)
        return StreamState(reader.log, reader.answer(), self._settings.hold)

    def get(self, run_id: str) -> Flow[StoredRun | None]:
        reader = RunReader(self._settings, run_id, after=math.inf)
        try:
            row = yield from reader.read()
        except UnknownRunError:  # it was deleted meanwhile
            return None
        if row is None:
            return None
        log, history = reader.log, reader.history
        if log.whole is None:
            history.add_interrupted(log.snapshot())
        unended = [log.interrupted_attempt()] if log.open_request else []
        attempts = (*log.all_attempts, *unended)
        error = reader.error_for(row) if row.status == "failed" else None
        state = history.messages, total_usage(attempts), error, attempts
        return StoredRun(run_id, row.status, row.pending, *state)

    def summaries(self, prefix: str, status: Status | None) -> Flow[list[RunSummary]]:
        statuses, worker = get_args(Status), self._worker
        if status not in (None, *statuses):
            raise UsageError(f"status must be one of {', '.join(statuses)}, not {status!r}.")
        start = b"" if prefix == "" else encoded_id(prefix)
        keys = sorted({*(yield from result_of(worker.submit(worker.store.ids, start)))})
        found = []
        for at in range(0, len(keys), _ROWS_AT_ONCE):  # the leases are renewed in between
            some = keys[at : at + _ROWS_AT_ONCE]
            starts = [(key, 0) for key in some]
            rows = yield from result_of(worker.submit(worker.store.read, starts, limit=0))
            found += [
                RunSummary(key.decode(errors="surrogatepass"), row.status, row.pending)
                for key, row in zip(some, rows, strict=True)
                if row and status in (None, row.status)
            ]
        return found

    def approve(self, run_id: str, call_id: str, verdict: bool | str) -> Flow[None]:
        if not isinstance(verdict, bool | str):
            raise UsageError(
                f"A verdict is True, False or the reason for a refusal, not {verdict!r}."
            )

        def change(row: Row) -> Head:
            head = row.head
            if any(call.id == call_id for call in row.pending):
                return head.changed(verdicts=head.verdicts | {call_id: verdict})
            if call_id not in head.verdicts:
                raise UsageError(f"The run {run_id!r} does not wait for a verdict on {call_id!r}.")
            if (head.verdicts[call_id] is True) != (verdict is True):
                raise UsageError(f"The call {call_id!r} has the opposite verdict already.")
            return head

        if (yield from self._change(run_id, change)) is None:
            raise unknown_run(run_id)

    def cancel(self, run_id: str) -> Flow[bool]:
        def change(row: Row) -> Head:
            return row.head if row.status == "done" else row.head.changed(status="cancelled")

        row = yield from self._change(run_id, change)
        return row is not None and row.status != "done"

    def delete(self, run_id: str) -> Flow[bool]:
        return (yield from self._change(run_id, lambda row: None)) is not None

    def _change(self, run_id: str, change: Callable[[Row], Head | None]) -> Flow[Row | None]:
        return result_of(self._worker.change(encoded_id(run_id), change))


class RunReader(Follower):
    """Reads a run, and never owns it. The events up to number `after` are only folded."""

    def __init__(self, settings: Settings, run_id: str, after: float) -> None:
        super().__init__(settings, run_id, Log(), self._begin)
        self.history, self._after, self._number = History(), after, 0
        self.log.on_read = self.history.apply

    def _begin(self, start: RunStarted) -> None:
        self.history.begin([*map(encoded, start["messages"])], start["runs_tools"])

    def _give(self, event: Event) -> None:
        self._number += not isinstance(event, Note)
        if self._number <= self._after:
            self.log.replay(event)
            self.log.read(self.log.unread.pop())
        else:
            if type(event) is PlainDeltaEvent:
                event = DeltaEvent(event.to_dict())
            vars(event)["number"] = self._number
            self.log.replay(event)

    def answer(self) -> Flow[Message]:
        row = yield from self.read()
        row = yield from self.follow(row, _has_stopped)
        if not (row and row.status == "done" and self.history.answer):
            raise self.error_for(row)
        return self.history.answer


def _has_stopped(row: Row) -> bool:
    """A run that has lost its owner gets the time of one lease to find another, as in a deploy."""
    head = row.head
    patience = {"running": 2 * head.lease, "interrupted": head.lease}.get(head.status)
    return patience is None or row.age > patience
