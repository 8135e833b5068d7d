"""One call, however many requests it takes: send, judge, wait, send again."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from .._integrations.recorder import Recorder
from .._json import Json
from .._options import Recovery, Retry, Timeouts
from .._secrets import Secrets
from .._stream.outbox import Outbox
from .._types.errors import APIStatusError, Error, RateLimitError
from .._types.events import RetryEvent
from .._types.http import Headers, Request, Response
from .._types.message import Attempt, Usage
from .._wire.body import Document
from .._wire.errors import ResponseError
from .failures import Diagnosis, Setback
from .limiter import Gate
from .retry import Backoff, asked_wait
from .steps import Clock, Flow, Read, Release, Send, Sleep, TransportFailure

T = TypeVar("T")

MAX_ERROR_BYTES = 64 << 10
# The status already says what is wrong, so its explanation is not worth a long wait.
_ERROR_BODY_SECONDS = 2.0


class Plan(NamedTuple):
    """All that a call needs to know before it begins."""

    request: Request
    model: str | None
    retry: Retry
    timeouts: Timeouts
    recovery: Recovery
    secrets: Secrets
    gate: Gate
    clock: Clock
    recorder: Recorder | None = None


class Call(ABC, Generic[T]):
    def __init__(self, plan: Plan, outbox: Outbox, billed_whole: bool = False) -> None:
        self._plan = plan
        self._outbox = outbox
        outbox.begin_call()
        self._now = plan.clock.now
        self._deadline = math.inf
        self._silence = plan.timeouts.read or math.inf
        self._backoff = Backoff(plan.retry, plan.clock)
        self._request = plan.request
        self._diagnosis = Diagnosis(
            plan.request.shown_url, plan.timeouts, plan.secrets, billed_whole
        )

    @abstractmethod
    def _read_body(self) -> Flow[T]:
        """Read a successful response to its end."""

    def _report(self) -> tuple[Usage, str | None]:
        """The usage and message id of the request that has just ended."""
        return Usage({}), None

    def _prepare_retry(self, setback: Setback) -> int:
        """Set the next request, or change the setback. Returns how far the answer has got."""
        return 0

    def run(self) -> Flow[T]:
        self._deadline = self._now() + (self._plan.timeouts.total or math.inf)
        while True:
            yield from self._wait_at_gate()
            try:
                result = yield from self._attempt()
            except Setback as caught:
                setback = caught
            else:
                yield Release()
                return result
            yield Release()
            yield Sleep(self._now() + self._schedule_retry(setback))

    def _wait_at_gate(self) -> Flow[None]:
        while wait := self._plan.gate.wait(self._plan.model, self._now()):
            if self._now() + wait >= self._deadline:
                raise self._out_of_time("The model is rate limited for longer than that.")
            yield Sleep(self._now() + self._backoff.jittered(wait))

    def _attempt(self) -> Flow[T]:
        """One request. Raises `Setback`."""
        response: Response | None = None
        outcome = "closed"
        try:
            try:
                opened = yield Send(self._request, self._plan.timeouts, self._deadline)
                response = self._accept(opened)
                if response.status_code // 100 != 2:
                    raise self._diagnosis.status(response, (yield from self._read_error_body()))
                self._outbox.answered = True
                result = yield from self._read_body()
            except TransportFailure as failure:
                raise self._diagnosis.transport(failure) from None
            except ResponseError as fault:
                assert response is not None
                raise self._diagnosis.fault(fault, response) from None
            outcome = "complete"
            return result
        except Setback as setback:
            outcome = setback.outcome
            raise
        finally:
            self._note_attempt(response, outcome)

    def _accept(self, opened: Response) -> Response:
        secrets = self._plan.secrets
        headers = Headers((name, secrets.redact(value)) for name, value in opened.headers.items())
        response = self._outbox.response = Response(opened.status_code, headers)
        if self._plan.recorder:
            self._plan.recorder._begin(response.status_code, secrets)
        return response

    def _note_attempt(self, response: Response | None, outcome: str) -> None:
        usage, message_id = self._report()
        request_id = response.headers.request_id if response else None
        status = response.status_code if response else None
        self._outbox.attempts.append(Attempt(request_id, outcome, usage, status, message_id))
        if self._plan.recorder:
            self._plan.recorder._end()

    def _read_all(
        self, take: Callable[[bytes], object], deadline: float, optional: bool = False
    ) -> Flow[None]:
        """Give each chunk to `take`, until the body ends or `take` returns something true."""
        read = Read(self._now, deadline)
        read.patience, read.optional = self._silence, optional
        while chunk := (yield from self._read(read)):
            if self._plan.recorder:
                self._plan.recorder._add(chunk)
            if take(chunk):
                return
            if self._now() >= deadline:
                raise TransportFailure("deadline")

    def _read(self, read: Read) -> Flow[bytes]:
        try:
            chunk: bytes = yield read
        except TransportFailure as failure:
            if failure.kind == "deadline" and self._now() < self._deadline:
                failure.kind = "read_timeout"
            raise
        return chunk

    def _read_error_body(self) -> Flow[bytes]:
        body = bytearray()

        def take(chunk: bytes) -> bool:
            body.extend(chunk[: MAX_ERROR_BYTES - len(body)])
            return len(body) == MAX_ERROR_BYTES

        with suppress(TransportFailure):
            yield from self._read_all(take, min(self._deadline, self._now() + _ERROR_BODY_SECONDS))
        return bytes(body)

    def _schedule_retry(self, setback: Setback) -> float:
        """Announce the retry and return its delay, or raise the call's final error."""
        retry, requests = self._plan.retry, len(self._outbox.attempts)
        progress = self._prepare_retry(setback)
        error = setback.error
        if setback.pace is None:
            raise error
        if setback.pace != "at once":
            self._backoff.count_failure(progress)
        if self._backoff.exhausted or requests >= retry.max_requests:
            raise amended(error, f"Gave up after {requests} requests." if requests > 1 else "")
        least, delay = self._delay(setback)
        if self._now() + least >= self._deadline:
            raise self._out_of_time(f"There is no time left to retry this: {error}") from error
        if isinstance(error, RateLimitError):
            self._plan.gate.shut(self._plan.model, self._now() + least)
        fields: Json = {"type": "retry", "attempt": requests, "delay": delay, "cause": str(error)}
        self._outbox.queue.append(RetryEvent(fields, error=error))
        self._outbox.answered = True
        return min(delay, self._deadline - self._now())

    def _delay(self, setback: Setback) -> tuple[float, float]:
        """The least wait, and the wait with its jitter."""
        retry, error = self._plan.retry, setback.error
        if setback.pace == "at once":
            return 0.0, 0.0
        if isinstance(error, APIStatusError) and (
            asked := asked_wait(error.headers, self._plan.clock.epoch())
        ):
            if asked > retry.max_wait:
                limit = f"max_wait ({retry.max_wait:g} s)"
                raise amended(error, f"The server asks for a wait of {asked:g} s, over {limit}.")
            return asked, self._backoff.jittered(asked)
        least = self._backoff.delay(
            retry.network_delay if setback.pace == "network" else retry.status_delay
        )
        return least, min(self._backoff.jittered(least), retry.max_delay)

    def _out_of_time(self, why: str) -> Error:
        return amended(self._diagnosis.timeout("total").error, why)


class DocumentCall(Call[Json]):
    """A call whose answer is one JSON object."""

    def __init__(self, plan: Plan, outbox: Outbox, expects: tuple[str, type]) -> None:
        """`expects` is a field that the answer must have, and its type."""
        super().__init__(plan, outbox)
        self._expects = expects

    def _read_body(self) -> Flow[Json]:
        document = Document()
        yield from self._read_all(document.feed, self._deadline)
        return document.finish(*self._expects)


def amended(error: Error, sentence: str) -> Error:
    error.args = (f"{error} {sentence}".rstrip(),)
    return error
