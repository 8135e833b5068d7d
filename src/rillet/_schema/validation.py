"""The JSON that a model wrote, held against a schema: each value unchanged, or refused."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

from .._json import Json
from .rewrite import resolve

_MAX_MESSAGE = 500
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
    list: "array",
    dict: "object",
}
# What Pydantic writes in place of a secret.
MASK = "*" * 10
HAS_OWN_READER = "x-has-own-reader"
"""Marks a part of a schema whose value goes to the user's validator before it goes to Pydantic."""
# Strings that Pydantic would take for a number or a boolean, and for the seconds since 1970.
_SPELT_OUT = re.compile(
    r"(?i)[-+.\s\d_e]+|\W*(?:inf|infinity|nan|true|false|yes|no|on|off|[tfyn])\s*"
)
_TIMESTAMP = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_SECONDS_IN_A_DAY = 86_400


def read_json(
    text: str,
    standard: Json,
    *,
    is_typed: bool,
    corrects_case: bool,
    original_names: Mapping[str, str] | None = None,
) -> Any:
    """The data in `text`, spelt so that whatever reads it next gets the values that were meant.

    So `3.0` for an integer is `3`, and a decimal is a string with all its digits. If the data
    `is_typed`, it is on its way to msgspec or Pydantic, and what they would silently change raises
    `ValueError`. Any other fault is left for them, or for `checker`, to find.
    """
    hook = partial(_object_of, original_names or {})
    data = json.loads(text, object_pairs_hook=hook, parse_float=_Number, parse_constant=_Number)
    reading = _Reader(standard, is_typed, corrects_case).read(data, standard)
    if reading.problem:
        raise ValueError(f"{reading.problem[:_MAX_MESSAGE]} - at `${reading.path}`")
    return json.loads(json.dumps(reading.value))  # with plain floats


class _Number(float):
    """A number with a fraction or an exponent, which keeps the digits that a float drops."""

    def __init__(self, text: str) -> None:
        self.exact = Decimal(text)
        if not math.isfinite(self) or (self.exact and not self):
            raise ValueError(f"the number {text[:_MAX_MESSAGE]} is out of range")


def _object_of(original_names: Mapping[str, str], pairs: list[tuple[str, Any]]) -> Json:
    fields: Json = {}
    for key, value in pairs:
        if fields.setdefault(original_names.get(key, key), value) != value:
            raise ValueError(f"the key {key[:_MAX_MESSAGE]!r} has two values")
    return fields


class _Fit(IntEnum):
    """From the best to the worst."""

    EXACT = auto()
    RESPELT = auto()
    OTHER_CASE = auto()
    WOULD_CHANGE = auto()
    WRONG = auto()
    OTHER_TYPE = auto()


class _Reading(NamedTuple):
    value: Any
    fit: _Fit = _Fit.EXACT
    problem: str = ""
    """Why the value must be refused here."""
    path: str = ""


