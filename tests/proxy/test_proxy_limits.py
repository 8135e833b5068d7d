"""Limits and failover under the transports and in the proxy, where callers bring their own keys."""

import httpx2
import pytest
from proxy_harness import KEY, STREAMED, command, read_stream, text_in
from support.redis_server import RedisServer
from support.shells import eventually, in_thread
from support.wire import ASK, STORY

import rillet
from rillet._core import queue
from rillet.testing import Cut, FakeServer, Reply, Status, Thinking

SOON = rillet.Timeouts(total=30)


def post(http, key, **headers):
    return http.post("/v1/messages?beta=true", json=ASK, headers={"x-api-key": key, **headers})


def test_an_answer_goes_on_with_another_model_under_the_callers_key(way, server):
    server.add(Cut(after="counties"), Status(529), Reply(Thinking("Hm."), STORY))
    http = way.http(failover=[rillet.Route(model="other")])
    with http.stream("POST", "/v1/messages", json=STREAMED, headers={"x-api-key": KEY}) as response:
        events, ended_cleanly = read_stream(response)
    assert (text_in(events), ended_cleanly) == (STORY, True)
    last = server.requests[-1]
    assert (last.body["model"], last.headers["x-api-key"]) == ("other", KEY)
    assert "Hm." in str(last.body)


@pytest.mark.parametrize("own_key", [None, "its-own"])
def test_the_callers_key_goes_to_no_other_host(way, server, own_key):
    server.add(Status(402))
    with FakeServer(Reply("Hi")) as second:
        http = way.http(failover=[rillet.Route(base_url=second.url, api_key=own_key)])
        more = {"authorization": f"Bearer {KEY}", "anthropic-beta": "new"}
        assert post(http, KEY, **more).json()["content"][0]["text"] == "Hi"
        way.stop()
    [request] = second.requests
    assert KEY not in repr(request)
    assert (request.path, request.headers["anthropic-beta"]) == ("/v1/messages?beta=true", "new")
    assert request.headers.get("x-api-key") == own_key


def test_a_signed_request_is_not_sent_with_another_model(way, server):
    server.add(Status(402))
    http = way.http(failover=[rillet.Route(model="other")])
    assert post(http, KEY, authorization="AWS4-HMAC-SHA256 dummy").status_code == 402


def test_one_callers_failed_route_is_not_passed_over_for_another(way, server):
    server.add(Status(402), *[Reply("Hi")] * 3)
    http = way.http(failover=[rillet.Route(model="other")])
    assert [post(http, key).json()["model"] for key in "aba"] == ["other", "m", "other"]


@pytest.mark.parametrize("way", ["proxy"], indirect=True)
@pytest.mark.usefixtures("no_probes")
def test_one_callers_limit_never_holds_back_anothers(way, server):
    limiter = rillet.Limiter()
    server.add(*[Status(429, retry_after=200)] * 3, Reply("Hi"))
    http = way.http(limiter=limiter)
    held = [in_thread(lambda: post(http, "busy")) for _ in range(3)]
    limits = limiter._limits._limits.values()
    eventually(lambda: any(limit.pace.slowdown for limit in limits))
    held += [in_thread(lambda: post(http, "busy")) for _ in range(5)]
    eventually(lambda: sum(len(limit.waiters) for limit in limits) >= 5)
    assert post(http, "quiet").status_code == 200
    keys = [request.headers["x-api-key"] for request in server.requests]
    assert keys == ["busy", "busy", "busy", "quiet"]
    way.stop()
    for call in held:
        call.exception(20)


@pytest.mark.parametrize("way", ["proxy"], indirect=True)
def test_the_state_for_many_callers_stays_bounded(way, server, monkeypatch):
    monkeypatch.setattr(queue, "MAX_LIMITS", 10)
    limiter = rillet.Limiter(requests_per_minute=0.1)
    server.add(*[Reply("Hi")] * 40)
    http = way.http(limiter=limiter, timeouts=SOON)
    assert {post(http, f"key-{number}").status_code for number in range(40)} == {200}
    assert (post(http, "key-39").status_code, len(limiter._limits)) == (504, 10)


@pytest.mark.slow
def test_proxies_share_a_rate_through_redis_and_go_on_without_it(server, tmp_path):
    server.add(Status(402), *[Reply("Hi")] * 2)
    for name in "ab":
        (tmp_path / name).mkdir()
    with RedisServer(tmp_path) as redis:
        flags = ["--requests-per-minute", "0.1", "--redis", redis.url, "--total-timeout", "30"]
        with (
            command(server.url, tmp_path / "a", *flags, "--failover", "other") as a,
            command(server.url, tmp_path / "b", *flags) as b,
            httpx2.Client(base_url=a.url, timeout=60) as to_a,
            httpx2.Client(base_url=b.url, timeout=60) as to_b,
        ):
            assert post(to_a, KEY).json()["model"] == "other"
            eventually(lambda: "failover=other" in a.log())
            assert post(to_b, KEY).status_code == 504
            redis.kill()
            assert post(to_b, "another-key").status_code == 200
            assert "rate limits are not shared" in b.log()
