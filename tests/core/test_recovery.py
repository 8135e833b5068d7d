import pytest
from support.shells import quick_retry
from support.wire import (
    ASK,
    START,
    STOP,
    STORY,
    call,
    folded_text,
    fragment,
    of_type,
    reason,
    sse,
    start,
    stop,
    text,
)

import rillet
from rillet._core.join import anchor_of
from rillet.testing import Cut, ErrorEvent, Raw, Reply, Stall, Status, Thinking, ToolCall

KEPT, REST = STORY[:90], STORY[90:]
ANCHOR = anchor_of(KEPT)
CUT_STORY = Raw(sse(START, start(0), text(0, KEPT)), ending="drop")


def verbatim(*content, **fields):
    """A model that says just this, whatever it is asked."""
    events = [START]
    for index, piece in enumerate(content):
        events += [start(index), text(index, piece), stop(index)]
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn", **fields}}
    return Raw(sse(*events, ending, {"type": "message_stop"}))


def turns_sent(server):
    return [len(request.body["messages"]) for request in server.requests]


@pytest.mark.parametrize(("recovery", "turns"), [("continue", 3), ("prefill", 2), ("restart", 1)])
@pytest.mark.parametrize("fault", [Cut(), Cut(clean=True), ErrorEvent()], ids=repr)
def test_text_arrives_once(server, connect, recovery, turns, fault):
    server.add(fault, Reply(STORY))
    with connect(recovery=recovery).messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == stream.get_final_text() == STORY
    assert turns_sent(server) == [1, turns]


def test_an_sdk_loop_sees_one_answer_across_many_cuts(server, connect):
    words = ["hills", "counties", "grey", "mills", "sea", "thought"]
    server.add(*[Cut(after=word) for word in words], Reply(STORY, delta_size=3))
    with connect().messages.stream(**ASK) as stream:
        events = list(stream)
    assert "".join(event.text for event in of_type(events, "text")) == STORY
    assert of_type(events, "text")[-1].snapshot == STORY
    assert [len(of_type(events, kind)) for kind in ("message_start", "retry")] == [1, 6]


def test_usage_is_kept_for_each_request(server):
    server.add(CUT_STORY, Reply(STORY, usage={"input_tokens": 50, "output_tokens": 20}))
    message = server.client().messages.stream(**ASK).get_final_message()
    attempts = [(attempt.request_id, attempt.outcome) for attempt in message.attempts]
    assert attempts == [("req_fake_1", "dropped"), ("req_fake_2", "complete")]
    assert (message.usage.input_tokens, message.total_usage.input_tokens) == (50, 57)


def test_a_cut_call_is_rewound_and_thinking_is_kept(server, connect):
    server.add(Cut(after='"/po'), Reply(Thinking("Hm"), STORY, ToolCall("Read", {"p": "/pom.xml"})))
    with connect().messages.stream(**ASK) as stream:
        assert [event.index for event in of_type(stream.events(), "rewind")] == [2]
        thinking, said, made = stream.get_final_message().content
    assert (thinking.thinking, said.text, made.input) == ("Hm", STORY, {"p": "/pom.xml"})


@pytest.mark.parametrize("reply", [ANCHOR + REST, STORY])
def test_where_the_anchor_counts(server, reply):
    server.add(CUT_STORY, verbatim(reply))
    assert "".join(server.client().messages.stream(**ASK).text_stream) == STORY
    assert ANCHOR in server.requests[1].body["messages"][-1]["content"]


def test_a_refused_request_to_go_on_means_a_restart(server):
    server.add(CUT_STORY, Status(400), Reply(STORY))
    assert "".join(server.client().messages.stream(**ASK).text_stream) == STORY
    assert turns_sent(server) == [1, 3, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "any"}},
        {"output_config": {"format": {"type": "json_schema"}}},
        {"messages": [*ASK["messages"], {"role": "assistant", "content": "Once"}]},
    ],
)
def test_a_request_that_binds_the_reply_is_sent_again_unchanged(server, fields):
    server.add(CUT_STORY, Reply(STORY))
    assert server.client().messages.stream(**ASK | fields).get_final_text() == STORY
    assert server.requests[0].body == server.requests[1].body


def test_a_refusal_of_the_continuation_is_final(server):
    server.add(CUT_STORY, verbatim(stop_reason="refusal"))
    assert server.client().messages.stream(**ASK).get_final_message().stop_reason == "refusal"


def test_a_refused_prefill_falls_back_to_the_anchor(server):
    server.add(CUT_STORY, Status(400, "No prefill"), Reply(STORY))
    assert server.client(recovery="prefill").messages.stream(**ASK).get_final_text() == STORY
    assert turns_sent(server) == [1, 2, 3]


