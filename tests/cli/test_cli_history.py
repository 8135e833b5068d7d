"""The stored conversations: `-c`, `--resume` and `rillet history`.

`run` and `start` share the test's own session, and so are one terminal. Each `on_terminal` is
another.
"""

import json
import os
import shlex
import shutil
import signal
import stat
import threading
import time
from pathlib import Path

import pytest
from cli_harness import COMMAND, PATIENCE, Stepped, last_sent, texts

from rillet._cli import storage
from rillet._cli.errors import CommandError
from rillet.testing import FakeServer, Reply, Status

RELEASED = Path(__file__).parents[1] / "released"
RILLET = shlex.join(COMMAND)
slow = pytest.mark.slow


@pytest.fixture
def server():
    """Past its script, it answers "one" with "ONE"."""

    def respond(request):
        fake.before_answer()
        return Reply(texts(request.body["messages"])[-1].upper())

    with FakeServer(respond=respond) as fake:
        fake.before_answer = lambda: None
        yield fake


@pytest.fixture
def root(home):
    return home / "data/rillet"


def body(*said):
    roles = ["user", "assistant"] * len(said)
    return {
        "messages": [{"role": r, "content": text} for r, text in zip(roles, said, strict=False)]
    }


def put(root, id, content, age=0):
    path = root / "conversations" / f"{id}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    os.utime(path, (time.time() - age,) * 2)
    return path


def stored(root):
    """What is said in each file of the folder, so a draft or a broken file fails the test."""
    paths = (root / "conversations").iterdir()
    return sorted(texts(json.loads(path.read_bytes())["messages"]) for path in paths)


def all_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def rows(done):
    assert done.returncode == 0
    return [line.split("\t") for line in done.stdout.splitlines()]


def script(*lines):
    """For `shell=`. The last line keeps bash from becoming the command before it."""
    return "\n".join(lines).replace("rillet", RILLET) + "\nexit $?"


def in_terminal(root, monkeypatch, name):
    monkeypatch.setattr(storage, "_this_terminal", lambda: name)
    return storage.History(root)


def test_each_terminal_goes_on_from_its_own_answer(server, on_terminal, root):
    lines = "rillet one -m mine", "echo ready; read", "(echo $(rillet -c two | cat))"
    first = on_terminal(shell=script(*lines))
    first.expect("ready")
    assert on_terminal("other").finish() == 0
    first.type("\n")
    assert first.finish() == 0
    assert (last_sent(server), server.requests[-1].body["model"]) == (["one", "ONE", "two"], "mine")
    assert stored(root) == [["one", "ONE", "two", "TWO"], ["other", "OTHER"]]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in root.parent.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(
    "unstored",
    [
        "rillet private > out.txt",
        pytest.param("x=$(rillet private </dev/null 2>&1)", marks=slow),
        pytest.param("rillet private --json --no-stream | cat", marks=slow),
        pytest.param("echo private | rillet chat | cat", marks=slow),
        pytest.param("rillet private --conversation c.json | cat", marks=slow),
        pytest.param("rillet private --no-history", marks=slow),
        pytest.param("RILLET_NO_HISTORY=1 rillet -c private", marks=slow),
    ],
)
def test_c_sends_nothing_after_an_answer_that_was_not_stored(server, on_terminal, home, unstored):
    terminal = on_terminal(shell=script("rillet old", unstored, "rillet -c shorter"))
    assert (terminal.finish(), len(server.requests)) == (2, 2)
    assert "last answer was not stored" in terminal.text
    assert b"private" not in all_bytes(home).lower()


@slow
def test_a_script_stores_only_with_c_and_never_goes_on_from_elsewhere(server, run, home, root):
    def job(*lines):
        return run(shell="setsid -w bash -c " + shlex.quote(script(*lines)))

    assert job("rillet unseen", "rillet -c shorter").returncode == 2
    assert (all_bytes(home), len(server.requests)) == (b"", 1)
    assert "no earlier conversation" in job("rillet -c one", "rillet -c two").stderr
    done = job("rillet -c three")
    assert done.returncode == 2 and "has had no answer" in done.stderr
    assert (stored(root), len(server.requests)) == ([["one", "ONE", "two", "TWO"]], 3)


@slow
def test_a_script_that_outlives_its_sessions_leader_is_still_one_terminal(server, run):
    lines = "sleep 0.5", "rillet -c one", "x=$(rillet -c two | cat)", "rillet -c three"
    orphan = f"bash -c {shlex.quote(script(*lines))} &"
    run(shell=f"setsid -w bash -c {shlex.quote(orphan)}")
    assert last_sent(server) == ["one", "ONE", "two", "TWO", "three"]


