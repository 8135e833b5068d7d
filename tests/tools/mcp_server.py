"""An MCP server on stdio, which lists its tools two to a page."""

import asyncio
import os

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["echo", "files.read", "files/read", "a b", "long" * 40, "media", "data", "fail", "raise"]
NAMES += ["exit"]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}


def text(words):
    return types.TextContent(type="text", text=words)


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(name=name, description=f"About {name}.", input_schema=SCHEMA)
        for name in NAMES[start : start + 2]
    ]
    more = str(start + 2) if start + 2 < len(NAMES) else None
    return types.ListToolsResult(tools=tools, next_cursor=more)


async def call_tool(context, params):
    match params.name:
        case "media":
            note = types.TextResourceContents(uri="note://1", text="A note.")
            content = [
                text(""),
                types.AudioContent(type="audio", data="AA==", mime_type="audio/wav"),
                types.EmbeddedResource(type="resource", resource=note),
                types.ResourceLink(type="resource_link", name="more", uri="note://2"),
            ]
            return types.CallToolResult(content=content)
        case "data":
            return types.CallToolResult(content=[], structured_content={"n": 1})
        case "fail":
            return types.CallToolResult(content=[text("No such row.")], is_error=True)
        case "raise":
            raise RuntimeError("The handler broke.")
        case "exit":
            os._exit(1)
    return types.CallToolResult(content=[text(f"{params.name} got {params.arguments}")])


async def main():
    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


asyncio.run(main())
