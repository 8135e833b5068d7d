"""rillet, the SDK and the floor on the same work."""

from typing import NamedTuple

from ..harness import Harness
from ..job import CONTENDERS, Job, Order
from ..report import NOT_RUN, Table, at_least, at_most, number, ratio, spread

MOST_OVER_FLOOR = 1.2
SHORT_ANSWER = Job("rillet", Order("text", 20), probe="start")


class Race(NamedTuple):
    work: str
    job: Job
    least_gain: float | None
    """The target for SDK / rillet."""

    def __call__(self, harness: Harness) -> list[list[str]]:
        jobs = [self.job._replace(contender=contender) for contender in CONTENDERS]
        runs = harness.interleave(jobs)
        figure, measure = ("wall", "wall") if self.job.probe == "start" else ("cpu", "CPU")
        rillet, sdk, floor = (
            [run[figure] / job.repeats for run in runs.get(job, [])] for job in jobs
        )
        cells = [f"{self.work} ({measure})", *(spread(s, 1000) for s in (rillet, sdk, floor))]
        gain = ratio(sdk, rillet)
        if self.least_gain:
            cells += [f"{self.least_gain:g}", at_least(gain, self.least_gain)]
        else:
            cells += ["none", number(gain) if gain else NOT_RUN]
        return [[*cells, at_most(ratio(rillet, floor), MOST_OVER_FLOOR)]]


_TEXT = Order("text", 15_000)
_FILE = Order("file", 280_000)
_OBJECTS = Order("objects", 1_200)
_PACED = Order("text", 150, pace_ms=20)

SPEED = Table(
    "Speed, in milliseconds",
    (
        *("Work", "rillet", "SDK", "Floor", "Target", "SDK / rillet"),
        f"rillet / floor, at most {MOST_OVER_FLOOR}",
    ),
    {
        "text": Race("15,000 text deltas, sync", Job("rillet", _TEXT), 2),
        "text-aiohttp": Race("15,000 text deltas, aiohttp", Job("rillet", _TEXT, "aiohttp"), 8),
        "concurrent": Race(
            "200 streams of 150 deltas, one every 20 ms, aiohttp",
            Job("rillet", _PACED, "aiohttp", streams=200),
            2,
        ),
        "tool-string": Race(
            "Tool input, one 280 kB string", Job("rillet", _FILE, view="events"), 7
        ),
        "tool-objects": Race(
            "Tool input, 1,200 small objects", Job("rillet", _OBJECTS, view="events"), 7
        ),
        "start": Race("Process start to a finished short answer", SHORT_ANSWER, 7),
        "history": Race(
            "A short answer behind a 1 MB history of 200 tool turns",
            Job("rillet", Order("text", 20), repeats=30, history=1_000_000),
            3,
        ),
        "threads": Race(
            "200 streams of 150 deltas, one every 20 ms, in threads",
            Job("rillet", _PACED, streams=200),
            None,
        ),
    },
)
