"""`--record`, `rillet replay` and `rillet models`."""

import json
from codecs import BOM_UTF8

import pytest
from cli_harness import END, KEY, START, delta, frames

from rillet.testing import Cut, FakeServer, Raw, Reply, Status

STREAM = frames(*START, delta("Héllo"), *END)
SENTENCE = "The river runs past an old mill and under two stone bridges before it meets the sea."


@pytest.mark.slow
def test_a_recording_is_the_bytes_as_they_came(server, run, tmp_path):
    server.add(Raw(STREAM))
    run("hi", "--record", "r.sse")
    assert (tmp_path / "r.sse").read_bytes() == STREAM


def test_a_troubled_call_replays_as_it_went(server, run, tmp_path):
    server.add(Status(529, f"Busy, {KEY}", retry_after=0.01), Cut(after="stone"), Reply(SENTENCE))
    run("hi", "--record", "r.sse")
    assert KEY not in (tmp_path / "r.sse").read_text()
    done = run("replay", "r.sse", ANTHROPIC_API_KEY="")
    assert (done.returncode, done.stdout) == (0, SENTENCE + "\n")
    assert done.stderr.count("retry ") == 2 and len(server.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        BOM_UTF8 + STREAM.replace(b"\n", b"\r\n"),
        b"HTTP/2 200\r\ncontent-type: text/event-stream\r\n\r\n" + STREAM,
        STREAM.decode().encode("utf-16"),
    ],
    ids=["by an editor", "by curl -i", "by PowerShell"],
)
def test_a_saved_stream_replays(run, saved):
    done = run("replay", "-", stdin=saved)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Héllo\n", "")


@pytest.mark.slow
def test_replay_lists_notices_and_prints_json(run):
    without_block_start = frames(START[0], delta("Héllo"), *END)
    done = run("replay", "-", "--json", stdin=without_block_start)
    assert json.loads(done.stdout)["content"] == [{"type": "text", "text": "Héllo"}]
    assert done.stderr.startswith("notice (")
    events = run("replay", "-", "--events", stdin=without_block_start).stdout.splitlines()
    assert "notice" in [json.loads(line)["type"] for line in events]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "code", "shown", "cause"),
    [
        (frames(*START, delta("Hé")), 5, "Hé\n", "was cut"),
        (b"<html>Log in</html>", 1, "", "from the recording"),
        (b"\x1f\x8b\x08\0", 2, "", "compressed"),
    ],
    ids=["cut", "foreign", "gzip"],
)
def test_a_broken_recording_says_why(run, saved, code, shown, cause):
    done = run("replay", "-", stdin=saved)
    assert (done.returncode, done.stdout) == (code, shown)
    assert cause in done.stderr


@pytest.mark.slow
def test_models_lists_every_page(run):
    names = [f"model-{number}" for number in range(1100)]
    with FakeServer(models=[*names, "odd\x1b[2J\nname"]) as endpoint:
        listed = run("models", "--base-url", endpoint.url).stdout
        records = run("models", "--json", "--base-url", endpoint.url).stdout
    assert listed.splitlines() == [*names, "odd name"]
    assert json.loads(records.splitlines()[-1])["id"] == "odd\x1b[2J\nname"
