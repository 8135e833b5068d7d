"""Anthropic's API, or any server that speaks its protocol."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from .._core.spec import CallSpec
from .._core.steps import Flow
from .._types.errors import CredentialsError
from .._types.http import Request
from .endpoint import (
    DEFAULT_BASE_URL,
    PATHS,
    VERSION_HEADER,
    Endpoint,
    clean_credential,
    credentials_in,
    variable,
)


class AnthropicTarget(Endpoint):
    def __init__(
        self,
        base_url: object,
        api_key: str | None,
        auth_token: str | None,
        headers: Mapping[str, Any],
        query: Mapping[str, Any],
    ) -> None:
        if api_key is None and auth_token is None:
            api_key = variable("ANTHROPIC_API_KEY")
            auth_token = None if api_key else variable("ANTHROPIC_AUTH_TOKEN")
        own_headers = dict(VERSION_HEADER)
        if key := clean_credential(api_key, "API key"):
            own_headers["x-api-key"] = key
        if token := clean_credential(auth_token, "auth token"):
            own_headers["authorization"] = f"Bearer {token}"
        url = str(base_url or variable("ANTHROPIC_BASE_URL") or DEFAULT_BASE_URL)
        super().__init__(url, own_headers, headers, query)
        self._needs_credentials = not is_loopback(self._host)

    def check(self, spec: CallSpec) -> None:
        has_credentials = credentials_in(self._headers_for(spec), self._query_for(spec))
        if self._needs_credentials and not has_credentials:
            raise CredentialsError(
                f"There is no API key for {self.base_url}.", remedy="set_api_key"
            )

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        yield from ()  # a fixed key needs no step
        body = b"" if spec.operation == "list_models" else spec.body.encode()
        return self._request(spec, PATHS[spec.operation], self._headers_for(spec), body)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