def test_a_process_id_that_is_used_again_is_another_terminal(monkeypatch):
    before, real = storage._this_terminal(), storage._parent_and_start
    assert storage._this_terminal() == before
    monkeypatch.setattr(storage, "_parent_and_start", lambda pid: (real(pid)[0], "later"))
    assert storage._this_terminal() != before


def test_without_proc_ps_tells_the_parent_and_the_start(monkeypatch):
    if not os.path.exists("/bin/ps"):
        pytest.skip("there is no /bin/ps")
    monkeypatch.setattr(storage.sys, "platform", "darwin")
    parent, start = storage._parent_and_start(os.getpid())
    assert parent == os.getppid() and ":" in start
    with pytest.raises(ProcessLookupError):
        storage._parent_and_start(2**22 + 1)


@slow
def test_a_question_that_failed_changes_nothing_but_a_refusal_does(server, run):
    run("-c", "one")
    server.add(Status(400))
    assert run("failed").returncode == 1
    run("-c", "two")
    assert last_sent(server) == ["one", "ONE", "two"]
    server.add(Reply(stop_reason="refusal"))
    run("refused")
    assert run("-c", "why?").returncode == 2


@pytest.mark.parametrize("flags", [["-c"], pytest.param(["--conversation", "c.json"], marks=slow)])
def test_four_runs_at_once_lose_no_turn(server, run, start, root, tmp_path, flags):
    run("one", *flags)
    server.before_answer = threading.Barrier(4, timeout=PATIENCE).wait
    said = [run.communicate()[1] for run in [start(word, *flags) for word in "abcd"]]
    files = tmp_path.iterdir() if "c.json" in flags else (root / "conversations").iterdir()
    found = sorted(texts(json.loads(path.read_bytes())["messages"]) for path in files)
    assert found == [["one", "ONE", word, word.upper()] for word in "abcd"]
    assert sum(b"changed" in stderr for stderr in said) == 3


