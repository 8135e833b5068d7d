"""Claude on Microsoft Foundry."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from .._core.spec import CallSpec
from .._core.steps import Flow, Invoke, TransportFailure
from .._json import as_object
from .._types.errors import APIStatusError, CredentialsError, Remedy, UsageError
from .._types.http import Request, Response
from .._wire.errors import ErrorMeaning
from .base import PATHS, VERSION_HEADER, BaseEndpoint, clean_credential, variable
from .platform import Platform, PlatformEndpoint, host_label, outage

TokenProvider = Callable[[], str | Awaitable[str]]


class FoundryEndpoint(PlatformEndpoint["Foundry"]):
    own_headers = VERSION_HEADER
    added_path = BaseEndpoint.added_path
    remedies: Mapping[Remedy, str] = {
        "check_foundry_credentials": "^401",
        "check_model_access": "^403",
        "check_deployment": "^404",
    }

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        headers = self._headers_for(spec)
        if provider := self._platform._token_provider:
            token = yield from _token(provider, deadline)
            headers["authorization"] = f"Bearer {token}"
        else:
            headers |= dict.fromkeys(["x-api-key", "api-key"], self._platform._api_key)
        return self._request(spec, PATHS[spec.operation], headers, spec.body.encode())

    def explain(self, meaning: ErrorMeaning, response: Response, body: object) -> ErrorMeaning:
        code = as_object(as_object(body).get("error")).get("code")
        is_name = isinstance(code, str) and not code.isdigit()
        return self._with_remedy(meaning, meaning.type or (code if is_name else None))

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        return error.status_code == 401 and self._platform._token_provider is not None


class Foundry(Platform):
    """Microsoft Foundry, for `platform=`. A call's `model` is the name of a deployment.

    Requests carry a token from `azure_ad_token_provider`, which is called for each one, or else
    `api_key` or `ANTHROPIC_FOUNDRY_API_KEY`. They go to `resource` or `base_url`, or else to
    `ANTHROPIC_FOUNDRY_RESOURCE` or `ANTHROPIC_FOUNDRY_BASE_URL`.
    """

    _endpoint_type = FoundryEndpoint

    def __init__(
        self,
        *,
        resource: str | None = None,
        api_key: str | None = None,
        azure_ad_token_provider: TokenProvider | None = None,
        base_url: Any = None,
    ) -> None:
        key = api_key or variable("ANTHROPIC_FOUNDRY_API_KEY")
        self._api_key = "" if azure_ad_token_provider else clean_credential(key, "Foundry API key")
        self._token_provider = azure_ad_token_provider
        if azure_ad_token_provider and not callable(azure_ad_token_provider):
            raise UsageError("azure_ad_token_provider= takes a function that returns a token.")
        if not (self._api_key or azure_ad_token_provider):
            raise CredentialsError("Foundry has no credentials.", remedy="set_foundry_key")
        if not (resource or base_url):
            resource = variable("ANTHROPIC_FOUNDRY_RESOURCE")
            base_url = variable("ANTHROPIC_FOUNDRY_BASE_URL")
        if resource and base_url:
            raise UsageError("Foundry has both a resource and a base URL. Drop one.")
        if resource:
            name = host_label(resource, "The Foundry resource", "my-resource")
            base_url = f"https://{name}.services.ai.azure.com/anthropic"
        self._base_url, self._identity = base_url, [self._api_key]

    def _own_url(self) -> object:
        if not self._base_url:
            raise UsageError("Foundry needs a resource.", remedy="set_foundry_resource")
        return self._base_url


def _token(provider: TokenProvider, deadline: float) -> Flow[str]:
    try:
        token = yield Invoke(provider, deadline)
    except TransportFailure:
        raise
    except Exception as error:
        # Its text, which we cannot redact, stays on the user's own exception.
        cause = f"azure_ad_token_provider raised {type(error).__name__}."
        refusal = CredentialsError(cause, remedy="check_foundry_credentials")
        failure = outage(error, ConnectionError | TimeoutError, "Entra tokens") or refusal
        raise failure from error
    if inspect.iscoroutine(token):
        token.close()
        raise CredentialsError("An async azure_ad_token_provider needs an AsyncClient.")
    if not (isinstance(token, str) and token.strip()):
        raise CredentialsError(
            "azure_ad_token_provider must return the token as a string that is not empty; "
            f"it returned a {type(token).__name__}."
        )
    return clean_credential(token, "token from azure_ad_token_provider")
