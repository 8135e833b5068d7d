"""Watching a call without changing it."""

from .._types.http import Request, Response
from .._types.message import Attempt
from .spec import CallSpec, Target


class Observer:
    """Override what you need. These run wherever the call's steps do, so they must not block."""

    wants_chunks = False

    def call_started(self, spec: CallSpec, target: Target) -> None: ...

    def attempt_started(self, spec: CallSpec, request: Request) -> None: ...

    def response_started(self, response: Response) -> None: ...

    def chunk(self, data: bytes) -> None:
        """Part of a response's body, in the format of Anthropic's API. Needs `wants_chunks`."""

    def attempt_ended(self, attempt: Attempt) -> None: ...

    def call_ended(self, outcome: object) -> None:
        """`outcome` is the result or the exception: `GeneratorExit` if the call was closed."""
