"""`rillet PROMPT` through pipes."""

import json
import re
import signal
import socket
from pathlib import Path

import pytest
from cli_harness import KEY, PATIENCE, Stepped, eventually, fickle_server

import rillet
from rillet.testing import Cut, ErrorEvent, Reply, Stall, Status, Thinking, ToolCall

SENTENCE = "The river runs past an old mill and under two stone bridges before it meets the sea."


@pytest.mark.parametrize("text", ["# 你好 😀\r\n\n**a**\t\x1b[1m ", "ends in a newline\n"])
def test_a_pipe_gets_the_exact_text_and_a_last_newline(server, run, text):
    server.add(Reply(text, delta_size=1))
    done = run("hi", PYTHONUTF8="0", LC_ALL="C")
    assert (done.returncode, done.stdout, done.stderr) == (0, text.removesuffix("\n") + "\n", "")


def test_no_delta_waits_for_the_next(server, start):
    answer = Stepped(server, "one", " two")
    process = start("hi")
    assert process.stdout.read(3) == b"one"
    answer.step(2)
    assert process.stdout.read() == b" two\n"


@pytest.mark.slow
def test_options_beat_the_environment_which_beats_the_defaults(server, run):
    server.add(Reply("a"), Reply("b"), Reply("c"))
    run("two", "words")
    run("hi", ANTHROPIC_MODEL="from-env")
    run("hi", "-m", "mine", "-s", "Be brief.", "--max-tokens", "7", ANTHROPIC_MODEL="from-env")
    plain, from_env, given = (request.body for request in server.requests)
    assert plain == {
        "model": "claude-sonnet-4-6",
        "max_tokens": 8192,
        "messages": [{"role": "user", "content": "two words"}],
        "stream": True,
    }
    assert from_env["model"] == "from-env"
    assert (given["model"], given["system"], given["max_tokens"]) == ("mine", "Be brief.", 7)


@pytest.mark.slow
def test_a_command_name_can_begin_a_prompt(server, run):
    server.add(Reply("ok"))
    assert "quote it or put --" in run("models", "of", "dogs").stderr
    assert run("--", "models", "of", "dogs").stdout == "ok\n"


@pytest.mark.parametrize("flags", [(), ("--no-stream",)])
def test_all_but_the_answer_goes_to_stderr(server, run, flags):
    usage = {"input_tokens": 3, "output_tokens": 5}
    reply = Reply(Thinking("Hmm."), "Yes.", ToolCall("look", {"at": "x"}), usage=usage)
    server.add(Status(529, retry_after=0.01), reply)
    done = run("hi", "--usage", *flags)
    assert (done.returncode, done.stdout) == (0, "Yes.\n")
    retry, *rest = done.stderr.splitlines()
    assert retry.startswith("retry 1 in ") and "529" in retry and "Try again" not in retry
    assert rest == [
        "thinking: Hmm.",
        'tool call: look {"at": "x"}',
        "usage: 3 input, 5 output tokens, over 2 requests, $0.0001",
    ]
    assert bool(server.requests[0].body.get("stream")) == (not flags)


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["max_tokens", "refusal"])
def test_an_early_stop_is_reported(server, run, reason):
    server.add(Reply("Half", stop_reason=reason))
    done = run("hi")
    assert (done.returncode, done.stdout) == (0, "Half\n")
    assert reason in done.stderr


def test_a_cut_answer_is_mended(server, run):
    server.add(Cut(after="two stone"), Reply(SENTENCE))
    done = run("hi")
    assert (done.returncode, done.stdout) == (0, SENTENCE + "\n")
    assert done.stderr.startswith("retry 1")


@pytest.mark.slow
def test_what_arrived_stays_when_it_cannot_be_mended(server, run):
    server.add(Cut(after="old mill"), Reply(SENTENCE, delta_size=1))
    done = run("hi", "--recovery", "off")
    assert (done.returncode, done.stdout) == (5, "The river runs past an old mill\n")


def test_a_pipe_never_gets_two_different_answers(server, run):
    with fickle_server() as fickle:
        done = run("hi", "--recovery", "restart", "--base-url", fickle.url)
    assert (done.returncode, done.stdout) == (1, "First\n")
    assert "start again" in done.stderr and "--hold all" in done.stderr


def test_json_is_the_final_message_and_is_safe_to_print(server, run):
    text = "a\x1b[2J\x9b\x7f\u202eb"
    server.add(Reply(text, novelty=1))
    done = run("hi", "--json")
    message = json.loads(done.stdout)
    assert (message["content"], message["novelty"]) == ([{"type": "text", "text": text}], 1)
    assert done.stdout.removesuffix("\n").isprintable()


@pytest.mark.slow
def test_json_of_a_broken_answer_has_no_stop_reason(server, run):
    server.add(ErrorEvent(after="ab"), Reply("abcd", delta_size=2))
    done = run("hi", "--json", "--max-retries", "0")
    message = json.loads(done.stdout)
    assert (done.returncode, message["stop_reason"]) == (6, None)
    assert message["content"] == [{"type": "text", "text": "ab"}]


