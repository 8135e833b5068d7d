"""Where conversations are saved: a file that the user names, and the history.

A save writes a whole new file, and moves it over the old one only if that is still as this run
knows it. Otherwise the new file stays, so of two runs that race neither loses its turn.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .._json import Json
from .display import json_text, say
from .errors import CommandError, ExitCode, file_errors
from .inputs import checked_request, parse_object, read_bytes

MOST_KEPT = 200
_ID = re.compile(r"[0-9a-f]{8}")
_USUAL_FIELDS = {"messages", "model", "system", "max_tokens", "tools"}
_LOCK_SECONDS = 10
_OTHER_WAYS = "Ask without -c, or choose a conversation from rillet history with --resume."


class ConversationFile:
    def __init__(self, path: str) -> None:
        self.name = path
        # Through a symbolic link, so that saving does not replace the link.
        self.path = Path(os.path.realpath(path))
        self.known = b""

    def load(self) -> Json:
        """Also makes sure, before an answer is paid for, that it can be saved."""
        if os.path.exists(self.path):
            if not self.path.is_file():
                raise CommandError(f"{self.name} is not a regular file.")
            if not os.access(self.path, os.W_OK):
                raise CommandError(f"{self.name} cannot be written: permission denied.")
            self.known = read_bytes(str(self.path))
        with file_errors(f"{self.name} cannot be written"):
            tempfile.TemporaryFile(dir=self.path.parent).close()
        return _parse(self.known, self.name) if self.known.strip() else {}

    def save(self, body: Json) -> None:
        data, path = _encode(body), self.path
        with file_errors(f"{self.name} cannot be saved", ExitCode.FAILED), _locked(path.parent):
            if not _holds(path, data):  # as it does if it is in the history, which has saved it
                beside = path.with_stem(f"{path.stem}.{_new_id()}")
                self.path = _save(data, path, self.known, beside)
        self.known = data
        if self.path != path:
            changed, self.name = f"{self.name} was changed by another program", str(self.path)
            outcome = f"the conversation is now saved as {self.name}"
            raise CommandError(f"{changed}, so {outcome}.", ExitCode.FAILED)


class History:
    """The latest conversations, and for each terminal a marker that names its last answer.

    The marker is empty if that answer was not stored.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder, self._markers = root / "conversations", root / "terminals"
        self._marker = self._markers / _digest(_this_terminal())
        self._link = root / "last-conversation.json"
        """To the latest conversation. If it is a file, it is an earlier release's only one."""
        self._taken_in = root / "taken-in"
        """Names that one, whose terminal nobody knows, until another answer is stored."""
        self.id: str | None = None
        """Of the conversation that this run saves to."""
        self._known = b""

    def by_last_use(self) -> dict[str, float]:
        """Each id and when it was last saved to, the latest first."""
        with self._opened("cannot be read"):
            return {path.stem: path.stat().st_mtime for path in self._stored()}

    def load(self, id: str) -> Json:
        with self._opened("cannot be read"):
            return self._load(id)

    def load_last(self) -> Json:
        """The conversation as of this terminal's last answer."""
        with self._opened("cannot be read"):
            if not self._marker.exists():
                return self._load_for_new_terminal()
            # One that cannot be written, or could not, may be out of date.
            is_current = os.access(self._marker, os.W_OK) and self._marker.stat().st_mtime
            marker = self._marker.read_text(errors="replace") if is_current else ""
            if not (named := re.fullmatch(r"(\w+) (\d+) (\w+)", marker)):
                raise CommandError(f"This terminal's last answer was not stored. {_OTHER_WAYS}")
            id, length, digest = named.groups()
            if not self._path(id).is_file():
                raise CommandError(f"This terminal's last answer has been deleted. {_OTHER_WAYS}")
            whole = self._load(id)
        body = whole | {"messages": whole.get("messages", [])[: int(length)]}
        if _digest(body) != digest:
            raise CommandError(
                f"Conversation {id} has been changed since this terminal's last answer. "
                f"To go on from it all the same, give --resume {id}."
            )
        if body != whole:  # the turns that another terminal has added must not be replaced
            self._known = b""
        return body

    def _load_for_new_terminal(self) -> Json:
        stored = [path.stem for path in self._stored()]
        if self._taken_in.exists() and (id := self._taken_in.read_text()) in stored:
            say(f"This goes on from conversation {id}, which an earlier release of rillet stored.")
            return self._load(id)
        if stored:
            problem = "This terminal has had no answer yet."
            raise CommandError(f"{problem} {_OTHER_WAYS} The latest is {stored[0]}.")
        say("There is no earlier conversation, so this is a new one.")
        return {}

    def save(self, body: Json, copy_of: bytes = b"", warn: Callable[[str], None] = say) -> None:
        """`copy_of` is the user's own file of this conversation, as it was before."""
        data, before, new = _encode(body), self.id, self._path(_new_id())
        with self._opened("cannot be saved for -c"):
            if copy_of and not self.id:  # or each use of that file would add one more copy
                self.id = next((old.stem for old in self._stored() if _holds(old, copy_of)), None)
                self._known = copy_of
            self._mark("")
            saved = _save(data, self._path(self.id or new.stem), self._known, new)
            self.id, self._known = saved.stem, data
            self._mark(f"{self.id} {len(body['messages'])} {_digest(body)}")
            self._taken_in.unlink(missing_ok=True)
            self._link_to(saved)
            others = [path for path in self._stored() if path != saved]
            for path in [*others[MOST_KEPT - 1 :], *self._folder.glob(".*.draft")]:
                path.unlink()
        if before not in (None, self.id):
            warn(f"Another run has changed conversation {before}; this one is stored as {self.id}.")

    def mark_unstored(self) -> None:
        with suppress(OSError):  # then `load_last` does not trust the marker
            self._make_folders()
            with _locked(self._folder):
                self._mark("")

    def delete(self, ids: Iterable[str]) -> None:
        """If one of them is unknown, none is deleted."""
        with self._opened("cannot be changed"):
            for path in {self._existing(id) for id in ids}:
                path.unlink()
            if not self._link.exists():  # the latest is among them
                self._link.unlink(missing_ok=True)
                self._taken_in.unlink(missing_ok=True)

    @contextmanager
    def _opened(self, problem: str) -> Iterator[None]:
        with file_errors(f"The history in {self._root} {problem}", ExitCode.FAILED):
            self._make_folders()
            with _locked(self._folder):
                if self._link.is_file() and not self._link.is_symlink():
                    self._link.chmod(0o600)
                    self._taken_in.touch(0o600)
                    self._taken_in.write_text(id := _new_id())
                    self._link_to(self._link.rename(self._path(id)))
                yield

    def _make_folders(self) -> None:
        for folder in (self._root, self._folder, self._markers):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def _link_to(self, path: Path) -> None:
        with suppress(OSError):  # not every system has links
            if self._link.is_symlink():  # an earlier release may just have saved a file there
                self._link.unlink()
            self._link.symlink_to(path.relative_to(self._root))

    def _mark(self, text: str) -> None:
        self._marker.touch(0o600)
        os.utime(self._marker, (0, 0))  # its owner may do this even if the write is refused
        self._marker.write_text(text)
        # Each kind is counted apart, so that busy scripts cost no terminal its conversation.
        alike = (
            path for path in self._markers.iterdir() if bool(path.stat().st_size) == bool(text)
        )
        for path in _latest_first(alike)[MOST_KEPT:]:
            path.unlink(missing_ok=True)

    def _stored(self) -> list[Path]:
        paths = self._folder.glob("*.json")
        return _latest_first(path for path in paths if _ID.fullmatch(path.stem) and path.is_file())

    def _path(self, id: str) -> Path:
        return self._folder / f"{id}.json"

    def _existing(self, id: str) -> Path:
        if not (_ID.fullmatch(id) and self._path(id).is_file()):
            raise CommandError(f"There is no conversation {id!r} in rillet history.")
        return self._path(id)

    def _load(self, id: str) -> Json:
        path = str(self._existing(id))
        self.id, self._known = id, read_bytes(path)
        return _parse(self._known, path)


