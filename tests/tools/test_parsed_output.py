import dataclasses
import datetime
import enum
import json
from typing import Annotated, Any, Literal, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest
from support.wire import ASK

import rillet
from rillet.testing import Cut, Reply, Thinking, ToolCall


class Model(pydantic.BaseModel):
    city: str
    days: int = pydantic.Field(ge=1)


@dataclasses.dataclass
class Data:
    city: str
    days: Annotated[int, pydantic.Field(ge=1)]


class Typed(TypedDict):
    city: str
    days: Annotated[int, msgspec.Meta(ge=1)]


class Struct(msgspec.Struct):
    city: str
    days: Annotated[int, msgspec.Meta(ge=1)]


KINDS = [Model, Data, Typed, Struct]
GOOD = '{"city": "Oslo", "days": 2}'
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid"}
KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "minItems", "format"}
KEYWORDS |= {"enum", "const", "anyOf", "allOf", "$ref", "$defs", "title", "description", "default"}


def assert_the_api_takes(schema):
    assert schema.keys() <= KEYWORDS
    assert schema.keys() & {"type", "enum", "const", "anyOf", "allOf", "$ref"}
    assert schema.get("minItems", 0) in (0, 1)
    assert schema.get("format", "date") in FORMATS
    assert not ("anyOf" in schema and schema.keys() & {"type", "properties"})
    assert "$ref" not in schema or schema.keys() <= {"$ref", "description"}
    assert schema.get("type") != "object" or schema["additionalProperties"] is False
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for part in (*named, *schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        assert_the_api_takes(part)


def sent_schema(server):
    output = server.requests[-1].body["output_config"]["format"]
    assert output["type"] == "json_schema"
    assert_the_api_takes(output["schema"])
    return output["schema"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_type_is_asked_for_and_parsed(server, kind):
    server.add(Reply(Thinking("Hm"), GOOD))
    config = {"effort": "low"}
    message = server.client().messages.parse(**ASK, output_format=kind, output_config=config)
    assert message.parsed_output == kind(city="Oslo", days=2)
    assert sent_schema(server)["properties"]["days"]["description"] == '{"minimum":1}'
    assert server.requests[0].body["output_config"]["effort"] == "low"
    assert server.requests[0].body.keys() == {*ASK, "output_config"}
    assert config == {"effort": "low"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply('{"city": "Oslo", "days": 0}'), "days"),
        (Reply(f"Here you are: {GOOD}"), "not a valid"),
        (Reply(), "not a valid"),
        (Reply(GOOD, stop_reason="max_tokens"), "Raise max_tokens"),
        (Reply(GOOD, stop_reason="refusal"), "refusal"),
        (Reply(GOOD, stop_reason="schema_enforcement_failed"), "schema_enforcement_failed"),
    ],
)
def test_a_bad_answer_is_an_error_that_carries_the_message(server, kind, reply, cause):
    server.add(reply)
    with pytest.raises(rillet.OutputError, match=cause) as raised:
        server.client().messages.parse(**ASK, output_format=kind)
    message = raised.value.partial
    assert (message.text, message.stop_reason) == ("".join(reply.content), reply.stop_reason)
    assert len(raised.value.attempts) == 1


def test_every_call_takes_an_output_format(server, connect):
    messages = connect().messages
    server.add(Reply(GOOD), Cut(after="Oslo"), Reply(GOOD), Reply("{}"))
    assert messages.parse(**ASK, output_format=Model).parsed_output.days == 2
    with messages.stream(**ASK, output_format=Model) as stream:
        *_, stop = stream.events()
        assert stream.get_final_message().parsed_output.days == stop.message.parsed_output.days == 2
    with messages.stream(**ASK, output_format=Model) as stream, pytest.raises(rillet.OutputError):
        list(stream.text_stream)
    messages.count_tokens(model="m", messages=ASK["messages"], output_format=Model)
    assert sent_schema(server)["required"] == ["city", "days"]


def look():
    return "rain"


def test_a_run_parses_its_last_turn(server, connect):
    server.add(Reply("Let me look.", ToolCall("look")), Reply(GOOD))
    with connect().messages.run_tools(**ASK, tools=[look], output_format=Struct) as run:
        assert [message.parsed_output for message in run.turns()] == [None, Struct("Oslo", 2)]
        assert run.get_final_message().parsed_output == Struct("Oslo", 2)
    assert all("output_config" in request.body for request in server.requests)


@pytest.mark.parametrize("asks_again", [False, True])
def test_a_run_fails_on_an_invalid_answer_unless_the_caller_asks_again(server, asks_again):
    server.add(Reply("{}"), Reply(GOOD))
    run = server.client().messages.run_tools(**ASK, output_format=Struct)
    assert next(run.turns()).parsed_output is None
    if asks_again:
        run.messages.append({"role": "user", "content": "Fill it in."})
        assert run.get_final_message().parsed_output == Struct("Oslo", 2)
    else:
        with pytest.raises(rillet.OutputError, match="city"):
            run.until_done()