@pytest.mark.slow
def test_events_are_one_a_line(server, run):
    server.add(Status(500, retry_after=0.01), Reply("a\nb\x9b", delta_size=2))
    output = run("hi", "--events").stdout
    events = [json.loads(line) for line in output.splitlines()]
    assert [event["type"] for event in (*events[:2], events[-1])] == [
        "retry",
        "message_start",
        "message_stop",
    ]
    assert [event["delta"]["text"] for event in events[3:5]] == ["a\n", "b\x9b"]
    assert "\x9b" not in output


def test_a_tools_start_is_a_line_of_events_and_leaves_other_output_alone(server, run):
    server.add(*[Reply(ToolCall("Read", {"file_path": "."}, "toolu_1")), Reply("Empty.")] * 2)
    lines = run("hi", "--read", ".", "--events").stdout.splitlines()
    start, result = (event for event in map(json.loads, lines) if "tool_use_id" in event)
    assert start == {"type": "tool_start", "tool_use_id": "toolu_1"}
    assert (result["type"], result["is_error"]) == ("tool_result", False)

    done = run("hi", "--read", ".", "--json")
    assert json.loads(done.stdout)["content"] == [{"type": "text", "text": "Empty."}]
    assert done.stderr.splitlines() == ['tool call: Read {"file_path": "."}', "tool result: 1 line"]


@pytest.mark.slow
@pytest.mark.parametrize(("status", "code"), [(400, 1), (401, 3), (403, 3), (429, 4), (503, 6)])
def test_a_status_is_one_sentence_and_an_exit_code(server, run, status, code):
    server.add(Status(status, f"Not with {KEY}\n\x1b[2J"))
    done = run("hi", "--max-retries", "0")
    assert (done.returncode, done.stdout) == (code, "")
    assert str(status) in done.stderr and KEY not in done.stderr
    assert done.stderr.removesuffix("\n").isprintable()


@pytest.mark.slow
def test_a_refused_connection_is_a_network_failure(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        done = run("hi", "--max-retries", "0", "--base-url", url)
    assert done.returncode == 5 and url in done.stderr


@pytest.mark.slow
def test_a_timeout_names_its_option(server, run):
    server.add(Stall(before_headers=True), Reply("late"))
    done = run("hi", "--timeout", "0.2", "--max-retries", "0")
    assert done.returncode == 5 and "--timeout" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "no prompt"),
        (("hi", "--bogus"), "--bogus"),
        (("hi", "--max-tokens", "0"), "--max-tokens"),
        (("hi", "--json", "--events"), "cannot be used together"),
        (("hi", "--conversation", ""), "empty path"),
    ],
)
def test_wrong_usage_sends_nothing(server, run, arguments, cause):
    done = run(*arguments)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert cause in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.slow
def test_ctrl_c_keeps_what_arrived(server, start):
    server.add(Stall(after="one"), Reply("one two", delta_size=3))
    process = start("hi")
    assert process.stdout.read(3) == b"one"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PATIENCE) == (b"\n", b"")
    assert process.returncode == -signal.SIGINT


def test_ctrl_c_in_a_run_saves_the_shown_text_once(server, start, tmp_path):
    server.add(Reply(ToolCall("Read", {"file_path": "."})))
    server.add(Stall(after="one"), Reply("one two", delta_size=3))
    process = start("hi", "--read", ".", "--conversation", "saved.json")
    assert process.stdout.read(3) == b"one"
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=PATIENCE)
    turns = json.loads((tmp_path / "saved.json").read_text())["messages"]
    assert turns[3:] == [{"role": "assistant", "content": [{"type": "text", "text": "one"}]}]


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly_and_hangs_up(server, start):
    server.add(Reply("word " * 100_000, delay=0.01))
    process = start("hi")
    process.stdout.read(4)
    process.stdout.close()
    assert (process.wait(PATIENCE), process.stderr.read()) == (141, b"")
    eventually(lambda: server.open_connections == 0)


@pytest.mark.slow
def test_a_pipe_loads_nothing_for_terminals(server, run):
    server.add(Reply("ok"))
    imports = run("hi", PYTHONPROFILEIMPORTTIME="1").stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"rich", "prompt_toolkit", "pygments", "markdown_it", "asyncio", "pathspec"}


@pytest.mark.slow
def test_version(run):
    assert run("--version").stdout == f"rillet {rillet.__version__}\n"


def test_the_reference_lists_exactly_the_options(run):
    reference = (Path(__file__).parents[2] / "docs/command.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| (?:`-\w`, )?`(--[\w-]+)", reference, re.MULTILINE)
    offered = re.findall(r"^  (?:-\w, )?(--[\w-]+)", run("--help").stdout, re.MULTILINE)
    assert [*listed, "--help"] == offered


def test_sources_are_listed_under_the_answer(server, run):
    web = {"type": "web_search_result_location", "url": "http://a/b", "title": "Mill\x1b[2J"}
    page = {"type": "page_location", "document_index": 0, "cited_text": "Open\ndaily."}
    page |= {"start_page_number": 2, "end_page_number": 3}
    cited = [("Yes", [web]), (", daily.", [page, web])]
    server.add(Reply(*({"type": "text", "text": text, "citations": by} for text, by in cited)))
    done = run("hi")
    assert done.stdout == "Yes, daily.\n"
    assert done.stderr == 'Sources:\n[1] Mill - http://a/b\n[2] Document 1, page 2: "Open daily."\n'
