"""What the core asks a shell to do.

A flow is a generator. It yields a step and is sent the step's result, or is thrown what the step
raised. It reads no clock but the `Clock` that it was given.
"""

import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec

from .._options import Timeouts
from .._types.http import Request

T = TypeVar("T")


class Clock(NamedTuple):
    now: Callable[[], float]
    """Monotonic seconds."""
    epoch: Callable[[], float]
    random: Callable[[], float]
    """From 0 to 1."""


class Step(msgspec.Struct, frozen=True):
    @property
    def during_pause(self) -> bool:
        """Whether it may be performed while the stream is paused."""
        return True


Flow = Generator[Step, Any, T]


class Send(Step, frozen=True):
    """Send `request`; the result is a `Response`. Give up at `deadline`, on the flow's clock."""

    request: Request
    timeouts: Timeouts
    deadline: float
    new_connection: bool = False
    """Whether to pass over the pool's idle connections, one of which has just proved dead."""
    scope: Callable[[], AbstractContextManager[object]] = nullcontext
    """To be entered meanwhile, so that the HTTP library's spans get the right parent."""


class ReadTimer(Protocol):
    is_optional: bool
    """Whether to skip the read if it could not be given up on time."""
    read_began: float

    def begin_read(self) -> float:
        """The time at which a read that begins now is given up."""


class Read(Step, frozen=True):
    """Read some of the body; the result is bytes, empty at its end."""

    deadlines: ReadTimer


class Nested(Step, frozen=True):
    """Run `flow` to its end. It is `yield from`, but no step of it wakes the flows that wait."""

    flow: Flow[Any]


class Sleep(Step, frozen=True):
    """Wait until the time `until`, or until `wakeup` is done. Any thread may finish it."""

    until: float
    wakeup: Future[Any] | None = None


class Release(Step, frozen=True):
    """Let go of the response: reuse its connection if the body has ended, else close it."""


class WaitForReader(Step, frozen=True):
    """Nothing to do. The flow goes on once the reader has taken every event so far."""

    @property
    def during_pause(self) -> bool:
        return False


class Invoke(Step, frozen=True):
    """Call `function`, which may block; the result is what it returns.

    The async shell calls it in a thread, awaits an awaitable result, and gives up at `deadline`.
    """

    function: Callable[[], Any]
    deadline: float = math.inf
    is_user_hook: bool = False
    """A user's hook runs only for the reader, and so never during a pause."""

    @property
    def during_pause(self) -> bool:
        return not self.is_user_hook


FailureKind = Literal[
    "connect_timeout",
    "write_timeout",
    "read_timeout",
    "deadline",
    "unreachable",
    "dropped",
    "stale_connection",
    "proxy",
    "proxy_auth",
    "certificate",
    "client_error",
    "misuse",
    "no_descriptor",
]


class TransportFailure(Exception):
    def __init__(self, kind: FailureKind, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and then what led to it, each once. Libraries wrap and group a network's errors."""
    waiting, seen = [error], set()
    while waiting:
        if id(link := waiting.pop()) in seen:  # a chain can loop
            continue
        seen.add(id(link))
        yield link
        if (earlier := link.__cause__ or link.__context__) is not None:
            waiting.append(earlier)
        if isinstance(link, BaseExceptionGroup):
            waiting.extend(link.exceptions)
