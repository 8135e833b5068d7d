import time

import pytest
from support.shells import eventually, in_thread
from support.wire import ASK, START, STOP, STORY, reason, sse, start, text

import rillet
from rillet.testing import Cut, ErrorEvent, Raw, Reply, Stall, ToolCall


def read_with_a_pause(stream, pieces):
    """The reader pauses itself after its first piece."""

    def read():
        with stream:
            for piece in stream.text_stream:
                pieces.append(piece)
                if len(pieces) == 1:
                    stream.pause()

    reading = in_thread(read)
    eventually(lambda: stream.paused)
    return reading


@pytest.mark.parametrize("faults", [[], [Cut(after="grey")]], ids=["ended", "recovered"])
def test_all_arrives_after_resume(server, connect, faults):
    server.add(*faults, Reply(STORY, delay=0.002))
    stream, pieces = connect().messages.stream(**ASK), []
    reading = read_with_a_pause(stream, pieces)
    eventually(lambda: len(server.requests) == 1 + len(faults))
    time.sleep(0.1)
    assert pieces == [stream.snapshot.text] == [STORY[:8]]
    stream.resume()
    reading.result(20)
    assert "".join(pieces) == STORY


def test_a_failure_during_a_pause_comes_after_the_text(server, connect):
    server.add(ErrorEvent("billing_error", after="mills"), Reply(STORY, delta_size=1))
    stream, pieces = connect().messages.stream(**ASK), []
    reading = read_with_a_pause(stream, pieces)
    time.sleep(0.1)
    assert not reading.done()
    stream.resume()
    error = reading.exception(20)
    assert isinstance(error, rillet.PaymentRequiredError)
    assert "".join(pieces) == error.partial.text == STORY[: STORY.index("mills") + 5]


def test_a_pause_from_elsewhere_holds_a_read_that_was_waiting(server, connect):
    gate, pieces = [], []

    def body():
        yield sse(START, start(0), text(0, "a"))
        eventually(lambda: gate)
        yield sse(text(0, "b"), reason(), STOP)

    server.add(Raw(body()))
    with connect().messages.stream(**ASK) as stream:
        reading = in_thread(lambda: pieces.extend(stream.text_stream))
        eventually(lambda: pieces)
        stream.pause()
        gate.append("open")
        time.sleep(0.1)
        assert pieces == ["a"]
        stream.resume()
        reading.result(20)
    assert pieces == ["a", "b"]


def test_a_reader_pauses_and_resumes_by_itself(server, connect):
    server.add(Cut(after="grey"), Reply(STORY, delay=0.001))
    pieces = []
    with connect().messages.stream(**ASK) as stream:
        for piece in stream.text_stream:
            stream.pause()
            pieces.append(piece)
            time.sleep(0.001 * (len(pieces) % 3))
            stream.resume()
    assert "".join(pieces) == STORY


def test_close_ends_a_pause(server, connect):
    server.add(Stall(), Reply(STORY))
    stream = connect().messages.stream(**ASK)
    reading = read_with_a_pause(stream, [])
    stream.close()
    assert isinstance(reading.exception(20), rillet.StreamClosedError)
    eventually(lambda: not server.open_connections)


def test_no_tool_runs_during_a_pause(server, connect):
    ran = []
    server.add(Reply("First", ToolCall("note")), Reply("Done"))
    tool = rillet.Tool(lambda: ran.append(1), name="note")
    run = connect().messages.run_tools(**ASK, tools=[tool])
    reading = read_with_a_pause(run, [])
    time.sleep(0.1)
    assert not ran
    run.resume()
    reading.result(20)
    assert ran == [1]


@pytest.mark.parametrize("paused", [True, False], ids=["paused", "asleep"])
def test_a_fast_server_is_made_to_wait_and_nothing_is_lost(server, connect, paused):
    piece, count, sent = "x" * 100_000, 800, []

    def body():
        yield sse(START, start(0))
        for number in range(count):
            sent.append(number)
            yield sse(text(0, piece))
        yield sse(reason(), STOP)

    def has_stopped():
        before = len(sent)
        time.sleep(0.2)
        return before == len(sent)

    server.add(Raw(body()))
    with connect().messages.stream(**ASK) as stream:
        if paused:
            stream.pause()
        eventually(has_stopped)
        assert len(sent) < count / 2  # our buffer and the kernel's
        stream.resume()
        assert sum(map(len, stream.text_stream)) == len(piece) * count
