import dataclasses
import enum
import json
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
import pydantic
import pytest
from pydantic import Field
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, ToolCall

DOCSTRINGS = {
    "google": """Read a file.

    Args:
        path (str): Where it is,
            from the root.
        lines: How many.

    Returns:
        Its text.
    """,
    "numpy": """Read a file.

    Parameters
    ----------
    path : str
        Where it is,
        from the root.
    lines : int
        How many.

    Returns
    -------
    str
    """,
    "sphinx": """Read a file.

    :param str path: Where it is,
        from the root.
    :param lines: How many.
    :returns: Its text.
    """,
}


@pytest.mark.parametrize("docstring", DOCSTRINGS.values(), ids=DOCSTRINGS)
def test_a_definition_comes_from_the_function(docstring):
    def read(path: str, lines: int = 10):
        return path * lines

    read.__doc__ = docstring
    tool = rillet.tool(name="Read", strict=True)(read)
    assert tool("a", 2) == "aa"
    assert tool.to_param() == {
        "name": "Read",
        "description": "Read a file.",
        "strict": True,
        "input_schema": {
            "type": "object",
            "properties": {
                "path": {"type": "string", "description": "Where it is, from the root."},
                "lines": {"type": "integer", "description": "How many.", "default": 10},
            },
            "required": ["path"],
            "additionalProperties": False,
        },
    }


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int


class Stop(pydantic.BaseModel):
    minutes: int = pydantic.Field(gt=0)


class Trip(pydantic.BaseModel):
    stops: list[Stop]


@rillet.tool
def plan(
    colour: Colour,
    at: list[Point],
    file: Path,
    trip: Trip | None = None,
    mode: Literal["a", "b"] = "a",
):
    return repr((colour, at, file.name, trip, mode))


GOOD = {"colour": "red", "at": [{"x": 1}], "file": "a/b", "trip": {"stops": [{"minutes": 2}]}}


def test_arguments_arrive_as_their_annotated_types(result_of):
    expected = (Colour.RED, [Point(1)], "b", Trip(stops=[Stop(minutes=2)]), "a")
    assert result_of(plan, GOOD)["content"] == repr(expected)
    assert {"Point", "Stop"} <= plan.input_schema["$defs"].keys()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"colour": "blue"}, "colour"),
        ({"at": [{"x": "1"}]}, "at[0].x"),
        ({"trip": {"stops": [{"minutes": 0}]}}, "minutes"),
        ({"file": 3}, "file"),
        ({"more": 1}, "more"),
    ],
)
def test_a_mistyped_input_is_named_to_the_model(result_of, change, named):
    result = result_of(plan, GOOD | change)
    assert result["is_error"]
    assert "was not run" in result["content"]
    assert named in result["content"]


def test_a_union_of_pydantic_models(result_of):
    @rillet.tool
    def either(item: Stop | Trip | str, others: list[Stop | Trip]):
        return repr([item, *others])

    result = result_of(either, {"item": {"stops": []}, "others": [{"minutes": 1}]})
    assert result["content"] == repr([Trip(stops=[]), Stop(minutes=1)])


@pytest.mark.parametrize(
    ("value", "fits"),
    [({"n": 3}, True), ({}, False), ({"n": "3"}, False), ({"n": True}, False), ({"n": 0}, False)],
)
def test_a_tool_with_its_own_schema(result_of, value, fits):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    tool = rillet.Tool(lambda n=0: n * 2, name="double", input_schema=schema | {"required": ["n"]})
    result = result_of(tool, value)
    assert (result["content"] == "6", "is_error" in result) == (fits, not fits)


def test_a_function_that_cannot_be_a_tool_says_why():
    def wait(lock: type("Lock", (), {})): ...

    with pytest.raises(rillet.UsageError, match="no JSON schema"):
        rillet.tool(wait)
    with pytest.raises(rillet.UsageError, match="name="):
        rillet.tool(lambda: None)


def test_the_description_keeps_examples_and_notes():
    def read(path: str, lines: int, mode: str):
        """Read a file.

        Example:
            read("a")

        Args:
            path (str): Where it is,
            badly indented.
            mode

        Keyword Args:
            lines: How many: all, if 0.

        Raises:
            if it must

        Never read secrets.
        """

    tool = rillet.tool(read)
    assert tool.description == 'Read a file.\n\nExample:\n    read("a")\n\nNever read secrets.'
    described = [field.get("description") for field in tool.input_schema["properties"].values()]
    assert described == ["Where it is, badly indented.", "How many: all, if 0.", None]


@dataclasses.dataclass
class Window:
    size: int = Field(3, le=9)


class Page(TypedDict):
    number: Annotated[int, Field(ge=1)]
    note: NotRequired[str]


