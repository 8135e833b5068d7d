"""Sharing limits through a real redis-server. Two `Limiter`s stand for two machines."""

import asyncio
import logging
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support.redis_server import PASSWORD, RedisServer
from support.shells import eventually, in_thread
from support.wire import ASK

import rillet
from rillet._integrations import redis as integration
from rillet.testing import FakeServer, Reply, Status

SOON = rillet.Timeouts(total=20)


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as running:
        yield running


@pytest.fixture
def server():
    def respond(request):
        arrivals.append(time.monotonic())
        return Reply("Hi")

    arrivals = []
    with FakeServer(respond=respond) as fake:
        fake.arrivals = arrivals
        yield fake


def machine(server, redis, rate=None, **options):
    return server.client(limiter=rillet.Limiter(rate, redis.url), **options)


def is_held_back(client):
    """Whether its turn is further away than it may wait."""
    try:
        client.with_options(timeouts=SOON).messages.create(**ASK)
    except rillet.APITimeoutError as error:
        return "rate limited" in str(error)
    return False


def start_a_pause(server, client):
    for _ in range(3):
        server.add(Status(429, retry_after=60))
        with client.messages.stream(**ASK):
            pass


def warnings(caplog, redis):
    """About this server. An earlier test's limiter may still be finding that its own has gone."""
    said = (r.getMessage() for r in caplog.records if r.name == "rillet.redis" and r.levelno > 20)
    return [message for message in said if f":{redis.port} " in message]


