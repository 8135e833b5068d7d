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

_READ_HEAD = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local head, version, length, written = unpack(
  redis.call('HMGET', KEYS[1], 'head', 'version', 'length', 'written'))
version, length = tonumber(version or 0), tonumber(length or 0)
"""
_WRITE = """
local expected, new_head, keep, expected_version, entry = unpack(ARGV)
if (head or '') == expected and (tonumber(expected_version) or version) == version then
  if not head or new_head == '' then redis.call('DEL', KEYS[1], KEYS[2]) end
  if new_head == '' then return {} end
  head, version, written = new_head, version + 1, now
  if entry ~= '' then
    length = length + 1
    redis.call('XADD', KEYS[2], '0-' .. length, 'events', entry)
  end
  redis.call('HSET', KEYS[1], 'head', head, 'version', version, 'length', length, 'written', now)
  for _, key in ipairs(KEYS) do
    if keep == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, keep) end
  end
end
return head and {head, version, length, now - written} or {}
"""
# It stops at a gap, which Redis leaves if it evicts a stream that is written again.
_READ = """
if not head then return {} end
local row, first, limit = {head, version, length, now - written}, ARGV[1], ARGV[2]
for at, entry in ipairs(redis.call('XRANGE', KEYS[2], '0-' .. first, '+', 'COUNT', limit) or {}) do
  if entry[1] ~= '0-' .. (first + at - 1) then break end
  table.insert(row, entry[2][2])
end
return row
"""


class RedisStore:
    def __init__(self, location: object) -> None:
        self._redis = RedisConnection(location, _TIMEOUT_SECONDS, _RETRIES)
        self.name = f"in Redis at {self._redis.name}"

    def read(self, starts: Sequence[tuple[bytes, int]], limit: int) -> list[Row | None]:
        return self._run(_READ, [(_keys(run_id), [at + 1, limit]) for run_id, at in starts])

    def write(self, writes: Sequence[Write], sync: bool) -> list[Row | None]:
        """When a write reaches the disk is for Redis's own `appendfsync` to say."""
        return self._run(_WRITE, [(_keys(write.run_id), _arguments(write)) for write in writes])

    def ids(self, prefix: bytes) -> list[bytes]:
        with self._reporting():
            keys = self._redis.scan(f"{_PREFIX}{{{quote(prefix, safe='')}*}}:head")
        return [unquote_to_bytes(key.partition(b"{")[2].partition(b"}")[0]) for key in keys]

    def rest(self) -> None:
        pass

    def _run(self, script: str, calls: list[tuple[list[str], list[Any]]]) -> list[Row | None]:
        with self._reporting():
            return [*map(_row, self._redis.run(_READ_HEAD + script, calls))]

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
    return Row(reply[0], reply[1], reply[2], reply[3] / 1000, reply[4:]) if reply else None
