"""What each reader waits with, and what it gets when the answer has to change."""

import pytest
from support.shells import eventually, in_thread
from support.wire import (
    ASK,
    CITATION,
    START,
    STOP,
    STORY,
    call,
    delta,
    fragment,
    of_type,
    reason,
    sse,
    start,
    stop,
    text,
)

import rillet
from rillet.testing import Cut, Raw, Reply, Stall, Status, Thinking, ToolCall

CALLS = [ToolCall("Write", {"path": "first"}), ToolCall("Read", {"path": "second"})]
TURN = [Thinking("Let me think."), STORY, *CALLS]
REWORDED = Reply(Thinking("Hm."), "Another way.", CALLS[1])


def accumulate(events):
    """As frameworks do. Insists that the stream only ever appends."""
    blocks, is_open = [], False
    for event in events:
        assert event.type != "rewind"
        if event.type == "content_block_start":
            assert (event.index, is_open) == (len(blocks), False)
            blocks.append("")
            is_open = True
        elif event.type in ("content_block_delta", "content_block_stop"):
            assert (event.index, is_open) == (len(blocks) - 1, True)
            is_open = event.type == "content_block_delta"
            fields = event.to_dict().get("delta", {})
            blocks[-1] += "".join(
                fields.get(key, "") for key in ("text", "thinking", "partial_json")
            )
    assert not is_open
    return blocks


def until_it_fails(items):
    got = []
    with pytest.raises(rillet.Error) as caught:
        got.extend(items)
    return got, caught.value


@pytest.mark.parametrize("after", ["hills", "first", "second"])
def test_a_loop_is_told_of_each_finished_call_once(server, connect, after):
    server.add(Cut(after=after), Reply(*TURN))
    with connect().messages.stream(**ASK) as stream:
        finished = [event.content_block for event in of_type(stream, "content_block_stop")]
        assert finished == stream.get_final_message().content
    assert [block.type for block in finished] == ["thinking", "text", "tool_use", "tool_use"]


@pytest.mark.parametrize(("hold", "stops"), [("auto", 2), ("nothing", 3), ("all", 0)])
def test_a_failed_turn_finishes_no_call_yet_carries_all_that_arrived(server, hold, stops):
    server.add(Cut(after="seco"), Status(401), Reply(*TURN))
    events, error = until_it_fails(server.client(hold=hold).messages.stream(**ASK))
    assert len(of_type(events, "content_block_stop")) == stops
    assert error.partial.text == STORY
    assert [made.status for made in error.partial.tool_calls] == ["complete", "truncated"]


@pytest.mark.parametrize("after", ["hills", "first", "second"])
def test_the_raw_stream_only_appends(server, connect, after):
    server.add(Cut(after=after), Reply(*TURN, on_restart=REWORDED))
    blocks = accumulate(connect().messages.create(**ASK, stream=True))
    assert blocks == ["Let me think.", STORY, '{"path": "first"}', '{"path": "second"}']


def test_a_restart_before_any_text_leaves_no_trace_in_the_raw_stream(server):
    server.add(Cut(after="think"), Reply(*TURN, on_restart=REWORDED))
    events = list(server.client().messages.create(**ASK, stream=True))
    assert accumulate(events) == ["Hm.", "Another way.", '{"path": "second"}']
    assert [event.message.id for event in of_type(events, "message_start")] == ["msg_fake_2"]


@pytest.mark.parametrize(("hold", "started"), [("auto", 2), ("nothing", 4), ("all", 0)])
def test_what_the_raw_stream_waits_with(server, hold, started):
    server.add(Cut(after="seco"), Status(401), Reply(*TURN))
    events, _ = until_it_fails(server.client(hold=hold).messages.create(**ASK, stream=True))
    assert len(of_type(events, "content_block_start")) == started


