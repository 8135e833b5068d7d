"""Python types as JSON schemas, and JSON as values of those types, and values as JSON.

msgspec does the work, except for a type that mentions Pydantic, which is left to Pydantic.
"""

import dataclasses
import json
import math
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import PurePath
from types import UnionType
from typing import Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import msgspec

from .._json import Json, dump_json
from .._types.errors import UsageError
from .._types.record import Record
from .validation import HAS_OWN_READER, MASK

_NO_SCHEMA = (TypeError, NameError, ValueError, RuntimeError, ImportError)
"""What msgspec and Pydantic raise for a type that they cannot read."""

_KEYS_COLLIDE = "two keys of a dict would be the same string"
_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")
_VALIDATOR_FIRST = ("function-before", "function-wrap", "function-plain")
_USE_KNOWN_TYPES = "Use JSON types, dataclasses or Pydantic models, or give a tool an input_schema."
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")


@contextmanager
def making_schema_of(subject: str) -> Iterator[None]:
    """Turns a failure to make or rewrite a schema into a `UsageError`."""
    try:
        yield
    except _NO_SCHEMA as error:
        cause = "it is nested without end" if isinstance(error, RecursionError) else error
        problem = f"{subject} has no JSON schema that the API takes: {str(cause).rstrip('.')}."
        advice = f" {_USE_KNOWN_TYPES}" if isinstance(error, TypeError | NameError) else ""
        raise UsageError(problem + advice) from error


def json_schema(kind: Any, for_reading: bool = False) -> Json:
    """The schema of a type that has been through `for_msgspec`.

    One `for_reading` is for `read_json`, and shows it where the user's own validators come first.
    """
    _, taken = msgspec.json.schema_components([kind], schema_hook=lambda _: {"title": "Any"})
    shared: Json = {}

    def custom(kind: type[Any], suffix: str = "") -> Json:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if not _is_model(kind):
            raise NotImplementedError  # msgspec then looks for a schema in the annotation
        schema: Json = _adapter(kind).json_schema(
            ref_template="#/$defs/{model}" + suffix, schema_generator=_schema_generator(for_reading)
        )
        own = {name + suffix: part for name, part in schema.pop("$defs", {}).items()}
        if any(name in taken or shared.get(name, part) != part for name, part in own.items()):
            return custom(kind, suffix + "_")  # a name would have had two meanings
        shared.update(own)
        return schema or {"title": "Any"}  # msgspec takes an empty schema for a failure

    (root,), definitions = msgspec.json.schema_components([kind], schema_hook=custom)
    definitions |= shared
    if "$ref" in root and json.dumps(root["$ref"]) not in json.dumps(definitions):  # not recursive
        root = definitions.pop(root["$ref"].rpartition("/")[2])
    return root | ({"$defs": definitions} if definitions else {})


@cache
def _schema_generator(for_reading: bool) -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Json:
            """A string, as for msgspec. Whatever parses a JSON number on its way may round it."""
            with_bounds = super().decimal_schema(schema).get("anyOf", [{}])[0]
            return {**with_bounds, "type": "string", "format": "decimal"}

        def generate_inner(self, schema: Any) -> Json:
            written = super().generate_inner(schema)
            if for_reading and schema["type"] in _VALIDATOR_FIRST:
                module = getattr(schema["function"]["function"], "__module__", None) or ""
                if module.partition(".")[0] not in _PYDANTIC_PACKAGES:
                    return written | {HAS_OWN_READER: True}
            return written

    return Generator


def decode(value: Any, kind: Any) -> Any:
    """JSON data as a `kind` that has been through `for_msgspec`. Raises `ValueError`."""
    return msgspec.json.decode(dump_json(value), type=kind, dec_hook=_custom_value)


def _custom_value(kind: Any, value: Any) -> Any:
    if not _is_model(kind):
        return kind(value)
    from pydantic import ValidationError

    try:
        return _validator(kind)(json.dumps(value))
    except ValidationError as error:  # its own text has several lines and a link for each fault
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
        raise ValueError("; ".join(fault.removeprefix(": ") for fault in faults)) from error


@lru_cache(maxsize=256)
def _validator(kind: Any) -> Callable[[str], Any]:
    adapter = _adapter(kind)
    # The schema shows a field with an `AliasPath` under its own name, which Pydantic would ignore.
    options = {"by_name": True} if _has_alias_path(adapter.core_schema) else {}
    return partial(adapter.validate_json, **options)


def _has_alias_path(core_schema: object) -> bool:
    if isinstance(core_schema, dict):
        is_path = isinstance(core_schema.get("validation_alias"), list)
        return is_path or any(map(_has_alias_path, core_schema.values()))
    return isinstance(core_schema, list | tuple) and any(map(_has_alias_path, core_schema))


