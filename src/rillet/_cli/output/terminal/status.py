"""The sign of life: one line that says what is being waited for."""

import math
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ..display import PAUSED, Display, write_stderr
from ..sanitize import one_line
from .rows import DIM, YELLOW, Row, chop, painted
from .screen import size_of

TICK_SECONDS = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_STALL_SECONDS = 1.5


class Status(NamedTuple):
    label: str | None
    """`None` while text is arriving, which is sign enough until it stalls."""
    since: float
    countdown: float = 0.0

    def rows(self, width: int, paused: bool) -> list[Row]:
        if paused:
            return chop([(PAUSED, YELLOW)], width)[:1]
        now = time.monotonic()
        elapsed = now - self.since
        if self.label is None and elapsed < _STALL_SECONDS:
            return []
        if elapsed < self.countdown:
            line = f"{self.label} in {math.ceil(self.countdown - elapsed)} s"
        else:
            waited = int(elapsed - self.countdown)
            line = one_line(self.label or "waiting") + (f" ({waited} s)" if waited else "")
        spinner = _SPINNER[int(now / TICK_SECONDS) % len(_SPINNER)]
        return chop([(f"{spinner} {line}", DIM)], width)[:1]


class StatusDisplay(Display):
    """Plain output, and the status on stderr whenever it cannot get in that output's way."""

    def __init__(self) -> None:
        super().__init__()
        self._status = Status(None, time.monotonic())
        self._paused = self._drawn = False
        self._lock = threading.RLock()
        self._over = threading.Event()
        threading.Thread(target=self._tick, name="rillet-status", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._over.set()
            self._erase()
        super().__exit__()

    def text(self, piece: str) -> None:
        self.status(None if sys.stdout.isatty() else "receiving")
        super().text(piece)

    def status(self, label: str | None, countdown: float = 0.0) -> None:
        self._status = Status(label, time.monotonic(), countdown)

    def show_paused(self, paused: bool) -> None:
        with self._lock:
            self._paused = paused
            if not self._has_room:
                super().show_paused(paused)

    @property
    def _has_room(self) -> bool:
        if sys.stdout.isatty():
            return not self._mid_line
        # Once a pipe has had some of the answer, its reader may be writing to the terminal too.
        return self._to_file or not self._ending

    def _tick(self) -> None:
        with suppress(OSError):
            while not self._over.wait(TICK_SECONDS):
                with self._lock:
                    rows = self._status.rows(size_of(sys.stderr).columns - 1, self._paused)
                    if rows and self._has_room and not self._over.is_set():
                        self._drawn = True
                        write_stderr(f"\r{painted(rows[0])}\x1b[K\r")
                    else:
                        self._erase()

    def _erase(self) -> None:
        if self._drawn:
            write_stderr("\r\x1b[K")
            self._drawn = False

    def _write(self, text: str) -> None:
        with self._lock:
            if not self._to_file:
                self._erase()
            super()._write(text)

    def _write_note(self, text: str) -> None:
        with self._lock:
            self._erase()
            super()._write_note(text)
