import subprocess
import sys

import rillet
import rillet.testing

PROMISED = """
    ContextOverflowError
    NOT_GIVEN APIConnectionError APIError APIResponseValidationError APIStatusError APITimeoutError
    AnthropicError AsyncClient AsyncRun AsyncStream AuthenticationError BadRequestError Client
    ConflictError ContentBlock ContentTooLargeError CredentialsError DeadlineExceededError Error
    Event GatewayTimeoutError InputPreview InternalServerError Message NotFoundError OverloadedError
    PaymentRequiredError PermissionDeniedError RateLimitError Recorder RequestTimeoutError
    RequestTooLargeError ResponseTooLargeError Retry RewindError Run ServiceUnavailableError Stream
    StreamClosedError StreamEvent TextBlock ThinkingBlock Timeouts Tool ToolUseBlock TurnLimitError
    UnprocessableEntityError Usage UsageError __version__ parse_tool_input tool
    Attempt InputJsonEvent NoticeEvent OutputError RetryEvent RewindEvent TextEvent
    ThinkingEvent ToolResultEvent ToolStartEvent TurnEndEvent mcp_tools
    Bedrock Foundry Vertex Limiter Route
    Transport AsyncTransport
    Journal JournalError ApprovalPending UnknownRunError RunSummary StoredRun
    BudgetError CompactionEvent
"""
PROMISED_FOR_TESTS = """
    Cut ErrorEvent FakeServer Raw Reply Request Stall Status Thinking ToolCall replay
"""


def test_the_exports_are_the_promised_names():
    for module, names in ((rillet, PROMISED), (rillet.testing, PROMISED_FOR_TESTS)):
        assert sorted(module.__all__) == sorted(names.split())
        assert all(hasattr(module, name) for name in module.__all__)


def test_every_error_is_a_rillet_error():
    errors = [getattr(rillet, name) for name in rillet.__all__ if name.endswith("Error")]
    assert all(issubclass(error, rillet.Error) for error in errors)


def test_importing_loads_no_library_of_the_command_or_of_an_extra():
    program = "import sys, rillet; rillet.Client(); rillet.AsyncClient(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "rillet" in loaded
    unwanted = {"click", "rich", "prompt_toolkit", "pygments", "markdown_it", "aiohttp", "pydantic"}
    unwanted |= {"jsonschema", "docstring_parser", "mcp", "opentelemetry", "rillet._tools"}
    unwanted |= {"botocore", "google.auth", "redis", "sqlite3", "rillet._journal", "genai_prices"}
    assert not unwanted & set(loaded)
