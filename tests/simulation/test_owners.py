"""A run's owner dies or stalls at every write, and owners race."""

import logging
from collections import Counter
from itertools import product

import pytest
from invariants import Broken
from sim_owners import simulate

from rillet._journal.sqlite import SQLiteStore
from rillet._journal.worker import Lease
from rillet._runs.loop import JournaledLoop


@pytest.fixture
def path(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "rillet")
    return tmp_path / "runs.db"


def at_every_write(path, seeds, kind, compact_at=None):
    for seed in seeds:
        writes = simulate(seed, path, compact_at=compact_at).writes
        for write, when in product(range(1, writes + 1), ("before", "after")):
            yield simulate(seed, path, (write, when, kind), compact_at=compact_at)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["kill", "stall"])
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_an_owner_is_lost_at_every_write(path, seeds, kind):
    met = Counter()
    for world in at_every_write(path, seeds, kind):
        met["taken over"] += len(world.processes) > 2
        met["not charged"] += not world.ran["charge", 1]
        met["looked up twice"] += world.ran["look_up", 1] > 1
        met["rewound"] += any(process.met_rewind for process in world.processes)
    assert all(met.values()), met


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["kill", "stall"])
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 4), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_an_owner_that_compacts_is_lost_at_every_write(path, seeds, kind):
    summaries = {world.asked["summary"] for world in at_every_write(path, seeds, kind, 1)}
    assert {1, 2} <= summaries


def test_owners_race(path):
    for seed in range(60):
        fault = (seed % 20 + 1, "after", "kill") if seed % 2 else None
        simulate(seed, path, fault, racers=3)


def test_it_is_noticed_if_a_write_does_not_check_the_lease(path, monkeypatch):
    checked = SQLiteStore._write

    def unchecked(self, database, write):
        row = self._read(database, write.run_id, 0, limit=0)
        return checked(self, database, write._replace(expected=row and row[0], version=None))

    monkeypatch.setattr(SQLiteStore, "_write", unchecked)
    monkeypatch.setattr("rillet._journal.store.Write.was_made", lambda self, after: True)
    with pytest.raises(Broken):
        list(at_every_write(path, range(3), "stall"))


def test_it_is_noticed_if_a_tools_start_is_not_stored(path, monkeypatch):
    next_write = Lease.next_write

    def without_starts(self, now):
        write = next_write(self, now)
        return write._replace(entry=write.entry and write.entry.replace(b"tool_start", b"unknown"))

    monkeypatch.setattr(Lease, "next_write", without_starts)
    monkeypatch.setattr("sim_owners.Process.check", lambda *_: None)
    with pytest.raises(Broken, match="charged twice"):
        list(at_every_write(path, range(3), "kill"))


def test_it_is_noticed_if_a_tool_does_not_wait_for_its_start_to_be_stored(path, monkeypatch):
    before = JournaledLoop._before

    def hasty(self, step, lease):
        return iter(()) if type(step).__name__ == "RunTools" else before(self, step, lease)

    monkeypatch.setattr(JournaledLoop, "_before", hasty)
    with pytest.raises(Broken, match="charged twice"):
        list(at_every_write(path, range(3), "kill"))
