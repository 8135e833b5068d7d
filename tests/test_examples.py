"""Each example, and the Python in the README and the docs, run against the fake server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.platforms import PlatformServer
from support.wire import ASK, STORY

from rillet.testing import Reply, ToolCall

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pointed_at(server):
    urls = dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL"], server.url)
    keys = dict.fromkeys(["ANTHROPIC_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"], "dummy-key")
    return os.environ | urls | keys


def finished(server, folder, *arguments, typed=""):
    options = {"env": pointed_at(server), "cwd": folder, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], input=typed, **options)


def python(server, folder, *arguments):
    done = finished(server, folder, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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


def obliging_model(request):
    """Calls the first tool that it is offered, once; then fills in a format, or tells a story."""
    tools, messages = request.body.get("tools"), request.body.get("messages", [])
    if tools and len(messages) == 1:
        required = tools[0]["input_schema"].get("required", [])
        return Reply(ToolCall(tools[0]["name"], dict.fromkeys(required, "Oslo")))
    if output := request.body.get("output_config", {}).get("format"):
        fields = output["schema"]["properties"].items()
        samples = {"string": "Oslo", "integer": 1, "array": []}
        return Reply(json.dumps({name: samples[field["type"]] for name, field in fields}))
    return Reply(STORY)


def program_of(page):
    """A page's Python, with each line at its number in the page."""
    text, program = page.read_text(), ""
    for block in PYTHON_BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_python_of_a_page(page, tmp_path):
    program = tmp_path / "page.py"
    program.write_text(program_of(page))
    with PlatformServer(respond=obliging_model) as server:
        python(server, tmp_path, program)


def test_the_recipe_for_a_key_in_a_header_sends_no_other_key(server, monkeypatch):
    page = (ROOT / "docs/from-the-sdk.md").read_text()
    (recipe,) = [block for block in PYTHON_BLOCK.findall(page) if "default_headers" in block]
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-for-the-gateway")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "not-for-the-gateway")
    names = {}
    exec(re.sub(r'base_url="[^"]*"', f'base_url="{server.url}"', recipe), names)
    server.add(Reply("Hello"))
    with names["client"] as client:
        client.messages.create(**ASK)
    headers = server.requests[0].headers
    assert headers["x-gateway-key"] == "the-gateways-key"
    assert not {"x-api-key", "authorization"} & headers.keys()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_mypy_passes_the_examples_and_the_pages(tmp_path):
    """`tests/types/slips.py` goes with them, as mypy is slow to start."""
    for page in PAGES:
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text(program_of(page))
    checked = [*tmp_path.iterdir(), *EXAMPLES.rglob("*.py"), ROOT / "tests/types/slips.py"]
    options = ["--check-untyped-defs", "--warn-unused-ignores", "--strict-equality"]
    command = [sys.executable, "-m", "mypy", "--config-file=", *options, *checked]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_files_that_a_page_names_exist(page):
    folders = r"_[a-z]+|tests|fuzz|scripts|examples|\.ci"
    named = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/-]+(?:\.py)?", page.read_text())
    roots = ROOT, ROOT / "src/rillet"
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []
