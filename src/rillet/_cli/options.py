"""The command line's options, and the client and request that they describe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import click

import rillet

from .errors import CommandError
from .input.read_tool import MAX_FILE_BYTES
from .output.reporter import Format

DEFAULT_MODEL = "claude-sonnet-4-6"
DEFAULT_BEDROCK_MODEL = f"global.anthropic.{DEFAULT_MODEL}"
DEFAULT_MAX_TOKENS = 8192

Command = TypeVar("Command", bound=Callable[..., Any])


@dataclass(frozen=True)
class Options:
    """Every command's options. Those that a command does not take keep their defaults."""

    model: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    option: tuple[tuple[str, str], ...] = ()
    thinking: bool = False
    schema: str | None = None
    continue_last: bool = False
    no_history: bool = False
    dry_run: bool = False
    attach: tuple[str, ...] = ()
    request: str | None = None
    conversation: str | None = None
    read: str | None = None
    record: str | None = None
    no_stream: bool = False
    no_stdin: bool = False
    recovery: Literal["continue", "prefill", "restart", "off"] = "continue"
    hold: Literal["auto", "all", "nothing"] = "auto"
    platform: Literal["bedrock", "vertex", "foundry"] | None = None
    failover: tuple[str, ...] = ()
    base_url: str | None = None
    max_retries: int | None = None
    timeout: float | None = None
    json: bool = False
    events: bool = False
    plain: bool = False
    usage: bool = False

    def __post_init__(self) -> None:
        for name in ("request", "conversation", "read", "record", "schema"):
            if getattr(self, name) == "":  # an unset shell variable, as a rule
                raise CommandError(f"--{name} was given an empty path.")
        if self.conversation == "-":
            raise CommandError("--conversation needs a file that it can save to, so not -.")
        if any("" in field.split(".") for field, _ in self.option):
            raise CommandError("-o needs the name of a field, such as top_k or metadata.user_id.")
        given = {
            "--json": self.json,
            "--events": self.events,
            "--no-stream": not self.streams,
            "--read": self.read,
            "--record -": self.record == "-",
            "--continue": self.continue_last,
            "--conversation": self.conversation,
        }
        for first, second in _CONFLICTS:
            if given[first] and given[second]:
                raise CommandError(f"{first} and {second} cannot be used together.")

    @property
    def streams(self) -> bool:
        return not (self.no_stream or ("stream", "false") in self.option)

    @property
    def output(self) -> Format:
        if self.record == "-":
            return "nothing"
        return "json" if self.json else "events" if self.events else "text"

    @property
    def markdown(self) -> bool:
        return self.output == "text" and not self.plain

    def client(self) -> rillet.Client:
        platform = self.platform and getattr(rillet, self.platform.title())(base_url=self.base_url)
        client = rillet.Client(
            platform=platform,
            base_url=self.base_url,
            recovery=self.recovery,
            hold=self.hold,
            failover=routes_to(self.failover),
        )
        if self.max_retries is not None:
            client = client.with_options(max_retries=self.max_retries)
        return client if self.timeout is None else client.with_options(timeout=self.timeout)


def routes_to(models: Sequence[str]) -> list[rillet.Route]:
    if not all(model.strip() for model in models):
        raise CommandError("--failover was given an empty model name.")
    return [rillet.Route(model=model) for model in models]


_CONFLICTS = [
    ("--json", "--events"),
    ("--no-stream", "--events"),
    ("--no-stream", "--read"),
    ("--record -", "--json"),
    ("--record -", "--events"),
    ("--continue", "--conversation"),
]
# It only makes the shell complete file names. Each reader reports its own errors.
PATH = click.Path(readable=False)


class _NumberOption(click.Option):
    def get_help_extra(self, ctx: click.Context) -> Any:
        """Leaves out the range, which click writes as [x>=1]."""
        return {}


def _group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


def _path_option(*names: str, metavar: str = "FILE", **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, type=PATH, metavar=metavar, **settings)


request_options = _group(
    click.option(
        "-m",
        "--model",
        metavar="NAME",
        help=f"The model to ask. Default: $ANTHROPIC_MODEL, or {DEFAULT_MODEL}.",
    ),
    click.option("-s", "--system", metavar="TEXT", help="The system prompt."),
    click.option(
        "--max-tokens",
        cls=_NumberOption,
        type=click.IntRange(min=1),
        metavar="N",
        help=f"The most tokens that the answer may have. Default: {DEFAULT_MAX_TOKENS}.",
    ),
    flag("--thinking", help="Let the model think first. The thinking is shown on stderr."),
    _path_option("--schema", help="Ask for JSON that fits the JSON Schema in FILE."),
    click.option(
        "-o",
        "--option",
        nargs=2,
        multiple=True,
        metavar="FIELD VALUE",
        help="Set any request field. VALUE is JSON if it parses, and otherwise text.",
    ),
    _path_option("--request", help="Take request fields from the JSON object in FILE."),
    _path_option("-a", "--attach", multiple=True, help="Send a text, image or PDF file."),
    _path_option(
        "--read",
        metavar="DIR",
        help=f"Let the model read files in DIR, up to {MAX_FILE_BYTES >> 10} KiB each.",
    ),
    flag("-c", "--continue", "continue_last", help="Continue the last conversation."),
    flag("--no-history", help="Do not store this conversation for -c."),
    _path_option("--conversation", help="Continue the conversation in FILE, and save to it."),
    _path_option("--record", help="Save the responses for `rillet replay`. Use - for stdout."),
    flag("--no-stream", help="Ask for the answer in one piece."),
    click.option(
        "--recovery",
        type=click.Choice(["continue", "prefill", "restart", "off"]),
        default="continue",
        metavar="MODE",
        help="What to do when an answer is cut off: continue (default), prefill, restart or off.",
    ),
    click.option(
        "--hold",
        type=click.Choice(["auto", "all", "nothing"]),
        default="auto",
        metavar="MODE",
        help="With `all`, print the answer only once it is whole. Default: auto.",
    ),
    click.option(
        "--failover",
        multiple=True,
        metavar="MODEL",
        help="The model to ask if the first one keeps failing. May be repeated.",
    ),
)
endpoint_options = _group(
    click.option(
        "--platform",
        type=click.Choice(["bedrock", "vertex", "foundry"], case_sensitive=False),
        metavar="NAME",
        help="Go through bedrock, vertex or foundry, as its environment variables describe.",
    ),
    click.option(
        "--base-url",
        metavar="URL",
        help="The server to ask. Default: $ANTHROPIC_BASE_URL, or Anthropic's API.",
    ),
    click.option(
        "--max-retries",
        cls=_NumberOption,
        type=click.IntRange(min=0),
        metavar="N",
        help="How many times to retry after consecutive failures. Default: 3.",
    ),
    click.option(
        "--timeout",
        cls=_NumberOption,
        type=click.FloatRange(min=0, max=1e6, min_open=True),
        metavar="SECONDS",
        help="How long to wait for a silent server. Default: 30 to connect, 300 to read.",
    ),
)
json_options = _group(
    flag("--json", help="Print the final message as JSON."),
    flag("--events", help="Print each event as a line of JSON."),
)
display_options = _group(
    flag("--plain", help="Do not render Markdown on a terminal."),
    flag("--usage", help="Report the tokens used, on stderr."),
)
