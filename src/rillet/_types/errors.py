"""The errors, and what to do about each. The status classes have the official SDK's names.

A program reads the code in `error.remedy`; a person, the sentence that stands for it.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

from .blocks import ToolUseBlock
from .http import Headers, Response
from .message import Attempt, Message

Remedy = Literal[
    "allow_server_tool_rerun",
    "call_again",
    "check_aws_credentials",
    "check_base_url",
    "check_billing",
    "check_deployment",
    "check_foundry_credentials",
    "check_gateway",
    "check_google_credentials",
    "check_key",
    "check_model",
    "check_model_access",
    "check_network",
    "check_permissions",
    "check_proxy",
    "check_region",
    "check_setup",
    "check_tool_input",
    "correct_request",
    "give_base_url",
    "give_verdict",
    "new_run",
    "pass_key_on_purpose",
    "raise_connect_timeout",
    "raise_file_limit",
    "raise_max_cost",
    "raise_max_tokens",
    "raise_max_turns",
    "raise_max_wait",
    "raise_progress_timeout",
    "raise_quota",
    "raise_read_timeout",
    "raise_spend_limit",
    "raise_total_timeout",
    "raise_write_timeout",
    "read_new_answer",
    "read_to_end",
    "reword_request",
    "relax_tool_choice",
    "send_less",
    "server_fault",
    "set_api_key",
    "set_aws_credentials",
    "set_aws_region",
    "set_foundry_key",
    "set_foundry_resource",
    "set_google_credentials",
    "set_vertex_project",
    "set_vertex_region",
    "shorten_conversation",
    "slow_down",
    "trust_ca",
    "try_again",
    "try_later",
    "use_inference_profile",
    "use_redirect_target",
    "use_streaming",
]

ADVICE: dict[Remedy, str] = {
    "allow_server_tool_rerun": "To allow that, pass Retry(rerun_server_tools=True).",
    "call_again": "Make the same call again to go on.",
    "check_aws_credentials": (
        "Check the AWS credentials or the Bedrock API key, and renew them if they have expired."
    ),
    "check_base_url": "Check the base URL, and any proxy or login page on the way.",
    "check_billing": "Check the account's billing.",
    "check_deployment": "Check the resource, and that model= is the name of a deployment in it.",
    "check_foundry_credentials": (
        "Check the Foundry API key, or that the token is current and is for the scope "
        "https://ai.azure.com/.default."
    ),
    "check_gateway": "Check the gateway.",
    "check_google_credentials": (
        "Renew the access token, or log in again with: gcloud auth application-default login"
    ),
    "check_key": "Check the API key.",
    "check_model": "Check the model's name and the base URL.",
    "check_model_access": (
        "Check that the model is enabled for this cloud account, and that these credentials may "
        "call it."
    ),
    "check_network": "Check the URL and the network.",
    "check_permissions": "Check that the key may use this model and workspace.",
    "check_proxy": "Check the proxy, and its address and login in HTTPS_PROXY or ALL_PROXY.",
    "check_region": "Check the model's id on this platform, and that the region offers the model.",
    "check_setup": "Check how the client is set up.",
    "check_tool_input": "The model or a gateway spoils the JSON; try another, or a strict tool.",
    "correct_request": "Correct the request.",
    "give_base_url": "Give a valid one in base_url= or ANTHROPIC_BASE_URL.",
    "give_verdict": "Give each verdict to runs.approve(), and then make the same call again.",
    "new_run": "To send another, delete the run or use a new id.",
    "pass_key_on_purpose": (
        "Pass that server's key as api_key=. If it needs your Anthropic key, pass that, or name "
        "the server in ANTHROPIC_BASE_URL."
    ),
    "raise_connect_timeout": "Try again, or raise Timeouts(connect=...).",
    "raise_file_limit": "Raise the limit on open files (ulimit -n), or make fewer calls at once.",
    "raise_max_cost": "Go on under a higher max_cost, from run.messages or with the same run_id.",
    "raise_max_tokens": "Raise max_tokens.",
    "raise_max_turns": "Raise max_turns, or go on from run.messages.",
    "raise_max_wait": "Try again later, or raise Retry(max_wait=...).",
    "raise_progress_timeout": "Try again, or raise Timeouts(progress=...).",
    "raise_quota": "Try again later or in another region, or ask the platform for a higher quota.",
    "raise_read_timeout": "Try again, or raise Timeouts(read=...).",
    "raise_spend_limit": "A spend limit was reached; raise it.",
    "raise_total_timeout": "Try again, or raise Timeouts(total=...).",
    "raise_write_timeout": "Try again, or raise Timeouts(write=...).",
    "read_new_answer": (
        "Call get_final_message() for the whole new answer, or read stream.events(), "
        "which has a rewind event."
    ),
    "read_to_end": (
        "What arrived is in error.partial. To get all of it, read to the end inside the with block."
    ),
    "reword_request": "A content filter stopped it; change what the request asks for.",
    "relax_tool_choice": 'After the first turn, set run.params["tool_choice"] = {"type": "auto"}.',
    "send_less": "Send a smaller request.",
    "server_fault": "The fault is the server's; try again later.",
    "set_api_key": "Set ANTHROPIC_API_KEY in the environment, or pass api_key= to the client.",
    "set_aws_credentials": (
        "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a Bedrock API key in"
        " AWS_BEARER_TOKEN_BEDROCK."
    ),
    "set_aws_region": "Set AWS_REGION, or pass aws_region= to Bedrock().",
    "set_foundry_key": (
        "Set ANTHROPIC_FOUNDRY_API_KEY, or pass api_key= or azure_ad_token_provider= to Foundry()."
    ),
    "set_foundry_resource": "Set ANTHROPIC_FOUNDRY_RESOURCE, or pass resource= to Foundry().",
    "set_google_credentials": (
        "Set GOOGLE_APPLICATION_CREDENTIALS, or log in with: gcloud auth application-default login"
    ),
    "set_vertex_project": "Set ANTHROPIC_VERTEX_PROJECT_ID, or pass project_id= to Vertex().",
    "set_vertex_region": "Set CLOUD_ML_REGION, or pass region= to Vertex().",
    "shorten_conversation": "Shorten the conversation, or lower max_tokens.",
    "slow_down": "Try again later, or send fewer requests.",
    "trust_ca": "For a private CA, set SSL_CERT_FILE to its certificate.",
    "try_again": "Try again.",
    "try_later": "Try again later.",
    "use_inference_profile": (
        'Give an inference profile as the model: put "global.", "us." or "eu." before its id.'
    ),
    "use_redirect_target": "Redirects are not followed; use that address as the base URL.",
    "use_streaming": "Use messages.stream().",
}


class Error(Exception):
    """The base of every error that rillet raises. Its text names the cause and the remedy."""

    cause: str = ""
    """What went wrong."""
    remedy: Remedy | None = None
    """A code for the advice that follows the cause in the error's text, if any does."""
    partial: Message | None = None
    """The message as the caller last saw it; `None` if it had not begun."""
    attempts: tuple[Attempt, ...] = ()
    request_id: str | None = None

    def __init__(self, *args: object, remedy: Remedy | None = None) -> None:
        super().__init__(*args)
        self.cause = super().__str__()
        if remedy:
            self._extended("", remedy)

    def _extended(self, more_cause: str, remedy: Remedy | None = None) -> Self:
        self.cause, self.remedy = f"{self.cause} {more_cause}".rstrip(), remedy or self.remedy
        self.args = (f"{self.cause} {ADVICE[self.remedy]}" if self.remedy else self.cause,)
        return self

    @property
    def message(self) -> str:
        return str(self)


