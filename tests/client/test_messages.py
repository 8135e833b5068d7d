import copy
import pickle

import pytest
from support.wire import (
    ASK,
    CITATION,
    EVERYTHING,
    FOUND,
    START,
    sse,
)

import rillet
from rillet.testing import Cut, FakeServer, Raw, Reply, Status, Thinking, ToolCall

CONTENT = [
    {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
    {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "rain"}},
    FOUND,
    {"type": "text", "text": "It rains, 下雨 🌧", "novel": True, "citations": [CITATION]},
    {"type": "hologram", "depth": 3},
    {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "/pom.xml"}},
]


@pytest.fixture
def message(server):
    server.add(Raw(sse(*EVERYTHING)))
    with server.client().messages.stream(**ASK) as stream:
        return stream.get_final_message()


def test_every_kind_of_block_is_folded_and_the_unknown_is_kept(server, connect):
    server.add(Raw(sse(*EVERYTHING), headers={"anthropic-ratelimit-tokens-remaining": "5"}))
    with connect().messages.stream(**ASK) as stream:
        events = [event.to_dict() for event in stream.events()]
        message = stream.get_final_message()
    assert events[:-2] == EVERYTHING[:-2]
    usage = {"input_tokens": 7, "output_tokens": 30, "novel_tokens": 2}
    ending = {"content": CONTENT, "stop_reason": "tool_use", "usage": usage}
    assert message.to_dict() == START["message"] | ending
    assert message.to_param() == {"role": "assistant", "content": CONTENT}
    assert message.text == "It rains, 下雨 🌧"
    assert [(c.status, c.input) for c in message.tool_calls] == [("complete", {"path": "/pom.xml"})]
    assert (message.request_id, message.rate_limits) == ("req_fake_1", {"tokens-remaining": "5"})
    assert message.usage.cache_read_input_tokens is None


def test_a_message_is_immutable(message):
    for value in (message, message.content[3], message.usage):
        with pytest.raises(AttributeError):
            value.text = "Changed"
    message.to_dict()["content"][5]["input"].clear()
    message.tool_calls[0].input.clear()
    assert message.to_dict()["content"] == CONTENT


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_messages_and_errors_can_be_copied_and_pickled(server, message, duplicate):
    twin = duplicate(message)
    assert (twin, twin.tool_calls[0].status, twin.attempts) == (
        message,
        "complete",
        message.attempts,
    )
    server.add(Status(404))
    with pytest.raises(rillet.NotFoundError) as caught:
        server.client().messages.create(**ASK)
    error = duplicate(caught.value)
    assert (str(error), error.body) == (str(caught.value), caught.value.body)


def test_blocks_work_as_a_turns_content(server, message):
    server.add(Reply("Thanks"))
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "ok"}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    server.client().messages.create(**ASK | {"messages": ASK["messages"] + turns})
    assert server.requests[-1].body["messages"][1]["content"] == CONTENT


def test_the_snapshot_is_what_has_been_read(server, connect):
    server.add(Reply("abcdef", delta_size=2))
    with connect().messages.stream(**ASK) as stream:
        snapshots = [stream.snapshot for _ in stream.text_stream]
    assert [snapshot.text for snapshot in snapshots] == ["ab", "abcd", "abcdef"]
    assert snapshots[-1].stop_reason is None


def test_create_is_not_streamed_and_survives_a_cut(server, connect):
    server.add(Cut(), Reply(Thinking("Hm"), "Hi", ToolCall("Read", {"path": "a"})))
    message = connect().messages.create(**ASK)
    assert "stream" not in server.requests[0].body
    assert (message.text, message.tool_calls[0].input) == ("Hi", {"path": "a"})


def test_count_tokens_is_retried(server, connect):
    server.add(Status(529))
    count = connect().messages.count_tokens(model="m", messages=ASK["messages"])
    assert count.input_tokens > 0
    assert [request.path for request in server.requests] == ["/v1/messages/count_tokens"] * 2


def test_models_come_from_every_page(connect):
    names = [f"model-{number}" for number in range(45)]
    with FakeServer(Status(500), models=names) as server:
        assert [model.id for model in connect(server).models.list()] == names


def test_a_page_that_repeats_is_an_error(connect):
    page = Raw(b'{"data": [{"id": "a"}], "has_more": true, "last_id": "a"}')
    with FakeServer(page, page) as server, pytest.raises(rillet.Error, match="same page"):
        connect(server).models.list()
