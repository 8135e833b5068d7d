"""What a tool returned, as content that the API takes in a `tool_result`."""

import base64
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._json import Json, as_object, dump_json, well_formed
from .._schema.convert import encode

# Some 75,000 tokens: a large source file, and still well inside the smallest context.
MAX_RESULT_BYTES = 300_000
# The API's limit on one image, as base64. A whole result keeps to it too, since a request may have
# only 32 MB, and every later one repeats the result.
MAX_MEDIA_BYTES = 5 << 20
MAX_IMAGE_SIDE = 8000
_MAX_MEDIA_BLOCKS = 100

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}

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


def result_content(value: Any, max_bytes: int) -> str | list[Json]:
    """Text stays text and valid blocks stay blocks. Other data becomes JSON text."""
    data: Any = "" if value is None else encode(value)
    if isinstance(data, bytes):
        block = _block_of(data)
        data = block.get("text", block)
    items = data if isinstance(data, list) else [data]
    if not _is_content(items):
        return capped_text(_as_text(data), max_bytes)
    blocks = _capped(without_blanks(map(as_block, items)), max_bytes)
    if any(block["type"] != "search_result" for block in blocks):  # the API refuses a mixture
        blocks = [_in_words(b) if b["type"] == "search_result" else b for b in blocks]
    return blocks or ""


def _is_content(items: list[Any]) -> bool:
    """Records of which some happen to look like text blocks are better kept together."""
    types = [item["type"] for item in items if _is_block(item)]
    if set(types) - {"text"} or any(isinstance(item, bytes) for item in items):
        return True
    return bool(types) and all(isinstance(item, str) or _is_block(item) for item in items)


def without_blanks(blocks: Iterable[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _as_text(data: Any) -> str:
    return data if isinstance(data, str) else dump_json(data).decode()


def as_block(item: Any) -> Json:
    """One that the API takes. A note stands in for a file that cannot be shown."""
    try:
        if isinstance(item, bytes):
            return _block_of(item)
        return _with_media_checked(item) if _is_block(item) else text_block(_as_text(item))
    except ToolFailure as failure:
        return text_block(f"[{failure}]")


def _with_media_checked(block: Json) -> Json:
    source = as_object(block.get("source"))
    if source.get("type") == "base64":
        media = _block_of(_from_base64(source["data"]), source.get("media_type"))
        return block | media if block["type"] == media["type"] else media
    if isinstance(source.get("content"), list):
        content = without_blanks(map(as_block, source["content"]))
        return block | {"source": source | {"content": content}}
    return block


def _from_base64(data: str | bytes) -> bytes:
    if isinstance(data, bytes):  # a file's own bytes, or what `b64encode` made of them
        if media_type_of(data):
            return data
        data = data.decode("latin-1")
    digits = re.sub(r"^data:[^,]*;base64,|\s", "", data).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ToolFailure("The tool returned data that is not valid base64.") from None


def _block_of(data: bytes, label: str | None = None) -> Json:
    """An image, a PDF or text, by what the bytes are and not by their `label`, a media type.

    Raises `ToolFailure` for anything else.
    """
    media_type = media_type_of(data)
    if media_type is None:
        import webencodings

        charset = re.search(r'charset="?([\w-]+)', str(label), re.IGNORECASE)
        encoding = (charset and webencodings.lookup(charset[1])) or "utf-8"
        with suppress(UnicodeError):
            text: str = webencodings.decode(data, encoding, errors="strict")[0]
            if "\0" not in text:
                return text_block(text)
        what = f"{len(data):,} bytes of {label or 'binary'} data"
        raise ToolFailure(f"The tool returned {what}, which cannot be shown.")
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    if media_type == "application/pdf":
        return {"type": "document", "source": source}
    width, height = image_size(data)
    if min(width, height) < 1 or (media_type == "image/png" and b"IEND" not in data):
        problem = "is damaged"
    elif max(width, height) > MAX_IMAGE_SIDE:
        problem = f"has {width} by {height} pixels, and a side may have {MAX_IMAGE_SIDE}"
    elif len(source["data"]) > MAX_MEDIA_BYTES:
        problem = f"has {len(data):,} bytes, and may have {MAX_MEDIA_BYTES * 3 // 4:,}"
    else:
        return {"type": "image", "source": source}
    raise ToolFailure(f"The tool returned an image that cannot be shown: it {problem}.")


def media_type_of(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data)), None)


