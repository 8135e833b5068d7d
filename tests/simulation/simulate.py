"""Drive rillet's core through random answers, faults and model manners, and check its promise.

Each run is fixed by its seed: `--first SEED --runs 1` repeats one, with its traceback.
"""

import argparse
import sys
import traceback
from collections import Counter

from sim_run import Run

OUTCOMES = ("whole at once", "continued", "restarted", "error", "fooled", "BROKEN")


class Tally:
    def __init__(self, seeds):
        self.outcomes = Counter()
        """By recovery mode and outcome."""
        self.met = Counter()
        """The requests that met each manner and each fault."""
        self.temptations = 0
        """Runs in which the model skipped the anchor, in a reply whose own text passes for it."""
        self.refused_rewinds = 0
        self.broken = {}
        for seed in seeds:
            self._add(seed)

    def _add(self, seed):
        run = Run(seed)
        try:
            outcome = run.outcome()
        except Exception as error:
            outcome = "BROKEN"
            error.add_note(f"seed {seed}: {run.mode}, {run.view} view, {run.network.log}")
            self.broken[seed] = "".join(traceback.format_exception(error, limit=-3))
        self.outcomes[run.mode, outcome] += 1
        self.met.update(name for request in run.network.log for name in request if name)
        self.temptations += run.model.may_have_fooled
        self.refused_rewinds += run.view_refused

    def count(self, outcome):
        return sum(count for (_, kind), count in self.outcomes.items() if kind == outcome)

    def table(self):
        modes = sorted({mode for mode, _ in self.outcomes})
        rows = [("", *modes, "all")]
        for outcome in OUTCOMES:
            counts = (self.outcomes[mode, outcome] for mode in modes)
            rows.append((outcome, *counts, self.count(outcome)))
        return "\n".join(f"{name:14}" + "".join(f"{n:>10}" for n in row) for name, *row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    options = parser.parse_args()
    tally = Tally(range(options.first, options.first + options.runs))
    for report in list(tally.broken.values())[:5]:
        print(report)
    print(tally.table())
    print(f"\nRuns where the model skipped an anchor that its text repeats: {tally.temptations}")
    print(f"Runs where a view raised RewindError rather than repeat text: {tally.refused_rewinds}")
    return bool(tally.broken)


if __name__ == "__main__":
    sys.exit(main())
