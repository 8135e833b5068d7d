"""Reading, writing and looking into JSON."""

import json
from typing import Any

import msgspec

Json = dict[str, Any]

MAX_INPUT_DEPTH = 200
"""How deeply a tool call's input may be nested."""
# Well above that, and well below what would overflow a later copy.
_MAX_DEPTH = 500


def well_formed(text: str) -> str:
    """Surrogate pairs joined, and lone halves replaced by U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def dump_json(value: object, **options: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), **options)
    return well_formed(text).encode()


def encode_json(value: object) -> bytes:
    """`dump_json` for a request, whose size makes speed matter."""
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):  # half a surrogate pair, or a subclass of a JSON type
        return dump_json(value)


def parse_json(data: bytes | bytearray) -> Any:
    """Raises `ValueError`. Unlike msgspec, `json` lets half a surrogate pair through."""
    try:
        value = json.loads(data.decode(errors="replace").removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if len(data) > _MAX_DEPTH and nests_deeper(value, _MAX_DEPTH):
        raise ValueError("nested too deeply")
    return value


def load_json(data: bytes | msgspec.Raw) -> Any:
    """`parse_json` for a request, whose size makes speed matter."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):  # half a surrogate pair, or a byte order mark
        return parse_json(bytes(data))


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def as_object(value: object) -> Json:
    """`value` where the server sent an object, else an empty one."""
    return value if isinstance(value, dict) else {}


def objects_in(value: object) -> list[Json]:
    return list(map(as_object, value)) if isinstance(value, list) else []


def nests_deeper(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