class _Reader:
    """Follows the keywords that give a value its type, and none that only narrow it."""

    def __init__(self, root: Json, is_typed: bool, corrects_case: bool) -> None:
        self._root = root
        self._is_typed = is_typed
        self._corrects_case = corrects_case
        # Each branch of a recursive union would read the same children again. An entry holds its
        # value, so that no other gets that id.
        self._unions: dict[tuple[int, int, bool], tuple[Any, _Reading]] = {}

    def read(self, value: Any, schema: Any, has_own_reader: bool = False) -> _Reading:
        if not isinstance(schema, dict):
            return _Reading(value, _Fit.WRONG if schema is False else _Fit.EXACT)
        has_own_reader = has_own_reader or HAS_OWN_READER in schema
        read = partial(self.read, has_own_reader=has_own_reader)
        readings = [self._own_keywords(value, schema, has_own_reader)]
        target = [resolve(schema["$ref"], self._root)] if "$ref" in schema else []
        for member in target + schema.get("allOf", []):
            readings.append(read(readings[-1].value, member))
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            value = readings[-1].value
            if (key := (id(value), id(choices), has_own_reader)) not in self._unions:
                self._unions[key] = value, _best([read(value, each) for each in choices], value)
            readings.append(self._unions[key][1])
        return _combined(readings[-1].value, readings)

    def _own_keywords(self, value: Any, schema: Json, has_own_reader: bool) -> _Reading:
        is_plain_text = isinstance(value, str) and self._is_typed and not has_own_reader
        if is_plain_text and (converted := _conversion(value, schema)):
            return converted
        if "const" in schema or "enum" in schema:
            return self._choice(value, [schema["const"]] if "const" in schema else schema["enum"])
        found = _TYPE_NAMES.get(type(value), "number")
        allowed = schema.get("type", found)
        allowed = [allowed] if isinstance(allowed, str) else allowed
        if found in ("integer", "number"):
            return self._number(value, allowed, schema)
        if found not in allowed:
            return self._mismatch(value, _Fit.OTHER_TYPE, allowed)
        if found == "object" and schema.keys() & {"properties", "additionalProperties", "required"}:
            return self._object(value, schema, has_own_reader)
        if found == "array" and schema.keys() & {"prefixItems", "items"}:
            first, rest = schema.get("prefixItems", []), schema.get("items")
            read = partial(self.read, has_own_reader=has_own_reader)
            items = [
                _inside(f"[{at}]", read(item, first[at] if at < len(first) else rest))
                for at, item in enumerate(value)
            ]
            return _combined([item.value for item in items], items)
        if value == MASK and schema.get("writeOnly"):
            return self._would_change(value, "this is the mask of a secret, and not the secret")
        return _Reading(value)

    def _choice(self, value: Any, choices: list[Any]) -> _Reading:
        for choice in choices:
            if choice == value and isinstance(choice, bool) == isinstance(value, bool):
                return _Reading(choice)
        if self._corrects_case and isinstance(value, str):
            alike = {c for c in choices if isinstance(c, str) and c.casefold() == value.casefold()}
            if len(alike) == 1:
                return _Reading(alike.pop(), _Fit.OTHER_CASE)
        if type(value) in map(type, choices):  # a flag enum also takes sums of its values
            return _Reading(value, _Fit.WRONG)
        return self._mismatch(value, _Fit.WRONG, choices)

    def _number(self, value: int | float, allowed: list[str], schema: Json) -> _Reading:
        exact = value.exact if isinstance(value, _Number) else Decimal(value)
        is_whole = exact == exact.to_integral_value()
        if "integer" in allowed and isinstance(value, int):
            return _Reading(value)
        if "number" in allowed:
            # A fraction is expected to round, but a whole number may be an id.
            if is_whole and Decimal(repr(float(exact))) != exact:
                return self._would_change(int(exact), f"a float cannot hold {exact}")
            return _Reading(value)
        if "integer" in allowed and is_whole:
            return _Reading(int(exact), _Fit.RESPELT)
        if self._is_typed and schema.get("format") == "decimal":
            return _Reading(str(exact), _Fit.RESPELT)
        return self._mismatch(value, _Fit.OTHER_TYPE, allowed)

    def _object(self, value: Json, schema: Json, has_own_reader: bool) -> _Reading:
        known = schema.get("properties", {})
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        # The validator of a whole class seldom converts each field, so they are checked as usual.
        read = partial(self.read, has_own_reader=has_own_reader and not known)
        fields = {
            key: _inside(f".{key}", read(item, known.get(key, others)))
            for key, item in value.items()
        }
        readings = list(fields.values())
        if not value.keys() >= set(schema.get("required", ())):
            readings.append(_Reading(value, _Fit.WRONG))
        unknown = [key for key in value if key not in known]
        absent = [key for key in known if key not in value]
        if unknown and absent and others is None:  # it would be dropped, and a default used
            problem = f"there is no field {unknown[0]!r}; those not given are {absent}"
            readings.append(self._would_change(value, problem))
        return _combined({key: field.value for key, field in fields.items()}, readings)

    def _would_change(self, value: Any, problem: str) -> _Reading:
        return _Reading(value, _Fit.WOULD_CHANGE, problem) if self._is_typed else _Reading(value)

    def _mismatch(self, value: Any, fit: _Fit, expected: list[Any]) -> _Reading:
        """Pydantic would take `true` for 1, and 2024 for a second in 1970."""
        if self._is_typed and isinstance(value, int | float):
            # It must outrank a branch of a union that Pydantic would not take at all.
            fit = _Fit.WOULD_CHANGE if isinstance(value, bool) else fit
            return _Reading(value, fit, f"expected one of {expected}, got {json.dumps(value)}")
        return _Reading(value, fit)


