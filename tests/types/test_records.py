"""Messages as values: storage, accounting, and the official SDK's optional fields."""

import copy
import json
import socket

import anthropic.types.beta as sdk
import pytest
from support.shells import quick_retry
from support.wire import ASK, START, STOP, STORY, delta, reason, sse, start, stop, text

import rillet
from rillet.testing import Cut, Raw, Reply, Status, Thinking, ToolCall

SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "x"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
EVERYTHING = Reply(
    {"type": "compaction", "content": "Summary"},
    Thinking("Hm"),
    SEARCH,
    FOUND,
    {"type": "a_new_block", "nested": {"n": 1, "none": None}},
    "Text",
    ToolCall("whole", {"path": None}),
    ToolCall("cut", '{"path": "a'),
    stop_reason="max_tokens",
    a_new_field=7,
)


@pytest.fixture
def message(server):
    server.add(EVERYTHING)
    return server.client().messages.stream(**ASK).get_final_message()


@pytest.mark.parametrize("restore", [rillet.Message.from_dict, rillet.Message])
def test_a_stored_message_is_restored_whole(message, restore):
    restored = restore(json.loads(json.dumps(message.to_dict())))
    assert restored == message
    assert list(map(type, restored.content)) == list(map(type, message.content))
    assert restored.to_param() == message.to_param()
    assert (restored.text, restored.total_usage) == ("Text", message.total_usage)
    calls = [(call.status, call.input) for call in restored.tool_calls]
    assert calls == [("complete", {"path": None}), ("truncated", None)]


def test_a_restored_message_is_its_own_copy(message):
    data = message.to_dict()
    restored = rillet.Message.from_dict(data)
    data["content"][5]["text"] = "Changed"
    assert restored.text == "Text"


@pytest.mark.parametrize("data", ["{}", {}, {"content": [{}]}, {"content": ["a"]}, {"content": 3}])
def test_what_is_no_message_is_refused(data):
    with pytest.raises(ValueError, match="content"):
        rillet.Message.from_dict(data)


def test_unknown_fields_are_readable_and_a_slip_is_an_error(message):
    assert (message.a_new_field, message.content[4].nested.n) == (7, 1)
    assert all(isinstance(block, rillet.ContentBlock) for block in message.content)
    with pytest.raises(AttributeError, match="txet"):
        message.txet  # noqa: B018


def test_to_dict_takes_the_sdks_options(message):
    plain = message.to_dict(mode="json", exclude_none=True)
    assert "stop_sequence" in message.to_dict()
    assert "stop_sequence" not in plain
    assert plain["content"][4]["nested"] == {"n": 1}
    assert plain["content"][6]["input"] == {"path": None}
    assert json.loads(message.to_json(exclude_none=True)) == plain


def test_every_optional_field_of_the_sdk_is_readable(server, message):
    thinking = [start(0, "thinking"), delta(0, "thinking_delta", thinking="Hm"), stop(0)]
    server.add(Raw(sse(START, *thinking, start(1), text(1, "Hi"), stop(1), reason(), STOP)))
    events = list(server.client().messages.stream(**ASK).events())
    compaction, thought, search, found, _, said, call, _ = message.content
    pairs = [
        (message, sdk.BetaMessage),
        (message.usage, sdk.BetaUsage),
        (compaction, sdk.BetaCompactionBlock),
        (thought, sdk.BetaThinkingBlock),
        (search, sdk.BetaServerToolUseBlock),
        (found, sdk.BetaWebSearchToolResultBlock),
        (said, sdk.BetaTextBlock),
        (call, sdk.BetaToolUseBlock),
        (events[2], sdk.BetaRawContentBlockDeltaEvent),
        (events[2].delta, sdk.BetaThinkingDelta),
        (events[3], sdk.BetaRawContentBlockStopEvent),
        (events[-2], sdk.BetaRawMessageDeltaEvent),
        (server.client().models.list()[0], sdk.BetaModelInfo),
    ]
    for ours, theirs in pairs:
        assert [name for name in theirs.model_fields if not hasattr(ours, name)] == []
    assert (call.caller, message.usage.iterations, events[2].replayed) == (None, None, None)
    assert "replayed" not in events[2].to_dict(exclude_none=False)


