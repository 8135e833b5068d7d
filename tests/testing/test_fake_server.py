import io

import pytest
from support.wire import ASK, STORY, of_type, saying, sse

import rillet
from rillet.testing import Cut, Reply, Stall, Status, replay


def test_a_script_that_has_run_out_says_so(server):
    with pytest.raises(rillet.BadRequestError, match="no step left"):
        server.client().messages.create(**ASK)


def test_a_cut_falls_on_its_byte(server):
    server.add(Cut(at=333), Reply(STORY))
    recording = io.BytesIO()
    stream = server.client(max_retries=0).messages.stream(
        **ASK, recorder=rillet.Recorder(recording)
    )
    with pytest.raises(rillet.APIConnectionError):
        stream.until_done()
    assert len(recording.getvalue()) == 333


def test_a_stall_with_an_end_is_one_request(server):
    server.add(Stall(seconds=0.05, ping_every=0.01), Reply(STORY))
    assert server.client().messages.stream(**ASK).get_final_text() == STORY
    assert len(server.requests) == 1


def test_a_recording_replays_with_its_retries(server):
    server.add(Status(429), Cut(), Reply(STORY))
    recording = io.BytesIO()
    server.client().messages.stream(**ASK, recorder=rillet.Recorder(recording)).until_done()
    played = [
        (len(of_type(stream.events(), "retry")), stream.get_final_text())
        for stream in replay(recording.getvalue())
    ]
    assert played == [(2, STORY)]


def test_what_curl_saved_replays():
    saved = b"HTTP/2 200\r\ncontent-type: text/event-stream\r\n\r\n" + sse(*saying("Hi"))
    assert [stream.get_final_text() for stream in replay(saved)] == ["Hi"]
