"""The tools of an MCP server, as rillet's. The caller has imported `mcp`; rillet does not."""

import re
import zlib
from typing import Any

from .._json import Json, dump_json
from .._types.errors import UsageError
from .results import IMAGE_TYPES, ToolFailure
from .tool import MAX_NAME_LENGTH, Tool


class McpTool(Tool[..., Any]):
    _needs_event_loop = True


async def mcp_tools(session: Any, *, prefix: str = "") -> list[Tool[..., Any]]:
    """Every tool of an open `mcp.ClientSession` or `mcp.Client`, for `AsyncClient`'s `run_tools`.

    `prefix` goes before each name, to keep the tools of two servers apart.
    """
    listed = await _every_page(session)
    names = {prefix + definition["name"] for definition in listed}
    return [
        McpTool(
            _caller(session, definition["name"]),
            name=_api_name(prefix + definition["name"], names),
            description=definition.get("description") or definition.get("title") or "",
            input_schema={"type": "object", **definition["inputSchema"]},
        )
        for definition in listed
    ]


async def _every_page(session: Any) -> list[Json]:
    from mcp.types import PaginatedRequestParams

    pages = getattr(session, "session", session)  # an `mcp.Client` holds one
    page = _wire(await pages.list_tools())
    tools: dict[str, Json] = {}
    cursors = set()
    while True:
        tools |= {definition["name"]: definition for definition in page["tools"]}
        if not (cursor := page.get("nextCursor")):
            return list(tools.values())
        if cursor in cursors:
            raise UsageError(f"The MCP server's list of tools never ends: it repeats {cursor!r}.")
        cursors.add(cursor)
        page = _wire(await pages.list_tools(params=PaginatedRequestParams(cursor=cursor)))


def _wire(model: Any) -> Json:
    """The protocol's own names, which do not change with the version of the package."""
    fields: Json = model.model_dump(mode="json", by_alias=True)
    return fields


def _api_name(name: str, names: set[str]) -> str:
    """`name` in the characters that the API allows, with a checksum if two would be alike."""
    plain = _plain_name(name)
    is_shared = plain != name and sum(_plain_name(other) == plain for other in names) > 1
    if is_shared or not 0 < len(plain) <= MAX_NAME_LENGTH:
        return f"{plain[: MAX_NAME_LENGTH - 9]}_{zlib.crc32(name.encode()):08x}"
    return plain


def _plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _caller(session: Any, name: str) -> Any:
    async def call(**arguments: Any) -> list[Json] | str:
        result = _wire(await session.call_tool(name, arguments))
        blocks = [_block(item) for item in result["content"]]
        blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
        if not blocks and result.get("structuredContent") is not None:
            blocks = [_text(dump_json(result["structuredContent"]).decode())]
        if result.get("isError"):
            said = "\n".join(block["text"] for block in blocks if block["type"] == "text")
            raise ToolFailure(said or "The tool failed, and did not say why.")
        return blocks or ""

    return call


def _block(item: Json) -> Json:
    body = item.get("resource") or item
    if isinstance(body.get("text"), str):
        return _text(body["text"])
    media_type, data = body.get("mimeType"), body.get("data") or body.get("blob")
    if data and media_type in (*IMAGE_TYPES, "application/pdf"):
        source = {"type": "base64", "media_type": media_type, "data": data}
        return {"type": "image" if media_type in IMAGE_TYPES else "document", "source": source}
    if data:
        return _text(f"[The tool returned {media_type or 'binary'} data, which cannot be shown.]")
    return _text(dump_json({key: value for key, value in item.items() if value}).decode())


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
