"""An answer as rendered Markdown, with its notes and its status.

One thread does all the laying out and drawing. Ctrl-C strikes another, so it cannot leave half a
frame; and a burst of deltas costs one frame, while the last of them still waits for no other.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Self

from ..display import Bookmark, Display, Tone
from ..sanitize import ControlFilter, strip_controls
from ..terminal.modes import around_suspension, silent_keys
from ..terminal.rows import DIM, YELLOW, trimmed, wrap
from ..terminal.screen import Screen
from ..terminal.status import TICK_SECONDS, Status
from .layout import MarkdownLayout

_FRAME_SECONDS = 1 / 60
_TONES = {"quiet": DIM, "warning": YELLOW}


class MarkdownDisplay(Display):
    def __init__(self) -> None:
        super().__init__()
        self._controls = ControlFilter()
        self._screen = Screen(sys.stdout)
        self._markdown = MarkdownLayout(self._screen.width)
        self._status = Status(None, time.monotonic())
        self._paused = self._over = False
        self._changes: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._drawing = threading.Lock()
        self._failure: Exception | None = None
        self._painter = threading.Thread(target=self._paint, name="rillet-markdown", daemon=True)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(silent_keys(sys.stdout))
        self._cleanup.callback(self._let_go)
        self._cleanup.enter_context(around_suspension(self._let_go, self._drawing.release))
        self._painter.start()
        return self

    def __exit__(self, raised: object = None, *_: object) -> None:
        with self._cleanup:
            self.end_text()
            self._changes.put(self._finish)
            self._painter.join()
        if self._failure and not raised:
            raise self._failure

    def text(self, piece: str) -> None:
        if self._failure:
            raise self._failure
        self.status(None)
        safe = self._controls.feed(piece)
        self._changes.put(lambda: self._markdown.feed(safe))

    def end_text(self) -> None:
        rest = self._controls.flush()
        self._changes.put(lambda: self._markdown.feed(rest))
        self._changes.put(self._markdown.end)

    def end_paragraph(self) -> None:
        self.end_text()

    def restart(self, bookmark: Bookmark, label: str) -> None:
        self.end_text()
        self._add_note(f"── {label} ──", "warning")
        if not self._is_same_file:
            super().note(label)

    def note(self, line: str, tone: Tone = "quiet") -> None:
        if self._is_same_file:
            self._add_note(line, tone)
        else:
            super().note(line, tone)

    def status(self, label: str | None, countdown: float = 0.0) -> None:
        self._status = Status(label, time.monotonic(), countdown)

    def show_paused(self, paused: bool) -> None:
        self._paused = paused
        self.status(None)

    def _add_note(self, line: str, tone: Tone) -> None:
        row = [(strip_controls(line).expandtabs(4), _TONES[tone])]
        markdown = self._markdown
        self._changes.put(lambda: markdown.note(list(map(trimmed, wrap(row, markdown.width)))))

    def _finish(self) -> None:
        self._over = True

    def _let_go(self) -> None:
        """No frame is drawn from now until the lock is released."""
        self._drawing.acquire()
        with suppress(OSError):  # the terminal may have gone
            self._screen.release()

    def _paint(self) -> None:
        try:
            while not self._over:
                self._apply_changes()
                settled, live = self._markdown.take_settled(), self._markdown.draft()
                if not self._over:
                    live += self._status.rows(self._markdown.width, self._paused)
                with self._drawing:
                    self._screen.draw(settled, live)
                if self._changes.empty() and not self._over:
                    time.sleep(_FRAME_SECONDS)
        except Exception as error:
            self._failure = error

    def _apply_changes(self) -> None:
        """Wait a tick at most for the first, and take others for a frame's time at most."""
        with suppress(Empty):
            change = self._changes.get(timeout=TICK_SECONDS)
            self._markdown.width = self._screen.width
            deadline = time.monotonic() + _FRAME_SECONDS
            change()
            while time.monotonic() < deadline:
                self._changes.get_nowait()()
