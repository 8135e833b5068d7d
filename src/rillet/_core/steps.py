"""What the core asks a shell to do.

A flow is a generator. It yields a step and is sent the step's result, or is thrown a
`TransportFailure`. It reads no clock but the `Clock` that it was given.
"""

import math
from collections.abc import Callable, Generator
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from .._options import Timeouts
from .._types.http import Request

T = TypeVar("T")


class Clock(NamedTuple):
    now: Callable[[], float]
    """Monotonic seconds."""
    epoch: Callable[[], float]
    random: Callable[[], float]
    """From 0 to 1."""


class Step:
    during_pause: ClassVar[bool] = True


Flow = Generator[Step, Any, T]


class Send(Step):
    """Send `request`; the result is a `Response`. Give up at `deadline`, on the flow's clock."""

    def __init__(self, request: Request, timeouts: Timeouts, deadline: float) -> None:
        self.request = request
        self.timeouts = timeouts
        self.deadline = deadline


class Read(Step):
    """Read some of the body; the result is bytes, empty at its end."""

    def __init__(self, now: Callable[[], float], deadline: float) -> None:
        self.patience = math.inf
        self.optional = False
        """Whether to skip the read if it could not be given up on time."""
        self.began = 0.0
        self._now = now
        self._deadline = deadline

    def begin(self) -> float:
        """The time at which to give up. Call it just before reading, so that the time which the
        caller spends between reads counts toward no idle limit."""
        self.began = now = self._now()
        end = now + self.patience
        return end if end < self._deadline else self._deadline


class Sleep(Step):
    def __init__(self, until: float) -> None:
        self.until = until


class Release(Step):
    """Let go of the response: reuse its connection if the body has ended, else close it."""


class WaitForReader(Step):
    """Nothing to do. The flow goes on once the caller has read every event so far."""

    during_pause = False


FailureKind = Literal[
    "connect_timeout",
    "write_timeout",
    "read_timeout",
    "deadline",
    "unreachable",
    "dropped",
    "certificate",
    "misuse",
]


class TransportFailure(Exception):
    def __init__(self, kind: FailureKind, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind
