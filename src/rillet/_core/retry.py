"""Whether to send another request, and when. Everything here is a pure function."""

from typing import NamedTuple

from .._options import Retry
from .._types.remedies import Remedy
from .failures import Failure

_JITTER_SHARE = 0.25
_MAX_JITTER = 2.0


class RecoveryOutlook(NamedTuple):
    """What the answer so far means for another request."""

    progress: int = 0
    """How much of the answer there is."""
    follow_up_failed: bool = False
    """The fault lay in our request to go on, or in the reply to it, and not in the service."""
    obstacle: "GiveUp | None" = None
    """Why another request must not be sent, even if it could succeed."""


class History(NamedTuple):
    """The failures of one call so far."""

    requests: int = 0
    failures_in_a_row: int = 0
    furthest: int = 0

    def add(self, failure: Failure, recovery: RecoveryOutlook) -> "History":
        if failure.kind == "stale_connection":
            return self
        if recovery.follow_up_failed:
            return self._replace(requests=self.requests + 1)
        in_a_row = 1 if recovery.progress > self.furthest else self.failures_in_a_row + 1
        return History(self.requests + 1, in_a_row, max(self.furthest, recovery.progress))


class RetryAfter(NamedTuple):
    delay: float
    least: float
    """The delay without its jitter."""


class GiveUp(NamedTuple):
    reason: str = ""
    """To add to the error's cause."""
    remedy: Remedy | None = None
    """In place of the error's own."""


class TooLate(NamedTuple):
    """A retry could help, but the total timeout would run out first."""


Decision = RetryAfter | GiveUp | TooLate


def decide(
    failure: Failure,
    history: History,
    recovery: RecoveryOutlook,
    retry: Retry,
    time_left: float,
    chance: float,
) -> Decision:
    """`chance` is a random number from 0 to 1, for the jitter."""
    at_once = recovery.follow_up_failed or failure.kind == "stale_connection"
    if failure.kind == "final" and not at_once:
        return GiveUp()
    if recovery.obstacle:
        return recovery.obstacle
    if history.failures_in_a_row > retry.max_retries or history.requests >= retry.max_requests:
        return GiveUp(f"Gave up after {history.requests} requests." * (history.requests > 1))
    if at_once:
        wait = RetryAfter(0.0, 0.0)
    elif asked := failure.retry_after:
        if asked > retry.max_wait:
            limit = f"the limit of {retry.max_wait:g} s"
            return GiveUp(
                f"The server asks for a wait of {asked:g} s, over {limit}.", "raise_max_wait"
            )
        wait = RetryAfter(jittered(asked, chance), asked)
    else:
        first = retry.network_delay if failure.kind == "network" else retry.status_delay
        least = float(min(first * 2 ** min(history.failures_in_a_row - 1, 64), retry.max_delay))
        wait = RetryAfter(min(jittered(least, chance), retry.max_delay), least)
    return wait if wait.least < time_left else TooLate()


def jittered(delay: float, chance: float) -> float:
    """Never shorter, so that a wait which the server asked for is always kept."""
    return delay + chance * min(delay * _JITTER_SHARE, _MAX_JITTER)
