"""What the model must not be able to run, see or replace, and mistakes that must not pass."""

import functools
import threading

import pytest
from pydantic import AnyUrl, SecretBytes, SecretStr
from support.wire import ASK

import rillet
from rillet.testing import Reply, ToolCall


@pytest.mark.parametrize("approve", [False, True, "", 0, ["remove"]])
def test_approve_must_be_a_function(server, approve):
    with pytest.raises(rillet.UsageError, match="approve= takes a function"):
        server.client().messages.run_tools(**ASK, tools=[], approve=approve)


@pytest.mark.parametrize("verdict", [(False, "no"), {"approved": False}, 1, object()])
def test_only_true_allows_a_call(server, connect, verdict):
    ran = []
    remove = rillet.Tool(lambda: ran.append(1), name="remove")
    server.add(Reply(ToolCall("remove")))
    run = connect().messages.run_tools(**ASK, tools=[remove], approve=lambda call: verdict)
    with pytest.raises(rillet.UsageError, match="Return True, False"):
        run.until_done()
    assert not ran and "not run" in run.messages[-1]["content"][0]["content"]


def query(text: str, *, connection: threading.Thread, read_only: bool = False):
    return [text, connection, read_only]


BOUND = functools.partial(query, connection="made-up-password", read_only=True)


@pytest.mark.parametrize(
    "function",
    [BOUND, functools.wraps(BOUND)(lambda **given: BOUND(**given))],
    ids=["bare", "wrapped"],
)
def test_what_a_partial_has_bound_is_hidden(result_of, function):
    tool = rillet.Tool(function, name="query")
    assert list(tool.to_param()["input_schema"]["properties"]) == ["text"]
    assert result_of(tool, {"text": "a"})["content"] == '["a","made-up-password",true]'
    assert result_of(tool, {"text": "a", "read_only": False})["is_error"]


def test_nor_can_it_be_replaced_under_an_open_schema(result_of):
    tool = rillet.Tool(BOUND, name="query", input_schema={"type": "object"})
    assert "is_error" not in result_of(tool, {"text": "a"})
    assert "no field 'read_only'" in result_of(tool, {"text": "a", "read_only": False})["content"]


def test_a_parameter_that_the_model_leaves_out_is_left_to_a_decorator(result_of):
    def greet(word="Hello", /, user=None):
        return f"{word}, {user}"

    tool = rillet.Tool(functools.wraps(greet)(lambda *a, **k: greet(*a, **k, user="Ann")))
    assert result_of(tool, {})["content"] == tool() == "Hello, Ann"


def test_a_method_is_a_tool_only_with_its_object(result_of):
    class Notes:
        def count(self, more: int):
            return 1 + more

    with pytest.raises(rillet.UsageError, match=r"rillet\.Tool\(your_object\.count\)"):
        rillet.tool(Notes.count)
    assert result_of(rillet.Tool(Notes().count), {"more": 2})["content"] == "3"


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (SecretStr("x"), "**********"),
        ({"key": SecretStr("x")}, '{"key":"**********"}'),
        ([[SecretBytes(b"x")]], '[["**********"]]'),
        ({"at": AnyUrl("https://rivers.invalid/a")}, '{"at":"https://rivers.invalid/a"}'),
    ],
)
def test_pydantics_own_types_need_no_model_around_them(result_of, value, content):
    assert result_of(rillet.Tool(lambda: value, name="get"), {})["content"] == content


@pytest.mark.parametrize("sequential", [None, False])
def test_no_later_turn_writes_beside_a_write_that_timed_out(server, connect, sequential):
    may_end, written = threading.Event(), []

    @rillet.tool(timeout=0.3)
    def write(value: str):
        if value == "old":
            may_end.wait(20)
        written.append(value)

    look = rillet.Tool(lambda: "seen", name="look", read_only=True)
    client = connect()
    options = {} if isinstance(client, rillet.Client) else {"sequential": sequential}
    again = ToolCall("write", {"value": "new"})
    server.add(Reply(ToolCall("write", {"value": "old"})), Reply(again, ToolCall("look")))
    server.add(Reply(again), Reply("Done."))
    with client.messages.run_tools(**ASK, tools=[write, look], **options) as run:
        for number, _ in enumerate(run.turns(), 1):
            if number == 2:
                may_end.set()
        refused, seen = (result["content"] for result in run.messages[4]["content"])
    assert "write timed out, and is still running" in refused
    assert (seen, written) == ("seen", ["old", "new"])


@pytest.mark.parametrize("reply", [Reply(ToolCall("look")), Reply("Done.")])
def test_the_history_is_not_among_the_params(server, reply):
    server.add(reply)
    run = server.client().messages.run_tools(**ASK, tools=[rillet.Tool(lambda: "", name="look")])
    with pytest.raises(rillet.UsageError, match=r"run\.messages"):
        for _ in run.turns():
            run.params["messages"] = []
