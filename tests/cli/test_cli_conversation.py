"""What a saved conversation sends back."""

import json
import shutil
from pathlib import Path

import pytest
from cli_harness import last_sent

from rillet._cli.conversation import sendable
from rillet.testing import Reply, Status, Thinking, ToolCall

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
THOUGHT = {"type": "thinking", "thinking": "Hmm.", "signature": "c2ln"}
TEXT = {"type": "text", "text": "Looking."}
QUESTION = {"role": "user", "content": "?"}


def of_type(kind, body):
    contents = [turn["content"] for turn in body["messages"] if turn["role"] == "assistant"]
    return [block for content in contents for block in content if block["type"] == kind]


def thoughts(body):
    return [block["thinking"] for block in of_type("thinking", body)]


@pytest.mark.parametrize(
    ("name", "stale"), [("conversation", []), ("conversation-with-stale-thinking", [1])]
)
def test_a_released_conversation_goes_on_whole(server, run, tmp_path, name, stale):
    file = Path(shutil.copy(Path(__file__).parents[1] / f"released/{name}.json", tmp_path))
    released, sent = json.loads(file.read_bytes()), json.loads(file.read_bytes())
    sent.pop("rillet_thinking_from", None)
    for at in stale:
        assert sent["messages"][at]["content"].pop(0)["type"] == "thinking"
    server.add(Reply("ok"))
    assert run("?", "--conversation", file.name).stdout == "ok\n"
    [request] = server.requests
    assert request.body == sent | {"messages": [*sent["messages"], QUESTION], "stream": True}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "ok"}]}
    messages = [*released["messages"], QUESTION, answer]
    assert json.loads(file.read_bytes()) == released | {"messages": messages}


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "sent"), [([], ["Hmm."]), (["-s", "New."], [])])
def test_a_request_file_has_its_thinking_treated_alike(run, flags, sent):
    request = {"messages": [QUESTION, {"role": "assistant", "content": [THOUGHT, TEXT]}]}
    done = run("?", "--request", "-", "--dry-run", *flags, stdin=json.dumps(request).encode())
    assert thoughts(json.loads(done.stdout)) == sent


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["-s", "Old."], ["-s", "New."]),
        (["--read", "."], []),
        pytest.param([], ["--read", "."], marks=pytest.mark.slow),
        pytest.param([], ["-m", "other"], marks=pytest.mark.slow),
    ],
)
def test_thinking_from_before_a_change_is_saved_but_not_sent(server, run, tmp_path, before, after):
    server.add(*(Reply(Thinking(thought), "ok") for thought in ("first", "second", "third")))
    for flags in (before, after, after):
        assert run("hi", "--conversation", "c.json", *flags).returncode == 0
    bodies = [request.body for request in server.requests]
    assert list(map(thoughts, bodies)) == [[], [], ["second"]]
    added = bodies[2].keys() - {"model", "max_tokens", "messages", "stream", "system"}
    assert added == ({"tools", "cache_control"} if "--read" in after else set())
    assert thoughts(json.loads((tmp_path / "c.json").read_bytes())) == ["first", "second", "third"]


@pytest.mark.slow
def test_thinking_is_sent_back_while_nothing_changes(server, run, tmp_path):
    server.add(Reply(Thinking("first"), ToolCall("Read", {"file_path": "."})), *map(Reply, "AB"))
    for _ in range(2):
        run("hi", "--conversation", "c.json", "--read", ".", "-s", "Same.")
    assert thoughts(server.requests[-1].body) == ["first"]
    assert "rillet" not in (tmp_path / "c.json").read_text()


def test_thinking_that_the_server_refuses_is_left_out(server, run, tmp_path):
    messages = [QUESTION, {"role": "assistant", "content": [THOUGHT, TEXT]}]
    (tmp_path / "c.json").write_text(json.dumps({"system": "Edited.", "messages": messages}))
    server.add(Status(400, "The block is bound to a different conversation"), Reply("ok"))
    assert run("hi", "--conversation", "c.json").stdout == "ok\n"
    assert [thoughts(request.body) for request in server.requests] == [["Hmm."], []]
    assert json.loads((tmp_path / "c.json").read_bytes())["messages"][:2] == messages
    server.add(Reply("ok"))
    run("again", "--conversation", "c.json")
    assert thoughts(server.requests[2].body) == []


def test_an_unanswered_server_call_is_saved_but_not_sent(server, run, tmp_path):
    server.add(Reply("Looking.", SEARCH, stop_reason="pause_turn"), Reply("ok"))
    run("one", "--conversation", "c.json")
    assert run("two", "--conversation", "c.json").stdout == "ok\n"
    assert last_sent(server) == ["one", "Looking.", "two"]
    assert of_type("server_tool_use", json.loads((tmp_path / "c.json").read_bytes())) == [SEARCH]


@pytest.mark.parametrize(
    ("saved", "sent"),
    [
        ([THOUGHT, SEARCH, FOUND, TEXT], [THOUGHT, SEARCH, FOUND, TEXT]),
        ([THOUGHT, TEXT, THOUGHT, SEARCH], [THOUGHT, TEXT]),
        ([TEXT, SEARCH, THOUGHT, TEXT], [TEXT, TEXT]),
        ([THOUGHT, SEARCH], None),
    ],
)
def test_a_turn_without_its_unanswered_call_is_still_valid(saved, sent):
    turn = [{"role": "assistant", "content": sent}] if sent else []
    history = [QUESTION, {"role": "assistant", "content": saved}, QUESTION]
    assert sendable(history, 0) == [QUESTION, *turn, QUESTION]


def test_a_server_call_stays_while_its_turn_goes_on():
    call = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}
    results = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1"}]}
    history = [QUESTION, {"role": "assistant", "content": [SEARCH, call]}, results]
    assert sendable(history, 0) == history
