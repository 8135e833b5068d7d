"""One 429 holds back a client's other requests for that model."""

import threading


class Gate:
    """Shared by every thread and task that uses the client."""

    def __init__(self) -> None:
        self._shut_until: dict[str | None, float] = {}
        self._lock = threading.Lock()

    def shut(self, model: str | None, until: float) -> None:
        with self._lock:
            self._shut_until[model] = max(until, self._shut_until.get(model, until))

    def wait(self, model: str | None, now: float) -> float:
        """Seconds until a request for `model` may go."""
        return max(0.0, self._shut_until.get(model, now) - now)
