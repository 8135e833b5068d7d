"""What a sync and an async run have in common."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .._json import Json
from .._types.message import Usage, total_usage
from .loop import ToolLoop

T = TypeVar("T")


class BaseRun:
    _loop: ToolLoop

    @property
    def messages(self) -> list[Json]:
        """The history, which the API accepts at every moment. Change it at a `turn_end`."""
        return self._loop.history.messages

    @messages.setter
    def messages(self, messages: list[Json]) -> None:
        self._loop.history.messages = list(messages)

    @property
    def params(self) -> Json:
        """The request's other keywords, `tools` included. Change them at a `turn_end`."""
        return self._loop.params

    @property
    def total_usage(self) -> Usage:
        """What every request so far has reported, summed."""
        return total_usage(self._loop.attempts)

    def stop(self) -> None:
        """End the run after this turn. Its calls are not run, unless they have already begun."""
        self._loop.stopped = True


def in_thread(function: Callable[[], T], *, daemon: bool) -> Future[T]:
    """An executor would queue a turn's calls, and keep the process alive for one that hangs."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(function())
        except StopIteration as error:  # an asyncio future cannot hold it, and would never end
            future.set_exception(RuntimeError(f"The function raised {error!r}."))
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[work], name="rillet-tool", daemon=daemon).start()
    return future
