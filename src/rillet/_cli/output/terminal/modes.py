"""The terminal's input modes, which must be put back whenever the shell gets it."""

import os
import signal
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TextIO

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
