"""Where an answer goes: its text to stdout, and all else to stderr, made safe for a terminal."""

import json
import os
import re
import stat
import sys
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from .errors import CommandError, ExitCode

# Each part is bounded, so that a sequence which never ends cannot swallow the text after it.
_CSI = r"(?:\x1b\[|\x9b)[0-?]{0,64}[ -/]{0,4}"
_STRING = r"(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]{0,512}"
_ESCAPE = r"\x1b[ -/]{0,4}"
# C0 but for tab and line feed, DEL, C1, and the overrides that reorder what is displayed.
_CHARACTER = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"

_ANY_CHARACTER = re.compile(_CHARACTER)
_CONTROL = re.compile(rf"{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\|\x9c)|{_ESCAPE}[0-~]|{_CHARACTER}")
_UNFINISHED = re.compile(rf"(?:{_CSI}|{_STRING}\x1b?|{_ESCAPE})\Z")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Tone = Literal["quiet", "warning"]
PAUSED = "paused; Space goes on"


def strip_controls(text: str) -> str:
    return _CONTROL.sub("", text) if _ANY_CHARACTER.search(text) else text


def one_line(text: object, limit: int = 2000) -> str:
    """For a name or a message, which must not pass for several lines of ours."""
    whole = str(text)
    line = " ".join(strip_controls(whole[: limit * 4]).split())
    return line[:limit] + "..." if len(line) > limit or len(whole) > limit * 4 else line


def json_text(value: object, indent: int | None = None) -> str:
    """JSON that loses nothing, with an escape for each character that is unsafe to print."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    for unsafe in (_ANY_CHARACTER, _SURROGATE):
        text = unsafe.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text


class ControlFilter:
    """`strip_controls` for text that arrives in pieces, which may split a sequence."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        unfinished = _UNFINISHED.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return strip_controls(text[:end])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return strip_controls(held)


def say(sentence: str) -> None:
    """The command's own word, outside an answer."""
    write_stderr(f"rillet: {one_line(sentence)}\n")


def write_stderr(text: str) -> None:
    with suppress(OSError):  # nobody reading the notes is no reason to lose the answer
        sys.stderr.write(text)
        sys.stderr.flush()


class Bookmark(NamedTuple):
    """Where some text began, so that a file can be cut back to there."""

    file_size: int
    writes: int
    ending: str
    parted: bool


class Display:
    """For pipes and files: plain text, with nothing that moves."""

    def __init__(self) -> None:
        self._to_file = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        self._to_terminal = sys.stdout.isatty()
        self.can_restart = self._to_file or self._to_terminal
        """Whether text can be taken back. A pipe's reader may already have acted on it."""
        self._writes: list[tuple[str, bool]] = []
        """For a file: each piece that went into it, and whether that was a note."""
        self._controls = ControlFilter()
        self._ending = ""  # the last two characters on stdout
        self._parted = False
        self._mid_line = False
        self._is_same_file = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        self._shares_output = self._is_same_file or sys.stderr.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_text()

    def text(self, piece: str) -> None:
        if self._parted and self._ending:
            self._write("\n" * (2 - len(self._ending) + len(self._ending.rstrip("\n"))))
        self._parted = False
        self._write(self._controls.feed(piece) if self._to_terminal else piece)

    def end_text(self) -> None:
        """The message is over. The text of another begins after a blank line."""
        self._write(self._controls.flush())
        if self._ending[-1:] not in ("", "\n"):
            self._write("\n")
        self._parted = True

    def end_paragraph(self) -> None:
        """Something other than text comes next. Exact text has no mark for that."""

    def bookmark(self) -> Bookmark:
        size = os.fstat(sys.stdout.fileno()).st_size
        return Bookmark(size, len(self._writes), self._ending, self._parted)

    def restart(self, bookmark: Bookmark, label: str) -> None:
        """Take back the text since `bookmark`. A person is told, and a file is cut back."""
        if self._to_file:
            self._truncate(bookmark)
        else:
            self.end_text()
        self.note(label, "warning")

    def _truncate(self, bookmark: Bookmark) -> None:
        descriptor, since = sys.stdout.fileno(), self._writes[bookmark.writes :]
        ours = sum(len(text.encode(errors="replace")) for text, _ in since)
        if os.fstat(descriptor).st_size != bookmark.file_size + ours:
            raise CommandError(
                "The answer had to start again, but the output file also holds another program's "
                "writing, so it cannot be cut back. Ask again with --hold all.",
                ExitCode.FAILED,
            )
        os.ftruncate(descriptor, bookmark.file_size)
        os.lseek(descriptor, bookmark.file_size, os.SEEK_SET)
        del self._writes[bookmark.writes :]
        self._ending, self._parted = bookmark.ending, bookmark.parted
        self._mid_line = self._ending[-1:] not in ("", "\n")
        for text, is_note in since:
            if is_note:
                self._write_note(text.strip("\n"))

    def json(self, value: object, *, spread: bool = False) -> None:
        """One line, or with `spread` several where a person is reading."""
        self._write(json_text(value, 2 if spread and self._to_terminal else None) + "\n")

    def note(self, line: str, tone: Tone = "quiet") -> None:
        self._write_note(strip_controls(line))

    def warn(self, sentence: str) -> None:
        self.note(one_line(sentence), "warning")

    def status(self, label: str | None, countdown: float = 0.0) -> None:
        """What is being waited for, if anything."""

    def show_paused(self, paused: bool) -> None:
        if paused:
            self.note(PAUSED)

    def _write(self, text: str) -> None:
        if text:
            self._ending = (self._ending + text[-2:])[-2:]
            self._mid_line = not text.endswith("\n")
            sys.stdout.write(text)
            sys.stdout.flush()
            if self._to_file:
                self._writes.append((text, False))

    def _write_note(self, text: str) -> None:
        fresh_line = "\n" if self._mid_line and self._shares_output else ""
        self._mid_line = False
        write_stderr(line := f"{fresh_line}{text}\n")
        if self._to_file and self._is_same_file:
            self._writes.append((line, True))
