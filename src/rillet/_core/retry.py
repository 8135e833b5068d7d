"""Whether to send another request, and when. Everything here is a pure function."""

from typing import Literal, NamedTuple

from .._options import Retry
from .._types.errors import APIStatusError
from .._types.remedies import Remedy
from .failures import Failure

_JITTER_SHARE = 0.25
_MAX_JITTER = 2.0
_FAILURES_TO_MOVE = 2

OtherRoute = Literal["ready", "failed_lately"] | None
"""The best of the routes that a call could still move to."""


class RecoveryOutlook(NamedTuple):
    """What the answer so far means for another request."""

    progress: int = 0
    """How much of the answer there is."""
    follow_up_failed: bool = False
    """The fault lay in our request to go on, or in the reply to it, and not in the service."""
    obstacle: "GiveUp | None" = None
    """Why another request must not be sent, even if it could succeed."""


class History(NamedTuple):
    """The failures of one call so far. The last three counts are of its current route."""

    requests: int = 0
    furthest: int = 0
    failures_in_a_row: int = 0
    faults: int = 0
    """Those of the failures in a row that were no 429."""
    refusals: int = 0
    """The 429s that count, since no other call got through meanwhile."""

    @property
    def counted(self) -> int:
        """Toward `max_retries`."""
        return self.faults + self.refusals

    def add(self, failure: Failure, recovery: RecoveryOutlook, refusals: int) -> "History":
        if failure.kind == "stale_connection":
            return self
        if recovery.follow_up_failed:
            return self._replace(requests=self.requests + 1)
        is_fault = failure.kind != "rate_limit"
        if recovery.progress > self.furthest:
            return History(
                self.requests + 1, recovery.progress, 1, int(is_fault), int(not is_fault)
            )
        in_a_row, faults = self.failures_in_a_row + 1, self.faults + is_fault
        return History(self.requests + 1, self.furthest, in_a_row, faults, refusals)

    def on_new_route(self) -> "History":
        return History(self.requests, self.furthest)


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


class Switch(NamedTuple):
    """Send the next request at once, on another route."""


Decision = RetryAfter | Switch | GiveUp | TooLate


def decide(
    failure: Failure,
    history: History,
    recovery: RecoveryOutlook,
    retry: Retry,
    time_left: float,
    chance: float,
    other_route: OtherRoute = None,
) -> Decision:
    """`chance` is a random number from 0 to 1, for the jitter."""
    at_once = recovery.follow_up_failed or failure.kind == "stale_connection"
    if failure.kind == "final" and not at_once:
        return GiveUp()
    if recovery.obstacle:
        return recovery.obstacle
    give_up = GiveUp(f"Gave up after {history.requests} requests." * (history.requests > 1))
    if history.requests >= retry.max_requests or not (retry.max_retries or at_once):
        return give_up
    wait = RetryAfter(0.0, 0.0) if at_once else _wait(failure, history, retry, chance)
    is_spent, is_late = history.counted > retry.max_retries, wait.least >= time_left
    if other_route and time_left > 0 and not at_once:
        is_better = other_route == "ready" and history.failures_in_a_row >= _FAILURES_TO_MOVE
        if is_better or failure.kind == "route_closed" or is_spent or is_late:
            return Switch()
    if is_spent:
        return give_up
    if failure.retry_after and wait.least > retry.max_wait:
        why = f"The server asks for a wait of {wait.least:g} s"
        return GiveUp(f"{why}, over the limit of {retry.max_wait:g} s.", "raise_max_wait")
    return TooLate() if is_late else wait


def _wait(failure: Failure, history: History, retry: Retry, chance: float) -> RetryAfter:
    if failure.retry_after:
        least = failure.retry_after
    elif not history.counted:  # a 429 while others get through: the limiter's pace does the rest
        least = min(retry.status_delay, retry.max_delay) / 4
    else:
        first = retry.network_delay if failure.kind == "network" else retry.status_delay
        least = float(min(first * 2 ** min(history.counted - 1, 64), retry.max_delay))
    return RetryAfter(jittered(least, chance), least)


def closes_route(failure: Failure, retry: Retry) -> bool:
    """Whether waiting cannot cure `failure`, though another route could."""
    if failure.kind != "final":
        is_busy = failure.kind in ("rate_limit", "server")
        return is_busy and (failure.retry_after or 0) > retry.max_wait
    error = failure.error
    if error.remedy in ("raise_spend_limit", "check_billing", "trust_ca"):
        return True
    # The server has said not to retry, as another rillet proxy does once it has tried itself.
    status = error.status_code if isinstance(error, APIStatusError) else 0
    return (status == 429 or status >= 500) and error.remedy != "reword_request"


def jittered(delay: float, chance: float) -> float:
    """Never shorter, so that a wait which the server asked for is always kept."""
    return delay + chance * min(delay * _JITTER_SHARE, _MAX_JITTER)
