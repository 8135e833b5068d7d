"""`rillet serve`: a local proxy that gives any client retries and recovery."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Literal, get_args

import click

import rillet

from ..._options import Hold, Recovery
from ..errors import CommandError
from ..options import routes_to
from ..serve_log import log_to_stderr

DEFAULT_PORT = 7455
# Below the 30 s after which Kubernetes and ECS kill a process.
DEFAULT_GRACE_SECONDS = 25
# Room for a thousand calls of 100,000 tokens each.
DEFAULT_BODY_BUDGET_MIB = 384

_RETRY = rillet.Retry()
_SECONDS = click.FloatRange(min=0, max=1e6)
_TIMEOUT = click.FloatRange(min=0, max=1e6, min_open=True)
# The shortest private key is longer in base64.
_LONGEST_NAME = 150
_RETRY_FIELDS = ("max_retries", "max_requests", "max_wait", "rerun_server_tools")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")


class _Port(click.IntRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        """Beside a Service named rillet, Kubernetes sets RILLET_PORT to a tcp:// address."""
        return super().convert(DEFAULT_PORT if "tcp://" in str(value) else value, param, ctx)


class _Words(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """Docker's --env-file keeps quotes, and a wrong fallback would show only in an outage."""
        return re.findall(r"""[^\s,"']+""", re.sub(r"^\s*\[(.*)\]\s*$", r"\1", rv))


class _PemFile(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        """The usual error would quote the value, which may be the private key itself."""
        if not os.path.isfile(value) and ("-----" in value or len(value) > _LONGEST_NAME):
            self.fail("Give the path of a file, and not its content.", param, ctx)
        return super().convert(value, param, ctx)


_FILE = _PemFile(exists=True, dir_okay=False)


def _origin(given: str) -> str:
    """As a browser spells it."""
    origin = given.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise click.BadParameter(f"{given!r} is not an origin, such as https://app.example.com.")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _one_of(choices: Any) -> dict[str, Any]:
    """For a `Literal` whose first value is the default."""
    return {"type": click.Choice(get_args(choices)), "default": get_args(choices)[0]}


def _option(usage: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    flag, _, metavar = usage.partition(" ")
    settings.setdefault("envvar", f"RILLET_{flag[2:].upper().replace('-', '_')}")
    settings |= {"metavar": metavar or None, "show_default": True, "show_envvar": True}
    return click.option(flag, help=help, **settings)


@click.command()
@_option("--host ADDRESS", "The address to listen on.", default="127.0.0.1")
@_option("--port N", "The port; 0 takes a free one.", type=_Port(0, 65535), default=DEFAULT_PORT)
@_option("--tls-cert FILE", "Serve HTTPS with this PEM certificate and its chain.", type=_FILE)
@_option("--tls-key FILE", "The certificate's private key, as unencrypted PEM.", type=_FILE)
@_option("--upstream URL", "The server to relay to. Default: $ANTHROPIC_BASE_URL, or Anthropic's.")
@_option(
    "--allow-origin ORIGIN",
    "Let the web pages of this origin call the proxy, or all with *. It may be repeated.",
    type=_Words(),
    multiple=True,
    callback=lambda context, option, given: tuple(map(_origin, given)),
)
@_option(
    "--body-budget MIB",
    "How much the request bodies in flight may add up to; past that, a request gets a 503.",
    type=click.IntRange(min=1),
    default=DEFAULT_BODY_BUDGET_MIB,
)
@_option("--hold", "What waits until it is certain; auto is all but text.", **_one_of(Hold))
@_option("--recovery", "What to do when an answer is cut off.", **_one_of(Recovery))
@_option(
    "--max-retries N",
    "How many times in a row to retry.",
    type=click.IntRange(min=0),
    default=_RETRY.max_retries,
)
@_option(
    "--max-requests N",
    "The most requests to send for one call.",
    type=click.IntRange(min=1),
    default=_RETRY.max_requests,
)
@_option(
    "--max-wait SECONDS",
    "The longest wait that the server may ask for.",
    type=_SECONDS,
    default=_RETRY.max_wait,
)
@_option(
    "--rerun-server-tools", "Recover even if an MCP call or code would run again.", is_flag=True
)
@_option(
    "--timeout SECONDS",
    "How long to wait for a silent server or client. Default: 30 to connect, 300 to read.",
    type=_TIMEOUT,
)
@_option("--total-timeout SECONDS", "How long one call may take, with its retries.", type=_TIMEOUT)
@_option(
    "--failover MODEL",
    "The model to ask if the first one keeps failing. It may be repeated.",
    type=_Words(),
    multiple=True,
)
@_option(
    "--requests-per-minute N",
    "The most requests to send for each API key and model. Default: learn the limit.",
    type=click.FloatRange(min=0, max=1e9, min_open=True),
)
@_option(
    "--redis URL",
    "Share rate limits through this Redis.",
    envvar=["RILLET_REDIS", "RILLET_REDIS_URL"],
)
@_option(
    "--grace SECONDS",
    "How long open calls may last after SIGTERM or Ctrl-C.",
    type=_SECONDS,
    default=DEFAULT_GRACE_SECONDS,
)
@_option("--log-format", "How to write the log on stderr.", **_one_of(Literal["text", "json"]))
def serve(**given: Any) -> None:
    """Run a proxy that retries failed requests and recovers cut answers, for any client.

    Set the client's base URL, or ANTHROPIC_BASE_URL, to the URL that this prints. The client goes
    on sending its own API key; the proxy has none. GET /metrics is for Prometheus.

    A flag beats its variable. The variable of a repeated flag has commas or spaces between values.
    """
    if not (find_spec("aiohttp") and find_spec("prometheus_client")):
        raise CommandError('rillet serve needs more packages: pip install "rillet[serve]"')
    from ..._client.settings import Policy
    from ..._proxy import app, server

    log_to_stderr(given["log_format"])
    recovery_options = {
        "recovery": given["recovery"],
        "hold": given["hold"],
        "failover": routes_to(given["failover"]),
        "limiter": rillet.Limiter(given["requests_per_minute"], given["redis"]),
        "retry": rillet.Retry(**{name: given[name] for name in _RETRY_FIELDS}),
        "timeouts": rillet.Timeouts(total=given["total_timeout"]),
        "timeout": given["timeout"] or rillet.NOT_GIVEN,
    }
    _allow_many_sockets()
    with server.listen(given["host"], given["port"]) as listener:
        options = app.ProxyOptions(
            upstream=server.choose_upstream(given["upstream"], listener),
            policy=Policy(recovery_options),
            allowed_origins=given["allow_origin"],
            body_budget=given["body_budget"] << 20,
            grace=given["grace"],
            tls_cert=given["tls_cert"],
            tls_key=given["tls_key"],
        )
        server.run(listener, options)


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual limit is 1,024 open files."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
