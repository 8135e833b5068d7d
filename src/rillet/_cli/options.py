"""The command line's options, and the client and request that they describe."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import click

import rillet

from .errors import CommandError
from .input.files import argument_text
from .input.read_tool import MAX_FILE_BYTES
from .output.reporter import Format

DEFAULT_MODEL = "claude-sonnet-4-6"
DEFAULT_MAX_TOKENS = 8192

Command = TypeVar("Command", bound=Callable[..., Any])


@dataclass(frozen=True)
class Options:
    """Every command's options. Those that a command does not take keep their defaults."""

    model: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    attach: tuple[str, ...] = ()
    request: str | None = None
    conversation: str | None = None
    read: str | None = None
    record: str | None = None
    no_stream: bool = False
    no_stdin: bool = False
    recovery: Literal["continue", "prefill", "restart", "off"] = "continue"
    base_url: str | None = None
    max_retries: int | None = None
    timeout: float | None = None
    json: bool = False
    events: bool = False
    plain: bool = False
    usage: bool = False

    def __post_init__(self) -> None:
        for first, second in _CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                flags = f"--{first} and --{second}".replace("_", "-")
                raise CommandError(f"{flags} cannot be used together.")
        for name in ("request", "conversation", "read", "record"):
            if getattr(self, name) == "":  # an unset shell variable, as a rule
                raise CommandError(f"--{name} was given an empty path.")

    @property
    def output(self) -> Format:
        return "json" if self.json else "events" if self.events else "text"

    @property
    def markdown(self) -> bool:
        return self.output == "text" and not self.plain

    def client(self) -> rillet.Client:
        client = rillet.Client(base_url=self.base_url, recovery=self.recovery)
        if self.max_retries is not None:
            client = client.with_options(max_retries=self.max_retries)
        return client if self.timeout is None else client.with_options(timeout=self.timeout)

    def applied_to(self, body: dict[str, Any]) -> dict[str, Any]:
        """An option beats the file's field, which beats the environment and the defaults."""
        model = os.environ.get("ANTHROPIC_MODEL", "").strip() or DEFAULT_MODEL
        system = self.system and argument_text(self.system, "The system prompt")
        given = {"model": self.model, "max_tokens": self.max_tokens, "system": system}
        merged = {"model": model, "max_tokens": DEFAULT_MAX_TOKENS, "messages": [], **body}
        merged |= {field: value for field, value in given.items() if value}
        if system == "":
            merged.pop("system", None)
        return merged


_CONFLICTS = [
    ("json", "events"),
    ("no_stream", "events"),
    ("no_stream", "read"),
    ("request", "conversation"),
]


def _group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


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
        type=click.IntRange(min=1),
        metavar="N",
        help=f"The most tokens that the answer may have. Default: {DEFAULT_MAX_TOKENS}.",
    ),
    click.option(
        "-a", "--attach", metavar="FILE", multiple=True, help="Send a text, image or PDF file."
    ),
    click.option("--request", metavar="FILE", help="Start from this JSON request body."),
    click.option(
        "--conversation", metavar="FILE", help="Continue the conversation in FILE, and save to it."
    ),
    click.option(
        "--read",
        metavar="DIR",
        help=f"Let the model read files in DIR, up to {MAX_FILE_BYTES >> 10} KiB each.",
    ),
    click.option("--record", metavar="FILE", help="Save the responses for `rillet replay`."),
    flag("--no-stream", help="Ask for the answer in one piece."),
    click.option(
        "--recovery",
        type=click.Choice(["continue", "prefill", "restart", "off"]),
        default="continue",
        metavar="MODE",
        help="What to do when an answer is cut off: continue (default), prefill, restart or off.",
    ),
)
endpoint_options = _group(
    click.option(
        "--base-url",
        metavar="URL",
        help="The server to ask. Default: $ANTHROPIC_BASE_URL, or Anthropic's API.",
    ),
    click.option(
        "--max-retries",
        type=click.IntRange(min=0),
        metavar="N",
        help="How many times to retry after consecutive failures. Default: 3.",
    ),
    click.option(
        "--timeout",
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
