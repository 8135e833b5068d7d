"""Where a call's next request goes, and when.

Each route keeps its own count of the call's failures, and its own time for the next try. So a call
fails only when every route has failed it, and a broken fallback costs the first route nothing.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import msgspec

from .._types.errors import APITimeoutError, Error
from .failures import (
    Failure,
    GiveUp,
    RecoveryOutlook,
    backoff,
    closes_route,
    jittered,
    patience,
    timeout_error,
)
from .log import Log
from .queue import Limits, Ticket
from .spec import CallSpec, Endpoint
from .steps import Clock, Flow, Sleep


class Fallback(NamedTuple):
    """Where a call may go when its first endpoint fails."""

    endpoint: Endpoint
    model: str | None
    withholds: Callable[[str, object], bool]
    """Whether a call's own header or query parameter, by name and value, must not go there."""


class CallContext(NamedTuple):
    endpoint: Endpoint
    limiter: Limits
    clock: Clock
    log: Log
    failover: Sequence[Fallback] = ()
    sending: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered while a request is sent, wherever that happens."""


PASS_OVER_SECONDS = 30.0
_FAILURES_TO_MOVE = 2


class RouteState:
    """How one call stands on one route. Number 0 is the client's own."""

    def __init__(
        self, number: int, spec: CallSpec, endpoint: Endpoint, context: CallContext
    ) -> None:
        self.number, self.spec, self.endpoint = number, spec, endpoint
        self.ticket = Ticket(context.limiter, spec, endpoint, context.clock)
        self.ready_at = self.stalled_since = -math.inf
        self.is_spent = False
        self.is_last_resort = False
        self.error: Error | None = None
        self.has_own_trouble = False
        """Whether it is a fallback whose `error` no retry could cure, such as a wrong key."""
        self._now = context.clock.now
        self.forget_failures()

    def forget_failures(self) -> None:
        self.failures = 0
        """In a row, with no progress between them."""
        self.faults = 0
        """Those that were no 429."""
        self.refusals = 0
        """The 429s since another call last got through."""

    @property
    def is_passed_over(self) -> bool:
        return self._now() < self.ticket.limit.passed_over_until

    def pass_over(self, seconds: float = PASS_OVER_SECONDS) -> None:
        limit = self.ticket.limit
        limit.passed_over_until = self._now() + seconds
        limit.wake_first()  # which leaves, and so wakes the next


