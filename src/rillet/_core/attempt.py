"""One request: send it, read its response, and say how it went."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import msgspec

from .._types.errors import APIConnectionError, APIStatusError, CredentialsError
from .._types.http import Headers, Request, Response
from .._types.message import Attempt, Usage
from .._wire.errors import IncompleteResponse, ResponseError
from . import failures
from .context import CallContext
from .deadlines import Deadlines, Stage
from .failures import Failure
from .observer import Observer
from .retry import RecoveryOutlook
from .spec import CallSpec, Target, Translator
from .steps import Flow, Read, Release, Send, Sleep
from .transport_failure import TransportFailure

T = TypeVar("T", covariant=True)

# The waits for a file descriptor, in seconds. They grow, so that a crowd leaves the CPU to others.
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 5.0


class BodyReader(Protocol):
    """Both `feed` and `end` may raise a `ResponseError`."""

    @property
    def can_end(self) -> bool:
        """Whether enough has arrived that a broken connection no longer matters."""

    def feed(self, chunk: bytes) -> Stage | None:
        """Returns the stage that the body has reached, or `None` if `chunk` added nothing."""

    def end(self, cleanly: bool) -> None: ...


class ResponseHandler(BodyReader, Protocol[T]):
    """Makes a call's result from its successful responses."""

    def next_spec(self, spec: CallSpec) -> CallSpec:
        """What the next attempt asks for, given what the call does."""

    def begin_response(self) -> Stage: ...

    def reported(self) -> tuple[Usage, str | None]:
        """The usage and the message id of the attempt that has just ended."""

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        """Get ready for another attempt, and say what the prospects are."""

    def result(self, attempts: Sequence[Attempt], headers: Headers) -> T: ...


