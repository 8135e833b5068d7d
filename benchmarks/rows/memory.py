"""Resident memory: for one short answer, for many streams, and under a reader that sleeps."""

from statistics import median

from ..harness import Harness
from ..job import CONTENDERS, TRANSPORTS, Job, Order
from ..report import Table, at_most, ratio, spread
from .scaling import FACTOR, MOST_GROWTH
from .speed import SHORT_ANSWER

MOST_OF_SDK = 0.5
CROWD = 2_000
MOST_EXTRA_MB = 1.0


def _short_answer(harness: Harness) -> list[list[str]]:
    jobs = [SHORT_ANSWER._replace(contender=contender) for contender in CONTENDERS]
    runs = harness.interleave(jobs, rounds=3)
    rillet, sdk, floor = ([run["peak"] for run in runs.get(job, [])] for job in jobs)
    cells = [spread(sizes, 1e-6) for sizes in (rillet, sdk, floor)]
    return [[*cells, at_most(ratio(rillet, sdk), MOST_OF_SDK)]]


def _crowd(harness: Harness) -> list[list[str]]:
    lines = []
    for transport in TRANSPORTS:
        name = "sync, in one thread" if transport == "sync" else transport
        few, many = (
            Job("rillet", Order("text", 20, pace_ms=100, quorum=count), transport, streams=count)
            for count in (CROWD // FACTOR, CROWD)
        )
        if runs := harness.interleave([few, many], rounds=2):
            cpu = [[run["cpu"] for run in runs[job]] for job in (few, many)]
            cells = [spread(seconds, 1000) for seconds in cpu]
            memory = spread([run["growth"] for run in runs[many]], 1e-3 / CROWD)
            lines.append([name, *cells, at_most(ratio(cpu[1], cpu[0]), MOST_GROWTH), memory])
    return lines


def _sleeping_reader(harness: Harness) -> list[list[str]]:
    lines = []
    for transport in TRANSPORTS:
        jobs = [Job("rillet", Order("text", n), transport, probe="nap") for n in (15_000, 150_000)]
        if runs := harness.interleave(jobs, rounds=1):
            small, large = ([run["nap_growth"] / 1e6 for run in runs[job]] for job in jobs)
            extra = at_most(median(large) - median(small), MOST_EXTRA_MB)
            lines.append([transport, spread(small), spread(large), extra])
    return lines


PEAK = Table(
    "Peak memory for one short answer, in MB",
    ("rillet", "SDK", "Floor", f"rillet / SDK, at most {MOST_OF_SDK}"),
    {"memory": _short_answer},
)
MANY_STREAMS = Table(
    f"{FACTOR} times the open streams, in one process",
    (
        *("Transport", f"CPU ms, {CROWD // FACTOR} streams", f"CPU ms, {CROWD:,} streams"),
        *(f"Ratio, at most {MOST_GROWTH}", "kB a stream"),
    ),
    {"crowd": _crowd},
)
BACKPRESSURE = Table(
    "Memory gained while the reader sleeps and the server sends, in MB (one run)",
    ("Transport", "15,000 deltas wait", "150,000 wait", f"Difference, at most {MOST_EXTRA_MB:g}"),
    {"sleeping-reader": _sleeping_reader},
)
