import dataclasses
import enum
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from support.wire import ASK

import rillet
from rillet.testing import Reply, ToolCall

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


@pytest.fixture
def result_of(server):
    def run(tool, value):
        server.add(Reply(ToolCall(tool.name, value)), Reply("Done"))
        server.client().messages.run_tools(**ASK, tools=[tool]).until_done()
        return server.requests[-1].body["messages"][-1]["content"][0]

    return run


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


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.mark.parametrize(
    ("returned", "content"),
    [
        (None, ""),
        ({"type": "text", "size": 3}, '{"type":"text","size":3}'),
        (["a", "b"], '["a","b"]'),
        ([], "[]"),
        (Stop(minutes=1), '{"minutes":1}'),
        (IMAGE, [IMAGE]),
        (["Look:", IMAGE], [{"type": "text", "text": "Look:"}, IMAGE]),
    ],
)
def test_what_a_tool_may_return(result_of, returned, content):
    assert result_of(rillet.Tool(lambda: returned, name="get"), {})["content"] == content


def test_a_function_that_cannot_be_a_tool_says_why():
    def wait(lock: type("Lock", (), {})): ...

    with pytest.raises(rillet.UsageError, match="no JSON schema"):
        rillet.tool(wait)
    with pytest.raises(rillet.UsageError, match="name="):
        rillet.tool(lambda: None)
