"""A file as a content block. Its first bytes decide the kind, whatever its name says."""

import base64
import re
from pathlib import PurePath
from typing import Any

from ..errors import CommandError
from .files import STDIN, decode, name_of, read_bytes

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"(?:\xef\xbb\xbf)?\s*%PDF-",
}
_MEDIA_SUFFIXES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf"}
_OTHER_SUFFIXES = {".bmp", ".heic", ".tif", ".tiff", ".doc", ".docx", ".xls", ".xlsx", ".zip"}


def media_block(data: bytes) -> dict[str, Any] | None:
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            encoded = base64.b64encode(data).decode()
            return {
                "type": "image" if media_type.startswith("image/") else "document",
                "source": {"type": "base64", "media_type": media_type, "data": encoded},
            }
    return None


def attachment(path: str) -> dict[str, Any]:
    data, name = read_bytes(path), name_of(path)
    if not data:
        raise CommandError(f"{name} is empty.")
    if block := media_block(data):
        return block
    if PurePath(path).suffix.lower() in _MEDIA_SUFFIXES | _OTHER_SUFFIXES:
        raise CommandError(
            f"{name} does not hold a PNG, JPEG, GIF, WebP or PDF; convert it to one."
        )
    # A text block, since many gateways and local servers take no `document`.
    text = decode(data, name, may_be_cut=path == STDIN).removesuffix("\n")
    return {"type": "text", "text": f'<file name="{path}">\n{text}\n</file>'}
