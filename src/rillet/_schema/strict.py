"""A schema in the form that the API takes for an output format or a strict tool.

The API enforces only part of JSON Schema, and refuses the rest. That rest moves into the
descriptions, where the model reads it; the answer is then checked against the original.
"""

from typing import Any
from urllib.parse import unquote

from .._json import Json, dump_json
from .._types.errors import UsageError

_FORMATS = "date-time time date duration email hostname uri ipv4 ipv6 uuid"
_DEFINITIONS = ("$defs", "definitions")
_SAY_NOTHING = ("$schema", "$id", "$comment", "discriminator", *_DEFINITIONS)


def strict_schema(schema: Json, subject: str) -> Json:
    """Raises `UsageError`, which begins with `subject`, if there is no such form."""
    return _Rewriter(schema, subject).whole()


class _Rewriter:
    def __init__(self, root: Json, subject: str) -> None:
        self._root = root
        self._subject = subject
        self._names: dict[str, str] = {}
        self._definitions: Json = {}

    def whole(self) -> Json:
        root = self._rewrite(self._root, "$")
        return root | ({"$defs": self._definitions} if self._definitions else {})

    def _refusal(self, path: str, problem: str) -> UsageError:
        return UsageError(f"{self._subject} has no schema that the API takes: `{path}` {problem}.")

    def _rewrite(self, schema: Any, path: str) -> Json:
        rest = dict(schema) if isinstance(schema, dict) else {}
        description = rest.pop("description", "")
        strict = self._enforced(rest, path)
        if "$ref" in strict:  # only a description may stand beside it
            rest.pop("title", None)
        else:
            strict |= {key: rest.pop(key) for key in ("title", "default") if key in rest}
        if rest := {key: value for key, value in rest.items() if key not in _SAY_NOTHING}:
            description = f"{description}\n\n{dump_json(rest).decode()}".lstrip()
        return strict | ({"description": description} if description else {})

    def _enforced(self, rest: Json, path: str) -> Json:
        """Takes out of `rest` what the API can enforce."""
        if "$ref" in rest:
            return {"$ref": self._reference(rest.pop("$ref"), path)}
        for keyword in ("enum", "const"):
            if keyword in rest:
                values = rest[keyword] if keyword == "enum" else [rest[keyword]]
                if any(isinstance(value, dict | list) for value in values):
                    raise self._refusal(path, "has a list or an object among its fixed values")
                rest.pop("type", None)
                return {keyword: rest.pop(keyword)}
        for keyword, ours in (("anyOf", "anyOf"), ("oneOf", "anyOf"), ("allOf", "allOf")):
            if keyword in rest and "properties" not in rest and _are_typed(rest[keyword]):
                rest.pop("type", None)
                return {ours: [self._rewrite(choice, path) for choice in rest.pop(keyword)]}
        if "type" not in rest and "properties" not in rest:
            raise self._refusal(path, "can be anything. Give it a type")
        strict = {"type": rest.pop("type", "object")}
        if "object" in strict["type"]:
            strict |= self._object(rest, path)
        if "array" in strict["type"]:
            strict |= self._array(rest, path)
        if rest.get("format") in _FORMATS.split():
            strict["format"] = rest.pop("format")
        return strict

    def _object(self, rest: Json, path: str) -> Json:
        others = rest.pop("additionalProperties", "properties" not in rest)
        properties = rest.pop("properties", {})
        if others is not False and not properties:
            raise self._refusal(
                path, "is a dict with any keys. Name its fields, or use a list of pairs"
            )
        return {
            "properties": {
                name: self._rewrite(field, f"{path}.{name}") for name, field in properties.items()
            },
            "required": rest.pop("required", []),
            "additionalProperties": False,
        }

    def _array(self, rest: Json, path: str) -> Json:
        items = rest.pop("items", None)
        if positions := rest.pop("prefixItems", None):  # a tuple
            items = {"anyOf": [*positions, *([items] if items else [])]}
            rest["prefixItems"] = positions
        strict: Json = {"items": self._rewrite(items, f"{path}[]")}
        if rest.get("minItems") in (0, 1):
            strict["minItems"] = rest.pop("minItems")
        return strict

    def _reference(self, reference: str, path: str) -> str:
        if reference not in self._names:
            target = self._resolve(reference, path)
            name = reference.rpartition("/")[2]
            while name in self._names.values():
                name += "_"
            self._names[reference] = name
            self._definitions[unquote(name)] = self._rewrite(target, path)
        elif unquote(self._names[reference]) not in self._definitions:
            raise self._refusal(path, "is recursive. Use a flat list, whose items refer to ids")
        return f"#/$defs/{self._names[reference]}"

    def _resolve(self, reference: str, path: str) -> Any:
        document, *keys = unquote(reference).split("/")
        target: Any = self._root if document == "#" else None
        for key in keys:
            target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            raise self._refusal(path, f"refers to {reference}, which is not in the schema")
        return target


def _are_typed(choices: list[Any]) -> bool:
    """False for alternatives that only add conditions, such as `required`, to a type."""
    defining = {"type", "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "properties"}
    return all(isinstance(choice, dict) and defining & choice.keys() for choice in choices)
