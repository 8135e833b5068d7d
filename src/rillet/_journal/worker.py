"""The thread that does a journal's I/O, so that no call waits on a disk or a socket itself.

At each tick it writes the new events of all the runs that this process owns, in one batch, and
looks for news of those that it follows. Any write renews the lease, and shows if it is lost.
"""

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, ParamSpec, TypeVar

from .._json import Json, encode_json
from .._types.errors import JournalError, UsageError
from .._types.events import Event
from .store import Head, Row, Store, Write

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("rillet.journal")

TICK_SECONDS = 0.03
# An owner learns of a cancel at its next write, so it writes at least this often.
_RENEW_SECONDS = 0.4
_IDLE_SECONDS = 0.25
_EXIT_SECONDS = 5.0
_ENTRIES_PER_PAGE = 256
_PROGRESS = ("content_block_delta", "message_stop", "tool_result")


class Journal:
    """Stores the calls that have a `run_id`, so that any process can follow or finish them.

    `location` is the path of a SQLite file, a URL such as "redis://localhost:6379/0", or a
    redis-py client. A run whose process has been silent for `lease` seconds can be taken over.
    A run is removed `keep` seconds after its last change, or never if that is `None`.
    """

    def __init__(self, location: Any, lease: float = 10, keep: float | None = 7 * 86400) -> None:
        for name, value in (("lease", lease), ("keep", 1 if keep is None else keep)):
            if not (type(value) in (int, float) and 0 < value < math.inf):
                raise UsageError(f"{name} must be a number of seconds above 0, not {value!r}.")
        self._worker = Worker(_store_at(location), lease, keep)

    def __repr__(self) -> str:
        return f"<rillet.Journal {self._worker.store.name}>"


def _store_at(location: object) -> Store:
    if isinstance(location, os.PathLike) or (isinstance(location, str) and "://" not in location):
        from .sqlite import SQLiteStore

        if os.fspath(location) in ("", ":memory:"):
            raise UsageError('A journal must outlive its process. Name a file, such as "runs.db".')
        return SQLiteStore(Path(os.path.abspath(os.path.expanduser(location))))
    from .redis import RedisStore

    return RedisStore(location)


class LeaseLost(Exception):
    """The run has been taken over, cancelled or deleted."""


class _Flush(NamedTuple):
    done: Future[None]
    sync: bool = False
    ending: Json | None = None
    """The changes to the head with which the run is given up."""


