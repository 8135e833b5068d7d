"""The time from the server's write to the caller."""

from statistics import median, quantiles

from ..harness import Harness
from ..job import CONTENDERS, TRANSPORTS, Job, Order
from ..report import NOT_RUN, Table, at_most, number

_ORDER = Order("text", 300, pace_ms=10)


def _delays(harness: Harness) -> list[list[str]]:
    lines = []
    for transport in TRANSPORTS:
        jobs = [Job(contender, _ORDER, transport, probe="arrivals") for contender in CONTENDERS]
        runs = harness.interleave(jobs, rounds=1)
        delays = [[s * 1000 for run in runs.get(job, []) for s in run["delays"]] for job in jobs]
        cells = [f"{number(median(ms))} / {number(_p99(ms))}" if ms else NOT_RUN for ms in delays]
        # A delta that waited for the next would be a whole gap late.
        share_of_gap = _p99(delays[0]) / _ORDER.pace_ms if delays[0] else None
        lines.append([transport, *cells, at_most(share_of_gap, 0.5)])
    return lines


def _p99(values: list[float]) -> float:
    return quantiles(values, n=100)[-1]


DELAY = Table(
    f"Delay of a delta, one every {_ORDER.pace_ms} ms: median / 99th percentile, in milliseconds",
    ("Transport", "rillet", "SDK", "Floor", "rillet's 99th / the gap, at most 0.5"),
    {"delay": _delays},
)
