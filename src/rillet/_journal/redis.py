"""A journal in Redis: for each run, a hash with its head and a stream with its entries."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from .._integrations.redis import RedisConnection
from .._types.errors import JournalError
from .store import Row, Write

_PREFIX = "rillet:run:"
_TIMEOUT_SECONDS = 5.0
# With the waits between them, these outlast a restart of a few seconds.
_RETRIES = 6

_NOW = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""
_RETURN_ROW = """
local head, version, length, written = unpack(
  redis.call('HMGET', KEYS[1], 'head', 'version', 'length', 'written'))
if not head then return {} end
return {head, tonumber(version), tonumber(length), now - written}
"""
_SWAP = """
local expected, head, keep, version, entry = unpack(ARGV)
local found = redis.call('HMGET', KEYS[1], 'head', 'version', 'length')
if (found[1] or '') == expected and (version == '' or version == (found[2] or '0')) then
  if expected == '' or head == '' then redis.call('DEL', KEYS[1], KEYS[2]) end
  if head ~= '' then
    local length = tonumber(found[3] or 0)
    if entry ~= '' then
      length = length + 1
      redis.call('XADD', KEYS[2], '0-' .. length, 'events', entry)
    end
    redis.call('HSET', KEYS[1], 'head', head, 'length', length, 'written', now)
    redis.call('HINCRBY', KEYS[1], 'version', 1)
    for _, key in ipairs(KEYS) do
      if keep == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, keep) end
    end
  end
end
"""
# It stops at a gap, which Redis leaves if it evicts a stream that is written again.
_ENTRIES = """
local entries = {}
for at, entry in ipairs(redis.call('XRANGE', KEYS[2], '0-' .. ARGV[1], '+', 'COUNT', ARGV[2])) do
  if entry[1] ~= '0-' .. (ARGV[1] + at - 1) then break end
  entries[at] = entry[2][2]
end
return entries
"""


class RedisStore:
    def __init__(self, location: object) -> None:
        self._redis = RedisConnection(location, _TIMEOUT_SECONDS, _RETRIES)
        self.name = f"in Redis at {self._redis.name}"

    def rows(self, run_ids: Sequence[bytes]) -> list[Row | None]:
        replies = self._run(_NOW + _RETURN_ROW, [(run_id, ()) for run_id in run_ids])
        return list(map(_row, replies))

    def write(self, writes: Sequence[Write], sync: bool) -> list[Row | None]:
        """When a write reaches the disk is for Redis's own `appendfsync` to say."""
        calls = [(write.run_id, _arguments(write)) for write in writes]
        return list(map(_row, self._run(_NOW + _SWAP + _RETURN_ROW, calls)))

    def entries(self, starts: Sequence[tuple[bytes, int]], limit: int) -> list[list[bytes]]:
        return self._run(_ENTRIES, [(run_id, (at + 1, limit)) for run_id, at in starts])

    def ids(self, prefix: bytes) -> list[bytes]:
        with self._reporting():
            keys = self._redis.scan(f"{_PREFIX}{{{quote(prefix, safe='')}*}}:head")
        return [unquote_to_bytes(key.partition(b"{")[2].partition(b"}")[0]) for key in keys]

    def rest(self) -> None:
        pass

    def _run(self, script: str, calls: Sequence[tuple[bytes, Sequence[Any]]]) -> list[list[Any]]:
        with self._reporting():
            return self._redis.run(script, [(_keys(run_id), values) for run_id, values in calls])

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # redis-py's errors have no one base
            why = self._redis.describe(error)
            raise JournalError(f"The journal {self.name} cannot be used ({why}).") from None


def _keys(run_id: bytes) -> list[str]:
    """The braces put both in one slot of a Cluster."""
    return [f"{_PREFIX}{{{quote(run_id, safe='')}}}:{part}" for part in ("head", "events")]


def _arguments(write: Write) -> list[Any]:
    keep = None if write.keep is None else math.ceil(write.keep * 1000)
    values = write.expected, write.head, keep, write.version, write.entry
    return ["" if value is None else value for value in values]


def _row(reply: list[Any]) -> Row | None:
    return Row(reply[0], reply[1], reply[2], reply[3] / 1000) if reply else None
