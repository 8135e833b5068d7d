"""Other people's clients, with rillet under them. `.ci/run` installs them.

The Python ones are set up by the examples in docs/transport.md.
"""

import asyncio
import json
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import anthropic
import httpx2
import pydantic
import pytest
from proxy_harness import CALLS, CUTS, KEY, TURN
from support.wire import STORY

import rillet
from rillet.testing import Cut, Reply, Status, ToolCall

NODE = Path(__file__).parent / "node"
PAGE = Path(__file__).parents[2] / "docs/transport.md"


class Weather(pydantic.BaseModel):
    city: str
    days: int


def require(is_installed, name):
    if not is_installed:
        stop = pytest.fail if os.environ.get("RILLET_REQUIRE_CLIENTS") else pytest.skip
        stop(f"{name} is not installed: see tests/proxy/requirements.txt")


@pytest.fixture
def example(server, monkeypatch):
    """Runs the page's example for a package, and gives the names that it defines."""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")

    def run(package):
        require(find_spec(package), package)
        blocks = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
        (block,) = [block for block in blocks if package in block]
        names = {"anthropic": anthropic, "httpx2": httpx2, "rillet": rillet}
        exec(block, names)
        return names

    return run


def ask_langchain(example):
    chat = example("langchain_anthropic")["chat"].bind_tools([Weather])
    first, *rest = chat.stream("Hello")
    message = sum(rest, first)
    return message.text, [call["args"] for call in message.tool_calls]


def ask_langchain_async(example):
    chat = example("langchain_anthropic")["chat"].bind_tools([Weather])

    async def chunks():
        return [chunk async for chunk in chat.astream("Hello")]

    first, *rest = asyncio.run(chunks())
    message = sum(rest, first)
    return message.text, [call["args"] for call in message.tool_calls]


def ask_pydantic_ai(example):
    model = example("pydantic_ai")["model"]
    from pydantic_ai import Agent

    agent, calls = Agent(model), []

    @agent.tool_plain(sequential=True)
    def weather(city: str, days: int) -> str:
        calls.append({"city": city, "days": days})
        return "Rain"

    async def stream_each_turn(context, events):
        async for _ in events:
            pass

    result = asyncio.run(agent.run("Hello", event_stream_handler=stream_each_turn))
    return result.all_messages()[1].text, calls


frameworks = pytest.mark.parametrize("ask", [ask_langchain, ask_langchain_async, ask_pydantic_ai])


@frameworks
@pytest.mark.parametrize("cut", CUTS)
def test_a_framework_gets_a_cut_turn_whole(server, example, ask, cut):
    server.add(Cut(after=CUTS[cut], clean=True), TURN, Reply("Rain in both."))
    assert ask(example) == (STORY, CALLS)


@frameworks
def test_a_framework_reports_a_failure(server, example, ask):
    server.add(Cut(after=CUTS["second-call"], clean=True), Status(401, "The key expired"), TURN)
    with pytest.raises(Exception, match="The key expired"):
        ask(example)


def test_instructor_gets_a_cut_call_whole(server, example):
    server.add(Cut(), Reply(ToolCall("Weather", CALLS[0])))
    found = example("instructor")["extractor"].messages.create(
        model="m",
        max_tokens=100,
        messages=[{"role": "user", "content": "Hello"}],
        response_model=Weather,
    )
    assert found.model_dump() == CALLS[0]
    assert [request.headers["x-stainless-retry-count"] for request in server.requests] == ["0", "0"]


@pytest.mark.parametrize("way", ["proxy"], indirect=True)
@pytest.mark.parametrize("client", ["anthropic-sdk", "vercel"])
def test_a_node_client_gets_cut_turns_whole_and_reports_a_failure(server, way, client):
    require((NODE / "node_modules").exists(), f"The npm package for {client}")
    for place in CUTS.values():
        server.add(Cut(after=place, clean=True), TURN)
    server.add(Cut(after=CUTS["second-call"], clean=True), Status(401, "The key expired"), TURN)
    way.http()
    command = ["node", NODE / "ask.js", client, way.url, *CUTS, "failure"]
    output = subprocess.check_output(command, env={"PATH": os.environ["PATH"]})
    *answers, failure = map(json.loads, output.splitlines())
    assert answers == [{"text": STORY, "calls": CALLS}] * 3
    assert failure.keys() == {"error"}
    assert len(server.requests) == 8
