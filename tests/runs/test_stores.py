"""The stores: what they keep and remove, and how they fail."""

import asyncio
import os
import resource
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import redis as redis_py
from support.journals import HALF, REQUEST, Deploy, deploying, read_until, results_in
from support.redis_server import PASSWORD, RedisServer, redis_cluster
from support.shells import eventually
from support.wire import STORY

import rillet
from rillet._journal.store import Head, Write
from rillet.testing import FakeServer, Reply, Stall, Status

CALL = REQUEST | {"run_id": "order-17"}
IDS = ["a", "a/../b", "a*", "a{b}", "a%7B", "a\0b", "a\n", "A", "ä", "\ud800", "'; --", "z" * 256]


@pytest.fixture
def echo():
    with FakeServer(respond=lambda request: Reply(request.body["system"])) as server:
        yield server


def check_ids(client):
    for _ in range(2):
        for number, run_id in enumerate(IDS):
            answer = client.messages.create(**REQUEST, system=f"Run {number}", run_id=run_id)
            assert answer.text == f"Run {number}"
    assert sorted(run.id for run in client.runs.list()) == sorted(IDS)
    for prefix in ("a", "a*", "a{", "a%", "\ud800", "b"):
        expected = sorted(run_id for run_id in IDS if run_id.startswith(prefix))
        assert [run.id for run in client.runs.list(prefix)] == expected
    assert client.runs.list(status="running") == []


def test_an_id_is_any_text(echo, location):
    check_ids(echo.client(journal=rillet.Journal(location)))
    assert len(echo.requests) == len(IDS)


def test_a_cluster_and_ready_clients(echo, tmp_path, caplog):
    with redis_cluster(tmp_path) as nodes:
        ready = redis_py.RedisCluster.from_url(nodes[1].url, decode_responses=True)
        for location in (nodes[0].url, ready):
            limiter = rillet.Limiter(requests_per_minute=60_000, redis=location)
            check_ids(client := echo.client(journal=rillet.Journal(location), limiter=limiter))
            for model in "abcdefghijkl":
                client.messages.create(**REQUEST | {"model": model}, system="Hi")
        assert all(node.client.keys("rillet:run:*") and node.limits() for node in nodes)
        ready.close()
    assert not caplog.records


def test_a_ready_client_of_one_server(echo, redis):
    redis.client.flushall()
    with redis_py.Redis.from_url(redis.url, decode_responses=True) as ready:
        check_ids(echo.client(journal=rillet.Journal(ready)))


def test_a_write_that_is_sent_twice_is_made_once(location):
    store, head = rillet.Journal(location)._worker.store, Head("nonce").encode()
    for write in (Write(b"r", None, head, 60, 0, b"[1]"), Write(b"r", head, head, 60, 1, b"[2]")):
        assert all(write.was_made(*store.write([write], sync=True)) for _ in range(2))
    rows = store.read([(b"r", 0), (b"r", 1), (b"x", 0)], 9)
    assert [row and row.entries for row in rows] == [[b"[1]", b"[2]"], [b"[2]"], None]
    store.rest()


def test_runs_past_keep_go_but_a_running_one_stays(server, location):
    client = server.client(journal=rillet.Journal(location, keep=0.1))
    server.add(Reply("Old"), Stall(after=HALF), Reply(STORY))
    client.messages.create(**REQUEST, run_id="old")
    with client.messages.stream(**CALL) as stream:
        read_until(stream, HALF)
        threading.Event().wait(0.7)
        assert [run.id for run in client.runs.list()] == ["order-17"]
        assert client.messages.create(**REQUEST, run_id="old").text == STORY


def test_what_is_past_keep_leaves_the_file(server, tmp_path):
    path = tmp_path / "runs.db"
    server.add(Reply("A private answer", delta_size=99), Reply("New"))
    server.client(journal=rillet.Journal(path, keep=0.01)).messages.create(**CALL)
    eventually(lambda: os.listdir(tmp_path) == ["runs.db"])
    assert b"A private answer" in path.read_bytes()
    server.client(journal=rillet.Journal(path)).messages.create(**REQUEST, run_id="new")
    eventually(lambda: os.listdir(tmp_path) == ["runs.db"])
    assert b"A private answer" not in path.read_bytes()