class Lease:
    """The right to add to a run, from the claim, which is its first write, until its end."""

    def __init__(
        self, worker: "Worker", run_id: bytes, row: Row | None, head: Head, wake: Callable[[], None]
    ) -> None:
        """`row` is the run as it was last seen. `wake` is told of stored events, and of a loss."""
        self.run_id, self.row, self.head = run_id, row, head
        self.loss: Exception | None = None
        self.ended: Future[None] = Future()
        self._is_urgent = False
        self._worker = worker
        self._wake = weakref.WeakMethod(wake)  # a call that is dropped must be able to go
        self._stored = self._reported = 0
        self._renew_at = -math.inf
        self._queue: deque[Event | _Flush] = deque()
        self._events: list[Event] = []  # these two are in the write that is being made
        self._flushes: list[_Flush] = []

    def claim(self, opening: list[Event]) -> Future[None]:
        """Store `opening`, which is not for the log, and keep the lease renewed from then on."""
        self.write(opening)
        self._stored -= len(opening)
        self._worker.leases.add(self)
        return self.flush()

    def write(self, events: Iterable[Event]) -> None:
        self._queue.extend(events)

    def newly_stored(self) -> int:
        count = max(self._stored - self._reported, 0)
        self._reported += count
        return count

    def flush(self, sync: bool = False, ending: Json | None = None) -> Future[None]:
        """Done once all so far is stored, or there is a `loss`."""
        flush = _Flush(Future(), sync, ending)
        self._queue.append(flush)
        self._is_urgent = True
        self._worker.hurry()
        return self.ended if ending or self.ended.done() else flush.done

    def end(self, **changes: Any) -> Future[None]:
        """Only the first call counts."""
        return self.flush(ending=changes)

    # The rest is for the worker's thread.

    def is_due(self, now: float, is_batch: bool) -> bool:
        return self._is_urgent or (is_batch and (bool(self._queue) or now >= self._renew_at))

    @property
    def needs_sync(self) -> bool:
        return any(flush.sync for flush in self._flushes)

    def next_write(self, now: float) -> Write:
        self._renew_at = now + min(_RENEW_SECONDS, self.head.lease / 4)
        self._is_urgent, self._events = False, []
        while self._queue and self.head.status == "running":
            if isinstance(item := self._queue.popleft(), _Flush):
                self._flushes.append(item)
                self.head = self.head.changed(**item.ending or {})
            else:
                self._events.append(item)
        if self.head.owners_lost and any(event.type in _PROGRESS for event in self._events):
            self.head = self.head.changed(owners_lost=0)
        entry = encode_json([event.to_dict() for event in self._events]) if self._events else None
        write = self._worker.write_for(self.run_id, self.row, self.head)
        return write._replace(version=self.row.version if self.row else 0, entry=entry)

    def settle(self, row: Row | None, loss: Exception | None) -> None:
        if loss is None:
            self.row, self._stored = row, self._stored + len(self._events)
        self.loss = loss
        if loss or self.head.status != "running":
            self._worker.leases.remove(self)
            self.ended.set_result(None)
            self._flushes += [item for item in self._queue.copy() if isinstance(item, _Flush)]
        while self._flushes:
            self._flushes.pop().done.set_result(None)
        if (loss or self._events) and (wake := self._wake()):
            wake()


class _Watch(NamedTuple):
    start: tuple[bytes, int]
    is_news: Callable[[Row], bool] | None
    """Whether to report a run that has no new entries. `None` reports it at once."""
    row: Future[Row | None]

    def wants(self, row: Row | None) -> bool:
        return row is None or row.length > self.start[1] or not self.is_news or self.is_news(row)


