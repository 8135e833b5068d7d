"""The tools of an MCP server, as rillet's. The caller has imported `mcp`; rillet does not."""

import json
import re
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from typing import Any

from .._json import Json, as_object, dump_json, without_nulls
from .._types.errors import UsageError
from .results import ToolFailure, as_block, text_block, without_blanks
from .tool import MAX_NAME_LENGTH, Tool


class McpTool(Tool[..., Any]):
    _needs_event_loop = True


async def mcp_tools(session: Any, *, prefix: str = "") -> list[Tool[..., Any]]:
    """Every tool of an open `mcp.ClientSession` or `mcp.Client`, for `AsyncClient`'s `run_tools`.

    `prefix` goes before each name, to keep the tools of two servers apart. A tool whose schema has
    no form that the API takes is left out, with a warning.
    """
    listed = await _every_page(session)
    names = _api_names([prefix + definition["name"] for definition in listed])
    tools: list[Tool[..., Any]] = []
    for definition, name in zip(listed, names, strict=True):
        hints = as_object(definition.get("annotations"))
        try:
            tool = McpTool(
                _caller(session, definition["name"]),
                name=name,
                description=definition.get("description") or definition.get("title") or "",
                input_schema=definition["inputSchema"],
                read_only=hints.get("readOnlyHint") is True,
                idempotent=hints.get("idempotentHint") is True,
            )
        except UsageError as error:
            warnings.warn(f"An MCP tool was left out: {error.message!r}", stacklevel=2)
        else:
            tools.append(tool)
    return tools


async def _every_page(session: Any) -> list[Json]:
    from mcp import MCPError
    from mcp.types import INVALID_PARAMS, PaginatedRequestParams

    pages = getattr(session, "session", session)  # an `mcp.Client` holds one
    page = _wire(await pages.list_tools())
    tools: dict[str, Json] = {}
    cursors = set()
    while True:
        known = len(tools)
        tools |= {definition["name"]: definition for definition in page["tools"]}
        cursor = page.get("nextCursor")
        is_stuck = cursor in cursors and len(tools) == known
        # An empty cursor is a cursor, but a server may also mean by it that there is no more.
        if cursor is None or (is_stuck and not cursor):
            break
        if is_stuck:
            raise UsageError(f"The MCP server's list of tools never ends: it repeats {cursor!r}.")
        cursors.add(cursor)
        try:
            page = _wire(await pages.list_tools(params=PaginatedRequestParams(cursor=cursor)))
        except MCPError as error:
            if cursor or error.code != INVALID_PARAMS:
                raise
            break
    return list(tools.values())


def _wire(model: Any) -> Json:
    """The protocol's own names, which do not change with the version of the package."""
    fields: Json = model.model_dump(mode="json", by_alias=True)
    return fields


def _api_names(names: list[str]) -> list[str]:
    """Each in the characters that the API allows, with a checksum if two would be alike."""
    plain_names = [re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names]
    uses = Counter(plain_names)
    for position, (name, plain) in enumerate(zip(names, plain_names, strict=True)):
        if (plain != name and uses[plain] > 1) or not 0 < len(plain) <= MAX_NAME_LENGTH:
            checksum = zlib.crc32(name.encode())
            while uses[new := f"{plain[: MAX_NAME_LENGTH - 9]}_{checksum:08x}"]:
                checksum = (checksum + 1) % 2**32
            plain_names[position], uses[new] = new, 1
    return plain_names


def _caller(session: Any, name: str) -> Any:
    async def call(**arguments: Any) -> list[Json] | str:
        result = _wire(await session.call_tool(name, arguments))
        blocks = without_blanks(block for item in result["content"] for block in _blocks(item))
        data = result.get("structuredContent")
        if data is not None and not _is_held(data, result["content"]):
            blocks.append(text_block(dump_json(data).decode()))
        if result.get("isError"):
            said = "\n".join(block["text"] for block in blocks if block["type"] == "text")
            raise ToolFailure(said or "The tool failed, and did not say why.")
        return blocks or ""

    return call


def _blocks(item: Json) -> list[Json]:
    body = item.get("resource") or item
    heading = [text_block(f"[The resource {body['uri']}]")] if body is not item else []
    if isinstance(body.get("text"), str):
        return [*heading, text_block(body["text"])]
    if isinstance(data := body.get("data", body.get("blob")), str):
        source = {"type": "base64", "media_type": body.get("mimeType"), "data": data}
        return [*heading, as_block({"type": "document", "source": source})]
    return [*heading, text_block(dump_json(without_nulls(item)).decode())]


def _is_held(structured: Any, content: list[Json]) -> bool:
    """Whether `content` says the same. Servers wrap what is no object in one with a single key."""
    texts = [item["text"] for item in content if item["type"] == "text"]
    values = list(map(_parsed, texts))
    said = [*texts, *values, texts, values, list(map(without_nulls, content))]
    return any(structured in (each, {"result": each}, {"content": each}) for each in said)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