def _conversion(text: str, schema: Json) -> _Reading | None:
    """The refusal of a string that Pydantic would turn into something that it does not say."""
    kind, form = schema.get("type"), schema.get("format")
    if kind in ("integer", "number", "boolean") and _SPELT_OUT.fullmatch(text):
        return _Reading(text, _Fit.WOULD_CHANGE, f"Expected `{kind}`, got a string")
    is_timestamp = form in ("date", "date-time") and _TIMESTAMP.fullmatch(text)
    if is_timestamp and (form == "date-time" or float(text) % _SECONDS_IN_A_DAY == 0):
        # In a union, Pydantic counts this as an exact match.
        return _Reading(text, _Fit.EXACT, f"Expected a {form} as in RFC 3339, got a number")
    return None


def _inside(step: str, child: _Reading) -> _Reading:
    if child.fit is _Fit.EXACT and not child.problem:
        return child
    return child._replace(fit=min(child.fit, _Fit.WRONG), path=step + child.path)


def _combined(value: Any, readings: list[_Reading]) -> _Reading:
    refused = next((reading for reading in readings if reading.problem), _Reading(value))
    fit = max((reading.fit for reading in readings), default=_Fit.EXACT)
    return _Reading(value, fit, refused.problem, refused.path)


def _best(readings: list[_Reading], value: Any) -> _Reading:
    """Of the readings by a union's branches. None may change what another reads differently."""
    best = min(readings, key=lambda each: (each.fit, each.fit > _Fit.EXACT and bool(each.problem)))
    rivals = (reading for reading in readings if reading.fit == best.fit and reading is not best)
    if best.fit >= _Fit.OTHER_CASE and any(rival.value != best.value for rival in rivals):
        return best._replace(value=value, fit=max(best.fit, _Fit.WRONG))
    return best


def checker(schema: Json, standard: Json) -> Callable[[Any], None]:
    """A function that raises `ValueError`, naming the place, for a value that does not fit.

    `schema` counts if it names a draft and is valid in it, and otherwise its `standard` form does.
    """
    # Here, as they are slow to import, and most tools never need them.
    from jsonschema import Draft202012Validator, SchemaError, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    def tolerant(keyword: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        """Skips a `$ref` that leads outside the schema, or a pattern in a syntax that Python
        lacks. The model could never mend those."""

        def errors(*arguments: Any) -> Iterator[Any]:
            with suppress(Unresolvable, re.error):
                yield from keyword(*arguments) or ()

        return errors

    library: Any = validators  # its stubs lack `default=None`, and the types of `extend`
    draft = library.validator_for({"$schema": str(schema.get("$schema"))}, default=None)
    try:
        if draft:
            draft.check_schema(schema, format_checker=None)
    except SchemaError:
        draft = None
    draft, schema = (draft, schema) if draft else (Draft202012Validator, standard)
    rules = {name: tolerant(rule) for name, rule in draft.VALIDATORS.items()}
    # Without a registry of our own, jsonschema would download a remote `$ref`.
    validator = library.extend(draft, rules)(schema, registry=Registry())

    def check(value: Any) -> None:
        if error := best_match(validator.iter_errors(value)):
            text = error.message  # it begins with the value, which may be a whole file
            shown = text if len(text) <= _MAX_MESSAGE else f"...{text[-_MAX_MESSAGE:]}"
            raise ValueError(f"{shown} - at `{error.json_path}`")

    return check
