"""A function that the model can call."""

import difflib
import functools
import inspect
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

import msgspec

from .._client.arguments import json_copy
from .._json import Json
from .._schema.convert import making_schema_of
from .._schema.rewrite import standard_schema, strict_schema, tool_schema
from .._schema.validation import checker, read_json
from .._types.errors import UsageError
from .results import MAX_RESULT_BYTES
from .signature import Signature, bound_keywords, is_unbound_method, layers, read_docstring

MAX_NAME_LENGTH = 128

# Each of rillet's own options, and what a keyword that was meant as it would hold.
_OPTIONS = {
    "accept_repaired": "repair",
    "read_only": "read.?only",
    "idempotent": "idempot",
    "requires_approval": "approv|confirm",
    "timeout": "time.?(out|limit)",
    "max_result_bytes": "max.?result.?(size|char|len)",
}

P = ParamSpec("P")
R = TypeVar("R")


class Tool(Generic[P, R]):
    """A function with a name, a description and a schema. It can still be called directly.

    What is not given comes from the function: its name, its docstring, its annotations. With
    `accept_repaired`, it also runs on what a cut call's input gives once it is closed.

    A `read_only` tool changes nothing, so it may run beside others like it. An `idempotent` one
    does no harm by running twice. One that `requires_approval` never runs without `approve=`.
    After `timeout` seconds the model gets an error result. It gets a result's text up to
    `max_result_bytes`, and a note on the rest. The API is sent none of these.

    `fields` go into the definition as they are: `strict`, `cache_control`, `eager_input_streaming`.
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
        read_only: bool = False,
        idempotent: bool = False,
        requires_approval: bool = False,
        timeout: float | None = None,
        max_result_bytes: int = MAX_RESULT_BYTES,
        **fields: Any,
    ) -> None:
        self.name = name or getattr(function, "__name__", "")
        is_valid = re.fullmatch(r"[A-Za-z0-9_-]+", self.name) and len(self.name) <= MAX_NAME_LENGTH
        if not (callable(function) and is_valid):
            raise UsageError(
                f"{self.name!r} is not a function with a tool's name. Give name=, "
                f"of up to {MAX_NAME_LENGTH} letters, digits, underscores and hyphens."
            )
        if is_unbound_method(function):
            raise UsageError(
                f"{function.__qualname__} is a method, and has no object to run on. Leave it "
                f"undecorated, and give tools= rillet.Tool(your_object.{function.__name__})."
            )
        _check_fields(fields)
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < threading.TIMEOUT_MAX
        ):
            raise UsageError(f"timeout must be seconds above 0, or None, not {timeout!r}.")
        if not (isinstance(max_result_bytes, int) and max_result_bytes > 0):
            raise UsageError(f"max_result_bytes must be 1 or more, not {max_result_bytes!r}.")
        functools.update_wrapper(self, function, updated=())
        self._is_built_in = fields.get("type") not in (None, "custom")
        documented = function.func if isinstance(function, functools.partial) else function
        docstring = None if self._is_built_in else inspect.getdoc(documented)
        summary, described = read_docstring(docstring) if docstring else ("", {})
        self.function = function
        self.description = summary if description is None else description
        self.accept_repaired = accept_repaired
        self.max_result_bytes = max_result_bytes
        self.read_only = bool(read_only)
        self.idempotent = bool(idempotent or read_only)
        # A tool that is wrapped again, as under "function" in a dict, keeps its safeguards.
        inner = next((layer for layer in layers(function) if isinstance(layer, Tool)), None)
        self.requires_approval: bool = bool(
            requires_approval or (inner and inner.requires_approval)
        )
        self.timeout: float | None = timeout or (inner.timeout if inner else None)
        self._fields: Json = json_copy(fields)
        with making_schema_of(f"The {'strict ' if fields.get('strict') else ''}tool {self.name}"):
            if input_schema is None and self._is_built_in and _takes_any_keyword(function):
                input_schema = {"type": "object"}
            self._signature = Signature(function, described) if input_schema is None else None
            self.input_schema = self._signature.schema if self._signature else input_schema or {}
            self._adapt_schema()

    def _adapt_schema(self) -> None:
        self._standard = standard_schema(msgspec.to_builtins(dict(self.input_schema)))
        self._sent_schema, self._original_names = tool_schema(self._standard)
        if self._fields.get("strict") and not self._is_built_in:
            self._sent_schema = strict_schema(self._sent_schema)
        if examples := self._fields.get("input_examples"):  # the API holds them to that schema
            names = {original: new for new, original in self._original_names.items()}
            self._fields["input_examples"] = json.loads(
                json.dumps(examples),
                object_pairs_hook=lambda pairs: {names.get(key, key): item for key, item in pairs},
            )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        defaults = self._signature.defaults(len(args)) if self._signature else {}
        function: Callable[..., R] = self.function
        return function(*args, **defaults | kwargs)

    def to_param(self) -> Json:
        """The definition, as a request's `tools` holds it."""
        definition: Json = {"name": self.name}
        if self.description:
            definition["description"] = self.description
        if not self._is_built_in:
            definition["input_schema"] = self._sent_schema
        return definition | self._fields

    def _bind(self, text: str) -> tuple[Callable[[], Any], Json]:
        """The call for one input, and that input as it was read. Raises `ValueError`."""
        value = read_json(
            text,
            self._signature.reading_schema if self._signature else self._standard,
            is_typed=self._signature is not None,
            corrects_case=bool(self._fields.get("strict")),
            original_names=self._original_names,
        )
        if self._signature:
            positional, keywords = self._signature.arguments(value)
            return functools.partial(self.function, *positional, **keywords), value
        self._check(value)
        hidden = bound_keywords(self.function) - self._standard.get("properties", {}).keys()
        if given := hidden & value.keys():
            raise ValueError(f"there is no field {min(given)!r}")
        return functools.partial(self.function, **value), value

    @functools.cached_property
    def _check(self) -> Callable[[Any], None]:
        return checker(self.input_schema, self._standard)

    def __repr__(self) -> str:
        return f"<rillet.Tool {self.name}>"


