"""What went wrong with one request, and how long to wait before another on the same route."""

from typing import Literal, NamedTuple

from .._json import as_object, dump_json, parse_json
from .._options import Retry, Timeouts
from .._types.errors import (
    APIConnectionError,
    APIResponseValidationError,
    APIStatusError,
    APITimeoutError,
    ContextOverflowError,
    CredentialsError,
    Error,
    Remedy,
    ResponseTooLargeError,
    UsageError,
    class_for_status,
)
from .._types.http import Request, Response
from .._types.message import NEVER_SENT, Attempt
from .._wire.errors import (
    AmbiguousContinuation,
    ErrorMeaning,
    InStreamError,
    NotAnAPIResponse,
    ResponseError,
    TooLarge,
    read_error,
)
from .spec import CallSpec, Endpoint
from .steps import TransportFailure

_JITTER_SHARE = 0.25
_MAX_JITTER = 2.0

Kind = Literal["network", "server", "rate_limit", "ambiguous_reply", "route_closed", "final"]


class Failure(NamedTuple):
    kind: Kind
    """With "final", sending the same request again cannot help. With "route_closed" it can
    help only on another route."""
    outcome: str
    """Its name in `Attempt.outcome`."""
    error: Error
    retry_after: float | None = None
    """The seconds that the server asks us to wait."""

    @property
    def may_have_run(self) -> bool:
        """Whether a model may have begun work on the request."""
        if isinstance(self.error, APIStatusError):
            status = self.error.response.status_code
            return status // 100 in (2, 5) and status != 529
        was_unsent = self.error.remedy in ("raise_connect_timeout", "raise_write_timeout")
        return not (was_unsent or self.outcome in NEVER_SENT)

    @property
    def concerns_one_call(self) -> bool:
        """Whether the cause is in this call's customer or schemas, and tells nothing of others."""
        code = self.error.error_code if isinstance(self.error, APIStatusError) else None
        return str(code).startswith(("linked_organization_", "schema_compilation_"))


_TIMEOUTS: dict[str, tuple[str, Remedy]] = {
    "connect": ("No connection to {url} was made", "raise_connect_timeout"),
    "write": ("{url} took no more of the request", "raise_write_timeout"),
    "read": ("{url} sent nothing", "raise_read_timeout"),
    "progress": ("{url} sent only pings, and no more of the answer,", "raise_progress_timeout"),
    "total": ("The call to {url} did not finish", "raise_total_timeout"),
}
_DROPPED = "The connection to {url} was dropped ({detail})."
_TRANSPORT_FAILURES: dict[str, tuple[Kind, str, Remedy]] = {
    "unreachable": ("network", "Could not connect to {url} ({detail}).", "check_network"),
    "dropped": ("network", _DROPPED, "try_again"),
    "stale_connection": ("network", _DROPPED, "try_again"),
    "proxy": ("network", "Could not reach {url} through the proxy ({detail}).", "check_proxy"),
    "proxy_auth": ("final", "The proxy wants a valid login ({detail}).", "check_proxy"),
    "certificate": ("final", "The certificate of {url} is not trusted ({detail}).", "trust_ca"),
    "client_error": ("final", "Your HTTP client failed on {url} ({detail}).", "check_setup"),
    "misuse": ("final", "The request to {url} cannot be sent: {detail}.", "check_setup"),
    "no_descriptor": (
        "final",
        "Too many files are open: no file descriptor came free to connect to {url}.",
        "raise_file_limit",
    ),
}
_STATUS_REMEDIES: dict[int, Remedy] = {
    401: "check_key",
    402: "check_billing",
    403: "check_permissions",
    404: "check_model",
    408: "try_later",
    409: "try_later",
    413: "send_less",
    429: "slow_down",
}
_TROUBLE_REMEDIES: dict[str | None, Remedy] = {
    "context_overflow": "shorten_conversation",
    "spend_limit": "raise_spend_limit",
    "no_balance": "check_billing",
    "content_filter": "reword_request",
}


def timeout_error(limit: str, url: str, timeouts: Timeouts) -> APITimeoutError:
    what, remedy = _TIMEOUTS[limit]
    seconds = getattr(timeouts, limit)
    within = f"the {limit} timeout of {seconds:g} s" if seconds else "the system's own timeout"
    cause = f"{what.format(url=url)} within {within}."
    return APITimeoutError(cause, remedy=remedy)


