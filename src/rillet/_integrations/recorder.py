"""Recordings: response bodies as they came, less the credentials.

A body in a platform's own format is recorded in its translation, where redaction can see it all.

A recording of one successful response is just its body. Any other response is preceded by a
line break and the SSE comment `: rillet response STATUS`.

A second comment, `: rillet request KIND`, says what was asked for where the bodies alone would not
tell: after a cut, the kind of follow-up; after a refusal that did not end the call, `again`; and
after a call that failed, `new`. Format 1 lacks it. After `anchor` comes `: rillet format 3`, which
names the rules by which the reply was judged. Format 2 lacks that.
"""

import re
import threading
from typing import NamedTuple, Protocol

from .._core.log import AttemptEnded, CallEnded, CallStarted, ChunkRead, RequestSent, ResponseBegan
from .._types.errors import UsageError
from .._types.events import Event
from .._types.http import REDACTED

_MARK = b"\n: rillet response %d\n"
_REQUEST_MARK = b": rillet request %s\n"
_FORMAT_MARK = b": rillet format 3\n"
_MARK_PATTERN = re.compile(
    rb"\r?\n: rillet response (\d{3})\r?\n(?:: rillet request (\w+)\r?\n)?"
    rb"(?:: rillet format (\d+)\r?\n)?"
)


class RecordedResponse(NamedTuple):
    status: int
    body: bytes
    request: str | None = None
    format: int = 2


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Recorder:
    """Writes each response to a binary file. Pass it as `recorder=`, to one call at a time."""

    def __init__(self, file: _Writable) -> None:
        self._file = file
        self._blank = True
        self._last_call_failed = False
        self._in_use = threading.Lock()

    def _begin_response(self, status: int, follow_up: str | None) -> None:
        if not (self._blank and status == 200):
            kind = "new" if self._last_call_failed else follow_up
            self._write(_MARK % status + (_REQUEST_MARK % kind.encode() if kind else b""))
            self._write(_FORMAT_MARK if kind == "anchor" else b"")
        self._blank = self._last_call_failed = False

    def _write(self, data: bytes) -> None:
        try:
            if data:
                self._file.write(data)
        except OSError as error:
            raise UsageError(f"The recording cannot be written: {error}.") from error


class RecordingObserver:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._secrets: list[bytes] = []
        self._follow_up: str | None = None
        self._was_refused = False
        self._held = b""
        self._has_recorder = False
        self._is_answer = False  # a call for a document, such as a count, has no start and no end

    def __call__(self, event: Event) -> None:
        match event:
            case ChunkRead():
                self._write(event.data)
            case CallStarted():
                self._is_answer = True
            case RequestSent():
                self._take_recorder()
                self._secrets = [secret.encode() for secret in event.request.secrets.values]
                self._follow_up = event.follow_up or ("again" if self._was_refused else None)
            case ResponseBegan():
                self._recorder._begin_response(event.response.status_code, self._follow_up)
            case AttemptEnded():
                status = event.record.status_code or 0
                self._was_refused = status // 100 == 4 and status != 429
                held, self._held = self._held, b""
                self._recorder._write(held)
                if not self._is_answer:
                    self._leave_recorder()
            case CallEnded() if self._has_recorder:
                self._recorder._last_call_failed = event.error is not None
                self._leave_recorder()

    def _take_recorder(self) -> None:
        if not (self._has_recorder or self._recorder._in_use.acquire(blocking=False)):
            raise UsageError(
                "Another call is using this recorder, and their responses would be mixed up. "
                "Finish or close that call first, or give each call a recorder of its own."
            )
        self._has_recorder = True

    def _leave_recorder(self) -> None:
        self._has_recorder = False
        self._recorder._in_use.release()

    def _write(self, data: bytes) -> None:
        data = self._held + data
        for secret in self._secrets:
            data = data.replace(secret, REDACTED.encode())
        # A credential may be split between chunks, so the last bytes wait for the next.
        ready = max(0, len(data) - len(self._secrets[0])) if self._secrets else len(data)
        self._held = data[ready:]
        self._recorder._write(data[:ready])


def split_recording(data: bytes) -> list[RecordedResponse]:
    first, *rest = _MARK_PATTERN.split(data)
    later = [
        RecordedResponse(int(status), body, kind.decode() if kind else None, int(version or 2))
        for status, kind, version, body in zip(*[iter(rest)] * 4, strict=True)
    ]
    return later if later and not first.strip() else [RecordedResponse(200, first), *later]
