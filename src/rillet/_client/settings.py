"""A client's settings, with its `Limiter` and its routes."""

import math
import random
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import msgspec

from .._core.queue import Limits
from .._core.routes import Fallback
from .._core.spec import Endpoint
from .._core.steps import Clock
from .._endpoints.base import KEY_HEADERS, default_base_url, origin_of, with_custom_headers
from .._endpoints.platform import Platform, make_endpoint
from .._json import Json
from .._options import NOT_GIVEN, Hold, Recovery, Retry, Timeouts, is_given
from .._types.errors import UsageError

if TYPE_CHECKING:
    from .._journal.worker import Journal


class Limiter:
    """Keeps calls within their rate limits. Clients, threads and tasks can all share one.

    Each endpoint, credential and model has a limit and a queue of its own. With no arguments, no
    call waits until a 429 or the rate-limit headers have shown where the limit is.

    `requests_per_minute` spaces the requests under each limit evenly from the start. With `redis`,
    a URL such as "redis://localhost:6379/0" or a redis-py client, every process that uses it shares
    the pace and the pauses. While Redis is down, each process goes on by itself and logs a warning.
    """

    def __init__(self, requests_per_minute: float | None = None, redis: Any = None) -> None:
        rate = requests_per_minute
        if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
            raise UsageError(f"requests_per_minute must be a number above 0, not {rate!r}.")
        store = None
        if redis is not None:
            from .._integrations.redis import RedisStore

            store = RedisStore(redis)
        self._limits = Limits(rate, store)

    def __repr__(self) -> str:
        shared = ", with Redis" if self._limits.store else ""
        return f"<rillet.Limiter requests_per_minute={self._limits.requests_per_minute}{shared}>"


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


class EndpointOptions(NamedTuple):
    """The arguments of `make_endpoint`."""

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


def fallback_for(route: Route, client: EndpointOptions, first: Endpoint) -> Fallback:
    """`first` is the client's own endpoint."""
    has_key = bool(route.api_key or route.auth_token)
    if not (has_key or route.base_url or route.platform):
        return Fallback(first, route.model, _nothing)
    if route.base_url:
        same_host = origin_of(str(route.base_url)) == origin_of(first.base_url)
    else:  # a key is for Anthropic's API, so it leaves a platform
        same_host = not (route.platform or client.platform)
    keeps_credentials = same_host and not (has_key or route.platform)
    withholds = _nothing if keeps_credentials else _is_key if same_host else first.secrets.may_be_in
    options = client._replace(
        base_url=route.base_url or (client.base_url if same_host else None),
        headers=dict(item for item in client.headers.items() if not withholds(*item)),
        query=dict(item for item in client.query.items() if not withholds(*item)),
    )
    if not keeps_credentials:  # an empty key, unlike `None`, is not looked up in the environment
        options = options._replace(
            platform=route.platform, api_key=route.api_key or "", auth_token=route.auth_token
        )
    return Fallback(make_endpoint(*options), route.model, withholds)


def _nothing(name: str, value: object) -> bool:
    return False


def _is_key(name: str, value: object) -> bool:
    return name.strip().lower() in KEY_HEADERS


_REAL_CLOCK = Clock(time.monotonic, time.time, random.random)
_POLICY_DEFAULTS: Json = {
    "failover": (),
    "limiter": None,
    "open_telemetry": True,
    "recovery": "continue",
    "hold": "auto",
    "retry": Retry(),
    "timeouts": Timeouts(),
}
ENDPOINT_OPTIONS = (
    "platform",
    "base_url",
    "api_key",
    "auth_token",
    "default_headers",
    "default_query",
)
_CLIENT_OPTIONS = (*ENDPOINT_OPTIONS, "journal")


