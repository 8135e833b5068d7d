"""One call under one rate limit: waiting for its turn, and reporting what came of it."""

import hashlib
from collections.abc import Callable
from functools import cached_property

from ..._secrets import CREDENTIAL_NAME
from ..._types.http import Response
from ..failures import Failure
from ..spec import CallSpec, Target
from ..steps import Clock, Flow, Sleep
from .buckets import estimate_input_tokens, read_buckets
from .pace import Demand, Pace, Permit, Wait
from .queue import LOOK_UP_SECONDS, Limit, Limits, Waiter


def limit_key(spec: CallSpec, target: Target) -> str:
    """Token counting and fast mode have limits of their own. The key gives away no credential."""
    identity = sorted(
        (name.lower(), str(value))
        for name, value in (*spec.headers.items(), *spec.query.items())
        if CREDENTIAL_NAME.search(name) or name.lower() == "anthropic-workspace-id"
    )
    is_fast = spec.body.fields.get("speed") == "fast"
    parts = (target.key, identity, spec.operation, spec.model, is_fast)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class Place:
    _permit: Permit

    def __init__(self, limits: Limits, spec: CallSpec, target: Target, clock: Clock) -> None:
        self._limits, self._spec, self._clock = limits, spec, clock
        self._key = limit_key(spec, target)
        self._go_to_the_back()
        self._first_round: int | None = None
        self._sent_before = 0
        """How many requests had gone when the call began to wait, or when it last failed."""

    def _go_to_the_back(self) -> None:
        self._ticket, self._since = next(self._limits.tickets), self._clock.now()

    @property
    def limit(self) -> Limit:
        return self._limits[self._key]

    @cached_property
    def _input_tokens(self) -> float:
        return estimate_input_tokens(self._spec.body.fields)

    def acquire(
        self, retries_left: int, deadline: float, should_leave: Callable[[], bool]
    ) -> Flow[bool]:
        """Wait until a request may go. False if that is past `deadline`, or on `should_leave`."""
        limit, now = self.limit, self._clock.now
        answer = None
        if not limit.waiters:
            answer = yield from self._ask(limit, retries_left, None, deadline)
        waiting_since = limit.pace.round  # only now is a shared state up to date
        if self._first_round is None:
            self._first_round, self._sent_before = waiting_since, limit.pace.sent
        if isinstance(answer, Permit):
            return True
        # A step is performed only once the reader has had every event. From here on it is waiting
        # for this call, and cannot hold up the queue by doing something else.
        yield Sleep(now())
        waiter = Waiter(self._ticket, now())
        try:
            while now() < deadline and not should_leave():
                wait = Wait(LOOK_UP_SECONDS, 0)
                if limit.is_first(waiter, now()):
                    answer = yield from self._ask(limit, retries_left, waiting_since, deadline)
                    if isinstance(answer, Permit):
                        return True
                    wait = answer or Wait(0, 0)
                elif self._limits.store is None:
                    wait = Wait(LOOK_UP_SECONDS, limit.pace.paused_until - now())
                if now() + wait.certain >= deadline:
                    break
                until = now() + min(wait.seconds, LOOK_UP_SECONDS)
                yield Sleep(min(until, deadline), waiter.wakeup)
            return False
        finally:
            limit.leave(waiter)

    def _ask(
        self, limit: Limit, retries_left: int, first_round: int | None, deadline: float
    ) -> Flow[Permit | Wait | None]:
        is_shared = self._limits.store is not None
        demand = Demand(
            self._input_tokens if is_shared or limit.pace.reported else 0,
            self._limits.requests_per_minute,
            self._spec.retry.max_retries,
            retries_left,
            first_round,
            self._clock.now() - self._since,
            is_shared,
        )
        answer = yield from limit.ask(
            lambda pace, now: pace.take(demand, now), self._clock, deadline
        )
        if isinstance(answer, Permit):
            self._permit = answer
        return answer

    def observe(self, response: Response) -> None:
        if readings := read_buckets(response.headers, self._clock.epoch()):
            permit, refused = self._permit, response.status_code == 429
            self._tell(lambda pace, now: pace.observe(permit, readings, refused, now))

    def _tell(self, change: Callable[[Pace, float], None]) -> None:
        self.limit.tell(change, self._clock)

    def forget_refusals(self) -> None:
        """The answer has got further, so the rounds until now count against the call no more."""
        self._first_round = self.limit.pace.round

    def refusals(self, failure: Failure, before: int) -> int:
        """How many 429s count toward the call's `max_retries`, of which `before` did until now."""
        permit, pace = self._permit, self.limit.pace
        others_were_sent = permit.number > self._sent_before + 1
        self._sent_before = pace.sent
        if permit.is_last_try and failure.kind == "rate_limit":
            return self._spec.retry.max_retries + 1
        rounds = pace.rounds_refused(permit)
        if rounds == 1 and others_were_sent:  # and got through
            return 0
        if failure.kind != "rate_limit":
            return before
        return min(rounds, max(permit.round - (self._first_round or 0), 0) + 1)

    def report_refusal(self, asked: float, backoff: float) -> None:
        permit = self._permit
        if self.limit.pace.rounds_refused(permit) > 1:  # the fault may lie with this very request
            self._go_to_the_back()
        self._tell(lambda pace, now: pace.refuse(permit, asked, backoff, now))

    def report_other_failure(self) -> None:
        permit = self._permit
        self._tell(lambda pace, now: pace.discount(permit))
