"""What a tool returned, as the content of a `tool_result`."""

from pathlib import PurePath
from typing import Any

import msgspec

from .._json import Json, dump_json
from .._types.record import Record

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")

# The API refuses a block with any other field.
_FIELDS = {
    "text": ("text", "citations"),
    "image": ("source", "transformations"),
    "document": ("source", "title", "context", "citations"),
    "search_result": ("source", "title", "content", "citations"),
    "tool_reference": ("tool_name",),
    "browser_state": ("tabs", "state_changes"),
}


class ToolFailure(Exception):
    """A tool's own report of a failure. Its text goes to the model as it is."""


def result_content(value: Any) -> str | list[Json]:
    """Text stays text and valid blocks stay blocks. Anything else becomes JSON text."""
    if value is None or isinstance(value, str):
        return value or ""
    data = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
    items = list(data) if isinstance(data, list | tuple) else [data]
    blocks = [item for item in items if _is_block(item)]
    has_data = any(not (isinstance(item, str) or _is_block(item)) for item in items)
    # Records of which some happen to look like text blocks are better kept together.
    if not blocks or (has_data and all(block["type"] == "text" for block in blocks)):
        return _as_text(data)
    return [
        item if _is_block(item) else {"type": "text", "text": _as_text(item)}
        for item in items
        if not isinstance(item, str) or item.strip()
    ]


def _as_text(data: Any) -> str:
    return data if isinstance(data, str) else dump_json(data).decode()


def _is_block(item: Any) -> bool:
    match item:
        case {"type": "text", "text": str(text)}:
            valid = bool(text.strip())
        case {"type": "image", "source": source}:
            valid = _is_source(source, IMAGE_TYPES)
        case {"type": "document", "source": source}:
            valid = _is_source(source, ("application/pdf", "text/plain"))
        case {"type": "search_result", "source": str(), "title": str(), "content": [*parts]}:
            valid = all(_is_block(part) and part["type"] == "text" for part in parts)
        case {"type": "tool_reference", "tool_name": str()}:
            valid = True
        case {"type": "browser_state", "tabs": [*_]}:
            valid = True
        case _:
            valid = False
    return valid and item.keys() <= {"type", "cache_control", *_FIELDS[item["type"]]}


def _is_source(source: Any, media_types: tuple[str, ...]) -> bool:
    match source:
        case {"type": "url", "url": str()} | {"type": "file", "file_id": str()}:
            return True
        case {"type": "base64" | "text" as kind, "media_type": media_type, "data": str()}:
            return media_type in media_types and (kind == "text") == (media_type == "text/plain")
        case {"type": "content", "content": str() | [*_]}:
            return "text/plain" in media_types
    return False


def _plain(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"it holds a {type(value).__name__}")
