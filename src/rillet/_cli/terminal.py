"""Drawing on a terminal: rows of styled text, the screen, the status line and the keyboard."""

import math
import os
import re
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import accumulate
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from .display import PAUSED, Display, one_line, write_stderr

COLOURED = not os.environ.get("NO_COLOR")
TICK_SECONDS = 0.1
_STALL_SECONDS = 1.5
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_CONSOLE = Console()  # it only looks up the names of styles

_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h", "\x1b[?2026l"  # for terminals that can show it at once
_CLIP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_ERASE_RIGHT = "\x1b[K"
# From the second column: tmux takes an erase from the screen's corner for `clear`, and copies
# what it erases into the scrollback.
_ERASE_BELOW = "\r \x1b[J\r"

# Chinese and Japanese have no spaces: a row may end after any character, but for punctuation.
# rich's own wrapping would take a whole sentence of theirs for one word.
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_OPENING, _CLOSING = "（「『《【", "，。、；：！？）」』》】"
_WORD = re.compile(
    rf"((?:[{_OPENING}]*(?:[{_IDEOGRAPH}][,.;:!?)]*|[^ {_IDEOGRAPH}{_OPENING}{_CLOSING}]+)"
    rf"|[{_OPENING}]+)?[{_CLOSING}]*)( *)"
)


def widest_word(text: Text) -> int:
    return max(cell_len(word) for word, _ in _WORD.findall(text.plain))


def wrap(text: Text, width: int) -> list[Text]:
    """Rows broken between words. Only the last keeps the spaces at its end, since it may go on."""
    if text.cell_len <= width:
        return [text]
    breaks, used = [], 0
    for found in _WORD.finditer(text.plain):
        word, spaces = found.groups()
        size = cell_len(word)
        if used and word and used + size > width:
            breaks.append(found.start())
            used = 0
        if size > width:
            *full, last = chop_cells(word, width)
            breaks += [found.start() + end for end in accumulate(map(len, full))]
            size = cell_len(last)
        used += size + len(spaces)
    rows = list(text.divide(breaks))
    for row in rows[:-1]:
        row.rstrip()
    return rows


def _chop(row: Text, width: int) -> list[Text]:
    """Rows filled to the last cell, as the terminal itself would break them."""
    return list(row.divide(accumulate(map(len, chop_cells(row.plain, width)[:-1]))))


def _painted(row: Text) -> str:
    segments = row.render(_CONSOLE) if COLOURED else Segment.remove_color(row.render(_CONSOLE))
    return "".join(style.render(text) if style else text for text, style, _ in segments)


def width_of(terminal: TextIO) -> int:
    """The last column is left empty: terminals differ on where a full row leaves the cursor."""
    return _size_of(terminal).columns - 1


def _size_of(terminal: TextIO) -> os.terminal_size:
    """A terminal that does not know its size says zero."""
    columns, lines = os.get_terminal_size(terminal.fileno())
    return os.terminal_size((max(columns or 80, 4), max(lines or 24, 2)))


class Screen:
    """Stdout, as settled rows, written once, above a few live ones that are redrawn in place.

    Between frames the cursor rests, hidden, at the start of the live rows. It stays with them when
    the terminal is resized and rewraps its lines, so a frame never has to count its way back up.
    """

    def __init__(self) -> None:
        self._size = _size_of(sys.stdout)
        self._live: list[Text] = []

    def draw(self, settled: list[Text], live: list[Text]) -> None:
        size = _size_of(sys.stdout)
        # A row that has scrolled off could not be redrawn, and would be doubled.
        live = [part for row in live[-size.lines :] for part in _chop(row, size.columns - 1)]
        live = live[1 - size.lines :]
        if not settled and live == self._live and size == self._size:
            return
        frame = [_BEGIN_FRAME, _HIDE_CURSOR, "\r" if size == self._size else _ERASE_BELOW]
        for row in settled:
            fits = row.cell_len < size.columns
            frame += [_painted(row), _ERASE_RIGHT] if fits else [_ERASE_BELOW, _painted(row)]
            frame.append("\r\n")
        shown = self._live if size == self._size and not settled else []
        # Clipped, in case the terminal makes an emoji wider than we do.
        frame.append(_CLIP)
        for number, row in enumerate(live):
            if shown[number : number + 1] != [row]:
                frame += [_painted(row), _ERASE_RIGHT]
            frame.append("\r\n")
        frame += [_ERASE_BELOW, f"\x1b[{len(live)}A" if live else "", _WRAP, _END_FRAME]
        self._live, self._size = live, size
        print("".join(frame), end="", flush=True)

    def release(self) -> None:
        """Erase the live rows and give the cursor back. Drawing may go on later."""
        self._live = []
        with suppress(OSError):  # the terminal may have gone
            print(_ERASE_BELOW + _SHOW_CURSOR, end="", flush=True)


def status_rows(display: Display, width: int) -> list[Text]:
    """The row, if there is one, that says what is being waited for."""
    if display.paused:
        return _chop(Text.styled(PAUSED, "yellow"), width)[:1]
    label, since, countdown = display.awaited
    now = time.monotonic()
    elapsed = now - since
    if label is None and elapsed < _STALL_SECONDS:
        return []
    if elapsed < countdown:
        line = f"{label} in {math.ceil(countdown - elapsed)} s"
    else:
        waited = int(elapsed - countdown)
        line = one_line(label or "waiting") + (f" ({waited} s)" if waited else "")
    spinner = _SPINNER[int(now / TICK_SECONDS) % len(_SPINNER)]
    return _chop(Text.styled(f"{spinner} {line}", "dim"), width)[:1]


class StatusDisplay(Display):
    """Plain output, and the status on stderr whenever it cannot get in that output's way."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn = False
        self._lock = threading.RLock()
        self._over = threading.Event()
        threading.Thread(target=self._tick, name="rillet-status", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._over.set()
            self._erase()
        super().__exit__()

    def _has_status_line(self) -> bool:
        if self._to_terminal:
            return not self._mid_line
        # Once a pipe has had some of the answer, its reader may be writing to the terminal too.
        return self._to_file or not self._ending

    def _tick(self) -> None:
        with suppress(OSError):
            while not self._over.wait(TICK_SECONDS):
                with self._lock:
                    rows = status_rows(self, width_of(sys.stderr))
                    if rows and self._has_status_line() and not self._over.is_set():
                        self._drawn = True
                        write_stderr(f"\r{_painted(rows[0])}{_ERASE_RIGHT}\r")
                    else:
                        self._erase()

    def _erase(self) -> None:
        if self._drawn:
            write_stderr(f"\r{_ERASE_RIGHT}")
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


@contextmanager
def borrowed(take: Callable[[], None], give_back: Callable[[], None]) -> Iterator[None]:
    """Something of the terminal's is taken for the block, and given back while Ctrl-Z stops it."""

    def suspend(number: int, _: object) -> None:
        try:
            give_back()
            signal.signal(number, outer)
            signal.raise_signal(number)
        finally:
            signal.signal(number, suspend)
            take()

    take()
    outer = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, outer)
        give_back()


def silent_keys(terminal: TextIO) -> AbstractContextManager[None]:
    """Keys can be read one by one, and are not echoed, which would move the cursor."""
    before, silent = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    silent[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
    silent[tty.LFLAG] |= termios.NOFLSH  # or Ctrl-C would discard half of a frame
    silent[tty.CC][termios.VMIN], silent[tty.CC][termios.VTIME] = 1, 0

    def restore() -> None:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(terminal, termios.TCSANOW, before)

    return borrowed(lambda: termios.tcsetattr(terminal, termios.TCSANOW, silent), restore)
