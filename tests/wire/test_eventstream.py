"""Bedrock's binary frames: split, damaged, oversized and recorded."""

import io
import json
from itertools import accumulate

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st
from support.fake_time import Answer, FakeTime
from support.platforms import CHUNK, EVENT_STREAM, binary, chunk, exception, frame, header, prelude
from support.wire import ASK, START, STORY, saying, sse

import rillet
from rillet._wire.errors import IncompleteResponse, ResponseError
from rillet._wire.eventstream import EventStreamTranslator
from rillet._wire.sse import SSEDecoder
from rillet.testing import Raw, replay

EVENTS = saying("Grüße, ", "🙂")
FRAMES = list(map(chunk, EVENTS))
BODY = b"".join(FRAMES)
BEDROCK = rillet.Bedrock(aws_region="r", api_key="dummy-key")


def read(*chunks):
    """The events, and the error that ended them if one did."""
    translator, decoder, events = EventStreamTranslator(), SSEDecoder(), []
    try:
        for piece in chunks:
            for translated in translator.feed(piece):
                events += [json.loads(data) for _, data in decoder.feed(translated)]
    except ResponseError as error:
        return events, error
    return events, None


def whole_frames_in(size):
    return sum(end <= size for end in accumulate(map(len, FRAMES)))


def final_message(client, **options):
    with client.messages.stream(**ASK, **options) as stream:
        return stream.get_final_message()


def test_botocore_reads_the_frames_that_these_tests_write():
    buffer = EventStreamBuffer()
    buffer.add_data(BODY)
    assert [message.headers for message in buffer] == [CHUNK] * len(EVENTS)


def test_a_split_anywhere_changes_nothing_and_half_a_frame_is_never_given():
    assert read(*(bytes([byte]) for byte in BODY)) == (EVENTS, None)
    for at in range(len(BODY)):
        assert read(BODY[:at], BODY[at:]) == (EVENTS, None)
        assert read(BODY[:at]) == (EVENTS[: whole_frames_in(at)], None)


def test_any_damaged_byte_is_a_cut_after_the_frames_before_it():
    for at in range(len(BODY)):
        events, error = read(BODY[:at] + bytes([BODY[at] ^ 0x40]) + BODY[at + 1 :])
        assert (events, type(error)) == (EVENTS[: whole_frames_in(at)], IncompleteResponse)


def test_other_header_types_other_events_and_line_breaks_are_passed_over():
    sizes = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
    others = b"".join(b"\x01x" + bytes([kind]) + b"\xff" * size for kind, size in sizes.items())
    headers = others + b"\x01y\x06\x00\x02\xff\xfe" + header(":event-type", "chunk")
    unknown = frame(CHUNK | {":event-type": "metadata"}, b"?")
    assert read(unknown, chunk(START, headers, indent=1)) == ([START], None)


@pytest.mark.parametrize(
    "bad",
    [
        prelude(0, 0),
        prelude(20, 8),
        frame(b"\x01x\x63", b"{}"),
        frame(b"\x01x\x07\x00\x09ab", b"{}"),
        frame(b"\x09x", b"{}"),
        frame(CHUNK, b'{"bytes": "*"}'),
        frame(CHUNK, b"\xff"),
    ],
)
def test_a_malformed_frame_is_a_cut(bad):
    events, error = read(FRAMES[0] + bad + FRAMES[1])
    assert (events, type(error)) == ([START], IncompleteResponse)


@given(st.binary(max_size=40), st.binary(max_size=40))
def test_any_frame_gives_events_or_an_error_of_ours(headers, payload):
    for known in (b"", header(":message-type", "exception"), header(":event-type", "chunk")):
        events, _ = read(frame(known + headers, payload), frame(known, payload))
        assert all(event["type"] == "error" for event in events)


@pytest.mark.parametrize("absurd", [prelude(2**32 - 1, 75), prelude(1 << 20, 1 << 19)])
@pytest.mark.parametrize("headers", [EVENT_STREAM, {}])
def test_an_absurd_length_is_refused_without_waiting_for_more(absurd, headers):
    time = FakeTime(Answer([absurd, 1000], headers=headers), platform=BEDROCK)
    with pytest.raises(rillet.ResponseTooLargeError):
        time.run()
    assert (time.now, len(time.sent_at)) == (0, 1)


@pytest.mark.parametrize("damage", [FRAMES[3][:50], FRAMES[3][:-1] + b"?" + b"".join(FRAMES[4:])])
def test_a_damaged_stream_fails_with_what_arrived(server, damage):
    server.add(binary(*FRAMES[:3], damage))
    with pytest.raises(rillet.APIConnectionError, match="was cut") as caught:
        final_message(server.client(platform=BEDROCK, max_retries=0))
    assert caught.value.partial.text == "Grüße, "


def test_a_saved_binary_body_replays():
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/vnd.amazon.eventstream\r\n\r\n"
    for saved in (BODY, head + BODY):
        assert [stream.get_final_message().text for stream in replay(saved)] == ["Grüße, 🙂"]
    for damaged in (b"".join(FRAMES[:3]) + b"?" * 50, b"\0" * 50):
        with pytest.raises(rillet.APIConnectionError, match="was cut"):
            [stream.get_final_message() for stream in replay(damaged)]


def test_a_gateways_own_stream_or_page_is_read_as_such(server):
    server.add(Raw(sse(*EVENTS)), Raw(b"<html>Log in</html>"))
    client = server.client(platform=BEDROCK)
    assert final_message(client).text == "Grüße, 🙂"
    with pytest.raises(rillet.APIResponseValidationError, match="Log in"):
        final_message(client)


@pytest.mark.parametrize(
    "fault", [b"", FRAMES[3][:50], b"?" * 50, exception("throttlingException", message="Wait")]
)
def test_a_recording_replays_to_the_same_answer(server, fault):
    server.add(binary(*saying(STORY[:60])[:3], fault), binary(*saying(STORY)))
    recording = io.BytesIO()
    live = final_message(server.client(platform=BEDROCK), recorder=rillet.Recorder(recording))
    [played] = [stream.get_final_message() for stream in replay(recording.getvalue())]
    assert live.text == played.text == STORY
    assert [a.outcome for a in live.attempts] == [a.outcome for a in played.attempts]
