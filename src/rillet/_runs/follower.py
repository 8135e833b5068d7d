"""Reading a stored run into a log, and following it as it grows."""

from collections.abc import Callable
from concurrent.futures import Future
from math import inf
from typing import Any, TypeVar

from .._core.log import Log
from .._core.steps import Flow, Sleep, WaitForReader
from .._journal.store import MOST_OWNERS_LOST, Row
from .._journal.worker import Worker
from .._json import Json, load_json
from .._types import errors
from .._types.blocks import ToolUseBlock, restored_block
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


class RunStarted(Note):
    """A run's first event: its request, and its first owner's options."""


def result_of(future: Future[T]) -> Flow[T]:
    while not future.done():
        yield Sleep(inf, future)
    return future.result()


def encoded_id(run_id: object) -> bytes:
    if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID_LENGTH):
        given = f"{len(run_id)} characters" if isinstance(run_id, str) else type(run_id).__name__
        raise UsageError(f"A run's id is text of 1 to {MAX_ID_LENGTH} characters, not {given}.")
    return run_id.encode(errors="surrogatepass")


class Follower:
    def __init__(
        self,
        worker: Worker,
        run_id: str,
        log: Log,
        on_start: Callable[[RunStarted], None],
        give: Callable[[Event], None] | None = None,
    ) -> None:
        """Each event is given to `log.replay`, unless `give` is to do that."""
        self.worker, self.run_id, self.key = worker, run_id, encoded_id(run_id)
        self._log, self._on_start, self._give = log, on_start, give or log.replay
        self._position = 0
        self._known = 0
        """The entries that the log has had. They are read again only to be counted."""
        self._nonce: str | None = None
        self.joined: Future[str] = Future()
        """The run's nonce, once the run is known to be the caller's and all so far is read."""
        self.is_reconnecting = False
        """Whether the caller followed the run before, and so wants its failure, not a new try."""
        log.follower = self

    def join(self, nonce: str) -> None:
        if not self.joined.done():
            self.joined.set_result(nonce)

    def go_on_from(self, row: Row | None) -> None:
        """The log has all of `row`'s entries, but has counted events that were never stored."""
        self._log.forget_unstored()
        self._position = 0
        if row:
            self._known, self._nonce = row.length, row.head.nonce

    def read(self, is_news: Callable[[Row], bool] | None = None) -> Flow[Row | None]:
        """Replay all that is stored. With `is_news`, first wait for an entry, or for that."""
        events: list[Event] = []
        while True:
            reading = self.worker.read(self.key, self._position, is_news)
            try:
                row, entries = yield from result_of(reading)
            finally:
                reading.cancel()
            if row is None and self._nonce is None:
                return None
            if row is None or self._nonce not in (None, row.head.nonce):
                raise no_longer_stored(self.run_id)
            if row.length < self._known or (row.length > self._position and not entries):
                raise JournalError(f"The journal has lost events of the run {self.run_id!r}.")
            self._nonce, self._log.opened, is_news = row.head.nonce, True, None
            for entry in entries:
                events += self._new_in(entry)
            is_all = self._position >= row.length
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
                self.join(self._nonce)
                return row

    def _new_in(self, entry: bytes) -> list[Event]:
        try:
            events = events_in(entry)
        except (ValueError, LookupError, TypeError) as error:
            raise JournalError(f"The run {self.run_id!r} is damaged: {error!r}.") from error
        self._position += 1
        if self._position <= self._known:
            for event in events:
                self._log.count(event)
            return []
        self._known = self._position
        if isinstance(events[0], RunStarted):
            self._on_start(events[0])
            del events[0]
        return events

    def unknown(self) -> UnknownRunError:
        return UnknownRunError(f"The journal has no run {self.run_id!r}.")

    def error_for(self, row: Row) -> Error:
        """Why a run that nobody owns has no answer."""
        head, status = row.head, row.status
        if status == "waiting":
            return approval_pending(self.run_id, pending_calls(row))
        if status == "cancelled":
            return StreamClosedError(f"The run {self.run_id!r} was cancelled.")
        if status == "interrupted":
            cause = f"The run {self.run_id!r} was interrupted."
            return StreamClosedError(cause, remedy="call_again")
        if head.error:
            return _restored_error(head.error)
        return JournalError(
            f"The run {self.run_id!r} has lost {MOST_OWNERS_LOST} owners in a row without "
            "progress. It may be what kills their processes.",
            remedy="call_again",
        )


def no_longer_stored(run_id: str) -> UnknownRunError:
    return UnknownRunError(f"The run {run_id!r} is no longer in the journal.")


def events_in(entry: bytes) -> list[Event]:
    return [_restored(wire) for wire in load_json(entry)]


def _restored(wire: Json) -> Event:
    event = event_from_dict(wire)
    if event.type == "retry":
        error = APIError(event.cause)
        for remedy, advice in errors.ADVICE.items():
            if event.cause.endswith(f" {advice}"):
                error = APIError(event.cause.removesuffix(f" {advice}"), remedy=remedy)
        vars(event)["error"] = error
    return event


def pending_calls(row: Row) -> list[ToolUseBlock]:
    head = row.head
    blocks = map(restored_block, head.pending if head.status == "waiting" else [])
    return [b for b in blocks if isinstance(b, ToolUseBlock) and b.id not in head.verdicts]


def approval_pending(run_id: str, calls: list[ToolUseBlock]) -> ApprovalPending:
    names = ", ".join(repr(call.name) for call in calls)
    cause = f"The run {run_id!r} waits for the approval of {names}."
    error = (
        ApprovalPending(cause, remedy="give_verdict")
        if calls
        else ApprovalPending(f"The run {run_id!r} has its verdicts.", remedy="call_again")
    )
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
