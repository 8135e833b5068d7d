"""A connection to Redis, and sharing rate limits through it.

Redis only stores each limit's `Pace`; the rules stay in the core. A change is made on the copy that
was last seen, and is stored only if no other process has stored one since. All times are on Redis's
clock, so the machines' own clocks need not agree.

A thread does the talking, so that no call waits on a socket. It runs only while there is work.
"""

import logging
import math
import os
import threading
import time
import weakref
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from .._core.pace import Pace
from .._core.queue import Change, Limit
from .._types.errors import UsageError
from .._types.http import Secrets

T = TypeVar("T")

log = logging.getLogger("rillet.redis")

# The number is the version of what is stored.
_PREFIX = "rillet:limit:3:"
_TIMEOUT_SECONDS = 1.0
_RECONNECT_SECONDS = 2.0
_KEEP_SECONDS = 600
_encode = msgspec.msgpack.encode
_SWAP = """
local found, now = redis.call('GET', KEYS[1]) or '', redis.call('TIME')
if found ~= ARGV[1] then return {now, found} end
redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
return {now}
"""


class RedisConnection:
    """Runs scripts on one server or a Cluster. `location` is a URL or a redis-py client."""

    def __init__(self, location: object, timeout: float, retries: int) -> None:
        try:
            import redis
            from redis.backoff import ExponentialBackoff
            from redis.retry import Retry
        except ImportError:
            raise UsageError('Redis needs one more package: pip install "rillet[redis]".') from None
        self._unchecked_url: str | None = None
        self._client = cast(Any, location)
        self._options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(ExponentialBackoff(2, 0.05), retries, (redis.ConnectionError,)),
        }
        if not isinstance(location, redis.Redis | redis.RedisCluster):
            try:
                if not isinstance(location, str):
                    raise ValueError
                self._unchecked_url = location.strip()
                self._use(redis.Redis.from_url(self._unchecked_url, **self._options))
            except ValueError:  # its text may quote the password
                raise UsageError(
                    "Redis is given as a URL such as redis://localhost:6379/0, which may also "
                    "begin with rediss:// or unix://, or as a client of redis-py that is not async."
                ) from None
        settings = self._client.get_connection_kwargs()
        if isinstance(location, redis.RedisCluster):
            self.name = location.get_default_node().name  # type: ignore[no-untyped-call]
        else:
            self.name = (
                settings.get("path") or f"{settings.get('host')}:{settings.get('port', 6379)}"
            )
        self._secrets = Secrets([settings.get("password") or ""])

    def _use(self, client: Any) -> None:
        self._client = client
        weakref.finalize(self, client.close)

    def _connected(self) -> Any:
        if self._unchecked_url:
            import redis

            with suppress(redis.ResponseError):  # only a Cluster's node knows this command
                self._client.execute_command("CLUSTER KEYSLOT", "rillet")
                self._use(redis.RedisCluster.from_url(self._unchecked_url, **self._options))
            self._unchecked_url = None
        return self._client

    def run(self, script: str, calls: Sequence[tuple[Sequence[str], Sequence[Any]]]) -> list[Any]:
        """Run `script` for each of its keys and arguments, in one round trip. It returns a list."""
        if not calls:
            return []
        pipeline = self._connected().pipeline(transaction=False)
        for keys, arguments in calls:
            pipeline.execute_command("EVAL", script, len(keys), *keys, *arguments)
        replies = pipeline.execute(raise_on_error=False)  # its own error would quote the arguments
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return [[_undecoded(value) for value in reply] for reply in replies]

    def scan(self, pattern: str) -> list[bytes]:
        return [_undecoded(key) for key in self._connected().scan_iter(pattern, count=1000)]

    def describe(self, error: Exception) -> str:
        return self._secrets.quote(f"{type(error).__name__}: {error}").rstrip(".")


