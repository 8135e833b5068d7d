"""The real command on a pseudo-terminal."""

import os
import pty
import re
import resource
import subprocess
import sys
import termios
from contextlib import suppress

from ..fingerprint import fingerprint
from ..job import DUMMY_KEY, Figures, Order

_ROWS, _COLUMNS = 24, 80


def run_command(url: str, order: Order) -> Figures:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (_ROWS, _COLUMNS))
    command = subprocess.Popen(
        [sys.executable, "-m", "rillet", order.prompt, "--base-url", url],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"ANTHROPIC_API_KEY": DUMMY_KEY, "TERM": "xterm-256color"},
    )
    os.close(theirs)
    output = bytearray()
    with suppress(OSError):  # how Linux says that the other side has closed
        while data := os.read(ours, 1 << 16):
            output += data
    os.close(ours)
    if command.wait():
        raise SystemExit(f"The command failed: {output[-1000:].decode(errors='replace')}")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "cpu": usage.ru_utime + usage.ru_stime,
        "peak": usage.ru_maxrss * 1024,
        "answers": [{"headings": fingerprint(_headings_on_screen(bytes(output)))}],
    }


def _headings_on_screen(output: bytes) -> list[str]:
    """The lines that name a section, once every redraw has been played."""
    import pyte

    screen = pyte.HistoryScreen(_COLUMNS, _ROWS, history=sys.maxsize)
    pyte.ByteStream(screen).feed(output)
    scrolled = ["".join(line[x].data for x in range(_COLUMNS)) for line in screen.history.top]
    return re.findall(r"Section\d+", "\n".join([*scrolled, *screen.display]))
