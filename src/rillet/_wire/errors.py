"""The ways in which a response fails, and what a server's error means, however it is wrapped."""

import json
import re
from html import unescape
from typing import Literal, NamedTuple

from .._json import Json, as_object
from .._types.errors import STATUS_OF_TYPE, Remedy


class ResponseError(Exception):
    """`evidence` is the server's own text. It stays apart until credentials are taken out."""

    def __init__(self, what: str, evidence: bytes = b"") -> None:
        super().__init__(what)
        self.evidence = evidence


class IncompleteResponse(ResponseError):
    """The response stopped making sense, or stopped, before its answer was complete."""


class NotAnAPIResponse(ResponseError):
    """The body is not from a Messages API."""


class TooLarge(ResponseError):
    """An event or a message is past its limit."""


class InStreamError(ResponseError):
    """The server sent an error under HTTP 200."""

    def __init__(self, body: Json) -> None:
        super().__init__("the server reported an error")
        self.body = body


class AmbiguousContinuation(ResponseError):
    """The reply to a request to go on cannot be joined to the answer with confidence."""


Trouble = Literal["context_overflow", "spend_limit", "no_balance", "content_filter", "throttle"]

# For each trouble: what its type or code holds, and, failing those, what its message says. The
# phrases are narrow, since "context deadline exceeded" and "load balancer" mean something else.
_TROUBLES: dict[Trouble, tuple[str, str]] = {
    "context_overflow": (
        r"context_?(length|size|window)|(prompt|input)_too_long",
        r"(prompt|input) (is )?too long|maximum (context|prompt) (length|size|window)"
        r"|(exceed|(longer|larger|greater) than).{0,40}context (length|size|window|limit)"
        r"|context.?(length|size|window|limit).{0,20}(exceed|overflow)"
        r"|(prompt|input) token count.{0,20} exceeds|exceeded model token limit",
    ),
    "spend_limit": (
        r"spend_limit|usage_limit",
        r"spend(ing)? (limit|cap)|out of (extra )?usage|regain access on"
        r"|(reached|exceed|hit).{0,50}(usage (limit|cap)|monthly (limit|cap|budget|quota))"
        r"|usage (limit|cap)s? (reached|exceeded)",
    ),
    "no_balance": (
        r"insufficient_?(user_)?(quota|balance|credit|funds)|budget_?exceeded|billing_error",
        r"insufficient (account )?(balance|credit|funds)|balance is (too low|insufficient)"
        r"|out of credit|budget has been exceeded|余额不足",
    ),
    "content_filter": (
        r"content_?(filter|policy|moderation)|data_?inspection_?failed",
        r"(blocked|flagged|filtered|rejected|violat).{0,70}(content|safety|usage) "
        r"(filter|polic|management|moderation|system)|inappropriate content"
        r"|content.?(filter|policy).?(violation|triggered)",
    ),
    "throttle": (
        r"rate_?limit|throttl|too_?many_?requests",
        r"too many (concurrent )?requests|\brate[ -]limit(ed|s? (exceeded|reached|hit))\b"
        r"|\bRateLimitError|(exceed|reached|hit)\b.{0,50} rate limit|\bthrottl(ed|ing)(\b|Exc)"
        r"|too many tokens, please wait|server is busy",
    ),
}
_STATUS_OF_TROUBLE = {"spend_limit": 402, "no_balance": 402, "content_filter": 400, "throttle": 429}
# Gateways put these on errors of every kind, so a stated status counts for more.
_VAGUE_TYPES = ("api_error", "invalid_request_error")
# Such an error quotes the request, so its words are the caller's and not the server's.
_ABOUT_A_FIELD = re.compile(
    r"(tools|tool_choice|messages|system|model|metadata|output_config|mcp_servers)([.\[]\S*)?: "
)
_MOST_LAYERS = 8
_SEARCHED_CHARACTERS = 4096
_PROXIES = r"(?i)\b(nginx|openresty|cloudflare|cloudfront|envoy|squid|haproxy|varnish|awselb)\b"


class ErrorMeaning(NamedTuple):
    status: int
    """The status that the error deserves, which is not always the one that it came with."""
    trouble: Trouble | None
    type: str | None
    error_code: str | None
    messages: list[str]
    """From the outermost wrapper's to the innermost cause."""
    proxy: str | None
    """What to call the proxy that answered in the API's place, if one did."""
    remedy: Remedy | None = None
    """A platform's own, in place of the usual one for the status."""

    @property
    def can_retry(self) -> bool:
        return self.trouble in (None, "throttle") and _can_retry(self.status)