class Worker:
    def __init__(
        self,
        store: Store,
        lease: float,
        keep: float | None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store, self.lease_seconds = store, lease
        self._keep, self._now = keep, now
        self._forget_work()
        _workers.add(self)

    def _forget_work(self) -> None:
        # Any thread adds to these, so loop only over a copy.
        self.leases: set[Lease] = set()
        self._watches: set[_Watch] = set()
        self._jobs: deque[Callable[[], None]] = deque()
        self._next_batch = -math.inf
        # The garbage collector may end a lease in any thread, even inside `hurry`.
        self._lock = threading.RLock()
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._is_working = False

    def write_for(self, run_id: bytes, row: Row | None, head: Head | None) -> Write:
        """The write that gives `head` to a run that is still as in `row`."""
        expected = row.encoded_head if row else None
        if head is None:
            return Write(run_id, expected, None, None)
        keep = self._keep and self._keep + (head.lease if head.status == "running" else 0)
        return Write(run_id, expected, head.encode(), keep)

    def submit(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()  # a job is never taken back

        def run() -> None:
            try:
                result.set_result(job(*args, **kwargs))
            except Exception as error:
                result.set_exception(error)

        self._jobs.append(run)
        self.hurry()
        return result

    def change(self, run_id: bytes, new_head: Callable[[Row], Head | None]) -> Future[Row | None]:
        """Gives the run as it was. If `new_head` returns `None`, the run is deleted."""

        def swap() -> Row | None:
            (row,) = self.store.read([(run_id, 0)], limit=0)
            while row:
                write = self.write_for(run_id, row, new_head(row))
                if write.head == write.expected:
                    break
                (after,) = self.store.write([write], sync=True)
                if write.was_made(after):
                    break
                row = after
            return row

        # One job, so that this process's changes do not race, and none is left halfway.
        return self.submit(swap)

    def watch(
        self, run_id: bytes, position: int, is_news: Callable[[Row], bool] | None
    ) -> Future[Row | None]:
        """The run with its entries from `position` on, once there is news. Cancel it to stop."""
        watch = _Watch((run_id, position), is_news, Future())
        self._watches.add(watch)
        self.hurry(at_once=is_news is None)
        return watch.row

    def hurry(self, at_once: bool = True) -> None:
        with self._lock:
            if not self._is_working:
                threading.Thread(target=self._work, name="rillet-journal", daemon=True).start()
                self._is_working = True
            elif at_once:
                self._alarm.put(None)

    @property
    def _has_work(self) -> bool:
        return bool(self.leases or self._watches or self._jobs)

    def _work(self) -> None:
        last_busy = self._now()
        while True:
            had_work = self._has_work
            self.tick()
            if had_work:
                last_busy = self._now()
            elif self._now() > last_busy + _IDLE_SECONDS:
                self.store.rest()
                with self._lock:
                    if not self._has_work:
                        self._is_working = False
                        return
            with suppress(Empty):
                self._alarm.get(timeout=max(self._next_batch - self._now(), 0))
                while True:
                    self._alarm.get_nowait()

    def tick(self) -> None:
        """Do what is urgent, and all else if a batch is due."""
        jobs = len(self._jobs)  # counted first, so that none overtakes an earlier write
        if is_batch := (now := self._now()) >= self._next_batch:
            self._next_batch = now + TICK_SECONDS
        if leases := [lease for lease in self.leases.copy() if lease.is_due(now, is_batch)]:
            self._write(leases, now)
        for _ in range(jobs):
            self._jobs.popleft()()
        if watches := [watch for watch in self._watches.copy() if is_batch or not watch.is_news]:
            self._look(watches)

    def _write(self, leases: list[Lease], now: float) -> None:
        try:
            writes = [lease.next_write(now) for lease in leases]
            rows = self.store.write(writes, sync=any(lease.needs_sync for lease in leases))
        except Exception as error:
            logger.warning("%d runs could not be stored: %s", len(leases), error)
            for lease in leases:
                lease.settle(None, _own_copy(error))
        else:
            for lease, write, row in zip(leases, writes, rows, strict=True):
                lease.settle(row, None if write.was_made(row) else LeaseLost())

    def _look(self, watches: list[_Watch]) -> None:
        starts = [*{watch.start for watch in watches}]
        try:
            rows = dict(zip(starts, self.store.read(starts, _ENTRIES_PER_PAGE), strict=True))
            for watch in watches:
                if watch.wants(row := rows[watch.start]):
                    with suppress(InvalidStateError):  # it has been cancelled
                        watch.row.set_result(row)
        except Exception as error:
            for watch in watches:
                with suppress(InvalidStateError):
                    watch.row.set_exception(_own_copy(error))
        self._watches -= {watch for watch in watches if watch.row.done()}


def _own_copy(error: Exception) -> JournalError:
    """Each call puts its own `partial` on the error that it raises."""
    copy = JournalError(error.cause if isinstance(error, JournalError) else repr(error))
    copy.__cause__ = error.__cause__
    return copy


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _leave_all() -> None:
    """The process is ending, so the next one need not wait for its leases to run out."""
    leases = [lease for worker in list(_workers) for lease in worker.leases.copy()]
    wait([lease.end(status="interrupted") for lease in leases], _EXIT_SECONDS)
    for worker in list(_workers):
        worker.store.rest()  # which leaves all of a SQLite journal in its one file


def _after_fork() -> None:
    """The child has neither the parent's thread nor its leases."""
    for worker in _workers:
        for lease in worker.leases:
            lease.ended = Future()
            lease.ended.set_result(None)
        worker._forget_work()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