class Attempts:
    """Makes the requests of one call, and keeps a record of each."""

    def __init__(
        self, context: CallContext, handler: ResponseHandler[Any], deadlines: Deadlines
    ) -> None:
        self.made: list[Attempt] = []
        self._clock = context.clock
        self._observers = context.observers
        self._sending = context.sending
        self._handler = handler
        self._deadlines = deadlines
        self._response: Response | None = None

    @property
    def headers(self) -> Headers:
        return self._response.headers if self._response else Headers()

    def make(
        self, spec: CallSpec, target: Target, on_response: Callable[[Response], None]
    ) -> Flow[Failure | None]:
        """Returns `None` if the request succeeded."""
        self._on_response = on_response
        failure = yield from self._make(spec, target)
        error = failure.error if failure else None
        # After an error status the handler has read nothing, so it can take another response.
        if (
            isinstance(error, APIStatusError)
            and error.response.status_code >= 400
            and target.renew_credentials(self._request, error)
        ):
            failure = yield from self._make(spec, target)
        return failure

    def _make(self, spec: CallSpec, target: Target) -> Flow[Failure | None]:
        self._response = None
        try:
            request = yield from target.prepare(spec, self._deadlines.total)
        except (TransportFailure, APIConnectionError, CredentialsError) as error:
            return failures.credentials_failure(error, target, spec)
        # Without its body, which may be huge and would still be there while the next one is built.
        self._request = msgspec.structs.replace(request, body=b"")
        for observer in self._observers:
            observer.attempt_started(spec, request)
        outcome, began = "closed", self._clock.now()
        try:
            failure = yield from self._exchange(spec, target, request)
            outcome = failure.outcome if failure else "complete"
        finally:
            self._record(outcome, spec.model, self._clock.now() - began, target.base_url)
        yield Release()
        return failure

    def _exchange(self, spec: CallSpec, target: Target, request: Request) -> Flow[Failure | None]:
        deadlines, epoch = self._deadlines, self._clock.epoch
        was_stale = bool(self.made) and self.made[-1].outcome == "stale_connection"
        try:
            send = Send(request, spec.timeouts, deadlines.total, was_stale, self._sending)
            opened = yield from self._send(send, spec.retry.max_wait)
            response = self._response = _without_secrets(opened, request)
            self._on_response(response)
            for observer in self._observers:
                observer.response_started(response)
            if response.status_code // 100 != 2:
                body = _ErrorBody(spec.max_error_bytes)
                yield from self._read(self._observed(body), Stage.ERROR_BODY)
                return failures.status_failure(target, request, response, bytes(body.data), epoch())
            reader = self._observed(self._handler)
            if translator := target.translator(spec, response):
                reader = _Translated(reader, translator)
            yield from self._read(reader, self._handler.begin_response())
        except TransportFailure as error:
            return failures.transport_failure(error, request, spec, deadlines)
        except ResponseError as error:
            return failures.response_failure(error, target, request, response, epoch())
        return None

    def _send(self, step: Send, max_wait: float) -> Flow[Response]:
        """A request that lacks a file descriptor has not gone, so it waits and nothing counts."""
        now, began = self._clock.now, self._clock.now()
        give_up_at = min(began + max_wait, step.deadline) - _FIRST_WAIT
        while True:
            try:
                response: Response = yield step
                return response
            except TransportFailure as failure:
                if failure.kind != "no_descriptor" or now() >= give_up_at:
                    raise
            yield Release()
            wait = min(_FIRST_WAIT + (now() - began) / 4, _LONGEST_WAIT)
            yield Sleep(min(now() + wait * (1 + self._clock.random()) / 2, give_up_at))

    def _observed(self, body: BodyReader) -> BodyReader:
        observers = [observer for observer in self._observers if observer.wants_chunks]
        return _Observed(body, observers) if observers else body

    def _read(self, body: BodyReader, stage: Stage) -> Flow[None]:
        self._deadlines.enter(stage)
        try:
            while chunk := (yield Read(self._deadlines, body.feed)):
                self._deadlines.end_read(body.feed(chunk))
        except (TransportFailure, IncompleteResponse):
            if not body.can_end:
                raise
            body.end(cleanly=False)
        else:
            body.end(cleanly=True)

    def _record(self, outcome: str, model: str | None, duration: float, url: str) -> None:
        usage, message_id = self._handler.reported()
        status = self._response.status_code if self._response else None
        request_id = self.headers.request_id
        self.made.append(
            Attempt(request_id, outcome, usage, status, message_id, model, duration, url)
        )
        for observer in self._observers:
            observer.attempt_ended(self.made[-1])


def _without_secrets(response: Response, request: Request) -> Response:
    redact = request.secrets.redact
    headers = Headers((name, redact(value)) for name, value in response.headers.multi_items())
    return msgspec.structs.replace(response, headers=headers)


class _Observed:
    def __init__(self, body: BodyReader, observers: Sequence[Observer]) -> None:
        self._body, self._observers = body, observers

    @property
    def can_end(self) -> bool:
        return self._body.can_end

    def feed(self, chunk: bytes) -> Stage | None:
        for observer in self._observers:
            observer.chunk(chunk)
        return self._body.feed(chunk)

    def end(self, cleanly: bool) -> None:
        self._body.end(cleanly)


class _Translated:
    def __init__(self, body: BodyReader, translator: Translator) -> None:
        self._body, self._translator = body, translator

    @property
    def can_end(self) -> bool:
        return self._body.can_end

    def feed(self, chunk: bytes) -> Stage | None:
        stage = None
        for translated in self._translator.feed(chunk):
            stage = self._body.feed(translated) or stage
        return stage

    def end(self, cleanly: bool) -> None:
        if cleanly and (rest := self._translator.end()):
            self._body.feed(rest)
        self._body.end(cleanly)


class _ErrorBody:
    can_end = True

    def __init__(self, limit: int) -> None:
        self.data = bytearray()
        self._limit = limit

    def feed(self, chunk: bytes) -> Stage | None:
        self.data += chunk[: self._limit - len(self.data)]
        return Stage.ENOUGH if len(self.data) == self._limit else None

    def end(self, cleanly: bool) -> None: ...