def read_error(http_status: int, body: object, server: str = "") -> ErrorMeaning:
    """`body` is parsed JSON, or else text. `server` is the header of that name."""
    title = re.search(r"(?i)<(?:title|h1)>([^<]+)", body) if isinstance(body, str) else None
    layers, messages = _unwrap(unescape(title[1]) if title else body)
    trouble = _trouble(layers, messages)
    outer = layers[0] if layers else {}
    kind, code = _text(outer.get("type")), _text(_error_code(outer))
    status, proxy = _status(http_status, layers, trouble), _proxy(http_status, body, server)
    return ErrorMeaning(status, trouble, kind, code, messages, proxy)


def _unwrap(body: object) -> tuple[list[Json], list[str]]:
    """Each report, from the outermost in, and what they say besides the reports that they wrap."""
    layers: list[Json] = []
    messages: list[str] = []
    inner = body
    while inner and len(layers) < _MOST_LAYERS:
        report = _report_in(inner)
        layers.append(report)
        texts = (_text(report.get(key)) for key in ("message", "Message", "detail", "error"))
        said, quoted = _split_quoted_error(next(filter(None, texts), ""))
        if said.strip() and said not in messages:
            messages.append(said)
        causes = (as_object(report.get("metadata")).get("raw"), report.get("cause"))
        inner = next(filter(None, (quoted, *causes, report.get("innererror"))), None)
    return layers, messages


def _report_in(value: object) -> Json:
    """The object that describes the error, out of its envelopes."""
    if isinstance(value, list):
        value = value[0]
    if not isinstance(value, dict):
        return {"message": value}
    for key in ("error", "detail"):
        if isinstance(value.get(key), dict) and value[key]:
            stated = {name: value[name] for name in ("status", "status_code") if name in value}
            return stated | _report_in(value[key])
    return value


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _split_quoted_error(message: str) -> tuple[str, Json | None]:
    """A gateway often pastes the upstream's JSON into its own message."""
    start = message.find('{"')
    start = message.find("{") if start < 0 else start
    try:
        quoted, _ = json.JSONDecoder().raw_decode(message, max(start, 0))
    except (ValueError, RecursionError):
        return message, None
    if not as_object(quoted).keys() & {"error", "message"}:
        return message, None
    return message[:start].rstrip(" :-["), quoted


def _error_code(report: Json) -> object:
    return as_object(report.get("details")).get("error_code")


def _trouble(layers: list[Json], messages: list[str]) -> Trouble | None:
    names = [(report.get("type"), report.get("code"), _error_code(report)) for report in layers]
    labels = " ".join(name for group in names for name in group if isinstance(name, str))
    said = " ".join(message[:_SEARCHED_CHARACTERS] for message in messages)
    quotes_request = any(map(_ABOUT_A_FIELD.match, messages))
    by_label = (name for name, (label, _) in _TROUBLES.items() if re.search(label, labels, re.I))
    by_phrase = (name for name, (_, words) in _TROUBLES.items() if re.search(words, said, re.I))
    if quotes_request:
        by_phrase = (name for name in by_phrase if name == "context_overflow")
    labelled = next(by_label, None)
    # Some gateways call every refusal a rate limit.
    return next(by_phrase, labelled) if labelled in (None, "throttle") else labelled


def _status(http_status: int, layers: list[Json], trouble: Trouble | None) -> int:
    if trouble == "context_overflow":
        return 400
    in_stream = http_status // 100 == 2
    status = _STATUS_OF_TROUBLE.get(trouble or "", 500) if in_stream else http_status
    for depth, report in enumerate(layers):
        stated, is_vague = _stated_status(report)
        if stated is None or (in_stream and is_vague and trouble):
            continue
        # A real status gives way only where it would lead to the wrong action, and to a vague
        # type only where it is itself a wrapper's or the catch-all 500.
        outweighs = not is_vague or depth > 0 or status == 500
        if in_stream or (outweighs and _can_retry(stated) != _can_retry(status)):
            status = stated
    return 429 if trouble == "throttle" and not _can_retry(status) else status


def _stated_status(report: Json) -> tuple[int | None, bool]:
    """The status that a report gives or stands for, and whether it only has a vague type."""
    kind = str(report.get("type"))
    if kind in STATUS_OF_TYPE and kind not in _VAGUE_TYPES:
        return STATUS_OF_TYPE[kind], False
    for key in ("status", "status_code", "statusCode", "originalStatusCode", "code"):
        if re.fullmatch(r"[45]\d\d", str(report.get(key))):
            return int(report[key]), False
    return STATUS_OF_TYPE.get(kind), True


def _can_retry(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _proxy(http_status: int, body: object, server: str) -> str | None:
    """The API's own errors are JSON, so a web page or a bare 502 is from something on the way."""
    if not isinstance(body, str) or http_status < 400:
        return "a proxy" if http_status == 407 else None
    if named := re.search(_PROXIES, server) or re.search(_PROXIES, body):
        return f"a proxy ({named[1]})"
    return "a proxy" if http_status in (407, 502, 504) or body.lstrip()[:1] == "<" else None
