"""The errors. The status classes have the official SDK's names."""

from typing import Any, Self

from .http import Headers, Response
from .message import Attempt, Message
from .remedies import ADVICE, Remedy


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


class StreamClosedError(Error):
    """The stream was closed before its answer was complete."""


class RewindError(Error):
    """Text that a view has delivered was taken back, and that view cannot say so."""


class TurnLimitError(Error):
    """The tool loop reached `max_turns`, or its calls' input failed to parse turn after turn."""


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
