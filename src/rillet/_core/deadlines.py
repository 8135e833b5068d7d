"""The time limits of one call: `read`, `progress`, `total`, and the short waits at a body's end."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Literal

from .._options import Timeouts
from .transport_failure import TransportFailure

# After a stop reason alone: long enough for a late usage report.
_GRACE_SECONDS = 1.0
# After `message_stop`: long enough for the last chunk, so that the connection can be reused.
_LINGER_SECONDS = 0.05
# The status already says what is wrong, so its explanation is not worth a long wait.
_ERROR_BODY_SECONDS = 2.0


class Stage(Enum):
    """Where a body has got to, which decides how long the rest is worth waiting for."""

    STREAMING = auto()
    STOPPING = auto()
    ENDED = auto()
    DOCUMENT = auto()
    ERROR_BODY = auto()
    ENOUGH = auto()


class Deadlines:
    """Only time spent reading counts toward `read` and `progress`, so a reader may be slow."""

    def __init__(self, timeouts: Timeouts, now: Callable[[], float]) -> None:
        self.total = now() + (timeouts.total or math.inf)
        self.stage = Stage.DOCUMENT
        self.read_began = 0.0
        self._now = now
        self._read_timeout = timeouts.read or math.inf
        self._progress_timeout = timeouts.progress or math.inf
        self._stage_timeout = math.inf
        self._idle_left = math.inf  # how much longer the body may go without progress

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self._idle_left = self._stage_timeout = {
            Stage.STREAMING: self._progress_timeout,
            Stage.STOPPING: _GRACE_SECONDS,
            Stage.ENDED: _LINGER_SECONDS,
            Stage.DOCUMENT: math.inf,
            Stage.ERROR_BODY: _ERROR_BODY_SECONDS,
            Stage.ENOUGH: 0.0,
        }[stage]

    def begin_read(self) -> float:
        """The time at which a read that begins now is given up."""
        self.read_began = now = self._now()
        idle, read = self._idle_left, self._read_timeout
        end = now + (idle if idle < read else read)
        return end if end < self.total else self.total

    def end_read(self, progress: Stage | None) -> None:
        """Raises if no time is left for another read.

        `progress` is the stage that the chunk reached, or `None` if it added nothing.
        """
        if progress is self.stage:
            self._idle_left = self._stage_timeout
        elif progress is None:
            self._idle_left -= self._now() - self.read_began
        else:
            self.enter(progress)
        if self._idle_left <= 0 or (self.total != math.inf and self._now() >= self.total):
            raise TransportFailure("deadline")

    def exceeded(self) -> Literal["read", "progress", "total"]:
        """The limit that has run out."""
        if self._now() >= self.total:
            return "total"
        return "read" if self._read_timeout <= self._idle_left else "progress"
