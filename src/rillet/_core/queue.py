"""The calls that wait under each rate limit. Threads and tasks share all of this."""

import bisect
import hashlib
import itertools
import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from operator import attrgetter
from typing import Protocol, TypeVar

from .._types.http import Response
from .failures import Failure, backoff, patience
from .pace import Demand, Pace, Permit, Refused, Wait, read_buckets
from .spec import CallSpec, Endpoint, uncached_tokens
from .steps import Clock, Flow, Sleep

T = TypeVar("T")
Change = Callable[[Pace, float], T]
"""Is given the state and the time. It may be run more than once, on copies of the state."""

# The most limits that are remembered, apart from those with calls in their queue.
MAX_LIMITS = 4096
# A waiting call looks up this often, in case one ahead of it is on an event loop that has stopped.
LOOK_UP_SECONDS = 5.0
_OVERDUE_SECONDS = 2.0
# Enough for one request to arrive before another.
_HEAD_START_SECONDS = 0.05


class Store(Protocol):
    """Keeps each limit's `Pace` where other processes can change it too."""

    timeout: float

    def submit(self, limit: "Limit", change: Change[T]) -> "Future[T]":
        """Never blocks. Changes are made in order, and leave their result in `limit.pace`."""

    def check_progress(self) -> None:
        """If the store has been silent for `timeout`, finish the waiting changes without it."""