def test_processes_share_the_pace(server, redis):
    program = f"""if True:
        import rillet, sys
        limiter = rillet.Limiter(requests_per_minute=1200, redis={redis.url!r})
        client = rillet.Client(base_url={server.url!r}, api_key="dummy-key", limiter=limiter)
        print(flush=True), input()
        for _ in range(15):
            client.messages.create(**{ASK!r})
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    began = time.monotonic()
    for done in [in_thread(lambda p=process: p.communicate(b"\n")) for process in processes]:
        done.result(60)
    assert [process.returncode for process in processes] == [0, 0]
    assert len(server.arrivals) == 30
    assert server.arrivals[-1] - began > 0.95, "by itself, each would take 0.25 s"


@pytest.mark.usefixtures("no_probes")
def test_a_pause_is_shared_though_a_machines_clock_is_wrong(server, redis, monkeypatch):
    with machine(server, redis) as first:
        start_a_pause(server, first)
        eventually(lambda: first._settings.limiter.store._is_working is False)
        wrong = SimpleNamespace(time=lambda: 5.0, monotonic=lambda: time.monotonic() + 9e6)
        monkeypatch.setattr(integration, "time", wrong)
        with machine(server, redis) as second:
            assert is_held_back(second)
            assert not is_held_back(second.with_options(api_key="another-key"))


def test_a_machine_with_a_long_queue_does_not_starve_another(server, redis):
    with machine(server, redis, 600) as busy, machine(server, redis, 600) as other:
        streams = [busy.messages.stream(**ASK) for _ in range(10)]
        earlier = [in_thread(stream.get_final_message) for stream in streams]
        eventually(lambda: len(server.requests) > 5)
        result = in_thread(lambda: other.messages.create(**ASK))
        earlier[-1].result(20)
        later = [busy.messages.stream(**ASK) for _ in range(40)]
        results = [in_thread(stream.get_final_message) for stream in later]
        result.result(20)
        assert sum(each.done() for each in results) < 30
        for stream in later:
            stream.close()


def test_redis_holds_no_credential_and_no_prompt_and_forgets(server, redis):
    with machine(server, redis, api_key="sk-secret") as client:
        client.messages.create(**ASK | {"model": "claude-private"})
    [key] = redis.limits()
    stored = key + redis.client.get(key)
    assert not [word for word in (b"secret", b"Hello", b"private", b"127.0") if word in stored]
    assert 0 < redis.client.ttl(key) <= 601


@pytest.mark.usefixtures("no_probes")
def test_calls_go_on_when_redis_is_killed_and_share_again_when_it_is_back(
    server, redis, caplog, monkeypatch
):
    monkeypatch.setattr(integration, "_RECONNECT_SECONDS", 0.05)
    caplog.set_level(logging.INFO, "rillet.redis")
    with machine(server, redis, 1200) as client:
        began = time.monotonic()
        results = [in_thread(lambda: client.messages.create(**ASK)) for _ in range(30)]
        eventually(lambda: len(server.requests) > 10)
        redis.kill()
        assert [result.result(30).text for result in results] == ["Hi"] * 30
        assert server.arrivals[-1] - began > 0.95, "the pace was kept"
        client.messages.create(**ASK)
        [warning] = warnings(caplog, redis)
        assert "not shared" in warning
        assert PASSWORD not in caplog.text

        redis.start()
        eventually(lambda: client.messages.create(**ASK) and redis.limits())
        assert "is back" in caplog.text
        start_a_pause(server, client)
        with machine(server, redis) as other:
            eventually(lambda: is_held_back(other))


@pytest.mark.usefixtures("no_probes")
def test_a_pause_outlasts_redis(server, redis):
    with machine(server, redis) as client:
        start_a_pause(server, client)
        redis.kill()
        assert is_held_back(client)


def test_a_call_that_waits_for_a_frozen_redis_can_be_closed(connect, server, redis, monkeypatch):
    monkeypatch.setattr(integration, "_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(integration.RedisStore, "timeout", 60)
    limiter = rillet.Limiter(redis=redis.url)
    redis.freeze()
    stream = connect(limiter=limiter).messages.stream(**ASK)
    result = in_thread(stream.get_final_message)
    eventually(lambda: limiter._limits.store._is_working)
    stream.close()  # on the event loop, if there is one
    assert isinstance(result.exception(10), rillet.StreamClosedError)
    redis.kill()


def test_calls_go_on_without_a_frozen_redis(server, redis, caplog, monkeypatch):
    async def main():
        async with server.async_client(limiter=rillet.Limiter(redis=redis.url)) as client:
            return await asyncio.gather(*(client.messages.create(**ASK) for _ in range(5)))

    monkeypatch.setattr(integration.RedisStore, "timeout", 0.1)
    redis.freeze()
    assert [message.text for message in asyncio.run(main())] == ["Hi"] * 5
    assert len(warnings(caplog, redis)) == 1


def test_many_limits_share_a_round_trip(redis):
    limits = rillet.Limiter(redis=redis.url)._limits
    store, trips = limits.store, []
    store.submit(limits["first"], lambda pace, now: None).result(10)
    make_pipeline = store._redis._client.pipeline
    store._redis._client.pipeline = lambda **options: trips.append(1) or make_pipeline(**options)
    with store._lock:
        results = [store.submit(limits[str(key)], lambda pace, now: 1) for key in range(500)]
    assert (sum(result.result(20) for result in results), len(trips)) == (500, 1)


def test_a_wrong_password_is_a_warning(server, redis, caplog):
    limiter = rillet.Limiter(redis=redis.url.replace(PASSWORD, "wrong-password"))
    with server.client(limiter=limiter) as client:
        assert client.messages.create(**ASK).text == "Hi"
    assert "Authentication" in warnings(caplog, redis)[0]
    assert "wrong-password" not in caplog.text + repr(limiter)


def test_state_that_cannot_be_read_is_replaced(server, redis, caplog):
    with machine(server, redis) as client:
        client.messages.create(**ASK)
        [key] = redis.limits()
        redis.client.set(key, b"junk")
        client.messages.create(**ASK)
    assert (redis.client.get(key) != b"junk", warnings(caplog, redis)) == (True, [])


@pytest.mark.parametrize("url", ["", "localhost:6379", "http://:secret@localhost", 6379])
def test_a_bad_address_is_named_but_not_repeated(url):
    with pytest.raises(rillet.UsageError, match="a URL such as") as caught:
        rillet.Limiter(redis=url)
    assert "secret" not in str(caught.value)


def test_without_the_extra_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(rillet.UsageError, match=r'pip install "rillet\[redis\]"'):
        rillet.Limiter(redis="redis://localhost")
