"""Token buckets: the ones that a server reports in its headers, and `requests_per_minute`."""

import math
import re
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from ..._types.http import Headers
from ..spec import RequestBody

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
