"""Where a call's next request goes, and when: its routes, each under a rate limit of its own."""

from typing import Any

import msgspec

from .._types.http import Response
from .._types.message import Attempt
from .attempt import ResponseHandler
from .context import CallContext, Fallback
from .failures import Failure
from .limits.place import Place
from .observer import Observer
from .retry import Decision, History, OtherRoute, RecoveryOutlook, RetryAfter, Switch, closes_route
from .spec import CallSpec, Target
from .steps import Flow

PASS_OVER_SECONDS = 30.0


class CallRoute:
    """One route, as one call uses it."""

    def __init__(self, spec: CallSpec, target: Target, context: CallContext) -> None:
        self.spec, self.target = spec, target
        self.place = Place(context.limiter, spec, target, context.clock)
        self._now = context.clock.now

    @property
    def is_passed_over(self) -> bool:
        return self._now() < self.place.limit.passed_over_until

    def pass_over(self) -> None:
        limit = self.place.limit
        limit.passed_over_until = self._now() + PASS_OVER_SECONDS
        limit.wake_first()  # which leaves, and so wakes the next


class Routes(Observer):
    """A call returns to a route that failed it only if other calls were getting through there."""

    def __init__(self, spec: CallSpec, context: CallContext, handler: ResponseHandler[Any]) -> None:
        self._handler, self._signers, self._asked_model = handler, context.signers, spec.model
        self.current = CallRoute(spec, context.target, context)
        self._others = [
            CallRoute(spec_for(spec, fallback), fallback.target, context)
            for fallback in context.failover
            if serves(fallback, spec)
        ]
        self._history = History()

    @property
    def best_other(self) -> OtherRoute:
        if any(not route.is_passed_over for route in self._others):
            return "ready"
        return "failed_lately" if self._others else None

    def wait_for_turn(self, deadline: float) -> Flow[bool]:
        """Until a request may go on `current`. False if none can by `deadline`."""
        while True:
            if self._should_move():
                self._others.append(self._move())
            retries_left = self.current.spec.retry.max_retries - self._history.counted
            if (yield from self.current.place.acquire(retries_left, deadline, self._should_move)):
                return True
            if not self._others:
                return False
            if not self._should_move():
                self._move()

    def _should_move(self) -> bool:
        return self.best_other == "ready" and self.current.is_passed_over

    def _move(self) -> CallRoute:
        """Returns the route that was left."""
        left = self.current
        self.current = min(self._others, key=lambda route: route.is_passed_over)
        self._others.remove(self.current)
        self._history = self._history.on_new_route()
        return left

    def next_spec(self) -> CallSpec:
        spec = self._handler.next_spec(self.current.spec)
        if self._signers is None:
            return spec
        body = self._signers.own_thinking_only(spec.body, self._asked_model)
        return msgspec.structs.replace(spec, body=body)

    def attempt_ended(self, attempt: Attempt) -> None:
        if self._signers is not None:
            self._signers.remember(self._handler.thinking(), attempt.model)

    def response_started(self, response: Response) -> None:
        self.current.place.observe(response)

    def reassess(self, failure: Failure) -> Failure:
        """What is final on one route need not be final for the call."""
        if self._others and closes_route(failure, self.current.spec.retry):
            return failure._replace(kind="route_closed")
        return failure

    def record(self, failure: Failure, recovery: RecoveryOutlook) -> History:
        if recovery.progress > self._history.furthest:
            self.current.place.forget_refusals()
        refusals = self.current.place.refusals(failure, self._history.refusals)
        self._history = self._history.add(failure, recovery, refusals)
        return self._history

    def follow(self, decision: Decision, failure: Failure) -> None:
        """Let other calls know of `failure`, and move on if that is the decision."""
        route, retry = self.current, self.current.spec.retry
        if failure.kind != "rate_limit" or not retry.max_retries:
            route.place.report_other_failure()
        else:
            asked = failure.retry_after or 0
            backoff = decision.delay if isinstance(decision, RetryAfter) else 0
            route.place.report_refusal(asked if asked <= retry.max_wait else 0, backoff)
        if isinstance(decision, Switch):
            is_only_busy = failure.kind == "rate_limit" and not self._history.counted
            route.pass_over()
            self._move()
            if is_only_busy:
                self._others.append(route)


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
        headers={name: value for name, value in spec.headers.items() if not withheld(name)},
        query={name: value for name, value in spec.query.items() if not withheld(name)},
    )
