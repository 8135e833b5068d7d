import asyncio
import base64
import json
import os
import re
import sys
from pathlib import Path

import mcp
import pytest
from mcp import types
from support.images import image_block, png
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
    audio, heading, note, link = outcome[1]["media"]["content"]
    assert "audio/wav" in audio["text"]
    assert (heading["text"], note["text"]) == ("[The resource note://1]", "A note.")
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


def listed(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def served(page=lambda cursor: {"tools": [listed("get")]}, result=None, calls=()):
    """The tools of a server in this process, and the results of `calls`."""

    async def list_tools(context, params):
        return types.ListToolsResult.model_validate(page(params.cursor if params else None))

    async def call_tool(context, params):
        return types.CallToolResult.model_validate(result)

    async def main():
        server = mcp.server.Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
        async with mcp.Client(server) as client:
            try:
                tools = await rillet.mcp_tools(client)
            except rillet.UsageError as error:
                return error, []
            return tools, await results_of(tools, calls) if calls else []

    return asyncio.run(main())


def shown(*content, **more):
    _, (result,) = served(result={"content": content, **more}, calls=[ToolCall("get")])
    blocks = result["content"]
    return blocks if isinstance(blocks, str) else [block.get("text", block) for block in blocks]


def text(words):
    return {"type": "text", "text": words}


def blob(data, label):
    body = {"uri": "file:///x", "blob": base64.b64encode(data).decode(), "mimeType": label}
    return {"type": "resource", "resource": body}


def image(data, label):
    return {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": label}


@pytest.mark.parametrize(
    ("data", "label"),
    [
        ("é,b".encode(), "text/csv"),
        ("é,b".encode(), "application/x-yaml"),
        ("é,b".encode(), None),
        ("é,b".encode("utf-16"), "text/plain"),
        ("é,b".encode("latin-1"), 'text/plain; charset="ISO-8859-1"'),
    ],
)
def test_text_in_a_blob_is_read(data, label):
    assert shown(blob(data, label)) == ["[The resource file:///x]", "é,b"]


def test_each_image_is_labelled_truly_or_described():
    good, large, broken, _, in_blob = shown(
        image(png(4, 4), "image/jpeg"),
        image(png(4, 9000), "image/png"),
        image(b"", "image/png") | {"data": "?"},
        blob(png(4, 4), "application/octet-stream"),
    )
    assert good == in_blob == image_block(png(4, 4), "image/png")
    assert ("4 by 9000" in large, "not valid base64" in broken) == (True, True)


@pytest.mark.parametrize(
    ("texts", "structured", "is_added"),
    [
        (["Found 2."], {"rows": [1, 2]}, True),
        (["21"], {"celsius": 21}, True),
        (['{"a": 1}'], {"a": 1, "b": 2}, True),
        (["Found:", '{"b": 2,\n "a": 1}'], {"a": 1, "b": 2}, False),
        (["21"], {"result": 21}, False),
        (["a", "b"], {"result": ["a", "b"]}, False),
        (["a"], {"content": "a"}, False),
    ],
)
def test_structured_content_is_sent_unless_the_text_holds_it(texts, structured, is_added):
    added = [json.dumps(structured, separators=(",", ":"))] if is_added else []
    assert shown(*map(text, texts), structuredContent=structured) == texts + added


@pytest.mark.parametrize("is_error", [False, True])
def test_a_result_is_capped(is_error):
    said = "".join(shown(text("a" * 200_000), blob(b"b" * 900_000, "text/csv"), isError=is_error))
    assert (len(said) < 300_100, "Left out" in said) == (True, True)


def refuses_the_cursor(cursor):
    if cursor is not None:
        raise mcp.MCPError(types.INVALID_PARAMS, "No such cursor.")
    return {"tools": [listed("a")], "nextCursor": ""}


@pytest.mark.parametrize(
    ("page", "names"),
    [
        (
            lambda c: {
                "tools": [listed("b" if c == "" else "a")],
                "nextCursor": None if c == "" else "",
            },
            "ab",
        ),
        (lambda _: {"tools": [listed("a")], "nextCursor": ""}, "a"),
        (refuses_the_cursor, "a"),
    ],
)
def test_an_empty_cursor_is_followed_and_may_lead_nowhere(page, names):
    assert [tool.name for tool in served(page)[0]] == list(names)


def test_a_list_that_never_ends_is_an_error():
    error, _ = served(lambda _: {"tools": [listed("a")], "nextCursor": "again"})
    assert "never ends" in str(error)


def test_no_new_name_is_another_tools():
    def names_for(*names):
        return [tool.name for tool in served(lambda _: {"tools": list(map(listed, names))})[0]]

    dotted, plain = names_for("a.b", "a_b")
    again = names_for("a.b", "a_b", dotted)
    assert (plain, again[1:], len(set(again))) == ("a_b", ["a_b", dotted], 3)


def test_hints_set_the_options_and_a_hopeless_tool_is_left_out():
    tools = [
        listed("plain"),
        listed("look", annotations={"readOnlyHint": True}),
        listed("odd", inputSchema={"type": "object", "$ref": "elsewhere.json"}),
        listed("set", annotations={"readOnlyHint": False, "idempotentHint": True}),
    ]
    with pytest.warns(UserWarning, match="left out.*odd.*elsewhere.json"):
        tools, _ = served(lambda _: {"tools": tools})
    options = [(tool.read_only, tool.idempotent) for tool in tools]
    assert options == [(False, False), (True, True), (False, True)]


def with_reference_server(name, *arguments, calls):
    """Offers every tool of one of the protocol's own servers, and runs `calls` in one turn."""
    program = Path(__file__).parent / f"node/node_modules/.bin/mcp-server-{name}"
    if not program.exists():
        stop = pytest.fail if os.environ.get("RILLET_REQUIRE_CLIENTS") else pytest.skip
        stop(f"the MCP server {name} is not installed: see tests/tools/node/package.json")

    async def main():
        command = mcp.StdioServerParameters(command=str(program), args=list(map(str, arguments)))
        async with mcp.Client(command) as client:
            tools = await rillet.mcp_tools(client)
            assert len(tools) == len((await client.list_tools()).tools)
            return {tool.name: tool for tool in tools}, await results_of(tools, calls)

    return asyncio.run(main())


def test_the_filesystem_server(tmp_path):
    file, picture, table = (str(tmp_path / name) for name in ("a.txt", "a.jpg", "a.csv"))
    Path(picture).write_bytes(png(4, 4))
    Path(table).write_text("row\n" * 200_000)
    edits = [[{"oldText": f"{name} = 1", "newText": f"{name} = 2"}] for name in "xy"]
    calls = [
        ToolCall("write_file", {"path": file, "content": "x = 1; y = 1"}),
        *(ToolCall("edit_file", {"path": file, "edits": each}) for each in edits),
        ToolCall("read_text_file", {"path": file}),
        ToolCall("read_media_file", {"path": picture}),
        ToolCall("read_text_file", {"path": table}),
        ToolCall("read_text_file", {"path": 1}),
    ]
    tools, (*_, read, media, long, refused) = with_reference_server(
        "filesystem", tmp_path, calls=calls
    )
    assert (tools["read_text_file"].read_only, tools["edit_file"].read_only) == (True, False)
    assert read["content"] == [text("x = 2; y = 2")]
    assert media["content"] == [image_block(png(4, 4), "image/png")]
    assert "the last 500,000 bytes" in long["content"][-1]["text"]
    assert "does not fit" in refused["content"]


def test_the_everything_server():
    calls = [
        ToolCall("get-sum", {"a": 1, "b": 2}),
        ToolCall("get-tiny-image"),
        ToolCall("get-structured-content", {"location": "Chicago"}),
        ToolCall("get-resource-reference", {"resourceType": "Blob", "resourceId": 2}),
        ToolCall("get-resource-links", {"count": 1}),
    ]
    _, results = with_reference_server("everything", "stdio", calls=calls)
    added, picture, (weather,), resource, links = (result["content"] for result in results)
    assert "3" in added[0]["text"]
    assert "image" in [block["type"] for block in picture]
    assert "temperature" in json.loads(weather["text"])
    assert "base64 blob" in resource[2]["text"]
    assert "://" in json.loads(links[-1]["text"])["uri"]
