"""Where requests go, and with which credentials."""

import base64
import ipaddress
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from .._core.spec import CallSpec, Operation
from .._core.steps import Flow
from .._options import is_given
from .._secrets import Secrets
from .._types.errors import CredentialsError, UsageError
from .._types.http import Request
from .._version import __version__

DEFAULT_BASE_URL = "https://api.anthropic.com"

_DEFAULT_HEADERS = {
    "anthropic-version": "2023-06-01",
    "content-type": "application/json",
    "user-agent": f"rillet/{__version__}",
}
_PATHS: dict[Operation, str] = {
    "messages": "/v1/messages",
    "count_tokens": "/v1/messages/count_tokens",
    "list_models": "/v1/models",
}
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9a-z]+")
_CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|cookie|password", re.IGNORECASE)


class AnthropicTarget:
    """Anthropic's API, or any server that speaks its protocol."""

    def __init__(
        self,
        base_url: object,
        api_key: str | None,
        auth_token: str | None,
        headers: Mapping[str, Any],
        query: Mapping[str, Any],
    ) -> None:
        if api_key is None and auth_token is None:
            api_key = _variable("ANTHROPIC_API_KEY")
            auth_token = None if api_key else _variable("ANTHROPIC_AUTH_TOKEN")
        self._headers: dict[str, Any] = dict(_DEFAULT_HEADERS)
        self._read_url(str(base_url or _variable("ANTHROPIC_BASE_URL") or DEFAULT_BASE_URL))
        self._query |= query
        if key := _credential(api_key, "API key"):
            self._headers["x-api-key"] = key
        if token := _credential(auth_token, "auth token"):
            self._headers["authorization"] = f"Bearer {token}"
        lines = (_variable("ANTHROPIC_CUSTOM_HEADERS") or "").splitlines()
        custom = dict(line.partition(":")[::2] for line in lines if line.strip())
        self._headers |= _lowered(custom) | _lowered(headers)

    def _read_url(self, base_url: str) -> None:
        try:
            url = urlsplit(base_url.strip())
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"\s", base_url.strip()):
            shown = re.sub(r"[^/]*@|\?.*", "", base_url, flags=re.DOTALL)
            raise UsageError(
                f"The base URL {shown!r} is not an http:// or https:// address, "
                f"such as {DEFAULT_BASE_URL}.",
                remedy="give_base_url",
            )
        path = re.sub(r"(/v1(/messages)?)?/*$", "", url.path, count=1)
        self.base_url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}"
        self._is_loopback = _is_loopback(url.hostname or "")
        self._query: dict[str, Any] = dict(parse_qsl(url.query))
        self._password = unquote(url.password or "")
        if url.username:
            pair = f"{unquote(url.username)}:{self._password}".encode()
            self._headers["authorization"] = f"Basic {base64.b64encode(pair).decode()}"

    def check(self, spec: CallSpec) -> None:
        self._address(spec)

    def prepare(self, spec: CallSpec) -> Flow[Request]:
        yield from ()  # a fixed key needs no step
        url, headers, secrets = self._address(spec)
        if spec.operation == "list_models":
            return Request("GET", url, headers, b"", secrets)
        return Request("POST", url, headers, spec.body.encode(), secrets)

    def _address(self, spec: CallSpec) -> tuple[str, dict[str, str], Secrets]:
        """The URL and headers of one request, and the credentials in them."""
        merged = self._headers | _lowered(spec.headers)
        if spec.betas:
            merged["anthropic-beta"] = ",".join(
                filter(None, [merged.get("anthropic-beta"), *spec.betas])
            )
        sent = {name: _header_value(name, value) for name, value in _present(merged).items()}
        params = _present(self._query | dict(spec.query))
        credentials = [
            str(value).rpartition(" ")[2]
            for name, value in (sent | params).items()
            if _CREDENTIAL_NAME.search(name)
        ]
        if not credentials and not self._is_loopback:
            raise CredentialsError(
                f"There is no API key for {self.base_url}.", remedy="set_api_key"
            )
        spelled = {k: str(v).lower() if isinstance(v, bool) else v for k, v in params.items()}
        query = f"?{urlencode(spelled, doseq=True)}" if params else ""
        url = self.base_url + _PATHS[spec.operation] + query
        return url, sent, Secrets([*credentials, self._password])


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _credential(value: str | None, what: str) -> str:
    # Besides white space, a paste can bring along a byte order mark or a zero-width space.
    cleaned = (value or "").strip().strip("\ufeff\u200b").strip()
    if not re.fullmatch(r"[!-~]*", cleaned):
        raise CredentialsError(
            f"The {what} has a space, a line break or a non-ASCII character in it. Copy it again."
        )
    return cleaned


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _lowered(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in headers.items()}


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and is_given(value)}


def _header_value(name: str, value: object) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise UsageError("A header's name is not valid. Use letters, digits and hyphens only.")
    text = str(value).strip()
    if not re.fullmatch(r"[ -~\t]*", text):
        raise UsageError(f"The header {name} has a line break or a non-ASCII character; remove it.")
    return text
