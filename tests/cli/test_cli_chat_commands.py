"""The chat's slash commands, its editor and how it starts."""

import json
import sys

import pytest
from cli_harness import last_sent, texts

from rillet.testing import Cut, Reply, Status, Thinking


def enter(terminal, line, awaited):
    terminal.type(line + "\r")
    terminal.prompt_after(awaited)


def saved(path):
    return texts(json.loads(path.read_bytes())["messages"])


def test_each_command(server, chat, tmp_path):
    (tmp_path / "my notes").write_text("mine")
    server.add(Reply(Thinking("Hmm."), "Alpha"), *map(Reply, ["Beta", "Gamma", "Delta"]))
    terminal = chat("first", "question")
    assert "> first question" in terminal.lines and "Alpha" in terminal.lines
    enter(terminal, "/help", "/save FILE")
    enter(terminal, "/hlep", "is not a command")
    enter(terminal, "/model other", "The model is other")
    enter(terminal, "/attach 'my notes'", "with the next question")
    enter(terminal, "/pom.xml?", "Beta")
    enter(terminal, "/retry", "Gamma")
    asked, asked_again = (request.body for request in server.requests[1:])
    assert asked == asked_again and asked["model"] == "other"
    _, answer, question = (message["content"] for message in asked["messages"])
    assert [block["type"] for block in answer] == ["text"]
    assert "mine" in question[0]["text"]

    enter(terminal, "/save c.json", "Saved")
    assert saved(tmp_path / "c.json") == ["first question", "Alpha", "/pom.xml?", "Gamma"]
    enter(terminal, "/undo", "Removed")
    enter(terminal, "/clear", "new conversation")
    enter(terminal, "again", "Delta")
    assert last_sent(server) == ["again"]
    assert saved(tmp_path / "c.json") == ["first question", "Alpha"]


@pytest.mark.slow
@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_first_question_is_sent_whole_and_shown_safely(server, chat, term):
    server.add(Reply("Alpha"), Reply("Beta"))
    terminal = chat("one\n\x1b]0;two\x07", TERM=term)
    terminal.prompt_after("Alpha")
    enter(terminal, "\x1b[A", "Beta")
    assert last_sent(server)[::2] == ["one\n\x1b]0;two\x07"] * 2
    assert b"\x1b]" not in terminal.raw


def test_usage_sums_every_request_of_the_chat(server, chat):
    usage = {"input_tokens": 10_000, "output_tokens": 1000}
    server.add(*(Reply(word, usage=usage) for word in ("Alpha", "Beta")))
    terminal = chat(columns=120)
    enter(terminal, "/usage", "no request yet")
    enter(terminal, "one", "Alpha")
    enter(terminal, "/retry", "Beta")
    enter(terminal, "/usage", "usage:")
    assert "20000 input, 2000 output tokens, over 2 requests, $0.0900" in terminal.text


@pytest.mark.slow
def test_a_command_that_fails_loses_nothing(server, chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "old.json").write_text('{"messages": []}')
    server.add(Status(400), Reply("Alpha"), Status(404), Reply("Beta"))
    terminal = chat()
    enter(terminal, "/undo", "no question")
    enter(terminal, "/attach missing", "cannot be read")
    enter(terminal, "one", "was not kept")
    enter(terminal, "/retry", "Alpha")
    enter(terminal, "/retry", "404")
    enter(terminal, "/save notes", "not valid JSON")
    enter(terminal, "/save old.json", "already holds")
    enter(terminal, "two", "Beta")
    assert last_sent(server) == ["one", "Alpha", "two"]
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.slow
def test_ctrl_x_ctrl_e_opens_the_editor(server, chat, tmp_path):
    (tmp_path / "edit.py").write_text("import sys; open(sys.argv[1], 'a').write(' edited')")
    server.add(Reply("Alpha"))
    terminal = chat(EDITOR=f"{sys.executable} edit.py")
    terminal.type("draft\x18\x05")
    terminal.prompt_after("Alpha")
    assert last_sent(server) == ["draft edited"]


def test_a_resumed_chat_shows_its_last_exchange(chat, tmp_path):
    roles = ["user", "assistant"] * 2
    said = ["old", "Older", "latest\x1b[2J", "**Newest**"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    (tmp_path / "c.json").write_text(json.dumps({"messages": messages}))
    terminal = chat("--conversation", "c.json")
    assert terminal.lines[-5:] == ["> latest", "", "Newest", "", ">"]
    assert "Older" not in terminal.text


def test_a_missing_key_is_said_before_the_first_prompt(on_terminal):
    terminal = on_terminal("chat", columns=200, ANTHROPIC_API_KEY="", ANTHROPIC_BASE_URL="")
    assert terminal.finish() == 3
    assert terminal.text.endswith("Set the environment variable ANTHROPIC_API_KEY.")


@pytest.mark.slow
def test_in_a_pipe_every_line_is_a_question(server, run):
    server.add(Reply("A"), Reply("B"))
    run("chat", "first", stdin=b"/clear\n")
    assert last_sent(server) == ["first", "A", "/clear"]


@pytest.mark.slow
def test_a_retry_that_runs_out_of_tokens_costs_no_answer(server, chat, tmp_path):
    server.add(Reply("Alpha"), Reply("Be", stop_reason="max_tokens"))
    terminal = chat("--conversation", "c.json", columns=120)
    enter(terminal, "one", "Alpha")
    enter(terminal, "/retry", "earlier answer is kept")
    assert saved(tmp_path / "c.json") == ["one", "Alpha"]


@pytest.mark.slow
def test_neither_a_broken_retry_nor_undoing_a_failure_costs_an_answer(server, chat, tmp_path):
    server.add(Reply("Alpha"), Cut(after="Be"), Reply("Beta"), Status(400))
    terminal = chat("--conversation", "c.json", "--max-retries", "0", columns=120)
    enter(terminal, "one", "Alpha")
    enter(terminal, "/retry", "earlier answer is kept")
    terminal.type("two\r")
    terminal.until(lambda: len(saved(tmp_path / "c.json")) == 4 and terminal.lines[-1] == ">")
    enter(terminal, "three", "was not kept")
    enter(terminal, "/undo", "had no answer")
    assert saved(tmp_path / "c.json") == ["one", "Alpha", "two", "Beta"]
