"""A program written for the official SDK gives the same results with rillet."""

import anthropic
import pytest
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, Status, Thinking, ToolCall

REPLY = Reply(Thinking("Let me see."), "Reading the file.", ToolCall("Read", {"n": [1, 2]}, "t_1"))


def helper_events(library, client):
    seen = []
    with client.messages.stream(**ASK) as stream:
        for event in stream:
            seen.append(event.type)
            if event.type == "text":
                seen += [event.text, event.snapshot]
            elif event.type == "thinking":
                seen += [event.thinking, event.snapshot]
            elif event.type == "input_json":
                seen.append(event.partial_json)
            elif event.type == "content_block_stop":
                seen.append(event.content_block.model_dump(exclude_none=True))
            elif event.type == "message_stop":
                seen.append(event.message.stop_reason)
        return seen, stream.get_final_text(), stream.request_id, stream.response.status_code


def text_stream(library, client):
    with client.with_options(max_retries=1, timeout=20).messages.stream(**ASK) as stream:
        return list(stream.text_stream), stream.get_final_message().usage.output_tokens


def raw_events(library, client):
    events = client.messages.create(**ASK, stream=True)
    return [(event.type, getattr(event, "index", None)) for event in events]


def whole_message(library, client):
    message = client.messages.create(**ASK, system=library.NOT_GIVEN)
    return message.to_dict(), message._request_id, message.content[2].input


def refused(library, client):
    with pytest.raises(library.BadRequestError) as caught:
        client.messages.create(**ASK | {"messages": []})
    error = caught.value
    return error.status_code, error.body, error.request_id, error.response.headers["request-id"]


def listing(library, client):
    count = client.messages.count_tokens(model="m", messages=ASK["messages"])
    return count.input_tokens, [model.id for model in client.models.list()]


@pytest.mark.parametrize(
    "program", [helper_events, text_stream, raw_events, whole_message, refused, listing]
)
def test_the_same_program_gives_the_same_result(program):
    def result(library, client_class):
        with FakeServer(REPLY) as server, client_class(base_url=server.url, api_key="k") as client:
            return program(library, client), server.requests[0].body

    assert result(rillet, rillet.Client) == result(anthropic, anthropic.Anthropic)


@pytest.mark.parametrize("code", [400, 401, 402, 403, 404, 408, 409, 413, 422, 429, 500, 503, 529])
def test_the_sdks_except_clause_catches_our_error(server, code):
    server.add(Status(code), Status(code))
    peer = anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0)
    with peer, pytest.raises(anthropic.APIStatusError) as theirs:
        peer.messages.create(**ASK)
    with pytest.raises(getattr(rillet, theirs.type.__name__)):
        server.client(max_retries=0).messages.create(**ASK)


def test_the_sdks_blocks_go_back_through_rillet(server):
    server.add(Reply(Thinking("Hm"), "Hi"), Reply("Again"))
    peer = anthropic.Anthropic(base_url=server.url, api_key="k")
    with peer, peer.messages.stream(**ASK) as stream:
        said = {"role": "assistant", "content": stream.get_final_message().content}
    server.client().messages.create(**ASK | {"messages": [*ASK["messages"], said] * 2})
    assert server.requests[1].body["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "fake-signature"},
        {"type": "text", "text": "Hi"},
    ]
