"""The command line's options, and the client and request that they describe."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import click

import rillet

from .._json import Json, as_object, without_nulls
from .._options import Hold, Recovery
from .errors import CommandError
from .inputs import argument_text, checked_request, json_or_text, read_object
from .read_tool import MAX_FILE_BYTES

DEFAULT_MODEL = "claude-sonnet-4-6"
DEFAULT_BEDROCK_MODEL = f"global.anthropic.{DEFAULT_MODEL}"
DEFAULT_MAX_TOKENS = 8192
# Models from 4.6 on decide for themselves how long to think. Earlier ones need a budget.
_NEEDS_THINKING_BUDGET = re.compile(r"(?:haiku|sonnet|opus)-4-5")
_LEAST_THINKING_BUDGET = 1024

Platform = Literal["bedrock", "vertex", "foundry"]
Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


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
    resume: str | None = None
    no_history: bool = False
    dry_run: bool = False
    attach: tuple[str, ...] = ()
    request: str | None = None
    conversation: str | None = None
    read: str | None = None
    record: str | None = None
    no_stream: bool = False
    no_stdin: bool = False
    recovery: Recovery = "continue"
    hold: Hold = "auto"
    platform: Platform | None = None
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
        rivals: list[dict[str, object]] = [
            {"--json": self.json, "--events": self.events, "--record -": self.record == "-"},
            {"--no-stream": not self.streams, "--events": self.events},
            {"--no-stream": not self.streams, "--read": self.read},
            {
                "-c": self.continue_last,
                "--resume": self.resume,
                "--conversation": self.conversation,
            },
        ]
        for group in rivals:
            if len(given := [name for name, value in group.items() if value]) > 1:
                raise CommandError(f"{' and '.join(given)} cannot be used together.")

    @property
    def streams(self) -> bool:
        return not (self.no_stream or ("stream", "false") in self.option)

    @property
    def output(self) -> Literal["text", "json", "events", "nothing"]:
        if self.record == "-":
            return "nothing"
        return "json" if self.json else "events" if self.events else "text"

    @property
    def markdown(self) -> bool:
        return self.output == "text" and not self.plain

    def client(self) -> rillet.Client:
        platform = self.platform and getattr(rillet, self.platform.title())(base_url=self.base_url)
        return rillet.Client(
            platform=platform,
            base_url=self.base_url,
            recovery=self.recovery,
            hold=self.hold,
            failover=routes_to(self.failover),
            **without_nulls({"max_retries": self.max_retries, "timeout": self.timeout}),
        )


def routes_to(models: Sequence[str]) -> list[rillet.Route]:
    if not all(model.strip() for model in models):
        raise CommandError("--failover was given an empty model name.")
    return [rillet.Route(model=model) for model in models]


def request_body(options: Options, saved: Json, request: Json) -> Json:
    """Each of these beats the one before: the defaults, `saved`, `request`, -o, other options."""
    # The request's messages follow the saved ones, unless the conversation began with them.
    history, more = saved.get("messages", []), request.get("messages", [])
    body = (
        saved | request | {"messages": history if history[: len(more)] == more else history + more}
    )
    for field, text in options.option:
        value = argument_text(text, f"The value of -o {field}")
        body = _with_field(body, field, json_or_text(value), remove=not value)
    if options.system is not None:
        system = argument_text(options.system, "The system prompt")
        body = _with_field(body, "system", system, remove=not system)
    if options.schema:
        schema = {"type": "json_schema", "schema": read_object(options.schema)}
        body = _with_field(body, "output_config.format", schema)

    default = DEFAULT_BEDROCK_MODEL if options.platform == "bedrock" else DEFAULT_MODEL
    model = os.environ.get("ANTHROPIC_MODEL", "").strip() or default
    body = {"model": model, "max_tokens": DEFAULT_MAX_TOKENS, "messages": [], **body}
    given = {"model": options.model, "max_tokens": options.max_tokens}
    body |= {field: value for field, value in given.items() if value}
    if options.thinking:
        body["thinking"] = _thinking(body)
    return checked_request(body, "The result of -o")


def _with_field(body: Json, path: str, value: object, *, remove: bool = False) -> Json:
    """A copy of `body`. Dots in `path` lead into nested objects."""
    name, _, rest = path.partition(".")
    if rest:
        value = _with_field(as_object(body.get(name)), rest, value, remove=remove)
        remove = not value
    if remove:
        return {key: other for key, other in body.items() if key != name}
    return body | {name: value}


def _thinking(body: Json) -> Json:
    if _NEEDS_THINKING_BUDGET.search(str(body["model"])) and isinstance(body["max_tokens"], int):
        budget = max(_LEAST_THINKING_BUDGET, body["max_tokens"] // 2)
        return {"type": "enabled", "budget_tokens": budget}
    return {"type": "adaptive", "display": "summarized"}


# It only makes the shell complete file names. Each reader reports its own errors.
PATH = click.Path(readable=False)


class _Option(click.Option):
    def get_help_extra(self, ctx: click.Context) -> Any:
        """Leaves out a number's range, which click writes as [x>=1]."""
        return {}


