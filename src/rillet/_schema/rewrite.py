"""A schema in the forms that the API takes: valid draft 2020-12, a tool's, and the strict one.

What a form has no place for moves into a description, where the model reads it. The model's answer
is then checked against the original.
"""

import json
import re
import zlib
from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import msgspec

from .._json import Json, as_object, dump_json

PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")

_DEFINITIONS = ("$defs", "definitions")
_HOLD_A_MAP = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_HOLD_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_ONE = {"items", "contains", "additionalProperties", "propertyNames", "contentSchema"}
_HOLD_ONE |= {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}

# What draft 2020-12 allows as each keyword's value. Checking a schema against the meta-schema
# itself takes milliseconds, and a server may have thousands of tools.
_Type = Literal["null", "boolean", "object", "array", "number", "string", "integer"]
_Anchor = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][-A-Za-z0-9._]*$")]
_KEYWORDS: dict[str, Any] = {
    keyword: kind
    for kind, keywords in (
        (str, "title description format pattern contentEncoding contentMediaType $comment"),
        (str, "$ref $dynamicRef $recursiveRef"),
        (Annotated[str, msgspec.Meta(pattern="^[^#]*#?$")], "$id"),
        (_Anchor, "$anchor $dynamicAnchor $recursiveAnchor"),
        (dict[str, bool], "$vocabulary"),
        (bool, "uniqueItems deprecated readOnly writeOnly"),
        (float, "minimum maximum exclusiveMinimum exclusiveMaximum"),
        (Annotated[float, msgspec.Meta(gt=0)], "multipleOf"),
        (
            Annotated[float, msgspec.Meta(ge=0, multiple_of=1)],
            "minLength maxLength minItems maxItems minContains maxContains "
            "minProperties maxProperties",
        ),
        (_Type | Annotated[list[_Type], msgspec.Meta(min_length=1)], "type"),
        (list, "enum examples"),
        (list[str], "required"),
        (dict[str, list[str]], "dependentRequired"),
        (dict, " ".join(_HOLD_A_MAP)),
        (Annotated[list[Any], msgspec.Meta(min_length=1)], " ".join(_HOLD_A_LIST)),
    )
    for keyword in keywords.split()
}

_STRICT_FORMATS = "date-time time date duration email hostname uri ipv4 ipv6 uuid"
_SAY_NOTHING = ("$id", "$comment", "discriminator", *_DEFINITIONS)


def resolve(reference: str, root: Json) -> Any:
    """What a `$ref` points at, or `None` if that is not a place in `root`."""
    document, *keys = unquote(reference).split("/")
    target: Any = root if document == "#" else None
    for key in keys:
        if isinstance(target, list):
            target = {str(position): item for position, item in enumerate(target)}
        target = as_object(target).get(key.replace("~1", "/").replace("~0", "~"))
    return target


