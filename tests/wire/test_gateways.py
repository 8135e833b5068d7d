"""Streams that bend the protocol are read for what they mean."""

import json

import pytest
from support.fake_time import Answer, FakeTime
from support.wire import (
    ASK,
    PING,
    START,
    STOP,
    call,
    delta,
    folded_text,
    fragment,
    of_type,
    reason,
    saying,
    sse,
    start,
    stop,
    text,
)

import rillet
from rillet.testing import Raw

END = [reason(), STOP]
A, B = text(0, "a"), text(0, "b")
BARE_START = {"type": "message_start", "message": {"id": "x", "model": "m", "role": "assistant"}}
OTHER_START = {"type": "message_start", "message": START["message"] | {"id": "msg_2"}}
WHOLE = START["message"] | {"content": [{"type": "text", "text": "ab"}], "stop_reason": "end_turn"}

MEAN_AB = {
    "bare start": ([BARE_START, start(0), A, B, stop(0), *END], None),
    "markers": ([START, b"data:\n\n", PING, start(0), A, B, *END, b"data: [DONE]\n\n"], None),
    "wrong name": ([START, start(0), A, sse(B).replace(b"t: content", b"t: x"), *END], None),
    "text in the start": ([START, start(0, text="a"), B, stop(0), *END], None),
    "no index": ([START, start(0), text(None, "a"), text(None, "b"), *END], "no_index"),
    "index from 7": ([START, start(7), text(7, "a"), text(7, "b"), stop(7), *END], "index"),
    "late delta": ([START, start(0), A, stop(0), B, *END], "late_delta"),
    "no block start": ([START, A, B, *END], "no_block_start"),
    "no message start": ([start(0), A, B, stop(0), *END], "no_message_start"),
    "block twice": ([START, start(0), A, start(0), B, stop(0), *END], "repeated_block_start"),
    "message twice": ([START, start(0), A, START, B, stop(0), *END], "repeated_message_start"),
    "second message": ([START, start(0), B, OTHER_START, start(0), A, B, *END], "second_message"),
    "no message stop": ([START, start(0), A, B, stop(0), reason()], "no_message_stop"),
    "whole message": ([json.dumps(WHOLE).encode()], "not_a_stream"),
}


@pytest.mark.parametrize(("sent", "notice"), MEAN_AB.values(), ids=MEAN_AB)
def test_a_sloppy_stream_becomes_a_well_formed_one(server, connect, sent, notice):
    server.add(Raw(sse(*sent)))
    with connect().messages.stream(**ASK) as stream:
        events = list(stream.events())
        assert stream.get_final_message().text == folded_text(events) == "ab"
    assert [event.kind for event in of_type(events, "notice")] == [notice] * bool(notice)
    types = [event.type for event in events if event.type != "notice"]
    assert types[0] == "message_start"
    assert types[-2:] == ["message_delta", "message_stop"]
    assert types.count("content_block_stop") == 1


CUTS = {
    "no stop reason": [START, start(0), A, stop(0), STOP],
    "broken event": [START, start(0), A, b'data: {"type": "content_bl\n\n', B, *END],
    "gateway's error stop": saying("a", stop_reason="error"),
    "tool_use without a call": saying("a", stop_reason="tool_use"),
    "input without a call": [START, start(0), A, stop(0), fragment(1, "{}"), *END],
}


@pytest.mark.parametrize("sent", CUTS.values(), ids=CUTS)
def test_a_stream_that_lost_its_meaning_is_a_cut(sent):
    error = FakeTime(Answer([sse(*sent)]), max_retries=0).error()
    assert isinstance(error, rillet.APIConnectionError)
    assert error.partial.text == "a"


def message_of(*events):
    return FakeTime(Answer([sse(*events, ensure_ascii=True)])).run()


def test_a_surrogate_pair_split_between_deltas_is_joined():
    assert message_of(*saying("a\ud83d", "\ude00b", "\ud83d")).text == "a😀b\ufffd"


def test_an_unknown_stop_reason_is_passed_on():
    assert message_of(*saying("a", stop_reason="sunset")).stop_reason == "sunset"


def test_the_last_count_that_is_not_null_wins():
    later = reason(None, input_tokens=None, output_tokens=12)
    message = message_of(*saying("a")[:-1], later, STOP)
    assert (message.stop_reason, message.usage) == (
        "end_turn",
        {"input_tokens": 7, "output_tokens": 12},
    )


def test_interleaved_calls_keep_their_own_fragments():
    pieces = [fragment(0, '{"a"'), fragment(1, '{"b"'), fragment(0, ":1}"), fragment(1, ":2}")]
    message = message_of(START, call(0), call(1, "toolu_2"), *pieces, reason("tool_use"), STOP)
    assert [call.input for call in message.tool_calls] == [{"a": 1}, {"b": 2}]


def test_a_deltas_own_type_decides_where_it_goes():
    message = message_of(START, start(0), delta(0, "thinking_delta", thinking="Hm"), A, *END)
    assert (message.text, message.content[1].thinking) == ("a", "Hm")


@pytest.mark.parametrize(
    ("raw", "stop_reason", "status", "value", "repaired"),
    [
        ('{"a": "b', "max_tokens", "truncated", None, {"a": "b"}),
        ('{"a": b}', "tool_use", "invalid", None, None),
        ("", "tool_use", "complete", {}, None),
        ("", "max_tokens", "truncated", None, None),
    ],
)
def test_only_a_complete_call_has_input(raw, stop_reason, status, value, repaired):
    message = message_of(START, start(0), A, call(1), fragment(1, raw), reason(stop_reason), STOP)
    (made,) = message.tool_calls
    assert (made.status, made.input, made.repaired_input) == (status, value, repaired)
    assert (message.text, made.raw_input) == ("a", raw)
    assert message.to_dict()["content"][1]["input"] == value
    assert message.to_param()["content"][1]["input"] == {}


def test_a_block_closed_as_incomplete_is_rewound():
    withdrawn = [call(1), fragment(1, "{}"), stop(1, incomplete=True)]
    message = message_of(START, start(0), A, stop(0), *withdrawn, reason("max_tokens"), STOP)
    assert [block.type for block in message.content] == ["text"]


def test_a_login_page_is_an_error_that_shows_it(server, connect):
    server.add(Raw(b"<html>Sign in \x1b[2J</html>", headers={"content-type": "text/html"}))
    with pytest.raises(rillet.APIResponseValidationError) as caught:
        connect().messages.stream(**ASK).get_final_message()
    assert all(part in str(caught.value) for part in (server.url, "text/html", "<html>Sign in"))
    assert "\x1b" not in str(caught.value)
