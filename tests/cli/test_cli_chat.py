"""`rillet chat`, from a pipe and on a pseudo-terminal."""

import json
from codecs import BOM_UTF8
from subprocess import PIPE

import pytest
from cli_harness import PATIENCE, Stepped, eventually, last_sent, texts

from rillet.testing import Reply, Stall, Status, ToolCall

UP, LEFT, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x1b[D", "\x03", "\x04", "\x1b\r"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def test_each_piped_line_is_a_turn(server, run):
    server.add(Reply("A"), Reply("B"))
    done = run("chat", stdin=BOM_UTF8 + b"one\r\n\r\ntwo")
    assert (done.returncode, done.stdout, done.stderr) == (0, "A\n\nB\n", "")
    assert last_sent(server) == ["one", "A", "two"]


def test_a_chat_is_marked_for_the_cache_and_its_file_is_not(server, run, tmp_path):
    server.add(Reply("A"), Reply("B"), Reply("C"), Reply("D"))
    run("chat", "--conversation", "c.json", stdin=b"one\ntwo")
    assert "cache_control" not in (tmp_path / "c.json").read_text()
    run("One question")
    run("chat", "-o", "cache_control", "null", stdin=b"one")
    marks = [request.body.get("cache_control", "none") for request in server.requests]
    assert marks == [{"type": "ephemeral"}] * 2 + ["none"] * 2


@pytest.mark.slow
def test_a_piped_chat_saves_each_turn_and_ends_at_a_failure(server, start, tmp_path):
    server.add(Reply("A"), Status(400))
    process = start("chat", "--conversation", "c.json", stdin=PIPE)
    process.stdin.write(b"one\n")
    process.stdin.flush()
    eventually((tmp_path / "c.json").exists)
    process.communicate(b"two\nthree\n", timeout=PATIENCE)
    assert (process.returncode, len(server.requests)) == (1, 2)
    assert texts(json.loads((tmp_path / "c.json").read_bytes())["messages"]) == ["one", "A"]


@pytest.mark.slow
def test_attachments_go_with_the_first_question_and_files_can_be_read(server, run, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    server.add(Reply("A"), Reply(ToolCall("Read", {"file_path": "a.txt"})), Reply("B"))
    assert run("chat", "-a", "a.txt", "--read", ".", stdin=b"one\ntwo\n").stdout == "A\n\nB\n"
    first, _, second, _, results = (m["content"] for m in server.requests[-1].body["messages"])
    assert (len(first), second, results[0]["content"]) == (2, "two", "text")


@pytest.mark.slow
def test_editing_history_and_several_lines(server, chat):
    server.add(*(Reply(f"**Answer {number}**") for number in range(4)))
    terminal = chat()
    for number, keys in enumerate([f"ac{LEFT}b", f"{UP}d", pasted("p1\rp2\r"), f"l1{ALT_ENTER}l2"]):
        terminal.type(keys + "\r")
        terminal.prompt_after(f"\nAnswer {number}\n")
    terminal.type(CTRL_D)
    assert terminal.finish() == 0
    assert last_sent(server)[::2] == ["abc", "abcd", "p1\np2", "l1\nl2"]
    assert terminal.is_as_found


def test_space_pauses_and_resumes(server, chat):
    answer = Stepped(server, "before", " after")
    terminal = chat()
    terminal.type("hi\r")
    terminal.expect("before")
    terminal.type(" ")
    terminal.expect("paused")
    answer.step(2)
    while terminal.read(0.5):
        pass
    assert "after" not in terminal.text
    terminal.type(" ")
    terminal.prompt_after("before after")
    assert "paused" not in terminal.text


@pytest.mark.slow
def test_typing_during_an_answer_waits_for_the_prompt(server, chat):
    answer = Stepped(server, "first")
    server.add(Reply("second"))
    terminal = chat()
    terminal.type("hi\r")
    terminal.expect("first")
    terminal.type("and then " + pasted("a\rb"))
    answer.step()
    terminal.expect("> and then a\n  b")
    terminal.type("\r")
    terminal.prompt_after("second")
    assert last_sent(server) == ["hi", "first", "and then a\nb"]


@pytest.mark.slow
@pytest.mark.parametrize("paused", [False, True])
def test_ctrl_c_stops_the_answer_and_keeps_what_arrived(server, chat, paused):
    server.add(Stall(after="half"), Reply("half of it", delta_size=4))
    terminal = chat()
    terminal.type("one\r")
    terminal.expect("half")
    if paused:
        terminal.type(" ")
        terminal.expect("paused")
    terminal.type(CTRL_C)
    terminal.prompt_after("Stopped")
    eventually(lambda: server.open_connections == 0)
    terminal.type("two\r")
    terminal.prompt_after("of it")
    assert last_sent(server) == ["one", "half", "two"]


@pytest.mark.slow
def test_ctrl_z_in_an_answer_hands_the_terminal_back_each_time(server, on_terminal):
    answer = Stepped(server, "one", " two", " three")
    shell = "set -m; {}; echo shell1; read; fg > /dev/null; echo shell2; read; fg > /dev/null"
    terminal = on_terminal("chat", "hi", shell=shell)
    for number, shown in enumerate(["one", "one two"], 1):
        terminal.expect(shown)
        assert not terminal.is_as_found
        terminal.type("\x1a")
        terminal.expect(f"shell{number}")
        assert terminal.is_as_found
        terminal.type("\r")
        answer.step(number)
    terminal.prompt_after("one two three")


@pytest.mark.slow
def test_a_failed_question_can_be_asked_again(server, chat):
    server.add(Status(400), Reply("fine"))
    terminal = chat()
    terminal.type("one\r")
    terminal.prompt_after("Up brings it back")
    terminal.type(UP)
    terminal.until(lambda: terminal.lines[-1] == "> one")
    terminal.type("\r")
    terminal.prompt_after("fine")
    assert last_sent(server) == ["one"]


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["{} > log", "{} 2> log", "TERM=dumb {}"])
def test_the_prompt_stays_on_the_terminal(server, on_terminal, tmp_path, shell):
    server.add(Reply("fine"))
    terminal = on_terminal("chat", shell=shell)
    terminal.prompt_after("")
    terminal.type("one\r")
    terminal.prompt_after("> one")
    terminal.type(CTRL_D)
    assert terminal.finish() == 0
    if shell == "{} > log":
        assert (tmp_path / "log").read_text() == "fine\n"
    else:
        assert "fine" in terminal.lines


@pytest.mark.slow
def test_a_wrong_key_ends_the_chat(server, chat):
    server.add(Status(401))
    terminal = chat()
    terminal.type("one\r")
    assert terminal.finish() == 3


@pytest.mark.slow
def test_a_saved_conversation_goes_on_with_its_history(server, run, chat):
    server.add(Reply("A"), Reply("Again"))
    run("earlier", "--conversation", "c.json")
    terminal = chat("--conversation", "c.json")
    terminal.type(f"draft{CTRL_C}")
    terminal.prompt_after("draft")
    terminal.type(UP)
    terminal.expect("> earlier")
    terminal.type("\r")
    terminal.prompt_after("Again")
    terminal.type("exit\r")
    assert terminal.finish() == 0
    assert last_sent(server) == ["earlier", "A", "earlier"]
