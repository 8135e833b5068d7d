"""The connections that wait to be reused.

httpcore's pool looks at every connection for every request, which is quadratic in the number of
open streams. So each connection gets a pool of its own, and only the idle ones are kept here.
"""

import threading
import time
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

IDLE_SECONDS = 30.0
_MOST_IDLE = 100


class IdleConnections(Generic[T]):
    """It does no I/O: the caller closes the connections that it returns in lists."""

    def __init__(self) -> None:
        self._idle: deque[tuple[float, T]] = deque()
        self._lock = threading.RLock()  # a garbage collection may release a connection
        self._closed = False

    def take(self) -> T | None:
        """The one that was used last, and so is the likeliest to be alive."""
        with self._lock:
            return self._idle.pop()[1] if self._idle else None

    def put(self, connection: T) -> list[T]:
        """Returns those that are too old or too many."""
        now, surplus = time.monotonic(), []
        with self._lock:
            if self._closed:
                return [connection]
            self._idle.append((now, connection))
            while len(self._idle) > _MOST_IDLE or self._idle[0][0] < now - IDLE_SECONDS:
                surplus.append(self._idle.popleft()[1])
        return surplus

    def close(self) -> list[T]:
        with self._lock:
            self._closed = True
            return list(iter(self.take, None))
