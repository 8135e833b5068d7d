"""One call, however many requests it takes: send, judge, wait, send again."""

import msgspec

from .._json import Json, as_object
from .._types.errors import APIResponseValidationError, BudgetError, Error, UsageError
from .._types.events import MessageStopEvent, RetryEvent
from .._types.message import Message, ModelInfo, ModelList, TokenCount, total_cost
from .._types.record import wire_of
from .._wire.body import Document
from .answer import Answer
from .attempt import Attempts, BodyReader, Deadlines, Stage
from .caching import marked, unless_marked
from .continuation import RecoveryPlanner
from .failures import Failure, interruption
from .log import AttemptEnded, CallEnded, CallResumed, CallStarted, Log
from .mends import mended, possible_mends
from .routes import CallContext, Routes
from .spec import CallSpec, Endpoint
from .steps import Flow, WaitForReader


def create_message(
    spec: CallSpec,
    context: CallContext,
    planner: RecoveryPlanner | None = None,
    after: Error | None = None,
) -> Flow[Message]:
    """If the log's last call is open, this goes on with it, `after` an error or a takeover."""
    log, endpoint = context.log, context.endpoint
    where: Json = {"provider": endpoint.provider, "base_url": endpoint.base_url}
    is_resumed = log.call_is_open
    if spec.body.get("compaction"):
        where["asks_for_summary"] = True
    log.append((CallResumed if is_resumed else CallStarted)(where, request_field=spec.body.get))
    answer = Answer(spec, log, planner or RecoveryPlanner(spec, log))
    try:
        if is_resumed and as_object(log.ahead().fields).get("stop_reason"):
            stop = MessageStopEvent({"type": "message_stop"})
        else:
            if not is_resumed or _resume(answer, spec, context, after):
                yield from _until_success(spec, context, answer)
            stop = answer.result()
    except BaseException as error:
        log.append(CallEnded({}, error=error))
        raise
    log.append(CallEnded({}, error=None))
    # A reader that leaves before this point has not had the whole answer.
    yield WaitForReader()
    message = log.ahead().build(log.attempts, log.headers)
    log.append(MessageStopEvent(wire_of(stop), message=message))
    return message


def _resume(answer: Answer, spec: CallSpec, context: CallContext, after: Error | None) -> bool:
    """Go on as after a dropped connection. Returns whether any of the answer is still to come."""
    log = context.log
    if log.open_request:
        log.append(AttemptEnded({"attempt": log.interrupted_attempt().to_dict()}))
    if not log.attempts:
        return True
    if answer.take_over():
        return answer.goes_on()
    failure = interruption(log.attempts[-1], after)
    if (outlook := answer.recovery_for(failure)).is_over:
        return False
    if outlook.obstacle:
        raise failure.error._extended(*outlook.obstacle)
    _announce_retry(log, failure, 0.0, spec, context.endpoint)
    return True


def check_budget(spec: CallSpec, log: Log) -> None:
    """Raise unless another request may be sent."""
    if spec.max_cost is None:
        return
    if (cost := total_cost(log.all_attempts)) is None:
        raise UsageError("max_cost cannot be kept, since a model without a known price was used.")
    if cost >= spec.max_cost:
        cause = f"The run has cost ${cost:.4f}, and its max_cost is ${spec.max_cost}."
        raise BudgetError(cause, remedy="raise_max_cost")


def _announce_retry(
    log: Log, failure: Failure, delay: float, spec: CallSpec, endpoint: Endpoint
) -> None:
    check_budget(spec, log)
    fields = {"attempt": len(log.attempts), "delay": delay, "cause": str(failure.error)}
    where = {"model": spec.model, "base_url": endpoint.base_url}
    log.append(RetryEvent({"type": "retry"} | fields | where, error=failure.error))


def _until_success(spec: CallSpec, context: CallContext, reader: BodyReader) -> Flow[None]:
    deadlines = Deadlines(spec.timeouts, context.clock.now)
    routes = Routes(unless_marked(spec), context, deadlines.total)
    attempts, log = Attempts(context, reader, deadlines), context.log
    tried: set[tuple[str, int]] = set()
    while True:
        check_budget(spec, log)
        yield from routes.wait_for_turn()
        route = routes.current
        sent = mended(reader.next_spec(route.spec), log.mends, route.number)
        request = sent.with_body(sent.thread_body) if sent.thread_body else sent
        request = marked(request, route.endpoint)
        failure = yield from attempts.make(request, route.endpoint, route.ticket.report_response)
        if failure is None:
            routes.succeeded()
            if reader.goes_on():
                continue
            return
        # Another client sees to the refusals that rillet can have had no part in.
        may_mend = not spec.is_relayed or context.failover or sent.follow_up
        mends = possible_mends(sent, failure.error, route.number) if may_mend else ()
        notice = next((mend for mend in mends if (mend.kind, route.number) not in tried), None)
        if notice and routes.may_send_more():
            tried.add((notice.kind, route.number))
            log.append(notice)
            continue
        failure = routes.reassess(failure)
        if (outlook := reader.recovery_for(failure)).is_over:
            return
        delay = routes.plan_retry(failure, outlook, sent)
        _announce_retry(log, failure, delay, routes.current.spec, routes.current.endpoint)


def count_tokens(spec: CallSpec, context: CallContext) -> Flow[TokenCount]:
    document = _DocumentReader("input_tokens", int)
    yield from _until_success(spec, context, document)
    return TokenCount(document.value)


def list_models(spec: CallSpec, context: CallContext) -> Flow[ModelList]:
    backward = bool(spec.query.get("before_id"))
    cursor, edge = ("before_id", "first_id") if backward else ("after_id", "last_id")
    models, visited = ModelList(), set[str]()
    document = _DocumentReader("data", list)
    while True:
        yield from _until_success(spec, context, document)
        page = document.value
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


class _DocumentReader(BodyReader):
    """For a call whose answer is one JSON object, which must have `field`, of type `kind`."""

    def __init__(self, field: str, kind: type) -> None:
        self._field, self._kind = field, kind

    def next_spec(self, spec: CallSpec) -> CallSpec:
        self._document = Document()
        return spec

    def feed(self, chunk: bytes) -> Stage:
        self._document.feed(chunk)
        return Stage.DOCUMENT

    def end(self, cleanly: bool) -> None:
        self.value = self._document.finish(self._field, self._kind)