@slow
@pytest.mark.parametrize("step", ["fsync", "link", "replace", "symlink"])
def test_a_run_that_is_killed_as_it_saves_leaves_only_whole_files(run, root, tmp_path, step):
    run("-c", "one")
    (tmp_path / "sitecustomize.py").write_text(
        f"import os; os.{step} = lambda *_, **__: os.kill(os.getpid(), 9)"
    )
    killed = run("-c", "two", PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    assert killed.returncode == -signal.SIGKILL
    old, new = ["one", "ONE"], ["one", "ONE", "two", "TWO"]
    assert stored(root) == {"replace": [old, new], "symlink": [new]}.get(step, [old])


def test_where_a_draft_needs_a_name_the_next_save_removes_it(root, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    put(root, "0" * 8, "half").rename(root / "conversations/.left.draft")
    storage.History(root).save(body("one"))
    assert stored(root) == [["one"]]


@slow
def test_c_does_not_skip_an_answer_that_was_killed_midway(server, on_terminal):
    server.add(Reply("Old"))
    Stepped(server, "Begun", "never")
    lines = "rillet old", "rillet new --plain & read; kill -9 $!; wait", "rillet -c shorter"
    terminal = on_terminal(shell=script(*lines))
    terminal.expect("Begun")
    terminal.type("\n")
    assert (terminal.finish(), len(server.requests)) == (2, 2)


def test_what_another_terminal_adds_is_neither_sent_nor_replaced(root, monkeypatch):
    first = in_terminal(root, monkeypatch, "first")
    first.save(body("one", "ONE"))
    second = in_terminal(root, monkeypatch, "second")
    second.load(first.id)
    second.save(body("one", "ONE", "theirs", "THEIRS"))
    again = in_terminal(root, monkeypatch, "first")
    assert again.load_last() == body("one", "ONE")
    again.save(body("one", "ONE", "mine", "MINE"))
    assert [said[2] for said in stored(root)] == ["mine", "theirs"]

    second.load(again.id)
    second.save(body("one", "ONE", "mine", "Retried"))
    with pytest.raises(CommandError, match=f"changed since.*--resume {again.id}"):
        again.load_last()


def test_the_200_that_were_used_last_are_kept(root):
    for number in range(200):
        put(root, f"{number:08x}", body(f"question {number}"), age=1000 - number)
    (mine := root / "conversations/mine.json").write_text("{}")
    os.utime(mine, (0, 0))
    oldest, new = storage.History(root), storage.History(root)
    oldest.save(oldest.load("00000000"))
    new.save(body("new"))
    kept = set(new.by_last_use())
    assert kept == {new.id, *(f"{number:08x}" for number in range(200) if number != 1)}
    assert mine.exists()


def test_busy_scripts_cost_no_terminal_its_conversation(root, monkeypatch):
    (mine := in_terminal(root, monkeypatch, "mine")).save(body("one"))
    for job in range(250):
        in_terminal(root, monkeypatch, job).mark_unstored()
    assert mine.load_last() == body("one")
    assert len(list((root / "terminals").iterdir())) == 201


def released_file(root, name="conversation"):
    root.mkdir(parents=True)
    return Path(shutil.copy(RELEASED / f"{name}.json", root / "last-conversation.json"))


@pytest.mark.parametrize("name", ["conversation", "conversation-with-stale-thinking"])
def test_the_released_file_is_taken_in_once_and_whole(root, name):
    before, listed = released_file(root, name).read_bytes(), []
    together = threading.Barrier(8)

    def take_in():
        history = storage.History(root)
        together.wait()
        listed.append(list(history.by_last_use()))

    racers = [threading.Thread(target=take_in) for _ in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    [file] = (root / "conversations").iterdir()
    assert listed == [[file.stem]] * 8
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (before, 0o600)


def test_after_an_upgrade_c_says_what_it_goes_on_from_and_only_once(server, run, on_terminal, root):
    file = released_file(root, "conversation-with-stale-thinking")
    before = json.loads(file.read_bytes())
    assert "which an earlier release of rillet stored" in run("-c", "why?").stderr
    after = json.loads(file.read_bytes())
    assert after | {"messages": after["messages"][:-2]} == before
    assert stored(root) == [[*last_sent(server), "WHY?"]]
    assert (on_terminal("-c", "and?").finish(), len(server.requests)) == (2, 1)


@slow
def test_after_an_upgrade_an_unstored_answer_still_stops_c(server, run, root):
    released_file(root)
    run("private")
    assert (run("-c", "shorter").returncode, len(server.requests)) == (2, 1)


@slow
def test_the_released_file_can_still_be_named(run, on_terminal, root):
    file = released_file(root, "conversation-with-stale-thinking")
    run("one", "--conversation", file)
    for word in ("two", "three"):
        assert on_terminal(word, "--conversation", file).finish() == 0
    run("four", "--conversation", file)
    [said] = stored(root)
    assert said[::2] == ["Name a river", "How long?", "one", "two", "three", "four"]


@slow
def test_a_named_file_has_one_copy_which_c_goes_on_from(on_terminal, root, tmp_path):
    named = [f"rillet {word} --conversation c.json" for word in ("one", "two", "four")]
    assert on_terminal(shell=script(*named[:2], "rillet -c three", named[2])).finish() == 0
    assert [said[::2] for said in stored(root)] == [["one", "two", "four"], ["one", "two", "three"]]
    assert "three" not in (tmp_path / "c.json").read_text()


@slow
def test_clear_begins_another_stored_conversation(chat, root):
    terminal = chat("one")
    for line, awaited in [("two", "TWO"), ("/clear", "new conversation"), ("three", "THREE")]:
        terminal.type(line + "\r")
        terminal.prompt_after(awaited)
    assert stored(root) == [["one", "ONE", "two", "TWO"], ["three", "THREE"]]


def test_list_search_show_resume_and_delete(server, run, root, home):
    put(root, "aaaaaaaa", body("Name a\nriver", "The Straße."), age=3 * 86400)
    put(root, "bbbbbbbb", body("Name a hill", "Ben Nevis."), age=2.5 * 3600)
    river, hill = ["aaaaaaaa", "3 d ago", "Name a river"], ["bbbbbbbb", "2 h ago", "Name a hill"]
    assert rows(run("history")) == [hill, river]
    assert rows(run("history", "search", "STRASSE", "name")) == [river]
    assert run("history", "show", "aaaaaaaa").stdout == "> Name a\n> river\n\nThe Straße.\n"
    run("--resume", "aaaaaaaa", "one")
    run("-c", "two")
    assert last_sent(server) == ["Name a\nriver", "The Straße.", "one", "ONE", "two"]
    assert run("history", "delete", "aaaaaaaa").returncode == 0
    assert "has been deleted" in run("-c", "three").stderr
    assert stored(root) == [["Name a hill", "Ben Nevis."]] and b"river" not in all_bytes(home)


@slow
def test_the_released_conversation_is_shown_whole_and_deleted_whole(run, root, home):
    before = json.loads(released_file(root).read_bytes())
    [[id, _, question]] = rows(run("history"))
    assert question == "When is the mill open?"
    assert json.loads(run("history", "show", id, "--json").stdout) == before
    assert run("history", "show", id).stdout == (
        f"> {question}\n\nReading.\n\nOn weekdays.\n\n> And this?\n\nA black dot. 一个点\n"
    )
    run("history", "delete", "--all")
    assert (rows(run("history")), all_bytes(home)) == ([], b"")
    assert not (root / "last-conversation.json").is_symlink()


@slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--resume", "", "hi"], "no conversation"),
        (["--resume", "../outside", "hi"], "no conversation"),
        (["--resume", "aaaaaaaa", "-c", "hi"], "cannot be used together"),
        (["history", "delete", "aaaaaaaa", "../outside"], "no conversation"),
        (["history", "delete"], "--all"),
        (["history", "of", "Rome"], "quote it"),
    ],
)
def test_wrong_usage_sends_and_deletes_nothing(server, run, root, arguments, cause):
    inside = put(root, "aaaaaaaa", body("one"))
    outside = shutil.copy(inside, root / "outside.json")
    done = run(*arguments)
    assert (done.returncode, server.requests) == (2, []) and cause in done.stderr
    assert inside.exists() and outside.exists()


def test_a_damaged_file_hides_no_other(run, root):
    odd = {"messages": [{"role": ["user"], "content": [1, {"type": []}, {"type": "text"}]}]}
    damaged = ["", '{"messages": [', "[" * 100_000, "\0\0", '{"messages": 1}', '{"a": 1}']
    for number, content in enumerate([*damaged, odd, {}]):
        put(root, f"{number:08}", content)
    os.mkfifo(root / "conversations/ffffffff.json")
    put(root, "aaaaaaaa", body("Sound"), age=60)
    done = run("history")
    assert (len(rows(done)), rows(done)[-1][2]) == (9, "Sound")
    assert done.stderr.count("\n") == len(damaged)


@slow
def test_stored_text_stays_text_on_a_terminal(on_terminal, root):
    evil = "\x1b]0;title\x07\x1b[31mplain\x9b2J\r\u202e\ud800"
    put(root, "aaaaaaaa", body(evil + "\nffffffff forged", evil))
    show = "rillet history show aaaaaaaa"
    terminal = on_terminal(
        shell=script("rillet history", show, f"{show} --plain", f"{show} --json")
    )
    assert terminal.finish() == 0
    assert terminal.lines[0].split()[:3] == ["aaaaaaaa", "just", "now"]
    assert terminal.text.count("plain") == 7 and "\nffffffff" not in terminal.text
    for raw in (b"\x1b]0", b"\x1b[31m", "\x9b".encode(), "\u202e".encode()):
        assert raw not in terminal.raw


@slow
def test_an_unwritable_data_folder_is_only_a_warning(on_terminal, run, home):
    (unusable := home / "file").touch()
    terminal = on_terminal("hi", columns=300, XDG_DATA_HOME=str(unusable))
    assert terminal.finish() == 0
    assert terminal.lines[0] == "HI" and "cannot be saved for -c" in terminal.text
    done = run("hi", XDG_DATA_HOME=str(unusable))
    assert (done.returncode, done.stdout, done.stderr) == (0, "HI\n", "")


@slow
def test_a_pipeline_needs_no_home(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pwd; pwd.getpwuid = {}.__getitem__")
    path = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    done = run("hi", shell="env -u HOME -u XDG_DATA_HOME {}", PYTHONPATH=path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "HI\n", "")


def test_a_clock_that_was_set_back_costs_no_new_conversation(root, monkeypatch):
    monkeypatch.setattr(storage, "MOST_KEPT", 3)
    for number in range(3):
        put(root, f"0000000{number}", body(f"old {number}"), age=-3600 - number)
    for question in ("one", "two"):
        in_terminal(root, monkeypatch, question).save(body(question))
    assert stored(root) == [["old 2"], ["one"], ["two"]]


def test_a_marker_that_could_not_be_written_is_not_trusted_later(root, monkeypatch):
    in_terminal(root, monkeypatch, "a").save(body("one", "ONE"))

    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "write_text", refuse)
        storage.History(root).mark_unstored()
    with pytest.raises(CommandError, match="was not stored"):
        storage.History(root).load_last()
