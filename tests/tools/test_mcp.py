import asyncio
import re
import sys
from pathlib import Path

import mcp
import pytest
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, ToolCall

SERVER = mcp.StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
)


async def results_of(tools, *turns):
    """Each turn is a list of calls."""
    with FakeServer(*[Reply(*calls) for calls in turns], Reply("Done")) as server:
        async with server.async_client() as client:
            run = client.messages.run_tools(**ASK, tools=tools)
            assert await run.get_final_text() == "Done"
    return [result for turn in run.messages[2::2] for result in turn["content"]]


@pytest.fixture(scope="module")
def outcome():
    """The tools, and the result of calling each. One server serves all, as it is slow to start."""

    async def main():
        async with mcp.stdio_client(SERVER) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            tools = await rillet.mcp_tools(session)
            *calls, fatal = [ToolCall(tool.name, {"name": "x"}) for tool in tools]
            results = await results_of(tools, calls, [fatal], [ToolCall("echo")])
            names = [tool.description[6:-1] for tool in tools]
            return tools, dict(zip([*names, "after the exit"], results, strict=True))

    return asyncio.run(main())


def test_every_page_gives_tools_with_names_that_the_api_accepts(outcome):
    tools, _ = outcome
    names = [tool.name for tool in tools]
    assert len(set(names)) == 10
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,128}", name) for name in names)
    assert "a_b" in names
    assert tools[0].to_param() == {
        "name": "echo",
        "description": "About echo.",
        "input_schema": {"type": "object", "properties": {"name": {"type": "string"}}},
    }


@pytest.mark.parametrize("name", ["echo", "files.read", "files/read", "long" * 40])
def test_a_call_reaches_the_tool_by_its_own_name(outcome, name):
    assert outcome[1][name]["content"] == [{"type": "text", "text": f"{name} got {{'name': 'x'}}"}]


def test_content_becomes_blocks(outcome):
    image, audio, note, link = outcome[1]["media"]["content"]
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": "AA=="}
    assert "audio/wav" in audio["text"]
    assert note == {"type": "text", "text": "A note."}
    assert "note://2" in link["text"]
    assert outcome[1]["data"]["content"] == [{"type": "text", "text": '{"n":1}'}]


def test_failures_are_error_results(outcome):
    failed = {
        name: result["content"] for name, result in outcome[1].items() if "is_error" in result
    }
    assert list(failed) == ["fail", "raise", "exit", "after the exit"]
    assert failed["fail"] == "No such row."
    assert "closed" in failed["exit"]


def test_the_packages_own_client_and_a_prefix():
    server = mcp.server.MCPServer("in this process")

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    async def main():
        async with mcp.Client(server) as client:
            tools = await rillet.mcp_tools(client, prefix="sums_")
            calls = [ToolCall("sums_add", {"a": 1, "b": 2}), ToolCall("sums_add", {"a": 1})]
            return await results_of(tools, calls)

    added, refused = asyncio.run(main())
    assert added["content"] == [{"type": "text", "text": "3"}]
    assert "'b' is a required property" in refused["content"]


def test_the_sync_client_refuses_mcp_tools(server, outcome):
    with pytest.raises(rillet.UsageError, match="AsyncClient"):
        server.client().messages.run_tools(**ASK, tools=outcome[0])
