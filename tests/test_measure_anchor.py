import subprocess
import sys
from pathlib import Path

from support.wire import saying, sse

from rillet.testing import Raw, Reply, Status, ToolCall

SCRIPT = Path(__file__).parents[1] / "scripts" / "measure_anchor.py"
LONG = " ".join(f"word{number}" for number in range(100))
# The script cuts the first, and the fake model goes on in the second.
OBEDIENT = [Reply(LONG), Reply(LONG)]


def measure(server, trials, call_trials=0):
    command = [sys.executable, SCRIPT, "fake", "--base-url", server.url, "--trials", str(trials)]
    command += ["--call-trials", str(call_trials)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_counts_who_keeps_to_the_anchor_and_pays_for_no_restart(server):
    server.add(*OBEDIENT, Reply(LONG), Raw(sse(*saying("Something else"))), *OBEDIENT)
    result = measure(server, 3)
    *trials, summary = result.stdout.splitlines()
    assert [line.split()[1] for line in trials] == ["kept", "missed", "kept"]
    assert summary == "fake kept to the anchor in 2 of 3 continuations."
    assert [len(request.body["messages"]) for request in server.requests] == [1, 3] * 3
    assert result.returncode == 0


def test_a_trial_that_does_not_test_the_anchor_is_not_counted(server):
    repetitive, refusal = Reply("ha" * 300, delta_size=400), Reply(stop_reason="refusal")
    server.add(Reply("Short."), repetitive, repetitive, Reply(LONG), refusal)
    server.add(Reply(LONG), Status(529))
    assert measure(server, 4).stdout.splitlines()[4:] == [
        "fake kept to the anchor in 0 of 0 continuations.",
        "Not counted, ended before the cut: 1",
        "Not counted, restarted, as there was no text to go on from: 1",
        "Not counted, refused: 1",
        "Not counted, failed: 1",
    ]


def test_a_bad_key_ends_the_run_with_a_sentence_and_the_count_so_far(server):
    server.add(*OBEDIENT, Status(401))
    result = measure(server, 5)
    assert (result.returncode, len(server.requests)) == (1, 3)
    assert result.stderr.endswith("Check the API key.\n") and "Traceback" not in result.stderr
    assert "1 of 1" in result.stdout


def test_it_counts_who_makes_a_cut_call_again(server):
    turn = Reply("I will write it.", ToolCall("write_file", {"content": LONG}))
    server.add(turn, turn, turn, Raw(sse(*saying("One moment."))))
    *trials, summary = measure(server, 0, call_trials=2).stdout.splitlines()
    assert [line.split()[1] for line in trials] == ["kept", "missed"]
    assert summary == "fake made its calls again in 1 of 2 continuations."
