"""How fast requests may go under one rate limit. The state is plain data, so it can be shared.

A request waits for four things: a pause after a 429, `requests_per_minute`, the buckets that the
server has reported, and the pace that has been learnt from 429s.

Learning goes in rounds, each of which ends with its first 429. A request that has not been refused
is taken to be admitted, since a refusal comes quickly and an answer may take minutes. The server's
bucket is empty at the end of each round, so what it admitted between two ends is its rate.
"""

import math
from typing import NamedTuple

import msgspec

from .buckets import Bucket, Reading, Unit

# Until a rate has been measured, start from the recent traffic and keep doubling.
_RECENT_SECONDS = 3.0
_LEAST_FIRST_RATE = 3.0
_SEARCH_DOUBLING_SECONDS = 1.5
# A measured rate holds for a while, and then rises ever faster, until it is no limit at all.
_DOUBLING_SECONDS = 7.0
_DOUBLING_REQUESTS = 10
_MAX_DOUBLINGS = 12
# A small bucket overflows during a pause, which makes the measured rate too low. So the new rate is
# at least this share of the one that was refused, up to twice the measured one.
_LEAST_SHARE = 0.4
# Timers fire late. Up to this much of the lost time is made up for.
_CATCH_UP_SECONDS = 0.05
# What is left in a reported bucket, in seconds of refill, against wrong estimates and delays.
_RESERVE_SECONDS = 0.5
# Half of what a server that counts by the second allows, so that the network's delays fit in too.
_BURST_SECONDS = 0.5
# How long a process has to use its turn, and how far its clock may wander between two requests.
_CLAIM_SECONDS = 0.05
_CLUSTER_SECONDS = 0.1
_ROUNDING = 1e-6


class Demand(NamedTuple):
    """A call's wish to send one request."""

    input_tokens: float
    requests_per_minute: float | None
    max_retries: int
    retries_left: int
    first_round: int | None
    """The round in which the call began to wait for this request."""
    waited: float
    """Seconds since the call began."""
    is_shared: bool


class Cluster(NamedTuple):
    """Requests that were sent so close together that they may arrive in any order."""

    since: float
    requests: int = 0
    tokens: float = 0.0


class Permit(NamedTuple):
    """One request's leave to go, and the state as it went."""

    number: int
    round: int
    sent_at: float
    input_tokens_sent: float
    just_before: Cluster
    was_paced: bool
    is_last_try: bool


class Wait(NamedTuple):
    seconds: float
    certain: float
    """The part that no later response can shorten."""


class ReportedBucket(msgspec.Struct):
    unit: Unit
    bucket: Bucket
    number: int
    """Of the request whose response told of it."""