def interruption(last: Attempt, error: Error | None) -> Failure:
    """For an answer that `error`, or an earlier owner, left unfinished after the request `last`."""
    was_refused = (last.status_code or 0) // 100 in (3, 4) or last.status_code == 529
    outcome = "unreachable" if was_refused else last.outcome
    return Failure("network", outcome, error or APIConnectionError("The run was interrupted."))


def credentials_failure(
    problem: TransportFailure | APIConnectionError | CredentialsError,
    endpoint: Endpoint,
    spec: CallSpec,
) -> Failure:
    """For a request that was never sent, since its credentials could not be had."""
    if isinstance(problem, TransportFailure):
        timeout = timeout_error("total", endpoint.base_url, spec.timeouts)
        return Failure("final", "timeout", timeout._extended("It was waiting for credentials."))
    kind: Kind = "final" if isinstance(problem, CredentialsError) else "network"
    return Failure(kind, "no_credentials", problem)


def transport_failure(
    failure: TransportFailure, request: Request, spec: CallSpec, nearest: str
) -> Failure:
    """`nearest` is the limit that has run out, if the step met its deadline."""
    limit = nearest if failure.kind == "deadline" else failure.kind.removesuffix("_timeout")
    if limit in _TIMEOUTS:
        timeout = timeout_error(limit, request.shown_url, spec.timeouts)
        if limit == "read" and spec.operation == "messages" and not spec.streamed:
            why = "It was not sent again, since each try may be billed."
            return Failure("final", "timeout", timeout._extended(why, "use_streaming"))
        return Failure("final" if limit == "total" else "network", "timeout", timeout)
    kind, template, remedy = _TRANSPORT_FAILURES[failure.kind]
    cause = template.format(url=request.shown_url, detail=request.secrets.quote(str(failure)))
    error = (UsageError if failure.kind == "misuse" else APIConnectionError)(cause, remedy=remedy)
    if failure.kind == "client_error":
        error.__cause__ = failure.__cause__
    return Failure(kind, failure.kind, error)


def response_failure(
    problem: ResponseError, endpoint: Endpoint, request: Request, response: Response, epoch: float
) -> Failure:
    """For a response that began with a successful status."""
    if isinstance(problem, InStreamError):
        return status_failure(endpoint, request, response, dump_json(problem.body), epoch)
    url, quote = request.shown_url, request.secrets.quote
    evidence = quote(problem.evidence.decode(errors="replace"))
    if isinstance(problem, TooLarge):
        cause = f"The response from {url} was refused: {problem}."
        return Failure("final", "too_large", ResponseTooLargeError(cause, remedy="check_gateway"))
    if isinstance(problem, NotAnAPIResponse):
        content_type = quote(response.headers.get("content-type", "no content type"))
        cause = f"The body from {url} ({content_type}) {problem}. It begins: {evidence}."
        error = APIResponseValidationError(cause, remedy="check_base_url")
        error.body = evidence
        return Failure("final", "foreign", error)
    if isinstance(problem, AmbiguousContinuation):
        cause = f"The cut answer could not be continued: {problem}."
        doubt = APIConnectionError(cause, remedy="try_again")
        return Failure("ambiguous_reply", "continuation_rejected", doubt)
    cause = f"The answer from {url} was cut: {problem}{f' ({evidence})' if evidence else ''}."
    return Failure("network", "cut", APIConnectionError(cause, remedy="try_again"))


