"""A client's options, to its target."""

from collections.abc import Mapping
from typing import Any

from .._core.spec import Target
from .._types.errors import UsageError
from .anthropic import AnthropicTarget
from .platform import Platform


def make_target(
    platform: Platform | None,
    base_url: object,
    api_key: str | None,
    auth_token: str | None,
    headers: Mapping[str, Any],
    query: Mapping[str, Any],
) -> Target:
    """`api_key` and `auth_token` are for Anthropic's API, so a platform is never given them."""
    if platform is None:
        return AnthropicTarget(base_url, api_key, auth_token, headers, query)
    if not isinstance(platform, Platform):
        raise UsageError(
            "platform= takes rillet.Bedrock(...), rillet.Vertex(...) or rillet.Foundry(...), "
            f"not a {type(platform).__name__}."
        )
    return platform._target(str(base_url) if base_url else None, headers, query)
