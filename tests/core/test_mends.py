"""A request goes as it came, and is changed only when the server refuses it."""

import json

import anthropic
import httpx2
import pytest
from support.fake_time import Answer, FakeTime, status
from support.shells import quick_retry
from support.wire import ASK, of_type, saying, sse

import rillet
from rillet.testing import FakeServer, Reply, Status, ToolCall, replay

OK = Answer([sse(*saying("Hi"))])
DOWN = [status(529), status(529)]
OTHER = [rillet.Route(model="other")]
ENABLED = {"type": "enabled", "budget_tokens": 1024}
BAD_SIGNATURE = "messages.{}.content.0: Invalid `signature` in `thinking` block"


def refusal(words):
    error = {"type": "invalid_request_error", "message": words}
    return Answer([json.dumps({"type": "error", "error": error}).encode()], 400)


def thought(text):
    return {"type": "thinking", "thinking": text, "signature": f"signed {text}"}


def round_of_calls(*blocks, ids=("toolu_1",)):
    calls = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in ids]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "Seen"} for id in ids]
    return [
        {"role": "assistant", "content": [*blocks, *calls]},
        {"role": "user", "content": results},
    ]


def history(*texts):
    rounds = (round_of_calls(thought(text), ids=[f"toolu_{text}"]) for text in texts)
    return [*ASK["messages"], *(turn for turns in rounds for turn in turns)]


def found(body, field):
    blocks = (b for turn in body["messages"] for b in turn["content"] if isinstance(b, dict))
    return [block[field] for block in blocks if field in block]


@pytest.mark.parametrize(
    ("words", "left"),
    [
        (BAD_SIGNATURE.format(3), ["a"]),
        ("messages.5.content.0: The block is bound to a different conversation.", ["a", "b"]),
        ("messages.1.content.0.thinking.signature: Field required", []),
        ("`thinking` blocks in the latest assistant message cannot be modified", []),
    ],
)
def test_the_refused_thinking_and_all_later_thinking_is_left_out(words, left):
    shell = FakeTime(refusal(words), OK)
    assert shell.run(messages=history(*"abc")).text == "Hi"
    assert [found(body, "thinking") for body in shell.bodies] == [[*"abc"], left]
    assert [event.kind for event in of_type(shell.events, "notice")] == ["thinking_left_out"]
    assert (shell.now, of_type(shell.events, "retry")) == (0, [])


def test_fields_that_cannot_stand_without_the_thinking_go_too():
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    shell = FakeTime(refusal(BAD_SIGNATURE.format(1)), OK)
    shell.run(messages=history("a"), thinking=ENABLED, context_management={"edits": edits})
    assert "thinking" not in shell.bodies[1]
    assert shell.bodies[1]["context_management"] == {"edits": edits[1:]}


def test_thinking_stays_on_for_a_new_question():
    shell = FakeTime(refusal(BAD_SIGNATURE.format(1)), OK)
    answered = [{"role": "assistant", "content": [thought("a")]}, *ASK["messages"]]
    shell.run(messages=[*ASK["messages"], *answered], thinking=ENABLED)
    assert (shell.bodies[1]["thinking"], len(shell.bodies[1]["messages"])) == (ENABLED, 2)


def test_each_mend_is_tried_once():
    shell = FakeTime(*[refusal(BAD_SIGNATURE.format(at)) for at in (5, 3, 1)])
    assert isinstance(shell.error(messages=history(*"abc")), rillet.BadRequestError)
    assert len(shell.bodies) == 2


@pytest.mark.parametrize("words", [BAD_SIGNATURE.format(1), "tool_use.id: should match pattern"])
def test_a_request_that_a_mend_would_not_change_is_not_sent_again(words):
    assert len(FakeTime(refusal(words), OK).error().attempts) == 1


