"""What the command leaves behind when it is interrupted, restarts or fails."""

import json
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from subprocess import PIPE

import pytest
from cli_harness import END, PATIENCE, START, delta, environment, fickle_server, frames
from support.wire import ASK

from rillet.testing import Cut, ErrorEvent, FakeServer, Raw, Reply, Stall, Status, ToolCall

# Sends Ctrl-C from within the import of one of rillet's dependencies.
INTERRUPTING_MODULE = "import signal; signal.raise_signal(signal.SIGINT)"


def test_ctrl_c_ends_a_shell_loop_quietly(server, on_terminal):
    server.add(Stall(after="one"), Reply("one two", delta_size=3))
    terminal = on_terminal(shell="for f in a b c; do {} $f; done")
    terminal.expect("one")
    terminal.type("\x03")
    assert terminal.finish() == -signal.SIGINT
    assert (terminal.lines, len(server.requests)) == (["one"], 1)


def test_a_signal_that_does_not_wake_the_read_is_still_acted_on(server, home):
    """A signal that another thread takes stands in for one that comes just before the read."""
    program = """
import signal, sys, threading
from rillet._cli.main import main
def interrupt():
    sys.stdin.buffer.raw.read(1)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
threading.Thread(target=interrupt, daemon=True).start()
main()
"""
    server.add(Stall(after="one"), Reply("one two", delta_size=3))
    command, env = [sys.executable, "-c", program, "-n", "hi"], environment(server, home)
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=env) as process:
        try:
            process.stdout.read(3)
            time.sleep(0.2)  # for the command to block in its next read
            process.communicate(b"x", timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT


def test_ctrl_c_during_start_up_is_quiet(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["rillet"].split(":")
    (tmp_path / "script").write_text(f"from {module} import {function}; {function}()")
    command = [sys.executable, tmp_path / "script", "--version"]
    assert subprocess.check_output(command, timeout=PATIENCE).startswith(b"rillet ")
    (tmp_path / "msgspec.py").write_text(INTERRUPTING_MODULE)
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


@pytest.mark.parametrize("program", [["bin/rillet"], ["-m", "app", "rillet"]])
def test_importing_rillet_changes_no_signal_handler(tmp_path, program):
    source = """
import signal, sys
del sys.argv[1:]
before = list(map(signal.getsignal, signal.valid_signals()))
import rillet, rillet._cli.main, _rillet_launcher
assert list(map(signal.getsignal, signal.valid_signals())) == before
"""
    (tmp_path / "bin").mkdir()
    for name in ("bin/rillet", "app.py"):
        (tmp_path / name).write_text(source)
    subprocess.run([sys.executable, *program], cwd=tmp_path, check=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("shell", "kept"),
    [
        ("{} > out", ""),
        ("{} --hold all | cat > out", ""),
        ("echo before > out; {} >> out", "before\n"),
        pytest.param("(echo before; {}) > out", "before\n", marks=pytest.mark.slow),
        pytest.param("{} --hold all > out", "", marks=pytest.mark.slow),
    ],
)
def test_a_restarted_answer_is_whole(run, tmp_path, shell, kept):
    with fickle_server() as fickle:
        flags = ["--recovery", "restart", "--base-url", fickle.url]
        done = run("hi", *flags, shell=f"set -o pipefail; {shell}")
    assert (done.returncode, (tmp_path / "out").read_text()) == (0, f"{kept}Second try\n")


@pytest.mark.slow
def test_a_restart_keeps_the_earlier_turns_and_the_notes_in_a_file(run, tmp_path):
    answers = iter(
        [
            Reply("Réading.", ToolCall("Read", {"file_path": "out"})),
            (Cut(after="一二"), Reply("一二三", delta_size=1)),
            Reply("Second try"),
        ]
    )
    with FakeServer(respond=lambda _: next(answers)) as fickle:
        flags = ["--recovery", "restart", "--read", ".", "--base-url", fickle.url]
        assert run("hi", *flags, shell="{} > out 2>&1").returncode == 0
    lines = (tmp_path / "out").read_text().split("\n")
    beginnings = [line.split()[0] for line in lines if line]
    assert beginnings == ["Réading.", "tool", "tool", "retry", "answer", "Second"]


@pytest.mark.slow
def test_a_restart_does_not_erase_what_another_program_wrote(run, tmp_path):
    def answers():
        yield Cut(after="First"), Reply("First try", delta_size=1)
        with open(tmp_path / "out", "a") as file:
            file.write(" theirs")
        yield Reply("Second try")

    script = answers()
    with FakeServer(respond=lambda _: next(script)) as fickle:
        done = run("hi", "--recovery", "restart", "--base-url", fickle.url, shell="{} >> out")
    assert (done.returncode, (tmp_path / "out").read_text()) == (1, "First theirs\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_failed_recording_is_one_warning(server, run):
    server.add(Reply("The whole answer.", delta_size=1, delay=0.002))
    done = run("hi", "--record", "/dev/full")
    assert (done.returncode, done.stdout) == (0, "The whole answer.\n")
    assert done.stderr == "The recording in /dev/full is incomplete: no space left on device.\n"


def test_a_recording_can_go_to_stdout(server, run, tmp_path):
    stream = frames(*START, delta("Hello"), *END)
    server.add(Raw(stream))
    assert run("hi", "--record", "-").stdout == stream.decode()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_recording_on_a_terminal_has_no_control_sequences(server, on_terminal):
    server.add(Raw(b": \x1b]0;title\x07\n\n" + frames(*START, delta("Hello"), *END)))
    terminal = on_terminal("hi", "--record", "-", columns=200)
    assert terminal.finish() == 0
    assert "text_delta" in terminal.text and b"\x1b]" not in terminal.raw


def test_a_failure_has_its_usage_and_a_last_event(server, run):
    server.add(ErrorEvent(after="ab"), Reply("abcd", delta_size=2, usage={"input_tokens": 7}))
    done = run("hi", "--events", "--usage", "--max-retries", "0")
    assert done.returncode == 6 and done.stderr.startswith("usage: 7 input")
    last = json.loads(done.stdout.splitlines()[-1])
    assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
    assert last["error"]["message"] in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--read", "."], ["--no-stream"]])
def test_usage_after_a_failure_counts_each_request_once(server, run, flags):
    call = Reply(ToolCall("Read", {"file_path": "."}), usage={"input_tokens": 7})
    server.add(call if "--read" in flags else Status(500, retry_after=0.01), Status(400))
    *_, usage, _ = run("hi", "--usage", *flags).stderr.splitlines()
    assert usage.startswith("usage: 7" if "--read" in flags else "usage: unknown")
    assert usage.endswith("over 2 requests, $0.0000")


@pytest.mark.slow
def test_ctrl_c_has_its_usage_and_a_last_event(server, start):
    server.add(Stall(after="one"), Reply("one two", delta_size=3, usage={"input_tokens": 7}))
    process = start("hi", "--events", "--usage")
    next(line for line in process.stdout if b'"one"' in line)
    process.send_signal(signal.SIGINT)
    assert json.loads(process.stdout.read())["error"]["type"] == "interrupted"
    usage = process.stderr.read()
    assert usage.startswith(b"usage: 7 input") and b"incomplete" in usage


@pytest.mark.slow
def test_usage_at_the_limit_of_rounds_counts_the_last_one_once(run):
    call = Reply(ToolCall("Read", {"file_path": "."}), usage={"input_tokens": 1})
    with FakeServer(respond=lambda _: call) as endless:
        done = run("hi", "--usage", "--read", ".", "--base-url", endless.url)
    assert done.stderr.splitlines()[-2].startswith(f"usage: {len(endless.requests)} input")


def test_usage_says_when_a_cut_hid_some_tokens(server, run):
    server.add(Cut(after="two"), Reply("one two three", delta_size=1))
    done = run("hi", "--usage")
    assert done.returncode == 0 and "over 2 requests (incomplete: " in done.stderr


@pytest.mark.parametrize("flags", [[], ["--no-stream"]])
def test_usage_counts_as_total_usage_does(server, run, flags):
    own = {"input_tokens": 100, "output_tokens": 10}
    iterations = [
        own | {"type": "message"},
        {"type": "compaction", "input_tokens": 20_000, "output_tokens": 300},
        {"type": "advisor_message", "input_tokens": 5000, "output_tokens": 900},
    ]
    server.add(*[Reply("ok", usage=own | {"iterations": iterations})] * 2)
    message = server.client().messages.create(**ASK | {"model": "claude-sonnet-4-6"})
    total, cost = message.total_usage, f"${message.cost:.4f}"
    assert total.input_tokens > 20_000
    expected = f"usage: {total.input_tokens} input, {total.output_tokens} output tokens, {cost}\n"
    assert run("hi", "--usage", *flags).stderr == expected