def test_the_raw_stream_raises_if_its_text_is_taken_back(server):
    server.add(Cut(after="hills"), Reply(*TURN, on_restart=REWORDED))
    stream = server.client(recovery="restart").messages.create(**ASK, stream=True)
    _, error = until_it_fails(stream)
    assert (type(error), error.partial.text) == (rillet.RewindError, STORY[:24])
    assert [block.type for block in stream.get_final_message().content] == [
        "thinking",
        "text",
        "tool_use",
    ]
    assert stream.snapshot.text == "Another way."


@pytest.mark.parametrize("hold", ["auto", "all", "nothing"])
def test_the_raw_stream_goes_on_after_a_restart_that_repeats_its_text(server, connect, hold):
    server.add(Cut(after="hills"), Reply(*TURN))
    stream = connect(recovery="restart", hold=hold).messages.create(**ASK, stream=True)
    assert accumulate(stream) == ["Let me think.", STORY, '{"path": "first"}', '{"path": "second"}']
    assert [request.body["messages"] for request in server.requests] == [ASK["messages"]] * 2


@pytest.mark.parametrize("cited", [0, 1], ids=["the first answer", "the second"])
def test_the_raw_stream_neither_loses_nor_keeps_a_citation_at_a_restart(server, cited):
    first, second = (
        [START, start(0, citations=[CITATION] if number == cited else None), text(0, "One")]
        for number in range(2)
    )
    server.add(Raw(sse(*first), ending="drop"), Raw(sse(*second, stop(0), reason(), STOP)))
    stream = server.client(recovery="restart").messages.create(**ASK, stream=True)
    assert isinstance(until_it_fails(stream)[1], rillet.RewindError)
    assert bool(stream.get_final_message().content[0].citations) == bool(cited)


def test_a_restart_leaves_no_empty_block_in_the_raw_stream(server):
    begun = [START, start(0), text(0, "One"), stop(0), start(1)]
    server.add(Raw(sse(*begun), ending="drop"), Reply("One", "Two"))
    stream = server.client(recovery="restart", hold="nothing").messages.create(**ASK, stream=True)
    events, error = until_it_fails(stream)
    assert isinstance(error, rillet.RewindError)
    assert [event.index for event in of_type(events, "content_block_stop")] == [0]
    assert stream.get_final_text() == "OneTwo"


def test_the_raw_stream_puts_a_gateways_blocks_in_order(server):
    tangled = [start(0), text(0, "One"), call(1), fragment(1, "{"), stop(0), text(0, " two")]
    server.add(Raw(sse(START, *tangled, fragment(1, "}"), stop(1), reason("tool_use"), STOP)))
    assert accumulate(server.client().messages.create(**ASK, stream=True)) == ["One two", "{}"]


def test_the_raw_stream_does_not_lose_a_delta_for_a_block_that_it_has_ended(server):
    late = [start(0), text(0, "One"), stop(0), start(1), text(1, "Two"), text(0, "!"), stop(1)]
    server.add(Raw(sse(START, *late, reason(), STOP)))
    stream = server.client().messages.create(**ASK, stream=True)
    assert isinstance(until_it_fails(stream)[1], rillet.RewindError)
    assert stream.get_final_text() == "One!Two"


