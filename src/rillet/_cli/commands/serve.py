"""`rillet serve`: a local proxy that gives any client retries and recovery."""

import logging
import re
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import click

import rillet

from ..errors import CommandError
from ..options import flag, routes_to
from .ask import ask

DEFAULT_PORT = 7455
# Below the 30 s after which Kubernetes and ECS kill a process.
DEFAULT_GRACE_SECONDS = 25
# Room for a thousand calls of 100,000 tokens each.
DEFAULT_BODY_BUDGET_MIB = 384

_SECONDS = click.FloatRange(min=0, max=1e6)
_SHARED_OPTIONS = ("recovery", "failover", "max_retries", "timeout")
_RETRY_FIELDS = ("max_retries", "max_requests", "max_wait", "rerun_server_tools")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")


def _origin(given: str) -> str:
    """As a browser spells it."""
    origin = given.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise click.BadParameter(f"{given!r} is not an origin, such as https://app.example.com.")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on. Default: 127.0.0.1, which only this machine can reach.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    metavar="N",
    help=f"The port to listen on; 0 takes a free one. Default: {DEFAULT_PORT}.",
)
@click.option(
    "--upstream",
    metavar="URL",
    help="The server to relay to. Default: $ANTHROPIC_BASE_URL, unless that is this proxy; "
    "otherwise Anthropic's API.",
)
@click.option(
    "--allow-origin",
    type=_origin,
    multiple=True,
    metavar="ORIGIN",
    help="Let the web pages of this origin call the proxy, or all pages with *. It may be "
    "repeated. Default: only pages on localhost.",
)
@click.option(
    "--body-budget",
    type=click.IntRange(min=1),
    default=DEFAULT_BODY_BUDGET_MIB,
    metavar="MIB",
    help="How much the request bodies in flight may add up to; past that, a request gets a 503. "
    f"Default: {DEFAULT_BODY_BUDGET_MIB}.",
)
@click.option(
    "--hold",
    type=click.Choice(["auto", "all", "nothing"]),
    default="auto",
    metavar="MODE",
    help="What to keep back until it is certain: auto (everything but text; the default), "
    "all or nothing.",
)
@click.option(
    "--max-requests",
    type=click.IntRange(min=1),
    metavar="N",
    help="The most requests to send for one call. Default: 20.",
)
@click.option(
    "--max-wait",
    type=_SECONDS,
    metavar="SECONDS",
    help="The longest wait to accept when the server asks for one. Default: 300.",
)
@click.option(
    "--total-timeout",
    type=click.FloatRange(min=0, max=1e6, min_open=True),
    metavar="SECONDS",
    help="How long one call may take, with all its retries. Default: no limit.",
)
@flag(
    "--rerun-server-tools",
    help="Recover even if the server would then repeat an MCP call or a code execution.",
)
@click.option(
    "--requests-per-minute",
    type=click.FloatRange(min=0, max=1e9, min_open=True),
    metavar="N",
    help="The most requests to send for each API key and model. Default: learn the limit.",
)
@click.option(
    "--redis",
    envvar="RILLET_REDIS_URL",
    metavar="URL",
    help="Share rate limits with other proxies through this Redis. Default: $RILLET_REDIS_URL.",
)
@click.option(
    "--grace",
    type=_SECONDS,
    default=DEFAULT_GRACE_SECONDS,
    metavar="SECONDS",
    help=f"How long open calls may last after SIGTERM or Ctrl-C. Default: {DEFAULT_GRACE_SECONDS}.",
)
def serve(host: str, port: int, upstream: str | None, **given: Any) -> None:
    """Run a proxy that retries failed requests and recovers cut answers, for any client.

    Set the client's base URL, or ANTHROPIC_BASE_URL, to the URL that this prints. The client goes
    on sending its own API key; the proxy has none.
    """
    if not find_spec("aiohttp"):
        raise CommandError('rillet serve needs one more package: pip install "rillet[serve]"')
    from ..._client.settings import Policy
    from ..._proxy import app, server

    policy = Policy(_client_options(given))
    _allow_many_sockets()
    _log_to_stderr(app.log)
    _log_to_stderr(logging.getLogger("rillet.redis"))
    with server.listen(host, port) as listener:
        options = app.ProxyOptions(
            upstream=server.choose_upstream(upstream, listener),
            policy=policy,
            allowed_origins=given["allow_origin"],
            body_budget=given["body_budget"] << 20,
            grace=given["grace"],
        )
        server.run(listener, options)


serve.params += [option for option in ask.params if option.name in _SHARED_OPTIONS]


def _client_options(given: dict[str, Any]) -> dict[str, Any]:
    retry = {name: given[name] for name in _RETRY_FIELDS if given[name] is not None}
    return {
        "recovery": given["recovery"],
        "hold": given["hold"],
        "failover": routes_to(given["failover"]),
        "limiter": rillet.Limiter(given["requests_per_minute"], given["redis"]),
        "retry": rillet.Retry(**retry),
        "timeouts": rillet.Timeouts(total=given["total_timeout"]),
        "timeout": rillet.NOT_GIVEN if given["timeout"] is None else given["timeout"],
    }


def _log_to_stderr(log: logging.Logger) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual limit is 1,024 open files."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
