"""The fake server refuses the histories and tools that the API refuses, and no others."""

import httpx2
import pytest
from support.images import FORMATS, image_block, png
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, Thinking, ToolCall

CALL = {"type": "tool_use", "id": "t", "name": "n", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "from-elsewhere"}
FALLBACK = {"type": "fallback"}


def turn(role, *content):
    blocks = [{"type": "text", "text": item} if isinstance(item, str) else item for item in content]
    return {"role": role, "content": blocks}


def said(*content):
    return turn("assistant", *content)


def user(*content):
    return turn("user", *content)


def answered(*content):
    return [said(CALL), user(RESULT | {"content": list(content)})]


MORE = user("More.")
IMAGE = image_block(png(8000, 1), "image/png")
HIT = {"type": "search_result", "source": "s", "title": "t", "content": MORE["content"]}
REFUSED = {
    "only white space": ([said(" "), MORE], "non-whitespace"),
    "empty text": ([said("", "a"), MORE], "non-whitespace"),
    "no result": ([said(CALL), MORE], "do not answer"),
    "a call at the end": ([said(CALL)], "has no tool_result"),
    "text before a result": ([said(CALL), user("a", RESULT)], "come first"),
    "status and is_error": (
        [said(CALL), user(RESULT | {"status": "failed", "is_error": 1})],
        "both",
    ),
    "no toolset": ([said(CALL | {"toolset_name": "x"}), user(RESULT)], "toolset_name"),
    "an id twice": ([said(CALL), user(RESULT), said(CALL), user(RESULT)], "unique"),
    "an empty id": ([said(CALL | {"id": ""}), user(RESULT | {"tool_use_id": ""})], "not empty"),
    "unsigned thinking": ([said(THOUGHT | {"signature": ""}, "a"), MORE], "signature"),
    "ends in thinking": ([said("a", THOUGHT), MORE], "cannot be thinking"),
    "a user turn in a pause": ([said(SEARCH), MORE], "no result yet"),
    "text while a search runs": ([said(SEARCH, CALL), user(RESULT, "a")], "no result yet"),
    "thinking before a fallback": ([said(THOUGHT, FALLBACK, "a"), MORE], "fallback"),
    "a search before a fallback": ([said(SEARCH, FALLBACK, "a"), MORE], "fallback"),
    "a prefill's white space": ([said("a ")], "trailing whitespace"),
    "an odd id": (
        [said(CALL | {"id": "f.n:0"}), user(RESULT | {"tool_use_id": "f.n:0"})],
        "pattern",
    ),
    "a mislabelled image": ([user(image_block(png(1, 1), "image/gif"))], "does not match"),
    "no image at all": (answered(image_block(b"text", "image/png")), "does not match"),
    "bad base64": (answered(IMAGE | {"source": IMAGE["source"] | {"data": "?"}}), "invalid base64"),
    "a heavy image": (answered(image_block(png(1, 1) + bytes(4 << 20), "image/png")), "5 MB"),
    "a search result beside text": (answered(HIT, *MORE["content"]), "search_result"),
    **{
        f"a tall {name}": (answered(image_block(make(1, 8001), label)), "8000 pixels")
        for name, (label, make) in FORMATS.items()
    },
}
ACCEPTED = {
    "blank text beside more": [said("\n\n", THOUGHT, "a", " ", CALL), user(RESULT, " ")],
    "results in two messages": [
        said(CALL, CALL | {"id": "u"}),
        user(RESULT),
        user(RESULT | {"tool_use_id": "u"}),
    ],
    "a turn in two messages": [said(THOUGHT), said("a"), MORE],
    "the widest image": answered(IMAGE, {"type": "image", "source": {"type": "url", "url": "u"}}),
    "search results alone, and beside a question": [*answered(HIT, HIT), user(HIT, "Which?")],
    "a paused turn": [said(SEARCH)],
    "results while a search runs": [said(SEARCH, CALL), user(RESULT), said(FOUND, "a"), MORE],
    "a fallback": [said("a", SEARCH, FOUND, FALLBACK, THOUGHT, "b"), MORE],
}


class Refused(Exception):
    pass


