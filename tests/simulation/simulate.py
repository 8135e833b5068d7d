"""Drive rillet's core through random answers, faults, models and readers, and check its promise.

Each run is fixed by its seed: `--first SEED --runs 1` repeats one, with its traceback.
Ctrl-C gives the results so far.
"""

import argparse
import logging
import sys
import traceback
from collections import Counter
from contextlib import suppress

from sim_run import Run

OUTCOMES = ("whole at once", "continued", "calls made again", "restarted", "error", "BROKEN")


class Tally:
    def __init__(self, seeds=()):
        self.outcomes = Counter()
        """By recovery mode and outcome."""
        self.met = Counter()
        """The requests that met each behaviour and each fault."""
        self.readers = Counter()
        """The runs, by reader and `hold`."""
        self.rewind_errors = Counter()
        """The runs that raised one, by `hold`."""
        self.look_alikes = Counter()
        """The runs in which a wayward reply was just what an obedient model could have written."""
        self.broken = {}
        for seed in seeds:
            self.add(seed)

    def add(self, seed):
        run = Run(seed)
        try:
            outcome = run.outcome()
        except Exception as error:
            outcome = "BROKEN"
            setting = f"{run.mode}, {run.reader_name}, hold {run.hold}"
            error.add_note(f"seed {seed}: {setting}, {run.network.log}")
            print(f"Seed {seed} breaks the promise.", file=sys.stderr)
            self.broken[seed] = "".join(traceback.format_exception(error, limit=-3))
        self.outcomes[run.mode, outcome] += 1
        self.met.update(name for request in run.network.log for name in request if name)
        self.readers[run.reader_name, run.hold] += 1
        if run.met_rewind_error:
            self.rewind_errors[run.reader.hold] += 1
        self.look_alikes.update(run.model.look_alikes)

    def count(self, outcome):
        return sum(count for (_, kind), count in self.outcomes.items() if kind == outcome)

    def table(self):
        modes = sorted({mode for mode, _ in self.outcomes})
        rows = [("", *modes, "all")]
        for outcome in OUTCOMES:
            counts = (self.outcomes[mode, outcome] for mode in modes)
            rows.append((outcome, *counts, self.count(outcome)))
        return "\n".join(f"{name:16}" + "".join(f"{n:>10}" for n in row) for name, *row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # nobody reads the retries, and logging them takes time
    tally = Tally()
    with suppress(KeyboardInterrupt):
        for seed in range(options.first, options.first + options.runs):
            tally.add(seed)
    print(f"{tally.outcomes.total()} runs\n")
    for report in list(tally.broken.values())[:5]:
        print(report)
    print(tally.table())
    print("\nRuns in which the reader got a RewindError:")
    for hold, count in sorted(tally.rewind_errors.items()):
        print(f"{count:8} with hold={hold!r}")
    print("\nRuns with a wayward reply that an obedient model could have written:")
    for kind, count in tally.look_alikes.most_common():
        print(f"{count:8} {kind}")
    return bool(tally.broken)


if __name__ == "__main__":
    sys.exit(main())
