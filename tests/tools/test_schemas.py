"""Any schema is sent in a form that the API takes, and input is checked against the original."""

import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import rillet

WORD, COUNT = {"type": "string"}, {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def echo(schema, **options):
    return rillet.Tool(lambda **given: given, name="echo", input_schema=schema, **options)


BY_ID, BY_PATH = having(["id"], id=COUNT), having(["path"], path=WORD)
ABOVE_0 = having(n={"type": "number", "minimum": 0, "exclusiveMinimum": True})
PAIR = having(p={"type": "array", "items": [WORD, COUNT], "additionalItems": False})
# A schema, an input that fits it, and one that does not.
SCHEMAS = {
    "oneOf": ({"oneOf": [BY_ID, BY_PATH]}, {"id": 1}, {"id": 1, "path": "a"}),
    "anyOf with one name twice": ({"anyOf": [BY_ID, having(["id"], id=WORD)]}, {"id": "a"}, {}),
    "allOf": ({"allOf": [BY_ID, BY_PATH]}, {"id": 1, "path": "a"}, {"id": 1}),
    "allOf of unions": (
        {"allOf": [{"anyOf": [BY_ID]}, {"anyOf": [BY_PATH]}]},
        {"id": 1, "path": "a"},
        {"path": "a"},
    ),
    "$ref to a union": (
        {"$ref": "#/definitions/a", "definitions": {"a": {"anyOf": [BY_ID, BY_PATH]}}},
        {"path": "a"},
        {"path": 1},
    ),
    "$ref into a branch": (
        {"anyOf": [BY_ID, having(["other"], other={"$ref": "#/anyOf/0/properties/id"})]},
        {"other": 1},
        {"other": "a"},
    ),
    "a draft 4 bound": (ABOVE_0 | DRAFT_4, {"n": 0.5}, {"n": 0}),
    "a draft 4 bound, undeclared": (ABOVE_0, {"n": 0.5}, {"n": 0}),
    "a draft 4 bound, declared as 7": (ABOVE_0 | DRAFT_7, {"n": 0.5}, {"n": 0}),
    "an inclusive bound": (having(n={"maximum": 1, "exclusiveMaximum": False}), {"n": 1}, {"n": 2}),
    "a draft 7 tuple": (PAIR | DRAFT_7, {"p": ["a", 1]}, {"p": ["a", 1, 1]}),
    "a draft 7 tuple, undeclared": (PAIR, {"p": ["a", 1]}, {"p": [1, 1]}),
    "dependencies": (having(a=WORD) | {"dependencies": {"a": ["b"]}}, {}, {"a": "x"}),
    "draft 7 ignores what is beside a $ref": (
        having(a=COUNT, b={"$ref": "#/properties/a", "description": "Like a."}) | DRAFT_7,
        {"b": 1},
        {"b": "x"},
    ),
    "invalid keywords": (
        having(["a", "a"], a=WORD | {"required": True, "description": None}, b={"type": "int"}),
        {"a": "x", "b": 1},
        {"a": 1},
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS.values(), ids=SCHEMAS)
def test_a_schema_that_the_api_would_refuse_is_adapted(result_of, schema, good, bad):
    tool = echo(schema)
    sent = tool.to_param()["input_schema"]
    Draft202012Validator(sent).validate(good)
    assert (sent["type"], good.keys() <= sent["properties"].keys()) == ("object", True)
    assert json.loads(result_of(tool, good)["content"]) == good
    assert "does not fit" in result_of(tool, bad)["content"]


def test_input_is_checked_in_the_draft_that_the_schema_names(result_of):
    schema = having(a=COUNT, b={"$ref": "#/properties/a", "minimum": 5})
    assert result_of(echo(schema), {"b": 1})["is_error"]
    assert result_of(echo(schema | DRAFT_7), {"b": 1})["content"] == '{"b":1}'


def test_the_model_is_told_of_the_alternatives():
    sent = echo({"oneOf": [BY_ID, BY_PATH]}).to_param()["input_schema"]
    assert json.loads(sent["description"]) == {"oneOf": [BY_ID, BY_PATH]}


def test_a_schema_that_the_api_takes_is_sent_as_it_is():
    schema = having(a={"$ref": "#/$defs/a"}, b={"anyOf": [WORD, True], "default": {"$x": 1}})
    schema |= {"$defs": {"a": WORD}, "x-more": {"properties": {"a b": 1}}}
    assert echo(schema).to_param()["input_schema"] == schema


ODD = ["labels[]", "labels__", "labels{}", "$top", "名前", "", "a" * 65, "a" * 66, "a\n"]


@pytest.mark.parametrize("strict", [False, True])
def test_odd_names_are_replaced_at_any_depth_and_put_back(result_of, strict):
    inner = having(ODD, **dict.fromkeys(ODD, COUNT))
    rows = {"type": "array", "items": {"$ref": "#/properties/in%20side"}}
    tool = echo(having(["in side"], **{"in side": inner, "rows": rows}), strict=strict)
    sent = tool.to_param()["input_schema"]
    outer, _ = sent["properties"]
    shown = {name: n for n, name in enumerate(sent["properties"][outer]["properties"])}
    value = {outer: shown, "rows": [shown]}
    Draft202012Validator(sent).validate(value)
    meant = {name: n for n, name in enumerate(ODD)}
    assert json.loads(result_of(tool, value)["content"]) == {"in side": meant, "rows": [meant]}
    assert "名前" in json.dumps(sent, ensure_ascii=False)
    assert "two values" in result_of(tool, value | {"in side": {}})["content"]


def test_a_functions_own_odd_name_and_its_examples(result_of):
    @rillet.tool(input_examples=[{"größe": 1}])
    def resize(größe: int):
        return größe

    (example,) = resize.to_param()["input_examples"]
    assert example.keys() == resize.to_param()["input_schema"]["properties"].keys()
    assert result_of(resize, example)["content"] == "1"


def test_a_strict_all_of_becomes_one_object(result_of):
    schema = having(a={"allOf": [{"$ref": "#/$defs/id"}, BY_PATH]}) | {"$defs": {"id": BY_ID}}
    tool, value = echo(schema, strict=True), {"a": {"id": 1, "path": "x"}}
    Draft202012Validator(tool.to_param()["input_schema"]).validate(value)
    assert json.loads(result_of(tool, value)["content"]) == value


@pytest.mark.parametrize("schema", [WORD, {"$ref": "#"}, {"$ref": "other.json"}, {"x": object()}])
def test_a_schema_that_has_no_such_form_is_refused(schema):
    with pytest.raises(rillet.UsageError, match="echo has no JSON schema that the API takes"):
        echo(schema)


VOCABULARY = {*Draft202012Validator.VALIDATORS, "title", "description", "examples", "default"}
VOCABULARY |= {"$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$schema"}
VOCABULARY |= {"$defs", "definitions", "dependencies", "additionalItems", "then", "readOnly"}
JUNK = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1.5, math.inf, "", "string", "(", "#", "#a", "a b"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*sorted(VOCABULARY), "a b"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(values=st.fixed_dictionaries(dict.fromkeys(sorted(VOCABULARY), JUNK)))
def test_whatever_a_keyword_holds_the_run_goes_on(result_of, values):
    tool = echo(having(**{f"p{n}": dict([pair]) for n, pair in enumerate(values.items())}))
    assert result_of(tool, {})["content"] == "{}"
