"""Looking at stored runs, and the changes that anybody may make to one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import get_args

from .._core.log import Log
from .._core.spec import encoded
from .._core.steps import Flow
from .._journal.store import Head, Row, Status, Store, Write
from .._journal.worker import Worker
from .._json import Json
from .._tools.history import History
from .._types.blocks import ToolUseBlock
from .._types.errors import Error, UnknownRunError, UsageError
from .._types.events import DeltaEvent, Event, Note, PlainDeltaEvent
from .._types.message import Attempt, Message, Usage, total_cost, total_usage
from .follower import Follower, RunStarted, encoded_id, pending_calls, result_of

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


class RunReader:
    """Reads a run, and never owns it. The events up to number `after` are only folded."""

    def __init__(self, worker: Worker, run_id: str, after: float) -> None:
        self.log, self._history = Log(), History()
        self._follower = Follower(worker, run_id, self.log, self._on_start, self._give)
        self.log.on_read = self._history.apply
        self._after, self._number = after, 0

    def _on_start(self, start: RunStarted) -> None:
        self._history.begin([*map(encoded, start["messages"])], start["runs_tools"])

    def _give(self, event: Event) -> None:
        self._number += not isinstance(event, Note)
        if self._number <= self._after:
            self.log.replay(event)
            self.log.read(self.log.unread.pop())
            return
        if type(event) is PlainDeltaEvent:
            event = DeltaEvent(event.to_dict())
        vars(event)["number"] = self._number
        self.log.replay(event)

    def follow(self) -> Flow[Message]:
        row = yield from self._follower.read()
        while row and not _has_stopped(row):
            row = yield from self._follower.read(_has_stopped)
        if row is None:
            raise self._follower.unknown()
        if row.status != "done" or self._history.answer is None:
            raise self._follower.error_for(row)
        return self._history.answer

    def get(self) -> Flow[StoredRun | None]:
        try:
            row = yield from self._follower.read()
        except UnknownRunError:  # it was deleted meanwhile
            return None
        if row is None:
            return None
        log, follower = self.log, self._follower
        if log.whole is None:
            self._history.add_interrupted(log.snapshot())
        unended = [log.interrupted_attempt()] if log.open_request else []
        attempts = (*log.all_attempts, *unended)
        error = follower.error_for(row) if row.status == "failed" else None
        state = self._history.messages, total_usage(attempts), error, attempts
        return StoredRun(follower.run_id, row.status, pending_calls(row), *state)


def _has_stopped(row: Row) -> bool:
    """A run that has lost its owner gets the time of one lease to find another, as in a deploy."""
    head = row.head
    patience = {"running": 2 * head.lease, "interrupted": head.lease}.get(head.status)
    return patience is None or row.age > patience


def list_runs(worker: Worker, prefix: str, status: Status | None) -> Flow[list[RunSummary]]:
    if status not in (None, *get_args(Status)):
        raise UsageError(f"status must be one of {', '.join(get_args(Status))}, not {status!r}.")
    start = b"" if prefix == "" else encoded_id(prefix)
    keys = sorted({*(yield from result_of(worker.submit(lambda store: store.ids(start))))})
    found = []
    for at in range(0, len(keys), _ROWS_AT_ONCE):  # the leases are renewed in between
        some = keys[at : at + _ROWS_AT_ONCE]
        rows = yield from result_of(worker.submit(partial(_rows, some)))
        found += [
            RunSummary(key.decode(errors="surrogatepass"), row.status, pending_calls(row))
            for key, row in zip(some, rows, strict=True)
            if row and status in (None, row.status)
        ]
    return found


def _rows(keys: list[bytes], store: Store) -> list[Row | None]:
    return store.rows(keys)


def approve(worker: Worker, run_id: str, call_id: str, verdict: bool | str) -> Flow[None]:
    if not isinstance(verdict, bool | str):
        raise UsageError(f"A verdict is True, False or the reason for a refusal, not {verdict!r}.")

    def change(row: Row) -> Head | None:
        head = row.head
        if any(call.id == call_id for call in pending_calls(row)):
            return head.changed(verdicts=head.verdicts | {call_id: verdict})
        if call_id not in head.verdicts:
            raise UsageError(f"The run {run_id!r} does not wait for a verdict on {call_id!r}.")
        if (head.verdicts[call_id] is True) != (verdict is True):
            raise UsageError(f"The call {call_id!r} has the opposite verdict already.")
        return head

    if (yield from _change(worker, run_id, change)) is None:
        raise UnknownRunError(f"The journal has no run {run_id!r}.")


def cancel(worker: Worker, run_id: str) -> Flow[bool]:
    def change(row: Row) -> Head:
        return row.head if row.status == "done" else row.head.changed(status="cancelled")

    row = yield from _change(worker, run_id, change)
    return row is not None and row.status != "done"


def delete(worker: Worker, run_id: str) -> Flow[bool]:
    return (yield from _change(worker, run_id, lambda row: None)) is not None


def _change(worker: Worker, run_id: str, change: Callable[[Row], Head | None]) -> Flow[Row | None]:
    """Returns the run as it was. `change` gives its new head, or `None` to delete it."""
    key = encoded_id(run_id)

    def job(store: Store) -> Row | None:
        (row,) = store.rows([key])
        while row:
            head = change(row)
            new, keep = (head.encode(), worker.keep_for(head)) if head else (None, None)
            write = Write(key, row.encoded_head, new, keep)
            if write.head == write.expected:
                return row
            (after,) = store.write([write], sync=True)
            if write.was_made(after):
                return row
            row = after
        return None

    return result_of(worker.submit(job))
