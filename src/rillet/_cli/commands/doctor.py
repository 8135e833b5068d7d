"""`rillet doctor`: agree on the requests, run the checks, and report."""

import json
import math
import re
import sys
from typing import TYPE_CHECKING, Any

import click

import rillet

from ..._types.message import total_cost
from ..._types.prices import price
from ..display import Display, one_line, say, write_stderr
from ..errors import CommandError, ExitCode, exit_code, sentence
from ..options import Options, choice, endpoint_options, flag, model_option, number, request_body
from ..reporter import usage_line
from ..signals import waking_on_signals

if TYPE_CHECKING:
    from ..checkup import Check, Checkup

_PROVIDERS = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai"}
_OPTIONAL = ["retirement", "tool", "cache", "call", "prefill"]
# For the server's own prompt about tools, and the turns that ask for the rest.
_ADDED_TOKENS = 1200
_BYTES_PER_TOKEN = 3


@click.command()
@model_option
@number("--trials", "Cut N answers in their text, and half as many in a call.", 0, 1000, default=6)
@number("--max-tokens", "The most tokens for an answer; twice that with a call.", default=400)
@choice("--skip CHECK", _OPTIONAL, "Leave out a check, or several if repeated", multiple=True)
@flag("-y", "--yes", help="Send the requests without asking.")
@flag("--json", help="Print the report as JSON, with no key and no host in it.")
@endpoint_options
def doctor(trials: int, max_tokens: int, skip: tuple[str, ...], yes: bool, **given: Any) -> int:
    """Check how your server and model behave, and recommend settings.

    It says how many requests it will send and what they may cost, and asks first.
    """
    from ..checkup import Checkup, Wire

    options = Options(**given)
    model = request_body(options, {}, {})["model"]
    with options.client() as client:
        client.messages.stream(model=model, max_tokens=1, messages=[]).close()  # checks the key
        wire = Wire(client.base_url)
        checkup = Checkup(
            client.with_options(http_client=wire.client), wire, model, max_tokens, trials
        )
        checks = [check for check in checkup.plan() if check.name not in skip]
        _announce(checkup, checks, options)
        if not yes:
            _ask_first()
        code = ExitCode.INTERRUPTED
        try:
            with wire.client, waking_on_signals():
                code = _run(checkup, checks)
        finally:  # what was paid for is reported, however the run ends
            _report(checkup, options, is_complete=code == ExitCode.OK)
        return code


def _announce(checkup: "Checkup", checks: "list[Check]", options: Options) -> None:
    """Every request is taken to use all that it may, and every retry to be of the dearest kind."""
    retries, tokens, prices = checkup.client.max_retries, [], []
    for check in checks:
        if request := check.request:
            kind = "cache_creation_input_tokens" if check.name == "cache" else "input_tokens"
            size = len(json.dumps(request)) // _BYTES_PER_TOKEN + _ADDED_TOKENS
            usage = {kind: size, "output_tokens": request["max_tokens"]}
            provider = _PROVIDERS.get(options.platform or "")
            prices += [price(usage, checkup.model, provider)] * check.requests
            tokens += [size + request["max_tokens"]] * check.requests
    most = f"{sum(tokens) + retries * max(tokens):,} tokens"
    if known := [amount for amount in prices if amount is not None]:
        cents = math.ceil((sum(known) + retries * max(known)) * 100)
        most += f", which cost ${cents / 100:.2f} at list prices."
    else:
        most += ". Their price is not known; rillet's extra `cost` has those of Claude's models."
    say(
        f"This sends at most {sum(check.requests for check in checks) + retries} requests, "
        f"retries included, to {checkup.model} at {checkup.client.base_url}. They use up to {most}"
    )


def _ask_first() -> None:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise CommandError("Nothing was sent, as there is no terminal to ask on. Give --yes.")
    write_stderr("Send them? [y/N] ")
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise CommandError("Nothing was sent.", ExitCode.FAILED)


def _run(checkup: "Checkup", checks: "list[Check]") -> ExitCode:
    from rich.console import Console
    from rich.progress import Progress

    wire, spare, code = checkup.wire, checkup.client.max_retries, ExitCode.OK
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Progress(console=console, transient=True, disable=not console.is_interactive) as progress:
        task, done = progress.add_task("", total=sum(check.requests for check in checks)), 0
        checkup.show = lambda line: console.print(one_line(line))
        wire.client.event_hooks["request"].append(lambda _: progress.advance(task))
        for check in checks:
            progress.update(task, description=check.name, completed=done)
            wire.limit, done = wire.sent + check.requests + spare, done + check.requests
            try:
                checkup.run(check)
            except (rillet.Error, CommandError) as error:
                checkup.show(f"rillet: {sentence(error)}")
                code = code or exit_code(error)
                if check.name == "model" or exit_code(error) == ExitCode.AUTHENTICATION:
                    break
            spare = min(spare, wire.limit - wire.sent)
    return code


def _report(checkup: "Checkup", options: Options, is_complete: bool) -> None:
    if checkup.attempts:
        write_stderr(usage_line(checkup.attempts) + "\n")
    if options.json:
        cost = total_cost(checkup.attempts)
        report = {
            "rillet": rillet.__version__,
            "python": f"{sys.version.split()[0]} on {sys.platform}",
            "platform": options.platform,
            "model": re.split(r"[/\\]", checkup.model)[-1],  # of a path or an ARN, only the end
            "complete": is_complete,
            "requests": checkup.wire.sent,
            "cost": None if cost is None else float(round(cost, 4)),
            "checks": {name: finding._asdict() for name, finding in checkup.findings.items()},
            "departures": list(checkup.departures),
            "cuts": checkup.tallies,
            "recommended": checkup.settings,
        }
        Display().json(report, spread=True)
        return
    print()
    for name, (status, summary) in checkup.findings.items():
        print(f"{name:<10}  {status:<7}  {summary}")
    settings = [f"{name}={value!r}".replace("'", '"') for name, value in checkup.settings.items()]
    if settings or (is_complete and checkup.findings["model"].status == "ok"):
        print(f"\nRecommended settings: {', '.join(settings) or 'the defaults'}")
