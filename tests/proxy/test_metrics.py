"""What `GET /metrics` tells of the proxy's calls."""

import json
import socket
import time
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families
from proxy_harness import KEY, STREAMED, read_stream
from support import wire
from support.shells import eventually, in_thread, quick_retry
from support.wire import ASK, STORY

import rillet
from rillet._proxy import relay, report
from rillet.testing import Cut, Raw, Reply, Stall, Status

pytestmark = pytest.mark.parametrize("way", ["proxy"], indirect=True)
BOTH_KINDS = pytest.mark.parametrize("ask", [ASK, STREAMED], ids=["plain", "streamed"])


def samples(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [each for family in families for each in family.samples if each.name == f"rillet_{name}"]


def total(http, name, **labels):
    return sum(each.value for each in samples(http, name) if labels.items() <= each.labels.items())


def counts(http, name, *labels):
    """The values that are not 0, by the given labels."""
    found = {}
    for each in samples(http, name):
        key = " ".join(each.labels[label] for label in labels)
        found[key] = found.get(key, 0) + each.value
    return {key: value for key, value in found.items() if value}


def outcomes(http, calls=1):
    """Waits until that many calls have ended, and none is left."""
    eventually(lambda: total(http, "calls_total") >= calls)
    assert (total(http, "calls_in_flight"), total(http, "calls_queued")) == (0, 0)
    return counts(http, "calls_total", "outcome")


def post(http, ask):
    """Reads what comes, however it ends."""
    with http.stream("POST", "/v1/messages", json=ask) as response:
        read_stream(response) if ask.get("stream") and response.is_success else response.read()
    return response


def send(url, ask, missing=0):
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)
    body = json.dumps(ask)
    head = f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body) + missing}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def read_until(connection, mark, data=b""):
    while mark not in data:
        data += (chunk := connection.recv(1 << 16))
        assert chunk
    return data


def test_the_proxys_own_routes_are_no_calls_and_each_outcome_starts_at_zero(server, way):
    http = way.http()
    assert http.get("/health").is_success
    assert http.get("/metrics").headers["content-type"].startswith("text/plain")
    starts = {each.labels["outcome"]: each.value for each in samples(http, "calls_total")}
    assert starts == {"ok": 0, "recovered": 0, "failed": 0, "abandoned": 0}
    assert http.post("/metrics").status_code == 400
    assert not server.requests


@BOTH_KINDS
@pytest.mark.parametrize(
    ("script", "outcome", "retries"),
    [
        ([Reply(STORY)], "ok", {}),
        ([Cut(after="mills"), Reply(STORY)], "recovered", {"dropped": 1}),
        (
            [Status(529), Status(429, retry_after=0), Status(529), Reply(STORY)],
            "recovered",
            {"status_529": 2, "status_429": 1},
        ),
        ([Status(567), Reply(STORY)], "recovered", {"status_567": 1}),
        ([Status(400)], "failed", {}),
        ([Status(500)] * 4, "failed", {"status_500": 3}),
    ],
    ids=["whole", "cut", "overloaded", "odd-status", "refused", "lasting"],
)
def test_a_call_has_one_outcome_and_its_retries_a_cause(server, way, ask, script, outcome, retries):
    server.add(*script)
    post(http := way.http(), ask)
    assert outcomes(http) == {outcome: 1}
    assert counts(http, "calls_total", "route", "model") == {"messages m": 1}
    assert counts(http, "retries_total", "cause") == retries


def test_a_stream_that_fails_midway_has_failed(server, way):
    server.add(Cut(after="mills"), Status(401), Reply(STORY))
    assert post(http := way.http(), STREAMED).status_code == 200
    assert outcomes(http) == {"failed": 1}


def test_an_upstream_that_is_down_is_a_cause(way, closed_url):
    post(http := way.http(closed_url, retry=quick_retry(max_retries=2)), ASK)
    assert outcomes(http) == {"failed": 1}
    assert counts(http, "retries_total", "cause") == {"unreachable": 2}


@BOTH_KINDS
def test_a_call_is_in_flight_until_its_client_abandons_it(server, way, ask):
    server.add(Stall(before_headers=True), Reply(STORY))
    http = way.http()
    with send(way.url, ask):
        eventually(lambda: server.requests)
        assert (total(http, "calls_in_flight"), total(http, "calls_queued")) == (1, 0)
    assert outcomes(http) == {"abandoned": 1}
    assert total(http, "retries_total") == total(http, "time_to_first_output_seconds_count") == 0


