"""What a call works with, besides its own spec."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from .._json import Json
from .._types.events import Event
from .limits.queue import Limits
from .observer import Observer
from .spec import Target
from .steps import Clock


class Fallback(NamedTuple):
    """Where a call may go when its first target fails."""

    target: Target
    model: str | None
    withholds: Callable[[str], object]
    """Whether a call's own header or query parameter of that name must not go there."""


class CallContext(NamedTuple):
    target: Target
    limiter: Limits
    clock: Clock
    observers: Sequence[Observer]
    queue: deque[Event]
    """The core only ever appends to it."""
    failover: Sequence[Fallback] = ()
    mends: list[Json] = []  # noqa: RUF012
    """Those of the run so far."""
    sending: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered while a request is sent, wherever that happens."""
