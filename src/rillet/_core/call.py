"""One call, however many requests it takes: send, judge, wait, send again."""

from typing import TypeVar

from .._types.events import RetryEvent
from .attempt import Attempts, ResponseHandler
from .context import CallContext
from .deadlines import Deadlines
from .mends import mended, possible_mends
from .routes import Routes
from .spec import CallSpec
from .steps import Flow

T = TypeVar("T")


def call(spec: CallSpec, context: CallContext, handler: ResponseHandler[T]) -> Flow[T]:
    for observer in context.observers:
        observer.call_started(spec, context.target)
    outcome: object = None
    try:
        outcome = result = yield from _until_success(spec, context, handler)
        return result
    except BaseException as error:
        outcome = error
        raise
    finally:
        for observer in context.observers:
            observer.call_ended(outcome)
        del outcome  # an exception holds this frame, and that cycle would keep the request's body


def _until_success(spec: CallSpec, context: CallContext, handler: ResponseHandler[T]) -> Flow[T]:
    deadlines = Deadlines(spec.timeouts, context.clock.now)
    routes = Routes(spec, context, deadlines.total)
    attempts = Attempts(context, handler, deadlines)
    tried: set[tuple[str, int]] = set()
    while True:
        yield from routes.wait_for_turn()
        route = routes.current
        sent = mended(handler.next_spec(route.spec), context.mends, route.number)
        request = sent.with_body(sent.thread_body) if sent.thread_body else sent
        failure = yield from attempts.make(request, route.target, route.ticket.report_response)
        if failure is None:
            routes.succeeded()
            return handler.result(attempts.made, attempts.headers)
        # Another client sees to the refusals that rillet can have had no part in.
        may_mend = not spec.is_relayed or context.failover or sent.follow_up
        mends = possible_mends(sent, failure.error, route.number) if may_mend else ()
        notice = next((mend for mend in mends if (mend.kind, route.number) not in tried), None)
        if notice and routes.may_send_more():
            tried.add((notice.kind, route.number))
            context.mends.append(notice["mend"])
            context.queue.append(notice)
            continue
        failure = routes.reassess(failure)
        delay = routes.plan_retry(failure, handler.recovery_for(failure), sent)
        fields = {"attempt": len(attempts.made), "delay": delay, "cause": str(failure.error)}
        where = {"model": routes.current.spec.model, "base_url": routes.current.target.base_url}
        context.queue.append(RetryEvent({"type": "retry"} | fields | where, error=failure.error))
