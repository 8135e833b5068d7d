"""A client's settings."""

import random
import time
from collections.abc import Mapping
from typing import Any, get_args

import msgspec

from .._core.limits.queue import Limits
from .._core.spec import Target
from .._core.steps import Clock
from .._json import Json
from .._options import NOT_GIVEN, Hold, Recovery, Retry, Timeouts, is_given
from .._targets.choose import make_target
from .._targets.endpoint import default_base_url, with_custom_headers
from .._types.errors import UsageError
from .limiter import Limiter
from .route import Route, TargetOptions, checked_routes, fallback_for, pinned

_REAL_CLOCK = Clock(time.monotonic, time.time, random.random)
_DEFAULTS: Json = {
    "api_key": None,
    "auth_token": None,
    "base_url": None,
    "default_headers": None,
    "default_query": None,
    "failover": (),
    "limiter": None,
    "open_telemetry": True,
    "platform": None,
    "recovery": "continue",
    "hold": "auto",
    "retry": Retry(),
    "timeouts": Timeouts(),
}


class Settings:
    def __init__(self, options: Mapping[str, Any], base: "Settings | None" = None) -> None:
        """`options` are a client's keywords; those that are absent come from `base`."""
        values = _merged(base._values if base else _DEFAULTS, options)
        self._values: Json = values
        for name, choices in (("recovery", get_args(Recovery)), ("hold", get_args(Hold))):
            if values[name] not in choices:
                listed = ", ".join(map(repr, choices))
                raise UsageError(f"{name} must be one of {listed}, not {values[name]!r}.")
        self.hold: Hold = values["hold"]
        self.open_telemetry = bool(values["open_telemetry"])
        self.retry: Retry = values["retry"]
        self.timeouts: Timeouts = values["timeouts"]
        self.recovery: Recovery = values["recovery"]
        where = TargetOptions(
            values["platform"],
            values["base_url"],
            values["api_key"],
            values["auth_token"],
            with_custom_headers(values["default_headers"]),
            values["default_query"],
        )
        self.target: Target = make_target(*where)
        routes = checked_routes(values["failover"])
        if base and routes is base.routes and base.target.base_url != self.target.base_url:
            # On a platform, a route's key was for Anthropic's API.
            url = default_base_url() if base._values["platform"] else base.target.base_url
            routes = tuple(pinned(route, url) for route in routes)
        self.routes: tuple[Route, ...] = routes
        values["failover"] = routes
        self.failover = [fallback_for(route, where, self.target) for route in self.routes]
        values["limiter"] = values["limiter"] or Limiter()  # `with_options` goes on sharing it
        self.limiter: Limits = values["limiter"]._limits
        self.clock = _REAL_CLOCK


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
    for name in ("default_headers", "default_query"):
        values[name] = {**(base[name] or {}), **given.get(name, {})}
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
