"""How fast requests may go under one rate limit. The state is plain data, so it can be shared.

A request waits for three things: `requests_per_minute`, the buckets that the server's headers
report, and a `Slowdown`. One 429 proves nothing about other calls, so a slowdown begins only when
several different calls are refused with no request admitted between them.

A request that has not been refused is taken to be admitted, since a refusal comes quickly and an
answer may take minutes.
"""

import math
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from .._types.http import Headers

# So many refusals in a row show a shared limit, and so many admissions double the pace.
_SEVERAL = 3
# So many admissions are enough to measure a rate, and so many doublings end a slowdown.
_MANY = 10
_FIRST_RATE = 8.0
# How long a measured rate is kept to, before a faster one is tried.
_HOLD_SECONDS = 5.0
# So short a pause is not worth letting new calls go ahead of older ones.
_SHORT_PAUSE_SECONDS = 1.0
# The seconds of a bucket's refill that are left alone, against wrong estimates and delays.
_MARGIN_SECONDS = 0.5
# Timers, clocks and the order in which requests arrive may be off by this much.
_SLACK_SECONDS = 0.1

Unit = Literal["requests", "input_tokens", "output_tokens"]
_UNITS: dict[str, Unit] = {
    "anthropic-ratelimit-requests": "requests",
    # It describes whichever limit on tokens is tightest, so a request's cost to it is not known.
    "anthropic-ratelimit-tokens": "output_tokens",
    "anthropic-ratelimit-input-tokens": "input_tokens",
    "anthropic-ratelimit-output-tokens": "output_tokens",
    "anthropic-fast-input-tokens": "input_tokens",
    "anthropic-fast-output-tokens": "output_tokens",
}


class Bucket(msgspec.Struct):
    """One of the server's token buckets."""

    unit: Unit
    per_second: float
    capacity: float
    level: float
    """What it held at the time `at`."""
    at: float = 0.0
    number: int = 0
    """Of the request whose response told of it."""

    def level_at(self, now: float) -> float:
        return min(self.level + self.per_second * max(now - self.at, 0), self.capacity)

    def cost(self, requests: int, input_tokens: float) -> float:
        # Output is counted as it is written, and nobody knows beforehand how much there will be.
        return {"requests": requests, "input_tokens": input_tokens}.get(self.unit, 0)

    def wait_for(self, input_tokens: float, now: float) -> float:
        """Seconds until it has room for one more request, or is full."""
        needed = self.cost(1, input_tokens) + self.per_second * _MARGIN_SECONDS
        return (min(needed, self.capacity) - self.level_at(now)) / self.per_second

    def set_level(self, level: float, now: float) -> None:
        # A server refuses what would overdraw its bucket, so a debt could only be a bad estimate.
        self.level, self.at = max(level, 0), now


def read_buckets(headers: Headers, epoch: float) -> dict[str, Bucket]:
    buckets = {}
    for name, unit in _UNITS.items():
        if f"{name}-limit" not in headers:
            continue
        try:
            per_minute = float(headers[f"{name}-limit"])
            remaining = float(headers[f"{name}-remaining"])
        except (KeyError, ValueError):
            continue
        if not (1 <= per_minute < math.inf and 0 <= remaining < math.inf):
            continue
        # A minute's limit may be enforced by the second. The time until it is full tells.
        per_second = per_minute / 60
        until_full = _timestamp(headers.get(f"{name}-reset", "")) - headers.date(epoch)
        room = per_second * (until_full - 1)  # the time is rounded up
        capacity = max(min(remaining + room, per_minute), remaining, per_second, 1)
        buckets[name] = Bucket(unit, per_second, capacity, remaining)
    return buckets


