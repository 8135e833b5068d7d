"""What a sync and an async stream can say without waiting."""

from typing import Generic, TypeVar

from .._types.http import Response
from .._types.message import Message
from .state import Session

T = TypeVar("T")


class BaseStream(Generic[T]):
    def __init__(self, session: Session[T]) -> None:
        self._session = session

    @property
    def snapshot(self) -> Message:
        """The message as far as it has been read."""
        return self._session.outbox.snapshot()

    @property
    def current_message_snapshot(self) -> Message:
        """The official SDK's spelling."""
        return self.snapshot

    @property
    def response(self) -> Response | None:
        """The latest response's status and headers."""
        return self._session.outbox.response

    @property
    def request_id(self) -> str | None:
        return self._session.outbox.headers.request_id

    @property
    def paused(self) -> bool:
        return self._session.paused
