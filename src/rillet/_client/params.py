"""The keywords of each call, for type checkers and editors. Nothing imports this at run time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, Required

from typing_extensions import TypedDict

from .._endpoints.platform import Platform
from .._integrations.recorder import Recorder
from .._journal.worker import Journal
from .._options import Hold, NotGiven, Recovery, Retry, Timeouts
from .._types.blocks import ToolUseBlock
from .settings import Limiter, Route


class RecoveryOptions(TypedDict, total=False):
    """What a transport takes too."""

    open_telemetry: bool
    failover: Sequence[Route]
    limiter: Limiter
    recovery: Recovery
    hold: Hold
    retry: Retry
    timeouts: Timeouts
    max_retries: int
    timeout: Any


class ClientOptions(RecoveryOptions, total=False):
    api_key: str | None
    auth_token: str | None
    base_url: Any
    platform: Platform | None
    http_client: Any
    journal: Journal | None
    default_headers: Mapping[str, str | None] | None
    default_query: Mapping[str, object] | None


# mypy does not know `extra_items`, so under mypy an unknown field goes in `extra_body`.
class CallOptions(TypedDict, total=False, extra_items=Any):  # type: ignore[call-arg]
    betas: Iterable[str] | NotGiven
    extra_headers: Mapping[str, str | None] | None
    extra_query: Mapping[str, object] | None
    extra_body: Mapping[str, object] | None
    timeout: Any
    workspace_id: str | NotGiven
    user_profile_id: str | NotGiven
    recorder: Recorder | None


class ResumeParams(CallOptions, total=False):
    tools: Iterable[Any]
    approve: Callable[[ToolUseBlock], Any] | None
    max_turns: int | None
    sequential: bool | None
    compact_at: int | None
    max_cost: float | Decimal | None
    max_answer_tokens: int | None
    output_format: Any
    mcp_servers: Iterable[Mapping[str, Any]]


class PromptParams(CallOptions, total=False):
    model: Required[str]
    messages: Required[Iterable[Any]]
    system: str | Iterable[Any] | NotGiven
    tools: Iterable[Any] | NotGiven
    tool_choice: Mapping[str, Any] | NotGiven
    thinking: Mapping[str, Any] | NotGiven
    output_config: Mapping[str, Any] | NotGiven
    cache_control: Mapping[str, Any] | Literal["auto"] | NotGiven | None
    speed: str | NotGiven | None
    billing_policy: Any
    compaction: Mapping[str, Any] | NotGiven | None
    context_management: Mapping[str, Any] | NotGiven | None
    mcp_servers: Iterable[Mapping[str, Any]] | NotGiven
    resumption: Mapping[str, Any] | NotGiven | None


class MessageParams(PromptParams, total=False):
    max_tokens: Required[int]
    max_answer_tokens: int | None
    run_id: str | None
    stop_sequences: Iterable[str] | NotGiven
    metadata: Mapping[str, Any] | NotGiven
    container: str | Mapping[str, Any] | NotGiven | None
    diagnostics: Mapping[str, Any] | NotGiven | None
    inference_geo: str | NotGiven | None
    service_tier: str | NotGiven
    fallbacks: str | Iterable[Mapping[str, Any]] | NotGiven | None
    fallback_credit_token: str | Mapping[str, Any] | NotGiven | None
    server_timeout_minutes: int | NotGiven | None
    thread: Mapping[str, Any] | NotGiven | None
    temperature: float | NotGiven
    top_p: float | NotGiven
    top_k: int | NotGiven
