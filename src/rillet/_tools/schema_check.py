"""Checks an input against the common part of JSON Schema, for tools that bring their own schema.

Keywords that are not named here, `pattern` and `format` among them, are not checked.
"""

import operator
from typing import Any

from .._json import Json, as_object

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
_BOUNDS = {
    "minimum": ((int, float), operator.ge),
    "maximum": ((int, float), operator.le),
    "exclusiveMinimum": ((int, float), operator.gt),
    "exclusiveMaximum": ((int, float), operator.lt),
    "minLength": ((str,), operator.ge),
    "maxLength": ((str,), operator.le),
    "minItems": ((list,), operator.ge),
    "maxItems": ((list,), operator.le),
}


def check(value: Any, schema: Any, root: Json, path: str = "$") -> None:
    """Raises `ValueError`, naming the place, where `value` does not fit."""
    if schema is False:
        raise ValueError(f"{path} is not allowed")
    schema = as_object(schema)
    if str(schema.get("$ref")).startswith("#"):
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = as_object(target.get(key))
        check(value, target, root, path)
    _check_scalar(value, schema, path)
    for part in schema.get("allOf", ()):
        check(value, part, root, path)
    choices = schema.get("anyOf") or schema.get("oneOf")
    if choices and not any(_fits(value, choice, root) for choice in choices):
        raise ValueError(f"{path} fits none of its alternatives")
    if isinstance(value, list):
        for position, item in enumerate(value):
            check(item, schema.get("items"), root, f"{path}[{position}]")
    elif isinstance(value, dict):
        for key in schema.get("required", ()):
            if key not in value:
                raise ValueError(f"{path} lacks the required field {key!r}")
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        for key, item in value.items():
            check(item, schema.get("properties", {}).get(key, others), root, f"{path}.{key}")


def _check_scalar(value: Any, schema: Json, path: str) -> None:
    names = schema.get("type", [])
    names = [names] if isinstance(names, str) else names
    kind = int if isinstance(value, float) and value.is_integer() else type(value)
    if names and not any(kind in _TYPES.get(name, (kind,)) for name in names):
        raise ValueError(f"{path} must be of type {' or '.join(names)}")
    allowed = [schema["const"]] if "const" in schema else schema.get("enum")
    if allowed is not None and value not in allowed:
        raise ValueError(f"{path} must be one of {allowed}")
    for keyword, (kinds, holds) in _BOUNDS.items():
        if keyword in schema and kind in kinds:
            measure = len(value) if isinstance(value, str | list) else value
            if not holds(measure, schema[keyword]):
                raise ValueError(f"{path} breaks its {keyword} of {schema[keyword]}")


def _fits(value: Any, schema: Any, root: Json) -> bool:
    try:
        check(value, schema, root)
    except ValueError:
        return False
    return True
