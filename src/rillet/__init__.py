"""A client for Claude's Messages API: the whole answer, once, or a clear error that carries what
did arrive."""

from typing import TYPE_CHECKING

from ._client.settings import Limiter, Route
from ._options import NOT_GIVEN, Retry, Timeouts
from ._sync.client import Client
from ._sync.stream import Stream
from ._types.blocks import ContentBlock, TextBlock, ThinkingBlock, ToolUseBlock
from ._types.errors import (
    AnthropicError,
    APIConnectionError,
    APIError,
    APIResponseValidationError,
    APIStatusError,
    APITimeoutError,
    ApprovalPending,
    AuthenticationError,
    BadRequestError,
    BudgetError,
    ConflictError,
    ContentTooLargeError,
    ContextOverflowError,
    CredentialsError,
    DeadlineExceededError,
    Error,
    GatewayTimeoutError,
    InternalServerError,
    JournalError,
    NotFoundError,
    OutputError,
    OverloadedError,
    PaymentRequiredError,
    PermissionDeniedError,
    RateLimitError,
    RequestTimeoutError,
    RequestTooLargeError,
    ResponseTooLargeError,
    RewindError,
    ServiceUnavailableError,
    StreamClosedError,
    TurnLimitError,
    UnknownRunError,
    UnprocessableEntityError,
    UsageError,
)
from ._types.events import (
    CompactionEvent,
    Event,
    NoticeEvent,
    RetryEvent,
    RewindEvent,
    ToolResultEvent,
    ToolStartEvent,
    TurnEndEvent,
)
from ._types.message import Attempt, Message, Usage
from ._types.tool_input import parse_tool_input
from ._version import __version__

if TYPE_CHECKING:
    from ._async.client import AsyncClient
    from ._async.run import AsyncRun
    from ._async.stream import AsyncStream
    from ._endpoints.bedrock import Bedrock
    from ._endpoints.foundry import Foundry
    from ._endpoints.vertex import Vertex
    from ._integrations.recorder import Recorder
    from ._journal.worker import Journal
    from ._proxy.async_transport import AsyncTransport
    from ._proxy.transport import Transport
    from ._runs.stored import RunSummary, StoredRun
    from ._stream.sdk_events import InputJsonEvent, StreamEvent, TextEvent, ThinkingEvent
    from ._sync.run import Run
    from ._tools.mcp import mcp_tools
    from ._tools.tool import Tool, tool
    from ._types.tool_input import InputPreview
else:
    # Loading these, asyncio above all, would slow the start of every program with no use for them.
    _LOADED_ON_USE = {
        "AsyncClient": "._async.client",
        "AsyncRun": "._async.run",
        "AsyncStream": "._async.stream",
        "AsyncTransport": "._proxy.async_transport",
        "Bedrock": "._endpoints.bedrock",
        "Foundry": "._endpoints.foundry",
        "InputJsonEvent": "._stream.sdk_events",
        "InputPreview": "._types.tool_input",
        "Journal": "._journal.worker",
        "Recorder": "._integrations.recorder",
        "Run": "._sync.run",
        "RunSummary": "._runs.stored",
        "StoredRun": "._runs.stored",
        "StreamEvent": "._stream.sdk_events",
        "TextEvent": "._stream.sdk_events",
        "ThinkingEvent": "._stream.sdk_events",
        "Tool": "._tools.tool",
        "Transport": "._proxy.transport",
        "Vertex": "._endpoints.vertex",
        "mcp_tools": "._tools.mcp",
        "tool": "._tools.tool",
    }

    def __getattr__(name):
        if name in _LOADED_ON_USE:
            from importlib import import_module

            # Kept, or a sandbox such as Temporal's would import it again under its own rules.
            globals()[name] = getattr(import_module(_LOADED_ON_USE[name], __name__), name)
            return globals()[name]
        raise AttributeError(f"module 'rillet' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "NOT_GIVEN",
    "APIConnectionError",
    "APIError",
    "APIResponseValidationError",
    "APIStatusError",
    "APITimeoutError",
    "AnthropicError",
    "ApprovalPending",
    "AsyncClient",
    "AsyncRun",
    "AsyncStream",
    "AsyncTransport",
    "Attempt",
    "AuthenticationError",
    "BadRequestError",
    "Bedrock",
    "BudgetError",
    "Client",
    "CompactionEvent",
    "ConflictError",
    "ContentBlock",
    "ContentTooLargeError",
    "ContextOverflowError",
    "CredentialsError",
    "DeadlineExceededError",
    "Error",
    "Event",
    "Foundry",
    "GatewayTimeoutError",
    "InputJsonEvent",
    "InputPreview",
    "InternalServerError",
    "Journal",
    "JournalError",
    "Limiter",
    "Message",
    "NotFoundError",
    "NoticeEvent",
    "OutputError",
    "OverloadedError",
    "PaymentRequiredError",
    "PermissionDeniedError",
    "RateLimitError",
    "Recorder",
    "RequestTimeoutError",
    "RequestTooLargeError",
    "ResponseTooLargeError",
    "Retry",
    "RetryEvent",
    "RewindError",
    "RewindEvent",
    "Route",
    "Run",
    "RunSummary",
    "ServiceUnavailableError",
    "StoredRun",
    "Stream",
    "StreamClosedError",
    "StreamEvent",
    "TextBlock",
    "TextEvent",
    "ThinkingBlock",
    "ThinkingEvent",
    "Timeouts",
    "Tool",
    "ToolResultEvent",
    "ToolStartEvent",
    "ToolUseBlock",
    "Transport",
    "TurnEndEvent",
    "TurnLimitError",
    "UnknownRunError",
    "UnprocessableEntityError",
    "Usage",
    "UsageError",
    "Vertex",
    "__version__",
    "mcp_tools",
    "parse_tool_input",
    "tool",
]
