"""Ending a task's wait, at a deadline or on demand, without ending the task.

It does what `asyncio.timeout` does, but keeps one timer across reads instead of one for each.
"""

import asyncio
import math
import time

# The HTTP library cancels the task too, for timers of its own, and swallows a cancellation of
# ours that comes in the same moment. So ours is repeated until the wait is over.
_REPEAT_SECONDS = 0.1


class TaskDeadline:
    def __init__(self) -> None:
        self.task: asyncio.Task[object] | None = None
        """The task that is waiting."""
        self._deadline = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._cancellations = 0
        self._earlier_cancellations = 0

    def set(self, task: "asyncio.Task[object]", deadline: float) -> None:
        self.task, self._deadline = task, deadline
        self._earlier_cancellations = task.cancelling()
        if deadline < self._timer_due:
            self._start_timer(task)

    def _start_timer(self, task: "asyncio.Task[object]") -> None:
        self.stop_timer()
        self._timer_due = self._deadline
        self._timer = task.get_loop().call_later(self._deadline - time.monotonic(), self._check)

    def _check(self) -> None:
        self.stop_timer()
        if self.task is None or self._deadline == math.inf:
            return
        if time.monotonic() >= self._deadline:
            self.cancel_wait()
        else:
            self._start_timer(self.task)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = None, math.inf

    def cancel_wait(self) -> None:
        if self.task:
            self._cancellations += 1
            self.task.cancel()
            self._deadline = time.monotonic() + _REPEAT_SECONDS
            self._start_timer(self.task)

    def clear(self) -> bool:
        """The wait is over. Returns whether this deadline, and nothing else, has cancelled it."""
        task, self.task = self.task, None
        if not self._cancellations or task is None:
            return False
        for _ in range(self._cancellations):
            task.uncancel()
        self._cancellations = 0
        return task.cancelling() <= self._earlier_cancellations
