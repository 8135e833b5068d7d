"""Real processes, which die by SIGKILL."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.journals import HALF, REQUEST, Deploy, deploying, read_until, results_in
from support.shells import eventually
from support.wire import STORY

import rillet
from rillet.testing import Reply, Stall

CALL = REQUEST | {"run_id": "order-17"}


@pytest.fixture
def client(server, location):
    return server.client(journal=rillet.Journal(location))


@pytest.fixture
def effects(tmp_path):
    (path := tmp_path / "effects").touch()
    return path


@pytest.fixture
def start(server, location, effects):
    started = []

    def start(kind="", until=""):
        program = Path(__file__).with_name("worker_process.py")
        command = [sys.executable, program, server.url, location, effects, kind]
        started.append(child := subprocess.Popen(command, stdout=subprocess.PIPE))
        printed = b""
        while until.encode() not in printed:
            printed += (more := os.read(child.stdout.fileno(), 999))
            assert more, printed
        return child

    yield start
    for child in started:
        child.kill()
        child.communicate()


def test_the_sentence_is_finished(start, client, server):
    server.add(Stall(after=HALF), Reply(STORY))
    start(until=HALF).kill()
    with client.messages.run_tools(**CALL) as run:
        assert "".join(run.text_stream) == STORY
        first, _ = run.get_final_message().attempts
    assert (first.outcome, first.usage.incomplete) == ("interrupted", True)
    assert first.usage.input_tokens > 0
    assert server.requests[1].body["messages"][1]["content"][0]["text"] == HALF


@pytest.mark.parametrize("idempotent", [False, True])
def test_an_interrupted_tool_runs_again_only_if_idempotent(start, client, server, idempotent):
    server.add(deploying("web", "api"), Reply("Done."))
    start("slow", until="<deploying>").kill()
    deploy = Deploy(idempotent=idempotent)
    client.runs.resume("order-17", tools=[deploy.tool]).until_done()
    assert deploy.runs == (["web", "api"] if idempotent else ["api"])
    web, _ = results_in(server.requests[-1].body["messages"])
    assert ("may or may not" in web) != idempotent


def test_an_interrupted_tool_that_is_gone_is_not_said_not_to_have_run(start, client, server):
    server.add(deploying("web"), Reply("Done."))
    start("slow", until="<deploying>").kill()
    client.runs.resume("order-17", tools=[]).until_done()
    assert "may or may not" in results_in(server.requests[-1].body["messages"])[0]


def test_an_owner_that_wakes_after_a_takeover_follows(start, client, server, effects):
    server.add(Stall(after="I will", seconds=1), *[deploying("web")] * 2, Reply(STORY))
    sleeper = start(until="I will")
    sleeper.send_signal(signal.SIGSTOP)
    deploy = Deploy()
    client.runs.resume("order-17", tools=[deploy.tool]).until_done()
    requests = len(server.requests)
    sleeper.send_signal(signal.SIGCONT)
    assert sleeper.communicate(timeout=30)[0].decode().endswith(f"eploy.{STORY}")
    assert (deploy.runs, effects.read_text(), len(server.requests)) == (["web"], "", requests)


def test_five_lost_owners_in_a_row_fail_the_run(start, client, server):
    server.add(deploying("web"), Reply("Done."))
    for _ in range(5):
        assert getattr(client.runs.get("order-17"), "status", None) != "failed"
        start("slow idempotent", until="<deploying>").kill()
    eventually(lambda: client.runs.get("order-17").status == "failed")
    tools = [Deploy(idempotent=True).tool]
    with pytest.raises(rillet.JournalError, match="5 owners"):
        client.runs.resume("order-17", tools=tools).until_done()
    assert client.runs.resume("order-17", tools=tools).get_final_text() == "Done."


def test_an_exit_gives_up_the_lease(start, client, server, location):
    server.add(Stall(after=HALF), Reply(STORY))
    assert start("exits").wait(30) == 0
    assert not os.path.exists(f"{location}-wal")
    row = client._settings.journal._worker.watch(b"order-17", 0, None).result()
    assert row.head.status == "interrupted"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_runs_of_its_own_and_leaves_its_parents(client, server):
    server.add(Stall(after=HALF), Reply(STORY))
    with client.messages.stream(**CALL) as stream:
        read_until(stream, HALF)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: client.messages.create(**REQUEST, run_id="child")
        )
        child.start()
        child.join(30)
        statuses = {run.id: run.status for run in client.runs.list()}
    assert statuses == {"child": "done", "order-17": "running"}
