"""What a sync and an async stream can say without waiting."""

from typing import Generic, TypeVar

from .._types.http import Response
from .._types.message import Message
from .state import StreamState

T = TypeVar("T")


class BaseStream(Generic[T]):
    def __init__(self, state: StreamState[T]) -> None:
        self._state = state

    @property
    def snapshot(self) -> Message:
        """The message as far as it has been read."""
        return self._state.inbox.snapshot()

    @property
    def current_message_snapshot(self) -> Message:
        """The official SDK's spelling."""
        return self.snapshot

    @property
    def response(self) -> Response | None:
        """The latest response's status and headers."""
        return self._state.inbox.response

    @property
    def request_id(self) -> str | None:
        return self._state.inbox.headers.request_id

    @property
    def paused(self) -> bool:
        return self._state.paused
