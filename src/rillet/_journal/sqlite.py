"""A journal in one SQLite file, which the processes of one machine can share."""

import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .._types.errors import JournalError
from .store import FORMAT, Row, Write, newer_format

_APPLICATION_ID = int.from_bytes(b"rllt")
_BUSY_SECONDS = 10.0
_PRUNE_SECONDS = 60.0
# Few enough that removing them keeps no other process waiting for long.
_RUNS_PRUNED_AT_ONCE = 100
_IDS_AT_ONCE = 500
_TABLES = (
    "CREATE TABLE runs (id BLOB PRIMARY KEY, head BLOB NOT NULL, version INTEGER NOT NULL,"
    " length INTEGER NOT NULL, written REAL NOT NULL, keep REAL)",
    "CREATE TABLE entries (run BLOB NOT NULL, position INTEGER NOT NULL, events BLOB NOT NULL,"
    " UNIQUE (run, position))",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_EXPIRED = "ifnull(written + keep < ?, 0)"


class SQLiteStore:
    def __init__(self, path: Path, now: Callable[[], float] = time.time) -> None:
        self.name = str(path)
        self._path, self._now = path, now
        self._connection: sqlite3.Connection | None = None
        self._pruned_at = -math.inf
        self._lock = threading.RLock()
        _stores.add(self)
        with self._connected():  # so that a wrong path is reported when the program starts
            self.rest()

    def rows(self, run_ids: Sequence[bytes]) -> list[Row | None]:
        with self._connected() as database:
            found = self._rows(database, run_ids)
        return [found.get(run_id) for run_id in run_ids]

    def _rows(self, database: sqlite3.Connection, run_ids: Sequence[bytes]) -> dict[bytes, Row]:
        now, found = self._now(), dict[bytes, Row]()
        for start in range(0, len(run_ids), _IDS_AT_ONCE):
            some = run_ids[start : start + _IDS_AT_ONCE]
            query = (
                "SELECT id, head, version, length, ? - written FROM runs"
                f" WHERE NOT {_EXPIRED} AND id IN ({','.join('?' * len(some))})"
            )
            found |= {row[0]: Row(*row[1:]) for row in database.execute(query, [now, now, *some])}
        return found

    def write(self, writes: Sequence[Write], sync: bool) -> list[Row | None]:
        with self._connected() as database:
            database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            with _transaction(database):
                found = self._rows(database, [write.run_id for write in writes])
                for write in writes:
                    self._write(database, write, found)
                self._prune(database)
        return [found.get(write.run_id) for write in writes]

    def _write(self, database: sqlite3.Connection, write: Write, found: dict[bytes, Row]) -> None:
        head, version, length, _ = found.get(write.run_id) or (None, 0, 0, 0.0)
        if head != write.expected or write.version not in (None, version):
            return
        if head is None or write.head is None:  # a new run may have the id of one past its time
            _delete(database, write.run_id)
            found.pop(write.run_id, None)
        if write.head is None:
            return
        if write.entry is not None:
            database.execute(
                "INSERT INTO entries VALUES (?, ?, ?)", [write.run_id, length, write.entry]
            )
            length += 1
        found[write.run_id] = Row(write.head, version + 1, length, 0.0)
        database.execute(
            "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (id) DO UPDATE"
            " SET head = ?2, version = ?3, length = ?4, written = ?5, keep = ?6",
            [write.run_id, write.head, version + 1, length, self._now(), write.keep],
        )

    def _prune(self, database: sqlite3.Connection) -> None:
        if (now := self._now()) < self._pruned_at + _PRUNE_SECONDS:
            return
        query = f"SELECT id FROM runs WHERE {_EXPIRED} LIMIT ?"
        expired = database.execute(query, [now, _RUNS_PRUNED_AT_ONCE]).fetchall()
        for (run_id,) in expired:
            _delete(database, run_id)
        if len(expired) < _RUNS_PRUNED_AT_ONCE:
            self._pruned_at = now

    def entries(self, starts: Sequence[tuple[bytes, int]], limit: int) -> list[list[bytes]]:
        query = (
            "SELECT events FROM entries WHERE run = ? AND position >= ? ORDER BY position LIMIT ?"
        )
        with self._connected() as database:
            return [[row[0] for row in database.execute(query, [*at, limit])] for at in starts]

    def ids(self, prefix: bytes) -> list[bytes]:
        query = "SELECT id FROM runs WHERE id >= ? AND id < ?"
        with self._connected() as database:  # UTF-8 never holds the byte FF
            return [row[0] for row in database.execute(query, [prefix, prefix + b"\xff"])]

    def rest(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                database = self._connection or self._connect()
                if self._identity() != self._opened:
                    raise JournalError("The file was deleted or replaced while it was in use.")
                yield database
            except (sqlite3.Error, OSError, JournalError) as error:
                self.rest()
                raise JournalError(
                    f"The journal {self.name} cannot be used. {self._explain(error)}"
                ) from error

    def _identity(self) -> int | None:
        with suppress(FileNotFoundError):
            return self._path.stat().st_ino
        return None

    def _explain(self, error: Exception) -> str:
        """SQLite says "unable to open database file" whatever the cause."""
        folder = self._path.parent
        if isinstance(error, JournalError):
            return error.cause
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return "The file is not a rillet journal."
        if os.path.isdir(self._path):
            return "It is a folder, and must be a file."
        if not os.path.isdir(folder):
            return f"There is no folder {folder}."
        if not os.access(folder, os.W_OK):
            return f"The folder {folder} is read-only."
        return f"{str(getattr(error, 'strerror', error)).capitalize()}."

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        database = self._connection = sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._opened = self._identity()
        if _is_empty(database):
            self._path.chmod(0o600)
            with _transaction(database):
                for statement in _TABLES if _is_empty(database) else ():
                    database.execute(statement)
        _use_write_ahead_log(database)
        database.execute("PRAGMA secure_delete = ON")
        return database


def _is_empty(database: sqlite3.Connection) -> bool:
    """Raises if it holds anything but a journal that this version can read."""
    query = (
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    )
    application, version, tables = database.execute(query).fetchone()
    if application == _APPLICATION_ID and version > FORMAT:
        raise newer_format(version)
    if application != _APPLICATION_ID and (application or version or tables):
        raise JournalError("The file is not a rillet journal, but another program's database.")
    return not tables


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    """For this one statement SQLite does not itself wait for other processes."""
    give_up_at = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.01)


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _delete(database: sqlite3.Connection, run_id: bytes) -> None:
    database.execute("DELETE FROM entries WHERE run = ?", [run_id])
    database.execute("DELETE FROM runs WHERE id = ?", [run_id])


# A connection that is open across a fork can corrupt the file, so all are closed before one.
_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.stores = sorted(_stores, key=id)
    for store in _forking.stores:
        store._lock.acquire()
        store.rest()


def _after_fork() -> None:
    while _forking.stores:
        _forking.stores.pop()._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