def _timestamp(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return math.inf


class Demand(NamedTuple):
    """A call's wish to send one request."""

    input_tokens: float
    gap: float
    """The seconds from one request to the next that `requests_per_minute` asks for."""
    age: float
    """Seconds since the call began, or last got further."""
    patience: float
    """The seconds for which a lone call would go on trying."""
    is_shared: bool
    is_retry: bool
    """Whether the call has had a 429."""


class Permit(NamedTuple):
    """One request's leave to go, and the state as it went."""

    number: int
    sent_at: float
    input_tokens_sent: float
    answers: int
    may_overtake: bool
    """Whether it may arrive before a request that went just ahead of it."""
    is_retry: bool
    is_last_try: bool


class Refused(NamedTuple):
    """A call that has had a 429."""

    id: int
    sent_by_then: int
    """How many requests of any call had gone when it had its first."""


class Wait(NamedTuple):
    seconds: float
    certain: float
    """The part that no later response can shorten."""


class Slowdown(msgspec.Struct):
    """A pause, and then a pace that keeps doubling until calls are refused again.

    The fault may lie with the refused calls. So if the pause is long, or the last one did not help,
    another call goes ahead, and ends the pause unless it is refused too.
    """

    since: float
    after: int
    """The number of the last request before it began."""
    asked: float
    doubling_seconds: float
    """The pace must not double faster than refusals can come back."""
    measuring_since: float
    stalled_since: float
    """No request is known to have been admitted since then."""
    is_stalled: bool = False
    """Whether the slowdown before this one admitted nothing."""
    admitted_before: int = 0
    """From `measuring_since` until `since`."""
    failed: int = 0
    measured_rate: float | None = None
    rate: float = _FIRST_RATE
    paused_until: float = -math.inf
    next_at: float = -math.inf
    grown_at: float | None = None
    """`None` until the first request at this pace."""

    def measure(self, before: "Slowdown", admitted: int, until: float) -> None:
        """The slowdown `before` this one has `admitted` so many. Too few are carried over."""
        admitted, seconds = before.admitted_before + admitted, until - before.measuring_since
        if admitted >= _MANY and seconds > 0:
            self.measured_rate = admitted / seconds
        elif admitted:
            self.measured_rate = before.measured_rate
            self.measuring_since, self.admitted_before = before.measuring_since, admitted
        self.rate = self.measured_rate or _FIRST_RATE

    def send(self, now: float) -> None:
        if self.grown_at is None:
            self.grown_at = now + (_HOLD_SECONDS if self.measured_rate else 0)
            # During the pause, the first request's refusal gets time to come back.
            self.next_at = now + (self.doubling_seconds if now < self.paused_until else 0)
        else:
            self.paused_until = min(self.paused_until, now)  # no refusal has come
        if now > self.grown_at:
            self.rate *= 2 ** min(1 / _SEVERAL, (now - self.grown_at) / self.doubling_seconds)
            self.grown_at = now
        self.next_at = max(self.next_at, now - _SLACK_SECONDS / 2) + 1 / self.rate

    def extend_pause(self, now: float) -> None:
        """A call that went ahead has been refused too."""
        # Each wait is twice the last, so that a long pause costs only a few requests.
        self.next_at = min(now + (now - self.since), self.paused_until)
        self.rate, self.grown_at = self.measured_rate or _FIRST_RATE, None

    def is_over(self, now: float) -> bool:
        idle_seconds = now - max(self.next_at, self.paused_until)
        top_rate = max(self.measured_rate or 0, _FIRST_RATE) * 2**_MANY
        return idle_seconds > max(_HOLD_SECONDS, _MANY / self.rate) or self.rate > top_rate


class Pace(msgspec.Struct):
    sent: int = 0
    input_tokens_sent: float = 0.0
    cluster_began: float = -math.inf
    """Of the latest requests, which went so close together that they may arrive in any order."""
    gap: float = 0.0
    slot: float = -math.inf
    """When the latest request was due, under `requests_per_minute`."""
    buckets: dict[str, Bucket] = {}
    answers: int = 0
    """It grows whenever requests are seen to get through."""
    # The number of the latest request of each kind.
    first_try_answered: int = 0
    retry_answered: int = 0
    refused: dict[int, int] = {}
    """Which call each refused request belonged to, among the latest since a slowdown began."""
    slowdown: Slowdown | None = None
    claim_since: float = math.inf
    claim_until: float = -math.inf
    """Among processes, the call that has waited longest has the next turn."""

    def take(self, demand: Demand, now: float) -> Permit | Wait:
        if self.slowdown and self.slowdown.is_over(now):
            self.slowdown = None
        last_try_at = self._last_try_at(demand, now)
        paused_until = min(self.paused_until(demand.is_retry), last_try_at)
        certain = max(self.slot + demand.gap - now, paused_until - now, 0)
        wait = self.slowdown.next_at - now if self.slowdown else 0
        for bucket in self.buckets.values():
            wait = max(wait, bucket.wait_for(demand.input_tokens, now))
        wait = max(certain, min(wait, last_try_at - now))
        if demand.is_shared:
            wait = self._wait_for_other_processes(wait, now - demand.age, now)
        if round(wait, 6) > 0:
            return Wait(wait, certain)
        return self._send(demand, now, is_last_try=now >= last_try_at)

    def _last_try_at(self, demand: Demand, now: float) -> float:
        """While nothing gets through, a call waits only as long as it would have tried alone.

        It then sends one more request, to get an error of its own.
        """
        if not (self.slowdown and self.slowdown.is_stalled):
            return math.inf
        due = max(self.slowdown.stalled_since, now - demand.age) + demand.patience
        return due if due <= self.slowdown.paused_until else math.inf

    def _wait_for_other_processes(self, wait: float, since: float, now: float) -> float:
        if now < self.claim_until and since > self.claim_since + _SLACK_SECONDS / 2:
            return max(wait, self.claim_until - now)
        self.claim_since = since
        self.claim_until = now + wait + _SLACK_SECONDS / 2 if round(wait, 6) > 0 else -math.inf
        return wait

    def _send(self, demand: Demand, now: float, is_last_try: bool) -> Permit:
        self.sent += 1
        self.input_tokens_sent += demand.input_tokens
        if gap := demand.gap:  # after a lull, the margin's worth of requests may go at once
            self.gap, self.slot = gap, max(self.slot + gap, now - max(_MARGIN_SECONDS - gap, 0))
        for bucket in self.buckets.values():
            bucket.set_level(bucket.level_at(now) - bucket.cost(1, demand.input_tokens), now)
        if self.slowdown and is_last_try:  # many go at once, and would pass for admitted
            self.slowdown.failed += 1
        elif self.slowdown:
            self.slowdown.send(now)
        may_overtake = now < self.cluster_began + _SLACK_SECONDS
        if not may_overtake:
            self.cluster_began = now
        number, tokens, is_retry = self.sent, self.input_tokens_sent, demand.is_retry
        return Permit(number, now, tokens, self.answers, may_overtake, is_retry, is_last_try)

    def observe(self, permit: Permit, status: int, readings: dict[str, Bucket], now: float) -> None:
        """Take in the status and the headers of the response to `permit`."""
        if status // 100 == 2:
            self.answers += 1
            if permit.is_retry:
                self.retry_answered = max(self.retry_answered, permit.number)
            else:
                self.first_try_answered = max(self.first_try_answered, permit.number)
            # What this response does not report, an earlier one's reading no longer tells.
            for name in self.buckets.keys() - readings.keys():
                if self.buckets[name].number < permit.number:
                    del self.buckets[name]
        sent_later = self.sent - permit.number, self.input_tokens_sent - permit.input_tokens_sent
        number = self.sent if status == 429 else permit.number
        for name, reading in readings.items():
            known = self.buckets.get(name)
            if known and known.number > number:
                continue
            refill = reading.per_second * (now - permit.sent_at)
            level = reading.level + refill - reading.cost(*sent_later)
            if known and permit.may_overtake:  # the reading may lack some earlier requests
                level = min(level, known.level_at(now))
            self.buckets[name] = msgspec.structs.replace(reading, number=number)
            self.buckets[name].set_level(level, now)

    def fail(self, permit: Permit) -> None:
        """`permit` was not admitted, whatever the reason."""
        if self.slowdown and permit.number > self.slowdown.after and not permit.is_last_try:
            self.slowdown.failed += 1

    def refuse(self, permit: Permit, call: Refused, asked: float, usual: float, now: float) -> None:
        """`permit` got a 429. The server `asked` for a wait, or else the `usual` one applies."""
        self.fail(permit)
        slowdown = self.slowdown
        if permit.is_retry and self.retry_answered <= call.sent_by_then < self.first_try_answered:
            return  # newer calls get through at once, and waiting has helped no refused call
        if permit.is_last_try or (slowdown and permit.number <= slowdown.after):
            return  # it tells nothing that was not known when the slowdown began
        if slowdown and permit.sent_at < slowdown.paused_until:
            slowdown.extend_pause(now)
            return
        oldest = self.sent - _MANY**2
        self.refused = {number: other for number, other in self.refused.items() if number > oldest}
        self.refused[permit.number] = call.id
        if self._shows_a_shared_limit(permit.number):
            self._slow_down(permit, asked, usual, now)

    def _shows_a_shared_limit(self, number: int) -> bool:
        first = last = number
        while first - 1 in self.refused:
            first -= 1
        while last + 1 in self.refused:
            last += 1
        calls = {self.refused[number] for number in range(first, last + 1)}
        # Where stray refusals are common, a short run of them comes about by chance.
        strays = 0 if self.slowdown else len(self.refused) - (last + 1 - first)
        return len(calls) >= min(_SEVERAL + strays // _SEVERAL, _MANY)

    def _slow_down(self, refused: Permit, asked: float, usual: float, now: float) -> None:
        doubling_seconds = max(2 * (now - refused.sent_at), _SLACK_SECONDS)
        new = Slowdown(
            now, self.sent, asked, doubling_seconds, measuring_since=now, stalled_since=now
        )
        pause = asked or usual
        if before := self.slowdown:
            admitted = max(max(self.refused) - before.after - before.failed, 0)
            new.measure(before, admitted, refused.sent_at)
            if admitted:
                self.answers += 1
            else:
                new.is_stalled, new.stalled_since = True, before.stalled_since
        if new.measured_rate and not new.is_stalled:
            # The pace does the waiting, and `retry-after` is rounded up to a whole second.
            pause = max(asked - 1, 1 / new.measured_rate)
        new.paused_until = now + pause
        if pause <= _SHORT_PAUSE_SECONDS and not new.is_stalled:
            new.next_at = new.paused_until
        self.slowdown, self.refused = new, {}

    def paused_until(self, is_retry: bool = True) -> float:
        if (slowdown := self.slowdown) is None:
            return -math.inf
        return slowdown.paused_until if is_retry else min(slowdown.paused_until, slowdown.next_at)

    def matters_for(self, now: float) -> float:
        """The seconds for which forgetting the state would let a request go too early."""
        return max(self.paused_until() - now, self.gap)
