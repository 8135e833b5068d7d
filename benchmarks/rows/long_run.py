"""A run of tools that outgrows the context window, against the fake server's simulated cache."""

import json
import re
import subprocess
import sys
from itertools import count, cycle, pairwise
from statistics import median
from typing import Any

from rillet._types.prices import all_input, price
from rillet.testing import Cut, FakeServer, Reply, Request, Status, ToolCall
from rillet.testing._cache import Prompt, PromptCache

from ..harness import Harness
from ..job import Contender, Figures
from ..report import NOT_RUN, Table, at_least, at_most, ratio, spread
from ..worker.long_run import ENDING, MODEL, TURNS

_WINDOW = 200_000
_FAULT_EVERY = 10
_SHARED_TURNS = 90
"""Every contender gets this far, so their costs can be compared."""
_CONTENDERS: dict[str, tuple[Contender, str]] = {
    "rillet, `compact_at=150_000`": ("rillet", "cached"),
    "SDK, with `cache_control`": ("anthropic", "cached"),
    "SDK, as it comes": ("anthropic", "uncached"),
}
_SUMMARY = "The river has risen a little more, and the town has moved its boats. " * 100


class _Service(PromptCache):
    """The model, and the bill for each request that it answers, whether that is cut or not."""

    def __init__(self) -> None:
        super().__init__()
        self.bills: list[tuple[int, dict[str, Any]]] = []
        self._page, self._numbers = 0, count(1)
        self._faults = cycle([Status(529), Cut()])

    def input_usage(self, prompt: Prompt) -> dict[str, Any]:
        usage = super().input_usage(prompt)
        self.bills.append((self._page, usage))
        return usage

    def respond(self, request: Request) -> Reply | Status | tuple[Cut, Reply]:
        latest = json.dumps(request.body["messages"][-3:])
        self._page = max([self._page, *map(int, re.findall(r"Page (\d+)\.", latest))])
        if "your summary of it" in latest:
            reply = Reply(_SUMMARY)
        elif self._page < TURNS:
            said = f"After page {self._page}, the story is not over, so I will read the next."
            reply = Reply(said, ToolCall("read", {"page": self._page + 1}))
        else:
            reply = Reply(ENDING)
        if next(self._numbers) % _FAULT_EVERY:
            return reply
        fault = next(self._faults)
        return (fault, reply) if isinstance(fault, Cut) else fault

    def cost(self, turns: int) -> str:
        bills = (usage for page, usage in self.bills if page < turns)
        return f"${sum(price(usage, MODEL, None) or 0 for usage in bills):.2f}"

    def percent_read(self) -> float:
        read: int = sum(usage.get("cache_read_input_tokens", 0) for _, usage in self.bills)
        return 100 * read / sum(all_input(usage) for _, usage in self.bills)


def _run(harness: Harness, contender: Contender, caching: str) -> tuple[Figures, _Service]:
    service = _Service()
    with FakeServer(respond=service.respond, context_window=_WINDOW) as server:
        server._cache = service
        command = [*harness.options.under, sys.executable, "-m", "benchmarks.worker.long_run"]
        command += [server.url, contender, caching]
        return json.loads(subprocess.check_output(command, env=harness.environment)), service


def _cpu_at(turn: int, runs: list[Figures]) -> list[float]:
    """For each run, the median of five turns, of which at most one has met a fault."""
    times = (run["times"][turn - 6 : turn] for run in runs if len(run["times"]) >= turn)
    return [median(after - before for before, after in pairwise(six)) for six in times]


def _long_run(harness: Harness) -> list[list[str]]:
    lines = []
    for name, (contender, caching) in _CONTENDERS.items():
        if harness.options.only not in (None, contender):
            continue
        rounds = [_run(harness, contender, caching) for _ in range(min(harness.options.rounds, 3))]
        runs, service = [figures for figures, _ in rounds], rounds[0][1]
        failure = next((run["error"] for run in runs if run["error"]), None)
        turns = min(len(run["times"]) for run in runs)
        early, shared, late = (_cpu_at(turn, runs) for turn in (20, _SHARED_TURNS, TURNS))
        read, is_ours = service.percent_read(), contender == "rillet"
        lines.append(
            [
                name,
                f"{failure} after {turns} turns" if failure else f"Finishes {turns} turns",
                service.cost(_SHARED_TURNS),
                service.cost(TURNS + 1),
                at_least(read, 90) if is_ours else f"{read:.1f}",
                *(spread(cpu, 1000) for cpu in (early, shared, late)),
                at_most(ratio(late, early), 3) if is_ours else NOT_RUN,
            ]
        )
    return lines


LONG_RUN = Table(
    f"{TURNS} turns with results of 2,000 tokens, and a simulated cache",
    (
        "Client",
        "Outcome",
        f"Input's cost, {_SHARED_TURNS} turns",
        "In all",
        "% read from the cache",
        "CPU ms, turn 20",
        f"Turn {_SHARED_TURNS}",
        f"Turn {TURNS}",
        f"Turn {TURNS} / turn 20",
    ),
    {"long-run": _long_run},
)
