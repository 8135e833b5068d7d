"""Queues and routes, with up to a thousand callers on a fake clock."""

import math
from bisect import bisect_left

import pytest
from sim_crowd import Crowd, Server

import rillet

FIRST, SECOND = "http://localhost:1", "http://localhost:2"
SIZES = (400, 2000, 4000, 20000)
slow = pytest.mark.slow


def refused_later(server):
    return sum(at > 0.1 for at in server.times(429))


def most_within(times, seconds):
    return max(bisect_left(times, at + seconds) - number for number, at in enumerate(times))


def with_two_routes(first, second, **options):
    return Crowd(
        {FIRST: first, SECOND: second}, failover=[rillet.Route(base_url=SECOND)], **options
    )


@pytest.mark.parametrize(
    ("count", "rate", "burst", "habits"),
    [
        pytest.param(1000, 50, 100, {}, marks=slow),
        (200, 10, 20, {"retry_after": False, "refuses_after": 0.3}),
        (60, 1, 5, {"answers_after": 30}),
        pytest.param(200, 10, 20, {}, marks=slow),
        pytest.param(200, 10, 20, {"retry_after": False}, marks=slow),
        pytest.param(200, 10, 20, {"refuses_after": 0.3}, marks=slow),
        pytest.param(240, 12, 12, {}, marks=slow),
        pytest.param(150, 50 / 60, 50, {}, marks=slow),
    ],
)
def test_a_crowd_learns_a_limit_that_no_header_shows(count, rate, burst, habits):
    crowd = Crowd(server := Server(rate, burst, **habits))
    crowd.calls(count)
    assert crowd.run().failures == []
    assert crowd.finished_at <= 1.25 * server.ideal()
    assert refused_later(server) <= 80
    assert crowd.steps < 30 * count, "a waiting call is woken only now and then"


def test_a_limit_of_one_request_in_ten_seconds_fails_nobody():
    crowd = Crowd(server := Server(0.1, 1, retry_after=False))
    crowd.calls(20)
    assert crowd.run().failures == []
    assert crowd.finished_at < 2 * server.ideal()


@pytest.mark.parametrize("tokens_per_byte", [0.33, pytest.param(0.125, marks=slow)])
def test_a_limit_on_input_tokens_is_kept_though_our_estimate_is_off(tokens_per_byte):
    mean = sum(SIZES) / len(SIZES) * tokens_per_byte
    server = Server(10 * mean, 20 * mean, headers=True, tokens_per_byte=tokens_per_byte)
    crowd = Crowd(server)
    for _ in range(200):
        crowd.call(size=crowd.random.choice(SIZES))
    assert crowd.run().failures == []
    assert crowd.finished_at <= 1.25 * server.ideal()
    assert refused_later(server) <= 5


def test_headers_prevent_even_the_first_refusal():
    crowd = Crowd(server := Server(10, 20, headers=True))
    crowd.call()
    crowd.calls(100, at=0.5)
    assert (crowd.run().failures, server.times(429)) == ([], [])
    assert crowd.finished_at <= 1.25 * server.ideal()


@pytest.mark.parametrize("limit", [{}, {"rate": 100, "burst": 6000, "headers": True}])
def test_nobody_waits_below_the_limit(limit):
    crowd = Crowd(server := Server(**limit))
    crowd.call()
    crowd.calls(100, at=1)
    assert max(crowd.run().servers["http://localhost"].times(200)) < 1.03
    assert len(server.arrivals) == 101


@pytest.mark.parametrize(
    ("rate", "burst", "too_many", "retry_after"),
    [(1, 2, 5, False), (1, 5, 5, True), (2, 20, 5, True), (1, 5, 2, True), (2, 20, 2, False)],
)
def test_calls_that_arrive_at_the_servers_rate_starve_no_older_one(
    rate, burst, too_many, retry_after
):
    for seed in range(4):
        crowd = Crowd(Server(rate, burst, retry_after=retry_after), seed)
        crowd.calls(burst + too_many)
        for number in range(1, 30 * rate):
            crowd.call(at=number / rate)
        assert crowd.run().failures == []


def test_calls_go_nearly_in_the_order_in_which_they_began():
    crowd = Crowd(server := Server(2, 4))
    for number in range(60):
        crowd.call(at=number * 0.05)
    crowd.run()
    answered = [arrival.caller for arrival in server.arrivals if arrival.status == 200]
    assert max(abs(place - caller) for place, caller in enumerate(answered)) <= 5
    assert sorted(answered) == list(range(60))


