"""Where an answer goes: its text to stdout, and all else to stderr."""

import os
import sys
from contextlib import suppress
from typing import Literal, Self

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


class Display:
    """For pipes and files: what is written stays, and nothing moves."""

    def __init__(self) -> None:
        self.marks_restarts = sys.stdout.isatty()
        """Whether a person is reading, who can be told that text has been taken back."""
        self._filter = ControlFilter() if sys.stdout.isatty() else None
        self._ending = ""  # the last two characters on stdout
        self._parted = False
        self._mid_line = False
        self._shares_output = sys.stderr.isatty() or os.path.sameopenfile(
            sys.stdout.fileno(), sys.stderr.fileno()
        )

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

    def mark_restart(self, label: str) -> None:
        self.end_text()
        self.note(label, "warning")

    def json(self, value: object, *, spread: bool = False) -> None:
        """One line, or with `spread` several where a person is reading."""
        self._write(json_text(value, 2 if spread and sys.stdout.isatty() else None) + "\n")

    def note(self, line: str, tone: Tone = "quiet") -> None:
        self._write_note(strip_controls(line))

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

    def _write_note(self, text: str) -> None:
        fresh_line = "\n" * (self._mid_line and self._shares_output)
        self._mid_line = False
        write_stderr(f"{fresh_line}{text}\n")
