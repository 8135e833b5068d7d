"""A function that the model can call."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from .._json import Json
from .._schema.strict import strict_schema
from .._types.errors import UsageError
from .descriptions import read_docstring
from .signature import Signature

MAX_NAME_LENGTH = 128

P = ParamSpec("P")
R = TypeVar("R")


class Tool(Generic[P, R]):
    """A function with a name, a description and a schema. It can still be called directly.

    What is not given comes from the function: its name, its docstring, its annotations. With
    `accept_repaired`, it also runs on what a cut call's input gives once it is closed. `fields`
    go into the definition as they are: `strict`, `cache_control`, `eager_input_streaming`.
    With the `type` of a tool that Anthropic defines, nothing but the name is added to them.
    """

    _needs_event_loop = False

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Json | None = None,
        accept_repaired: bool = False,
        **fields: Any,
    ) -> None:
        self.name = name or getattr(function, "__name__", "")
        is_valid = re.fullmatch(r"[A-Za-z0-9_-]+", self.name) and len(self.name) <= MAX_NAME_LENGTH
        if not (callable(function) and is_valid):
            raise UsageError(
                f"{self.name!r} is not a function with a tool's name. Give name=, "
                f"of up to {MAX_NAME_LENGTH} letters, digits, underscores and hyphens."
            )
        functools.update_wrapper(self, function, updated=())
        self._is_built_in = fields.get("type") not in (None, "custom")
        documented = function.func if isinstance(function, functools.partial) else function
        docstring = None if self._is_built_in else inspect.getdoc(documented)
        summary, described = read_docstring(docstring) if docstring else ("", {})
        self.function = function
        self.description = summary if description is None else description
        self.accept_repaired = accept_repaired
        self._fields = fields
        self._signature = None
        if input_schema is None and self._is_built_in and _takes_any_keyword(function):
            input_schema = {"type": "object"}
        if input_schema is None:
            self._signature = Signature(self.name, function, described)
            input_schema = self._signature.schema
        self.input_schema = input_schema
        self.to_param()  # a schema that cannot be strict fails here, and not in a request

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        defaults = self._signature.field_defaults(len(args)) if self._signature else {}
        function: Callable[..., R] = self.function
        return function(*args, **defaults | kwargs)

    def to_param(self) -> Json:
        """The definition, as a request's `tools` holds it."""
        definition: Json = {"name": self.name}
        if self.description:
            definition["description"] = self.description
        if not self._is_built_in:
            schema = self.input_schema
            if self._fields.get("strict"):
                schema = strict_schema(schema, f"The strict tool {self.name}")
            definition["input_schema"] = schema
        return definition | self._fields

    def _bind(self, value: Json) -> Callable[[], Any]:
        """The call for one input. Raises `ValueError` if the input does not fit."""
        if self._signature:
            positional, keywords = self._signature.arguments(value)
            return functools.partial(self.function, *positional, **keywords)
        from .._schema.validation import check

        check(value, self.input_schema)
        return functools.partial(self.function, **value)

    def __repr__(self) -> str:
        return f"<rillet.Tool {self.name}>"


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


@overload
def tool(function: Callable[P, R], /, **options: Any) -> Tool[P, R]: ...
@overload
def tool(**options: Any) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a `Tool` of a typed function, sync or async. `options` are `Tool`'s keywords."""
    function = function or options.pop("function", None)
    return Tool(function, **options) if function else functools.partial(Tool, **options)
