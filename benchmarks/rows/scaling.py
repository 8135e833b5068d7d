"""What ten times the input costs rillet."""

from statistics import median
from typing import NamedTuple

from ..harness import Harness
from ..job import Job, Order
from ..report import Table, at_most, number, ratio, spread

FACTOR = 10
MOST_GROWTH = 12
# Resident memory moves in steps of about this size, so a smaller difference is noise.
_RESOLUTION = 1e6


def _larger(job: Job) -> Job:
    return job._replace(order=job.order._replace(size=job.order.size * FACTOR))


def _line(work: str, cpu: list[list[float]], memory: list[float]) -> list[str]:
    cells = [work, *(spread(seconds, 1000) for seconds in cpu)]
    cells += [at_most(ratio(cpu[1], cpu[0]), MOST_GROWTH), *(number(m / 1e6) for m in memory)]
    return [*cells, at_most(memory[1] / memory[0], MOST_GROWTH)]


class Library(NamedTuple):
    work: str
    job: Job

    def __call__(self, harness: Harness) -> list[list[str]]:
        jobs = [self.job, _larger(self.job)]
        if not (timed := harness.interleave(jobs)):
            return []
        # Tracing is slow, and gives nearly the same count each time: it gets one run of its own.
        traced = harness.interleave([job._replace(probe="heap") for job in jobs], rounds=1)
        cpu = [[run["cpu"] for run in runs] for runs in timed.values()]
        return [_line(self.work, cpu, [runs[0]["heap"] for runs in traced.values()])]


def _command(harness: Harness) -> list[list[str]]:
    # Paced, because a burst would let a renderer that draws by the clock skip nearly every frame.
    # Long, because the noise of start-up would swamp a short answer.
    job = Job("rillet", Order("markdown", 51, pace_ms=1), probe="terminal")
    start_up = job._replace(order=job.order._replace(size=1))
    large = job._replace(order=job.order._replace(size=1 + (job.order.size - 1) * FACTOR))
    if not (runs := harness.interleave([start_up, job, large], rounds=3)):
        return []

    def beyond_start_up(figure: str) -> list[list[float]]:
        base = median(run[figure] for run in runs[start_up])
        return [[run[figure] - base for run in runs[sized]] for sized in (job, large)]

    memory = [max(median(sizes), _RESOLUTION) for sizes in beyond_start_up("peak")]
    return [_line("The command, 50 sections of Markdown", beyond_start_up("cpu"), memory)]


SCALING = Table(
    f"{FACTOR} times the input, for at most {MOST_GROWTH} times the cost",
    ("Work at 1x", "CPU ms, 1x", f"{FACTOR}x", "Ratio", "Memory MB, 1x", f"{FACTOR}x", "Ratio"),
    {
        "scale-text": Library("15,000 text deltas", Job("rillet", Order("text", 15_000))),
        "scale-string": Library(
            "Preview of a 100 kB string", Job("rillet", Order("file", 100_000), view="changes")
        ),
        "scale-objects": Library(
            "Preview of 1,200 objects", Job("rillet", Order("objects", 1_200), view="changes")
        ),
        "scale-blocks": Library(
            "1,000 blocks", Job("rillet", Order("blocks", 1_000), view="events")
        ),
        "scale-event": Library("One event of 4 MB", Job("rillet", Order("huge", 4_000_000))),
        "scale-command": _command,
    },
)
