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
from sqlite3 import Connection

from .._types.errors import JournalError
from .store import FORMAT, Row, Write, newer_format

_APPLICATION_ID = int.from_bytes(b"rllt")
_BUSY_SECONDS = 10.0
_PRUNE_SECONDS = 60.0
# Few enough that removing them keeps no other process waiting for long.
_RUNS_PRUNED_AT_ONCE = 100
_TABLES = (
    "CREATE TABLE runs (id BLOB PRIMARY KEY, head BLOB NOT NULL, version INTEGER NOT NULL,"
    " length INTEGER NOT NULL, written REAL NOT NULL, keep REAL)",
    "CREATE TABLE entries (run BLOB NOT NULL, position INTEGER NOT NULL, events BLOB NOT NULL,"
    " UNIQUE (run, position))",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_IS_KEPT = "ifnull(written + keep >= ?1, TRUE)"


class SQLiteStore:
    def __init__(self, path: Path, now: Callable[[], float] = time.time) -> None:
        self.name = str(path)
        self._path, self._now = path, now
        self._connection: Connection | None = None
        self._pruned_at = -math.inf
        self._lock = threading.RLock()
        _stores.add(self)
        with self._connected():  # so that a wrong path is reported when the program starts
            self.rest()

    def read(self, starts: Sequence[tuple[bytes, int]], limit: int) -> list[Row | None]:
        with self._connected() as database, database:
            database.execute("BEGIN")
            return [self._read(database, *start, limit) for start in starts]

    def _read(self, database: Connection, run_id: bytes, start: int, limit: int) -> Row | None:
        query = f"SELECT head, version, length, ?1 - written FROM runs WHERE id = ?2 AND {_IS_KEPT}"
        found = database.execute(query, [self._now(), run_id]).fetchone()
        row = Row(*found) if found else None
        if not (row and limit and row.length > start):
            return row
        query = "SELECT events FROM entries WHERE run = ? AND position >= ? ORDER BY position"
        entries = database.execute(f"{query} LIMIT ?", [run_id, start, limit])
        return row._replace(entries=[entry for (entry,) in entries])

    def write(self, writes: Sequence[Write], sync: bool) -> list[Row | None]:
        with self._connected() as database, database:
            database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            database.execute("BEGIN IMMEDIATE")
            rows = [self._write(database, write) for write in writes]
            self._prune(database)
            return rows

    def _write(self, database: Connection, write: Write) -> Row | None:
        row = self._read(database, write.run_id, 0, limit=0)
        head, version, length = row[:3] if row else (None, 0, 0)
        if head != write.expected or write.version not in (None, version):
            return row
        if row is None or write.head is None:  # a new run may have the id of one past its time
            _delete(database, write.run_id)
        if write.head is None:
            return None
        if write.entry is not None:
            database.execute(
                "INSERT INTO entries VALUES (?, ?, ?)", [write.run_id, length, write.entry]
            )
            length += 1
        database.execute(
            "REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)",
            [write.run_id, write.head, version + 1, length, self._now(), write.keep],
        )
        return Row(write.head, version + 1, length, 0.0)

    def _prune(self, database: Connection) -> None:
        if (now := self._now()) < self._pruned_at + _PRUNE_SECONDS:
            return
        query = f"SELECT id FROM runs WHERE NOT {_IS_KEPT} LIMIT ?2"
        expired = database.execute(query, [now, _RUNS_PRUNED_AT_ONCE]).fetchall()
        for (run_id,) in expired:
            _delete(database, run_id)
        if len(expired) < _RUNS_PRUNED_AT_ONCE:
            self._pruned_at = now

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
    def _connected(self) -> Iterator[Connection]:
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

    def _connect(self) -> Connection:
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        database = self._connection = sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._opened = self._identity()
        if _is_empty(database):
            self._path.chmod(0o600)
            with database:
                database.execute("BEGIN IMMEDIATE")
                for statement in _TABLES if _is_empty(database) else ():
                    database.execute(statement)
        _use_write_ahead_log(database)
        database.execute("PRAGMA secure_delete = ON")
        return database


def _is_empty(database: Connection) -> bool:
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


def _use_write_ahead_log(database: Connection) -> None:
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


def _delete(database: Connection, run_id: bytes) -> None:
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