def send(server, *turns, **fields):
    """Not through rillet's client, which would mend some of these requests."""
    request = ASK | {"messages": [*ASK["messages"], *turns]} | fields
    response = httpx2.post(f"{server.url}/v1/messages", json=request, trust_env=False)
    if response.status_code == 400:
        raise Refused(response.json()["error"]["message"])
    return rillet.Message.from_dict(response.json())


@pytest.fixture
def server():
    with FakeServer(respond=lambda _: Reply("Fine.")) as fake:
        yield fake


@pytest.mark.parametrize(("turns", "named"), REFUSED.values(), ids=REFUSED)
def test_a_history_that_the_api_refuses_gets_a_400(server, turns, named):
    with pytest.raises(Refused, match=named):
        send(server, *turns)


@pytest.mark.parametrize("turns", ACCEPTED.values(), ids=ACCEPTED)
def test_a_history_that_the_api_accepts_is_answered(server, turns):
    assert send(server, *turns).text == "Fine."


BOTH = {"properties": {"a": {"allOf": [{"$ref": "#/$defs/b"}, {}]}}, "$defs": {"b": {}}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"n": {"exclusiveMinimum": True}}}, "draft 2020-12"),
        *[({keyword: [{}]}, "top level") for keyword in ("oneOf", "anyOf", "allOf")],
        ({"properties": {"a[]": {}}}, "Property keys"),
        ({"properties": {"a": {"items": {"properties": {"a" * 65: {}}}}}}, "Property keys"),
        (BOTH, "allOf with"),
    ],
)
def test_a_schema_that_the_api_refuses_gets_a_400(server, schema, named):
    tool = {"name": "n", "input_schema": {"type": "object", **schema}, "strict": schema is BOTH}
    with pytest.raises(Refused, match=f"tools.0.*{named}"):
        send(server, tools=[tool])


def test_a_schema_that_the_api_takes_is_answered(server):
    tools = [{"name": "n", "input_schema": BOTH}, {"type": "bash_20250124", "name": "bash"}]
    assert send(server, tools=tools).text == "Fine."


def test_a_server_that_did_not_sign_takes_its_thinking_back(server):
    server.add(Reply(Thinking("Hm.", signature=""), "a"))
    assert send(server, send(server).to_param(), MORE).text == "Fine."
    assert server.requests[1].body["messages"][1]["content"][0]["thinking"] == "Hm."


def test_thinking_comes_back_unchanged_and_with_no_gap(server):
    server.add(Reply(*(Thinking(name, signature=name) for name in "xyz"), "a"))
    x, y, z, text = send(server).to_param()["content"]
    for kept in ([x, y, z], [y, z], [x, y], []):
        assert send(server, said(*kept, text), MORE).text == "Fine."
    with pytest.raises(Refused, match="in the middle"):
        send(server, said(x, z, text), MORE)
    with pytest.raises(Refused, match="modified"):
        send(server, said(x | {"thinking": "other"}, text), MORE)


def test_on_newer_models_a_signature_covers_what_came_before(server):
    server.add(Reply("\n", Thinking("Hm."), "a"))
    blank, *rest = send(server, model="claude-opus-5-5").to_param()["content"]
    cached = blank | {"cache_control": {"type": "ephemeral"}}
    assert send(server, said(cached, *rest), MORE, model="claude-opus-5-5").text == "Fine."
    for blocks, fields in ((rest, {}), ([blank, *rest], {"system": "New."})):
        with pytest.raises(Refused, match="bound to a different conversation"):
            send(server, said(*blocks), MORE, model="claude-opus-5-5", **fields)
    assert send(server, said(*rest), MORE, model="claude-sonnet-4-6").text == "Fine."


def test_with_thinking_enabled_a_turn_that_goes_on_keeps_its_thinking(server):
    enabled = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    server.add(Reply(Thinking("Hm."), ToolCall("n", id="t")))
    thought, call = send(server, **enabled).to_param()["content"]
    assert send(server, said(thought, call), user(RESULT), **enabled).text == "Fine."
    assert send(server, said(call), user(RESULT), said("a"), MORE, **enabled).text == "Fine."
    with pytest.raises(Refused, match="must start with thinking"):
        send(server, said(call), user(RESULT), **enabled)