def test_a_client_that_leaves_in_mid_answer_has_abandoned_it_and_spent_tokens(server, way):
    server.add(Stall(after="hills"), Reply(STORY, usage={"input_tokens": 11}))
    http = way.http()
    with send(way.url, STREAMED) as connection:
        read_until(connection, b"text_delta")
    assert outcomes(http) == {"abandoned": 1}
    assert total(http, "tokens_total", kind="input") == 11


def test_a_client_that_leaves_while_deltas_pour_in_causes_no_retry(server, way):
    def endless():
        yield wire.sse(wire.START, wire.start(0))
        while True:
            yield wire.sse(wire.text(0, "word "))

    http = way.http()
    for _ in range(5):
        server.add(Raw(endless()))
        with send(way.url, STREAMED) as connection:
            read_until(connection, b"text_delta")
    assert outcomes(http, calls=5) == {"abandoned": 5}
    assert (total(http, "retries_total"), len(server.requests)) == (0, 5)


def test_a_client_that_leaves_in_mid_upload_has_abandoned_the_call(way):
    http = way.http()
    with send(way.url, ASK, missing=1):
        eventually(lambda: total(http, "calls_in_flight"))
    assert outcomes(http) == {"abandoned": 1}


def test_a_client_that_leaves_at_the_last_event_has_had_its_answer(server, way):
    def lingering():
        yield wire.sse(*wire.saying("Hi"))
        eventually(lambda: has_left)

    has_left, http = False, way.http()
    server.add(Raw(lingering()))
    with send(way.url, STREAMED) as connection:
        read_until(connection, b"message_stop")
    try:
        assert outcomes(http) == {"ok": 1}
    finally:
        has_left = True


def test_other_routes_and_the_proxys_own_refusals_are_counted(server, way):
    http = way.http()
    http.get("/v1/models")
    server.add(Status(404))
    http.get("/v1/files/1")
    http.post("/v1/messages", content=b"[]")
    outcomes(http, calls=3)
    expected = {"other ok": 1, "other failed": 1, "messages failed": 1}
    assert counts(http, "calls_total", "route", "outcome") == expected


def test_a_failover_is_counted_also_when_the_first_model_is_passed_over(server, way):
    server.add(Status(402), *[Reply("Hi", usage={"output_tokens": 5})] * 2)
    http = way.http(failover=[rillet.Route(model="spare")])
    post(http, ASK)
    post(http, ASK)
    assert outcomes(http, calls=2) == {"recovered": 2}
    assert counts(http, "failovers_total", "model", "fallback") == {"m spare": 2}
    assert counts(http, "retries_total", "model", "cause") == {"m status_402": 1}
    assert counts(http, "tokens_total", "model", "kind")["spare output"] == 10


@BOTH_KINDS
def test_tokens_are_summed_by_kind(server, way, ask):
    usage = {"input_tokens": 11, "output_tokens": 22}
    usage |= {"cache_read_input_tokens": 33, "cache_creation_input_tokens": 44}
    server.add(*[Reply(STORY, usage=usage)] * 2)
    post(http := way.http(), ask)
    post(http, ask)
    outcomes(http, calls=2)
    expected = {"input": 22, "output": 44, "cache_read": 66, "cache_write": 88}
    assert counts(http, "tokens_total", "kind") == expected


def test_the_tokens_of_a_cut_request_count_too(server, way):
    server.add(Cut(after="mills"), Reply(STORY, usage={"input_tokens": 11}))
    post(http := way.http(), STREAMED)
    outcomes(http)
    assert total(http, "tokens_total", kind="input") == 22


@pytest.mark.parametrize("count", [-5, "many", 10**400], ids=["negative", "text", "huge"])
def test_a_count_that_cannot_be_true_is_left_out(server, way, count):
    start = wire.START | {"message": wire.START["message"] | {"usage": {"input_tokens": count}}}
    server.add(Raw(wire.sse(start, *wire.saying("Hi")[1:])))
    post(http := way.http(), STREAMED)
    assert outcomes(http) == {"ok": 1}
    assert total(http, "tokens_total", kind="input") == 0


