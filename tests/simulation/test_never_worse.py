"""What calls share must not harm them: a crowd is compared with callers that share nothing."""

import logging
import random
from functools import partial

import pytest
from sim_crowd import Crowd, Server

import rillet

FIRST, SECOND = "http://localhost:1", "http://localhost:2"
SECONDS = 40


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "rillet")


def slow_down(wait):
    return 429, {"retry-after": str(wait)} if wait else {}


def stray(share, wait):
    return lambda rng: lambda caller, now: rng.random() < share and slow_down(wait)


def poisoned(callers, refusal):
    return lambda rng: lambda caller, now: caller < callers and refusal


def storms(*spells, wait, strays=0):
    def is_stormy(now):
        return any(begins <= now < ends for begins, ends in spells)

    return lambda rng: lambda _, now: (is_stormy(now) or rng.random() < strays) and slow_down(wait)


TROUBLES = {
    "2% stray": stray(0.02, 2),
    "10% stray": stray(0.1, 2),
    "25% stray": stray(0.25, 1),
    "5% stray with long waits": stray(0.05, 10),
    "10% stray with no wait given": stray(0.1, None),
    "one poisoned request": poisoned(1, slow_down(2)),
    "three poisoned requests": poisoned(3, slow_down(2)),
    "five poisoned requests": poisoned(5, slow_down(2)),
    "a poisoned request with no wait given": poisoned(1, slow_down(None)),
    "a short storm": storms((5, 7), wait=1),
    "a storm with long waits": storms((5, 6), wait=10),
    "a long storm with no wait given": storms((2, 20), wait=None),
    "two storms": storms((3, 5), (12, 14), wait=2),
    "a storm among strays": storms((5, 8), wait=2, strays=0.05),
}


def answers(trouble, seed, alone, fallback=None, callers=16):
    servers = {FIRST: Server(answers_after=0.5, refuses=trouble(random.Random(seed)))}
    routes = []
    if fallback:
        servers[SECOND] = Server(answers_after=0.5, refuses=lambda *_: fallback)
        routes = [rillet.Route(base_url=SECOND)]
    crowd = Crowd(servers, seed, failover=routes)
    for name in range(callers):
        crowd.keep_calling(name, SECONDS, alone)
    return crowd.run().answers_by(SECONDS)


SEEDS = [range(1), pytest.param(range(1, 7), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("trouble", TROUBLES.values(), ids=TROUBLES)
def test_a_crowd_gets_as_many_answers_as_independent_callers(trouble, seeds):
    crowd, independent = (sum(answers(trouble, s, alone) for s in seeds) for alone in (False, True))
    assert crowd >= 0.9 * independent


@pytest.mark.parametrize("head_start", [0, 0.2, -3])
@pytest.mark.parametrize(
    ("count", "wait"), [(3, 20), (3, 1), (3, None), (4, 2), (4, None), (7, 20), (7, 2)]
)
def test_poisoned_callers_do_not_hold_up_the_rest(count, wait, head_start):
    def answers_of_eight(alone):
        crowd = Crowd(Server(answers_after=0.5, refuses=poisoned(count, slow_down(wait))(None)))
        for name in range(8):
            begins = max(-head_start if name < count else head_start, 0)
            crowd.at(begins, crowd.keep_calling, name, SECONDS, alone)
        return crowd.run().answers_by(SECONDS)

    assert answers_of_eight(alone=False) >= 0.9 * answers_of_eight(alone=True)


def answers_beside_poisoned_callers(count, wait, healthy_begin, alone):
    crowd = Crowd(Server(answers_after=1, refuses=poisoned(count, slow_down(wait))(None)))
    for name in range(16):
        crowd.at(0 if name < count else healthy_begin, crowd.keep_calling, name, SECONDS, alone)
    return crowd.run().answers_by(SECONDS)


@pytest.mark.parametrize("wait", [None, 2])
def test_poisoned_callers_start_no_more_pauses_once_newer_calls_pass(wait):
    healthy_answers = partial(answers_beside_poisoned_callers, 8, wait, healthy_begin=0.2)
    assert healthy_answers(alone=False) >= 0.9 * healthy_answers(alone=True)


@pytest.mark.parametrize("wait", [None, 1])
def test_new_calls_do_not_queue_behind_a_crowd_of_poisoned_callers(wait):
    healthy_answers = partial(answers_beside_poisoned_callers, 12, wait, healthy_begin=3)
    assert healthy_answers(alone=False) >= 0.7 * healthy_answers(alone=True)


def test_a_stray_429_does_not_bring_back_a_pause_that_other_calls_have_passed():
    def healthy_answers(alone):
        strays = stray(0.05, 1)(random.Random(0))
        server = Server(refuses=lambda name, now: slow_down(30) if name < 3 else strays(name, now))
        crowd = Crowd(server)
        for name in range(8):
            crowd.at(0 if name < 3 else 0.2, crowd.keep_calling, name, SECONDS, alone)
        return crowd.run().answers_by(SECONDS)

    assert healthy_answers(alone=False) >= 0.9 * healthy_answers(alone=True)


def test_a_long_pause_that_holds_for_everyone_costs_only_a_few_probes():
    server = Server(refuses=lambda caller, now: now < 20 and slow_down(20))
    crowd = Crowd(server)
    crowd.calls(3)
    crowd.calls(100, at=0.5)
    assert crowd.run().failures == []
    assert len(server.times(429)) <= 3 + 8


@pytest.mark.parametrize("fallback", [400, 401, 404, 429, 529])
@pytest.mark.parametrize(
    "trouble",
    [lambda rng: lambda caller, now: 5 <= now < 8 and (529, {}), poisoned(1, (500, {}))],
    ids=["an overload", "a poisoned request"],
)
def test_a_broken_fallback_costs_nothing(trouble, fallback):
    with_it = answers(trouble, 0, alone=False, fallback=(fallback, {}), callers=8)
    assert with_it >= 0.9 * answers(trouble, 0, alone=True, callers=8)


def test_it_is_noticed_if_a_lone_429_holds_everyone_up(monkeypatch):
    monkeypatch.setattr("rillet._core.pace.Pace._shows_a_shared_limit", lambda *_: True)
    trouble = TROUBLES["2% stray"]
    assert answers(trouble, 0, alone=False) < 0.9 * answers(trouble, 0, alone=True)
