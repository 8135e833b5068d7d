"""Whether to send another request on the same route, and when. These are pure functions."""

from typing import NamedTuple

from .._options import Retry
from .._types.errors import APIStatusError
from .._types.remedies import Remedy
from .failures import Failure, Kind

_JITTER_SHARE = 0.25
_MAX_JITTER = 2.0


class GiveUp(NamedTuple):
    reason: str = ""
    """To add to the error's cause."""
    remedy: Remedy | None = None
    """In place of the error's own."""


class RecoveryOutlook(NamedTuple):
    """What the answer so far means for another request."""

    progress: int = 0
    """How much of the answer there is."""
    follow_up_failed: bool = False
    """The fault lay in our request to go on, or in the reply to it, and not in the service."""
    obstacle: GiveUp | None = None
    """Why another request must not be sent, even if it could succeed."""


class Streak(NamedTuple):
    """A call's failures in a row on one route, with no progress between them."""

    length: int = 0
    faults: int = 0
    """Those that were no 429."""
    refusals: int = 0
    """The 429s since another call last got through."""

    @property
    def counted(self) -> int:
        """Toward `max_retries`."""
        return self.faults + self.refusals

    def add(self, failure: Failure, others_got_through: bool) -> "Streak":
        is_refusal = failure.kind == "rate_limit"
        refusals = 0 if others_got_through else self.refusals + is_refusal
        return Streak(self.length + 1, self.faults + (not is_refusal), refusals)


def decide(failure: Failure, streak: Streak, retry: Retry) -> float | GiveUp:
    """The seconds to wait, before jitter. `streak` ends with `failure`."""
    if failure.kind in ("final", "route_closed") or streak.counted > retry.max_retries:
        return GiveUp()
    if not failure.retry_after:
        return backoff(retry, failure.kind, streak.counted)
    if failure.retry_after > retry.max_wait:
        why = f"The server asks for a wait of {failure.retry_after:g} s"
        return GiveUp(f"{why}, over the limit of {retry.max_wait:g} s.", "raise_max_wait")
    return failure.retry_after


def backoff(retry: Retry, kind: Kind, counted: int) -> float:
    first = retry.network_delay if kind == "network" else retry.status_delay
    if not counted:  # a 429 while others get through: there will soon be room
        return min(first, retry.max_delay) / 4
    return float(min(first * 2 ** min(counted - 1, 64), retry.max_delay))


def jittered(delay: float, chance: float) -> float:
    """Never shorter, so that a wait which the server asked for is always kept."""
    return delay + chance * min(delay * _JITTER_SHARE, _MAX_JITTER)


def patience(retry: Retry, asked: float) -> float:
    """The longest that a lone call goes on trying, if each 429 has `asked` for that wait."""
    counts = range(1, int(min(retry.max_retries, retry.max_requests, 1000)) + 1)
    return sum(jittered(asked or backoff(retry, "rate_limit", count), 1) for count in counts)


def closes_route(failure: Failure) -> bool:
    """Whether a final failure lies with the route, so that another route could succeed."""
    error = failure.error
    if error.remedy in ("raise_spend_limit", "check_billing", "trust_ca"):
        return True
    # The server has said not to retry, as another rillet proxy does once it has tried itself.
    status = error.status_code if isinstance(error, APIStatusError) else 0
    return (status == 429 or status >= 500) and error.remedy != "reword_request"
