"""Signals as exceptions, so that the terminal is restored and the conversation saved."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

_GRACE_SECONDS = 1.0


def exit_when_terminated() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):
            _handle(number, lambda number, _: sys.exit(128 + number))


def interrupt_once() -> None:
    """The next Ctrl-C interrupts. Those right after it do not, as they would cut short the save."""
    latest = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal latest
        if time.monotonic() - latest > _GRACE_SECONDS:
            latest = time.monotonic()
            raise KeyboardInterrupt

    _handle(signal.SIGINT, interrupt)


def die_of_interrupt() -> None:
    """A shell ends its loop only if the program died of the signal, not for an exit code of 130."""
    if os.name == "posix":
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _handle(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
        signal.signal(number, handler)
