"""`rillet.Route`, and what a route takes from its client."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from .._core.context import Fallback
from .._core.spec import Target
from .._secrets import CREDENTIAL_NAME
from .._targets.choose import make_target
from .._targets.endpoint import KEY_HEADERS, origin_of
from .._targets.platform import Platform
from .._types.errors import UsageError


class Route(msgspec.Struct, frozen=True, kw_only=True):
    """Somewhere else for a call to go: another model, server, credential or platform.

    What is left out comes from the client, except that its credentials go to no other host.
    """

    model: str | None = None
    base_url: Any = None
    api_key: str | None = None
    auth_token: str | None = None
    platform: Platform | None = None

    def __post_init__(self) -> None:
        for name in ("model", "api_key", "auth_token"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value.strip()):
                raise UsageError(f"A route's {name} must be a string that is not empty, or None.")
        if all(value is None for value in msgspec.structs.astuple(self)):
            raise UsageError("A route needs a model, base_url, api_key, auth_token or platform.")

    def __repr__(self) -> str:
        return f"<rillet.Route model={self.model!r}>"  # a URL can hold a credential too


class TargetOptions(NamedTuple):
    """The arguments of `make_target`."""

    platform: Platform | None
    base_url: object
    api_key: str | None
    auth_token: str | None
    headers: Mapping[str, Any]
    query: Mapping[str, Any]


def checked_routes(routes: object) -> tuple[Route, ...]:
    if not (isinstance(routes, list | tuple) and all(isinstance(r, Route) for r in routes)):
        raise UsageError('failover= takes a list of routes, such as [rillet.Route(model="...")].')
    return tuple(routes)


def pinned(route: Route, base_url: str) -> Route:
    """For a client that leaves `base_url`: a key stays with the host that it was given for."""
    has_only_key = (route.api_key or route.auth_token) and not (route.base_url or route.platform)
    return msgspec.structs.replace(route, base_url=base_url) if has_only_key else route


def fallback_for(route: Route, client: TargetOptions, first: Target) -> Fallback:
    """`first` is the client's own target."""
    has_key = bool(route.api_key or route.auth_token)
    if not (has_key or route.base_url or route.platform):
        return Fallback(first, route.model, _nothing)
    if route.base_url:
        same_host = origin_of(str(route.base_url)) == origin_of(first.base_url)
    else:  # a key is for Anthropic's API, so it leaves a platform
        same_host = not (route.platform or client.platform)
    keeps_credentials = same_host and not (has_key or route.platform)
    withholds = _nothing if keeps_credentials else _is_key if same_host else CREDENTIAL_NAME.search
    options = client._replace(
        base_url=route.base_url or (client.base_url if same_host else None),
        headers={name: value for name, value in client.headers.items() if not withholds(name)},
        query={name: value for name, value in client.query.items() if not withholds(name)},
    )
    if not keeps_credentials:  # an empty key, unlike `None`, is not looked up in the environment
        options = options._replace(
            platform=route.platform, api_key=route.api_key or "", auth_token=route.auth_token
        )
    return Fallback(make_target(*options), route.model, withholds)


def _nothing(name: str) -> bool:
    return False


def _is_key(name: str) -> bool:
    return name.strip().lower() in KEY_HEADERS
