"""A journal of format 1 opens, and each of its runs goes on."""

import shutil
from pathlib import Path

import pytest
from support.journals import HALF, REQUEST, Deploy, results_in
from support.wire import STORY

import rillet
from rillet.testing import Reply

SAMPLE = Path(__file__).parents[1] / "released" / "journal-1.db"


@pytest.fixture
def client(server, tmp_path):
    with server.client(journal=rillet.Journal(shutil.copy(SAMPLE, tmp_path))) as client:
        yield client


def test_a_finished_run_is_replayed(client, server):
    deploy = Deploy()
    with client.runs.resume("done", tools=[deploy.tool]) as run:
        assert "".join(run.text_stream) == f"I will deploy.{STORY}"
    assert (results_in(run.messages), deploy.runs, server.requests) == (["web is live"], [], [])
    assert run.messages[-1]["content"][0]["thinking"] == "It is live."


def test_an_interrupted_answer_goes_on_from_its_text(client, server):
    server.add(Reply(STORY))
    with client.messages.stream(**REQUEST, run_id="interrupted") as stream:
        assert "".join(stream.text_stream) == STORY
    assert server.requests[0].body["messages"][1]["content"][0]["text"] == HALF


def test_a_waiting_run_takes_its_verdict(client, server):
    deploy = Deploy(requires_approval=True)
    (call,) = client.runs.get("waiting").pending
    client.runs.approve("waiting", call.id, True)
    server.add(Reply("Done."))
    assert client.runs.resume("waiting", tools=[deploy.tool]).get_final_text() == "Done."
    assert deploy.runs == ["db"]
