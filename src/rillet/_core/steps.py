"""What the core asks a shell to do.

A flow is a generator. It yields a step and is sent the step's result, or is thrown what the step
raised. It reads no clock but the `Clock` that it was given.
"""

import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import msgspec

from .._options import Timeouts
from .._types.http import Request
from .deadlines import Deadlines, Stage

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


class Read(Step, frozen=True):
    """Read some of the body; the result is bytes, empty at its end.

    Give up at the time that `deadlines.begin_read()` returns. All that the flow does with a chunk
    before it asks for this step again is `deadlines.end_read(feed(chunk))`.
    """

    deadlines: Deadlines
    feed: Callable[[bytes], Stage | None]

    @property
    def optional(self) -> bool:
        """Whether to skip the read if it could not be given up on time."""
        return self.deadlines.stage is Stage.ENDED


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
