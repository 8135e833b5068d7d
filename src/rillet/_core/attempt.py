"""One request: send it, read its response, and say how it went."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Literal

import msgspec

from .._json import Json
from .._options import Timeouts
from .._types.errors import APIConnectionError, APIStatusError, CredentialsError
from .._types.http import Headers, Request, Response
from .._types.message import Attempt, Usage
from .._types.prices import all_input, count
from .._types.record import wire_of
from .._wire.errors import IncompleteResponse, ResponseError
from . import failures
from .failures import Failure, RecoveryOutlook
from .log import AttemptEnded, ChunkRead, RequestSent, ResponseBegan
from .routes import CallContext
from .spec import CHARACTERS_PER_TOKEN, CallSpec, Endpoint, Translator, estimated_tokens
from .steps import Flow, Nested, Read, Release, Send, Sleep, TransportFailure

# The waits for a file descriptor, in seconds. They grow, so that a crowd leaves the CPU to others.
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 2.0
# How much of an error's body is read. Another client may want all of it.
_ERROR_BYTES, _RELAYED_ERROR_BYTES = 64 << 10, 8 << 20
# After a stop reason alone: long enough for a late usage report.
_GRACE_SECONDS = 1.0
# After `message_stop`: long enough for the last chunk, so that the connection can be reused.
_LINGER_SECONDS = 0.05
# The status already says what is wrong, so its explanation is not worth a long wait.
_ERROR_BODY_SECONDS = 2.0


class Stage(Enum):
    """Where a body has got to, which decides how long the rest is worth waiting for."""

    STREAMING = auto()
    STOPPING = auto()
    ENDED = auto()
    DOCUMENT = auto()
    ERROR_BODY = auto()
    ENOUGH = auto()


class Deadlines:
    """A call's time limits. Only time spent reading counts toward `read` and `progress`,
    so a reader may be slow."""

    def __init__(self, timeouts: Timeouts, now: Callable[[], float]) -> None:
        self.total = now() + (timeouts.total or math.inf)
        self.stage = Stage.DOCUMENT
        self.is_optional = False
        self.read_began = 0.0
        self._now = now
        self._read_timeout = timeouts.read or math.inf
        self._progress_timeout = timeouts.progress or math.inf
        self._stage_timeout = math.inf
        self._idle_left = math.inf  # how much longer the body may go without progress

    def enter(self, stage: Stage) -> None:
        self.stage, self.is_optional = stage, stage is Stage.ENDED
        self._idle_left = self._stage_timeout = {
            Stage.STREAMING: self._progress_timeout,
            Stage.STOPPING: _GRACE_SECONDS,
            Stage.ENDED: _LINGER_SECONDS,
            Stage.DOCUMENT: math.inf,
            Stage.ERROR_BODY: _ERROR_BODY_SECONDS,
            Stage.ENOUGH: 0.0,
        }[stage]

    def begin_read(self) -> float:
        self.read_began = now = self._now()
        idle, read = self._idle_left, self._read_timeout
        end = now + (idle if idle < read else read)
        return end if end < self.total else self.total

    def end_read(self, progress: Stage | None) -> None:
        """Raises if no time is left for another read.

        `progress` is the stage that the chunk reached, or `None` if it added nothing.
        """
        if progress is self.stage:
            self._idle_left = self._stage_timeout
        elif progress is None:
            self._idle_left -= self._now() - self.read_began
        else:
            self.enter(progress)
        if self._idle_left <= 0 or (self.total != math.inf and self._now() >= self.total):
            raise TransportFailure("deadline")

    def exceeded(self) -> Literal["read", "progress", "total"]:
        """The limit that has run out."""
        if self._now() >= self.total:
            return "total"
        return "read" if self._read_timeout <= self._idle_left else "progress"


class BodyReader:
    """Makes something of a response's body. The defaults suit a result that comes in one piece."""

    @property
    def can_end(self) -> bool:
        """Whether enough has arrived that a broken connection no longer matters."""
        return False

    def feed(self, chunk: bytes) -> Stage | None:
        """Returns the stage that the body has reached, or `None` if `chunk` added nothing."""
        raise NotImplementedError

    def end(self, cleanly: bool) -> None:
        """Like `feed`, it may raise a `ResponseError`."""

    def next_spec(self, spec: CallSpec) -> CallSpec:
        """Get ready for an attempt, and say what it asks for, given what the call does."""
        return spec

    def reported(self) -> tuple[Usage, str | None]:
        """The usage and the message id of the attempt that has just ended."""
        return Usage({}), None

    def written(self) -> int:
        """How many characters that attempt has added to the answer."""
        return 0

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        """Plan another attempt, and say what the prospects are."""
        return RecoveryOutlook()

    def goes_on(self) -> bool:
        """After a request has succeeded: whether the result needs another."""
        return False