@pytest.mark.parametrize("view", [iter, lambda stream: stream.text_stream], ids=["events", "text"])
def test_a_view_without_rewinds_raises_rather_than_show_another_answer(server, connect, view):
    server.add(CUT_STORY, Reply("Something else"))
    with connect(recovery="restart").messages.stream(**ASK) as stream:
        with pytest.raises(rillet.RewindError) as caught:
            list(view(stream))
        assert caught.value.partial.text == KEPT
        assert stream.get_final_text() == "Something else"


def test_an_error_after_a_rewind_error_carries_the_new_answer(server):
    new_start = Raw(sse(START, start(0), text(0, "Something else")), ending="drop")
    server.add(CUT_STORY, new_start, Status(401))
    with server.client(recovery="restart").messages.stream(**ASK) as stream:
        with pytest.raises(rillet.RewindError):
            list(stream.text_stream)
        with pytest.raises(rillet.AuthenticationError) as caught:
            list(stream.events())
    assert caught.value.partial.text == "Something else"


def test_events_fold_to_the_new_answer_after_a_restart(server, connect):
    server.add(CUT_STORY, Reply("Something else"))
    with connect(recovery="restart").messages.stream(**ASK) as stream:
        assert folded_text(stream.events()) == "Something else"


def test_off_retries_only_until_content_has_come(server, connect):
    server.add(Cut(at=10), CUT_STORY, Reply(STORY))
    with pytest.raises(rillet.APIConnectionError, match='"off"') as caught:
        connect(recovery="off").messages.stream(**ASK).until_done()
    assert (caught.value.partial.text, len(server.requests)) == (KEPT, 2)


def test_an_answer_that_cannot_be_mended_carries_what_arrived(server, connect):
    server.add(CUT_STORY, *[Status(529)] * 3)
    with pytest.raises(rillet.OverloadedError) as caught:
        connect().messages.stream(**ASK).until_done()
    assert (caught.value.partial.text, caught.value.request_id) == (KEPT, "req_fake_4")


def test_a_server_tool_with_effects_is_rerun_only_on_request(server):
    ran = Raw(sse(START, call(0, "s", "deploy", "mcp_tool_use"), fragment(0, "{}"), stop(0)))
    server.add(ran, ran, Reply("Done"))
    with pytest.raises(rillet.APIConnectionError, match="rerun_server_tools"):
        server.client().messages.stream(**ASK).until_done()
    client = server.client(retry=quick_retry(rerun_server_tools=True))
    assert client.messages.stream(**ASK).get_final_text() == "Done"


@pytest.mark.parametrize(
    ("stall", "limit"),
    [
        (Stall(before_headers=True), "read"),
        (Stall(), "read"),
        (Stall(ping_every=0.02), "progress"),
        (Stall(), "progress"),
        (Stall(before_headers=True), "total"),
        (Stall(ping_every=0.02), "total"),
    ],
    ids=repr,
)
def test_a_stall_on_a_real_socket_meets_its_limit(server, connect, stall, limit):
    server.add(stall, Reply(STORY))
    client = connect(max_retries=0, timeouts=rillet.Timeouts(**{limit: 0.15}))
    with pytest.raises(rillet.APITimeoutError, match=f"the {limit} timeout"):
        client.messages.stream(**ASK).until_done()


def test_a_rewind_inside_a_continuation_is_renumbered(server):
    thought = [start(0, "thinking"), stop(0)]
    joined = [start(1), text(1, ANCHOR + REST), stop(1)]
    withdrawn = [call(2), fragment(2, "{"), stop(2, incomplete=True)]
    after = [start(2), text(2, " The end."), stop(2), reason(), STOP]
    server.add(CUT_STORY, Raw(sse(START, *thought, *joined, *withdrawn, *after)))
    with server.client().messages.stream(**ASK) as stream:
        events = list(stream.events())
    assert [event.index for event in of_type(events, "rewind")] == [1]
    assert [block.text for block in stream.get_final_message().content] == [STORY, " The end."]
    assert folded_text(events) == STORY + " The end."


def test_a_continuation_that_takes_back_its_own_text_is_doubted(server):
    withdrawn = [START, start(0), text(0, ANCHOR), stop(0, incomplete=True), reason(), STOP]
    server.add(CUT_STORY, Raw(sse(*withdrawn)), Reply(STORY))
    message = server.client().messages.stream(**ASK).get_final_message()
    assert message.text == STORY
    assert [attempt.outcome for attempt in message.attempts] == [
        "dropped",
        "continuation_rejected",
        "complete",
    ]