def test_a_mend_holds_for_the_rest_of_the_run_but_spares_new_thinking():
    def respond(request):
        if "a" in found(request.body, "thinking"):
            return Status(400, BAD_SIGNATURE.format(1))
        turns = len(request.body["messages"])
        return Reply(thought(f"new {turns}"), ToolCall("look")) if turns < 7 else Reply("Done")

    with FakeServer(respond=respond) as server:
        look = rillet.Tool(lambda: "Seen", name="look")
        ask = ASK | {"messages": history("a"), "tools": [look]}
        assert server.client().messages.run_tools(**ask).get_final_text() == "Done"
    sent = [found(request.body, "thinking") for request in server.requests]
    assert sent == [["a"], [], ["new 3"], ["new 3", "new 5"]]


@pytest.mark.parametrize(
    ("given", "max_tokens", "taken"),
    [
        ({"type": "adaptive"}, 4000, {"type": "enabled", "budget_tokens": 2000}),
        ({"type": "adaptive"}, 1000, None),
        (ENABLED, 4000, {"type": "adaptive"}),
        ({"type": "disabled"}, 4000, None),
    ],
)
def test_a_fallback_gets_the_kind_of_thinking_that_it_takes(given, max_tokens, taken):
    unsupported = refusal(f'"thinking.type.{given["type"]}" is not supported for this model.')
    shell = FakeTime(*DOWN, unsupported, OK, failover=OTHER)
    shell.run(thinking=given, max_tokens=max_tokens)
    assert [body.get("thinking") for body in shell.bodies] == [given, given, given, taken]
    assert len(FakeTime(unsupported, OK).error(thinking=given).attempts) == 1


def test_a_mend_on_a_fallback_does_not_reach_the_first_route():
    shell = FakeTime(*DOWN, refusal(BAD_SIGNATURE.format(1)), *DOWN, OK, failover=OTHER)
    shell.run(messages=history("a"))
    assert (shell.bodies[-1]["model"], found(shell.bodies[-1], "thinking")) == ("m", ["a"])


def test_foreign_call_ids_become_valid_and_unique_and_keep_their_results():
    ids = ["functions.look:0", "functions_look_0", "functions:look.0"]
    turns = [*ASK["messages"], *round_of_calls(ids=ids), *round_of_calls(ids=ids[:2])]
    shell = FakeTime(refusal("messages.1.content.0.tool_use.id: String should match pattern"), OK)
    shell.run(messages=turns)
    sent = found(shell.bodies[1], "id")
    assert sent == found(shell.bodies[1], "tool_use_id")
    assert len(set(sent)) == 5 and all(id.replace("_", "").isalnum() for id in sent)
    assert sent[1] == ids[1]


def test_a_thread_that_is_not_supported_is_left_out():
    shell = FakeTime(status(400, error_code="thread_unsupported_request"), OK)
    shell.run(thread={"type": "create"})
    assert ["thread" in body for body in shell.bodies] == [True, False]


@pytest.mark.parametrize("failover", [[], OTHER])
def test_the_transport_mends_only_what_its_own_failover_may_have_caused(server, failover):
    server.add(Status(400, BAD_SIGNATURE.format(1)), Reply("Hi"))
    transport = rillet.Transport(retry=quick_retry(), failover=failover)
    http = httpx2.Client(transport=transport)
    with anthropic.Anthropic(base_url=server.url, api_key="dummy", http_client=http) as sdk:
        try:
            said = sdk.messages.create(**ASK | {"messages": history("a")}).content[0].text
        except anthropic.BadRequestError:
            said = None
    assert said == ("Hi" if failover else None)


def test_a_recording_of_a_mended_call_replays_as_one_call(server, tmp_path):
    server.add(Status(400, BAD_SIGNATURE.format(1)), Reply("Hi"))
    with open(tmp_path / "recording", "wb") as file:
        ask = ASK | {"messages": history("a"), "recorder": rillet.Recorder(file)}
        server.client().messages.stream(**ask).until_done()
    streams = replay((tmp_path / "recording").read_bytes())
    assert [stream.get_final_text() for stream in streams] == ["Hi"]
