"""Spans by OpenTelemetry's GenAI conventions. They hold no content and no credential.

That is why a failure is recorded by its class alone: an error's text may quote either.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

from opentelemetry import context as otel_context
from opentelemetry import trace

from .._core.context import CallContext
from .._core.observer import Observer
from .._core.spec import CallSpec, Target
from .._core.steps import Flow
from .._json import Json, as_object, without_nulls
from .._types.blocks import ToolUseBlock
from .._types.events import Event
from .._types.http import Request
from .._types.message import Attempt, Message, Usage, total_usage
from .._version import __version__

T = TypeVar("T")

_REQUEST_FIELDS = ("model", "max_tokens", "temperature", "top_p", "top_k")


class Tracing:
    """Makes spans under one parent."""

    def __init__(self, parent: otel_context.Context) -> None:
        self._tracer = trace.get_tracer("rillet", __version__)
        self._parent = parent

    @classmethod
    def current(cls) -> "Tracing | None":
        unset = trace.ProxyTracerProvider | trace.NoOpTracerProvider
        is_set_up = not isinstance(trace.get_tracer_provider(), unset)
        return cls(otel_context.get_current()) if is_set_up else None

    def start(self, operation: str, subject: object, fields: Json, is_client: bool) -> trace.Span:
        return self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            self._parent,
            trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL,
            without_nulls({"gen_ai.operation.name": operation, **fields}),
        )

    def call(self, context: CallContext, counts_tokens: bool = True) -> CallContext:
        """`context`, with a span for its call."""
        observer = _CallSpan(self, context, counts_tokens)
        queue = _WatchedQueue(context.queue, observer)
        observers = [*context.observers, observer]
        return context._replace(observers=observers, queue=queue, sending=observer.current)

    def run(self, flow: Flow[T], model: object, target: Target) -> Flow[T]:
        """`flow` in a span, which becomes the parent. The tokens are on its calls' spans."""
        fields = {"gen_ai.provider.name": target.provider, "gen_ai.request.model": model}
        span = self.start("invoke_agent", None, fields, is_client=False)
        self._parent = trace.set_span_in_context(span, self._parent)
        with _ending(span):
            return (yield from flow)

    @contextmanager
    def tool(self, call: ToolUseBlock, error: Callable[[], Exception | None]) -> Iterator[None]:
        """Current while the tool runs, so that the tool's own spans fall under it."""
        fields = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        span = self.start("execute_tool", call.name, fields, is_client=False)
        token = otel_context.attach(trace.set_span_in_context(span))
        try:
            with _ending(span):
                yield
                _record(span, error())
        finally:
            otel_context.detach(token)


@contextmanager
def _ending(span: trace.Span) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _record(span, error)
        raise
    finally:
        span.end()


def _record(span: trace.Span, outcome: object) -> None:
    if isinstance(outcome, Exception):
        span.set_attribute("error.type", type(outcome).__name__)
        span.set_status(trace.StatusCode.ERROR)
    elif isinstance(outcome, BaseException):
        span.set_attribute("rillet.cancelled", True)


class _CallSpan(Observer):
    _span: trace.Span

    def __init__(self, tracing: Tracing, context: CallContext, counts_tokens: bool) -> None:
        self._tracing = tracing
        self._now = context.clock.now
        self._counts_tokens = counts_tokens
        self._attempts: list[Attempt] = []
        # A retry may follow no request at all, as when credentials could not be fetched.
        self._unreported: Attempt | None = None
        self._waiting_since: float | None = None

    def call_started(self, spec: CallSpec, target: Target) -> None:
        body = spec.body
        config = body.get_object("output_config")
        fields = {
            "gen_ai.provider.name": target.provider,
            **{f"gen_ai.request.{name}": body.get(name) for name in _REQUEST_FIELDS},
            "gen_ai.request.stream": spec.streamed,
            "gen_ai.request.reasoning.level": config.get("effort"),
            "gen_ai.output.type": "json" if config.get("format") else None,
            **_server(target.base_url),
        }
        self._span = self._tracing.start("chat", spec.model, fields, is_client=True)
        self._waiting_since = self._now() if spec.streamed else None

    def current(self) -> AbstractContextManager[object]:
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def attempt_started(self, spec: CallSpec, request: Request) -> None:
        self._span.set_attributes({"gen_ai.provider.name": request.provider} | _server(request.url))

    def attempt_ended(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        self._unreported = attempt

    def event_queued(self, event: Event) -> None:
        if event.type == "message_start" and self._waiting_since is not None:
            waited, self._waiting_since = self._now() - self._waiting_since, None
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
        elif event.type == "retry":
            fields: Json = {
                "attempt": event.attempt,
                "delay": event.delay,
                "error.type": type(event.error).__name__,
                "next_model": event.get("model"),
            }
            if failed := self._unreported:
                usage, self._unreported = failed.usage, None
                fields |= {"outcome": failed.outcome, "input_tokens": usage.input_tokens}
            self._span.add_event("rillet.retry", without_nulls(fields))
        elif event.type == "rewind":
            self._span.add_event("rillet.rewind", {"index": event.index})

    def call_ended(self, outcome: object) -> None:
        fields: Json = {"rillet.attempts": len(self._attempts)}
        if self._attempts:
            fields["anthropic.request.id"] = self._attempts[-1].request_id
        if isinstance(outcome, Message):
            fields["gen_ai.response.id"] = outcome.id
            fields["gen_ai.response.model"] = outcome.model
            fields["gen_ai.response.finish_reasons"] = [outcome.stop_reason]
        if self._counts_tokens:
            fields |= _token_counts(total_usage(self._attempts))
        self._span.set_attributes(without_nulls(fields))
        _record(self._span, outcome)
        self._span.end()


class _WatchedQueue(deque[Event]):
    """Shows the span each event on its way to the reader. The core only ever adds to a queue."""

    def __init__(self, queue: deque[Event], span: _CallSpan) -> None:
        self._queue = queue
        self._span = span

    def append(self, event: Event) -> None:
        self._span.event_queued(event)
        self._queue.append(event)

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            self.append(event)


def _token_counts(usage: Usage) -> Json:
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    inputs = [count for count in (usage.input_tokens, read, written) if isinstance(count, int)]
    details = as_object(usage.get("output_tokens_details"))
    return {
        "gen_ai.usage.input_tokens": sum(inputs) if inputs else None,
        "gen_ai.usage.cache_read.input_tokens": read,
        "gen_ai.usage.cache_write.input_tokens": written,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": details.get("thinking_tokens"),
        "rillet.usage.incomplete": usage.incomplete or None,
    }


def _server(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return {"server.address": parts.hostname, "server.port": port}
