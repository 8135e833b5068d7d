"""One 429 holds back a client's other requests to that server for that model."""

import threading
from collections.abc import Hashable

from .retry import jittered
from .steps import Clock, Flow, Sleep


class Limiter:
    """Shared by every thread and task that uses the client."""

    def __init__(self) -> None:
        self._blocked_until: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def block_until(self, key: Hashable, until: float) -> None:
        with self._lock:
            self._blocked_until[key] = max(until, self._blocked_until.get(key, until))

    def acquire(self, key: Hashable, clock: Clock, deadline: float) -> Flow[bool]:
        """Wait until a request may go. Returns false at once if that would be past `deadline`."""
        while key in self._blocked_until and (wait := self._blocked_until[key] - clock.now()) > 0:
            if clock.now() + wait >= deadline:
                return False
            yield Sleep(clock.now() + jittered(wait, clock.random()))
        return True