Tools = dict[str, Tool[..., Any]]


def as_tool(item: Any) -> Any:
    """A function becomes a tool. A plain definition, such as a server tool's, passes through."""
    if isinstance(item, Mapping) and "function" in item:
        return Tool(**item)
    if isinstance(item, Mapping):
        _check_fields(item)
    return Tool(item) if callable(item) and not isinstance(item, Tool) else item


def functions_in(definitions: Iterable[Any]) -> Tools:
    tools: Tools = {}
    for item in map(as_tool, definitions):
        if isinstance(item, Tool) and tools.setdefault(item.name, item) is not item:
            raise UsageError(f"Two tools are named {item.name}. Give one of them another name=.")
    return tools


def _check_fields(fields: Iterable[str]) -> None:
    """Refuses a field for the API that was meant for rillet, and so would have no effect."""
    for field in map(str, fields):
        if field in _OPTIONS:
            raise UsageError(f'{field} is for a tool that rillet runs, which has a "function".')
        meant = [option for option, sign in _OPTIONS.items() if re.search(sign, field.lower())]
        if meant := meant or difflib.get_close_matches(field.lower(), _OPTIONS, cutoff=0.85):
            raise UsageError(f"A tool has no option {field}. Did you mean {meant[0]}?")


def refusal_in(verdict: object) -> str | None:
    """What the model is told for an answer of `approve`; `None` if that allows the call."""
    if isinstance(verdict, str) or not verdict:
        return f"The call was refused. {verdict or ''}".strip()
    if verdict is True or getattr(verdict, "dtype", None) == "bool":  # as NumPy has it
        return None
    raise UsageError(
        f"approve returned a value of the type {type(verdict).__name__}, so the call was not run. "
        "Return True, False, or a string with the reason to refuse."
    )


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