class Attempts:
    """Makes the requests of one call, and keeps a record of each."""

    def __init__(self, context: CallContext, reader: BodyReader, deadlines: Deadlines) -> None:
        self._log, self._clock, self._sending = context.log, context.clock, context.sending
        self._reader, self._deadlines = reader, deadlines

    def make(
        self, spec: CallSpec, endpoint: Endpoint, on_response: Callable[[Response], None]
    ) -> Flow[Failure | None]:
        """Returns `None` if the request succeeded."""
        self._on_response = on_response
        failure = yield from self._make(spec, endpoint)
        error = failure.error if failure else None
        # After an error status the reader has read nothing, so it can take another response.
        if (
            isinstance(error, APIStatusError)
            and error.response.status_code >= 400
            and endpoint.renew_credentials(self._request, error)
        ):
            failure = yield from self._make(spec, endpoint)
        return failure

    def _make(self, spec: CallSpec, endpoint: Endpoint) -> Flow[Failure | None]:
        self._response: Response | None = None
        try:
            request = yield from endpoint.prepare(spec, self._deadlines.total)
        except (TransportFailure, APIConnectionError, CredentialsError) as error:
            return failures.credentials_failure(error, endpoint, spec)
        # Without its body, which may be huge and would still be there while the next one is built.
        self._request = msgspec.structs.replace(request, body=b"")
        where = {"model": spec.model, "base_url": endpoint.base_url, "provider": endpoint.provider}
        self._log.append(RequestSent(where | {"follow_up": spec.follow_up}, request=self._request))
        failure, outcome, began = None, "closed", self._clock.now()
        try:
            failure = yield from self._exchange(spec, endpoint, request)
            outcome = failure.outcome if failure else "complete"
        finally:
            ending = {"outcome": outcome, "duration": self._clock.now() - began}
            self._record(where | ending, spec, request, failure is None or failure.may_have_run)
        yield Release()
        return failure

    def _exchange(
        self, spec: CallSpec, endpoint: Endpoint, request: Request
    ) -> Flow[Failure | None]:
        deadlines, epoch, made = self._deadlines, self._clock.epoch, self._log.attempts
        was_stale = bool(made) and made[-1].outcome == "stale_connection"
        try:
            send = Send(request, spec.timeouts, deadlines.total, was_stale, self._sending)
            opened = yield from self._send(send, spec.retry.max_wait)
            response = self._response = _without_secrets(opened, request)
            self._on_response(response)
            self._log.append(ResponseBegan({"status": response.status_code}, response=response))
            if response.status_code // 100 != 2:
                body = _ErrorBody(_RELAYED_ERROR_BYTES if spec.is_relayed else _ERROR_BYTES)
                yield Nested(self._read(body, Stage.ERROR_BODY))
                return failures.status_failure(
                    endpoint, request, response, bytes(body.data), epoch()
                )
            stage = Stage.STREAMING if spec.streamed else Stage.DOCUMENT
            yield Nested(self._read(self._reader, stage, endpoint.translator(spec, response)))
        except TransportFailure as error:
            error.__traceback__ = None  # which would keep the body until a garbage collection
            return failures.transport_failure(error, request, spec, deadlines.exceeded())
        except ResponseError as error:
            error.__traceback__ = None
            return failures.response_failure(error, endpoint, request, response, epoch())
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

    def _read(
        self, body: BodyReader, stage: Stage, translator: Translator | None = None
    ) -> Flow[None]:
        """The only loop that reads a response."""
        deadlines, log, step = self._deadlines, self._log, Read(self._deadlines)
        deadlines.enter(stage)
        try:
            while chunk := (yield step):
                progress = None
                for data in translator.feed(chunk) if translator else (chunk,):
                    if log.wants_chunks:
                        log.append(ChunkRead({}, data=data))
                    progress = body.feed(data) or progress
                deadlines.end_read(progress)
        except (TransportFailure, IncompleteResponse):
            if not body.can_end:
                raise
            body.end(cleanly=False)
            return
        if translator and (rest := translator.end()):
            log.append(ChunkRead({}, data=rest))
            body.feed(rest)
        body.end(cleanly=True)

    def _record(self, fields: Json, spec: CallSpec, request: Request, may_have_run: bool) -> None:
        usage, message_id = self._reader.reported()
        counts, response, estimate = wire_of(usage), self._response, {}
        status = response.status_code if response else None
        # A stream begins when the model does. Any other response comes only once it has finished.
        has_begun = status // 100 == 2 if status else not spec.streamed
        if may_have_run and has_begun and not all_input(counts):
            estimate["input_tokens"] = estimated_tokens(request.body)
        output = count(counts, "output_tokens")
        if has_begun and not (output and fields["outcome"] == "complete"):
            estimate["output_tokens"] = max(self._reader.written() // CHARACTERS_PER_TOKEN, output)
        attempt = Attempt(
            response.headers.request_id if response else None,
            usage=usage,
            status_code=status,
            message_id=message_id,
            estimate=estimate or None,
            **fields,
        )
        self._log.append(AttemptEnded({"attempt": attempt.to_dict()}))


def _without_secrets(response: Response, request: Request) -> Response:
    redact = request.secrets.redact
    headers = Headers((name, redact(value)) for name, value in response.headers.multi_items())
    return msgspec.structs.replace(response, headers=headers)


class _ErrorBody(BodyReader):
    can_end = True

    def __init__(self, limit: int) -> None:
        self.data = bytearray()
        self._limit = limit

    def feed(self, chunk: bytes) -> Stage | None:
        self.data += chunk[: self._limit - len(self.data)]
        return Stage.ENOUGH if len(self.data) == self._limit else None
