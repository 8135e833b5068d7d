"""Each API call, from a caller's keywords to a stream state that either shell can run."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._core import operations
from .._core.context import CallContext
from .._core.spec import CallSpec, Operation
from .._core.steps import Flow
from .._integrations.recorder import RecordingObserver
from .._stream.inbox import Inbox
from .._stream.state import StreamState
from .._types.message import Message, ModelList, TokenCount
from .arguments import call_spec
from .settings import Settings

T = TypeVar("T")
Arguments = Mapping[str, Any]


def message_flow(
    settings: Settings, arguments: Arguments, inbox: Inbox, streamed: bool
) -> Flow[Message]:
    """The arguments are checked and copied now, although nothing is sent yet."""
    spec = call_spec(settings, "messages", arguments, streamed)
    return operations.create_message(spec, _context(settings, arguments, inbox))


def message(settings: Settings, arguments: Arguments, streamed: bool) -> StreamState[Message]:
    inbox = Inbox()
    return StreamState(inbox, message_flow(settings, arguments, inbox, streamed))


def count_tokens(settings: Settings, arguments: Arguments) -> StreamState[TokenCount]:
    return _document_call(settings, arguments, "count_tokens", operations.count_tokens)


def list_models(settings: Settings, arguments: Arguments) -> StreamState[ModelList]:
    return _document_call(settings, arguments, "list_models", operations.list_models)


def _document_call(
    settings: Settings,
    arguments: Arguments,
    operation: Operation,
    flow: Callable[[CallSpec, CallContext], Flow[T]],
) -> StreamState[T]:
    inbox, spec = Inbox(), call_spec(settings, operation, arguments)
    return StreamState(inbox, flow(spec, _context(settings, arguments, inbox)))


def _context(settings: Settings, arguments: Arguments, inbox: Inbox) -> CallContext:
    recorder = arguments.get("recorder")
    observers = [inbox, RecordingObserver(recorder)] if recorder else [inbox]
    return CallContext(settings.target, settings.limiter, settings.clock, observers, inbox.queue)