def image_size(data: bytes) -> tuple[int, int]:
    """The width and the height, which are -1 if the file does not give them."""
    import imagesize

    width, height = imagesize.get(io.BytesIO(data), exif_rotation=False)
    if data[12:16] == b"VP8 " and width > 0:  # in such a WebP, the top bits are a hint for scaling
        return width & 0x3FFF, height & 0x3FFF
    return width, height


def capped_text(text: str, max_bytes: int) -> str:
    kept, left_out = _cut(text, max_bytes)
    return f"{kept}\n\n{_left_out(left_out, 0)}" if left_out else text


def _cut(text: str, max_bytes: int) -> tuple[str, int]:
    """The start of `text`, and the number of bytes after it."""
    data = well_formed(text).encode()
    kept = data[: max(max_bytes, 0)].decode(errors="ignore")
    return kept, len(data) - len(kept.encode())


def _capped(blocks: list[Json], max_bytes: int) -> list[Json]:
    """Text has room for `max_bytes`. Images and PDFs have room of their own."""
    text_room, media_room = max_bytes, max(max_bytes, MAX_MEDIA_BYTES)
    kept, lost_bytes, lost_files = [], 0, 0
    for block in blocks:
        size = len(dump_json(block))
        if _has_media(block):
            size = max(size, MAX_MEDIA_BYTES // _MAX_MEDIA_BLOCKS)
            if size <= media_room:
                kept.append(block)
                media_room -= size
            else:
                lost_files += 1
            continue
        if size <= text_room:
            kept.append(block)
        else:
            words = _in_words(block)
            start, lost = _cut(words["text"], text_room)
            kept += [words | {"text": start}] if start.strip() else []
            lost_bytes += lost
        text_room -= size
    if lost_bytes or lost_files:
        kept.append(text_block(_left_out(lost_bytes, lost_files)))
    return kept


def _has_media(block: Json) -> bool:
    source = as_object(block.get("source"))
    inner = source["content"] if isinstance(source.get("content"), list) else []
    return source.get("type") == "base64" or any(map(_has_media, inner))


def _in_words(block: Json) -> Json:
    return block if block["type"] == "text" else text_block(_as_text(block))


def _left_out(text_bytes: int, files: int) -> str:
    lost = [f"the last {text_bytes:,} bytes of its text"] if text_bytes else []
    lost += [f"{files} of its images and PDFs"] if files else []
    return f"[The result is too large. Left out: {' and '.join(lost)}.]"


def _is_block(item: Any) -> bool:
    match item:
        case {"type": "text", "text": str(text)}:
            valid = bool(text.strip())
        case {"type": "image" | "document" as kind, "source": source}:
            valid = _is_source(source, may_be_text=kind == "document")
        case {"type": "search_result", "source": str(), "title": str(), "content": [*parts]}:
            valid = all(_is_block(part) and part["type"] == "text" for part in parts)
        case {"type": "tool_reference", "tool_name": str()}:
            valid = True
        case {"type": "browser_state", "tabs": [*_]}:
            valid = True
        case _:
            valid = False
    return valid and item.keys() <= {"type", "cache_control", *_FIELDS[item["type"]]}


def _is_source(source: Any, may_be_text: bool) -> bool:
    match source:
        case {"type": "url", "url": str()} | {"type": "file", "file_id": str()}:
            return True
        case {"type": "base64", "data": str() | bytes()}:
            return True
        case {"type": "text", "media_type": "text/plain", "data": str()}:
            return may_be_text
        case {"type": "content", "content": str() | [*_]}:
            return may_be_text
    return False
