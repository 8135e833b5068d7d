"""A huge request whose answer is cut again and again."""

from statistics import median

from ..harness import Harness
from ..job import TRANSPORTS, Job, Order
from ..report import Table, at_most, spread

CUTS = 5
HISTORY = 30_000_000
MOST_EXTRA_MB = 100


def _continued(harness: Harness) -> list[list[str]]:
    lines = []
    for transport in TRANSPORTS:
        uncut, cut = (
            Job("rillet", Order("text", 600, cuts=cuts), transport, probe="stall", history=HISTORY)
            for cuts in (0, CUTS)
        )
        if runs := harness.interleave([uncut, cut], rounds=3):
            cpu = [spread([run["cpu"] for run in runs[job]], 1000) for job in (uncut, cut)]
            extra = at_most(median(run["growth"] for run in runs[cut]) / 1e6, MOST_EXTRA_MB)
            stalls = [run["stall"] for run in runs[cut] if "stall" in run]
            lines.append([transport, *cpu, extra, spread(stalls, 1000)])
    return lines


CONTINUED = Table(
    f"A {HISTORY // 10**6} MB request, continued {CUTS} times",
    (
        *("Transport", "CPU ms, with no cut", f"CPU ms, with {CUTS} cuts"),
        f"Peak MB beyond the request, at most {MOST_EXTRA_MB}",
        "Longest stall of the event loop, ms",
    ),
    {"continued": _continued},
)
