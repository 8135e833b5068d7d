"""Whose limit is whose, what the headers say, and waiting in the queue through real shells."""

import asyncio
import os

import pytest
from support.fake_time import Answer, FakeTime, status
from support.shells import eventually, in_thread
from support.wire import ASK, saying, sse

import rillet
from rillet._core import queue
from rillet._core.spec import RequestBody, uncached_tokens
from rillet.testing import Reply

BODY = [sse(*saying("Hi"))]
OK = Answer(BODY)


def reporting(name, limit, remaining, reset="never"):
    values = {"limit": limit, "remaining": remaining, "reset": reset}
    return Answer(BODY, 200, {f"anthropic-{name}-{key}": str(v) for key, v in values.items()})


def estimate_input_tokens(fields):
    return uncached_tokens(RequestBody.of(fields))


def waiting(limiter):
    return sum(len(limit.waiters) for limit in limiter._limits._limits.values())


@pytest.mark.parametrize(
    ("options", "fields", "sent_at"),
    [
        ({}, {}, 30),
        ({"max_retries": 9}, {"extra_headers": {"Idempotency-Key": "1", "x-trace": "2"}}, 30),
        ({}, {"extra_headers": {"x-session-token": "new"}, "extra_query": {"key": "new"}}, 30),
        ({"base_url": "http://localhost:1"}, {}, 0),
        ({"api_key": "another-key"}, {}, 0),
        ({}, {"extra_headers": {"X-Api-Key": "another-key"}}, 0),
        ({}, {"workspace_id": "another"}, 0),
        ({}, {"model": "another"}, 0),
        ({}, {"speed": "fast"}, 0),
    ],
)
@pytest.mark.usefixtures("no_probes")
def test_a_limit_belongs_to_an_endpoint_a_credential_and_a_model(options, fields, sent_at):
    limiter = rillet.Limiter()
    FakeTime(*[status(429, retry_after=30)] * 3, limiter=limiter).get_refused(3)
    other = FakeTime(OK, limiter=limiter, **options)
    other.run(**fields)
    assert other.sent_at == [sent_at]


def test_a_lone_call_keeps_its_waits_after_earlier_calls_got_through():
    shell = FakeTime(OK, OK, status(429), status(500), status(429), status(429), OK)
    shell.run()
    shell.run()
    assert len(shell.error().attempts) == 4
    assert shell.sent_at[2:] == [0, 2, 6, 14]


def test_max_retries_of_0_neither_waits_nor_slows_the_next_call():
    shell = FakeTime(*[status(429, retry_after=30)] * 3, max_retries=0)
    assert [len(shell.error().attempts) for _ in range(3)] == [1, 1, 1]
    assert shell.now == 0


def test_a_turn_that_would_come_after_the_total_is_not_waited_for():
    limiter = rillet.Limiter(requests_per_minute=1)
    shell = FakeTime(OK, limiter=limiter, timeouts=rillet.Timeouts(total=30))
    shell.run()
    assert ("rate limited" in str(shell.error()), shell.now) == (True, 0)


@pytest.mark.parametrize(
    ("name", "wait"),
    [
        ("ratelimit-requests", 0.5),
        ("ratelimit-input-tokens", 10.5),
        ("ratelimit-tokens", 0.5),
        ("ratelimit-output-tokens", 0.5),
        ("fast-input-tokens", 10.5),
    ],
)
def test_a_bucket_that_the_headers_show_to_be_empty_is_waited_for(name, wait):
    shell = FakeTime(reporting(name, 6000, 0), OK)
    shell.run()
    shell.run(system="x" * 4000)
    assert shell.sent_at[1] == pytest.approx(wait, abs=0.3)


def test_a_reading_ends_when_a_later_response_lacks_it():
    shell = FakeTime(reporting("ratelimit-requests", 60, 0), OK, OK, OK)
    for _ in range(4):
        shell.run()
    assert shell.sent_at == [0, 1.5, 1.5, 1.5]


