"""How long to wait, and when to give up."""

import math
from email.utils import parsedate_to_datetime

from .._options import Retry
from .._types.http import Headers
from .steps import Clock

_JITTER_SHARE = 0.25
_MAX_JITTER = 2.0


class Backoff:
    def __init__(self, retry: Retry, clock: Clock) -> None:
        self._retry = retry
        self._clock = clock
        self._failures_in_a_row = 0
        self._furthest = 0

    def count_failure(self, progress: int) -> None:
        """`progress` is how much of the answer there is. Getting further resets the count."""
        self._failures_in_a_row = 1 if progress > self._furthest else self._failures_in_a_row + 1
        self._furthest = max(self._furthest, progress)

    @property
    def exhausted(self) -> bool:
        return self._failures_in_a_row > self._retry.max_retries

    def delay(self, first: float) -> float:
        doublings = min(self._failures_in_a_row - 1, 64)
        return float(min(first * 2**doublings, self._retry.max_delay))

    def jittered(self, delay: float) -> float:
        """Never shorter, so that a wait which the server asked for is always kept."""
        return delay + self._clock.random() * min(delay * _JITTER_SHARE, _MAX_JITTER)


def asked_wait(headers: Headers, epoch: float) -> float | None:
    """The seconds that the server asks for, if it does."""
    after = headers.get("retry-after", "")
    waits = [_number(headers.get("retry-after-ms", "")) / 1000, _number(after)]
    if (date := _timestamp(after)) is not None:
        # The server's own idea of now is immune to a wrong local clock.
        waits.append(date - (_timestamp(headers.get("date", "")) or epoch))
    return next((wait for wait in waits if wait > 0), None)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _timestamp(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None