def map_parts(schema: Json, change: Callable[[Any], Any]) -> Json:
    """A copy of a valid `schema`, with `change` applied to each schema directly inside it."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_A_MAP:
            copy[keyword] = {name: change(part) for name, part in value.items()}
        elif keyword in _HOLD_A_LIST:
            copy[keyword] = list(map(change, value))
        elif keyword in _HOLD_ONE:
            copy[keyword] = change(value)
    return copy


def _with_note(schema: Json, keywords: Json) -> Json:
    if not keywords:
        return schema
    description = f"{schema.get('description', '')}\n\n{dump_json(keywords).decode()}"
    return schema | {"description": description.lstrip()}


def standard_schema(root: Json) -> Json:
    """A schema of any draft, valid or not, as valid draft 2020-12."""
    names: dict[str, str] = {}
    definitions: Json = {}

    def rewrite(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else _with_note({}, {"type": schema})
        valid = _in_present_terms(schema)
        invalid = {key: valid.pop(key) for key in list(valid) if not _is_valid(key, valid[key])}
        if "patternProperties" in invalid:  # the keys that it allowed must not count as others
            valid.pop("additionalProperties", None)
        if "$ref" in valid:
            valid["$ref"] = lasting_reference(valid["$ref"])
        return _with_note(map_parts(valid, rewrite), invalid)

    def lasting_reference(reference: str) -> str:
        """A target outside the definitions may be moved or renamed, so it gets a copy in them."""
        target = resolve(reference, root)
        if target is None or re.fullmatch(r"#(/(\$defs|definitions)/[^/]+)?", reference):
            return reference
        if reference not in names:
            names[reference] = f"part_{zlib.crc32(dump_json(reference)):08x}"
            definitions[names[reference]] = rewrite(target)
        return f"#/$defs/{names[reference]}"

    standard: Json = rewrite(root)
    return standard | ({"$defs": standard.get("$defs", {}) | definitions} if definitions else {})


def _in_present_terms(schema: Json) -> Json:
    """Translates the forms of drafts 4 to 7."""
    new = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(new.get(flag), bool) and new.pop(flag) and bound in new:
            new[flag] = new.pop(bound)
    if isinstance(new.get("items"), list):
        new["prefixItems"] = new.pop("items")
        new["items"] = new.pop("additionalItems", True)
    for name, needs in as_object(new.pop("dependencies", None)).items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        new[keyword] = as_object(new.get(keyword)) | {name: needs}
    for keyword in ("required", "type"):
        if isinstance(new.get(keyword), list):
            new[keyword] = list({repr(item): item for item in new[keyword]}.values())
    return new


def _is_valid(keyword: str, value: Any) -> bool:
    try:
        msgspec.convert(value, _KEYWORDS.get(keyword, Any))
        if keyword not in (*_HOLD_A_MAP, *_HOLD_A_LIST, *_HOLD_ONE):
            json.dumps(value, allow_nan=False)
        for pattern in {"pattern": [value], "patternProperties": value}.get(keyword, ()):
            re.compile(pattern)
    except (msgspec.ValidationError, ValueError, OverflowError, re.error):
        return False
    return True


def tool_schema(standard: Json) -> tuple[Json, dict[str, str]]:
    """One object at the top, with names that the API takes. Also gives each new name's original.

    Raises `ValueError` if it describes something other than an object.
    """
    top = _with_choices_merged(standard, standard)
    if "object" not in top.get("type", "object"):
        raise ValueError(f"its type is {top['type']}, and a tool's input is an object")
    originals: dict[str, str] = {}

    def allowed(name: str) -> str:
        if PROPERTY_NAME.fullmatch(name):
            return name
        # With its checksum, the new name is no other key's, at whatever depth it is read back.
        plain = "_".join(PROPERTY_NAME.findall(name))[:55]
        new = f"{plain}_{zlib.crc32(dump_json(name)):08x}"
        originals[new] = name
        return new

    def rename(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        new = map_parts(schema, rename)
        if "required" in new:
            new["required"] = list(map(allowed, new["required"]))
        if "properties" in new:
            new["properties"] = {
                allowed(name): part
                if allowed(name) == name or part is False
                else _with_note(as_object(part), {"name": name})
                for name, part in new["properties"].items()
            }
        return new

    return rename(top | {"type": "object"}), originals


def _with_choices_merged(schema: Any, root: Json) -> Json:
    """One object that takes what any alternative takes. A note has the alternatives themselves."""
    merged = _merged(schema, root, _with_choices_merged)
    choices: Json = {key: merged.pop(key) for key in ("anyOf", "oneOf") if key in merged}
    for alternatives in choices.values():
        objects = [_with_choices_merged(each, root) for each in alternatives]
        kinds: dict[str, dict[str, Any]] = {}
        for each in objects:
            for name, part in each.get("properties", {}).items():
                kinds.setdefault(name, {})[repr(part)] = part
        properties = {name: _any_of([*parts.values()]) for name, parts in kinds.items()}
        merged["properties"] = properties | merged.get("properties", {})
        if always := set.intersection(*(set(each.get("required", ())) for each in objects)):
            merged["required"] = sorted(always.union(merged.get("required", ())))
    return _with_note(merged, choices)


def _merged(schema: Any, root: Json, expand: Callable[[Any, Json], Json] | None = None) -> Json:
    """`schema`, with its `$ref` and its `allOf` written out in it. `expand` prepares each."""
    merged = dict(as_object(schema))
    members = merged.pop("allOf", [])
    if "$ref" in merged:
        if (target := resolve(reference := merged.pop("$ref"), root)) is None:
            raise ValueError(f"it refers to {reference}, which is not in the schema")
        members = [target, *members]
    for member in ((expand or _merged)(member, root) for member in members):
        ours, theirs = merged.get("properties", {}), member.get("properties", {})
        both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        required = [*merged.get("required", ()), *member.get("required", ())]
        said = "\n\n".join(
            each["description"] for each in (merged, member) if "description" in each
        )
        merged = member | merged | ({"description": said} if said else {})
        if theirs:
            merged["properties"] = ours | theirs | both
        if required:
            merged["required"] = list(dict.fromkeys(required))
    return merged


def _any_of(parts: list[Any]) -> Any:
    return {"anyOf": parts} if parts[1:] else parts[0]


def strict_schema(standard: Json) -> Json:
    """The part of JSON Schema that the API enforces, for an output format or a strict tool.

    Raises `ValueError` if there is no such form.
    """
    rewriter = _StrictRewriter(standard)
    root = rewriter.rewrite(standard, "$")
    return root | ({"$defs": rewriter.definitions} if rewriter.definitions else {})


class _StrictRewriter:
    def __init__(self, root: Json) -> None:
        self.definitions: Json = {}
        self._root = root
        self._names: dict[str, str] = {}

    def rewrite(self, schema: Any, path: str) -> Json:
        rest = dict(as_object(schema))
        if "allOf" in rest:  # each member would be closed to the fields of the others
            rest = _merged(rest, self._root)
        strict = self._enforced(rest, path)
        if "$ref" in strict:  # only a description may stand beside it
            rest.pop("title", None)
        else:
            strict |= {key: rest.pop(key) for key in ("title", "default") if key in rest}
        if description := rest.pop("description", ""):
            strict["description"] = description
        return _with_note(strict, {key: rest[key] for key in rest if key not in _SAY_NOTHING})

    def _enforced(self, rest: Json, path: str) -> Json:
        """Takes out of `rest` what the API can enforce."""
        if "$ref" in rest:
            return {"$ref": self._reference(rest.pop("$ref"), path)}
        for keyword in ("enum", "const"):
            if keyword in rest:
                values = rest[keyword] if keyword == "enum" else [rest[keyword]]
                if any(isinstance(value, dict | list) for value in values):
                    raise ValueError(f"`{path}` has a list or an object among its fixed values")
                rest.pop("type", None)
                return {keyword: rest.pop(keyword)}
        for keyword in ("anyOf", "oneOf"):
            if keyword in rest and "properties" not in rest and _are_typed(rest[keyword]):
                rest.pop("type", None)
                return {"anyOf": [self.rewrite(choice, path) for choice in rest.pop(keyword)]}
        if "type" not in rest and "properties" not in rest:
            raise ValueError(f"`{path}` can be anything. Give it a type")
        strict = {"type": rest.pop("type", "object")}
        if "object" in strict["type"]:
            strict |= self._object(rest, path)
        if "array" in strict["type"]:
            strict |= self._array(rest, path)
        if rest.get("format") in _STRICT_FORMATS.split():
            strict["format"] = rest.pop("format")
        return strict

    def _object(self, rest: Json, path: str) -> Json:
        others = rest.pop("additionalProperties", "properties" not in rest)
        properties = rest.pop("properties", {})
        if others is not False and not properties:
            raise ValueError(f"`{path}` is a dict with any keys. Name them, or use a list of pairs")
        return {
            "properties": {
                name: self.rewrite(field, f"{path}.{name}") for name, field in properties.items()
            },
            "required": rest.pop("required", []),
            "additionalProperties": False,
        }

    def _array(self, rest: Json, path: str) -> Json:
        items = rest.pop("items", None)
        if positions := rest.pop("prefixItems", None):  # a tuple
            items = {"anyOf": [*positions, *([items] if as_object(items) else [])]}
            rest["prefixItems"] = positions
        strict: Json = {"items": self.rewrite(items, f"{path}[]")}
        if rest.get("minItems") in (0, 1):
            strict["minItems"] = rest.pop("minItems")
        return strict

    def _reference(self, reference: str, path: str) -> str:
        if reference not in self._names:
            if (target := resolve(reference, self._root)) is None:
                raise ValueError(f"`{path}` refers to {reference}, which is not in the schema")
            name = reference.rpartition("/")[2]
            while name in self._names.values():
                name += "_"
            self._names[reference] = name
            self.definitions[unquote(name)] = self.rewrite(target, path)
        elif unquote(self._names[reference]) not in self.definitions:
            raise ValueError(f"`{path}` is recursive. Use a flat list, whose items refer to ids")
        return f"#/$defs/{self._names[reference]}"


def _are_typed(choices: list[Any]) -> bool:
    """False for alternatives that only add conditions, such as `required`, to a type."""
    defining = {"type", "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "properties"}
    return all(isinstance(choice, dict) and defining & choice.keys() for choice in choices)