class Policy:
    """How calls deal with failures. A relay needs no more: each caller brings a URL and a key."""

    def __init__(self, options: Mapping[str, Any], defaults: Json = _POLICY_DEFAULTS) -> None:
        values = self._values = _merged(defaults, options)
        for name, choices in (("recovery", get_args(Recovery)), ("hold", get_args(Hold))):
            if values[name] not in choices:
                listed = ", ".join(map(repr, choices))
                raise UsageError(f"{name} must be one of {listed}, not {values[name]!r}.")
        self.hold: Hold = values["hold"]
        self.open_telemetry = bool(values["open_telemetry"])
        self.retry: Retry = values["retry"]
        self.timeouts: Timeouts = values["timeouts"]
        self.recovery: Recovery = values["recovery"]
        self.routes: tuple[Route, ...] = checked_routes(values["failover"])
        values["limiter"] = values["limiter"] or Limiter()  # `with_options` goes on sharing it
        self.limiter: Limits = values["limiter"]._limits
        self.clock = _REAL_CLOCK


class Settings(Policy):
    def __init__(self, options: Mapping[str, Any], base: "Settings | None" = None) -> None:
        """`options` are a client's keywords; those that are absent come from `base`."""
        defaults = base._values if base else _POLICY_DEFAULTS | dict.fromkeys(_CLIENT_OPTIONS)
        super().__init__(options, defaults)
        values = self._values
        self.journal: Journal | None = _checked_journal(values["journal"])
        where = EndpointOptions(
            values["platform"],
            values["base_url"],
            values["api_key"],
            values["auth_token"],
            with_custom_headers(values["default_headers"] or {}),
            values["default_query"] or {},
        )
        self.endpoint: Endpoint = make_endpoint(*where)
        if base and self.routes is base.routes and base.endpoint.base_url != self.endpoint.base_url:
            # On a platform, a route's key was for Anthropic's API.
            url = default_base_url() if base._values["platform"] else base.endpoint.base_url
            self.routes = tuple(pinned(route, url) for route in self.routes)
        values["failover"] = self.routes
        self.failover = [fallback_for(route, where, self.endpoint) for route in self.routes]


def _checked_journal(journal: object) -> "Journal | None":
    if journal is None:
        return None
    from .._journal.worker import Journal

    if not isinstance(journal, Journal):
        raise UsageError(f"journal= takes a rillet.Journal, not {_shown(journal)}.")
    return journal


def _merged(base: Json, options: Mapping[str, Any]) -> Json:
    given = {name: value for name, value in options.items() if is_given(value)}
    max_retries, timeout = given.pop("max_retries", None), given.pop("timeout", NOT_GIVEN)
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := given.keys() - base.keys():
        known = ", ".join([*base, "http_client", "max_retries", "timeout"])
        raise UsageError(f"A client has no option {min(unknown)!r}. It has: {known}.")
    for name, kind in (("retry", Retry), ("timeouts", Timeouts), ("limiter", Limiter)):
        if name in given and not isinstance(given[name], kind):
            raise UsageError(f"{name}= takes a rillet.{kind.__name__}, not {_shown(given[name])}.")
    values = base | given
    if "api_key" in given or "auth_token" in given:
        values |= {name: given.get(name) for name in ("api_key", "auth_token")}
    if "platform" in given:  # its credentials are not for the server that the client had before
        values["base_url"] = given.get("base_url")
    for name in given.keys() & {"default_headers", "default_query"}:
        values[name] = {**(base[name] or {}), **given[name]}
    if max_retries is not None:
        values["retry"] = Retry(
            **msgspec.structs.asdict(values["retry"]) | {"max_retries": max_retries}
        )
    values["timeouts"] = with_timeout(values["timeouts"], timeout)
    return values


def _shown(value: object) -> str:
    """A string in the wrong place may be a URL with a password."""
    return "a string" if isinstance(value, str) else repr(value)


def with_timeout(timeouts: Timeouts, timeout: Any) -> Timeouts:
    """Apply the official SDK's shorthand: seconds, `None`, or an `httpx2.Timeout`."""
    if not is_given(timeout):
        return timeouts
    if isinstance(timeout, Timeouts):
        return timeout
    connect, read, write = (
        getattr(timeout, name, timeout) for name in ("connect", "read", "write")
    )
    Timeouts(connect, read, write)  # checks them
    # Silence is no progress either, so a longer read timeout has to lift that limit too.
    progress = max(timeouts.progress, read) if timeouts.progress and read else None
    return Timeouts(connect, read, write, progress, timeouts.total)