def open_history() -> History:
    import platformdirs  # here, as some commands have no use for it

    try:
        return History(platformdirs.user_data_path("rillet", appauthor=False))
    except RuntimeError:
        raise CommandError("The history needs a folder. Set HOME.", ExitCode.FAILED) from None


def _this_terminal() -> object:
    """A terminal is a session, which its pipelines, scripts and substitutions are all part of.

    So is a tmux pane, and a job that has no terminal. A tty's name and a process id are used
    again, but not together with the start time of the session's leader.
    """
    if sys.platform == "win32":
        import ctypes

        return ctypes.windll.kernel32.GetConsoleWindow()
    session = os.getsid(0)
    with suppress(OSError):
        return session, _parent_and_start(session)[1]
    # The leader has ended or is hidden, so the oldest ancestor in the session stands in for it.
    oldest, process = None, os.getpid()
    with suppress(OSError):
        while process and os.getsid(process) == session:
            parent, start = _parent_and_start(process)
            oldest, process = (process, start), parent
    return session, oldest


def _parent_and_start(process: int) -> tuple[int, str]:
    if sys.platform == "linux":  # in ticks since boot, which setting the clock does not change
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return int(fields[1]), f"{boot} {int(fields[19])}"
    import subprocess

    command = ["/bin/ps", "-o", "ppid=", "-o", "lstart=", "-p", str(process)]
    if not (said := subprocess.run(command, capture_output=True, env={}).stdout.split()):
        raise ProcessLookupError
    return int(said[0]), str(said[1:])


