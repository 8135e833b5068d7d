"""How fast requests may go under one rate limit. The state is plain data, so it can be shared.

A request waits for three things: `requests_per_minute`, the buckets that the server's headers
report, and a `Slowdown`. One 429 proves nothing about other calls, so a slowdown begins only when
several different calls are refused with no request admitted between them. Even then the fault may
lie with those calls, so during a long pause a call that has not been refused goes ahead as a probe.

A request that has not been refused is taken to be admitted, since a refusal comes quickly and an
answer may take minutes.
"""

import math
import re
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from .._types.http import Headers
from .spec import RequestBody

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
_BYTES_PER_TOKEN = 4
# An image or a PDF costs by its pixels or pages, of which the length of its base64 says little.
_TOKENS_PER_FILE = 1600
_BASE64 = re.compile(rb'"data": ?"[A-Za-z0-9+/\\]{1000,}+')
_CACHE_MARK = re.compile(rb'"cache_control": ?\{')


class Bucket(msgspec.Struct):
    per_second: float
    capacity: float
    level: float
    """What it held at the time `at`."""
    at: float

    def level_at(self, now: float) -> float:
        return min(self.level + self.per_second * max(now - self.at, 0), self.capacity)

    def wait_for(self, amount: float, now: float) -> float:
        """Seconds until it holds `amount`, or is full."""
        return (min(amount, self.capacity) - self.level_at(now)) / self.per_second

    def spend(self, amount: float, now: float) -> None:
        # A server refuses what would overdraw its bucket, so a debt could only be a bad estimate.
        self.level, self.at = max(self.level_at(now) - amount, 0), now


class Reading(NamedTuple):
    """What one response says about one of the server's buckets."""

    name: str
    unit: Unit
    per_second: float
    capacity: float
    remaining: float


def read_buckets(headers: Headers, epoch: float) -> list[Reading]:
    readings = []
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
        readings.append(Reading(name, unit, per_second, capacity, remaining))
    return readings


