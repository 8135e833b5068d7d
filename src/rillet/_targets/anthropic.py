"""Anthropic's API, or any server that speaks its protocol."""

from collections.abc import Mapping
from typing import Any

from .._core.spec import CallSpec
from .._core.steps import Flow
from .._types.errors import CredentialsError
from .._types.http import Request
from .endpoint import (
    PATHS,
    VERSION_HEADER,
    Endpoint,
    FromEnvironment,
    clean_credential,
    credentials_in,
    default_base_url,
    is_loopback,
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
        url = str(base_url or default_base_url())
        super().__init__(url, own_headers, headers, query)
        self._needs_credentials = not is_loopback(self._host)

    def check(self, spec: CallSpec) -> None:
        has_credentials = credentials_in(self._headers_for(spec), self._query_for(spec))
        if has_credentials or not self._needs_credentials:
            return
        cause = f"There is no API key for {self.base_url}."
        if self._withholds_key:
            why = "The one in the environment is Anthropic's, and is not sent to another host."
            raise CredentialsError(f"{cause} {why}", remedy="pass_key_on_purpose")
        raise CredentialsError(cause, remedy="set_api_key")

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        yield from ()  # a fixed key needs no step
        body = b"" if spec.operation == "list_models" else spec.body.encode()
        return self._request(spec, PATHS[spec.operation], self._headers_for(spec), body)
