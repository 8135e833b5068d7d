"""Recordings: response bodies as they came, less the credentials.

A recording of one successful response is just its body. Any other response is preceded by a
line break and the SSE comment `: rillet response STATUS`.
"""

import re
from typing import Protocol

from .._core.observer import Observer
from .._core.spec import CallSpec
from .._secrets import REDACTED
from .._types.errors import UsageError
from .._types.http import Request, Response
from .._types.message import Attempt

_MARK = b"\n: rillet response %d\n"
_MARK_PATTERN = re.compile(rb"\r?\n: rillet response (\d{3})\r?\n")


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Recorder:
    """Writes each response to a binary file. Pass it as `recorder=`, to one call at a time."""

    def __init__(self, file: _Writable) -> None:
        self._file = file
        self._blank = True

    def _begin_response(self, status: int) -> None:
        if not (self._blank and status == 200):
            self._write(_MARK % status)
        self._blank = False

    def _write(self, data: bytes) -> None:
        try:
            if data:
                self._file.write(data)
        except OSError as error:
            raise UsageError(f"The recording cannot be written: {error}.") from error


class RecordingObserver(Observer):
    wants_chunks = True

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._secrets: list[bytes] = []
        self._held = b""

    def attempt_started(self, spec: CallSpec, request: Request) -> None:
        self._secrets = [secret.encode() for secret in request.secrets.values]

    def response_started(self, response: Response) -> None:
        self._recorder._begin_response(response.status_code)

    def chunk(self, data: bytes) -> None:
        data = self._held + data
        for secret in self._secrets:
            data = data.replace(secret, REDACTED.encode())
        # A credential may be split between chunks, so the last bytes wait for the next.
        ready = max(0, len(data) - len(self._secrets[0])) if self._secrets else len(data)
        self._held = data[ready:]
        self._recorder._write(data[:ready])

    def attempt_ended(self, attempt: Attempt) -> None:
        held, self._held = self._held, b""
        self._recorder._write(held)


def split_recording(data: bytes) -> list[tuple[int, bytes]]:
    """Each response's status and body."""
    first, *rest = _MARK_PATTERN.split(data)
    later = [(int(status), body) for status, body in zip(rest[::2], rest[1::2], strict=True)]
    return later if later and not first.strip() else [(200, first), *later]
