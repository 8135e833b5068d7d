"""The parts of HTTP that the core and the transports share, and keeping credentials out of them."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

REDACTED = "[redacted]"
CREDENTIAL_NAME = re.compile(
    r"auth(?!or(?!i[sz]))|(?<!idempotency-)(?<!cache-)(?<!routing-)key(?!word)|token(?!s|iz)"
    r"|secret(?!ar)|cookie|passw|passphrase|credential|jwt|assertion|signature|\bsig\b|^code$",
    re.IGNORECASE,
)
"""Of a header or a query parameter."""
# A shorter credential is a dummy for a local server, and would match ordinary words.
_MIN_SECRET_LENGTH = 6
_CREDENTIAL_VALUE = re.compile(
    r"\bbearer \S|^basic \S{8}|\bsk-|\b(?-i:eyJ)|://[^/\s]*@"  # a token, a key, a JWT, a login
    rf"|(?:{CREDENTIAL_NAME.pattern})\w{{0,20}}\W?\s?[:=]",  # a field of JSON or of a query
    re.IGNORECASE,
)
# These hold random values which open no door.
_IDENTIFIER_NAME = re.compile(r"^anthropic-|trace|idempotency|[-_]id$", re.IGNORECASE)
_LONG_WORD = re.compile(r"[\w+/=-]{16,}")
# Random text keeps changing between letters, capitals and digits. A name seldom does so four times.
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")
_CHANGES_IF_RANDOM = 4


def looks_random(text: str) -> bool:
    changes = (len(_CHANGE_OF_KIND.findall(word)) for word in _LONG_WORD.findall(text))
    return max(changes, default=0) >= _CHANGES_IF_RANDOM


class Secrets:
    """The credentials of one call, to be taken out of whatever the server says."""

    def __init__(self, values: Iterable[str]) -> None:
        secrets = {value for value in values if len(value) >= _MIN_SECRET_LENGTH}
        secrets |= {value.replace("/", "\\/") for value in secrets}  # as some JSON writers put it
        self.values = sorted(secrets, key=len, reverse=True)

    def redact(self, value: Any) -> Any:
        """A string or JSON data, without the credentials."""
        if isinstance(value, str):
            for secret in self.values:
                value = value.replace(secret, REDACTED)
        elif isinstance(value, list):
            return list(map(self.redact, value))
        elif isinstance(value, dict):
            return dict(zip(map(self.redact, value), map(self.redact, value.values()), strict=True))
        return value

    def may_be_in(self, name: str, value: object) -> bool:
        """Whether a header or a query parameter may hold one of these, or any other credential."""
        text = str(value)
        is_named = CREDENTIAL_NAME.search(name) or "session" in name.lower()
        if is_named or _CREDENTIAL_VALUE.search(text) or self.redact(text) != text:
            return True
        return looks_random(text) and not _IDENTIFIER_NAME.search(name)

    def quote(self, text: str, limit: int = 300) -> str:
        """A server's text as one short, harmless line, for an error or a log."""
        line = re.sub(r"\s+", " ", self.redact(text)[: limit * 8]).strip()
        if not (shown := line[:limit]).isprintable():
            shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
        return shown + ("..." if len(line) > limit else "")

    def __repr__(self) -> str:
        return "Secrets()"


_REQUEST_ID_HEADERS = ("request-id", "x-amzn-requestid", "apim-request-id", "x-request-id")


class Headers(Mapping[str, str]):
    """Response headers, looked up in any case.

    For a repeated name, a lookup gives its different values with commas between them.
    """

    def __init__(self, items: Iterable[tuple[str, str]] = ()) -> None:
        self._items = [(name.lower(), value) for name, value in items]
        self._values: dict[str, str] = {}
        for name, value in dict.fromkeys(self._items):
            self._values[name] = f"{self._values[name]}, {value}" if name in self._values else value

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Headers({self._values})"

    def multi_items(self) -> list[tuple[str, str]]:
        """Each header as it came. Those of `set-cookie`, for one, cannot be joined."""
        return list(self._items)

    @property
    def request_id(self) -> str | None:
        return next(filter(None, map(self.get, _REQUEST_ID_HEADERS)), None)

    def date(self, epoch: float) -> float:
        """The server's own idea of now, which is immune to a wrong local clock; else `epoch`."""
        return _timestamp(self.get("date", "")) or epoch

    def retry_after(self, epoch: float) -> float | None:
        """The seconds that the server asks us to wait, if it does. `epoch` is the time now."""
        after = self.get("retry-after", "")
        waits = [_number(self.get("retry-after-ms", "")) / 1000, _number(after)]
        if (date := _timestamp(after)) is not None:
            waits.append(date - self.date(epoch))
        return next((wait for wait in waits if wait > 0), None)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _timestamp(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None


class Response(msgspec.Struct, frozen=True):
    """A status and headers. `text` is the body of an error response, and empty otherwise."""

    status_code: int
    headers: Headers
    text: str = ""

    def json(self) -> Any:
        return json.loads(self.text)


class Request(msgspec.Struct, frozen=True):
    method: str
    url: str
    headers: dict[str, str]
    body: bytes
    secrets: Secrets
    """The credentials in the URL and the headers."""
    provider: str = "anthropic"
    """That of the endpoint which made it."""

    @property
    def shown_url(self) -> str:
        """Without the query, where some gateways take a credential."""
        return self.secrets.quote(self.url.partition("?")[0])

    def __repr__(self) -> str:
        return f"<Request {self.method} {self.shown_url}>"