class UsageError(Error, ValueError, TypeError):
    """An argument or a setting is wrong. Nothing was sent."""


class CredentialsError(UsageError):
    """The key is missing, or cannot be a key."""


class UnknownRunError(UsageError):
    """The journal has no run of that id."""


class JournalError(Error):
    """The journal cannot be read or written. No tool starts until it can."""


class ApprovalPending(Error):
    """The run waits in its journal for a verdict on each of `calls`."""

    calls: Sequence[ToolUseBlock] = ()


class StreamClosedError(Error):
    """The stream was closed before its answer was complete."""


class RewindError(Error):
    """Text that a view has delivered was taken back, and that view cannot say so."""


class TurnLimitError(Error):
    """The tool loop reached `max_turns`, or its calls' input failed to parse turn after turn."""


class BudgetError(Error):
    """The run has cost its `max_cost`, so it sends no further request."""


class OutputError(Error):
    """The answer is no value of the `output_format`. The message is in `partial`."""


class APIError(Error):
    """The server or the network failed the call."""

    body: Any = None


class APIConnectionError(APIError):
    """The connection failed, or the answer was cut."""


class APITimeoutError(APIConnectionError):
    """One of the `Timeouts` ran out."""


class APIResponseValidationError(APIError):
    """The body is not what the Messages API sends."""


class ResponseTooLargeError(APIError):
    """An event or a message is past its size limit."""


class APIStatusError(APIError):
    """An error response. An error inside a stream has the status that its type stands for."""

    status_code: int
    response: Response
    type: str | None = None
    error_code: str | None = None

    @property
    def headers(self) -> Headers:
        return self.response.headers


class BadRequestError(APIStatusError):
    status_code = 400


class ContextOverflowError(BadRequestError):
    """The request does not fit the model's context window, whatever status the server gave."""


class AuthenticationError(APIStatusError):
    status_code = 401


class PaymentRequiredError(APIStatusError):
    status_code = 402


class PermissionDeniedError(APIStatusError):
    status_code = 403


class NotFoundError(APIStatusError):
    status_code = 404


class RequestTimeoutError(APIStatusError):
    status_code = 408


class ConflictError(APIStatusError):
    status_code = 409


class ContentTooLargeError(APIStatusError):
    status_code = 413


class UnprocessableEntityError(APIStatusError):
    status_code = 422


class RateLimitError(APIStatusError):
    status_code = 429


class InternalServerError(APIStatusError):
    """Any 5xx."""

    status_code = 500


class ServiceUnavailableError(InternalServerError):
    status_code = 503


class GatewayTimeoutError(InternalServerError):
    status_code = 504


class OverloadedError(InternalServerError):
    status_code = 529


# The official SDK's other names for the same things.
AnthropicError = Error
RequestTooLargeError = ContentTooLargeError
DeadlineExceededError = GatewayTimeoutError

STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "conflict_error": 409,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_BY_STATUS = {
    error.status_code: error
    for error in (*APIStatusError.__subclasses__(), *InternalServerError.__subclasses__())
}


def class_for_status(status: int) -> type[APIStatusError]:
    return _BY_STATUS.get(status, InternalServerError if status >= 500 else APIStatusError)
