"""Drawing on a terminal: styled rows, the screen, the status line and the keyboard's modes."""

import math
import os
import re
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from types import FrameType
from typing import TextIO

from rich.cells import cell_len, chop_cells

from .display import PAUSED, Display, one_line, write_stderr

# A style is a run of SGR parameters, so styles combine by `+`. The colours are the terminal's
# own, which its owner has chosen to be legible on its background.
BOLD, DIM, ITALIC, UNDERLINE, STRUCK = "1;", "2;", "3;", "4;", "9;"
COLOURED = not os.environ.get("NO_COLOR")
RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = (f"{n};" if COLOURED else "" for n in range(31, 37))

Span = tuple[str, str]
"""Text and its style."""
Row = list[Span]

# Chinese and Japanese have no spaces: a row may end after any character, but for punctuation.
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_OPENING, _CLOSING = "（「『《【", "，。、；：！？）」』》】"
_WORD = re.compile(
    rf"((?:[{_OPENING}]*(?:[{_IDEOGRAPH}][,.;:!?)]*|[^ {_IDEOGRAPH}{_OPENING}{_CLOSING}]+)"
    rf"|[{_OPENING}]+)?[{_CLOSING}]*)( *)"
)


def text_of(row: Row) -> str:
    return "".join(text for text, _ in row)


def width_of(row: Row) -> int:
    return cell_len(text_of(row))


def widest_word(row: Row) -> int:
    return max(cell_len(word) for word, _ in _WORD.findall(text_of(row)))


def _painted(row: Row) -> str:
    return "".join(f"\x1b[{style[:-1]}m{text}\x1b[0m" if style else text for text, style in row)


def trimmed(row: Row) -> Row:
    return _divide(row, [len(text_of(row).rstrip(" "))])[0]


def _chop(row: Row, width: int) -> list[Row]:
    """Rows filled to the last cell, as the terminal itself would break them."""
    return _divide(row, accumulate(map(len, chop_cells(text_of(row), width)[:-1])))


def wrap(row: Row, width: int) -> list[Row]:
    """Rows broken between words. The spaces at a break stay, past the width if need be."""
    text, breaks, used = text_of(row), [], 0
    if cell_len(text) <= width:
        return [row]
    for found in _WORD.finditer(text):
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
    return _divide(row, breaks)


def _divide(row: Row, offsets: Iterable[int]) -> list[Row]:
    rows: list[Row] = [[]]
    breaks, position = iter(offsets), 0
    due = next(breaks, None)
    for text, style in row:
        start = 0
        while due is not None and due < position + len(text):
            if piece := text[start : due - position]:
                rows[-1].append((piece, style))
            rows.append([])
            start, due = due - position, next(breaks, None)
        rows[-1].append((text[start:], style))
        position += len(text)
    return rows


_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h", "\x1b[?2026l"  # for terminals that can show it at once
_CLIP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_ERASE_RIGHT = "\x1b[K"
# From the second column: tmux takes an erase from the screen's corner for `clear`, and copies
# what it erases into the scrollback.
_ERASE_BELOW = "\r \x1b[J\r"


def _size_of(file: TextIO) -> os.terminal_size:
    """A terminal that does not know its size says zero."""
    columns, lines = os.get_terminal_size(file.fileno())
    return os.terminal_size((max(columns or 80, 4), max(lines or 24, 2)))


class Screen:
    """Settled rows, written once, above a few live ones that are redrawn in place.

    Between frames the cursor rests, hidden, at the start of the live rows. It stays with them when
    the terminal is resized and rewraps its lines, so a frame never has to count its way back up.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._size = _size_of(file)
        self._live: list[Row] = []

    @property
    def width(self) -> int:
        """The last column is left empty: terminals differ on where a full row leaves the cursor."""
        return _size_of(self._file).columns - 1

    def draw(self, settled: list[Row], live: list[Row]) -> None:
        size = _size_of(self._file)
        # A row that has scrolled off could not be redrawn, and would be doubled.
        live = [part for row in live[-size.lines :] for part in _chop(row, size.columns - 1)]
        live = live[1 - size.lines :]
        if not settled and live == self._live and size == self._size:
            return
        frame = [_BEGIN_FRAME, _HIDE_CURSOR, "\r" if size == self._size else _ERASE_BELOW]
        for row in settled:
            fits = width_of(row) < size.columns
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
        self._write("".join(frame))

    def release(self) -> None:
        """Erase the live rows and give the cursor back. Drawing may go on later."""
        self._live = []
        self._write(_ERASE_BELOW + _SHOW_CURSOR)

    def _write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()


TICK_SECONDS = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_STALL_SECONDS = 1.5


class LiveDisplay(Display):
    """A display with a status line, which says what is being waited for."""

    def __init__(self) -> None:
        super().__init__()
        self._paused = False
        self.status(None)

    def status(self, label: str | None, countdown: float = 0.0) -> None:
        """`label` is `None` while text is arriving, which is sign enough until it stalls."""
        self._status = label, time.monotonic(), countdown

    def _status_rows(self, width: int) -> list[Row]:
        if self._paused:
            return _chop([(PAUSED, YELLOW)], width)[:1]
        label, since, countdown = self._status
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
        return _chop([(f"{spinner} {line}", DIM)], width)[:1]


class PlainDisplay(LiveDisplay):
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

    def text(self, piece: str) -> None:
        self.status(None if self._to_terminal else "receiving")
        super().text(piece)

    def show_paused(self, paused: bool) -> None:
        with self._lock:
            self._paused = paused
            if not self._has_room:
                super().show_paused(paused)

    @property
    def _has_room(self) -> bool:
        if self._to_terminal:
            return not self._mid_line
        # Once a pipe has had some of the answer, its reader may be writing to the terminal too.
        return self._to_file or not self._ending

    def _tick(self) -> None:
        with suppress(OSError):
            while not self._over.wait(TICK_SECONDS):
                with self._lock:
                    rows = self._status_rows(_size_of(sys.stderr).columns - 1)
                    if rows and self._has_room and not self._over.is_set():
                        self._drawn = True
                        write_stderr(f"\r{_painted(rows[0])}\x1b[K\r")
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


_LOCAL_FLAGS, _CHARACTERS = 3, 6


@contextmanager
def around_suspension(leave: Callable[[], None], come_back: Callable[[], None]) -> Iterator[None]:
    """Within the block, Ctrl-Z calls `leave` before the process stops, and `come_back` after."""

    def suspend(number: int, frame: FrameType | None) -> None:
        leave()
        try:
            if callable(outer):
                outer(number, frame)
            else:
                current = signal.signal(number, outer)
                os.kill(os.getpid(), number)
                signal.signal(number, current)
        finally:
            come_back()

    outer = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, outer)


@contextmanager
def silent_keys(terminal: TextIO) -> Iterator[None]:
    """Keys can be read one by one, and are not echoed, which would move the cursor."""
    before, silent = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    silent[_LOCAL_FLAGS] &= ~(termios.ECHO | termios.ICANON)
    silent[_LOCAL_FLAGS] |= termios.NOFLSH  # or Ctrl-C would discard half of a frame
    silent[_CHARACTERS][termios.VMIN], silent[_CHARACTERS][termios.VTIME] = 1, 0

    def silence() -> None:
        termios.tcsetattr(terminal, termios.TCSANOW, silent)

    def restore() -> None:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(terminal, termios.TCSANOW, before)

    try:
        silence()
        with around_suspension(restore, silence):
            yield
    finally:
        restore()
