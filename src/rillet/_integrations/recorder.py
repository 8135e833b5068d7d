"""Recordings: response bodies as they came, less the credentials.

A recording of one successful response is just its body. Any other response is preceded by a
line break and the SSE comment `: rillet response STATUS`.
"""

import re
from typing import Protocol

from .._secrets import REDACTED, Secrets
from .._types.errors import UsageError

_MARK = b"\n: rillet response %d\n"
_MARK_PATTERN = re.compile(rb"\r?\n: rillet response (\d{3})\r?\n")


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Recorder:
    """Writes each response to a binary file. Pass it as `recorder=`, to one call at a time."""

    def __init__(self, file: _Writable) -> None:
        self._file = file
        self._blank = True
        self._secrets: list[bytes] = []
        self._held = b""

    def _begin(self, status: int, secrets: Secrets) -> None:
        if not (self._blank and status == 200):
            self._write(_MARK % status)
        self._blank = False
        self._secrets = [secret.encode() for secret in secrets.values]

    def _add(self, chunk: bytes) -> None:
        data = self._held + chunk
        for secret in self._secrets:
            data = data.replace(secret, REDACTED.encode())
        # A credential may be split between chunks, so the last bytes wait for the next.
        ready = max(0, len(data) - len(self._secrets[0])) if self._secrets else len(data)
        self._held = data[ready:]
        self._write(data[:ready])

    def _end(self) -> None:
        held, self._held = self._held, b""
        self._write(held)

    def _write(self, data: bytes) -> None:
        try:
            if data:
                self._file.write(data)
        except OSError as error:
            raise UsageError(f"The recording cannot be written: {error}.") from error


def split_recording(data: bytes) -> list[tuple[int, bytes]]:
    """Each response's status and body."""
    first, *rest = _MARK_PATTERN.split(data)
    later = [(int(status), body) for status, body in zip(rest[::2], rest[1::2], strict=True)]
    return later if later and not first.strip() else [(200, first), *later]