def status_failure(
    endpoint: Endpoint, request: Request, response: Response, raw_body: bytes, epoch: float
) -> Failure:
    """For an error that the server reports, in a status or inside a stream."""
    secrets = request.secrets
    text = secrets.redact(raw_body.decode(errors="replace"))
    try:
        body = secrets.redact(parse_json(raw_body))
    except ValueError:
        body = text
    meaning = read_error(response.status_code, body, response.headers.get("server", ""))
    meaning = endpoint.explain(meaning, response, body)
    status, in_stream = meaning.status, response.status_code // 100 == 2
    overflows = meaning.trouble == "context_overflow"
    error = (ContextOverflowError if overflows else class_for_status(status))(
        _status_cause(meaning, request, response, text), remedy=_status_remedy(meaning)
    )
    error.status_code, error.body = status, body
    error.type, error.error_code = meaning.type, meaning.error_code
    error.response = Response(response.status_code, response.headers, text)
    stated_id = as_object(body).get("request_id")
    error.request_id = response.headers.request_id or (str(stated_id) if stated_id else None)

    wait = response.headers.retry_after(epoch)
    # Some spend limits end with the hour, and say when.
    retried = meaning.can_retry or (
        status == 429 and meaning.trouble == "spend_limit" and bool(wait)
    )
    if not in_stream:  # the header knows nothing of an error after it
        overrule = {"true": True, "false": False}
        retried = overrule.get(response.headers.get("x-should-retry", "").lower(), retried)
    trouble: Kind = "final" if not retried else "rate_limit" if status == 429 else "server"
    return Failure(trouble, f"status_{status}", error, wait)


def _status_cause(meaning: ErrorMeaning, request: Request, response: Response, text: str) -> str:
    quote = request.secrets.quote
    status = meaning.status if response.status_code // 100 == 2 else response.status_code
    label = quote(
        " ".join(str(part) for part in (status, meaning.type, meaning.error_code) if part)
    )
    source = f" from {meaning.proxy}" if meaning.proxy else ""
    *wrappers, innermost = meaning.messages or [text]
    said = ": ".join([*(quote(wrapper, 200) for wrapper in wrappers), quote(innermost, 1000)])
    cause = f"HTTP {label}{source}: {said}".rstrip(".: ") + "."
    if meaning.status == 404:
        return f"{cause} The request went to {request.shown_url}."
    if meaning.status < 400:
        location = quote(response.headers.get("location", "").partition("?")[0])
        return f"{cause} It redirects to {location}."
    return cause


def _status_remedy(meaning: ErrorMeaning) -> Remedy:
    if meaning.trouble in _TROUBLE_REMEDIES:
        return _TROUBLE_REMEDIES[meaning.trouble]
    if meaning.status < 400:
        return "use_redirect_target"
    if meaning.status == 407:
        return "check_proxy"
    if meaning.proxy and meaning.status not in (401, 404, 413, 429):
        return "check_gateway"
    usual: Remedy = "server_fault" if meaning.status >= 500 else "correct_request"
    return meaning.remedy or _STATUS_REMEDIES.get(meaning.status, usual)


class GiveUp(NamedTuple):
    reason: str = ""
    """To add to the error's cause."""
    remedy: Remedy | None = None
    """In place of the error's own."""


class RecoveryOutlook(NamedTuple):
    """What the answer so far means for another request."""

    progress: int = 0
    """How much of the answer there is."""
    follow_up_failed: bool = False
    """The fault lay in our request to go on, or in the reply to it, and not in the service."""
    obstacle: GiveUp | None = None
    """Why another request must not be sent, even if it could succeed."""
    is_over: bool = False
    """The answer has used its `max_answer_tokens`, and ends where it is. That is no failure."""


def backoff(retry: Retry, kind: Kind, counted: int) -> float:
    first = retry.network_delay if kind == "network" else retry.status_delay
    if not counted:  # a 429 while others get through: there will soon be room
        return min(first, retry.max_delay) / 4
    return float(min(first * 2 ** min(counted - 1, 64), retry.max_delay))


def jittered(delay: float, chance: float) -> float:
    """Never shorter, so that a wait which the server asked for is always kept."""
    return delay + chance * min(delay * _JITTER_SHARE, _MAX_JITTER)


def patience(retry: Retry, asked: float) -> float:
    """The longest that a lone call goes on trying, if each 429 has `asked` for that wait."""
    counts = range(1, int(min(retry.max_retries, retry.max_requests, 1000)) + 1)
    return sum(jittered(asked or backoff(retry, "rate_limit", count), 1) for count in counts)


def closes_route(failure: Failure) -> bool:
    """Whether a final failure lies with the route, so that another route could succeed."""
    error = failure.error
    if error.remedy in ("raise_spend_limit", "check_billing", "trust_ca"):
        return True
    # The server has said not to retry, as another rillet proxy does once it has tried itself.
    status = error.status_code if isinstance(error, APIStatusError) else 0
    return (status == 429 or status >= 500) and error.remedy != "reword_request"
