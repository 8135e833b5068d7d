"""Figures as Markdown."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .harness import Harness

NOT_RUN = "-"
_PACKAGES = ("rillet", "anthropic", "httpx2", "aiohttp", "msgspec")


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: dict[str, Callable[[Harness], list[list[str]]]]
    """By the name that the command takes. Each measures, and returns its lines of cells."""


def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(table: Table) -> str:
    return f"\n### {table.title}\n\n{line(table.columns)}\n{'|---' * len(table.columns)}|"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values: Sequence[float], scale: float = 1) -> str:
    """The median, and the least and greatest value."""
    if not values:
        return NOT_RUN
    middle, least, most = (number(pick(values) * scale) for pick in (median, min, max))
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def ratio(above: Sequence[float], below: Sequence[float]) -> float | None:
    return median(above) / median(below) if above and below else None


def at_least(value: float | None, target: float) -> str:
    return NOT_RUN if value is None else _verdict(value, value >= target)


def at_most(value: float | None, limit: float) -> str:
    return NOT_RUN if value is None else _verdict(value, value <= limit)


def _verdict(value: float, met: bool) -> str:
    return f"{number(value)} {'met' if met else '**short**'}"


def setting(rounds: int) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB, {platform.system()}, load {os.getloadavg()[0]:.1f} at the start. "
        f"{platform.python_implementation()} {platform.python_version()}, "
        f"{', '.join(f'{name} {version(name)}' for name in _PACKAGES)}. "
        f"A figure is the median (least to greatest) of {rounds} rounds, or fewer in the slow rows."
    )
