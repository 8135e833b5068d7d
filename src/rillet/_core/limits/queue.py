"""The calls that wait under each rate limit. Threads and tasks share all of this."""

import bisect
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from ..steps import Clock, Flow, Sleep
from .pace import Pace

T = TypeVar("T")
Change = Callable[[Pace, float], T]
"""Is given the state and the time. It may be run more than once, on copies of the state."""

# The most limits that are remembered, apart from those with calls in their queue.
MAX_LIMITS = 4096
# A waiting call looks up this often, in case one ahead of it is on an event loop that has stopped.
LOOK_UP_SECONDS = 5.0
_OVERDUE_SECONDS = 2.0


class Store(Protocol):
    """Keeps each limit's `Pace` where other processes can change it too."""

    timeout: float

    def submit(self, limit: "Limit", change: Change[T]) -> "Future[T]":
        """Never blocks. Changes are made in order, and leave their result in `limit.pace`."""

    def check_progress(self) -> None:
        """If the store has been silent for `timeout`, finish the waiting changes without it."""


class Waiter:
    def __init__(self, ticket: int, now: float) -> None:
        self.ticket = ticket
        self.due = now
        self.wakeup: Future[None] = Future()


class Limit:
    """One endpoint, credential and model. Only the first call in its queue asks the `Pace`."""

    def __init__(self, key: str, store: Store | None) -> None:
        self.key = key
        self.pace = Pace()
        self.passed_over_until = -math.inf
        """Until when calls prefer another route."""
        self.waiters: list[Waiter] = []
        # Reentrant, since the garbage collector may close a waiting call at any moment.
        self.lock = threading.RLock()
        self._store = store

    def ask(self, change: Change[T], clock: Clock, deadline: float) -> Flow[T | None]:
        """Make `change` and return its result, or `None` if the store had none by `deadline`."""
        if self._store is None:
            with self.lock:
                return change(self.pace, clock.now())
        result = self._store.submit(self, change)
        while not result.done() and clock.now() < deadline:
            yield Sleep(min(clock.now() + self._store.timeout, deadline), result)
            self._store.check_progress()
        return result.result() if result.done() else None

    def tell(self, change: Change[Any], clock: Clock) -> None:
        """Make `change`, without waiting for the store."""
        if self._store is None:
            with self.lock:
                change(self.pace, clock.now())
        else:
            self._store.submit(self, change)
        self.wake_first()

    def is_first(self, waiter: Waiter, now: float) -> bool:
        """Put `waiter` in its place, if it is not there, and get it ready to be woken."""
        with self.lock:
            waiters = self.waiters
            waiter.wakeup, waiter.due = Future(), now + LOOK_UP_SECONDS
            at = bisect.bisect_left(waiters, waiter.ticket, key=_ticket)
            if waiters[at : at + 1] != [waiter]:
                waiters.insert(at, waiter)
            while waiters[0].due + _OVERDUE_SECONDS < now:  # it gets its place back when it wakes
                del waiters[0]
                self.wake_first()
            return waiters[0] is waiter

    def leave(self, waiter: Waiter) -> None:
        with self.lock:
            at = bisect.bisect_left(self.waiters, waiter.ticket, key=_ticket)
            if self.waiters[at : at + 1] == [waiter]:
                del self.waiters[at]
                if at == 0:
                    self.wake_first()

    def wake_first(self) -> None:
        with self.lock:
            if self.waiters and not self.waiters[0].wakeup.done():
                self.waiters[0].wakeup.set_result(None)


def _ticket(waiter: Waiter) -> int:
    return waiter.ticket


class Limits:
    """Every limit that one `rillet.Limiter` knows of."""

    def __init__(self, requests_per_minute: float | None = None, store: Store | None = None):
        self.requests_per_minute = requests_per_minute
        self.store = store
        self.tickets = itertools.count()
        self._limits: OrderedDict[str, Limit] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._limits)

    def __getitem__(self, key: str) -> Limit:
        with self._lock:
            if key in self._limits:
                self._limits.move_to_end(key)
            else:
                self._make_room()
                self._limits[key] = Limit(key, self.store)
            return self._limits[key]

    def _make_room(self) -> None:
        idle = (key for key, limit in self._limits.items() if not limit.waiters)
        for key in list(itertools.islice(idle, max(len(self) + 1 - MAX_LIMITS, 0))):
            del self._limits[key]
