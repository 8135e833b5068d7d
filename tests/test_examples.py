"""Each example, and the Python in the README and the docs, run against the fake server."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from support.shells import eventually
from support.wire import STORY

from rillet.testing import Cut, FakeServer, Reply, Stall, Status, ToolCall

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pointed_at(server):
    return os.environ | {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy-key"}


def python(server, folder, *arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=pointed_at(server), cwd=folder, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@pytest.mark.parametrize("name", ["typewriter.py", "paused_stream.py"])
def test_an_example_prints_the_whole_answer(server, tmp_path, name):
    server.add(Reply("Once upon a time."))
    assert python(server, tmp_path, EXAMPLES / name, "A story") == "Once upon a time.\n"


def test_the_file_agent(server, tmp_path):
    (tmp_path / "notes.txt").touch()
    server.add(Reply(ToolCall("list_files")), Reply("Just notes."))
    assert python(server, tmp_path, EXAMPLES / "file_agent.py", "What is here?") == "Just notes.\n"
    assert server.requests[1].body["messages"][2]["content"][0]["content"] == '["notes.txt"]'


def test_the_test_of_an_agent(server, tmp_path):
    arguments = "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES / "test_file_agent.py"
    assert "2 passed" in python(server, tmp_path, *arguments)


@pytest.fixture
def browser(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "web_route:app"]
        command += ["--fd", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=pointed_at(server), pass_fds=[listener.fileno()]) as web,
            httpx2.Client(base_url=url, timeout=60) as http,
        ):
            yield http
            web.kill()


def test_the_web_route(server, browser):
    server.add(Cut(after="hills"), Reply(STORY), Status(401), Stall(after="hills"), Reply(STORY))
    assert "EventSource" in browser.get("/").text
    pieces = re.findall("data: (.*)", browser.get("/ask?q=story").text)
    assert "".join(map(json.loads, pieces)) == STORY
    assert browser.get("/ask?q=story").text.startswith("event: failed")

    with browser.stream("GET", "/ask?q=story") as response:
        lines = response.iter_lines()
        assert STORY[:8] in next(lines)
        assert server.open_connections == 1
    eventually(lambda: not server.open_connections)


def obliging_model(request):
    """Calls the first tool that it is offered, once, and then tells a story."""
    tools, messages = request.body.get("tools"), request.body.get("messages", [])
    if tools and len(messages) == 1:
        required = tools[0]["input_schema"].get("required", [])
        return Reply(ToolCall(tools[0]["name"], dict.fromkeys(required, "Oslo")))
    return Reply(STORY)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_python_of_a_page(page, tmp_path):
    program = tmp_path / "page.py"
    program.write_text("\n".join(PYTHON_BLOCK.findall(page.read_text())))
    with FakeServer(respond=obliging_model) as server:
        python(server, tmp_path, program)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
