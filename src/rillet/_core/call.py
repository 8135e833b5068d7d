"""One call, however many requests it takes: send, judge, wait, send again."""

from typing import TypeVar

import msgspec

from .._json import Json, as_object
from .._types.errors import APIResponseValidationError
from .._types.events import MessageStopEvent, RetryEvent
from .._types.message import Message, ModelInfo, ModelList, TokenCount, Usage
from .._types.record import wire_of
from .._wire.body import Document
from .answer import Answer
from .attempt import Attempts, Deadlines, ResponseHandler, Stage
from .continuation import RecoveryPlanner
from .failures import Failure, RecoveryOutlook, interruption
from .log import AttemptEnded, CallEnded, CallResumed, CallStarted, Log
from .mends import mended, possible_mends
from .routes import CallContext, Routes
from .spec import CallSpec, Endpoint
from .steps import Flow, WaitForReader

T = TypeVar("T")


def create_message(
    spec: CallSpec, context: CallContext, planner: RecoveryPlanner | None = None
) -> Flow[Message]:
    log, endpoint = context.log, context.endpoint
    where = {"provider": endpoint.provider, "base_url": endpoint.base_url}
    is_resumed = log.call_is_open
    log.append((CallResumed if is_resumed else CallStarted)(where, request_field=spec.body.get))
    answer = Answer(spec, log, planner or RecoveryPlanner(spec))
    try:
        if is_resumed and not _resume(answer, spec, context):
            stop = MessageStopEvent({"type": "message_stop"})
        else:
            stop = yield from _until_success(spec, context, answer)
    except BaseException as error:
        log.append(CallEnded({}, error=error))
        raise
    log.append(CallEnded({}, error=None))
    # A reader that leaves before this point has not had the whole answer.
    yield WaitForReader()
    message = log.ahead().build(log.attempts, log.headers)
    log.append(MessageStopEvent(wire_of(stop), message=message))
    return message


def _resume(answer: Answer, spec: CallSpec, context: CallContext) -> bool:
    """Go on as after a dropped connection. Returns whether any of the answer is still to come."""
    log = context.log
    if as_object(log.ahead().fields).get("stop_reason"):
        return False
    if log.open_request:
        log.append(AttemptEnded({"attempt": log.interrupted_attempt().to_dict()}))
    if log.attempts:
        failure = interruption(log.attempts[-1])
        if obstacle := answer.resume(failure).obstacle:
            raise failure.error._extended(*obstacle)
        log.append(_retry_event(log, failure, 0.0, spec, context.endpoint))
    return True


def _retry_event(
    log: Log, failure: Failure, delay: float, spec: CallSpec, endpoint: Endpoint
) -> RetryEvent:
    fields = {"attempt": len(log.attempts), "delay": delay, "cause": str(failure.error)}
    where = {"model": spec.model, "base_url": endpoint.base_url}
    return RetryEvent({"type": "retry"} | fields | where, error=failure.error)


def _until_success(spec: CallSpec, context: CallContext, handler: ResponseHandler[T]) -> Flow[T]:
    deadlines = Deadlines(spec.timeouts, context.clock.now)
    routes = Routes(spec, context, deadlines.total)
    attempts, log = Attempts(context, handler, deadlines), context.log
    tried: set[tuple[str, int]] = set()
    while True:
        yield from routes.wait_for_turn()
        route = routes.current
        sent = mended(handler.next_spec(route.spec), log.mends, route.number)
        request = sent.with_body(sent.thread_body) if sent.thread_body else sent
        failure = yield from attempts.make(request, route.endpoint, route.ticket.report_response)
        if failure is None:
            routes.succeeded()
            return handler.result()
        # Another client sees to the refusals that rillet can have had no part in.
        may_mend = not spec.is_relayed or context.failover or sent.follow_up
        mends = possible_mends(sent, failure.error, route.number) if may_mend else ()
        notice = next((mend for mend in mends if (mend.kind, route.number) not in tried), None)
        if notice and routes.may_send_more():
            tried.add((notice.kind, route.number))
            log.append(notice)
            continue
        failure = routes.reassess(failure)
        delay = routes.plan_retry(failure, handler.recovery_for(failure), sent)
        log.append(_retry_event(log, failure, delay, routes.current.spec, routes.current.endpoint))


def count_tokens(spec: CallSpec, context: CallContext) -> Flow[TokenCount]:
    return TokenCount(
        (yield from _until_success(spec, context, _DocumentHandler("input_tokens", int)))
    )


def list_models(spec: CallSpec, context: CallContext) -> Flow[ModelList]:
    backward = bool(spec.query.get("before_id"))
    cursor, edge = ("before_id", "first_id") if backward else ("after_id", "last_id")
    models, visited = ModelList(), set[str]()
    while True:
        page = yield from _until_success(spec, context, _DocumentHandler("data", list))
        found = [ModelInfo(as_object(model)) for model in page["data"]]
        models += found
        if not (page.get("has_more") and found):
            return models
        position = str(page.get(edge) or found[0 if backward else -1].id)
        if position in visited:
            raise APIResponseValidationError(
                f"{context.endpoint.base_url} sends the same page of models again and again, "
                f"as if it had not been given {cursor}.",
                remedy="check_gateway",
            )
        visited.add(position)
        spec = msgspec.structs.replace(spec, query={**spec.query, cursor: position})


class _DocumentHandler:
    """For a call whose answer is one JSON object, which must have `field`, of type `kind`."""

    can_end = False
    _value: Json

    def __init__(self, field: str, kind: type) -> None:
        self._field, self._kind = field, kind

    def next_spec(self, spec: CallSpec) -> CallSpec:
        return spec

    def begin_response(self) -> Stage:
        self._document = Document()
        return Stage.DOCUMENT

    def feed(self, chunk: bytes) -> Stage:
        self._document.feed(chunk)
        return Stage.DOCUMENT

    def end(self, cleanly: bool) -> None:
        self._value = self._document.finish(self._field, self._kind)

    def reported(self) -> tuple[Usage, None]:
        return Usage({}), None

    def written(self) -> int:
        return 0

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        return RecoveryOutlook()

    def result(self) -> Json:
        return self._value
