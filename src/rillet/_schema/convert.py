"""Python types as JSON schemas, and JSON as values of those types.

msgspec does the work, except for a type that mentions Pydantic, which is left to Pydantic.
"""

import dataclasses
import json
import typing
from collections.abc import Iterator
from pathlib import PurePath
from types import UnionType
from typing import Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import msgspec

from .._json import Json, dump_json

NO_SCHEMA = (TypeError, NameError, ValueError, RuntimeError, ImportError)
"""What msgspec and Pydantic raise for a type that they cannot read."""

_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")
_META_FIELDS = (
    "gt",
    "ge",
    "lt",
    "le",
    "multiple_of",
    "pattern",
    "min_length",
    "max_length",
    "description",
)


def json_schema(kind: Any) -> Json:
    """The schema of a type that has been through `for_msgspec`."""
    from_pydantic: Json = {}

    def custom(kind: type[Any]) -> Json:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if not hasattr(kind, "model_json_schema"):
            raise NotImplementedError
        schema: Json = kind.model_json_schema()
        from_pydantic.update(schema.pop("$defs", {}))
        return schema or {"title": "Any"}  # msgspec takes an empty schema for a failure

    (root,), definitions = msgspec.json.schema_components([kind], schema_hook=custom)
    definitions |= from_pydantic
    if (reference := root.get("$ref")) and f'"{reference}"' not in json.dumps(
        definitions, ensure_ascii=False
    ):
        root = definitions.pop(reference.rpartition("/")[2])
    return root | ({"$defs": definitions} if definitions else {})


def decode(value: Any, kind: Any) -> Any:
    """JSON data as a `kind` that has been through `for_msgspec`. Raises `ValueError`."""
    try:
        return msgspec.json.decode(dump_json(value), type=kind, dec_hook=_custom_value)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _custom_value(kind: type[Any], value: Any) -> Any:
    if not hasattr(kind, "model_validate_json"):
        return kind(value)
    from pydantic import ValidationError

    try:
        return kind.model_validate_json(json.dumps(value))
    except ValidationError as error:  # its own text has several lines and a link for each fault
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
        raise ValueError("; ".join(fault.removeprefix(": ") for fault in faults)) from error


class _PydanticType(type):
    """Gives any annotation that Pydantic reads the face of a model."""

    adapter: Any

    def model_json_schema(cls) -> Any:
        return cls.adapter.json_schema()

    def model_validate_json(cls, text: str) -> Any:
        return cls.adapter.validate_json(text)

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec asks this of whatever a hook returns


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

        return Field(**{name: getattr(kind, name) for name in _META_FIELDS})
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
