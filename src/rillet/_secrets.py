"""Keeping credentials out of errors, logs and recordings."""

import re
from collections.abc import Iterable
from typing import Any

REDACTED = "[redacted]"
CREDENTIAL_NAME = re.compile(
    r"auth(?!or(?!i[sz]))|(?<!idempotency-)(?<!cache-)(?<!routing-)key(?!word)|token(?!s|iz)"
    r"|secret(?!ar)|cookie|password|credential",
    re.IGNORECASE,
)
"""Of a header or a query parameter."""
# A shorter credential is a dummy for a local server, and would match ordinary words.
_MIN_SECRET_LENGTH = 6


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

    def quote(self, text: str, limit: int = 300) -> str:
        """A server's text as one short, harmless line, for an error or a log."""
        line = re.sub(r"\s+", " ", self.redact(text)[: limit * 8]).strip()
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line[:limit])
        return shown + ("..." if len(line) > limit else "")

    def __repr__(self) -> str:
        return "Secrets()"