def test_a_gateways_header_names_the_owner_where_there_is_no_key():
    shell = FakeTime(OK, OK, OK, api_key="", limiter=rillet.Limiter(requests_per_minute=1))
    for owner in "aba":
        shell.run(extra_headers={"x-gateway-key": owner})
    assert shell.sent_at == [0, 0, pytest.approx(60)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_behind_its_parents_calls(server):
    limiter = rillet.Limiter(requests_per_minute=0.1)
    server.add(Reply("Hi"))
    with server.client(limiter=limiter) as client:
        client.messages.create(**ASK)
        in_thread(lambda: client.messages.create(**ASK))
        eventually(lambda: waiting(limiter) == 1)
        if not (child := os.fork()):
            os._exit(waiting(limiter))
        assert (os.waitpid(child, 0)[1], waiting(limiter)) == (0, 1)


@pytest.mark.parametrize(
    ("limit", "remaining"), [(0, 0), (-1, 0), ("nan", 0), ("inf", 0), (60, "soon"), (60, -1)]
)
def test_headers_that_make_no_sense_hold_nobody_up(limit, remaining):
    shell = FakeTime(reporting("ratelimit-requests", limit, remaining), OK)
    shell.run()
    shell.run()
    assert shell.sent_at == [0, 0]


def test_a_request_larger_than_the_bucket_waits_only_until_that_is_full():
    shell = FakeTime(reporting("ratelimit-input-tokens", 6000, 0, "2027-01-15T08:00:21Z"), OK)
    shell.run()
    shell.run(system="x" * 400_000)
    assert shell.sent_at[1] == pytest.approx(20)


def test_the_estimate_leaves_out_what_is_cached_and_the_length_of_an_image():
    long = {"role": "user", "content": "x" * 400_000}
    history = [long, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "So?"}]
    mark = {"cache_control": {"type": "ephemeral"}}
    assert estimate_input_tokens({"messages": history}) > 100_000
    assert estimate_input_tokens({"messages": history, **mark}) < 30
    assert estimate_input_tokens({"messages": history, "system": [{"text": "Hi", **mark}]}) < 30
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 4_000_000}}
    assert estimate_input_tokens({"messages": [{"role": "user", "content": [image]}]}) < 2000


def test_only_so_many_limits_are_remembered(monkeypatch):
    monkeypatch.setattr(queue, "MAX_LIMITS", 5)
    limiter = rillet.Limiter(requests_per_minute=1)
    shell = FakeTime(*[OK] * 41, limiter=limiter)
    for number in range(40):
        shell.run(model=str(number))
    shell.run(model="39")
    assert (len(limiter._limits), shell.now) == (5, pytest.approx(60))


def test_a_waiting_call_is_closed_at_once_and_gives_up_its_place(connect, server):
    limiter = rillet.Limiter(requests_per_minute=0.1)
    client = connect(limiter=limiter)
    server.add(Reply("Hi"))
    client.messages.create(**ASK)
    streams = [client.messages.stream(**ASK) for _ in range(2)]
    results = [in_thread(stream.get_final_message) for stream in streams]
    eventually(lambda: waiting(limiter) == 2)
    for stream, result in zip(streams, results, strict=True):
        stream.close()
        assert isinstance(result.exception(3), rillet.StreamClosedError)
    assert (waiting(limiter), len(server.requests)) == (0, 1)


def test_a_cancelled_task_gives_up_its_place(server):
    async def main():
        async with server.async_client(limiter=limiter) as client:
            await client.messages.create(**ASK)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.messages.create(**ASK), 0.05)

    limiter = rillet.Limiter(requests_per_minute=0.1)
    server.add(Reply("Hi"))
    asyncio.run(main())
    assert waiting(limiter) == 0


def test_threads_and_tasks_wake_each_other_in_one_queue(connect, server, monkeypatch):
    monkeypatch.setattr("rillet._core.queue.LOOK_UP_SECONDS", 100)
    limiter = rillet.Limiter(requests_per_minute=1200)
    clients = [connect(limiter=limiter), server.client(limiter=limiter)]
    server.add(*[Reply("Hi")] * 16)
    results = [in_thread(lambda c=client: c.messages.create(**ASK)) for client in clients * 8]
    assert [result.result(20).text for result in results] == ["Hi"] * 16
    clients[1].close()


@pytest.mark.parametrize("rate", [0, -1, "60", True, float("nan"), float("inf")])
def test_a_bad_rate_is_named(rate):
    with pytest.raises(rillet.UsageError, match="requests_per_minute must be a number above 0"):
        rillet.Limiter(requests_per_minute=rate)


def test_a_url_in_place_of_a_limiter_is_not_repeated():
    with pytest.raises(rillet.UsageError, match=r"takes a rillet\.Limiter, not a string"):
        rillet.Client(limiter="redis://:password@localhost")
