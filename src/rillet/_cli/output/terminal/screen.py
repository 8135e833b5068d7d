"""Settled rows, written once, above a few live ones that are redrawn in place.

Between frames the cursor rests, hidden, at the start of the live rows. It stays with them when the
terminal is resized and rewraps its lines, so a frame never has to count its way back up.
"""

import os
from typing import TextIO

from .rows import Row, chop, painted, width_of

_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h", "\x1b[?2026l"  # for terminals that can show it at once
_CLIP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_ERASE_RIGHT = "\x1b[K"
# From the second column: tmux takes an erase from the screen's corner for `clear`, and copies
# what it erases into the scrollback.
_ERASE_BELOW = "\r \x1b[J\r"


def size_of(file: TextIO) -> os.terminal_size:
    """A terminal that does not know its size says zero."""
    columns, lines = os.get_terminal_size(file.fileno())
    return os.terminal_size((max(columns or 80, 4), max(lines or 24, 2)))


class Screen:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._size = size_of(file)
        self._live: list[Row] = []

    @property
    def width(self) -> int:
        """The last column is left empty: terminals differ on where a full row leaves the cursor."""
        return size_of(self._file).columns - 1

    def draw(self, settled: list[Row], live: list[Row]) -> None:
        size = size_of(self._file)
        # A row that has scrolled off could not be redrawn, and would be doubled.
        live = [part for row in live[-size.lines :] for part in chop(row, size.columns - 1)]
        live = live[1 - size.lines :]
        if not settled and live == self._live and size == self._size:
            return
        frame = [_BEGIN_FRAME, _HIDE_CURSOR, "\r" if size == self._size else _ERASE_BELOW]
        for row in settled:
            fits = width_of(row) < size.columns
            frame += [painted(row), _ERASE_RIGHT] if fits else [_ERASE_BELOW, painted(row)]
            frame.append("\r\n")
        shown = self._live if size == self._size and not settled else []
        # Clipped, in case the terminal makes an emoji wider than we do.
        frame.append(_CLIP)
        for number, row in enumerate(live):
            if shown[number : number + 1] != [row]:
                frame += [painted(row), _ERASE_RIGHT]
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