def _parse(data: bytes, name: str) -> Json:
    body = checked_request(parse_object(data, name), name)
    if body and not body.keys() & _USUAL_FIELDS:  # some other file, which a save would ruin
        raise CommandError(f'{name} is not a conversation: it has no "messages".')
    return body


def _encode(body: Json) -> bytes:
    return (json_text(body, indent=2) + "\n").encode()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _new_id() -> str:
    return os.urandom(4).hex()


def _holds(path: Path, data: bytes) -> bool:
    may_hold = os.access(path, os.R_OK) and path.stat().st_size == len(data)
    return may_hold and path.read_bytes() == data


def _latest_first(paths: Iterable[Path]) -> list[Path]:
    """Dates from before the clock was set back are moved, or each new file would be the oldest."""
    found, now = sorted(paths, key=os.path.getmtime, reverse=True), time.time()
    for rank, path in enumerate(found):
        if path.stat().st_mtime > now + 60:
            os.utime(path, (now - 60 - rank,) * 2)
    return sorted(found, key=os.path.getmtime, reverse=True)


def _save(data: bytes, path: Path, known: bytes, beside: Path) -> Path:
    """Returns where `data` is: at `path`, or `beside` if that no longer holds what is `known`."""
    _create(beside, data)
    with suppress(OSError):  # a new file stays private to its owner
        shutil.copymode(path, beside)
    return beside if path.exists() and not _holds(path, known) else beside.replace(path)


def _create(path: Path, data: bytes) -> None:
    """A new file that only its owner can read. It gets its name only once it is whole."""
    with suppress(AttributeError, OSError):  # Linux can make a file that has no name at all
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
        with open(descriptor, "wb") as file:
            _write(file, data)
            # Python follows this link only if it is given a directory descriptor, even unused.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        return
    descriptor, draft = tempfile.mkstemp(".draft", ".", path.parent)
    try:
        with open(descriptor, "wb") as file:
            _write(file, data)
        os.rename(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _write(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out. A lock that cannot be had is no reason to lose an answer."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_SECONDS
            stack.callback(os.close, descriptor)
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
