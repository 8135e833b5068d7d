"""What a function's signature and docstring tell the model, and an input as its arguments."""

import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, get_args

import msgspec

from .._json import Json
from .._schema.convert import decode, for_msgspec, is_from_pydantic, json_schema
from .._schema.rewrite import standard_schema

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ABSENT = object()

_PARAMETERS = r"(?:keyword\ )?(?:args|arguments)|parameters|params"
_RESULTS = r"returns?|yields|raises"
_TITLE = rf"(?:{_PARAMETERS}|{_RESULTS})"
_INDENTED = r"(?:(?!\ *:(?:param|arg|type|returns?|rtype|raises?)\b)[ \t].*\n|\n)*"
_SECTION = rf"""(?imx)
    ^(?:{_PARAMETERS}) :?\ *\n \ *---.*\n (?P<numpy> (?:(?!{_TITLE}:?\ *\n\ *---).*\n)* )
  | ^(?:{_RESULTS})    :?\ *\n \ *---.*\n            (?:(?!{_TITLE}:?\ *\n\ *---).*\n)*
  | ^(?:{_PARAMETERS}) :\ *\n+ (?P<google> (?=[ \t]){_INDENTED} | (?:(?!{_TITLE}:\ *\n).*\n)* )
  | ^(?:{_RESULTS})    :\ *\n {_INDENTED}
  | ^\ *(?P<sphinx> :(?:param|arg)\ (?:[^:\n]*\ )?\w+:.*\n {_INDENTED} )
  | ^\ *:(?:type|returns?|rtype|raises?)\b.*\n {_INDENTED}
"""


def layers(function: Any) -> Iterator[Any]:
    """`function`, and each one inside it: under a partial, a bound method or a decorator."""
    for _ in range(sys.getrecursionlimit()):  # a mock has every attribute
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif (function := getattr(function, "__wrapped__", None)) is None:
            return


def bound_keywords(function: Callable[..., Any]) -> set[str]:
    """Python lets a caller replace what a partial has bound. The model may not, nor see it."""
    partials = (layer for layer in layers(function) if isinstance(layer, partial))
    return {name for each in partials for name in each.keywords}


def is_unbound_method(function: Callable[..., Any]) -> bool:
    if not inspect.isfunction(function):
        return False
    owner = function.__qualname__.rpartition(".")[0]
    first = list(inspect.signature(function).parameters.values())[:1]
    takes_self = any(p.name in ("self", "cls") and p.annotation is p.empty for p in first)
    return takes_self and bool(owner) and not owner.endswith("<locals>")


class Signature:
    def __init__(self, function: Callable[..., Any], described: dict[str, str]) -> None:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        bound = bound_keywords(function)
        self._parameters = [
            _Parameter(p) for p in parameters if p.kind not in _VARIADIC and p.name not in bound
        ]
        fields = [(f"field{at}", p.kind, p.field) for at, p in enumerate(self._parameters)]
        self._struct = msgspec.defstruct("Input", fields, kw_only=True, forbid_unknown_fields=True)
        self.schema = json_schema(self._struct)
        del self.schema["title"]
        for parameter in self._parameters:
            field = self.schema["properties"][parameter.key]
            if described.get(parameter.name):
                field.setdefault("description", described[parameter.name])
            if isinstance(parameter.default, str | int | float):
                field["default"] = msgspec.to_builtins(parameter.default)

    @cached_property
    def reading_schema(self) -> Json:
        return standard_schema(json_schema(self._struct, for_reading=True))

    def arguments(self, value: Json) -> tuple[list[Any], Json]:
        """Positional and keyword arguments. Raises `ValueError` if `value` does not fit."""
        values = msgspec.structs.astuple(decode(value, self._struct))
        given = list(zip(self._parameters, values, strict=True))
        return [argument for p, argument in given if p.is_positional], _keywords(given)

    def defaults(self, positional: int) -> Json:
        """For a direct call, in which Python would pass a `Field` itself as the default."""
        rest = self._parameters[positional:]
        return _keywords([(p, p.make_default()) for p in rest if p.make_default])


def _keywords(given: "list[tuple[_Parameter, Any]]") -> Json:
    return {p.name: value for p, value in given if not p.is_positional and value is not _ABSENT}


class _Parameter:
    """A parameter, with what a Pydantic `Field` says in its annotation or as its default."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        kind = Any if parameter.annotation is parameter.empty else parameter.annotation
        self.name = self.key = parameter.name
        self.is_positional = parameter.kind is parameter.POSITIONAL_ONLY
        self.default = parameter.default
        self.make_default: Callable[[], Any] | None = None
        if any(map(_is_field, (parameter.default, *get_args(kind)))):
            kind = self._read_field(kind)
        elif parameter.default is not parameter.empty:  # a decorator may fill in an absent keyword
            self.make_default = lambda: parameter.default if self.is_positional else _ABSENT
        self.kind = for_msgspec(kind)
        # The default may be any object, so it stays out of msgspec's sight.
        factory: Any = self.make_default or msgspec.NODEFAULT
        self.field = msgspec.field(name=self.key, default_factory=factory)

    def _read_field(self, kind: Any) -> Any:
        """Takes over the name and the default, and returns the type with all the rest."""
        from pydantic import Field, create_model

        default = Field() if self.default is inspect.Parameter.empty else self.default
        info = create_model("Parameter", value=(kind, default)).model_fields["value"]
        self.key, self.default = info.alias or self.name, info.default
        if not info.is_required():
            self.make_default = partial(
                info.get_default, call_default_factory=True, validated_data={}
            )
        kept = ("title", "description", "examples", "json_schema_extra", "discriminator")
        rest = Field(**{name: getattr(info, name) for name in kept})
        return Annotated[info.annotation, *info.metadata, rest]


def _is_field(thing: object) -> bool:
    return is_from_pydantic(thing) and hasattr(thing, "is_required")


def read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The tool's description and each parameter's, from Google, NumPy or Sphinx style.

    The description of `docstring_parser` ends at the first section. But examples and notes further
    down are meant for the model too, so ours is the docstring less parameters and results.
    """
    text = docstring + "\n"
    described: dict[str, str] = {}
    for section in re.finditer(_SECTION, text):
        if style := section.lastgroup:
            described |= _parameters(style, textwrap.dedent(section[style]))
    return re.sub(_SECTION, "", text).strip(), described


def _parameters(style: str, section: str) -> dict[str, str]:
    from docstring_parser import ParseError, google, numpydoc, rest

    if style == "numpy":
        parse, texts = numpydoc.parse, [f"\nParameters\n----------\n{section}"]
    elif style == "sphinx":
        parse, texts = rest.parse, [f"\n{_one_line(section)}"]
    else:  # entry by entry, since the parser gives up on a section with one badly indented line
        entries = re.split(r"\n(?=\**\w+ *(?:\(.*\))? *(?::|\n))", section)
        parse, texts = google.parse, [f"\nArgs:\n  {_one_line(entry)}" for entry in entries]
    described = {}
    for text in texts:
        with suppress(ParseError):
            for parameter in parse(text).params:
                described[parameter.arg_name.strip()] = _one_line(parameter.description or "")
    return described


def _one_line(text: str) -> str:
    return " ".join(text.split())