class Limit:
    """One endpoint, credential and model. Only the first call in its queue asks the `Pace`."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.pace = Pace()
        self.passed_over_until = -math.inf
        """Until when calls prefer another route."""
        self.waiters: list[Ticket] = []
        self.new_call: Future[None] | None = None
        """Wakes the calls that wait to go just ahead of the next new one."""
        # Reentrant, since the garbage collector may close a waiting call at any moment.
        self.lock = threading.RLock()

    def is_first(self, ticket: "Ticket", now: float) -> bool:
        """Put `ticket` in its place, if it is not there, and get it ready to be woken."""
        with self.lock:
            ticket.wakeup, ticket.due = Future(), now + LOOK_UP_SECONDS
            self.waiters[self._place_of(ticket)] = [ticket]
            while self.waiters[0].due + _OVERDUE_SECONDS < now:
                self.leave(self.waiters[0])  # it gets its place back when it wakes
            return self.waiters[0] is ticket

    def leave(self, ticket: "Ticket") -> None:
        with self.lock:
            was_first = self.waiters[:1] == [ticket]
            del self.waiters[self._place_of(ticket)]
            if was_first:
                self.wake_first()

    def _place_of(self, ticket: "Ticket") -> slice:
        """It is empty if `ticket` is not in the queue."""
        at = bisect.bisect_left(self.waiters, ticket.number, key=attrgetter("number"))
        return slice(at, at + self.waiters[at : at + 1].count(ticket))

    def wake_first(self) -> None:
        with self.lock:
            if self.waiters and not self.waiters[0].wakeup.done():
                self.waiters[0].wakeup.set_result(None)


class Limits:
    """Every limit that one `rillet.Limiter` knows of."""

    def __init__(self, requests_per_minute: float | None = None, store: Store | None = None):
        self.requests_per_minute = requests_per_minute
        self.store = store
        self.tickets = itertools.count()
        self._limits: OrderedDict[str, Limit] = OrderedDict()
        self._lock = threading.Lock()
        _all_limits.add(self)

    def __len__(self) -> int:
        return len(self._limits)

    def __getitem__(self, key: str) -> Limit:
        with self._lock:
            limit = self._limits.pop(key, None) or Limit(key)
            idle = (other for other in self._limits.values() if not other.waiters)
            if len(self) >= MAX_LIMITS and (oldest := next(idle, None)):
                del self._limits[oldest.key]
            self._limits[key] = limit
            return limit


_all_limits: weakref.WeakSet[Limits] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked child has none of its parent's other threads, nor can they free a lock."""
    for limits in _all_limits:
        limits._lock = threading.Lock()
        for limit in limits._limits.values():
            limit.waiters, limit.new_call, limit.lock = [], None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def limit_key(spec: CallSpec, endpoint: Endpoint) -> str:
    """Token counting and fast mode have limits of their own. The key gives away no credential."""
    parts = (endpoint.owner(spec), spec.operation, spec.model, spec.body.get("speed") == "fast")
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class Ticket:
    """One call under one limit: it waits for each request's turn, and reports what came of it."""

    permit: Permit
    wakeup: Future[None]
    due: float
    """When it should next be heard from, while it is in the queue."""

    def __init__(self, limits: Limits, spec: CallSpec, endpoint: Endpoint, clock: Clock) -> None:
        self._limits, self._store, self._spec, self._clock = limits, limits.store, spec, clock
        self._key = limit_key(spec, endpoint)
        self.number = next(limits.tickets)
        self._answers_seen: int | None = None
        self._refused: Refused | None = None
        self._refusals = 0
        self.since = clock.now()
        """When the call began, or last got further."""

    @property
    def limit(self) -> Limit:
        return self._limits[self._key]

    @cached_property
    def _input_tokens(self) -> float:
        return uncached_tokens(self._spec.body)

    def wait_for_turn(self, deadline: float, should_leave: Callable[[], bool]) -> Flow[bool]:
        """Until a request may go. False if that is past `deadline`, or on `should_leave`."""
        limit, now = self.limit, self._clock.now
        if (sleep := self._put_older_calls_first(limit)) and sleep.until < deadline:
            yield sleep
        slowdown = limit.pace.slowdown
        # While nothing gets through, the calls in the queue may be the ones that are at fault.
        may_pass = not limit.waiters or (slowdown and slowdown.is_stalled and not self._refused)
        if may_pass and isinstance((yield from self._ask(limit, deadline)), Permit):
            return True
        # A step is performed only once the reader has had every event. From here on it is waiting
        # for this call, and cannot hold up the queue by doing something else.
        yield Sleep(now())
        try:
            while now() < deadline and not should_leave():
                wait = Wait(LOOK_UP_SECONDS, 0)
                if limit.is_first(self, now()):
                    answer = yield from self._ask(limit, deadline)
                    if isinstance(answer, Permit):
                        return True
                    wait = answer
                elif self._store is None:
                    paused_until = limit.pace.paused_until(is_retry=bool(self._refused))
                    wait = Wait(LOOK_UP_SECONDS, paused_until - now())
                if now() + wait.certain >= deadline:
                    break
                until = now() + min(wait.seconds, LOOK_UP_SECONDS)
                yield Sleep(min(until, deadline), self.wakeup)
            return False
        finally:
            limit.leave(self)

    def _put_older_calls_first(self, limit: Limit) -> Sleep | None:
        """New calls can take each place as it comes free, so that no retry between them finds one.

        A call that would have given up alone therefore goes just ahead of the next new call.
        Unlike a pause, that costs the others little if the call can never be admitted.
        """
        with limit.lock:
            if self._refused:
                is_overtaken = limit.pace.first_try_answered > self._refused.sent_by_then
                is_overdue = self._refusals > self._spec.retry.max_retries
                if is_overtaken and is_overdue and not limit.waiters:
                    limit.new_call = limit.new_call or Future()
                    return Sleep(self._clock.now() + LOOK_UP_SECONDS, limit.new_call)
            elif wakeup := limit.new_call:
                limit.new_call = None
                wakeup.set_result(None)
                return Sleep(self._clock.now() + _HEAD_START_SECONDS)
        return None

    def _ask(self, limit: Limit, deadline: float) -> Flow[Permit | Wait]:
        now = self._clock.now
        is_shared, slowdown = self._store is not None, limit.pace.slowdown
        demand = Demand(
            self._input_tokens if is_shared or limit.pace.buckets else 0,
            60 / (self._limits.requests_per_minute or math.inf),
            now() - self.since,
            patience(self._spec.retry, slowdown.asked) if slowdown else math.inf,
            is_shared,
            bool(self._refused),
        )
        result = self._change(limit, lambda pace, at: pace.take(demand, at))
        while self._store and not result.done() and now() < deadline:
            yield Sleep(min(now() + self._store.timeout, deadline), result)
            self._store.check_progress()
        answer = result.result() if result.done() else Wait(0, 0)
        if isinstance(answer, Permit):
            self.permit = answer
            if self._answers_seen is None:
                self._answers_seen = answer.answers
        return answer

    def _change(self, limit: Limit, change: Change[T]) -> Future[T]:
        if self._store:
            return self._store.submit(limit, change)
        result: Future[T] = Future()
        with limit.lock:
            result.set_result(change(limit.pace, self._clock.now()))
        return result

    def _tell(self, change: Change[None]) -> None:
        self._change(limit := self.limit, change)
        limit.wake_first()

    def others_got_through(self) -> bool:
        """Since the call's first request, or since this was last asked."""
        seen, self._answers_seen = self._answers_seen, self.limit.pace.answers
        return self._answers_seen > (seen or 0)

    def report_response(self, response: Response) -> None:
        permit, status, pace = self.permit, response.status_code, self.limit.pace
        readings = read_buckets(response.headers, self._clock.epoch())
        is_news = readings or pace.buckets or pace.refused or pace.slowdown
        if is_news or self._store is None:  # else it is not worth a round trip
            self._answers_seen = (self._answers_seen or 0) + (status // 100 == 2)
            self._tell(lambda pace, at: pace.observe(permit, status, readings, at))

    def report_failure(self, failure: Failure) -> None:
        permit, retry, limit = self.permit, self._spec.retry, self.limit
        asked, usual = failure.retry_after or 0, backoff(retry, "rate_limit", 1)
        is_shared = failure.kind == "rate_limit" and not failure.concerns_one_call
        was_admitted = failure.may_have_run and not failure.outcome.startswith("status_")
        if is_shared and retry.max_retries and asked <= retry.max_wait:
            # The id is random, since the ticket's number is not unique among processes.
            call = self._refused or Refused(int.from_bytes(os.urandom(4)), limit.pace.sent)
            self._refused, self._refusals = call, self._refusals + 1
            self._tell(lambda pace, at: pace.refuse(permit, call, asked, usual, at))
        elif limit.pace.slowdown and not was_admitted:
            self._tell(lambda pace, at: pace.fail(permit))
