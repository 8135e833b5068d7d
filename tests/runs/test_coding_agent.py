"""examples/coding_agent.py"""

import json
import shlex
import signal
import sys
from pathlib import Path

import pytest
from support.journals import results_in
from support.programs import Example, wait_for_line
from support.shells import eventually

import rillet
from rillet.testing import Cut, Reply, Stall, Status, ToolCall

REPORT = {"summary": "Mended add.", "files_changed": ["sums.py"], "done": True}
DONE = Reply(json.dumps(REPORT))
MEND = ToolCall("edit_file", {"path": "sums.py", "old": "a - b", "new": "a + b"})
CREATE = ToolCall("edit_file", {"path": "new/junk.py", "old": "", "new": "junk"})


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "sums.py").write_text("def add(a, b):\n    return a - b\n")
    return folder


@pytest.fixture
def agent(server, folder, tmp_path):
    home = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data")}
    with Example("coding_agent.py", server, folder, **home) as example:
        yield example


def python(program):
    return shlex.join([sys.executable, "-Bc", program])


def sent(server):
    return server.requests[-1].body["messages"]


def tasks(server):
    return [turn["content"] for turn in sent(server) if isinstance(turn["content"], str)]


def assert_reported(done):
    assert (done.returncode, json.loads(done.stdout or "null")) == (0, REPORT), done.stderr


def test_a_task_and_the_next(agent, server, folder):
    mcp_server = shlex.join(
        [sys.executable, str(Path(__file__).parents[1] / "tools/mcp_server.py")]
    )
    check = "--check", python("import sums; assert sums.add(1, 2) == 3")
    (folder / "sums.py").chmod(0o750)
    server.add(
        Reply(
            ToolCall("read_file", {"path": "sums.py", "first_line": 2}),
            ToolCall("read_file", {"path": "sums.py", "first_line": 0}),
            ToolCall("read_file", {"path": "../outside"}),
            ToolCall("mcp_echo"),
            CREATE,
        ),
        Cut(after="a +"),
        Reply(MEND, ToolCall("run_check")),
        DONE,
    )
    more = "--mcp", mcp_server, "--trace", "spans.jsonl"
    done = agent.run(*check, *more, "Mend add", typed="y\nn\ny\ny\n")
    assert_reported(done)
    assert sorted(file.name for file in folder.iterdir()) == ["spans.jsonl", "sums.py"]
    assert (folder / "sums.py").stat().st_mode & 0o777 == 0o750
    assert done.stderr.endswith("out or more\n")
    assert done.stderr.count("read_file: ok") == done.stderr.count("Trying again") == 1
    first, second = (turn["content"] for turn in sent(server)[2::2])
    assert ["is_error" in result for result in first] == [False, True, True, False, True]
    assert first[0]["content"] == "    return a - b\n"
    assert json.loads(second[1]["content"])["exit_status"] == 0
    spans = (folder / "spans.jsonl").read_text().splitlines()
    assert {"invoke_agent", "execute_tool mcp_echo"} <= {json.loads(s)["name"] for s in spans}

    server.add(Reply("{", stop_reason="max_tokens"))
    done = agent.run("Now add subtract")
    assert (done.returncode, len(sent(server))) == (1, 7)
    assert "Mended add." in json.dumps(sent(server))
    assert "Raise max_tokens" in done.stderr


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGKILL,
        *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGINT, signal.SIGTERM)),
    ],
    ids=lambda number: number.name,
)
def test_it_goes_on_after_a_signal_in_a_question_and_in_an_answer(agent, server, folder, number):
    server.add(Reply(MEND, CREATE), Stall(after="Mended"), DONE)
    first = agent.start("Mend add")
    print("y", file=first.stdin, flush=True)
    wait_for_line(first.stderr, "junk.py")
    first.send_signal(number)
    assert first.wait(30) == -number
    assert "a - b" in (folder / "sums.py").read_text()

    second = agent.start("Mend add")
    print("n", file=second.stdin, flush=True)
    eventually(lambda: len(server.requests) == 2)
    second.send_signal(number)
    assert second.stderr.read().count("Allow") == 1

    assert_reported(agent.run())
    assert (tasks(server), len(server.requests)) == (["Mend add"], 3)
    assert results_in(sent(server)) == ["Saved.", "The call was refused. The user said no."]
    assert "a + b" in (folder / "sums.py").read_text()


@pytest.mark.slow
def test_a_command_that_was_killed_is_not_run_again(agent, server, folder):
    kill = "import os; open('ran', 'a').write('once'); os.kill(os.getppid(), 9)"
    arguments = "Check it", "--yes", "--check", python(kill)
    server.add(Reply(ToolCall("run_check")), DONE)
    assert agent.run(*arguments).returncode == -9
    assert_reported(agent.run(*arguments))
    assert (folder / "ran").read_text() == "once"
    assert "may or may not" in results_in(sent(server))[0]


@pytest.mark.slow
def test_what_it_remembers(agent, server, folder, tmp_path):
    assert "Give a task" in agent.run().stderr
    server.add(Reply(MEND), Status(400), DONE, DONE, DONE)
    assert "Nobody answered" in agent.run("One").stderr
    assert "left unfinished" in agent.run("Two", "--yes").stderr
    assert "a - b" in (folder / "sums.py").read_text()
    assert_reported(agent.run("Three"))
    assert_reported(agent.run("Three"))
    assert tasks(server) == ["One", "Two", "Three", "Three"]
    assert "was not run" in results_in(sent(server))[0]
    assert_reported(agent.run("Apart", "--session", "other"))
    assert tasks(server) == ["Apart"]
    (journal,) = tmp_path.rglob("runs.db")
    assert len(server.client(journal=rillet.Journal(journal)).runs.list()) == 3


def test_its_tools_cannot_reach_the_journal(agent, server, folder, tmp_path):
    journal = tmp_path / "runs.db"
    (folder / "link").symlink_to(journal)
    paths = [str(journal), "../runs.db-wal", "link"]
    reads = [ToolCall("read_file", {"path": path}) for path in paths]
    edits = [ToolCall("edit_file", {"path": path, "old": "", "new": "x"}) for path in paths]
    server.add(Reply(*reads, *edits, ToolCall("list_files", {"path": ".."})), DONE)
    assert_reported(agent.run("Look around", "--yes", "--journal", journal))
    assert ["outside the folder" in result for result in results_in(sent(server))] == [True] * 7

    (tmp_path / "alias").symlink_to(folder)
    done = agent.run("Look around", "--journal", tmp_path / "alias/state/runs.db")
    assert (done.returncode, "could edit" in done.stderr) == (1, True)
    assert not (folder / "state").exists()
