"""Each client call reaches the reader once, under an id of its own, and is never taken back."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_time import Answer, FakeTime
from support.wire import START, STOP, call, fragment, of_type, reason, sse, start, stop, text

import rillet

A, B = '{"path": "a", "at": {"line": 1}}', '{"path": "b"}'
READ_A, READ_B = ("Read", {"path": "a", "at": {"line": 1}}), ("Read", {"path": "b"})


def whole(index, raw, **names):
    pieces = [fragment(index, raw[at : at + 3]) for at in range(0, len(raw), 3)]
    return [call(index, **names), *pieces, stop(index)]


def in_start(index, value):
    return [start(index, "tool_use", id="toolu_1", name="Read", input=value), stop(index)]


def read(*events, stop_reason="tool_use"):
    shell = FakeTime(Answer([sse(START, *events, reason(stop_reason), STOP)]))
    return shell.run(), shell.events


SHAPES = {
    "twice": ([*whole(0, A), *whole(1, A)], [READ_A]),
    "twice under one index": ([*whole(0, A), *whole(0, A)], [READ_A]),
    "twice, spelled differently": (
        [*whole(0, A), *whole(1, '{"at":{"line":1},"path":"a"}')],
        [READ_A],
    ),
    "twice without input": ([*whole(0, ""), *whole(1, "{}")], [("Read", {})]),
    "again, whole in its start": ([*whole(0, A), *in_start(1, READ_A[1])], [READ_A]),
    "the whole message twice": ([*whole(0, A), START, *whole(0, A)], [READ_A]),
    "two calls, each twice": (
        [*whole(0, A), *whole(1, B, id="u"), *whole(2, A), *whole(3, B, id="u")],
        [READ_A, READ_B],
    ),
    "one input under two ids": ([*whole(0, A), *whole(1, A, id="u")], [READ_A, READ_A]),
    "one id": ([*whole(0, A), *whole(1, B), *whole(2, B)], [READ_A, READ_B]),
    "one id and one index": ([*whole(0, A), *whole(0, B)], [READ_A, READ_B]),
    "one id, in the starts": ([*in_start(0, READ_A[1]), *in_start(0, READ_B[1])], [READ_A, READ_B]),
    "one id, two names": ([*whole(0, B), *whole(1, B, name="Stat")], [READ_B, ("Stat", READ_B[1])]),
    "one id, interleaved": (
        [call(0), call(1), fragment(1, B), fragment(0, A[:5]), stop(1), fragment(0, A[5:])],
        [READ_A, READ_B],
    ),
    "no ids": ([*whole(0, B, id=""), *whole(1, B, id=None), *whole(2, B, id=7)], [READ_B] * 3),
    "no ids and one index": ([*whole(0, A, id=""), *whole(0, B, id="")], [READ_A, READ_B]),
    "a start before each fragment": (
        [event for piece in A for event in (call(0), fragment(0, piece))],
        [READ_A],
    ),
    "a new index for each fragment": (
        [event for at, piece in enumerate(A) for event in (call(at), fragment(at, piece))],
        [READ_A],
    ),
    "a start without the name": (
        [call(0), fragment(0, A[:-1]), call(0, name=""), fragment(0, "}")],
        [READ_A],
    ),
    "a start again, after the input": ([call(0), fragment(0, A), call(0), stop(0)], [READ_A]),
    "the input in a second start": ([call(0), *in_start(0, READ_B[1])], [READ_B]),
    "a repeat that is withdrawn": (
        [*whole(0, A), call(1), fragment(1, B), stop(1, incomplete=True), *whole(1, B, id="u")],
        [READ_A, READ_B],
    ),
}


@pytest.mark.parametrize(("sent", "meant"), SHAPES.values(), ids=SHAPES)
def test_each_call_is_delivered_once(sent, meant):
    message, events = read(*sent)
    assert [(made.name, made.input) for made in message.content] == meant
    ids = [made.id for made in message.content]
    assert len(set(ids)) == len(ids)
    assert all(isinstance(id, str) and id for id in ids)
    assert [event.content_block.id for event in of_type(events, "content_block_start")] == ids
    assert not of_type(events, "rewind")
    for index in range(len(ids)):
        own = [event.type for event in events if getattr(event, "index", None) == index]
        assert own.index("content_block_stop") == len(own) - 1


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("xy"), st.sampled_from("MN"), st.sampled_from([A, B]))))
def test_calls_are_distinct_by_id_name_and_input_and_keep_their_order(calls):
    sent = [
        event
        for index, (id, name, raw) in enumerate(calls)
        for event in whole(index, raw, id=id, name=name)
    ]
    message, _ = read(*sent, start(len(calls)), text(len(calls), "End."), stop_reason="end_turn")
    made = message.tool_calls
    assert [(c.name, c.raw_input) for c in made] == [c[1:] for c in dict.fromkeys(calls)]
    assert (len({c.id for c in made}), message.content[-1].text) == (len(made), "End.")


def test_a_second_message_forgets_the_calls_of_the_first():
    other = START | {"message": START["message"] | {"id": "msg_2"}}
    message, _ = read(*whole(0, A), *whole(1, B), other, *whole(0, A))
    assert [(made.id, made.input) for made in message.content] == [("toolu_1", READ_A[1])]


def test_an_invented_id_is_new_in_every_turn():
    assert len({read(*whole(0, A, id=""))[0].content[0].id for _ in range(3)}) == 3


@pytest.mark.parametrize("name", ["", None])
def test_a_call_without_a_name_is_a_cut(name):
    body = sse(START, *whole(0, A, name=name), reason("tool_use"), STOP)
    error = FakeTime(Answer([body]), max_retries=0).error()
    assert isinstance(error, rillet.APIConnectionError)
    assert "has no name" in str(error)
    assert not error.partial.content


@pytest.mark.parametrize("stop_reason", ["max_tokens", "model_context_window_exceeded"])
@pytest.mark.parametrize("last", [whole(1, B), in_start(1, READ_B[1]), [*whole(1, B), start(2)]])
def test_the_last_call_of_a_truncated_turn_is_truncated_though_it_parses(stop_reason, last):
    message, _ = read(*whole(0, A, id="u"), *last, stop_reason=stop_reason)
    first, second = message.tool_calls
    assert (first.status, second.status) == ("complete", "truncated")
    assert (second.input, second.repaired_input) == (None, READ_B[1])


def test_input_that_came_whole_in_the_start_is_judged_like_streamed_input():
    for sent in (whole(0, B), in_start(0, READ_B[1])):
        assert read(*sent, stop_reason="sunset")[0].tool_calls[0].input == READ_B[1]
