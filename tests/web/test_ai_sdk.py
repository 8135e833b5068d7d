"""The chat client of npm's `ai` 7 talks to examples/chat. `.ci/run` installs it."""

import json
import subprocess

import pytest
from support import wire
from support.journals import HALF
from support.wire import STORY
from workers import CHAT, HERE, Workers, require

from rillet.testing import Cut, Raw, Reply, Stall, Status, Thinking, ToolCall

pytestmark = pytest.mark.slow

ASK = "await chat.sendMessage({ text: 'Tell me.' })"
POSTCARD = {"to": "Ada", "message": "Greetings from the river."}


@pytest.fixture
def workers(server, tmp_path):
    require((HERE / "node/node_modules/ai").exists(), "npm's ai")
    with Workers(tmp_path, CHAT, "app:app", server) as workers:
        yield workers.start()


@pytest.fixture
def run(workers):
    command = ["node", HERE / "node/chat.js", workers.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as node:

        def run(code):
            print(code, file=node.stdin, flush=True)
            return json.loads(node.stdout.readline())

        yield run
        node.kill()


def parts(chat):
    """Those of the last message, which must be the only answer to the last question."""
    *_, question, answer = chat["messages"]
    assert (question["role"], answer["role"]) == ("user", "assistant")
    kept = (part for part in answer["parts"] if part["type"] != "step-start")
    return [(p["type"], p.get("text", p.get("input", p.get("url"))), p.get("state")) for p in kept]


def test_tools_a_rewind_and_approvals(server, run):
    calls = [ToolCall("send_postcard", POSTCARD, id=id) for id in ("toolu_yes", "toolu_no")]
    server.add(Cut(after="Greet"), Reply(Thinking("Hm."), "Gladly.", *calls), Reply("One is sent."))
    before = [("reasoning", "Hm.", "done"), ("text", "Gladly.", "done")]
    chat = run(ASK)
    assert parts(chat) == [*before, *[("tool-send_postcard", POSTCARD, "approval-requested")] * 2]
    assert "retrying" in chat["statuses"]

    for part, approved in zip(chat["messages"][-1]["parts"][-2:], [True, False], strict=True):
        verdict = json.dumps({"call_id": part["approval"]["id"], "approved": approved})
        chat = run(f"await post('verdict', {verdict}); await chat.resumeStream()")
    assert parts(chat) == [
        *before,
        ("tool-send_postcard", POSTCARD, "output-available"),
        ("tool-send_postcard", POSTCARD, "output-denied"),
        ("text", "One is sent.", "done"),
    ]
    assert (chat["status"], chat["finishReason"]) == ("ready", "stop")

    cited = wire.delta(2, "citations_delta", citation={"url": "https://a.example", "title": None})
    search = [wire.call(0, "srv_1", "web_search", "server_tool_use"), wire.fragment(0, '{"q": 1}')]
    search += [wire.stop(0), wire.start(1, **wire.FOUND), wire.stop(1), wire.start(2), cited]
    ending = [wire.text(2, "Rain."), wire.stop(2), wire.reason(), wire.STOP]
    server.add(Raw(wire.sse(wire.START, *search, *ending)))
    assert parts(run(ASK)) == [
        ("tool-web_search", {"q": 1}, "output-available"),
        ("text", "Rain.", "done"),
        ("source-url", "https://a.example", None),
    ]


def test_a_resume_after_a_deploy_and_after_a_reload(server, workers, run):
    assert run("await chat.resumeStream()")["messages"] == []
    server.add(Stall(after=HALF), Reply(STORY))
    run(f"chat.sendMessage({{ text: 'Tell me.' }}); await shows({HALF!r})")
    workers.terminate()
    chat = run("await until(() => finish)")
    assert (chat["status"], chat["error"]) == ("error", "terminated")  # Node's word for a drop
    workers.start()
    assert parts(run("await chat.resumeStream()")) == [("text", STORY, "done")]
    chat = run("reload(chat.messages.slice(0, 1)); await chat.resumeStream()")
    assert (parts(chat), len(server.requests)) == ([("text", STORY, "done")], 2)


def test_a_failure_and_a_stop(server, run):
    server.add(Raw(wire.sse(*wire.saying(HALF)[:3]), ending="drop"), Status(401), Reply(STORY))
    chat = run(ASK)
    assert (chat["status"], chat["error"]) == ("error", "The answer could not be finished.")
    assert parts(chat) == [("text", HALF, "streaming")]
    assert parts(run("await chat.resumeStream()")) == [("text", STORY, "done")]

    server.add(Stall(after="hardly"), Reply("I have hardly begun.", delta_size=13))
    run("chat.sendMessage({ text: 'More.' }); await shows('hardly')")
    chat = run("await post('stop'); await until(() => chat.status === 'ready')")
    assert (parts(chat)[0][1], chat["statuses"][-1]) == ("I have hardly", "stopped")