def _undecoded(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


class _Job(NamedTuple):
    limit: Limit
    change: Change[Any]
    result: Future[Any]
    began: float


class RedisStore:
    timeout = 2 * _TIMEOUT_SECONDS

    def __init__(self, location: object) -> None:
        # One more try, for a connection that was closed while it was idle.
        self._redis = RedisConnection(location, _TIMEOUT_SECONDS, retries=1)
        self._stored: weakref.WeakKeyDictionary[Limit, bytes] = weakref.WeakKeyDictionary()
        self._clock_offset = time.time() - time.monotonic()
        self._clock_is_set = False
        self._down_since: float | None = None
        self._forget_work()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(_after_fork, weakref.ref(self)))

    def _forget_work(self) -> None:
        self._lock = threading.RLock()
        self._jobs: list[_Job] = []
        self._is_working = False
        self._last_heard = time.monotonic()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def submit(self, limit: Limit, change: Change[T]) -> Future[T]:
        job = _Job(limit, change, Future(), time.monotonic())
        with self._lock:
            self._jobs.append(job)
            if self._down_since is not None:
                self._run_locally()
            may_try = self._down_since is None or job.began > self._down_since + _RECONNECT_SECONDS
            if may_try and not self._is_working:
                self._is_working, self._last_heard = True, job.began
                threading.Thread(target=self._work, name="rillet-redis", daemon=True).start()
        return job.result

    def check_progress(self) -> None:
        # A name lookup, or a reply that trickles in, obeys no socket timeout.
        with self._lock:
            if self._is_working and time.monotonic() - self._last_heard >= self.timeout:
                self._go_on_alone("it does not answer")

    def _work(self) -> None:
        try:
            if self._down_since is not None or not self._clock_is_set:
                self._connect()
            while batch := self._next_batch():
                self._run_shared(batch)
        except Exception as error:  # whatever is wrong with Redis, calls go on
            with self._lock:
                self._go_on_alone(self._redis.describe(error))
                self._is_working = False

    def _connect(self) -> None:
        # A write, since a server that is read-only or full still answers a ping.
        ((now, *_),) = self._redis.run(_SWAP, [([f"{_PREFIX}ping"], ["", "", 1])])
        with self._lock:
            self._set_clock(now)
            if self._down_since is not None:
                log.info("Redis at %s is back, and rate limits are shared again.", self._redis.name)
            self._down_since, self._clock_is_set = None, True

    def _set_clock(self, redis_time: list[bytes]) -> None:
        seconds, microseconds = map(int, redis_time)
        offset = seconds + microseconds / 1e6 - time.monotonic()
        # A reply that was slow to be read makes the offset seem smaller than it is.
        if abs(offset - self._clock_offset) > self.timeout:
            for limit in self._stored:  # its times were on another clock
                limit.pace = Pace()
        elif self._clock_is_set:
            offset = max(offset, self._clock_offset - 0.001)
        self._clock_offset, self._last_heard = offset, time.monotonic()

    def _next_batch(self) -> dict[Limit, list[_Job]]:
        with self._lock:
            self._jobs = [job for job in self._jobs if not job.result.done()]
            batch = defaultdict(list)
            for job in self._jobs:
                batch[job.limit].append(job)
            self._is_working = bool(batch)
            return batch

    def _run_shared(self, batch: dict[Limit, list[_Job]]) -> None:
        """One round trip, for all limits. One that another process changed first stays to do."""
        calls, tries = [], []
        for limit, jobs in batch.items():
            pace, now = msgspec.msgpack.decode(_encode(limit.pace), type=Pace), self._now()
            results = [job.change(pace, now) for job in jobs]
            changed = b64encode(_encode(pace))  # a caller's client may decode replies as text
            keep = math.ceil(_KEEP_SECONDS + pace.matters_for(now))
            calls.append(([_PREFIX + limit.key], [self._stored.get(limit, b""), changed, keep]))
            tries.append((limit, pace, changed, results))
        replies = self._redis.run(_SWAP, calls)
        with self._lock:
            for (limit, pace, changed, results), (now, *found) in zip(tries, replies, strict=True):
                self._set_clock(now)
                jobs = batch[limit]
                if jobs[0].result.done():  # they have been run without Redis meanwhile
                    continue
                if not found:
                    limit.pace, self._stored[limit] = pace, changed
                    for job, result in zip(jobs, results, strict=True):
                        job.result.set_result(result)
                elif time.monotonic() - jobs[0].began > self.timeout:
                    raise TimeoutError("other processes keep changing the limit first")
                else:  # if Redis has lost the state, this process's copy takes its place
                    limit.pace, self._stored[limit] = _decoded(found[0]) or limit.pace, found[0]

    def _go_on_alone(self, reason: str) -> None:
        if self._down_since is None:
            log.warning(
                "Redis at %s cannot be used (%s). Calls go on, but rate limits are not shared "
                "with other processes until it is back.",
                self._redis.name,
                reason,
            )
        self._down_since = time.monotonic()
        self._run_locally()

    def _run_locally(self) -> None:
        jobs, self._jobs = self._jobs, []
        for limit, change, result, _ in jobs:
            self._stored.setdefault(limit, b"")
            if not result.done():
                result.set_result(change(limit.pace, self._now()))


def _after_fork(reference: "weakref.ref[RedisStore]") -> None:
    """The child has neither the parent's thread nor its calls."""
    if store := reference():
        store._forget_work()


def _decoded(data: bytes) -> Pace | None:
    try:
        return msgspec.msgpack.decode(b64decode(data), type=Pace)
    except ValueError:
        return None
