"""200 calls against a rate limit or an outage. The official SDK runs on its defaults."""

import json
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..crowd import BYTES_PER_TOKEN, SECONDS_TO_ANSWER, Crowd, Rules
from ..harness import Harness
from ..report import NOT_RUN, Table, at_most

CALLS, RATE, BURST = 200, 10, 20
OUTAGE = 60
MOST_OVER_IDEAL = 1.15
STRAYS, CALLERS = 0.02, 4
_SIZES = (400, 2_000, 4_000, 20_000)
_MEAN_TOKENS = sum(_SIZES) / len(_SIZES) / BYTES_PER_TOKEN
_SMALL = [100] * CALLS


class Outcome(NamedTuple):
    failed: int
    over_ideal: float | None
    refused: int
    refused_later: int
    """After the first wave, which is as many requests as there are calls."""


def _start(harness: Harness, stack: ExitStack, name: str, given: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", f"benchmarks.crowd.{name}", json.dumps(given)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=harness.environment, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _first_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline().strip()


def _run(harness: Harness, rules: Rules, crowd: Crowd, processes: int = 1) -> Outcome:
    with ExitStack() as stack:
        server = _start(harness, stack, "server", rules)
        crowd = crowd._replace(url=f"http://127.0.0.1:{_first_line(server)}")
        if rules.outage:
            second = _start(harness, stack, "server", Rules())
            crowd = crowd._replace(second_url=f"http://127.0.0.1:{_first_line(second)}")
        shares = [crowd._replace(sizes=crowd.sizes[at::processes]) for at in range(processes)]
        callers = [_start(harness, stack, "callers", share) for share in shares]
        for caller in callers:
            _first_line(caller)
        began = time.monotonic()
        for caller in callers:
            print(file=caller.stdin, flush=True)
        reports = [json.loads(_first_line(caller)) for caller in callers]
        log = json.loads(server.communicate()[0])
    failed, seconds = sum(failed for failed, _ in reports), max(at for _, at in reports) - began
    over_ideal = None
    if rules.rate and not failed:
        spent = sum(cost for _, status, cost in log if status == 200)
        over_ideal = seconds / ((spent - rules.burst) / rules.rate + SECONDS_TO_ANSWER)
    if rules.strays:  # callers that each wait for their own refusals alone
        busy = sum(SECONDS_TO_ANSWER if status == 200 else 2 for _, status, _ in log)
        over_ideal = seconds / (busy / CALLERS)
    refused = [status != 200 for _, status, _ in log]
    return Outcome(failed, over_ideal, sum(refused), sum(refused[CALLS:]))


def _lines(
    harness: Harness, work: str, run: Callable[[str], Outcome], limit: tuple[str, int] | None
) -> list[list[str]]:
    """`limit` names the count of refusals that has a target, and gives the target."""
    lines = []
    for contender in ("rillet", "anthropic"):
        if harness.options.only not in (None, contender):
            continue
        outcome = run(contender)
        cells = {name: str(value) for name, value in outcome._asdict().items()}
        cells["over_ideal"] = f"{outcome.over_ideal:.2f}" if outcome.over_ideal else NOT_RUN
        if contender == "rillet":
            cells["over_ideal"] = at_most(outcome.over_ideal, MOST_OVER_IDEAL)
            for name, most in [("failed", 0), *filter(None, [limit])]:
                cells[name] += " met" if getattr(outcome, name) <= most else " **short**"
        if not limit:
            cells["refused_later"] = NOT_RUN
        lines.append([work, contender, *cells.values()])
    return lines


def _requests(harness: Harness) -> list[list[str]]:
    lines = []
    for shell in ("tasks", "threads"):

        def run(contender: str, shell: str = shell) -> Outcome:
            return _run(harness, Rules(RATE, BURST), Crowd(contender, "", _SMALL, shell))

        lines += _lines(harness, f"No headers, {shell}", run, ("refused_later", 40))
    return lines


def _tokens(harness: Harness) -> list[list[str]]:
    sizes = random.Random(0).choices(_SIZES, k=CALLS)
    rules = Rules(RATE * _MEAN_TOKENS, BURST * _MEAN_TOKENS, counts_tokens=True)

    def run(contender: str) -> Outcome:
        return _run(harness, rules, Crowd(contender, "", sizes))

    return _lines(harness, "Input tokens, mixed sizes", run, ("refused_later", 20))


def _shared(harness: Harness) -> list[list[str]]:
    work = "4 processes, `requests_per_minute` and Redis"
    if not shutil.which("redis-server"):
        return [[work, "not run: no redis-server on the PATH", *[NOT_RUN] * 4]]

    def run(contender: str) -> Outcome:
        with _redis() as url:
            crowd = Crowd(contender, "", _SMALL, requests_per_minute=RATE * 60, redis=url)
            return _run(harness, Rules(RATE, BURST), crowd, processes=4)

    return _lines(harness, work, run, ("refused", 10))


@contextmanager
def _redis() -> Iterator[str]:
    with socket.socket() as reserved:  # held, so that no other program can be on this port
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                if not any("Ready to accept" in line for line in process.stdout):
                    raise SystemExit("redis-server did not start")
                yield f"redis://127.0.0.1:{port}"
            finally:
                process.kill()


def _strays(harness: Harness) -> list[list[str]]:
    def run(contender: str) -> Outcome:
        return _run(harness, Rules(strays=STRAYS), Crowd(contender, "", _SMALL, at_once=CALLERS))

    return _lines(harness, f"No limit, {CALLERS} at a time, {STRAYS:.0%} stray 429s", run, None)


def _outage(harness: Harness) -> list[list[str]]:
    def run(contender: str) -> Outcome:
        crowd = Crowd(contender, "", _SMALL, seconds_apart=OUTAGE / CALLS)
        return _run(harness, Rules(outage=OUTAGE), crowd)

    return _lines(harness, f"Spread over a {OUTAGE} s outage of the first route", run, None)


LIMITS = Table(
    f"{CALLS} calls against a limit of {RATE} a second with a burst of {BURST}, or an outage",
    (
        *("Work", "Client", "Failed calls", f"Time over the ideal, at most {MOST_OVER_IDEAL}"),
        *("Refused requests", "After the first wave"),
    ),
    {
        "rate-limit": _requests,
        "token-limit": _tokens,
        "shared-limit": _shared,
        "stray-429s": _strays,
        "outage": _outage,
    },
)
