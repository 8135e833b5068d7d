"""What a call works with, besides its own spec."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .._types.events import Event
from .limiter import Limiter
from .observer import Observer
from .spec import Target
from .steps import Clock


class CallContext(NamedTuple):
    target: Target
    limiter: Limiter
    clock: Clock
    observers: Sequence[Observer]
    queue: deque[Event]
    """The core only ever appends to it."""
