"""What Bedrock, Vertex and Foundry share, and choosing a client's endpoint."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from .._core.spec import CallSpec, Endpoint
from .._core.steps import causes
from .._types.errors import APIConnectionError, Remedy, UsageError
from .._wire.errors import ErrorMeaning
from .base import VERSION_HEADER, AnthropicEndpoint, BaseEndpoint

P = TypeVar("P", bound="Platform")

_MODEL_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:-(\d\d?)(?!\d))?")


class Platform:
    """A cloud that serves Claude. It holds the credentials, so that clients can share them."""

    _endpoint_type: "type[PlatformEndpoint[Any]]"
    _base_url: object
    _identity: Sequence[object]

    def _own_url(self) -> object:
        """For a client that has no base URL."""
        return self._base_url

    def __repr__(self) -> str:
        return f"<rillet.{type(self).__name__}>"


class PlatformEndpoint(BaseEndpoint, Generic[P]):
    own_headers: Mapping[str, str] = {}
    added_path = ""
    remedies: Mapping[Remedy, str]
    """The first whose pattern is in an error's status, name and messages applies."""

    def __init__(
        self, platform: P, base_url: object, headers: Mapping[str, Any], query: Mapping[str, Any]
    ) -> None:
        super().__init__(str(base_url or platform._own_url()), self.own_headers, headers, query)
        self._platform, self._identity = platform, platform._identity

    def check(self, spec: CallSpec) -> None:
        name = type(self._platform).__name__
        if spec.operation == "list_models":
            raise UsageError(f"{name} has no model list. Look up the model's id in its console.")
        # Such a model would drop out of a URL's path, and the request would go elsewhere.
        if (spec.model or "").partition(";")[0] in ("", ".", ".."):
            model = spec.body.get("model")
            raise UsageError(f"model must be the id of a model on {name}, not {model!r}.")
        super().check(spec)

    def _query_for(self, spec: CallSpec) -> dict[str, Any]:
        query = super()._query_for(spec)
        query.pop("beta", None)  # a relayed request may have this mark of Anthropic's own API
        return query

    def _with_remedy(self, meaning: ErrorMeaning, name: str | None) -> ErrorMeaning:
        said = " ".join([str(meaning.status), name or "", *meaning.messages])[:2000]
        signs = self.remedies.items()
        fitting = (remedy for remedy, sign in signs if re.search(sign, said, re.I | re.S))
        return meaning._replace(type=name, remedy=next(fitting, None))


def outage(error: Exception, network_errors: Any, credentials: str) -> APIConnectionError | None:
    """For a failure to fetch `credentials`, if another try may help."""
    for cause in causes(error):
        if isinstance(cause, network_errors) or getattr(cause, "retryable", False):
            # Its text is left out, since the URL in it may hold a secret.
            problem = f"The service that issues {credentials} failed ({type(cause).__name__})."
            return APIConnectionError(problem, remedy="check_network")
    return None


def body_version(spec: CallSpec, pinned: str | None, earlier_version: str) -> object:
    """The API version for a platform that takes it in the body. `pinned` is the caller's header.

    The current one is only known to work from Claude 4.7 on. Unless it is pinned, an id that does
    not name its model, such as the ARN of an application inference profile, gets the earlier one.
    """
    found = _MODEL_VERSION.search(spec.model or "")
    is_recent = found and (int(found[1]), int(found[2] or 0)) >= (4, 7)
    version = pinned or ("2026-10-21" if is_recent else None)
    is_refused = found and not is_recent and earlier_version.startswith("bedrock")
    is_earlier = is_refused or version in (None, *VERSION_HEADER.values())
    return spec.body.get("anthropic_version", earlier_version if is_earlier else version)


def host_label(value: str, argument: str, example: str) -> str:
    """`value` goes into a host name, where a dot or a slash would send credentials elsewhere."""
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9-]+", value)):
        raise UsageError(
            f"{argument} must be a name of letters, digits and hyphens, such as {example!r}."
        )
    return value


def is_installed(module: str) -> bool:
    """Without importing it, which is slow enough to belong in an `Invoke` step."""
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def make_endpoint(
    platform: Platform | None,
    base_url: object,
    api_key: str | None,
    auth_token: str | None,
    headers: Mapping[str, Any],
    query: Mapping[str, Any],
) -> Endpoint:
    """`api_key` and `auth_token` are for Anthropic's API, so a platform is never given them."""
    if platform is None:
        return AnthropicEndpoint(base_url, api_key, auth_token, headers, query)
    if not isinstance(platform, Platform):
        raise UsageError(
            "platform= takes rillet.Bedrock(...), rillet.Vertex(...) or rillet.Foundry(...), "
            f"not a {type(platform).__name__}."
        )
    return platform._endpoint_type(platform, base_url, headers, query)