def test_an_attempt_has_its_model_duration_and_dict(server):
    server.add(Status(529), Reply("Hi", usage={"output_tokens": 3}))
    refused, served = server.client().messages.stream(**ASK).get_final_message().attempts
    stored = json.loads(json.dumps(served.to_dict()))
    assert (stored["model"], stored["outcome"], refused.status_code) == ("m", "complete", 529)
    assert stored["usage"]["output_tokens"] == 3
    assert stored["duration"] == served.duration > 0


@pytest.mark.parametrize(("fault", "incomplete"), [(Status(529), False), (Cut(), True)])
def test_usage_says_when_a_cut_left_it_incomplete(server, fault, incomplete):
    server.add(fault, Reply(STORY))
    with server.client().messages.run_tools(**ASK) as run:
        message = run.get_final_message()
    assert message.total_usage.incomplete is run.total_usage.incomplete is incomplete
    assert [attempt.usage.incomplete for attempt in message.attempts] == [incomplete, False]
    assert not message.usage.incomplete


def test_the_usage_of_a_partial_message_is_incomplete(server):
    server.add(Cut(), Reply(STORY))
    with pytest.raises(rillet.APIConnectionError) as raised:
        server.client(recovery="off").messages.stream(**ASK).until_done()
    assert raised.value.partial.usage.incomplete
    assert raised.value.partial.total_usage.incomplete


def test_a_request_that_found_no_server_used_nothing():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        client = rillet.Client(base_url=url, api_key="dummy", retry=quick_retry(max_retries=0))
        with client, pytest.raises(rillet.APIConnectionError) as raised:
            client.messages.create(**ASK)
    assert [attempt.usage.incomplete for attempt in raised.value.attempts] == [False]


def test_total_usage_includes_compaction(server):
    answer = {"input_tokens": 20, "output_tokens": 5}
    compaction = {"type": "compaction", "input_tokens": 1000, "output_tokens": 300}
    server.add(
        Reply("Hi", usage=answer | {"iterations": [compaction, answer | {"type": "message"}]})
    )
    message = server.client().messages.create(**ASK)
    for total in (message.total_usage, rillet.Message.from_dict(message.to_dict()).total_usage):
        assert (total.input_tokens, total.output_tokens) == (1020, 305)
    assert message.usage.input_tokens == 20


def test_helper_events_give_plain_copies(server):
    cited = {"type": "char_location", "cited_text": "wet"}
    thought = [
        delta(0, "thinking_delta", thinking="Hm"),
        delta(0, "signature_delta", signature="s"),
    ]
    said = [text(1, ""), text(1, "a"), delta(1, "citations_delta", citation=cited), text(1, "b")]
    server.add(Raw(sse(START, start(0, "thinking"), *thought, start(1), *said, reason(), STOP)))
    with server.client().messages.stream(**ASK) as stream:
        helpers = [e for e in stream if e.type in ("thinking", "signature", "text", "citation")]
    assert copy.deepcopy(helpers) == helpers and helpers[3] != helpers[5]
    assert [event.index for event in helpers] == [0, 0, 1, 1, 1, 1]
    assert [json.loads(event.to_json()) for event in helpers] == [
        {"type": "thinking", "thinking": "Hm", "snapshot": "Hm"},
        {"type": "signature", "signature": "s"},
        {"type": "text", "text": "", "snapshot": ""},
        {"type": "text", "text": "a", "snapshot": "a"},
        {"type": "citation", "citation": cited, "snapshot": [cited]},
        {"type": "text", "text": "b", "snapshot": "ab"},
    ]
