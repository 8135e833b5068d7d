"""Signals as exceptions, so that the terminal is restored and the conversation saved."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_GRACE_SECONDS = 1.0
_WAKE_SECONDS = 0.05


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


@contextmanager
def waking_on_signals() -> Iterator[None]:
    """Within the block, a signal is acted on even if the server stays silent.

    Python runs a handler only when the main thread is awake. A signal that arrives just before a
    blocking read would wait for that read to end, so a second, harmless one is sent after it.
    """
    if os.name != "posix":
        yield
        return
    arrivals, writer = os.pipe()
    os.set_blocking(writer, False)
    main_thread = threading.get_ident()

    def wake() -> None:
        with open(arrivals, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                if number[0] != signal.SIGURG:
                    time.sleep(_WAKE_SECONDS)
                    signal.pthread_kill(main_thread, signal.SIGURG)

    signal.signal(signal.SIGURG, lambda *_: None)
    threading.Thread(target=wake, name="rillet-signals", daemon=True).start()
    before = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.close(writer)


def die_of_interrupt() -> None:
    """A shell ends its loop only if the program died of the signal, not for an exit code of 130."""
    if os.name == "posix":
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _handle(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
        signal.signal(number, handler)