class Routes:
    def __init__(self, spec: CallSpec, context: CallContext, deadline: float) -> None:
        self._clock, self._retry, self._deadline = context.clock, spec.retry, deadline
        self._routes = [RouteState(0, spec, context.endpoint, context)]
        for number, fallback in enumerate(context.failover, 1):
            if spec.retry.max_retries and serves(fallback, spec):
                state = RouteState(number, spec_for(spec, fallback), fallback.endpoint, context)
                self._routes.append(state)
        self._requests = self._furthest = 0
        self.current = min(self._routes, key=self._rank)

    def _rank(self, route: RouteState) -> tuple[bool, bool, float, int]:
        """The lowest is the best: one that has not failed, and else the one that is ready first."""
        has_failed = route.error is not None or route.is_passed_over
        wait = max(route.ready_at - self._clock.now(), 0)
        return route.is_last_resort, has_failed, wait, route.number

    def _others(self) -> list[RouteState]:
        return [route for route in self._routes if not (route.is_spent or route is self.current)]

    def wait_for_turn(self) -> Flow[None]:
        """Until a request may go on `current`. Raises if none can in time."""
        while True:
            route, now = self.current, self._clock.now()
            if route.ready_at > -math.inf:
                yield Sleep(route.ready_at)
            if self._has_better_route():
                self.current = min(self._others(), key=self._rank)
                continue
            longest = route.spec.max_queue_wait
            deadline = min(self._deadline, max(route.ready_at, now) + (longest or math.inf))
            if (yield from route.ticket.wait_for_turn(deadline, self._has_better_route)):
                return
            route.is_spent = not self._has_better_route()
            if not self._others():
                raise _rate_limited_too_long(route, by_total=deadline == self._deadline)
            self.current = min(self._others(), key=self._rank)

    def _has_better_route(self) -> bool:
        is_sound = (not (route.error or route.is_passed_over) for route in self._others())
        return self.current.is_passed_over and any(is_sound)

    def succeeded(self) -> None:
        if self.current.is_passed_over:
            self.current.pass_over(seconds=0)
        # If the answer goes on, it does so with all its retries.
        self._requests, self.current.error = 0, None
        self.current.forget_failures()

    def may_send_more(self) -> bool:
        """Count a request that has failed."""
        self._requests += 1
        return self._requests < self._retry.max_requests

    def reassess(self, failure: Failure) -> Failure:
        """What is final on one route need not be final for the call."""
        is_final = failure.kind == "final" or failure.error.remedy == "raise_spend_limit"
        if not (is_final and self._others()):
            return failure
        # A timeout may have been billed. Whatever else a fallback fails with is its own trouble.
        fallback_refused = self.current.number and not isinstance(failure.error, APITimeoutError)
        is_closed = closes_route(failure) or fallback_refused
        return failure._replace(kind="route_closed") if is_closed else failure

    def plan_retry(self, failure: Failure, recovery: RecoveryOutlook, sent: CallSpec) -> float:
        """Choose the next request's route, and return the seconds until it goes, or raise."""
        route, error = self.current, failure.error
        route.error = error
        is_lasting = failure.kind in ("final", "route_closed") and failure.outcome != "timeout"
        route.has_own_trouble = bool(route.number) and is_lasting
        route.ticket.report_failure(failure)
        at_once = recovery.follow_up_failed or failure.outcome == "stale_connection"
        if failure.kind == "final" and not at_once:
            raise self._error_of_the_call()
        if recovery.obstacle:
            raise error._extended(*recovery.obstacle)
        may_go_on = failure.outcome == "stale_connection" or self.may_send_more()
        if not (may_go_on and (at_once or self._retry.max_retries)):
            raise self._gave_up(GiveUp())
        if at_once:
            route.ready_at = self._clock.now()
            return 0.0
        if recovery.progress > self._furthest:
            self._furthest, route.ticket.since = recovery.progress, self._clock.now()
            route.forget_failures()
        others_got_through = route.ticket.others_got_through()
        ending = self._schedule(failure, others_got_through)
        goes_on = sent.follow_up not in (None, "restart")
        if failure.kind == "route_closed" and not closes_route(failure) and goes_on:
            route.is_spent, route.is_last_resort = False, True  # it may yet take a restart
        self.current = self._choose(ending)
        is_alone = failure.concerns_one_call or (
            others_got_through and not route.is_spent and not route.ticket.limit.pace.slowdown
        )
        if self.current is not route and not is_alone:
            route.pass_over()
        return max(self.current.ready_at - self._clock.now(), 0.0)

    def _schedule(self, failure: Failure, others_got_through: bool) -> GiveUp | None:
        """Set the time of the current route's next try. `None` unless it gave up by itself."""
        route, retry, now = self.current, self._retry, self._clock.now()
        is_refusal, asked = failure.kind == "rate_limit", failure.retry_after or 0
        route.failures += 1
        route.faults += not is_refusal
        route.refusals = 0 if others_got_through else route.refusals + is_refusal
        if others_got_through or route.failures == 1:
            route.stalled_since = now
        counted = route.faults + route.refusals
        was_last_try = is_refusal and route.ticket.permit.is_last_try and not others_got_through
        route.is_spent = True
        if failure.kind == "route_closed" or counted > retry.max_retries or was_last_try:
            return GiveUp()
        if asked > retry.max_wait:
            why = f"The server asks for a wait of {asked:g} s"
            return GiveUp(f"{why}, over the limit of {retry.max_wait:g} s.", "raise_max_wait")
        wait = asked or backoff(retry, failure.kind, counted)
        route.is_spent = now + wait >= self._deadline
        if not (is_refusal and route.ticket.limit.pace.slowdown):
            wait = jittered(wait, self._clock.random())
        elif not asked:  # the queue does the spreading, and has made it wait already
            wait = min(wait, max(route.stalled_since + patience(retry, 0) - now, 0))
        route.ready_at = min(now + wait, self._deadline)
        return None

    def _choose(self, ending: GiveUp | None) -> RouteState:
        route, others = self.current, self._others()
        if route.is_spent and not others:
            if ending is not None:
                raise self._gave_up(ending)
            why = f"There is no time left to retry this: {route.error and route.error.cause}"
            raise _out_of_time(route, why) from route.error
        if route.is_spent:
            return min(others, key=self._rank)
        # The first route's wait is the server's to set, but nobody should wait long for a fallback.
        is_slow = route.number and route.ready_at > self._clock.now() + self._retry.max_delay
        stays = route.failures < _FAILURES_TO_MOVE and not (is_slow or route.is_last_resort)
        return route if stays else min([route, *others], key=self._rank)

    def _gave_up(self, ending: GiveUp) -> Error:
        count = f"Gave up after {self._requests} requests." if self._requests > 1 else ""
        return self._error_of_the_call()._extended(ending.reason or count, ending.remedy)

    def _error_of_the_call(self) -> Error:
        """The last one, unless its advice would send the caller after a fallback's own trouble."""
        first = self._routes[0]
        blamed = first if self.current.has_own_trouble and first.error else self.current
        assert blamed.error
        for route in self._routes:
            if route.error and route is not blamed:
                name = f"Fallback {route.number}" if route.number else "The first route"
                blamed.error._extended(f"{name} failed too: {route.error.cause}")
        return blamed.error


def _out_of_time(route: RouteState, why: str) -> Error:
    return timeout_error("total", route.endpoint.base_url, route.spec.timeouts)._extended(why)


def _rate_limited_too_long(route: RouteState, by_total: bool) -> Error:
    if by_total:
        return _out_of_time(route, "The model is rate limited for longer than that.")
    limit = f"the timeout of {route.spec.max_queue_wait:g} s"
    return APITimeoutError(
        f"The model is rate limited for longer than {limit}.", remedy="slow_down"
    )


def serves(fallback: Fallback, spec: CallSpec) -> bool:
    """Another model would count tokens differently, and another server has other models."""
    if spec.operation == "count_tokens":
        return fallback.model in (None, spec.model)
    return spec.operation == "messages"


def spec_for(spec: CallSpec, fallback: Fallback) -> CallSpec:
    withheld = fallback.withholds
    return msgspec.structs.replace(
        spec,
        body=spec.body.changed({"model": fallback.model}) if fallback.model else spec.body,
        headers=dict(item for item in spec.headers.items() if not withheld(*item)),
        query=dict(item for item in spec.query.items() if not withheld(*item)),
        thread_body=None,
    )