def _group(*options: Decorator) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


def valued(names: str, metavar: str, help: str, **settings: Any) -> Decorator:
    help += f" Default: {settings['default']}." if "default" in settings else ""
    return click.option(*names.split(), cls=_Option, metavar=metavar, help=help, **settings)


def number(name: str, help: str, least: int = 1, most: int | None = None, **more: Any) -> Decorator:
    return valued(name, "N", help, type=click.IntRange(least, most), **more)


def choice(usage: str, choices: Sequence[str], help: str, **more: Any) -> Decorator:
    """`usage` is the option's name and a word for its value. The help ends with the choices."""
    (name, metavar), among = usage.split(), click.Choice(choices, case_sensitive=False)
    return valued(name, metavar, f"{help}: {', '.join(choices)}.", type=among, **more)


def _file(names: str, help: str, metavar: str = "FILE", **more: Any) -> Decorator:
    return valued(names, metavar, help, type=PATH, **more)


model_option = valued(
    "-m --model", "NAME", f"The model to ask. Default: $ANTHROPIC_MODEL, or {DEFAULT_MODEL}."
)
request_options = _group(
    model_option,
    valued("-s --system", "TEXT", "The system prompt."),
    number("--max-tokens", f"The most tokens for the answer. Default: {DEFAULT_MAX_TOKENS}."),
    flag("--thinking", help="Let the model think first. The thinking is shown on stderr."),
    _file("--schema", "Ask for JSON that fits the JSON Schema in FILE."),
    valued(
        "-o --option",
        "FIELD VALUE",
        "Set any request field. VALUE is JSON if it parses, and otherwise text.",
        nargs=2,
        multiple=True,
    ),
    _file("--request", "Take request fields from the JSON object in FILE."),
    _file("-a --attach", "Send a text, image or PDF file.", multiple=True),
    _file("--read", f"Let the model read files of up to {MAX_FILE_BYTES >> 10} KiB in DIR.", "DIR"),
    flag("-c", "--continue", "continue_last", help="Go on from this terminal's last answer."),
    valued("--resume", "ID", "Continue the conversation that has this id in `rillet history`."),
    flag("--no-history", help="Do not store this conversation."),
    _file("--conversation", "Continue the conversation in FILE, and save to it."),
    _file("--record", "Save the responses for `rillet replay`. Use - for stdout."),
    flag("--no-stream", help="Ask for the answer in one piece."),
    choice("--recovery MODE", get_args(Recovery), "What to do after a cut", default="continue"),
    choice("--hold MODE", get_args(Hold), "What to print only once it is whole", default="auto"),
    valued(
        "--failover",
        "MODEL",
        "The model to ask if the first one keeps failing. May be repeated.",
        multiple=True,
    ),
)
endpoint_options = _group(
    choice("--platform NAME", get_args(Platform), "Go through a cloud, as its variables describe"),
    valued(
        "--base-url", "URL", "The server to ask. Default: $ANTHROPIC_BASE_URL, or Anthropic's API."
    ),
    number("--max-retries", "How many times to retry after consecutive failures. Default: 3.", 0),
    valued(
        "--timeout",
        "SECONDS",
        "How long to wait for a silent server. Default: 30 to connect, 300 to read.",
        type=click.FloatRange(min=0, max=1e6, min_open=True),
    ),
)
json_options = _group(
    flag("--json", help="Print the final message as JSON."),
    flag("--events", help="Print each event as a line of JSON."),
)
plain_option = flag("--plain", help="Do not render Markdown on a terminal.")
display_options = _group(plain_option, flag("--usage", help="Report the tokens used, on stderr."))
