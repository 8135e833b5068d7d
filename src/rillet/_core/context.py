"""What a call works with, besides its own spec."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._types.events import Event
from .limits.queue import Limits
from .observer import Observer
from .signers import Signers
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
    signers: Signers | None = None
    """Only where a call may be answered by another model than it asks for."""
