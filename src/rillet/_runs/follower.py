"""Reading a stored run into a log, and following it as it grows."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from typing import Any, TypeVar

from .._client.settings import Settings
from .._core.log import Log
from .._core.steps import Flow, Sleep, WaitForReader
from .._journal.store import MOST_OWNERS_LOST, Head, Row
from .._journal.worker import Worker
from .._json import Json, load_json
from .._types import errors
from .._types.blocks import ToolUseBlock
from .._types.errors import (
    APIError,
    APIStatusError,
    ApprovalPending,
    Error,
    JournalError,
    StreamClosedError,
    UnknownRunError,
    UsageError,
)
from .._types.events import Event, Note, event_from_dict, index_of
from .._types.http import Headers, Response

T = TypeVar("T")

MAX_ID_LENGTH = 256

_blocked_owners: ContextVar[Sequence[str | None]] = ContextVar("blocked_owners", default=())
"""The owners that wait for the current code, which is one of their tools or approvers."""


class RunStarted(Note):
    """A run's first event: its request, and its first owner's options."""


def result_of(future: Future[T]) -> Flow[T]:
    while not future.done():
        yield Sleep(inf, future)
    return future.result()


def worker_of(settings: Settings) -> Worker:
    if settings.journal is None:
        raise UsageError(
            'A run with an id needs a journal, as in Client(journal=rillet.Journal("runs.db")).'
        )
    return settings.journal._worker


def encoded_id(run_id: object) -> bytes:
    if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID_LENGTH):
        given = f"{len(run_id)} characters" if isinstance(run_id, str) else type(run_id).__name__
        raise UsageError(f"A run's id is text of 1 to {MAX_ID_LENGTH} characters, not {given}.")
    return run_id.encode(errors="surrogatepass")


class Follower:
    def __init__(
        self, settings: Settings, run_id: str, log: Log, on_start: Callable[[RunStarted], None]
    ) -> None:
        self.worker, self.run_id, self.key = worker_of(settings), run_id, encoded_id(run_id)
        self.log, self._on_start = log, on_start
        self._position = 0
        self._known = 0
        """The entries that the log has had. They are read again only to be counted."""
        self._nonce: str | None = None
        self.on_joined: Callable[[str], None] = lambda nonce: None
        """Is given the run's nonce when the run is the caller's, and all so far has been read."""
        self.is_reconnecting = False
        """Whether the caller followed the run before, and so wants its failure, not a new try."""
        self.new_options: Json = {}
        """The caller's limits. They are stored even if it never comes to own the run."""
        log.follower = self

    def go_on_from(self, row: Row | None) -> None:
        """The log has all of `row`'s entries, but has counted events that were never stored."""
        self.log.forget_unstored()
        self._position = 0
        if row:
            self._known, self._nonce = row.length, row.head.nonce

    def follow(self, row: Row | None, has_stopped: Callable[[Row], bool]) -> Flow[Row | None]:
        """Read on from `row`, as the run grows, until it `has_stopped`."""
        while row and not has_stopped(row):
            if row.head.owner in _blocked_owners.get():
                raise UsageError(
                    f"The run {self.run_id!r} may be waiting for this very code. A tool, an "
                    "approver or a task that one starts cannot resume, call or follow its own run."
                )
            row = yield from self.read(has_stopped)
        return row

    def read(self, is_news: Callable[[Row], bool] | None = None) -> Flow[Row | None]:
        """Replay all that is stored. With `is_news`, first wait for an entry, or for that."""
        events: list[Event] = []
        while True:
            reading = self.worker.watch(self.key, self._position, is_news)
            try:
                row = yield from result_of(reading)
            finally:
                reading.cancel()
            if row is None and self._nonce is None:
                return None
            row = checked_row(self.run_id, row, self._nonce, self._position, self._known)
            self._nonce, self.log.opened, is_news = row.head.nonce, True, None
            for entry in row.entries:
                events += self._new_in(entry)
            is_all = self._position >= row.length
            if self.new_options and self._with_new_options(row) != row.head:
                yield from result_of(self.worker.change(self.key, self._with_new_options))
                self.new_options, is_all = {}, False  # `row` is out of date
            # Whole answers, so that a reader can be spared text that is known to be taken back.
            stops = (at for at, event in enumerate(events, 1) if event.type == "message_stop")
            count = max(stops, default=0)
            if is_all:  # the blocks of an answer that will have to go on are left unread
                starts = (at for at in range(count, len(events)) if index_of(events[at]) >= 0)
                is_cut = row.status in ("interrupted", "failed")
                count = next(starts, len(events)) if is_cut else len(events)
            for event in events[:count]:
                self._give(event)
            del events[:count]
            yield WaitForReader()
            if is_all:
                for event in events:
                    self._give(event)
                self.on_joined(self._nonce)
                return row._replace(entries=())

    def _with_new_options(self, row: Row) -> Head:
        """A change to the head of a running run would cost its owner the lease."""
        head = row.head
        if head.nonce != self._nonce or head.status not in ("waiting", "interrupted", "failed"):
            return head
        return head.changed(options=head.options | self.new_options)

    def _give(self, event: Event) -> None:
        self.log.replay(event)

    def _new_in(self, entry: bytes) -> list[Event]:
        events = events_in(self.run_id, entry)
        self._position += 1
        if self._position <= self._known:
            for event in events:
                self.log.count(event)
            return []
        self._known = self._position
        if isinstance(events[0], RunStarted):
            self._on_start(events[0])
            return events[1:]
        return events

    def error_for(self, row: Row | None) -> Error:
        """Why a run that nobody owns has no answer."""
        run_id = self.run_id
        if row is None:
            return unknown_run(run_id)
        if row.status == "waiting":
            return approval_pending(run_id, row.pending)
        if row.status == "cancelled":
            return StreamClosedError(f"The run {run_id!r} was cancelled.")
        if row.status == "interrupted":
            return StreamClosedError(f"The run {run_id!r} was interrupted.", remedy="call_again")
        if stored := row.head.error:
            return _restored_error(stored)
        return JournalError(
            f"The run {run_id!r} has lost {MOST_OWNERS_LOST} owners in a row without progress. "
            "It may be what kills their processes.",
            remedy="call_again",
        )