class Pace(msgspec.Struct):
    sent: int = 0
    input_tokens_sent: float = 0.0
    last_sent_at: float = -math.inf
    cluster: Cluster = Cluster(-math.inf)
    recent: float = 0.0
    """The requests admitted lately. Each fades out over `_RECENT_SECONDS`."""
    paused_until: float = -math.inf
    allowance: Bucket | None = None
    reported: dict[str, ReportedBucket] = {}

    round: int = 0
    sent_before_round: int = 0
    refused_rounds: int = 0
    """How many rounds have ended since the last request that was admitted."""
    empty_at: float = -math.inf
    """When the last refused request was sent."""
    measured_rate: float | None = None
    first_rate: float = math.inf
    next_at: float = -math.inf
    """When the learnt pace lets the next request go."""

    claim_since: float = math.inf
    claim_until: float = -math.inf
    """Among processes, the call that has waited longest has the next turn."""

    def take(self, demand: Demand, now: float) -> Permit | Wait:
        # While nothing gets through, the requests of other calls are refused in this one's stead.
        # Once they have used up its retries, it sends one more to get an error of its own.
        missed = 0 if demand.first_round is None else self.round - demand.first_round
        is_last_try = missed > demand.retries_left and self.refused_rounds > demand.max_retries
        allowance = self._allowance(demand.requests_per_minute, now)
        certain = max(self.paused_until - now, allowance.wait_for(1, now) if allowance else 0)
        wait = max(certain, 0 if is_last_try else self._estimated_wait(demand, now))
        if demand.is_shared:
            wait = self._wait_for_other_processes(wait, now - demand.waited, now)
        if wait > _ROUNDING:
            return Wait(wait, certain)
        if allowance:
            allowance.spend(1, now)
        self._send(demand.input_tokens, now)
        before = self.cluster if now < self.cluster.since + _CLUSTER_SECONDS else Cluster(now)
        self.cluster = Cluster(
            before.since, before.requests + 1, before.tokens + demand.input_tokens
        )
        was_paced = demand.first_round is not None
        return Permit(
            self.sent, self.round, now, self.input_tokens_sent, before, was_paced, is_last_try
        )

    def _allowance(self, per_minute: float | None, now: float) -> Bucket | None:
        if per_minute is None:
            return None
        rate, burst = per_minute / 60, max(per_minute / 60 * _BURST_SECONDS, 1)
        level = self.allowance.level_at(now) if self.allowance else burst
        self.allowance = Bucket(rate, burst, level, now)
        return self.allowance

    def _estimated_wait(self, demand: Demand, now: float) -> float:
        wait = self.next_at - now
        for reported in self.reported.values():
            bucket, cost = reported.bucket, _cost(reported.unit, 1, demand.input_tokens)
            wait = max(wait, bucket.wait_for(cost + bucket.per_second * _RESERVE_SECONDS, now))
        return wait

    def _wait_for_other_processes(self, wait: float, since: float, now: float) -> float:
        if now < self.claim_until and since > self.claim_since + _CLAIM_SECONDS:
            return max(wait, self.claim_until - now)
        self.claim_since = since
        self.claim_until = now + wait + _CLAIM_SECONDS if wait > _ROUNDING else -math.inf
        return wait

    def _send(self, input_tokens: float, now: float) -> None:
        self.sent += 1
        self.input_tokens_sent += input_tokens
        self.recent = self.recent * math.exp(min(self.last_sent_at - now, 0) / _RECENT_SECONDS) + 1
        self.last_sent_at = now
        self.next_at = max(self.next_at, now - _CATCH_UP_SECONDS) + 1 / self._rate(now)
        for reported in self.reported.values():
            reported.bucket.spend(_cost(reported.unit, 1, input_tokens), now)

    def _rate(self, now: float) -> float:
        elapsed = max(now - self.paused_until, 0)
        if self.measured_rate is None:
            rate, doublings = self.first_rate, elapsed / _SEARCH_DOUBLING_SECONDS
        else:
            rate = self.measured_rate
            doublings = (elapsed / max(_DOUBLING_SECONDS, _DOUBLING_REQUESTS / rate)) ** 2
        return rate * 2**doublings if doublings < _MAX_DOUBLINGS else math.inf

    def observe(self, permit: Permit, readings: list[Reading], refused: bool, now: float) -> None:
        """Take in what the response to `permit` says about the server's buckets."""
        for name, unit, per_second, capacity, remaining in readings:
            known = self.reported.get(name)
            if known and known.number > permit.number and not refused:
                continue
            later = self.input_tokens_sent - permit.input_tokens_sent
            level = remaining + per_second * (now - permit.sent_at)
            level -= _cost(unit, self.sent - permit.number, later)
            if known:  # the reading may lack the requests that this one has overtaken
                least = level - _cost(unit, permit.just_before.requests, permit.just_before.tokens)
                level = min(max(known.bucket.level_at(now), least), level)
            bucket = Bucket(per_second, capacity, max(level, 0), now)
            number = self.sent if refused else permit.number
            self.reported[name] = ReportedBucket(unit, bucket, number)

    def rounds_refused(self, permit: Permit) -> int:
        """If `permit` is refused: the rounds in a row that will have ended with no one admitted.

        It is 1 if other requests were getting through just before it.
        """
        if permit.round != self.round:
            return max(self.refused_rounds, 1)
        return 1 if permit.number > self.sent_before_round + 1 else self.refused_rounds + 1

    def refuse(self, permit: Permit, asked: float, backoff: float, now: float) -> None:
        """The server answered `permit` with a 429, and `asked` for a pause of so many seconds.

        The round's first refusal makes the pause last as long as its call's own `backoff`.
        """
        faded = math.exp(min(permit.sent_at - self.last_sent_at, 0) / _RECENT_SECONDS)
        self.recent, pause = max(self.recent - faded, 0), asked
        if permit.round == self.round:
            self.measured_rate = self._measure(permit)
            self.refused_rounds = self.rounds_refused(permit)
            self.round, self.sent_before_round = self.round + 1, self.sent
            pause = max(asked, backoff)
        self.empty_at = max(self.empty_at, permit.sent_at)
        self.first_rate = max(self.recent / _RECENT_SECONDS, _LEAST_FIRST_RATE)
        self.paused_until = max(self.paused_until, now + pause)
        interval = 1 / self.measured_rate if self.measured_rate else 0
        self.next_at = max(self.paused_until, self.empty_at + interval)

    def _measure(self, refused: Permit) -> float | None:
        """The server's rate, unless the round that `refused` ends says nothing about it."""
        admitted = refused.number - self.sent_before_round - 1
        elapsed, tried = refused.sent_at - self.empty_at, self._rate(refused.sent_at)
        if not (refused.was_paced and admitted > 0 and elapsed > 0 and tried < math.inf):
            return None
        rate = admitted / elapsed
        has_held = admitted >= _DOUBLING_REQUESTS  # or else `tried` was never really tried
        return max(rate, min(tried * _LEAST_SHARE, rate * 2)) if has_held else rate

    def matters_for(self, now: float) -> float:
        """The seconds for which forgetting the state would let a request go too early."""
        refill = 1 / self.allowance.per_second if self.allowance else 0
        return max(self.paused_until - now, refill)

    def discount(self, permit: Permit) -> None:
        """`permit` failed in another way, so it is no sign that requests are getting through."""
        if permit.number == self.sent_before_round + 1:
            self.sent_before_round += 1


def _cost(unit: Unit, requests: float, input_tokens: float) -> float:
    # Output is counted as it is written, and nobody knows beforehand how much there will be.
    return requests if unit == "requests" else input_tokens if unit == "input_tokens" else 0