def test_the_file_is_its_owners_and_holds_no_credential(server, tmp_path):
    (path := tmp_path / "runs.db").touch(0o666)
    client = server.client(
        journal=rillet.Journal(path),
        api_key="secret-key",
        base_url=server.url.replace("//", "//user:secret-password@"),
        default_query={"key": "secret-query"},
    )
    keyed = "https://d.example/s/secret-path/mcp"
    server.add(Status(529, f"No secret-key, {keyed}"), Status(401, f"No secret-mcp-token, {keyed}"))
    with pytest.raises(rillet.AuthenticationError):
        client.messages.create(
            **CALL,
            extra_headers={"x-mine": "secret-header", "anthropic-api-key": "secret-too"},
            mcp_servers=[
                {"url": "https://b.example", "authorization_token": "secret-mcp-token"},
                {"url": "https://u:secret-1@c.example/mcp?api_key=secret-2"},
                {"url": keyed},
                {"url": "https://e.example/@secret-3;secret-4#secret-5"},
                {"url": "https://u:secret-6/secret-7@f.example"},
            ],
        )
    files = list(tmp_path.iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    stored = b"".join(file.read_bytes() for file in files)
    assert b"Deploy it." in stored
    assert b"secret-" not in stored


@pytest.mark.parametrize(
    ("url", "quoted"),
    [
        ("https://b.example/s/hidden/mcp?v=1", "https://b.example/s/hidden/mcp"),
        ("https://b.example/mcp?v=1&api_key=hidden", "hidden"),
        ("https://b.example/s/hidden7Qx2Lm9Zt4/mcp", "/s/hidden7Qx2Lm9Zt4/mcp"),
    ],
)
def test_an_error_that_quotes_part_of_an_mcp_url_stores_no_key(server, tmp_path, url, quoted):
    client = server.client(journal=rillet.Journal(tmp_path / "runs.db"))
    server.add(Status(400, f"b.example refused {quoted}"))
    with pytest.raises(rillet.BadRequestError, match=r"b\.example refused"):
        client.messages.create(**CALL, mcp_servers=[{"url": url}])
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"refused" in stored and b"hidden" not in stored


@pytest.mark.parametrize("streamed", [False, True])
def test_an_mcp_result_that_quotes_its_url_stores_no_key(server, tmp_path, streamed):
    url, path = "https://b.example/mcp?key=hidden", tmp_path / "runs.db"
    call = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "pay", "input": {}}
    result = {"type": "mcp_tool_result", "tool_use_id": call["id"], "content": f"401 for {url}"}
    server.add(*[Reply(call, result, "It failed.")] * 2)
    messages = server.client(journal=rillet.Journal(path)).messages

    def result_in(request):
        request = request | {"mcp_servers": [{"url": url}]}
        if streamed:
            return messages.stream(**request).get_final_message().content[1]["content"]
        return messages.create(**request).content[1]["content"]

    assert (result_in(CALL), result_in(REQUEST)) == ("401 for [redacted]", result["content"])
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"401 for" in stored and b"hidden" not in stored


def test_a_run_grows_by_each_turn_once(tmp_path):
    def size(turns):
        count = iter(range(turns))
        with FakeServer(respond=lambda _: deploying(f"{next(count, 0):03}" * 99)) as server:
            client = server.client(journal=rillet.Journal(path := tmp_path / f"{turns}.db"))
            with pytest.raises(rillet.TurnLimitError):
                client.messages.run_tools(
                    **CALL, tools=[Deploy().tool], max_turns=turns
                ).until_done()
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT sum(length(events)) FROM entries").fetchone()[0]

    assert size(30) < 10.5 * size(3)


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        (None, "not a rillet journal"),
        ("CREATE TABLE mine (x)", "another program's database"),
        (f"PRAGMA application_id = {int.from_bytes(b'rllt')}; PRAGMA user_version = 2", "Upgrade"),
    ],
)
def test_a_file_that_is_no_journal_is_left_as_it_is(tmp_path, statement, said):
    path = tmp_path / "file"
    if statement:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(statement)
    else:
        path.write_text("Notes\n")
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(rillet.JournalError, match=said):
        rillet.Journal(path)
    assert ((path.read_bytes(), path.stat().st_mode), os.listdir(tmp_path)) == (before, ["file"])


def test_a_newer_or_damaged_run_in_redis(server, redis):
    redis.client.flushall()
    client = server.client(journal=rillet.Journal(redis.url))
    server.add(Reply("Hi"))
    client.messages.create(**CALL)
    redis.client.delete("rillet:run:{order-17}:events")
    with pytest.raises(rillet.JournalError, match="lost events"):
        client.messages.create(**CALL)
    redis.client.hset("rillet:run:{order-17}:head", "head", '{"format": 2}')
    with pytest.raises(rillet.JournalError, match="Upgrade"):
        client.messages.create(**CALL)
    assert len(server.requests) == 1
    assert client.runs.delete("order-17")


def test_a_place_that_cannot_hold_a_file(tmp_path):
    with pytest.raises(rillet.JournalError, match="is a folder"):
        rillet.Journal(tmp_path)
    with pytest.raises(rillet.JournalError, match="no folder"):
        rillet.Journal(tmp_path / "missing" / "runs.db")


