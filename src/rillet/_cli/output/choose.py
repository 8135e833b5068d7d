"""Which display suits the streams that the command was given."""

import os
import sys
from typing import TextIO

from .display import Display


def open_display(markdown: bool = False) -> Display:
    if markdown and _is_terminal(sys.stdout):
        from .markdown.display import MarkdownDisplay

        return MarkdownDisplay()
    if _is_terminal(sys.stderr):
        from .terminal.status import StatusDisplay

        return StatusDisplay()
    return Display()


def _is_terminal(file: TextIO) -> bool:
    """Whether it is one that can move its cursor, and is not in use by another job."""
    if os.name != "posix" or not file.isatty() or os.environ.get("TERM") == "dumb":
        return False
    try:
        return os.tcgetpgrp(file.fileno()) == os.getpgrp()
    except OSError:  # not our controlling terminal, so no job control applies
        return True
