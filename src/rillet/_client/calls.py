"""What both clients share: each call, from its keywords to a state that either shell can run."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from .._core import call
from .._core.log import Log
from .._core.routes import CallContext, Fallback
from .._core.spec import CallSpec, Endpoint, Operation
from .._core.steps import Flow
from .._options import Retry, Timeouts, is_given
from .._stream.state import StreamState
from .._types.message import Message, ModelList, TokenCount
from .arguments import call_spec
from .settings import Policy, Settings

if TYPE_CHECKING:
    from .._integrations.otel import Tracing
    from .._schema.output import OutputFormat

T = TypeVar("T")
Arguments = Mapping[str, Any]


def message(
    settings: Settings, arguments: Arguments, streamed: bool, parses: bool = False
) -> StreamState[Message]:
    """The arguments are checked and encoded now, although nothing is sent yet.

    With `parses`, the call takes an `output_format`.
    """
    arguments, output = output_format(arguments) if parses else (arguments, None)
    spec = call_spec(settings, "messages", arguments, streamed)
    context, _ = client_context(settings, arguments)
    flow = call.create_message(spec, context)
    return StreamState(context.log, output.parsing(flow) if output else flow, settings.hold)


def count_tokens(settings: Settings, arguments: Arguments) -> StreamState[TokenCount]:
    arguments, _ = output_format(arguments)
    return _document_call(settings, arguments, "count_tokens", call.count_tokens)


def list_models(settings: Settings, arguments: Arguments) -> StreamState[ModelList]:
    return _document_call(settings, arguments, "list_models", call.list_models)


def _document_call(
    settings: Settings,
    arguments: Arguments,
    operation: Operation,
    flow: Callable[[CallSpec, CallContext], Flow[T]],
) -> StreamState[T]:
    spec = call_spec(settings, operation, arguments)
    context, _ = client_context(settings, arguments, is_traced=False)
    return StreamState(context.log, flow(spec, context))


def output_format(arguments: Arguments) -> "tuple[dict[str, Any], OutputFormat | None]":
    """The arguments with any `output_format` as the API takes it, and the reader of the answer."""
    kind = arguments.get("output_format")
    if kind is None or not is_given(kind):
        return dict(arguments), None
    from .._schema.output import OutputFormat

    output = OutputFormat(kind)
    return output.request(arguments), output


def client_context(
    settings: Settings, arguments: Arguments, is_traced: bool = True
) -> "tuple[CallContext, Tracing | None]":
    context, tracing = call_context(settings, settings.endpoint, settings.failover, is_traced)
    if recorder := arguments.get("recorder"):
        from .._integrations.recorder import RecordingObserver

        context.log.observers.append(RecordingObserver(recorder))
        context.log.wants_chunks = True
    return context, tracing


def call_context(
    policy: Policy,
    endpoint: Endpoint,
    failover: Sequence[Fallback],
    is_traced: bool = True,
    counts_tokens: bool = True,
) -> "tuple[CallContext, Tracing | None]":
    """Spans fall under the current one. Ask at the call: steps may run in another thread."""
    context = CallContext(endpoint, policy.limiter, policy.clock, Log(), failover)
    if is_traced and policy.open_telemetry and "opentelemetry.trace" in sys.modules:
        from .._integrations import otel

        if otel.is_set_up():
            tracing = otel.Tracing(context.log, policy.clock.now, counts_tokens)
            return context._replace(sending=tracing.sending), tracing
    return context, None


if TYPE_CHECKING:
    from .params import ClientOptions

ClientPool = TypeVar("ClientPool")


class BaseClient(Generic[ClientPool]):
    def __init__(self, **options: "Unpack[ClientOptions]") -> None:
        """Credentials and the base URL come from the arguments, else from `ANTHROPIC_API_KEY`,
        `ANTHROPIC_AUTH_TOKEN` and `ANTHROPIC_BASE_URL`. An `http_client` is never closed."""
        self._pool = self._make_pool(options.pop("http_client", None))
        self._settings = Settings(options)

    def _make_pool(self, http_client: Any) -> ClientPool:
        raise NotImplementedError

    def with_options(self, **options: "Unpack[ClientOptions]") -> Self:
        """A client with some options changed, which shares this one's connections."""
        twin = copy.copy(self)
        if (http_client := options.pop("http_client", None)) is not None:
            twin._pool = self._make_pool(http_client)
        twin._settings = Settings(options, self._settings)
        return twin

    @property
    def base_url(self) -> str:
        return self._settings.endpoint.base_url

    @property
    def retry(self) -> Retry:
        return self._settings.retry

    @property
    def max_retries(self) -> int:
        return self.retry.max_retries

    @property
    def timeouts(self) -> Timeouts:
        return self._settings.timeouts

    def __repr__(self) -> str:
        return f"<rillet.{type(self).__name__} {self.base_url}>"


class Resource(Generic[ClientPool]):
    def __init__(self, client: BaseClient[ClientPool]) -> None:
        self._settings = client._settings
        self._pool = client._pool
