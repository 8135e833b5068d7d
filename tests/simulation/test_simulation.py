"""A small share of the simulation. `simulate.py` runs as much of it as you like."""

import logging

import pytest
from sim_model import ANCHOR_MANNERS, PREFILL_MANNERS
from sim_network import FAULTS
from simulate import Tally

from rillet._core.recovery import matchers, splice

SEEDS = range(2_000)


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


def test_the_runs_meet_every_fault_manner_and_ending(tally):
    assert set(tally.met) == {*FAULTS, *ANCHOR_MANNERS, *PREFILL_MANNERS, "refuses prefill"}
    for outcome in ("whole at once", "continued", "restarted", "error"):
        assert tally.count(outcome) > 100


@pytest.mark.parametrize(
    ("owner", "name", "sabotage"),
    [
        (matchers.AnchorMatcher, "_judge", lambda self, reply, last: reply),
        (matchers.AnchorMatcher, "_after_preamble", lambda self, reply, last: reply),
        (matchers.PrefillMatcher, "_judge", lambda self, reply, last: reply),
        (splice.ContinueSplice, "_drop_stale", lambda self: None),
        (splice.RestartSplice, "_join", lambda self: None),
    ],
    ids=["anchor doubled", "joint guessed", "prefill trusted", "cut call kept", "no rewind"],
)
def test_a_sabotaged_seam_is_caught(tally, monkeypatch, owner, name, sabotage):
    monkeypatch.setattr(owner, name, sabotage)
    assert any(Tally([seed]).broken for seed in SEEDS if seed not in tally.broken)
