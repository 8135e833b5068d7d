"""The HTTP of a relay: which headers go on, and failures in the API's shape."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from wsgiref.util import is_hop_by_hop

from .._json import Json, as_object, dump_json
from .._types.errors import (
    ADVICE,
    STATUS_OF_TYPE,
    APIStatusError,
    APITimeoutError,
    Error,
    Remedy,
    UsageError,
)

HeaderList = list[tuple[str, str]]
Advice = Mapping[Remedy, str]

MESSAGES_ENDING = re.compile(r"/v1/+messages/*$")

JSON_TYPE = ("content-type", "application/json")
NO_RETRY = ("x-should-retry", "false")
# For a body that is decoded on the way, and may be written anew.
OF_ENCODED_BODY = ("accept-encoding", "content-encoding", "content-length")
_ALSO_HOP_BY_HOP = ("expect", "host", "proxy-connection", "trailer")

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
_TYPE_OF_STATUS = {status: kind for kind, status in STATUS_OF_TYPE.items()}


class ErrorResponse(NamedTuple):
    status: int
    headers: HeaderList
    body: bytes


class Refusal(Exception):
    """The proxy answers a request with an error of its own."""

    def __init__(self, status: int, message: str, may_retry: bool = False) -> None:
        body = dump_json(error_document(status, f"rillet: {message}"))
        headers = [JSON_TYPE] if may_retry else [JSON_TYPE, NO_RETRY]
        self.response = ErrorResponse(status, headers, body)


def end_to_end(headers: Iterable[tuple[str, str]], without: Iterable[str] = ()) -> HeaderList:
    """`headers` in lower case, less those that concern only one connection (RFC 9110, 7.6.1)."""
    lowered = [(name.lower(), value) for name, value in headers]
    listed = ",".join(value for name, value in lowered if name == "connection").lower()
    dropped = {*_ALSO_HOP_BY_HOP, *without, *map(str.strip, listed.split(","))}
    return [(name, text) for name, text in lowered if not (name in dropped or is_hop_by_hop(name))]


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


def error_document(status: int, message: str, **more: object) -> Json:
    kind = _TYPE_OF_STATUS.get(status) or _TYPE_OF_STATUS[500 if status >= 500 else 400]
    return {"type": "error", "error": {"type": kind, "message": message, **more}}
