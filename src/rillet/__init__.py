"""A client for Claude's Messages API: the whole answer, once, or a clear error that carries what
did arrive."""

from typing import TYPE_CHECKING

from ._client.settings import Limiter as Limiter
from ._client.settings import Route as Route
from ._options import NOT_GIVEN as NOT_GIVEN
from ._options import Retry as Retry
from ._options import Timeouts as Timeouts
from ._stream.sdk_events import InputJsonEvent as InputJsonEvent
from ._stream.sdk_events import StreamEvent as StreamEvent
from ._stream.sdk_events import TextEvent as TextEvent
from ._stream.sdk_events import ThinkingEvent as ThinkingEvent
from ._sync.client import Client as Client
from ._sync.stream import Stream as Stream
from ._types.blocks import ContentBlock as ContentBlock
from ._types.blocks import TextBlock as TextBlock
from ._types.blocks import ThinkingBlock as ThinkingBlock
from ._types.blocks import ToolUseBlock as ToolUseBlock
from ._types.errors import AnthropicError as AnthropicError
from ._types.errors import APIConnectionError as APIConnectionError
from ._types.errors import APIError as APIError
from ._types.errors import APIResponseValidationError as APIResponseValidationError
from ._types.errors import APIStatusError as APIStatusError
from ._types.errors import APITimeoutError as APITimeoutError
from ._types.errors import ApprovalPending as ApprovalPending
from ._types.errors import AuthenticationError as AuthenticationError
from ._types.errors import BadRequestError as BadRequestError
from ._types.errors import BudgetError as BudgetError
from ._types.errors import ConflictError as ConflictError
from ._types.errors import ContentTooLargeError as ContentTooLargeError
from ._types.errors import ContextOverflowError as ContextOverflowError
from ._types.errors import CredentialsError as CredentialsError
from ._types.errors import DeadlineExceededError as DeadlineExceededError
from ._types.errors import Error as Error
from ._types.errors import GatewayTimeoutError as GatewayTimeoutError
from ._types.errors import InternalServerError as InternalServerError
from ._types.errors import JournalError as JournalError
from ._types.errors import NotFoundError as NotFoundError
from ._types.errors import OutputError as OutputError
from ._types.errors import OverloadedError as OverloadedError
from ._types.errors import PaymentRequiredError as PaymentRequiredError
from ._types.errors import PermissionDeniedError as PermissionDeniedError
from ._types.errors import RateLimitError as RateLimitError
from ._types.errors import RequestTimeoutError as RequestTimeoutError
from ._types.errors import RequestTooLargeError as RequestTooLargeError
from ._types.errors import ResponseTooLargeError as ResponseTooLargeError
from ._types.errors import RewindError as RewindError
from ._types.errors import ServiceUnavailableError as ServiceUnavailableError
from ._types.errors import StreamClosedError as StreamClosedError
from ._types.errors import TurnLimitError as TurnLimitError
from ._types.errors import UnknownRunError as UnknownRunError
from ._types.errors import UnprocessableEntityError as UnprocessableEntityError
from ._types.errors import UsageError as UsageError
from ._types.events import CompactionEvent as CompactionEvent
from ._types.events import Event as Event
from ._types.events import NoticeEvent as NoticeEvent
from ._types.events import RetryEvent as RetryEvent
from ._types.events import RewindEvent as RewindEvent
from ._types.events import ToolResultEvent as ToolResultEvent
from ._types.events import ToolStartEvent as ToolStartEvent
from ._types.events import TurnEndEvent as TurnEndEvent
from ._types.message import Attempt as Attempt
from ._types.message import Message as Message
from ._types.message import Usage as Usage
from ._types.tool_input import InputPreview as InputPreview
from ._types.tool_input import parse_tool_input as parse_tool_input
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._async.client import AsyncClient as AsyncClient
    from ._async.run import AsyncRun as AsyncRun
    from ._async.stream import AsyncStream as AsyncStream
    from ._endpoints.bedrock import Bedrock as Bedrock
    from ._endpoints.foundry import Foundry as Foundry
    from ._endpoints.vertex import Vertex as Vertex
    from ._integrations.recorder import Recorder as Recorder
    from ._journal.worker import Journal as Journal
    from ._proxy.async_transport import AsyncTransport as AsyncTransport
    from ._proxy.transport import Transport as Transport
    from ._runs.stored import RunSummary as RunSummary
    from ._runs.stored import StoredRun as StoredRun
    from ._sync.run import Run as Run
    from ._tools.mcp import mcp_tools as mcp_tools
    from ._tools.tool import Tool as Tool
    from ._tools.tool import tool as tool
else:
    # Loading these, asyncio above all, would slow the start of every program with no use for them.
    _LOADED_ON_USE = {
        "AsyncClient": "._async.client",
        "AsyncRun": "._async.run",
        "AsyncStream": "._async.stream",
        "AsyncTransport": "._proxy.async_transport",
        "Bedrock": "._endpoints.bedrock",
        "Foundry": "._endpoints.foundry",
        "Journal": "._journal.worker",
        "Recorder": "._integrations.recorder",
        "Run": "._sync.run",
        "RunSummary": "._runs.stored",
        "StoredRun": "._runs.stored",
        "Tool": "._tools.tool",
        "Transport": "._proxy.transport",
        "Vertex": "._endpoints.vertex",
        "mcp_tools": "._tools.mcp",
        "tool": "._tools.tool",
    }
    # Type checkers cannot read this, and take each `X as X` for an export instead.
    __all__ = [name for name in dir() if not name.startswith("_") and name != "TYPE_CHECKING"]
    __all__ += ["__version__", *_LOADED_ON_USE]

    def __getattr__(name):
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'rillet' has no attribute {name!r}")
        from importlib import import_module

        # Kept, or a sandbox such as Temporal's would import it again under its own rules.
        globals()[name] = getattr(import_module(_LOADED_ON_USE[name], __name__), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