READERS = {
    "text": lambda messages: "".join(messages.stream(**ASK).text_stream),
    "loop": lambda messages: "".join(e.text for e in of_type(messages.stream(**ASK), "text")),
    "raw": lambda messages: accumulate(messages.create(**ASK, stream=True))[1],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_with_hold_all_no_reader_meets_a_rewind(server, read):
    server.add(Cut(after="hills"), Reply(*TURN, on_restart=REWORDED))
    assert read(server.client(hold="all", recovery="restart").messages) == "Another way."


def test_events_wait_with_nothing_whatever_hold_says(server):
    server.add(Cut(after="hills"), Reply(*TURN, on_restart=REWORDED))
    stream = server.client(hold="all", recovery="restart").messages.stream(**ASK)
    assert [event.index for event in of_type(stream.events(), "rewind")] == [0]


def test_a_reader_that_turns_to_another_view_loses_nothing(server):
    server.add(Reply(Thinking("Hm."), "One.", CALLS[0], "Two."))
    stream = server.client().messages.create(**ASK, stream=True)
    assert next(stream).type == "message_start"
    assert "".join(stream.text_stream) == "One.Two."


WITHDRAWN = [start(0), text(0, "Half"), stop(0, incomplete=True)]


def test_a_block_that_the_server_withdraws_is_no_error(server):
    fallback = [start(0, "fallback", to={"model": "n"}), stop(0), start(1), text(1, "New"), stop(1)]
    server.add(*[Raw(sse(START, *WITHDRAWN, *fallback, reason(), STOP))] * 2)
    stream = server.client().messages.stream(**ASK)
    assert [event.text for event in of_type(stream, "text")] == ["Half", "New"]
    raw = server.client().messages.create(**ASK, stream=True)
    stops = [(e.index, e.get("incomplete")) for e in of_type(raw, "content_block_stop")]
    assert stops == [(0, True), (0, None), (1, None)]
    assert raw.snapshot.text == stream.get_final_text() == "New"


@pytest.mark.parametrize(("hold", "shown"), [("auto", " more"), ("all", "Half more")])
def test_replayed_text_is_shown_if_it_was_held_the_first_time(server, hold, shown):
    again = delta(0, "text_delta", text="Half") | {"replayed": True}
    server.add(Raw(sse(START, start(0), again, text(0, " more"), stop(0), reason(), STOP)))
    assert "".join(server.client(hold=hold).messages.stream(**ASK).text_stream) == shown


def test_a_reader_handed_to_another_thread_is_told_of_a_close(server, connect):
    server.add(Stall(after="hills"), Reply(STORY))
    pieces = []
    with connect().messages.stream(**ASK) as stream:
        reader = iter(stream.text_stream)
        pieces.append(next(reader))
        reading = in_thread(lambda: pieces.extend(reader))
        eventually(lambda: len(pieces) == 3)
    assert reading.exception(20).partial.text == "".join(pieces)
    assert isinstance(reading.exception(), rillet.StreamClosedError)


@pytest.mark.parametrize("first_is_waiting", [True, False])
def test_a_second_reader_is_refused_and_the_first_gets_everything(
    server, connect, first_is_waiting
):
    gate, pieces = [], []

    def body():
        yield sse(START, start(0), text(0, "a"))
        eventually(lambda: gate)
        yield sse(text(0, "b"), reason(), STOP)

    def read():
        for piece in stream.text_stream:
            pieces.append(piece)
            eventually(lambda: gate or first_is_waiting)

    server.add(Raw(body()))
    with connect().messages.stream(**ASK) as stream:
        reading = in_thread(read)
        eventually(lambda: pieces)
        with pytest.raises(rillet.UsageError, match="Another thread or task"):
            list(stream.text_stream)
        gate.append("open")
        reading.result(20)
    assert pieces == ["a", "b"]


def test_another_thread_may_go_on_after_a_loop_has_been_left(server, connect):
    server.add(Reply(STORY))
    with connect().messages.stream(**ASK) as stream:
        for _ in stream.text_stream:
            break
        assert in_thread(stream.get_final_text).result(20) == STORY


def test_a_loop_that_comes_back_after_another_thread_took_the_rest_is_told(server):
    server.add(Reply(STORY))
    with server.client().messages.stream(**ASK) as stream:
        pieces = stream.text_stream
        next(pieces)
        in_thread(stream.until_done).result(20)
        with pytest.raises(rillet.UsageError, match="Another thread or task"):
            next(pieces)


def test_a_loop_is_not_handed_a_call_that_max_tokens_cut(server):
    server.add(Reply(*CALLS, stop_reason="max_tokens"))
    stops = of_type(server.client().messages.stream(**ASK), "content_block_stop")
    assert [event.content_block.status for event in stops] == ["complete", "truncated"]
