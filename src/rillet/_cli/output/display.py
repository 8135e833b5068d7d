"""Where an answer goes: its text to stdout, and all else to stderr."""

import os
import stat
import sys
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from ..errors import CommandError, ExitCode
from .sanitize import ControlFilter, json_text, one_line, strip_controls

Tone = Literal["quiet", "warning"]
PAUSED = "paused; Space goes on"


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
        self.can_restart = self._to_file or sys.stdout.isatty()
        """Whether text can be taken back. A pipe's reader may already have acted on it."""
        self._writes: list[tuple[str, bool]] = []
        """For a file: each piece that went into it, and whether that was a note."""
        self._filter = ControlFilter() if sys.stdout.isatty() else None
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
        self._write(self._filter.feed(piece) if self._filter else piece)

    def end_text(self) -> None:
        """The message is over. The text of another begins after a blank line."""
        if self._filter:
            self._write(self._filter.flush())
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
        self._write(json_text(value, 2 if spread and sys.stdout.isatty() else None) + "\n")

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
        fresh_line = "\n" * (self._mid_line and self._shares_output)
        self._mid_line = False
        write_stderr(line := f"{fresh_line}{text}\n")
        if self._to_file and self._is_same_file:
            self._writes.append((line, True))
