"""Failures in the API's shape, for a client that knows nothing of rillet's errors."""

from collections.abc import Mapping
from typing import NamedTuple

from .._json import Json, as_object, dump_json
from .._types.errors import (
    STATUS_OF_TYPE,
    APIStatusError,
    APITimeoutError,
    Error,
    UsageError,
)
from .._types.remedies import ADVICE, Remedy
from .headers import HeaderList

Advice = Mapping[Remedy, str]

_RAISE_TIMEOUT = "Try again, or raise the proxy's --timeout."
# The library's own advice for these names methods that the client does not have.
RELAY_ADVICE: Advice = ADVICE | {
    "read_new_answer": 'Send the request again. With hold="all" this cannot happen.',
    "use_streaming": "Stream the answer.",
}
PROXY_ADVICE: Advice = {
    **RELAY_ADVICE,
    "allow_server_tool_rerun": "To allow that, start the proxy with --rerun-server-tools.",
    "check_base_url": "Check the base URL in the proxy's --upstream, and any login page.",
    "raise_connect_timeout": _RAISE_TIMEOUT,
    "raise_max_wait": "Try again later, or raise the proxy's --max-wait.",
    "raise_progress_timeout": _RAISE_TIMEOUT,
    "raise_read_timeout": _RAISE_TIMEOUT,
    "raise_total_timeout": "Try again, or raise the proxy's --total-timeout.",
    "raise_write_timeout": _RAISE_TIMEOUT,
    "read_new_answer": "Send the request again. With the proxy's --hold all this cannot happen.",
}
NO_RETRY = ("x-should-retry", "false")
JSON_TYPE = ("content-type", "application/json")

_TYPE_OF_STATUS = {status: kind for kind, status in STATUS_OF_TYPE.items()}


class ErrorResponse(NamedTuple):
    status: int
    headers: HeaderList
    body: bytes


def error_document(status: int, message: str) -> Json:
    kind = _TYPE_OF_STATUS.get(status) or _TYPE_OF_STATUS[500 if status >= 500 else 400]
    return {"type": "error", "error": {"type": kind, "message": message}}


def own_error(status: int, message: str, may_retry: bool = False) -> ErrorResponse:
    body = dump_json(error_document(status, f"rillet: {message}"))
    return ErrorResponse(status, [JSON_TYPE] if may_retry else [JSON_TYPE, NO_RETRY], body)


def status_of(error: Error) -> int:
    if isinstance(error, APIStatusError):
        return error.status_code
    if isinstance(error, UsageError):
        return 400
    return 504 if isinstance(error, APITimeoutError) else 502


def describe(error: Error, advice: Advice) -> str:
    return f"rillet: {error.cause} {advice[error.remedy] if error.remedy else ''}".rstrip()


def document_of(error: Error, advice: Advice) -> Json:
    """The server's own words where it used the API's shape, since some clients act on them."""
    if isinstance(error, APIStatusError):
        body = as_object(error.body)
        report = as_object(body.get("error"))
        if body.get("type") == "error" and "type" in report and "message" in report:
            return body
    return error_document(status_of(error), describe(error, advice))
