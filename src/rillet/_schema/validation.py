"""Checking JSON against a schema. Importing this loads `jsonschema`, which is slow."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from .._json import Json

_MAX_MESSAGE = 500


def check(value: Any, schema: Json) -> None:
    """Raises `ValueError`, naming the place, where `value` does not fit."""
    if error := best_match(_errors(value, schema)):
        text = error.message  # it begins with the value, which may be a whole file
        shown = text if len(text) <= _MAX_MESSAGE else f"...{text[-_MAX_MESSAGE:]}"
        raise ValueError(f"{shown} - at `{error.json_path}`")


def with_enum_case(value: Any, schema: Json) -> Any:
    """Changes each string in `value` that differs from an enum's value only in its case."""
    root = [value]
    errors = list(_errors(value, schema))
    for error in errors:
        errors.extend(error.context or ())
        if error.validator in ("enum", "const") and isinstance(error.instance, str):
            allowed: Any = error.validator_value
            matches = [
                choice
                for choice in (allowed if error.validator == "enum" else [allowed])
                if isinstance(choice, str) and choice.casefold() == error.instance.casefold()
            ]
            if len(matches) == 1:
                *keys, last = 0, *error.absolute_path
                holder: Any = root
                for key in keys:
                    holder = holder[key]
                holder[last] = matches[0]
    return root[0]


def _errors(value: Any, schema: Json) -> Iterable[ValidationError]:
    dialect = validators.validator_for(schema, default=Draft202012Validator)
    # Without a registry of our own, jsonschema would download a remote `$ref`.
    validator = _tolerant(dialect)(schema, registry=Registry())
    errors: Iterable[ValidationError] = validator.iter_errors(value)
    return errors


@cache
def _tolerant(dialect: Any) -> Any:
    """Skips what cannot be checked here: a `$ref` that leads outside the schema, or a pattern in
    a syntax that Python lacks. The model could never mend those."""

    def tolerant(keyword: Callable[..., Any]) -> Callable[..., Iterator[ValidationError]]:
        def errors(*arguments: Any) -> Iterator[ValidationError]:
            with suppress(Unresolvable, re.error):
                yield from keyword(*arguments) or ()

        return errors

    extend: Any = validators.extend
    return extend(dialect, {name: tolerant(rule) for name, rule in dialect.VALIDATORS.items()})
