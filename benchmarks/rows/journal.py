"""What a SQLite journal costs."""

from statistics import median, quantiles

from ..harness import Harness
from ..job import TRANSPORTS, Job, Order
from ..report import NOT_RUN, Table, at_most, number, ratio, spread

_PACED = Order("text", 150, pace_ms=20)
_TURNS = 200


def _cost(harness: Harness) -> list[list[str]]:
    lines = []
    for transport in TRANSPORTS:
        plain = Job("rillet", _PACED, transport, streams=200)
        jobs = [plain._replace(journal=True), plain]
        runs = harness.interleave(jobs)
        stored, unstored = ([run["cpu"] for run in runs.get(job, [])] for job in jobs)
        figures = f"{spread(stored, 1000)} against {spread(unstored, 1000)} ms"
        work = f"200 paced streams, {transport}: CPU with a journal / without"
        lines.append([work, figures, "2", at_most(ratio(stored, unstored), 2)])
    return lines


def _delay(harness: Harness) -> list[list[str]]:
    job = Job("rillet", Order("text", 500, pace_ms=10), probe="follower", journal=True)
    runs = harness.interleave([job], rounds=3).get(job, [])
    delays = [seconds * 1000 for run in runs for seconds in run["delays"]]
    figures = f"median {number(median(delays))} ms" if delays else NOT_RUN
    late = quantiles(delays, n=100)[-1] if delays else None
    work = "A delta's delay for a follower in another process, 99th percentile in ms"
    return [[work, figures, "100", at_most(late, 100)]]


def _takeover(harness: Harness) -> list[list[str]]:
    jobs = [
        Job("rillet", Order("text", 40), probe="takeover", repeats=turns, journal=True)
        for turns in (_TURNS, 10 * _TURNS)
    ]
    runs = harness.interleave(jobs, rounds=3)
    short, long = ([run["wall"] for run in runs.get(job, [])] for job in jobs)
    small, large = ([run["size"] / 1e6 for run in runs.get(job, [])] for job in jobs)
    seconds = median(short) if short else None
    return [
        [f"Taking over {_TURNS} turns, in s", f"{spread(small)} MB", "1", at_most(seconds, 1)],
        ["Ten times the turns: time", f"{spread(long)} s", "12", at_most(ratio(long, short), 12)],
        [
            "Ten times the turns: size",
            f"{spread(large)} MB",
            "12",
            at_most(ratio(large, small), 12),
        ],
    ]


JOURNAL = Table(
    "A SQLite journal",
    ("Work", "Figures", "At most", "Result"),
    {"journal": _cost, "follower": _delay, "takeover": _takeover},
)
