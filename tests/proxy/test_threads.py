"""A client's next request on a thread, after rillet has finished an answer that was cut."""

import anthropic
import pytest
from support.wire import ASK, STORY

from rillet._proxy import relay
from rillet.testing import Cut, Reply, Status, ToolCall

CUT = Cut(after="counties")
LOOKING = Reply(STORY, ToolCall("look"))


@anthropic.beta_tool
def look() -> str:
    """Look."""
    return "Water."


def threads_of_a_run(server, sdk):
    runner = sdk.beta.messages.tool_runner(**ASK, tools=[look], stream=True)
    assert runner.until_done().content[0].text == "Done."
    return [request.body.get("thread", {}).get("type") for request in server.requests]


@pytest.mark.parametrize(("recovery", "follow_up"), [("continue", None), ("restart", "create")])
def test_the_runner_sends_its_history_after_a_cut(server, way, recovery, follow_up):
    server.add(CUT, LOOKING, LOOKING, Reply("Done."))
    threads = threads_of_a_run(server, way.sdk(recovery=recovery))
    assert threads == ["create", follow_up, "create", "continue"]
    assert server.requests[2].body["messages"][1]["content"][0]["text"] == STORY


def test_so_it_does_after_a_cut_in_a_later_turn(server, way):
    server.add(Reply(ToolCall("look")), CUT, LOOKING, Reply("Done."))
    assert threads_of_a_run(server, way.sdk())[-1] == "create"
    assert len(server.requests[-1].body["messages"]) == 5


def test_a_thread_goes_on_if_the_client_saw_only_the_last_response(server, way):
    server.add(Status(529), CUT, LOOKING, Reply("Done."))
    sdk = way.sdk(recovery="restart", hold="all")
    assert threads_of_a_run(server, sdk) == ["create"] * 3 + ["continue"]


def test_only_so_many_answers_are_remembered(server, way, monkeypatch):
    monkeypatch.setattr(relay, "MAX_LOST_THREADS", 1)
    server.add(CUT, Reply(STORY), CUT, Reply(STORY), Reply("Hi"))
    messages, ids = way.sdk().beta.messages, []
    for _ in range(2):
        with messages.stream(**ASK, thread={"type": "create"}) as stream:
            ids.append(stream.get_final_message().id)
    forgotten, known = ({"type": "continue", "previous_message_id": id} for id in ids)
    with pytest.raises(anthropic.NotFoundError, match="thread_not_found"):
        messages.create(**ASK, thread=known)
    assert messages.create(**ASK, thread=forgotten).content[0].text == "Hi"
