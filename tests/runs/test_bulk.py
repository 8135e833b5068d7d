"""examples/bulk.py"""

import json
import signal
from collections import Counter

import pytest
from support.programs import Example
from support.shells import eventually

from rillet.testing import FakeServer, Reply, Stall, Status

FILES = "prompts.jsonl", "answers.jsonl"


class Model:
    """It words each answer anew, and does as `troubles` says for a prompt."""

    def __init__(self):
        self.asked, self.troubles = Counter(), {}

    def __call__(self, request):
        prompt = request.body["messages"][0]["content"]
        self.asked[prompt] += 1
        text = f"{prompt} #{self.asked[prompt]}"
        return self.troubles.get(prompt) or Reply(json.dumps({"text": text, "confidence": "low"}))


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def bulk(model, tmp_path):
    with FakeServer(respond=model) as server, Example("bulk.py", server, tmp_path) as example:
        example.server = server
        yield example


def save(folder, *prompts):
    lines = (json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    (folder / "prompts.jsonl").write_text("".join(lines))


def rows(folder):
    return [json.loads(line) for line in (folder / "answers.jsonl").read_bytes().splitlines()]


def texts(folder):
    return [row["answer"]["text"] if "answer" in row else None for row in rows(folder)]


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_after_a_kill_no_finished_answer_is_paid_for_again(bulk, model, tmp_path, number):
    save(tmp_path, *"abcdefgh")
    (tmp_path / "answers.jsonl").write_text("the old output")
    model.troubles = dict.fromkeys("cf", (Stall(before_headers=True), Reply("Never sent.")))
    first = bulk.start(*FILES, "--jobs", "2")
    eventually(lambda: model.asked["c"] and model.asked["f"])
    first.send_signal(number)
    assert "Traceback" not in first.communicate()[1]
    assert (tmp_path / "answers.jsonl").read_text() == "the old output"

    model.troubles = {}
    save(tmp_path, *"hgfedca", "b, edited", "a")
    done = bulk.run(*FILES)
    assert (done.returncode, "8/8" in done.stderr) == (0, True)
    assert texts(tmp_path) == [
        *("h #1", "g #1", "f #2", "e #1", "d #1", "c #2", "a #1", "b, edited #1", "a #1")
    ]
    assert model.asked.total() == 11


@pytest.mark.parametrize("encoding", ["utf-8-sig", pytest.param("utf-16", marks=pytest.mark.slow)])
def test_a_file_as_a_user_saves_it(bulk, model, tmp_path, encoding):
    lines = [
        '{"prompt": "é\u2028川", "id": 12345678901234567890123, "price": 19.90}',
        "  ",
        '{"prompt": "cut off',
        '["no object"]',
        '{"question": "?"}',
        '{"prompt": " "}',
        '{"prompt": "x", "deep": ' + "[" * 100_000,
        '\ufeff{"prompt": "from a second file"}',
    ]
    (tmp_path / "prompts.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    done = bulk.run(*FILES)
    assert (done.returncode, "5 of 7 lines" in done.stderr) == (1, True)
    assert texts(tmp_path) == ["é\u2028川 #1", *[None] * 5, "from a second file #1"]
    assert [row["line"] for row in rows(tmp_path) if "error" in row] == [3, 4, 5, 6, 7]
    assert lines[0].encode() in (tmp_path / "answers.jsonl").read_bytes()


def test_what_failed_is_asked_again_only_if_it_was_not_paid_for(bulk, model, tmp_path):
    save(tmp_path, "good", "refused", "long")
    model.troubles = {"refused": Status(400), "long": Reply("{", stop_reason="max_tokens")}
    assert bulk.run(*FILES).returncode == 1
    model.troubles = {}
    assert bulk.run(*FILES, "--max-tokens", "2000").returncode == 1
    assert texts(tmp_path) == ["good #1", "refused #2", None]
    assert bulk.run(*FILES, "--max-tokens", "2000", "--redo").returncode == 0
    assert texts(tmp_path) == ["good #1", "refused #2", "long #2"]
    assert [request.body["max_tokens"] for request in bulk.server.requests[3:]] == [2000, 2000]


@pytest.mark.slow
def test_what_stops_it(bulk, model, tmp_path):
    save(tmp_path, *"abc")
    before = (tmp_path / "prompts.jsonl").read_bytes()
    assert "not the input" in bulk.run("prompts.jsonl", "./prompts.jsonl").stderr
    assert "No such file" in bulk.run("missing.jsonl", "answers.jsonl").stderr
    assert "no folder" in bulk.run("prompts.jsonl", "missing/answers.jsonl").stderr
    model.troubles = {"a": Status(401)}
    assert "Check the API key" in bulk.run(*FILES, "--jobs", "1").stderr
    assert (model.asked, (tmp_path / "prompts.jsonl").read_bytes()) == ({"a": 1}, before)
    assert not (tmp_path / "answers.jsonl").exists()

    (tmp_path / "prompts.jsonl").write_bytes('{"prompt": "b", "name": "é"}'.encode("latin-1"))
    assert "Line 1 is left out: 'utf-8'" in bulk.run(*FILES).stderr
