"""A call's keywords, as callers write them, to a `CallSpec`."""

import base64
import io
import math
import os
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from .._core.routes import serves, spec_for
from .._core.spec import CallSpec, Operation, RequestBody
from .._json import Json, encode_json
from .._options import NOT_GIVEN, is_given, unstreamed
from .._types.errors import UsageError
from .._types.record import Record
from .settings import Settings, with_timeout

_REQUIRED: dict[Operation, tuple[str, ...]] = {
    "messages": ("model", "max_tokens", "messages"),
    "count_tokens": ("model", "messages"),
    "list_models": (),
}
_HEADER_ARGUMENTS = {
    "workspace_id": "anthropic-workspace-id",
    "user_profile_id": "anthropic-user-profile-id",
}
CALL_OPTIONS = (*_HEADER_ARGUMENTS, "extra_headers", "extra_query", "timeout", "recorder")
"""The keywords that are no part of a request's body."""
_FILES = (os.PathLike, io.IOBase)
_SCALARS = (int, bool, type(None), Raw)
_NOT_TAKEN = {
    "compact_at": "It is a keyword of messages.run_tools().",
    "max_cost": "It is a keyword of messages.run_tools().",
    "output_format": "Use messages.parse() or messages.stream().",
    "run_id": "Only a call for a message can be stored.",
    "stream": "Use messages.stream() for a stream and messages.create() for a whole message.",
}


class InterruptedTurn(dict[str, Any]):
    """The part of an answer that was shown before its run was closed.

    At the very end of a request it would be a prefill, which most models refuse. There it gives
    way to the blocks that the turn had `before`, so the history can be sent again as it is.
    """

    def __init__(self, turn: Json, before: list[Json]) -> None:
        super().__init__(turn)
        self.before = before


def call_spec(
    settings: Settings, operation: Operation, arguments: Mapping[str, Any], streamed: bool = False
) -> CallSpec:
    """Raises `UsageError` for a call that cannot be sent."""
    fields = {name: value for name, value in arguments.items() if is_given(value)}
    fields.pop("recorder", None)
    if streamed:
        fields.pop("stream", None)
    for name, advice in _NOT_TAKEN.items():
        if fields.pop(name, None):
            raise UsageError(f"This call does not take {name}=. {advice}")
    headers = {
        header: fields.pop(name) for name, header in _HEADER_ARGUMENTS.items() if name in fields
    }
    headers |= fields.pop("extra_headers", None) or {}
    query = dict(fields.pop("extra_query", None) or {})
    betas = fields.pop("betas", None) or []
    timeouts = with_timeout(settings.timeouts, fields.pop("timeout", NOT_GIVEN))
    most = checked_count("max_answer_tokens", fields.pop("max_answer_tokens", None))
    fields |= fields.pop("extra_body", None) or {}
    fields = {name: value for name, value in fields.items() if is_given(value)}
    if most and isinstance(fields.get("max_tokens"), int):
        fields["max_tokens"] = min(fields["max_tokens"], most)
    given = {*arguments, *fields}
    if missing := [name for name in _REQUIRED[operation] if name not in given]:
        raise UsageError(f"The request lacks {' and '.join(missing)}; pass each as a keyword.")
    if operation == "list_models":
        query, fields = query | fields, {}
    if isinstance(turns := fields.get("messages"), list) and turns:
        fields["messages"] = _without_interrupted_end(turns)
    if streamed:
        fields["stream"] = True
    elif operation == "messages":
        timeouts = unstreamed(timeouts)
    body = _request_body(fields)
    betas = [betas] if isinstance(betas, str) else list(betas)
    policy = settings.retry, timeouts, settings.recovery
    spec = CallSpec(operation, body, *policy, headers, query, betas, max_answer_tokens=most)
    settings.endpoint.check(spec)
    for fallback in settings.failover:  # now, and not first in the middle of an outage
        if serves(fallback, spec):
            fallback.endpoint.check(spec_for(spec, fallback))
    return spec


def checked_count(name: str, value: object) -> int | None:
    if value is None or (type(value) is int and value >= 1):
        return value
    raise UsageError(f"{name} must be a whole number, 1 or more, or None, not {value!r}.")


def _without_interrupted_end(turns: list[Any]) -> list[Any]:
    *earlier, last = turns
    if not isinstance(last, InterruptedTurn):
        return turns
    return [*earlier, last | {"content": last.before}] if last.before else earlier


def _request_body(fields: Json) -> RequestBody:
    """The history is written straight into the body's text, so that memory holds it only once."""
    rest = {name: encode(value) for name, value in fields.items() if name != "messages"}
    if "messages" not in fields:
        return RequestBody(rest)
    if text := _text_if_plain(rest | {"messages": fields["messages"]}):
        opening = msgspec.json.encode(rest | {"messages": []}).removesuffix(b"[]}")
        return RequestBody(rest | {"messages": Raw(memoryview(text)[len(opening) : -1])}, text)
    return RequestBody(rest | {"messages": encode(fields["messages"])})


def encode(value: object) -> Raw:
    """A field's JSON text, which later changes to the caller's objects do not reach."""
    return Raw(_text_if_plain(value) or encode_json(json_copy(value)))


def _text_if_plain(value: object) -> bytes | None:
    """`None` unless it is all JSON data, since msgspec writes bytes or NaN as something else."""
    try:
        text = msgspec.json.encode(value)  # first, since it raises for a value that holds itself
    except (TypeError, ValueError, RecursionError):
        return None
    return text if _is_plain_json(value) else None


def _is_plain_json(value: object) -> bool:
    found: list[Any] = [value]
    keys: set[object] = set()
    for item in found:
        kind = type(item)
        if kind is str:
            continue
        if kind is dict:
            keys.update(item)
            found += item.values()
        elif kind is list:
            found += item
        elif not (kind in _SCALARS or (kind is float and math.isfinite(item))):
            return False
    return all(type(key) is str for key in keys)


def json_copy(value: object) -> Any:
    """Plain JSON data, which later changes to the caller's objects do not reach."""
    try:
        return _copy(value)
    except (TypeError, ValueError, RecursionError, OSError) as error:
        raise UsageError(f"The request cannot be written as JSON: {error}.") from None


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get("type") == "base64" and isinstance(value.get("data"), _FILES):
            value = value | {"data": _file_in_base64(value["data"])}
        return {_checked_key(key): _copy(item) for key, item in value.items() if is_given(item)}
    if isinstance(value, (list, tuple)):
        return list(map(_copy, value))
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it holds the number {value}")
    if isinstance(value, int):
        int.__repr__(value)  # raises if it has too many digits
    if value is None or isinstance(value, str | int | float):
        return value
    return _copy(_as_json(value))


def _checked_key(key: object) -> object:
    if not (key is None or isinstance(key, str | int | float)):
        raise TypeError(f"a key is a {type(key).__name__}")
    return key


def _file_in_base64(file: Any) -> str:
    content = Path(file).read_bytes() if isinstance(file, os.PathLike) else file.read()
    return base64.b64encode(content).decode()


def _as_json(value: Any) -> Any:
    if hasattr(value, "to_param"):  # our messages, blocks and tools
        return value.to_param()
    if isinstance(value, Record):
        return value.to_dict()
    if hasattr(value, "model_dump") and not isinstance(value, type):  # the official SDK's blocks
        hidden = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=hidden)
    if isinstance(value, _FILES):
        raise TypeError(
            f"it holds a {type(value).__name__}, and a file is read only as the data of a base64 "
            "source. Pass str(path) for its name, or path.read_text() for its text"
        )
    if isinstance(value, date):  # as the official SDK writes it
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
