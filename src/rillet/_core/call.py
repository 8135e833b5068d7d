"""One call, however many requests it takes: send, judge, wait, send again."""

from typing import TypeVar

from .._types.errors import Error
from .._types.events import RetryEvent
from .attempt import Attempts, ResponseHandler
from .context import CallContext
from .deadlines import Deadlines
from .failures import timeout_error
from .retry import GiveUp, History, RetryAfter, TooLate, decide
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
    target, limiter, clock = context.target, context.limiter, context.clock
    deadlines = Deadlines(spec.timeouts, clock.now)
    attempts, history = Attempts(context, handler, deadlines), History()
    limit = (target.base_url, spec.operation, spec.model)
    while True:
        if not (yield from limiter.acquire(limit, clock, deadlines.total)):
            raise _out_of_time(spec, context, "The model is rate limited for longer than that.")
        failure = yield from attempts.make(handler.next_spec(spec), target)
        if failure is None:
            return handler.result(attempts.made, attempts.headers)
        recovery = handler.recovery_for(failure)
        history = history.add(failure, recovery)
        time_left = deadlines.total - clock.now()
        match decide(failure, history, recovery, spec.retry, time_left, clock.random()):
            case GiveUp(reason, remedy):
                raise failure.error._extended(reason, remedy)
            case TooLate():
                why = f"There is no time left to retry this: {failure.error.cause}"
                raise _out_of_time(spec, context, why) from failure.error
            case RetryAfter(delay, least):
                if failure.kind == "rate_limit":
                    limiter.block_until(limit, clock.now() + least)
                context.queue.append(_retry_event(len(attempts.made), delay, failure.error))
                yield Sleep(clock.now() + min(delay, time_left))


def _retry_event(attempt: int, delay: float, error: Error) -> RetryEvent:
    fields = {"type": "retry", "attempt": attempt, "delay": delay, "cause": str(error)}
    return RetryEvent(fields, error=error)


def _out_of_time(spec: CallSpec, context: CallContext, why: str) -> Error:
    return timeout_error("total", context.target.base_url, spec.timeouts)._extended(why)
