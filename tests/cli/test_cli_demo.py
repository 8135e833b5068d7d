"""`rillet demo`, and what it leaves behind."""

import re
import signal
import socket
from pathlib import Path

import pytest


def assert_nothing_is_left(folder):
    """The first worker has its journal's path, which is in `folder`, on its command line."""
    assert (list(folder.iterdir()), workers_in(folder)) == ([], [])


def workers_in(folder):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if bytes(folder / "rillet-demo-") in file.read_bytes():
                found.append(file.parent.name)
        except OSError:  # it has just ended
            continue
    return found


@pytest.mark.slow
def test_it_needs_no_key_no_terminal_and_no_proxy(server, run, tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        done = run("demo", ANTHROPIC_API_KEY="not a key", TMPDIR=str(tmp_path), http_proxy=proxy)
    assert (done.returncode, server.requests) == (0, [])
    for sentence in (
        "Worker 1 is killed halfway through this sentence, and worker 2 goes on",
        "The connection drops in the middle of this sentence, yet no word of it is lost",
    ):
        assert sentence in done.stdout and done.stdout.count(sentence[:14]) == 1
    for shown in ("scripted", "429", 'Read {"file_path": "/pom.xml"}', "fragments", "was dropped"):
        assert shown in done.stderr
    assert re.search(r"kill -9 \d+.*\n.*The run was interrupted", done.stderr)
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, "retry 1"),
        pytest.param(signal.SIGINT, "kill -9", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "was dropped", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "retry 1", marks=pytest.mark.slow),
    ],
)
def test_a_demo_that_is_stopped_leaves_nothing(on_terminal, tmp_path, number, moment):
    terminal = on_terminal("demo", columns=200, TMPDIR=str(tmp_path))
    terminal.expect("retry 1")
    assert len(workers_in(tmp_path)) == 1
    terminal.expect(moment)
    terminal.process.send_signal(number)
    assert terminal.finish() in (-number, 128 + number)
    assert terminal.is_as_found and "Traceback" not in terminal.text
    assert_nothing_is_left(tmp_path)
