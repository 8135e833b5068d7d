"""A function's parameters as a JSON schema, and an input as its arguments.

A parameter that mentions a Pydantic model is left to Pydantic, which its author has imported.
"""

import inspect
import json
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, get_args

import msgspec

from .._json import Json, dump_json
from .._types.errors import UsageError

_REFERENCE = "#/$defs/{name}"


class Signature:
    def __init__(self, name: str, function: Callable[..., Any], described: dict[str, str]) -> None:
        self._definitions: Json = {}
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            self._parameters = [p for p in parameters if p.kind not in _VARIADIC]
            self._struct = msgspec.defstruct(
                "Input",
                [_field(position, p) for position, p in enumerate(self._parameters)],
                kw_only=True,
                forbid_unknown_fields=True,
            )
            self.schema = self._schema(described)
        except (TypeError, NameError, ValueError) as error:
            raise UsageError(
                f"The parameters of the tool {name} have no JSON schema ({error}). Annotate them "
                "with JSON types, dataclasses or Pydantic models, or give an input_schema."
            ) from error

    def _schema(self, described: dict[str, str]) -> Json:
        (root,), definitions = msgspec.json.schema_components(
            [self._struct], schema_hook=self._custom_schema, ref_template=_REFERENCE
        )
        schema: Json = definitions.pop(root["$ref"].rpartition("/")[2])
        del schema["title"]
        for parameter in self._parameters:
            field = schema["properties"][parameter.name]
            if described.get(parameter.name):
                field.setdefault("description", described[parameter.name])
            if isinstance(parameter.default, str | int | float):
                field["default"] = msgspec.to_builtins(parameter.default)
        definitions |= self._definitions
        return schema | ({"$defs": definitions} if definitions else {})

    def _custom_schema(self, kind: type[Any]) -> Json:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if not hasattr(kind, "model_json_schema"):
            raise NotImplementedError
        schema: Json = kind.model_json_schema()
        self._definitions |= schema.pop("$defs", {})
        return schema

    def arguments(self, value: Json) -> tuple[list[Any], Json]:
        """Positional and keyword arguments. Raises `ValueError` if `value` does not fit."""
        try:
            given = msgspec.json.decode(dump_json(value), type=self._struct, dec_hook=_custom_value)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        positional, keywords = [], {}
        for parameter, argument in zip(
            self._parameters, msgspec.structs.astuple(given), strict=True
        ):
            if isinstance(argument, _Pydantic):
                argument = argument.value
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(parameter.default if argument is _ABSENT else argument)
            elif argument is not _ABSENT:
                keywords[parameter.name] = argument
        return positional, keywords


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ABSENT = object()


class _Pydantic:
    """Stands in for an annotation that Pydantic reads, and holds the value that it gives."""

    adapter: Any

    def __init__(self, given: Any) -> None:
        self.value = self.adapter.validate_json(json.dumps(given))

    @classmethod
    def model_json_schema(cls) -> Any:
        return cls.adapter.json_schema()


def _mentions_model(kind: Any) -> bool:
    return hasattr(kind, "model_json_schema") or any(map(_mentions_model, get_args(kind)))


def _field(position: int, parameter: inspect.Parameter) -> tuple[str, Any, Any]:
    """An absent argument is left to the function's own default, which may be any object."""
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    if _mentions_model(kind):
        kind = type("Model", (_Pydantic,), {"adapter": sys.modules["pydantic"].TypeAdapter(kind)})
    if parameter.default is parameter.empty:
        return f"field{position}", kind, msgspec.field(name=parameter.name)
    return (
        f"field{position}",
        kind,
        msgspec.field(name=parameter.name, default_factory=lambda: _ABSENT),
    )


def _custom_value(kind: type[Any], value: Any) -> Any:
    # Only a model inside a dataclass or a TypedDict arrives here as itself.
    is_model = hasattr(kind, "model_validate_json")
    return kind.model_validate_json(json.dumps(value)) if is_model else kind(value)
