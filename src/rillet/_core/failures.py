"""What went wrong with one request: the error that says so, and whether another try can help."""

from typing import Literal

from .._json import as_object, dump_json, parse_json
from .._options import Timeouts
from .._secrets import Secrets
from .._types.errors import (
    STATUS_OF_TYPE,
    APIConnectionError,
    APIResponseValidationError,
    APIStatusError,
    APITimeoutError,
    Error,
    ResponseTooLargeError,
    UsageError,
    class_for_status,
)
from .._types.http import Response
from .._wire.errors import InStreamError, NotAnAPIResponse, ResponseError, TooLarge
from .steps import TransportFailure

Limit = Literal["connect", "read", "write", "progress", "total"]

_REMEDIES = {
    401: "Check the API key.",
    402: "Check the account's billing.",
    403: "Check that the key may use this model and workspace.",
    404: "Check the model's name, and the base URL: the request went to {url}.",
    408: "Try again later.",
    409: "Try again later.",
    413: "Send a smaller request.",
    429: "Try again later, or send fewer requests.",
}
_SILENCES = {
    "connect": "No connection to {url} was made",
    "write": "{url} took no more of the request",
    "read": "{url} sent nothing",
    "progress": "{url} sent no more of the answer, only pings,",
    "total": "The call to {url} did not finish",
}


class Setback(Exception):
    """`pace` is which first delay applies, or `None` if sending again cannot help."""

    def __init__(
        self, outcome: str, error: Error, pace: Literal["network", "status", "at once"] | None
    ) -> None:
        self.outcome = outcome
        self.error = error
        self.pace = pace


class Diagnosis:
    """Makes the setbacks of one call."""

    def __init__(self, url: str, timeouts: Timeouts, secrets: Secrets, billed_whole: bool) -> None:
        """`billed_whole`: a request that we stop waiting for may be answered and billed anyway."""
        self._url = secrets.quote(url)
        self._timeouts = timeouts
        self._secrets = secrets
        self._billed_whole = billed_whole

    def timeout(self, limit: Limit) -> Setback:
        what = _SILENCES[limit].format(url=self._url)
        text = f"{what} within the {limit} timeout of {getattr(self._timeouts, limit):g} s. "
        if limit == "read" and self._billed_whole:
            text += "It was not sent again, as each try may be billed. Use messages.stream()."
            return Setback("timeout", APITimeoutError(text), None)
        text += f"Try again, or raise Timeouts({limit}=...)."
        return Setback("timeout", APITimeoutError(text), None if limit == "total" else "network")

    def transport(self, failure: TransportFailure) -> Setback:
        detail = self._secrets.quote(str(failure))
        match failure.kind:
            case "connect_timeout":
                return self.timeout("connect")
            case "write_timeout":
                return self.timeout("write")
            case "read_timeout":
                return self.timeout("read")
            case "deadline":
                return self.timeout("total")
            case "certificate":
                text = (
                    f"The certificate of {self._url} is not trusted ({detail}). "
                    "For a private CA, set SSL_CERT_FILE to its certificate."
                )
                return Setback("certificate", APIConnectionError(text), None)
            case "misuse":
                text = f"The request to {self._url} cannot be sent: {detail}. Check the set-up."
                return Setback("misuse", UsageError(text), None)
            case "unreachable":
                text = (
                    f"Could not connect to {self._url} ({detail}). Check the URL and the network."
                )
                return Setback("unreachable", APIConnectionError(text), "network")
            case "dropped":
                text = f"The connection to {self._url} was dropped ({detail}). Try again."
                return Setback("dropped", APIConnectionError(text), "network")

    def fault(self, fault: ResponseError, response: Response) -> Setback:
        if isinstance(fault, InStreamError):
            return self.status(response, dump_json(fault.body))
        evidence = self._secrets.quote(fault.evidence.decode(errors="replace"))
        if isinstance(fault, TooLarge):
            text = f"The response from {self._url} was refused: {fault}. Check the gateway."
            return Setback("too_large", ResponseTooLargeError(text), None)
        if isinstance(fault, NotAnAPIResponse):
            kind = self._secrets.quote(response.headers.get("content-type", "no content type"))
            error = APIResponseValidationError(
                f"The body from {self._url} ({kind}) {fault}. It begins: {evidence}. "
                "Check the base URL, and any proxy or login page on the way."
            )
            error.body = evidence
            return Setback("foreign", error, None)
        shown = f" ({evidence})" if evidence else ""
        text = f"The answer from {self._url} was cut: {fault}{shown}. Try again."
        return Setback("cut", APIConnectionError(text), "network")

    def status(self, response: Response, raw_body: bytes) -> Setback:
        text = self._secrets.redact(raw_body.decode(errors="replace"))
        try:
            body = self._secrets.redact(parse_json(raw_body))
        except ValueError:
            body = text
        envelope = as_object(body)
        report = as_object(envelope.get("error")) or envelope
        kind = report.get("type") if isinstance(report.get("type"), str) else None
        code = as_object(report.get("details")).get("error_code")
        status = response.status_code
        if status // 100 == 2:
            numbers = (report.get(key) for key in ("status", "status_code", "code"))
            stated = next((n for n in numbers if isinstance(n, int) and 400 <= n < 600), 500)
            status = STATUS_OF_TYPE.get(kind or "", stated)

        spent = str(code).endswith("spend_limit_reached")
        said = report.get("message") or envelope.get("error") or text
        label = self._secrets.quote(" ".join(str(part) for part in (status, kind, code) if part))
        sentence = f"{label}: {self._secrets.quote(str(said), 1000)}".rstrip(".: ")
        remedy = "A spend limit was reached; raise it." if spent else self._remedy(status, response)

        error: APIStatusError = class_for_status(status)(f"HTTP {sentence}. {remedy}")
        error.status_code, error.type, error.body = status, kind, body
        error.error_code = code if isinstance(code, str) else None
        error.response = Response(response.status_code, response.headers, text)
        stated_id = envelope.get("request_id")
        error.request_id = response.headers.request_id or (str(stated_id) if stated_id else None)

        retried = not spent and (status in (408, 409, 429) or status >= 500)
        if response.status_code == status:  # the header knows nothing of an error after it
            overrule = {"true": True, "false": False}
            retried = overrule.get(response.headers.get("x-should-retry", "").lower(), retried)
        return Setback(f"status_{status}", error, "status" if retried else None)

    def _remedy(self, status: int, response: Response) -> str:
        if status >= 500:
            return "The fault is the server's; try again later."
        if status < 400:
            target = self._secrets.quote(response.headers.get("location", "").partition("?")[0])
            return f"Redirects are not followed; set the base URL from where it leads: {target}"
        return _REMEDIES.get(status, "Correct the request.").format(url=self._url)