@BOTH_KINDS
def test_the_time_to_first_output_covers_retries_and_ignores_pings(server, way, ask, monkeypatch):
    monkeypatch.setattr(relay, "PING_SECONDS", 0.01)
    server.add(Status(529, retry_after=0.3), Reply(STORY))
    post(http := way.http(), ask)
    outcomes(http)
    name, streamed = "time_to_first_output_seconds", str(ask is STREAMED).lower()
    assert counts(http, f"{name}_count", "model", "streamed") == {f"m {streamed}": 1}
    assert (total(http, f"{name}_bucket", le="0.25"), total(http, f"{name}_sum") < 60) == (0, True)


def test_the_first_output_is_timed_and_not_the_last(server, way):
    server.add(Stall(after="hills", seconds=0.1), Reply(STORY))
    http, began = way.http(), time.monotonic()
    with send(way.url, STREAMED) as connection:
        data = read_until(connection, b"message_start")
        first_came_after = time.monotonic() - began
        read_until(connection, b"message_stop", data)
    outcomes(http)
    assert 0 < total(http, "time_to_first_output_seconds_sum") < first_came_after


def test_calls_under_a_rate_limit_are_queued_until_they_leave(server, way):
    server.add(Reply("Hi"))
    http = way.http(limiter=rillet.Limiter(requests_per_minute=1))
    with send(way.url, ASK) as first:
        read_until(first, b"Hi")
    outcomes(http)
    with send(way.url, ASK), send(way.url, STREAMED):
        eventually(lambda: total(http, "calls_queued") == 2)
        assert total(http, "calls_in_flight") == 2
    assert outcomes(http, calls=3) == {"ok": 1, "abandoned": 2}
    assert total(http, "queue_wait_seconds_count") == 3


def test_the_wait_for_a_turn_is_measured(server, way):
    server.add(*[Reply("Hi")] * 4)
    http = way.http(limiter=rillet.Limiter(requests_per_minute=100))
    for call in [in_thread(lambda: post(http, ASK)) for _ in range(4)]:
        call.result()
    assert outcomes(http, calls=4) == {"ok": 4}
    assert total(http, "queue_wait_seconds_count", model="m") == 4
    assert total(http, "queue_wait_seconds_sum") > 0.5


def test_the_delay_before_a_retry_is_no_wait_in_the_queue(server, way):
    server.add(Status(529, retry_after=200))
    http = way.http()
    with send(way.url, ASK):
        eventually(lambda: server.requests)
        assert {total(http, "calls_queued") for _ in range(20)} == {0}
    assert outcomes(http) == {"abandoned": 1}


def test_the_names_of_models_are_bounded_and_wrong_ones_leave_room(server, way):
    http, names = way.http(), [f"wrong-{number}" for number in range(40)]
    server.add(*[Status(404)] * len(names), Reply("Hi"))
    for name in [*names, "real"]:
        post(http, ASK | {"model": name})
    outcomes(http, calls=41)
    expected = dict.fromkeys([*names[:25], "real"], 1) | {"other": 15}
    assert counts(http, "calls_total", "model") == expected


def test_the_bound_holds_in_every_metric_for_an_upstream_that_takes_any_name(
    server, way, monkeypatch
):
    monkeypatch.setattr(report, "FREE_MODEL_LABELS", 1)
    monkeypatch.setattr(report, "MAX_MODEL_LABELS", 3)
    http = way.http(failover=[rillet.Route(model="name-0")])
    for number in range(10):
        server.add(*([Status(402)] if number else []), Reply("Hi"))
        post(http, STREAMED | {"model": f"name-{number}"})
    server.add(*[Reply("Hi")] * 10)
    for number in range(10, 20):
        post(http, STREAMED | {"model": f"name-{number}"})
    outcomes(http, calls=20)
    families = text_string_to_metric_families(http.get("/metrics").text)
    models = {each.labels.get("model") for family in families for each in family.samples}
    assert models == {None, "other", "name-0", "name-10", "name-11"}


@pytest.mark.parametrize(
    "model",
    ['a"} 1\nrillet_calls_total{outcome="ok"} 9', "\ud800\\", "x" * 100_000, KEY, 7, None],
    ids=["forged", "surrogate", "long", "key", "number", "null"],
)
def test_no_models_name_spoils_the_page(server, way, model):
    server.add(Status(404))
    http, body = way.http(), json.dumps(ASK | {"model": model})
    http.post("/v1/messages", content=body, headers={"x-api-key": KEY})
    assert outcomes(http) == {"failed": 1}
    page = http.get("/metrics").text
    assert KEY not in page and len(page) < 20_000
