"""Each API call, from a caller's keywords to a stream state that either shell can run."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .._core import operations
from .._core.context import CallContext
from .._core.observer import Observer
from .._core.spec import CallSpec, Operation
from .._core.steps import Flow
from .._options import is_given
from .._stream.inbox import Inbox
from .._stream.state import StreamState
from .._types.message import Message, ModelList, TokenCount
from .arguments import call_spec
from .settings import Settings

if TYPE_CHECKING:
    from .._integrations.otel import Tracing
    from .._stream.parsed import OutputFormat

T = TypeVar("T")
Arguments = Mapping[str, Any]


def message_flow(
    settings: Settings,
    arguments: Arguments,
    inbox: Inbox,
    streamed: bool,
    tracing: "Tracing | None" = None,
) -> Flow[Message]:
    """The arguments are checked and copied now, although nothing is sent yet."""
    spec = call_spec(settings, "messages", arguments, streamed)
    context = call_context(settings, arguments, inbox)
    return operations.create_message(spec, tracing.call(context) if tracing else context)


def message(
    settings: Settings, arguments: Arguments, streamed: bool, parses: bool = False
) -> StreamState[Message]:
    """With `parses`, the call takes an `output_format`."""
    inbox = Inbox()
    arguments, output = output_format(arguments) if parses else (arguments, None)
    flow = message_flow(settings, arguments, inbox, streamed, tracing_for(settings))
    return StreamState(inbox, output.parsing(flow) if output else flow, settings.hold)


def count_tokens(settings: Settings, arguments: Arguments) -> StreamState[TokenCount]:
    arguments, _ = output_format(arguments)
    return _document_call(settings, arguments, "count_tokens", operations.count_tokens)


def output_format(arguments: Arguments) -> "tuple[dict[str, Any], OutputFormat | None]":
    """The arguments with any `output_format` as the API takes it, and the reader of the answer."""
    kind = arguments.get("output_format")
    if kind is None or not is_given(kind):
        return dict(arguments), None
    from .._stream.parsed import OutputFormat

    output = OutputFormat(kind)
    return output.request(arguments), output


def tracing_for(settings: Settings) -> "Tracing | None":
    """Tracing under the caller's current span. Ask at the call: steps may run in another thread."""
    if "opentelemetry.trace" not in sys.modules or not settings.open_telemetry:
        return None
    from .._integrations.otel import Tracing

    return Tracing.current()


def list_models(settings: Settings, arguments: Arguments) -> StreamState[ModelList]:
    return _document_call(settings, arguments, "list_models", operations.list_models)


def _document_call(
    settings: Settings,
    arguments: Arguments,
    operation: Operation,
    flow: Callable[[CallSpec, CallContext], Flow[T]],
) -> StreamState[T]:
    inbox, spec = Inbox(), call_spec(settings, operation, arguments)
    return StreamState(inbox, flow(spec, call_context(settings, arguments, inbox)))


def call_context(settings: Settings, arguments: Arguments, inbox: Inbox) -> CallContext:
    observers: list[Observer] = [inbox]
    if recorder := arguments.get("recorder"):
        from .._integrations.recorder import RecordingObserver

        observers.append(RecordingObserver(recorder))
    return CallContext(
        settings.target,
        settings.limiter,
        settings.clock,
        observers,
        inbox.queue,
        settings.failover,
        inbox.mends,
    )