@rillet.tool
def bounded(
    n: Annotated[int, Field(ge=1, description="How many.")],
    word: str = Field(min_length=2, alias="from"),
    limit: int = Field(10, le=50),
    tags: list[str] = Field(default_factory=list),  # noqa: B008
    sizes: Annotated[list[pydantic.PositiveInt], msgspec.Meta(max_length=1)] | None = None,
    depth: Annotated[int, msgspec.Meta(lt=5)] = 0,
    window: Window | None = None,
    pages: list[Page] | None = None,
):
    return [n, word, limit, tags, window, pages]


def test_a_fields_description_and_default_hold(result_of):
    schema = bounded.input_schema
    assert schema["required"] == ["n", "from"]
    assert schema["properties"]["n"] == {
        "type": "integer",
        "minimum": 1,
        "description": "How many.",
    }
    assert schema["properties"]["limit"] == {"type": "integer", "maximum": 50, "default": 10}
    result = result_of(bounded, {"n": 1, "from": "ab", "window": {}, "pages": [{"number": 1}]})
    assert json.loads(result["content"]) == [1, "ab", 10, [], {"size": 3}, [{"number": 1}]]


@pytest.mark.parametrize(
    "change",
    [
        {"n": -5},
        {"from": "a"},
        {"limit": 51},
        {"sizes": [0]},
        {"sizes": [1, 1]},
        {"depth": 5},
        {"window": {"size": 10}},
        {"pages": [{"number": 0}]},
    ],
    ids=str,
)
def test_a_fields_bounds_hold(result_of, change):
    result = result_of(bounded, {"n": 1, "from": "ab"} | change)
    assert result["is_error"]
    assert f"$.{next(iter(change))}" in result["content"]


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ({"not": {"const": 1}}, 2, 1),
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"multipleOf": 5}, 10, 7),
        ({"prefixItems": [{"type": "string"}], "items": {"type": "integer"}}, ["a", 1], [1, 1]),
        ({"pattern": "^a+$"}, "aa", "b" * 100_000),
        ({"pattern": r"^\p{L}+$", "type": "string"}, "é", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_own_schema_is_checked_whole(result_of, field, good, bad):
    schema = {"type": "object", "properties": {"x": field}}
    tool = rillet.Tool(lambda x: "ran", name="take", input_schema=schema)
    assert result_of(tool, {"x": good})["content"] == "ran"
    refusal = result_of(tool, {"x": bad})["content"]
    assert "$.x" in refusal
    assert len(refusal) < 1000


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_remote_reference_is_never_fetched(result_of, dialect):
    with FakeServer() as remote:
        fields = {"x": {"$ref": f"{remote.url}/x.json#/a"}, "again": {"$ref": "#"}}
        schema = dialect | {"type": "object", "properties": fields, "required": ["x"]}
        tool = rillet.Tool(lambda **_: "ran", name="take", input_schema=schema)
        assert result_of(tool, {"x": 1, "again": {"x": 1}})["content"] == "ran"
        assert result_of(tool, {"x": 1, "again": {}})["is_error"]
        assert remote.connections == 0


def documented(command: str, restart: bool = False):
    """Not for the model."""
    return command


@pytest.mark.parametrize("function", [documented, lambda **given: given["command"]])
def test_a_tool_that_anthropic_defines_is_sent_as_given(server, function):
    definition = {"type": "bash_20250124", "name": "bash"}
    server.add(Reply(ToolCall("bash", {"command": "ls"})), Reply("Done"))
    tools = [definition | {"function": function}]
    server.client().messages.run_tools(**ASK, tools=tools).until_done()
    assert server.requests[1].body["tools"] == [definition]
    assert server.requests[1].body["messages"][2]["content"][0]["content"] == "ls"


def test_a_fields_default_holds_in_an_annotation_and_in_a_direct_call(result_of):
    @rillet.tool
    def count(start: Annotated[int, Field(default=1)], step=Field(2)):  # noqa: B008
        return [start, step]

    assert result_of(count, {})["content"] == "[1,2]"
    assert (count(), count(5), count(step=5)) == ([1, 2], [5, 2], [1, 5])


def test_bounds_that_would_be_ignored_are_refused():
    class Range(msgspec.Struct):
        n: Annotated[int, Field(ge=1)]

    def mixed(range: Range): ...

    with pytest.raises(rillet.UsageError, match="mixes Pydantic with msgspec"):
        rillet.tool(mixed)


def test_a_class_may_bring_its_schema_in_an_annotation(server):
    schema = {"type": "string", "format": "ipv4"}

    def ping(host: Annotated[IPv4Address, msgspec.Meta(extra_json_schema=schema)]):
        return str(host.is_private)

    server.add(Reply(ToolCall("ping", {"host": "10.0.0.1"})), Reply("Done."))
    server.client().messages.run_tools(**ASK, tools=[ping]).until_done()
    body = server.requests[1].body
    assert body["tools"][0]["input_schema"]["properties"]["host"] == schema
    assert body["messages"][-1]["content"][0]["content"] == "True"
