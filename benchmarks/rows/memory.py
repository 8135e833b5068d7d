"""Resident memory: for one short answer, for many streams, and under a reader that sleeps."""

from statistics import median

from ..harness import Harness
from ..job import CONTENDERS, Job, Order, Transport
from ..report import Table, at_most, ratio, spread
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
    order = Order("text", 20, pace_ms=100, quorum=CROWD)
    transports: tuple[Transport, ...] = ("async", "aiohttp")
    lines = []
    for transport in transports:
        job = Job("rillet", order, transport, streams=CROWD)
        jobs = [job, job._replace(contender="floor")]
        runs = harness.interleave(jobs, rounds=1)
        cells = [
            spread([run[figure] for run in runs.get(job, [])], scale)
            for figure, scale in (("growth", 1e-3 / CROWD), ("cpu", 1))
            for job in jobs
        ]
        lines.append([transport, *cells])
    return lines


def _sleeping_reader(harness: Harness) -> list[list[str]]:
    transports: tuple[Transport, ...] = ("sync", "async", "aiohttp")
    lines = []
    for transport in transports:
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
    f"{CROWD:,} streams open at once, in one process (one run)",
    ("Transport", "kB a stream, rillet", "Floor", "CPU seconds, rillet", "Floor"),
    {"crowd": _crowd},
)
BACKPRESSURE = Table(
    "Memory gained while the reader sleeps and the server sends, in MB (one run)",
    ("Transport", "15,000 deltas wait", "150,000 wait", f"Difference, at most {MOST_EXTRA_MB:g}"),
    {"sleeping-reader": _sleeping_reader},
)
