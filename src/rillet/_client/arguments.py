"""A request's fields, as callers write them, to JSON."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._json import Json, dump_json
from .._options import is_given
from .._types.errors import UsageError
from .._types.record import Record

_REMEDIES = {
    "output_format": (
        'Pass output_config={"format": {"type": "json_schema", "schema": ...}} and parse '
        "message.text."
    ),
    "stream": "Use messages.stream() for a stream and messages.create() for a whole message.",
}


def encode_body(fields: Json) -> bytes:
    """The one copy of the request: later changes to the caller's objects do not reach it."""
    try:
        return dump_json(fields, default=_to_json, allow_nan=False)
    except (TypeError, ValueError, RecursionError, OSError) as error:
        raise UsageError(f"The request cannot be written as JSON: {error}.") from None


def api_fields(arguments: Json) -> Json:
    fields = {name: value for name, value in arguments.items() if is_given(value)}
    for name, remedy in _REMEDIES.items():
        if fields.pop(name, None):
            raise UsageError(f"This call does not take {name}=. {remedy}")
    return fields


def _to_json(value: Any) -> Any:
    if hasattr(value, "to_param"):  # our messages, blocks and tools
        return value.to_param()
    if isinstance(value, Record):
        return value.to_dict()
    if hasattr(value, "model_dump") and not isinstance(value, type):  # the official SDK's blocks
        hidden = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=hidden)
    if isinstance(value, os.PathLike | io.BufferedIOBase):  # as a base64 source's `data`
        content = Path(value).read_bytes() if isinstance(value, os.PathLike) else value.read()
        return base64.b64encode(content).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
