"""One call, however many requests it takes: send, judge, wait, send again."""

from typing import TypeVar

from .._types.errors import Error
from .._types.events import RetryEvent
from .attempt import Attempts, ResponseHandler
from .context import CallContext
from .deadlines import Deadlines
from .failures import timeout_error
from .retry import GiveUp, RetryAfter, Switch, TooLate, decide
from .routes import CallRoute, Routes
from .spec import CallSpec
from .steps import Flow, Sleep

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


def _until_success(spec: CallSpec, context: CallContext, handler: ResponseHandler[T]) -> Flow[T]:
    clock, routes = context.clock, Routes(spec, context, handler)
    deadlines = Deadlines(spec.timeouts, clock.now)
    attempts = Attempts(
        context._replace(observers=[*context.observers, routes]), handler, deadlines
    )
    while True:
        if not (yield from routes.wait_for_turn(deadlines.total)):
            raise _out_of_time(routes.current, "The model is rate limited for longer than that.")
        route = routes.current
        failure = yield from attempts.make(routes.next_spec(), route.target)
        if failure is None:
            return handler.result(attempts.made, attempts.headers)
        failure = routes.reassess(failure)
        recovery = handler.recovery_for(failure)
        history = routes.record(failure, recovery)
        time_left = deadlines.total - clock.now()
        decision = decide(
            failure, history, recovery, spec.retry, time_left, clock.random(), routes.best_other
        )
        routes.follow(decision, failure)
        match decision:
            case GiveUp(reason, remedy):
                raise failure.error._extended(reason, remedy)
            case TooLate():
                why = f"There is no time left to retry this: {failure.error.cause}"
                raise _out_of_time(route, why) from failure.error
            case Switch():
                context.queue.append(_retry_event(attempts, 0.0, failure.error, routes.current))
                yield Sleep(clock.now())
            case RetryAfter(delay, least):
                context.queue.append(_retry_event(attempts, delay, failure.error, route))
                # After a 429 the queue does the spreading, and keeps the calls in order.
                wait = least if failure.kind == "rate_limit" else delay
                yield Sleep(clock.now() + min(wait, time_left))


def _retry_event(attempts: Attempts, delay: float, error: Error, route: CallRoute) -> RetryEvent:
    fields = {"type": "retry", "attempt": len(attempts.made), "delay": delay, "cause": str(error)}
    where = {"model": route.spec.model, "base_url": route.target.base_url}
    return RetryEvent(fields | where, error=error)


def _out_of_time(route: CallRoute, why: str) -> Error:
    return timeout_error("total", route.target.base_url, route.spec.timeouts)._extended(why)
