"""A read-only, attribute-style view of a JSON object that keeps every field it was given."""

import json
from collections.abc import KeysView
from typing import Any, ClassVar, NoReturn

import msgspec

from .._json import Json, without_nulls


class Serializable:
    """The official SDK's spellings of `to_dict()`."""

    __slots__ = ()

    def to_dict(self) -> Json:
        """A fresh copy, in the wire's shape."""
        copy: Json = msgspec.to_builtins(self)
        return copy

    def to_json(self, *, indent: int | None = 2) -> str:
        return self.model_dump_json(indent=indent)

    def model_dump(self, *, exclude_none: bool = False, **_: Any) -> Json:
        fields = self.to_dict()
        return without_nulls(fields) if exclude_none else fields

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.model_dump(**options), indent=indent, ensure_ascii=False)


class Record(Serializable):
    """Fields read as attributes or by key. An annotated field that did not arrive is `None`."""

    _wire: Json
    _annotated: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, wire: Json, /, **local: Any) -> None:
        """`local` attributes are our own bookkeeping, which `to_dict()` leaves out."""
        self.__dict__.update(local, _wire=wire)

    def __init_subclass__(cls) -> None:
        cls._annotated |= frozenset(cls.__annotations__)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            key = name.removesuffix("_")  # `from_` reads the field `from`
            if key in self._wire:
                value = self._wire[key]
                if isinstance(value, str | int):  # so that the next read is a plain one
                    self.__dict__[name] = value
                return _view(value)
            if key in self._annotated:
                return None
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; change a to_dict() copy")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __getitem__(self, key: str) -> Any:
        return msgspec.to_builtins(self._wire[key])

    def __contains__(self, key: object) -> bool:
        return key in self._wire

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._wire else default

    def keys(self) -> KeysView[str]:
        return self._wire.keys()

    def __eq__(self, other: object) -> bool:
        return self._wire == (other._wire if isinstance(other, Record) else other)

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self._wire.items())
        return f"{type(self).__name__}({fields})"

    def to_dict(self) -> Json:
        """A fresh copy, in the wire's shape, with every field that arrived."""
        copy: Json = msgspec.to_builtins(self._wire)
        return copy


def _view(value: Any) -> Any:
    if isinstance(value, dict):
        return Record(value)
    if isinstance(value, list):
        return [_view(item) for item in value]
    return value


def wire_of(record: Record) -> Json:
    """The record's own fields, not a copy: for the core, which never changes them."""
    return record._wire