def encode(value: Any) -> Any:
    """`value` as JSON data, in the form that `decode` reads. Raises `TypeError` or `ValueError`.

    Bytes stay bytes, unless they are a field of a class, whose schema says how they are written.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict):
        fields = {_key(key): encode(item) for key, item in value.items()}
        if len(fields) < len(value):
            raise ValueError(_KEYS_COLLIDE)
        return fields
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(encode, value))
    if dataclasses.is_dataclass(value) and (adapter := _dataclass_adapter(value.__class__)):
        return encode(_dumped(partial(adapter.dump_python, value)))
    return encode(msgspec.to_builtins(value, enc_hook=_custom_data))


def _key(key: object) -> str:
    if isinstance(plain := encode(key), list | dict | bytes):
        raise TypeError(f"a key is a {type(key).__name__}")
    return plain if isinstance(plain, str) else json.dumps(plain)


def _custom_data(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return _dumped(value.model_dump)
    if hasattr(value, "get_secret_value"):
        return MASK
    if is_from_pydantic(value):  # such as a URL
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _dumped(dump: Callable[..., Any]) -> Any:
    data = dump(mode="json", by_alias=True)
    with suppress(TypeError):  # a set of models has no other form than JSON
        return _with_losses_undone(data, dump(mode="python", by_alias=True))
    return data


def _with_losses_undone(data: Any, original: Any) -> Any:
    """Pydantic's JSON has null for some infinities and NaNs, and one key for both 1 and "1"."""
    if data is None and isinstance(original, float) and not math.isfinite(original):
        return original
    if isinstance(data, dict) and isinstance(original, dict):
        if len(data) == len(original):
            values = map(_with_losses_undone, data.values(), original.values())
            return dict(zip(data, values, strict=True))
        if not all(isinstance(key, str) for key in original):
            raise ValueError(_KEYS_COLLIDE)
    if isinstance(data, list) and isinstance(original, list | tuple) and len(data) == len(original):
        return list(map(_with_losses_undone, data, original))
    return data


@lru_cache(maxsize=256)
def _dataclass_adapter(kind: type) -> Any:
    """Pydantic's, if it is Pydantic that would read this class."""
    with suppress(*_NO_SCHEMA):  # a result needs no schema
        if isinstance(stand_in := for_msgspec(kind), _PydanticType):
            return stand_in.adapter
    return None


class _PydanticType(type):
    """Stands in for any annotation that Pydantic reads, so that msgspec passes it to our hooks."""

    adapter: Any

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec asks this of whatever a hook returns


def _is_model(kind: type) -> bool:
    return isinstance(kind, _PydanticType) or hasattr(kind, "model_json_schema")


def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return kind.adapter if isinstance(kind, _PydanticType) else TypeAdapter(kind)


def for_msgspec(kind: Any) -> Any:
    """`kind`, or a stand-in where only Pydantic can read it."""
    parts = _parts(kind, set())
    if not any(is_from_pydantic(part) or hasattr(part, "__pydantic_validator__") for part in parts):
        return kind
    from pydantic import TypeAdapter

    kind = _for_pydantic(kind)
    if any(isinstance(part, msgspec.Meta | type(msgspec.Struct)) for part in _parts(kind, set())):
        raise TypeError("a class mixes Pydantic with msgspec, and each ignores the other's bounds")
    return _PydanticType("Model", (), {"adapter": TypeAdapter(kind)})


def is_from_pydantic(thing: object) -> bool:
    owner = thing if isinstance(thing, type) else type(thing)
    return owner.__module__.partition(".")[0] in _PYDANTIC_PACKAGES


def _parts(kind: Any, seen: set[type], in_field: bool = False) -> Iterator[Any]:
    """`kind`, and every type, annotation and default inside it."""
    if hasattr(kind, "model_json_schema"):
        if not in_field:  # as a field of another class, the hooks above serve a model
            yield kind
        return
    yield kind
    if isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        for part in _field_annotations(kind):
            yield from _parts(part, seen, True)
    for part in get_args(kind):
        yield from _parts(part, seen, in_field)


def _field_annotations(kind: type) -> list[Any]:
    """With a dataclass's defaults, since one may be a Pydantic `Field`."""
    if dataclasses.is_dataclass(kind):
        defaults = [field.default for field in dataclasses.fields(kind)]
    elif issubclass(kind, dict | tuple | msgspec.Struct):
        defaults = []
    else:
        return []
    return [*get_type_hints(kind, include_extras=True).values(), *defaults]


def _for_pydantic(kind: Any) -> Any:
    if isinstance(kind, msgspec.Meta):
        from pydantic import Field

        bounds = {name: getattr(kind, name) for name in _BOUNDS}
        return Field(description=kind.description, **bounds)
    if typing.is_typeddict(kind):  # before Python 3.12, Pydantic takes only the backport
        from typing_extensions import TypedDict

        make: Any = TypedDict
        fields = {
            name: (Required if name in kind.__required_keys__ else NotRequired)[_for_pydantic(hint)]
            for name, hint in get_type_hints(kind, include_extras=True).items()
        }
        return make(kind.__name__, fields)
    parts = tuple(map(_for_pydantic, get_args(kind)))
    if parts == get_args(kind):
        return kind
    origin: Any = get_origin(kind)
    return (Union if origin is UnionType else origin)[parts if parts[1:] else parts[0]]
