"""The core's steps, performed against a model behind a bad network, on a fake clock."""

import json
import math
from collections import deque

from invariants import require
from sim_wire import PING, Dialect, adds_content, error_body, stop_event, whole_message

from rillet._core.steps import Clock, Read, Release, Send, Sleep, TransportFailure
from rillet._types.http import Headers, Response

BEFORE_THE_BODY = ("unreachable", "status")
AT_ANY_BYTE = ("drop", "clean cut", "stall", "hiccup")
IN_A_STREAM = (
    *("error event", "error mid-event", "only pings", "failed stop", "garbled event"),
    *("error after a stop", "content after a stop"),
)
FAULTS = (*BEFORE_THE_BODY, *AT_ANY_BYTE, *IN_A_STREAM)
_ERROR_TYPES = {
    529: "overloaded_error",
    500: "api_error",
    429: "rate_limit_error",
    401: "authentication_error",
}
_PING_SECONDS = 100.0
_MOST_REQUESTS = 20


class Network:
    def __init__(self, rng, model, streamed):
        self.rng = rng
        self.model = model
        self.streamed = streamed
        self.now = 0.0
        self.clock = Clock(lambda: self.now, lambda: self.now, rng.random)
        self.log = []
        """The behaviour and the fault of each request."""
        self.hopeless = False
        """Whether the latest request was told of an error that no retry can mend."""
        self.connected = False
        self._dialect = Dialect(rng)
        self._faults_left = rng.choice((0, 1, 1, 1, 2, 2, 3, 5, 8))
        self._longest_chunk = rng.choices((3, 100, 1000, 100_000), (1, 15, 60, 80))[0]
        self._not_before = 0.0
        self._body = deque()  # bytes, seconds of silence, or a failure

    def perform(self, step):
        if isinstance(step, Read):
            return self._read(step.deadlines.begin_read())
        if isinstance(step, Send):
            return self._open(json.loads(step.request.body.decode()))
        if isinstance(step, Sleep):
            self.now = max(self.now, step.until)
        elif isinstance(step, Release):
            self.connected = False
        return None

    def _read(self, give_up):
        require(self.connected, "a response was read after its release")
        while self._body and isinstance(self._body[0], float):
            if self.now + self._body[0] >= give_up:
                require(give_up < math.inf, "a read would wait for ever")
                self.now = max(self.now, give_up)
                return TransportFailure("deadline")
            self.now += self._body.popleft()
        return self._body.popleft() if self._body else b""

    def _open(self, request):
        rng = self.rng
        require(not self.connected, "a request was sent before the last one was released")
        require(self.now >= self._not_before, "a request was sent sooner than the server asked")
        require(not self.hopeless, "an error that cannot be mended was retried")
        require(len(self.log) < _MOST_REQUESTS, "there were too many requests")
        self.connected, fault = True, None
        if self._faults_left and (not self.log or rng.random() < 0.8):
            self._faults_left -= 1
            fault = rng.choice(FAULTS if self.streamed else BEFORE_THE_BODY + AT_ANY_BYTE)
        self.model.requests = len(self.log)
        reply = self.model.reply(request)
        if reply is None:
            self.log.append(("refuses prefill", None))
            return self._status(400, error_body("invalid_request_error"))
        self.log.append((self.model.behaviour, fault))
        if fault == "unreachable":
            return TransportFailure(rng.choice(("unreachable", "connect_timeout", "dropped")))
        if fault == "status":
            return self._status(*self._error(), wait=rng.choice((0, 0, 1, 45)))
        if self.streamed and (fault in IN_A_STREAM or rng.random() < 0.97):
            events = self._dialect.events(reply, len(self.log))
            frames = self._dialect.frames(events)
        else:
            events, frames = [], [whole_message(reply, len(self.log))]
        spoil = self._stopped_early if fault and "stop" in fault else self._spoiled
        self._play(spoil(events, frames, fault))
        return Response(200, Headers([("request-id", f"req_{len(self.log)}")]))

    def _error(self):
        status = self.rng.choices(list(_ERROR_TYPES), (4, 3, 4, 1))[0]
        return status, error_body(_ERROR_TYPES[status])

    def _status(self, status, body, wait=0):
        self.hopeless, self._not_before = status == 401, self.now + wait
        self._play([json.dumps(body).encode()])
        return Response(status, Headers([("retry-after", str(wait))] * bool(wait)))

    def _spoiled(self, _, frames, fault):
        rng, frame, data = self.rng, self._dialect.frame, b"".join(frames)
        at, count = rng.randint(0, len(data)), rng.randrange(len(frames))
        whole_events = b"".join(frames[:count])
        match fault:
            case "drop":
                return [data[:at], TransportFailure("dropped")]
            case "clean cut":
                return [data[:at]]
            case "stall":
                return [data[:at], math.inf]
            case "hiccup":
                return [data[:at], rng.choice((0.5, 200.0, 400.0)), data[at:]]
            case "error event":
                return [whole_events + frame(self._error()[1])]
            case "error mid-event":
                return [data[: max(at, len(frames[0]))] + frame(error_body("api_error"))]
            case "only pings":
                return [whole_events, *[_PING_SECONDS, frame(PING)] * 12, math.inf]
            case "garbled event":
                return [whole_events + b'data: {"type": "cont\n\n' + b"".join(frames[count + 1 :])]
        return [data]

    def _stopped_early(self, events, frames, fault):
        """A stop reason that is not the model's, and then the sign that it is not."""
        rng, frame = self.rng, self._dialect.frame
        true_stop = [event["type"] for event in events].index("message_delta")
        count = rng.randint(0, true_stop)
        before = b"".join(frames[:count])
        if fault == "failed stop":
            return [before + frame(stop_event("network_error"))]
        before += frame(stop_event(rng.choice(("end_turn", "tool_use"))))
        before += frame({"type": "message_stop"}) * (rng.random() < 0.3)
        content = [at for at in range(max(count, 1), true_stop) if adds_content(events[at])]
        if fault == "error after a stop" or not (content and count):
            return [before + frame(self._error()[1])]
        after = b"".join(frames[count : rng.randint(content[0] + 1, true_stop)])
        return [before + after, *[TransportFailure("dropped")] * rng.randint(0, 1)]

    def _play(self, parts):
        self._body.clear()
        for part in parts:
            if not isinstance(part, bytes):
                self._body.append(part)
                continue
            at = 0
            while at < len(part):
                size = 1 + int(self.rng.random() * self._longest_chunk)
                self._body.append(part[at : at + size])
                at += size
