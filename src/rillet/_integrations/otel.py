"""Spans by OpenTelemetry's GenAI conventions. They hold no content and no credential.

That is why a failure is recorded by its class alone: an error's text may quote either.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from opentelemetry import context as otel_context
from opentelemetry import trace

from .._core.log import AttemptEnded, CallEnded, CallStarted, Log, RequestSent
from .._core.steps import Flow
from .._json import Json, as_object, without_nulls
from .._types.blocks import ToolUseBlock
from .._types.events import Event, RetryEvent
from .._types.message import Attempt, Usage, total_usage
from .._version import __version__

T = TypeVar("T")

_REQUEST_FIELDS = ("model", "max_tokens", "temperature", "top_p", "top_k")

_as_current = partial(trace.use_span, record_exception=False, set_status_on_exception=False)


class Tracing:
    """Observes a log, and makes its spans under one parent."""

    _call: trace.Span

    def __init__(self, log: Log, now: Callable[[], float], counts_tokens: bool) -> None:
        self._tracer = trace.get_tracer("rillet", __version__)
        self.parent = otel_context.get_current()
        self._log, self._now, self._counts_tokens = log, now, counts_tokens
        # A retry may follow no request at all, as when credentials could not be fetched.
        self._unreported: Attempt | None = None
        self._waiting_since: float | None = None
        log.observers.append(self._observe)

    def start(self, operation: str, subject: object, fields: Json) -> trace.Span:
        return self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            self.parent,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            without_nulls({"gen_ai.operation.name": operation, **fields}),
        )

    def sending(self) -> AbstractContextManager[object]:
        return _as_current(self._call)

    def run(self, flow: Flow[T], model: object, provider: str) -> Flow[T]:
        """`flow` in a span, which becomes the parent. The tokens are on its calls' spans."""
        fields = {"gen_ai.provider.name": provider, "gen_ai.request.model": model}
        span = self.start("invoke_agent", None, fields)
        self.parent = trace.set_span_in_context(span, self.parent)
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
        span = self.start("execute_tool", call.name, fields)
        with _ending(span), _as_current(span):
            yield
            _record(span, error())

    def _observe(self, event: Event) -> None:
        if event.type == "content_block_delta":
            return
        if isinstance(event, CallStarted):
            self._begin_call(event)
        elif isinstance(event, RequestSent):
            provider = {"gen_ai.provider.name": event.request.provider}
            self._call.set_attributes(provider | _server(event.request.url))
        elif isinstance(event, AttemptEnded):
            self._unreported = event.record
        elif isinstance(event, CallEnded):
            self._end_call(event.error)
        elif event.type == "message_start" and self._waiting_since is not None:
            waited = self._now() - self._waiting_since
            self._call.set_attribute("gen_ai.response.time_to_first_chunk", waited)
        elif event.type == "retry":
            self._add_retry(event)
        elif event.type == "rewind":
            self._call.add_event("rillet.rewind", {"index": event.index})

    def _begin_call(self, call: CallStarted) -> None:
        config = as_object(call.request_field("output_config"))
        streamed = call.request_field("stream")
        fields = {
            "gen_ai.provider.name": call.provider,
            **{f"gen_ai.request.{name}": call.request_field(name) for name in _REQUEST_FIELDS},
            "gen_ai.request.stream": streamed is True,
            "gen_ai.request.reasoning.level": config.get("effort"),
            "gen_ai.output.type": "json" if config.get("format") else None,
            **_server(call.base_url),
        }
        self._call = self.start("chat", call.request_field("model"), fields)
        self._waiting_since, self._unreported = self._now() if streamed else None, None

    def _add_retry(self, event: RetryEvent) -> None:
        fields: Json = {
            "attempt": event.attempt,
            "delay": event.delay,
            "error.type": type(event.error).__name__,
            "next_model": event.get("model"),
        }
        if failed := self._unreported:
            usage, self._unreported = failed.usage, None
            fields |= {"outcome": failed.outcome, "input_tokens": usage.input_tokens}
        self._call.add_event("rillet.retry", without_nulls(fields))

    def _end_call(self, error: BaseException | None) -> None:
        attempts = self._log.attempts
        fields: Json = {"rillet.attempts": len(attempts)}
        if attempts:
            fields["anthropic.request.id"] = attempts[-1].request_id
        if error is None:
            answer = self._log.ahead().build()
            fields["gen_ai.response.id"] = answer.get("id")
            fields["gen_ai.response.model"] = answer.get("model")
            fields["gen_ai.response.finish_reasons"] = [answer.get("stop_reason")]
        if self._counts_tokens:
            fields |= _token_counts(total_usage(attempts))
        self._call.set_attributes(without_nulls(fields))
        _record(self._call, error)
        self._call.end()


def is_set_up() -> bool:
    unset = trace.ProxyTracerProvider | trace.NoOpTracerProvider
    return not isinstance(trace.get_tracer_provider(), unset)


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