def test_a_read_only_folder(tmp_path):
    program = (
        "import os, tempfile, rillet._journal.sqlite, rillet._journal.worker\n"
        "if os.geteuid() == 0: os.setuid(65534)\n"
        "with tempfile.TemporaryDirectory(dir='/tmp') as folder:\n"
        "    os.chmod(folder, 0o500)\n"
        "    try: rillet.Journal(folder + '/runs.db')\n"
        "    except rillet.JournalError as error: print(error)"
    )
    assert "is read-only" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_full_disk_stops_the_run_before_the_next_tool_and_loses_nothing(server, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    deploy = Deploy(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1])))
    client = server.client(journal=rillet.Journal(tmp_path / "runs.db", lease=0.5))
    server.add(deploying("web", "api"), Reply("Done."))
    try:
        with (
            pytest.raises(rillet.JournalError, match=r"runs\.db cannot be used\. Disk"),
            client.messages.run_tools(**CALL, tools=[deploy.tool]) as run,
        ):
            run.until_done()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (deploy.runs, results_in(run.messages)[0]) == (["web"], "web is live")
    again = Deploy()
    assert client.runs.resume("order-17", tools=[again.tool]).get_final_text() == "Done."
    assert again.runs == ["api"]


def test_a_file_that_is_deleted_in_use_stops_the_run(server, tmp_path):
    deploy = Deploy((path := tmp_path / "runs.db").unlink)
    server.add(deploying("web", "api"))
    client = server.client(journal=rillet.Journal(path))
    with pytest.raises(rillet.JournalError, match="deleted or replaced"):
        client.messages.run_tools(**CALL, tools=[deploy.tool]).until_done()
    assert deploy.runs == ["web"]


def test_a_short_restart_of_redis_is_ridden_out_and_a_long_one_stops_the_run(server, tmp_path):
    with RedisServer(tmp_path, appendonly="yes", appendfsync="always") as redis:
        client = server.client(journal=rillet.Journal(redis.url))
        server.add(deploying("web"), Reply("Done."), deploying("web", "api"))
        restart = Deploy(lambda: (redis.kill(), threading.Timer(0.2, redis.start).start()))
        assert client.messages.run_tools(**CALL, tools=[restart.tool]).get_final_text() == "Done."
        kill = Deploy(redis.kill)
        with pytest.raises(rillet.JournalError, match=f"127.0.0.1:{redis.port}") as caught:
            client.messages.run_tools(**REQUEST, run_id="2", tools=[kill.tool]).until_done()
    assert (kill.runs, PASSWORD in str(caught.value)) == (["web"], False)


def test_a_locked_file_does_not_block_the_event_loop(server, tmp_path):
    journal = rillet.Journal(path := tmp_path / "runs.db")
    server.add(Reply("Hi"))

    async def main():
        async with server.async_client(journal=journal) as client:
            with closing(sqlite3.connect(path)) as other:
                other.execute("BEGIN IMMEDIATE")
                call = asyncio.create_task(client.messages.create(**CALL))
                await asyncio.sleep(0.2)  # which would never return to unlock it
                assert not (call.done() or server.requests)
            return await call

    assert asyncio.run(main()).text == "Hi"


def test_a_cancelled_task_gives_up_its_lease_before_it_ends(server, location):
    server.add(Stall(after=HALF), Reply(STORY))

    async def main():
        async with server.async_client(journal=rillet.Journal(location)) as client:
            task = asyncio.create_task(client.messages.stream(**CALL).get_final_text())
            while not server.requests:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            task.cancel()
            await asyncio.wait([task])
            return (await client.runs.get("order-17")).status

    assert asyncio.run(main()) == "interrupted"


def test_wrong_arguments(server, tmp_path):
    journal = rillet.Journal(tmp_path / "runs.db")
    plain, client = server.client(), server.client(journal=journal)
    for mistake, said in (
        (lambda: plain.messages.stream(**CALL), "needs a journal"),
        (lambda: plain.messages.run_tools(**CALL), "needs a journal"),
        (lambda: plain.runs.list(), "needs a journal"),
        (lambda: client.messages.count_tokens(**CALL), "run_id"),
        (lambda: client.messages.create(**REQUEST, run_id=""), "1 to 256"),
        (lambda: client.messages.create(**REQUEST, run_id="x" * 257), "not 257 characters"),
        (lambda: client.runs.get(17), "not int"),
        (lambda: client.runs.list(status="finished"), "must be one of"),
        (lambda: client.runs.events("a", after="3"), "number"),
        (lambda: client.runs.resume("a", model="m"), "no model="),
        (lambda: client.runs.resume("a").until_done(), "no run 'a'"),
        (lambda: server.client(journal="runs.db"), "takes a rillet.Journal"),
        (lambda: rillet.Journal(":memory:"), "outlive"),
        (lambda: rillet.Journal("postgres://user:pw@localhost/db"), "redis://"),
        (lambda: rillet.Journal(redis_py.asyncio.Redis()), "not async"),
        (lambda: rillet.Journal(tmp_path / "runs.db", lease=0), "lease"),
    ):
        with pytest.raises(rillet.UsageError, match=said):
            mistake()
    assert not server.requests