def test_the_answer_is_the_text_after_a_server_tool(server):
    call = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    server.add(Reply("Searching.", call, result, GOOD[:9], GOOD[9:]), Reply("Hello"))
    messages = server.client().messages
    assert messages.parse(**ASK, output_format=Struct).parsed_output == Struct("Oslo", 2)
    assert messages.create(**ASK).parsed_output is None


class Sky(enum.Enum):
    CLEAR = "Clear sky"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Rich(pydantic.BaseModel):
    sky: Sky = pydantic.Field(Sky.CLEAR, description="Above.")
    note: str = pydantic.Field(pattern=r"^\w[\w ]+$", max_length=20)
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(
        min_length=2
    )
    place: tuple[float, str]
    tags: set[str] | None = None
    day: datetime.date


@dataclasses.dataclass
class Plain:
    sky: Sky | None
    note: str
    place: tuple[float, str]
    day: datetime.date


RICH = {"sky": "Clear sky", "note": "clear SKY", "place": [1.5, "n"], "day": "2026-01-02"}


@pytest.mark.parametrize(
    ("kind", "more"), [(Rich, {"pets": [{"kind": "cat"}, {"kind": "dog"}]}), (Plain, {})]
)
def test_a_rich_type_and_an_enum_in_another_case(server, kind, more):
    server.add(Reply(json.dumps(RICH | more | {"sky": "clear SKY"})))
    value = server.client().messages.parse(**ASK, output_format=kind).parsed_output
    assert (value.sky, value.note, value.day.year) == (Sky.CLEAR, "clear SKY", 2026)
    jsonschema.validate(RICH | more, sent_schema(server))


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@dataclasses.dataclass
class Chain:
    rest: "Chain | None"


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Tree, "recursive"),
        (Chain, "recursive"),
        (list[Chain], "recursive"),
        (dict, "any keys"),
        (pydantic.create_model("Open", counts=dict[str, int]), r"\$.counts` is a dict"),
        (dataclasses.make_dataclass("Open", [("counts", dict[str, int])]), "any keys"),
        (dataclasses.make_dataclass("Vague", [("value", Any)]), "Give it a type"),
        (type("Lock", (), {}), "no JSON schema"),
        (Model(city="Oslo", days=1), "no JSON schema"),
    ],
)
def test_a_type_that_cannot_be_expressed_is_refused_before_the_request(server, kind, cause):
    messages = server.client().messages
    for call in (messages.parse, messages.stream, messages.run_tools):
        with pytest.raises(rillet.UsageError, match=cause):
            call(**ASK, output_format=kind)
    assert server.requests == []


def test_two_formats_are_refused(server):
    config = {"format": {"type": "json_schema", "schema": {}}}
    with pytest.raises(rillet.UsageError, match="not both"):
        server.client().messages.parse(**ASK, output_format=Model, output_config=config)


def typed_tool(trip: Model, plain: Plain | None = None, n: int = pydantic.Field(1, le=3)):
    return "ran"


OWN_SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "trip": {"$ref": "#/definitions/trip"},
        "n": {"type": ["integer", "null"], "maximum": 3, "not": {"const": 2}},
    },
    "oneOf": [{"required": ["trip"]}, {"required": ["other"]}],
    "definitions": {"trip": Model.model_json_schema()},
}


@pytest.mark.parametrize(
    "tool",
    [
        rillet.Tool(typed_tool, strict=True),
        rillet.Tool(typed_tool, input_schema=OWN_SCHEMA, strict=True),
    ],
)
def test_a_strict_tool_sends_what_the_api_takes_and_keeps_its_bounds(server, tool):
    good = {"trip": json.loads(GOOD), "n": 3}
    server.add(Reply(ToolCall(tool.name, good), ToolCall(tool.name, good | {"n": 4})), Reply("OK"))
    run = server.client().messages.run_tools(**ASK, tools=[tool])
    run.until_done()
    schema = server.requests[0].body["tools"][0]["input_schema"]
    assert_the_api_takes(schema)
    jsonschema.validate(good, schema)
    assert ["is_error" in result for result in run.messages[2]["content"]] == [False, True]


def test_a_strict_tool_that_cannot_be_expressed_is_refused():
    def grow(tree: Tree): ...

    with pytest.raises(rillet.UsageError, match=r"strict tool grow.*recursive"):
        rillet.tool(grow, strict=True)
    assert "Tree" in rillet.tool(grow).input_schema["$defs"]


def test_a_run_that_ends_in_a_cut_turn_with_a_call_is_an_error(server):
    server.add(Reply(ToolCall("look"), stop_reason="model_context_window_exceeded"))
    with pytest.raises(rillet.OutputError, match="cut short"):
        server.client().messages.run_tools(**ASK, tools=[look], output_format=Struct).until_done()
