"""`rillet.Limiter`."""

import math

from .._core.limits.queue import Limits
from .._types.errors import UsageError


class Limiter:
    """Keeps calls within their rate limits. Clients, threads and tasks can all share one.

    Each endpoint, credential and model has a limit and a queue of its own. With no arguments, no
    call waits until a 429 or the rate-limit headers have shown where the limit is.

    `requests_per_minute` spaces the requests under each limit evenly from the start. With `redis`,
    a URL such as "redis://localhost:6379/0", every process that uses it shares the pace and the
    pauses. While Redis is down, each process goes on by itself and logs a warning.
    """

    def __init__(self, requests_per_minute: float | None = None, redis: str | None = None) -> None:
        rate = requests_per_minute
        if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
            raise UsageError(f"requests_per_minute must be a number above 0, not {rate!r}.")
        store = None
        if redis is not None:
            from .._integrations.redis import RedisStore

            store = RedisStore(redis)
        self._limits = Limits(rate, store)

    def __repr__(self) -> str:
        shared = ", with Redis" if self._limits.store else ""
        return f"<rillet.Limiter requests_per_minute={self._limits.requests_per_minute}{shared}>"
