"""What a sync and an async run can say and do without waiting."""

from .._json import Json
from .._types.message import Usage, total_usage
from .loop import ToolLoop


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
