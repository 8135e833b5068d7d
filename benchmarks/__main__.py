"""`python -m benchmarks`: measure, and print Markdown tables."""

import argparse
import shlex

from . import report
from .harness import Options, started
from .job import CONTENDERS
from .rows.continued import CONTINUED
from .rows.delay import DELAY
from .rows.journal import JOURNAL
from .rows.limits import LIMITS
from .rows.long_run import LONG_RUN
from .rows.memory import BACKPRESSURE, MANY_STREAMS, PEAK
from .rows.proxy import PROXY
from .rows.scaling import SCALING
from .rows.speed import SPEED
from .rows.web import WEB

TABLES = (
    SPEED,
    CONTINUED,
    SCALING,
    PEAK,
    MANY_STREAMS,
    BACKPRESSURE,
    DELAY,
    JOURNAL,
    LONG_RUN,
    WEB,
    PROXY,
    LIMITS,
)
ROWS = [name for table in TABLES for name in table.rows]


def parse_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"all by default: {', '.join(ROWS)}")
    add("--rounds", type=int, default=5, help="default 5; slow rows take fewer")
    add("--only", choices=CONTENDERS, help="run this contender alone")
    add("--profile", action="store_true", help="print cProfile's view of the measured part")
    add("--under", default="", metavar="COMMAND", help="a profiler to start each contender with")
    given = parser.parse_args()
    if unknown := [name for name in given.rows if name not in ROWS]:
        parser.error(f"no row is called {unknown[0]}; choose from {', '.join(ROWS)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    options = Options(given.rounds, given.only, given.profile, shlex.split(given.under))
    return given.rows or ROWS, options


def main() -> None:
    chosen, options = parse_arguments()
    print(report.setting(options.rounds))
    with started(options) as harness:
        for table in TABLES:
            if rows := [row for name, row in table.rows.items() if name in chosen]:
                print(report.heading(table), flush=True)
            for row in rows:
                for cells in row(harness):
                    print(report.line(cells), flush=True)


main()
