"""Which model the official SDK's final message names, when a fallback has finished the answer."""

import pytest
from proxy_harness import CALLS, STREAMED, THOUGHT, TURN, events_in
from support.wire import ASK, STORY

import rillet
from rillet.testing import Cut, Reply, Status, Thinking

FAILOVER = [rillet.Route(model="other")]
BETAS = ["server-side-fallback-2026-07-01"]


def final_message(messages, **more):
    with messages.stream(**ASK, **more) as answer:
        return answer.get_final_message()


@pytest.mark.parametrize(("hold", "cut"), [("auto", "two towns"), ("all", "mills")])
def test_until_output_has_gone_the_start_names_it(server, way, hold, cut):
    server.add(Cut(after=cut), Status(402), Reply(Thinking(THOUGHT), STORY))
    message = final_message(way.sdk(failover=FAILOVER, hold=hold).messages)
    assert (message.model, message.content[-1].text) == ("other", STORY)


def test_an_answer_that_is_not_streamed_names_it(server, way):
    server.add(Cut(), Status(402), Reply(STORY))
    assert way.sdk(failover=FAILOVER).messages.create(**ASK).model == "other"


def test_after_output_the_closing_delta_names_it_and_no_block_is_added(server, way):
    server.add(Cut(after="mills"), Status(402), Reply(STORY))
    response = way.http(failover=FAILOVER).post("/v1/messages?beta=true", json=STREAMED)
    assert events_in(response.content)[-2]["delta"]["model"] == "other"
    assert "fallback" not in response.text


def test_a_client_that_takes_fallback_blocks_gets_one(server, way):
    server.add(Cut(after="mills"), Status(402), Reply(STORY))
    message = final_message(way.sdk(failover=FAILOVER).beta.messages, betas=BETAS)
    text, block = message.content
    assert (message.model, text.text) == ("other", STORY)
    assert (block.type, block.from_.model, block.to.model) == ("fallback", "m", "other")


def test_the_block_comes_ahead_of_the_calls(server, way):
    server.add(Cut(after="mills"), Status(402), TURN)
    message = final_message(way.sdk(failover=FAILOVER).beta.messages, fallbacks="default")
    _, _, block, *calls = message.content
    assert (message.model, block.type) == ("other", "fallback")
    assert [call.input for call in calls] == CALLS


def test_no_block_follows_a_call_that_has_gone(server, way):
    server.add(Cut(after="mills"), Status(402), TURN)
    message = final_message(way.sdk(failover=FAILOVER, hold="nothing").beta.messages, betas=BETAS)
    assert [block.type for block in message.content] == ["thinking", "text", *["tool_use"] * 2]


def test_an_answer_that_its_own_model_finished_gets_no_block(server, way):
    server.add(Cut(after="mills"), Reply(STORY))
    message = final_message(way.sdk(failover=FAILOVER).beta.messages, betas=BETAS)
    assert (message.model, len(message.content)) == ("m", 1)
