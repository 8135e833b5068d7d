"""Reads a run in a task of its own, and keeps the latest events for one response.

A stored run never waits for its response. One that has fallen behind reads the journal instead.
"""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from itertools import islice

from .._async.stream import AsyncStoredEvents, AsyncStream
from .._journal.worker import Lease, Worker
from .._runs.follower import Follower, checked_row, encoded_id, events_in
from .._types.events import Event, Note
from ._chunks import logger, outcome_of

EVENTS_KEPT = 512
_ENTRIES_AT_ONCE = 8
_SECONDS_FOR_TOOLS = 2.0

# For each stored run, the calls that would go on with it. This also keeps their tasks alive.
_callers: defaultdict[tuple[Worker, str], set["Feed"]] = defaultdict(set)


class Feed:
    def __init__(self, run: AsyncStream, is_reconnecting: bool) -> None:
        self.count = 0
        """The events that the run has given."""
        self.taken = 0
        """Those that the response has read. It may find one in the journal before the run has."""
        self.has_ended = False
        self.error: Exception | None = None
        self.was_interrupted = False
        """Whether this process has given up a run that another can finish."""
        self.nonce: asyncio.Future[str | None] = asyncio.Future()
        """Done once the call has caught up with its run. `None` if it has failed before that."""
        self._run: AsyncStream | None = run
        self._is_exiting = False
        self._recent: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._stored: AsyncIterator[tuple[int, list[Event]]] | None = None
        self._key: tuple[Worker, str] | None = None
        if isinstance(follower := run._state.log.follower, Follower):
            follower.is_reconnecting = is_reconnecting
            follower.on_joined = self._set_nonce
            self._stored = _stored(follower.worker, follower.run_id, self.nonce)
            if not isinstance(run, AsyncStoredEvents):  # which only reads
                self._key = follower.worker, follower.run_id
                _callers[self._key].add(self)
        else:
            self._set_nonce(os.urandom(8).hex())
        self.task = asyncio.create_task(self._drain(run), name="rillet-web")

    def _set_nonce(self, nonce: str | None) -> None:
        if not self.nonce.done():
            self.nonce.set_result(nonce)

    async def _drain(self, run: AsyncStream) -> None:
        try:
            async for event in run.events():
                if len(self._recent) == EVENTS_KEPT and not (self._stored or self._closing):
                    self._has_room.clear()
                    await self._has_room.wait()
                self._recent.append(event)
                self.count += 1
                self._has_news.set()
        except asyncio.CancelledError:
            self.was_interrupted = True
            raise
        except Exception as error:
            self.error, self.was_interrupted = error, bool(self._stored and run._state.closed)
            if self.nonce.done() and outcome_of(error) == "failed" and not run._state.closed:
                logger.error("An answer for a browser has failed.", exc_info=error)
        finally:
            self.has_ended, self._run = True, None
            self._withdraw()
            self.wake()
            self._set_nonce(None)
            await (self._closing or run.close())
            if self._is_exiting and isinstance(lease := run._state.log.writer, Lease):
                await _give_up(lease)

    @property
    def is_drained(self) -> bool:
        return self.has_ended and self.taken >= self.count

    async def read(self) -> list[Event]:
        """The next events. There may be none, if the run has ended or `wake` was called."""
        await self._has_news.wait()
        forgotten = self.count - len(self._recent)
        if self.taken < forgotten:
            assert self._stored
            before, events = await anext(self._stored)
            events = events[self.taken - before :]
        else:
            events = [*islice(self._recent, self.taken - forgotten, None)]
            self._recent.clear()
            self._has_news.clear()
            self._has_room.set()
        self.taken += len(events)
        return events

    def wake(self) -> None:
        self._has_news.set()

    def leave(self) -> None:
        """The response is over. A stored run goes on, but needs only one call in each process."""
        if self._key:
            self.nonce.add_done_callback(lambda _: self._close_if_spare())
        else:
            self.close()

    def _close_if_spare(self) -> None:
        assert self._key
        if self._run and not self._run._state.log.writer and len(_callers.get(self._key, ())) > 1:
            self.close()

    def hand_over(self) -> None:
        """The process is about to end."""
        self._is_exiting = True
        self.close()

    def close(self) -> None:
        if self._run and not self._closing:
            self._withdraw()
            self._closing = asyncio.create_task(self._run.close())
            self._has_room.set()

    def _withdraw(self) -> None:
        if self._key:
            _callers[self._key].discard(self)
            if not _callers[self._key]:
                del _callers[self._key]


async def _give_up(lease: Lease) -> None:
    """A closed run keeps its lease for a tool in a thread, but that will die with the process."""
    ended = asyncio.wrap_future(lease.ended)
    await asyncio.wait([ended], timeout=_SECONDS_FOR_TOOLS)
    lease.end(status="interrupted")
    await asyncio.shield(ended)


async def _stored(
    worker: Worker, run_id: str, nonce: asyncio.Future[str | None]
) -> AsyncIterator[tuple[int, list[Event]]]:
    """The run's events in batches, each with the count of those before it."""
    key, position, count = encoded_id(run_id), 0, 0
    while True:
        reading = worker.submit(worker.store.read, [(key, position)], _ENTRIES_AT_ONCE)
        (row,) = await asyncio.wrap_future(reading)
        for entry in checked_row(run_id, row, nonce.result(), position, position + 1).entries:
            events = [event for event in events_in(run_id, entry) if not isinstance(event, Note)]
            yield count, events
            position, count = position + 1, count + len(events)
