"""A shell for the core with no socket, whose clock moves only when the core waits."""

import json
from collections import deque
from typing import NamedTuple

from rillet import Error
from rillet._client import calls
from rillet._client.settings import Settings
from rillet._core.steps import Clock, Read, Send, Sleep, Step, TransportFailure
from rillet._stream.state import END, Reader
from rillet._types.http import Headers, Response
from support.wire import ASK

EPOCH = 1_800_000_000  # Fri, 15 Jan 2027 08:00:00 GMT


class Answer(NamedTuple):
    """`body` holds chunks, silences in seconds, and transport failures."""

    body: list
    status: int = 200
    headers: dict = {}  # noqa: RUF012


def status(code, kind="api_error", error_code=None, **headers):
    error = {"type": kind, "message": "No", "details": {"error_code": error_code}}
    body = json.dumps({"type": "error", "error": error}).encode()
    return Answer([body], code, {name.replace("_", "-"): str(v) for name, v in headers.items()})


def report(state, outcome):
    (state.fail if isinstance(outcome, TransportFailure) else state.advance)(outcome)


def read(state, view, perform):
    """What a shell does. `perform` returns a step's result or its failure."""
    reader = Reader(view, is_running=bool)
    while (action := state.next_action(reader, "test")) is not END:
        if isinstance(action, Step):
            report(state, perform(action))
        else:
            yield action


class FakeTime:
    def __init__(self, *script, jitter=0.0, **options):
        self.now = 0.0
        self.sent_at = []
        self.bodies = []
        self.events = []
        self.script = deque(script)
        self._settings = Settings({"api_key": "dummy-key", **options})
        self._settings.clock = Clock(lambda: self.now, lambda: EPOCH + self.now, lambda: jitter)

    def begin(self, streamed=True, **fields):
        return calls.message(self._settings, ASK | fields, streamed)

    def run(self, state=None, until=lambda event: False, seconds_per_event=0, **fields):
        state = state or self.begin(**fields)
        for event in read(state, state.views.events, self._perform):
            self.events.append(event)
            self.now += seconds_per_event
            if until(event):
                return None
        return state.final()

    def get_refused(self, calls):
        """So many calls each get as far as their first retry."""
        for _ in range(calls):
            self.run(until=lambda event: event.type == "retry")

    def error(self, **fields):
        try:
            self.run(**fields)
        except Error as error:
            return error
        raise AssertionError("the call did not fail")

    def _perform(self, step):
        if isinstance(step, Sleep):
            self.now = max(self.now, step.until)
        elif isinstance(step, Send):
            self.sent_at.append(self.now)
            self.bodies.append(json.loads(step.request.body))
            answer = self.script.popleft()
            if isinstance(answer, str):
                return TransportFailure(answer)
            self._body = deque(answer.body)
            return Response(answer.status, Headers(answer.headers.items()))
        elif isinstance(step, Read):
            return self._read(step.deadlines.begin_read())
        return None

    def _read(self, deadline):
        while self._body:
            item = self._body.popleft()
            if isinstance(item, bytes):
                return item
            if isinstance(item, str):
                return TransportFailure(item)
            self.now = min(self.now + item, deadline)
            if self.now >= deadline:
                return TransportFailure("deadline")
        return b""
