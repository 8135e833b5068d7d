"""The instruments inside the measured process. Memory is read from Linux's /proc."""

import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..job import Figures, Job
from .callers import Take

_TICK_SECONDS = 0.005


def _resident_bytes(field: str = "VmRSS") -> int:
    # Not getrusage, whose peak starts at that of the parent process.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024


class Meter:
    def __init__(self, job: Job, profile: bool) -> None:
        self.figures: Figures = {}
        self._probe = job.probe
        self._profile = profile
        self._resident_before = 0

    def taker(self, pieces: list[Any]) -> Take:
        def note_arrival(piece: str) -> None:
            self.figures.setdefault("arrivals", []).append(time.monotonic())
            pieces.append(piece)

        def note_memory_after_nap(piece: str) -> None:
            if len(pieces) == 1:
                self.figures["nap_growth"] = _resident_bytes() - self._resident_before
            pieces.append(piece)

        takers: dict[str, Take] = {"arrivals": note_arrival, "nap": note_memory_after_nap}
        return takers.get(self._probe, pieces.append)

    def watch_event_loop(self, loop: Any, due: float | None = None) -> None:
        """Keep the longest time by which a repeating timer is late."""
        if "cpu" not in self.figures:
            now = time.monotonic()
            self.figures["stall"] = max(self.figures.get("stall", 0), now - (due or now))
            loop.call_later(_TICK_SECONDS, self.watch_event_loop, loop, now + _TICK_SECONDS)

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._probe != "start":
            _settle()
        with ExitStack() as instruments:
            if self._profile:
                instruments.enter_context(_profiled())
            if self._probe == "heap":
                instruments.enter_context(self._traced())
            self._resident_before = _resident_bytes()
            began = time.process_time()
            yield
            self.figures["cpu"] = time.process_time() - began
            self.figures["finished_at"] = time.monotonic()
        self.figures["peak"] = _resident_bytes("VmHWM")
        self.figures["growth"] = self.figures["peak"] - self._resident_before

    @contextmanager
    def _traced(self) -> Iterator[None]:
        import tracemalloc

        tracemalloc.start()
        yield
        self.figures["heap"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def _settle() -> None:
    """Give every contender the state of a process that has run for a while."""
    gc.collect()
    # Until it has freed one large block, glibc maps fresh pages for each of asyncio's reads.
    # Whether a contender's imports happen to do that would otherwise decide its figure.
    bytes(1 << 20)


@contextmanager
def _profiled() -> Iterator[None]:
    import cProfile
    import pstats
    import sys

    with cProfile.Profile() as profiler:
        yield
    pstats.Stats(profiler, stream=sys.stderr).sort_stats("tottime").print_stats(35)
