"""A turn goes back as it came, wherever the API allows."""

import pytest
from support.fake_time import Answer, FakeTime
from support.wire import START, STOP, delta, reason, sse, start, stop, text

THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
UNSIGNED = THOUGHT | {"signature": ""}
REDACTED = {"type": "redacted_thinking", "data": "d"}
CALL = {"type": "tool_use", "id": "t", "name": "n", "input": {}}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}


def blocks(*content):
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in content]


@pytest.mark.parametrize(
    ("came", "stop_reason", "goes_back"),
    [
        (["\n\n", THOUGHT, "a", " ", "b", CALL, "\n"], "tool_use", None),
        ([UNSIGNED, CALL], "tool_use", None),
        (["", THOUGHT, "", "a"], "end_turn", [THOUGHT, "a"]),
        (["a", THOUGHT, REDACTED, ""], "max_tokens", ["a"]),
        ([THOUGHT], "max_tokens", ["[no answer]"]),
        ([THOUGHT, "\n"], "end_turn", ["[no answer]"]),
        ([" ", "\n"], "end_turn", ["[no answer]"]),
        (["a", SEARCH, THOUGHT, "\n"], "pause_turn", ["a", SEARCH]),
    ],
)
def test_only_what_the_api_refuses_is_left_out(came, stop_reason, goes_back):
    events = [
        event
        for index, block in enumerate(blocks(*came))
        for event in (start(index, **block), stop(index))
    ]
    message = FakeTime(Answer([sse(START, *events, reason(stop_reason), STOP)])).run()
    assert message.to_param()["content"] == blocks(*goes_back or came)


def test_thinking_that_was_cut_before_its_signature_stays_behind():
    thinking = [start(0, "thinking"), delta(0, "thinking_delta", thinking="Hm.")]
    body = sse(START, *thinking, start(1), text(1, "a"))
    partial = FakeTime(Answer([body]), max_retries=0).error().partial
    assert partial.to_param()["content"] == blocks("a")
