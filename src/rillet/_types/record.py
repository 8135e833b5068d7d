"""A read-only, attribute-style view of a JSON object that keeps every field it was given."""

import json
from collections.abc import KeysView
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, get_args

import msgspec

from .._json import Json

# Fields that hold a tool's input, where a null is a value like any other.
_USER_DATA = ("input", "snapshot")


class Serializable:
    """Reading by key, and the official SDK's spellings of `to_dict()`."""

    __slots__ = ()

    def _as_dict(self) -> Any:
        return msgspec.to_builtins(self)

    def to_dict(self, *, mode: str = "python", exclude_none: bool = False, **_: Any) -> Json:
        """A fresh copy, in the wire's shape. It is JSON data, whatever the `mode`."""
        fields: Json = _without_nulls(self._as_dict()) if exclude_none else self._as_dict()
        return fields

    model_dump = to_dict

    def __getitem__(self, key: str) -> Any:
        return self._as_dict()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> KeysView[str]:
        return self.to_dict().keys()

    def to_json(self, *, indent: int | None = 2, **options: Any) -> str:
        return self.model_dump_json(indent=indent, **options)

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.to_dict(**options), indent=indent, ensure_ascii=False)


class Record(Serializable):
    """Fields read as attributes or by key.

    An annotated field that did not arrive is `None`. One annotated as a record has that class.
    """

    _wire: Json
    _annotated: ClassVar[dict[str, Any]] = {}

    def __init__(self, wire: Json, /, **local: Any) -> None:
        """`local` attributes are our own bookkeeping, which `to_dict()` leaves out."""
        self.__dict__.update(local, _wire=wire)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._annotated = cls._annotated | cls.__annotations__

    def _field(self, name: str) -> Any:
        if not name.startswith("_"):
            key = name.removesuffix("_")  # `from_` reads the field `from`
            if key in self._wire:
                value = self._wire[key]
                if isinstance(value, str | int):  # so that the next read is a plain one
                    self.__dict__[name] = value
                return _view(value, self._annotated.get(key))
            if key in self._annotated:
                return None
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    if not TYPE_CHECKING:  # a type checker that saw it would pass any misspelt name
        __getattr__ = _field

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; change a to_dict() copy")

    __delattr__ = __setattr__

    def __getitem__(self, key: str) -> Any:
        return msgspec.to_builtins(self._wire[key])

    def keys(self) -> KeysView[str]:
        return self._wire.keys()

    def __eq__(self, other: object) -> bool:
        return self._wire == (other._wire if isinstance(other, Record) else other)

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self._wire.items())
        return f"{type(self).__name__}({fields})"

    def _as_dict(self) -> Any:
        return msgspec.to_builtins(self._wire)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in _USER_DATA else _without_nulls(item)
        for key, item in value.items()
        if item is not None
    }


def _view(value: Any, annotation: Any = None) -> Any:
    if isinstance(value, dict):
        is_record = isinstance(annotation, type) and issubclass(annotation, Record)
        return annotation(value) if is_record else Record(value)
    if isinstance(value, list):
        return [_view(item) for item in value]
    return value


def wire_of(record: Record) -> Json:
    """The record's own fields, not a copy: for the core, which never changes them."""
    return record._wire


def classes_by_type(union: object) -> dict[str, Any]:
    """The records of a union, under each `type` that their annotations allow."""
    records = [kind for kind in get_args(union) if issubclass(kind, Record)]
    return {name: kind for kind in records for name in get_args(kind._annotated["type"])}
