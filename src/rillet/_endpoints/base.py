"""Anthropic's API, and what every endpoint has: a base URL, headers and a query."""

import base64
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from .._core.spec import CallSpec, Operation, Translator
from .._core.steps import Flow
from .._options import is_given
from .._types.errors import APIStatusError, CredentialsError, UsageError
from .._types.http import CREDENTIAL_NAME, Request, Response, Secrets
from .._version import __version__
from .._wire.errors import ErrorMeaning

DEFAULT_BASE_URL = "https://api.anthropic.com"
VERSION_HEADER = {"anthropic-version": "2023-06-01"}
KEY_HEADERS = ("x-api-key", "api-key", "authorization")
PATHS: dict[Operation, str] = {
    "messages": "/v1/messages",
    "count_tokens": "/v1/messages/count_tokens",
    "list_models": "/v1/models",
}

_DEFAULT_HEADERS = {"content-type": "application/json", "user-agent": f"rillet/{__version__}"}
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9a-z]+")


class FromEnvironment(str):
    """A header's value that the caller did not give in code."""


class BaseEndpoint:
    """An `Endpoint` for a server like Anthropic's, whose credentials are in fixed headers."""

    provider = "anthropic"
    takes_top_level_mark = True
    added_path = "/v1(/messages)?"
    """What users often leave at the end of a base URL, although we add it ourselves."""
    _identity: Sequence[object] = ()
    """Whose the requests are, where the fixed headers do not tell."""

    def __init__(
        self,
        base_url: str,
        own_headers: Mapping[str, str],
        headers: Mapping[str, Any],
        query: Mapping[str, Any],
    ) -> None:
        """`own_headers` are the endpoint's, and give way to `headers`, which are the user's."""
        self._headers: dict[str, Any] = dict(_DEFAULT_HEADERS)
        self._read_url(base_url)
        self._query |= query
        self._withholds_key = False
        for name, value in (*own_headers.items(), *_lowered(headers).items()):
            # Whoever names another host did not ask for Anthropic's key to go there.
            is_anthropics = isinstance(value, FromEnvironment) and "sk-ant-" in value
            if is_anthropics and not self._is_trusted():
                self._withholds_key = True
            else:
                self._headers[name] = value

    def _is_trusted(self) -> bool:
        known = (DEFAULT_BASE_URL, default_base_url())
        return is_loopback(self._host) or origin_of(self.base_url) in map(origin_of, known)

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
        path = re.sub(rf"({self.added_path})?/*$", "", url.path, count=1)
        self.base_url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}"
        self._host = url.hostname or ""
        self._query: dict[str, Any] = dict(parse_qsl(url.query))
        self._password = unquote(url.password or "")
        if url.username:
            pair = f"{unquote(url.username)}:{self._password}".encode()
            self._headers["authorization"] = f"Basic {base64.b64encode(pair).decode()}"

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets([*credentials_in(self._headers, self._query), self._password])

    def owner(self, spec: CallSpec) -> object:
        headers = _present(self._headers | _lowered(spec.headers))
        keys = [headers[name] for name in KEY_HEADERS if name in headers]
        identity = [*filter(None, self._identity), *keys]
        # Any other header may change with each request, so it counts only for want of a better.
        identity = identity or [*sorted(credentials_in(headers, self._query_for(spec)))]
        return self.base_url, identity, headers.get("anthropic-workspace-id")

    def check(self, spec: CallSpec) -> None:
        self._headers_for(spec)

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        yield from ()  # a fixed key needs no step
        body = b"" if spec.operation == "list_models" else spec.body.encode()
        return self._request(spec, PATHS[spec.operation], self._headers_for(spec), body)

    def translator(self, spec: CallSpec, response: Response) -> Translator | None:
        return None

    def explain(self, meaning: ErrorMeaning, response: Response, body: object) -> ErrorMeaning:
        return meaning

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        return False

    def _headers_for(self, spec: CallSpec) -> dict[str, str]:
        merged = self._headers | _lowered(spec.headers)
        if spec.betas:
            merged["anthropic-beta"] = ",".join(
                filter(None, [merged.get("anthropic-beta"), *spec.betas])
            )
        return {name: _header_value(name, value) for name, value in _present(merged).items()}

    def _query_for(self, spec: CallSpec) -> dict[str, Any]:
        return _present(self._query | dict(spec.query))

    def _request(self, spec: CallSpec, path: str, headers: dict[str, str], body: bytes) -> Request:
        params = self._query_for(spec)
        spelled = {k: str(v).lower() if isinstance(v, bool) else v for k, v in params.items()}
        # A space goes as %20, which is the only spelling that a signature covers.
        query = f"?{urlencode(spelled, doseq=True, quote_via=quote)}" if params else ""
        tokens = spec.body.mcp_credentials()
        secrets = Secrets([*credentials_in(headers, params), self._password, *tokens])
        method = "GET" if spec.operation == "list_models" else "POST"
        return Request(method, self.base_url + path + query, headers, body, secrets, self.provider)


def credentials_in(headers: Mapping[str, Any], query: Mapping[str, Any]) -> list[str]:
    return [
        str(value).rpartition(" ")[2]
        for name, value in _present({**headers, **query}).items()
        if CREDENTIAL_NAME.search(name)
    ]


def with_custom_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    lines = (variable("ANTHROPIC_CUSTOM_HEADERS") or "").splitlines()
    pairs = (line.partition(":") for line in lines if line.strip())
    custom = {name: FromEnvironment(value) for name, _, value in pairs}
    return _lowered(custom) | _lowered(headers)


def default_base_url() -> str:
    return variable("ANTHROPIC_BASE_URL") or DEFAULT_BASE_URL


def origin_of(url: str) -> tuple[str, str | None, int] | None:
    try:
        parts = urlsplit(url.strip())
        return parts.scheme, parts.hostname, parts.port or {"https": 443}.get(parts.scheme, 80)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def clean_credential(value: str | None, what: str) -> str:
    # Besides white space, a paste can bring along a byte order mark or a zero-width space.
    cleaned = (value or "").strip().strip("\ufeff\u200b").strip()
    if not re.fullmatch(r"[!-~]*", cleaned):
        raise CredentialsError(
            f"The {what} has a space, a line break or a non-ASCII character in it. Copy it again."
        )
    return cleaned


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


class AnthropicEndpoint(BaseEndpoint):
    def __init__(
        self,
        base_url: object,
        api_key: str | None,
        auth_token: str | None,
        headers: Mapping[str, Any],
        query: Mapping[str, Any],
    ) -> None:
        source: type[str] = str
        if api_key is None and auth_token is None:
            source = FromEnvironment
            api_key = variable("ANTHROPIC_API_KEY")
            auth_token = None if api_key else variable("ANTHROPIC_AUTH_TOKEN")
        own_headers = dict(VERSION_HEADER)
        if key := clean_credential(api_key, "API key"):
            own_headers["x-api-key"] = source(key)
        if token := clean_credential(auth_token, "auth token"):
            own_headers["authorization"] = source(f"Bearer {token}")
        super().__init__(str(base_url or default_base_url()), own_headers, headers, query)

    def check(self, spec: CallSpec) -> None:
        has_credentials = credentials_in(self._headers_for(spec), self._query_for(spec))
        if has_credentials or is_loopback(self._host):
            return
        cause = f"There is no API key for {self.base_url}."
        if self._withholds_key:
            why = "The one in the environment is Anthropic's, and is not sent to another host."
            raise CredentialsError(f"{cause} {why}", remedy="pass_key_on_purpose")
        raise CredentialsError(cause, remedy="set_api_key")
