"""A small share of the simulation. `simulate.py` runs as much of it as you like."""

import logging
from collections import Counter
from itertools import product

import pytest
from sim_model import ANCHOR_BEHAVIOURS, CALL_BEHAVIOURS, PREFILL_BEHAVIOURS
from sim_network import FAULTS
from sim_readers import READERS
from sim_run import HOLDS
from simulate import OUTCOMES, Tally

from rillet._core import join, splice
from rillet._stream import append_only, revisable
from rillet._wire import calls, normalize

SEEDS = range(1_500)


@pytest.fixture(scope="module", autouse=True)
def quiet():
    """Thousands of logged retries would bury a failure's report."""
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="module")
def tally():
    return Tally(SEEDS)


def test_the_promise_is_kept(tally):
    assert not tally.broken, "\n".join(list(tally.broken.values())[:3])


def test_the_runs_meet_every_fault_behaviour_reader_and_ending(tally):
    behaviours = {*ANCHOR_BEHAVIOURS, *PREFILL_BEHAVIOURS, *CALL_BEHAVIOURS, "refuses prefill"}
    assert set(tally.met) == {*FAULTS, *behaviours}
    assert set(tally.readers) == set(product(READERS, HOLDS))
    assert all(tally.count(outcome) > 100 for outcome in OUTCOMES if outcome != "BROKEN")


SABOTAGES = {
    "anchor doubled": (join.AnchorMatcher, "_judge", lambda self, reply, last: reply),
    "prefill trusted": (join.PrefillMatcher, "_judge", lambda self, reply, last: reply),
    "junk after the anchor": (join.AnchorReplyCheck, "_doubt", lambda self: None),
    "ordinary words doubted": (
        join.AnchorReplyCheck,
        "_is_remark",
        lambda self, text: "cut off" in text,
    ),
    "calls not counted": (splice, "calls_in", lambda _: Counter(save_file=9, read_file=9)),
    "no rewind": (splice.RestartSplice, "_join", lambda self: None),
    "call ends early": (revisable.HoldTurn, "_begins_holding", lambda self, event: False),
    "rewind ignored": (append_only.HoldBlocks, "_rewind", lambda self, event: None),
    "repeats not compared": (append_only.AppendOnly, "_new_part", lambda self, text: text),
    "repeated call kept": (calls.CallFilter, "_duplicates", lambda *_: set()),
    "early stop believed": (normalize, "_adds_content", lambda event: False),
}


@pytest.mark.parametrize("sabotage", SABOTAGES.values(), ids=SABOTAGES)
def test_a_sabotaged_rule_is_caught(tally, monkeypatch, sabotage):
    monkeypatch.setattr(*sabotage)
    assert any(Tally([seed]).broken for seed in range(10_000) if seed not in tally.broken)