def call_for(owner: str | None, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a user's function, sync or async, for which the run's `owner` waits."""

    @contextmanager
    def blocking() -> Iterator[None]:
        token = _blocked_owners.set(owners := [*_blocked_owners.get(), owner])
        try:
            yield
        finally:
            _blocked_owners.reset(token)
            owners.clear()  # for a task that the function has left behind, which holds nobody up

    async def awaited() -> Any:
        with blocking():
            return await value

    with blocking():
        value = function(*arguments)
    return awaited() if inspect.isawaitable(value) else value


def checked_row(run_id: str, row: Row | None, nonce: str | None, position: int, known: int) -> Row:
    """`row`, as read from `position`, if it is the run of which `known` entries have been seen."""
    if row is None or nonce not in (None, row.head.nonce):
        raise UnknownRunError(f"The run {run_id!r} is no longer in the journal.")
    if row.length < known or (row.length > position and not row.entries):
        raise JournalError(f"The journal has lost events of the run {run_id!r}.")
    return row


def unknown_run(run_id: str) -> UnknownRunError:
    return UnknownRunError(f"The journal has no run {run_id!r}.")


def events_in(run_id: str, entry: bytes) -> list[Event]:
    try:
        return [_restored(wire) for wire in load_json(entry)]
    except (ValueError, LookupError, TypeError) as error:
        raise JournalError(f"The run {run_id!r} is damaged: {error!r}.") from error


def _restored(wire: Json) -> Event:
    event = event_from_dict(wire)
    if event.type == "retry":
        error = APIError(event.cause)
        for remedy, advice in errors.ADVICE.items():
            if event.cause.endswith(f" {advice}"):
                error = APIError(event.cause.removesuffix(f" {advice}"), remedy=remedy)
        vars(event)["error"] = error
    return event


def approval_pending(run_id: str, calls: list[ToolUseBlock]) -> ApprovalPending:
    if not calls:
        return ApprovalPending(f"The run {run_id!r} has its verdicts.", remedy="call_again")
    names = ", ".join(repr(call.name) for call in calls)
    cause = f"The run {run_id!r} waits for the approval of {names}."
    error = ApprovalPending(cause, remedy="give_verdict")
    error.calls = calls
    return error


def stored_error(error: Exception) -> Json:
    """Another program's exception is stored by its class alone: its text may hold anything."""
    if not isinstance(error, Error):
        return {"class": "Error", "cause": f"The run's program raised {type(error).__name__}."}
    fields: Json = {"class": type(error).__name__, "cause": error.cause, "remedy": error.remedy}
    if isinstance(error, APIStatusError):
        names = ("status_code", "type", "error_code")
        fields["status"] = {name: getattr(error, name) for name in names}
    return fields


def _restored_error(fields: Json) -> Error:
    kind: Any = getattr(errors, fields["class"], None)
    remedy = fields.get("remedy") if fields.get("remedy") in errors.ADVICE else None
    is_known = isinstance(kind, type) and issubclass(kind, Error)
    error: Error = (kind if is_known else Error)(fields["cause"], remedy=remedy)
    if status := fields.get("status"):
        vars(error).update(status, response=Response(status["status_code"], Headers()))
    return error