def test_the_pace_rises_when_refusals_stop_and_is_then_forgotten():
    crowd = Crowd(server := Server(2, 4, lifted_at=20))
    crowd.calls(300)
    late = crowd.calls(50, at=120)
    assert crowd.run().failures == []
    assert server.times(200)[299] < 45, "at the learnt pace it would be 150"
    assert max(caller.ended_at for caller in late) < 120.4


def test_requests_per_minute_spaces_requests_from_the_start():
    crowd = Crowd(server := Server(10, 10), limiter=rillet.Limiter(requests_per_minute=600))
    crowd.calls(100)
    assert (crowd.run().failures, server.times(429)) == ([], [])
    assert most_within(server.times(200), 0.05) <= 10
    assert 9 <= crowd.finished_at <= 10.3


@pytest.mark.parametrize("refuses_after", [0.005, 0.6])
def test_when_nothing_gets_through_all_give_up_about_as_soon_as_a_lone_call(refuses_after):
    server = Server(outage=(429, 0, math.inf), refuses_after=refuses_after)
    crowd = Crowd(server)
    crowd.calls(100)
    assert [type(error) for error in crowd.run().failures] == [rillet.RateLimitError] * 100
    assert 14 <= crowd.finished_at < 22
    assert len(server.arrivals) < 250


def test_a_short_spell_of_429s_for_everyone_fails_nobody():
    crowd = Crowd(Server(outage=(429, 0, 12)))
    crowd.calls(100)
    assert crowd.run().failures == []


def test_a_request_that_can_never_fit_fails_alone():
    crowd = Crowd(Server(1000, 2000, tokens_per_byte=0.25, retry_after=False))
    too_large = crowd.call(size=20000)
    crowd.calls(100, size=400)
    assert crowd.run().failures == [too_large.outcome]


def test_total_bounds_the_wait_in_the_queue():
    crowd = Crowd(Server(2, 4), timeouts=rillet.Timeouts(total=10))
    crowd.calls(50)
    assert {type(error) for error in crowd.run().failures} == {rillet.APITimeoutError}
    assert 25 < len(crowd.failures) < 35
    assert crowd.finished_at < 10.4


def test_a_closed_call_gives_up_its_place():
    crowd = Crowd(server := Server(), limiter=rillet.Limiter(requests_per_minute=6))
    callers = crowd.calls(30)
    for caller in callers[1:-1]:
        crowd.at(3, crowd.close, caller)
    crowd.run()
    assert [(round(arrival.at), arrival.caller) for arrival in server.arrivals] == [
        (0, 0),
        (10, 29),
    ]


def test_calls_on_an_event_loop_that_has_stopped_hold_nobody_up():
    crowd = Crowd(Server(), limiter=rillet.Limiter(requests_per_minute=60))
    *stopped, last = crowd.calls(30)
    for caller in stopped:
        crowd.at(0.5, setattr, caller, "is_frozen", True)
    crowd.run()
    assert last.outcome.text == "Hi"
    assert last.ended_at < 12


def test_retries_after_an_outage_are_spread_out():
    crowd = Crowd(server := Server(outage=(529, 0, 40)), retry=rillet.Retry(9, 10, 10))
    crowd.calls(100)
    assert crowd.run().failures == []
    assert most_within([arrival.at for arrival in server.arrivals][100:], 0.25) < 30


def test_a_thousand_calls_outlast_an_outage_of_their_first_route():
    first, second = Server(outage=(529, 10, 70)), Server(8, 30)
    crowd = with_two_routes(first, second)
    for number in range(1000):
        crowd.call(at=number * 0.12)
    assert crowd.run().failures == []
    assert len(first.times(529)) < 110, "500 calls began during the outage"
    assert max(second.times(200)) < 105, "calls return to the first route"
    for caller in crowd.callers:
        assert sum(attempt.outcome == "complete" for attempt in caller.outcome.attempts) == 1


@pytest.mark.parametrize("working_one_is_first", [True, False])
def test_no_call_is_stranded_on_a_dead_route_by_a_busy_one(working_one_is_first):
    servers = [Server(outage=(529, 0, math.inf)), Server(2, 4)]
    crowd = with_two_routes(*(reversed(servers) if working_one_is_first else servers))
    for number in range(120):
        crowd.call(at=number // 40 * 10)
    assert crowd.run().failures == []


def test_calls_that_wait_for_a_route_leave_when_it_fails():
    first, second = Server(outage=(529, 0, math.inf)), Server()
    crowd = with_two_routes(first, second, limiter=rillet.Limiter(requests_per_minute=600))
    crowd.calls(100)
    assert crowd.run().failures == []
    assert max(first.times(529)) < 2.7