def _timestamp(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return math.inf


def estimate_input_tokens(body: RequestBody) -> float:
    """Roughly what a request counts toward a limit on input tokens, which leaves out cache reads.

    A request that uses the cache is taken to find there all that its last request had. Too low an
    estimate is corrected by the next response, while too high a one would hold it up for nothing.
    """
    text = body.encode()
    if _CACHE_MARK.search(text):
        roles = (turn.get("role") for turn in body.turns_from_last())
        new = next((at for at, role in enumerate(roles, 1) if role == "assistant"), 0)
        text = b"".join(body.encoded_turns[-new:])
    files = [match.end() - match.start() for match in _BASE64.finditer(text)]
    return (len(text) - sum(files)) / _BYTES_PER_TOKEN + len(files) * _TOKENS_PER_FILE


# So many refusals in a row show a shared limit, and so many admissions double the pace.
_SEVERAL = 3
# So many admissions are enough to measure a rate, and so many doublings end a slowdown.
_MANY = 10
_FIRST_RATE = 8.0
# How long a measured rate is kept to, before a faster one is tried.
_HOLD_SECONDS = 5.0
# The seconds of a bucket's refill that are left alone, against wrong estimates and delays.
_MARGIN_SECONDS = 0.5
# Timers, clocks and the order in which requests arrive may be off by this much.
_SLACK_SECONDS = 0.1


class Demand(NamedTuple):
    """A call's wish to send one request."""

    input_tokens: float
    requests_per_minute: float | None
    age: float
    """Seconds since the call began, or last got further."""
    patience: float
    """The seconds for which a lone call would go on trying."""
    is_shared: bool
    was_refused: bool


class Cluster(NamedTuple):
    """Requests that were sent so close together that they may arrive in any order."""

    since: float
    requests: int = 0
    tokens: float = 0.0


class Permit(NamedTuple):
    """One request's leave to go, and the state as it went."""

    number: int
    sent_at: float
    input_tokens_sent: float
    just_before: Cluster
    answers: int
    is_retry: bool
    is_last_try: bool = False
    is_probe: bool = False


class Refused(NamedTuple):
    """A call that has had a 429."""

    id: int
    sent_by_then: int
    """How many requests of any call had gone when it had its first."""


class Wait(NamedTuple):
    seconds: float
    certain: float
    """The part that no later response can shorten."""


class ReportedBucket(msgspec.Struct):
    unit: Unit
    bucket: Bucket
    number: int
    """Of the request whose response told of it."""


class Tally(msgspec.Struct):
    """The requests since a moment at which the server's bucket was empty."""

    since: float
    after: int
    """The number of the last request before then."""
    failed: int = 0

    def admitted_up_to(self, number: int) -> int:
        return number - self.after - self.failed


class Slowdown(msgspec.Struct):
    """A pause, and then a pace that keeps doubling until calls are refused again."""

    round: Tally
    """Since the last run of refusals."""
    measurement: Tally
    """Since a rate was last measured. It may span several rounds."""
    stalled_since: float
    """No request is known to have been admitted since then."""
    stalled_until: float = -math.inf
    paused_until: float = -math.inf
    probe_at: float = math.inf
    """From when a call that has not been refused may go in spite of the pause."""
    paused_if_refused: float = -math.inf
    """Until when the pause holds after all, if the probe is refused."""
    asked: float = 0.0
    first_rate: float = _FIRST_RATE
    rate: float = _FIRST_RATE
    is_measured: bool = False
    next_at: float = -math.inf
    grown_at: float = -math.inf
    doubling_seconds: float = _SLACK_SECONDS
    """The pace must not double faster than refusals can come back."""

    def probe(self, now: float) -> None:
        """Unless a refusal comes back in the usual time, the pause is over."""
        end = min(now + max(self.doubling_seconds, 1 / self.rate), self.paused_until)
        self.probe_at = math.inf
        self.pause_until(end)

    def probe_was_refused(self, now: float) -> None:
        # Each wait is twice the last, so that a long pause costs only a few requests.
        self.probe_at = now + max(now - self.round.since, self.doubling_seconds)
        self.pause_until(max(self.paused_if_refused, self.paused_until))

    def pause_until(self, end: float) -> None:
        self.paused_until = self.next_at = end
        self.grown_at = end + (_HOLD_SECONDS if self.is_measured else 0)

    def send(self, now: float) -> None:
        if now > self.grown_at:
            self.rate *= 2 ** min(1 / _SEVERAL, (now - self.grown_at) / self.doubling_seconds)
            self.grown_at = now
        self.next_at = max(self.next_at, now - _SLACK_SECONDS / 2) + 1 / self.rate

    def is_over(self, now: float) -> bool:
        is_idle = now > self.next_at + max(_HOLD_SECONDS, _MANY / self.rate)
        return is_idle or self.rate > max(self.first_rate, _FIRST_RATE) * 2**_MANY


class Pace(msgspec.Struct):
    sent: int = 0
    input_tokens_sent: float = 0.0
    cluster: Cluster = Cluster(-math.inf)
    allowance: Bucket | None = None
    reported: dict[str, ReportedBucket] = {}
    answers: int = 0
    """It grows whenever requests are seen to get through."""
    # The number of the latest request of each kind. A retry is one whose call has had a 429.
    first_try_answered: int = 0
    retry_answered: int = 0
    refused: dict[int, int] = {}
    """Which call each refused request belonged to, among the latest of this round."""
    slowdown: Slowdown | None = None
    claim_since: float = math.inf
    claim_until: float = -math.inf
    """Among processes, the call that has waited longest has the next turn."""

    def take(self, demand: Demand, now: float) -> Permit | Wait:
        if self.slowdown and self.slowdown.is_over(now):
            self.slowdown = None
        allowance = self._allowance(demand.requests_per_minute, now)
        certain = allowance.wait_for(1, now) if allowance else 0
        wait, last_try_at = self._wait_for_buckets(demand, now), self._last_try_at(demand, now)
        resume_at = self.paused_until(demand.was_refused)
        certain = max(certain, min(resume_at, last_try_at) - now)
        is_probe = max(resume_at, now) < self.paused_until()
        if self.slowdown and not is_probe:
            wait = max(wait, self.slowdown.next_at - now)
        wait = max(certain, min(wait, last_try_at - now))
        if demand.is_shared:
            wait = self._wait_for_other_processes(wait, now - demand.age, now)
        if round(wait, 6) > 0:
            return Wait(wait, certain)
        return self._send(demand, now, is_probe, is_last_try=now >= last_try_at)

    def _allowance(self, per_minute: float | None, now: float) -> Bucket | None:
        if per_minute is None:
            return None
        rate, burst = per_minute / 60, max(per_minute / 60 * _MARGIN_SECONDS, 1)
        level = self.allowance.level_at(now) if self.allowance else burst
        self.allowance = Bucket(rate, burst, level, now)
        return self.allowance

    def _wait_for_buckets(self, demand: Demand, now: float) -> float:
        wait = 0.0
        for reported in self.reported.values():
            bucket, cost = reported.bucket, _cost(reported.unit, 1, demand.input_tokens)
            wait = max(wait, bucket.wait_for(cost + bucket.per_second * _MARGIN_SECONDS, now))
        return wait

    def _last_try_at(self, demand: Demand, now: float) -> float:
        """While nothing gets through, a call waits only as long as it would have tried alone.

        It then sends one more request, to get an error of its own.
        """
        if (slowdown := self.slowdown) is None:
            return math.inf
        due = max(slowdown.stalled_since, now - demand.age) + demand.patience
        return due if due <= slowdown.stalled_until else math.inf

    def _wait_for_other_processes(self, wait: float, since: float, now: float) -> float:
        if now < self.claim_until and since > self.claim_since + _SLACK_SECONDS / 2:
            return max(wait, self.claim_until - now)
        self.claim_since = since
        self.claim_until = now + wait + _SLACK_SECONDS / 2 if round(wait, 6) > 0 else -math.inf
        return wait

    def _send(self, demand: Demand, now: float, is_probe: bool, is_last_try: bool) -> Permit:
        tokens = demand.input_tokens
        self.sent += 1
        self.input_tokens_sent += tokens
        if self.allowance:
            self.allowance.spend(1, now)
        if self.slowdown and not is_last_try:
            (self.slowdown.probe if is_probe else self.slowdown.send)(now)
        for reported in self.reported.values():
            reported.bucket.spend(_cost(reported.unit, 1, tokens), now)
        before = self.cluster if now < self.cluster.since + _SLACK_SECONDS else Cluster(now)
        self.cluster = Cluster(before.since, before.requests + 1, before.tokens + tokens)
        permit = Permit(
            self.sent, now, self.input_tokens_sent, before, self.answers, demand.was_refused
        )
        if is_last_try:  # many go at once, and would pass for admitted until their refusals came
            self.fail(permit)
        return permit._replace(is_last_try=is_last_try, is_probe=is_probe)

    def observe(self, permit: Permit, status: int, readings: list[Reading], now: float) -> None:
        """Take in the status and the headers of the response to `permit`."""
        if status // 100 == 2:
            self.answers += 1
            if permit.is_retry:
                self.retry_answered = max(self.retry_answered, permit.number)
            else:
                self.first_try_answered = max(self.first_try_answered, permit.number)
            # What this response does not report, an earlier one's reading no longer tells.
            still_reported = {reading.name for reading in readings}
            self.reported = {
                name: known
                for name, known in self.reported.items()
                if name in still_reported or known.number >= permit.number
            }
        for name, unit, per_second, capacity, remaining in readings:
            known = self.reported.get(name)
            if known and known.number > permit.number and status != 429:
                continue
            later = self.input_tokens_sent - permit.input_tokens_sent
            level = remaining + per_second * (now - permit.sent_at)
            level -= _cost(unit, self.sent - permit.number, later)
            if known:  # the reading may lack the requests that this one has overtaken
                least = level - _cost(unit, permit.just_before.requests, permit.just_before.tokens)
                level = min(max(known.bucket.level_at(now), least), level)
            bucket = Bucket(per_second, capacity, max(level, 0), now)
            number = self.sent if status == 429 else permit.number
            self.reported[name] = ReportedBucket(unit, bucket, number)

    def fail(self, permit: Permit) -> None:
        """`permit` was not admitted, whatever the reason."""
        for tally in (self.slowdown.round, self.slowdown.measurement) if self.slowdown else ():
            tally.failed += permit.number > tally.after and not permit.is_last_try

    def refuse(self, permit: Permit, call: Refused, asked: float, usual: float, now: float) -> None:
        """`permit` got a 429. The server `asked` for a wait, or else the `usual` one applies."""
        self.fail(permit)
        if permit.is_retry and self.retry_answered <= call.sent_by_then < self.first_try_answered:
            return  # newer calls get through at once, and waiting has helped no refused call
        if permit.is_last_try or (self.slowdown and permit.number <= self.slowdown.round.after):
            return  # it tells nothing that was not known when this round began
        if permit.is_probe and self.slowdown:
            self.slowdown.probe_was_refused(now)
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
        before, last_refused = self.slowdown, max(self.refused)
        new = self.slowdown = Slowdown(Tally(now, self.sent), Tally(now, self.sent), now)
        pause = asked or usual
        if before and (admitted := before.measurement.admitted_up_to(last_refused)) > 0:
            seconds = refused.sent_at - before.measurement.since
            if admitted >= _MANY and seconds > 0:
                new.is_measured, new.first_rate = True, admitted / seconds
            else:
                new.measurement = before.measurement
                new.is_measured, new.first_rate = before.is_measured, before.first_rate
        if before and before.round.admitted_up_to(last_refused) <= 0:
            new.stalled_since, new.stalled_until = before.stalled_since, now + pause
        elif before:
            self.answers += 1
        if new.is_measured and new.stalled_until < now:
            # The pace does the waiting, and `retry-after` is rounded up to a whole second.
            pause = max(asked - 1, 1 / new.first_rate)
        new.asked, new.rate = asked, new.first_rate
        if pause > 1:  # a probe goes ahead of older calls, which the shortest wait is not worth
            new.probe_at, new.paused_if_refused = now, now + pause
        new.pause_until(now + pause)
        new.doubling_seconds = max(2 * (now - refused.sent_at), _SLACK_SECONDS)
        self.refused = {}

    def paused_until(self, was_refused: bool = True) -> float:
        if (slowdown := self.slowdown) is None:
            return -math.inf
        return min(slowdown.paused_until, math.inf if was_refused else slowdown.probe_at)

    def matters_for(self, now: float) -> float:
        """The seconds for which forgetting the state would let a request go too early."""
        refill = 1 / self.allowance.per_second if self.allowance else 0
        return max(self.paused_until() - now, refill)


def _cost(unit: Unit, requests: float, input_tokens: float) -> float:
    # Output is counted as it is written, and nobody knows beforehand how much there will be.
    return requests if unit == "requests" else input_tokens if unit == "input_tokens" else 0
