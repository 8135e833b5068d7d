"""The rarer shapes that the decoder and the router have to read, or refuse."""

import json

import pytest
from support.fake_time import Answer, FakeTime
from support.wire import START, STOP, call, delta, of_type, reason, sse, start, stop, text

import rillet
from rillet._wire.sse import SSEDecoder, encode_frame

END = [reason(), STOP]
WHOLE = START["message"] | {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}
SIGNED = [delta(0, "thinking_delta", thinking="x"), delta(0, "signature_delta", signature="s")]
REDACTED = start(0, "redacted_thinking", data="d")


def data(value, name=None):
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(value)}\n\n").encode()


def raw_delta(value):
    return {"type": "content_block_delta", "index": 0, "delta": value}


def untyped(event):
    return {key: value for key, value in event.items() if key != "type"}


def shell(*events, **options):
    return FakeTime(Answer([sse(*events)]), **options)


READ_AS = {
    "types only in the event names": (
        [data(untyped(event), event["type"]) for event in (START, start(0), text(0, "a"), *END)],
        ["a"],
    ),
    "stops without fields": (
        [
            START,
            start(0),
            text(0, "a"),
            data({}, "content_block_stop"),
            reason(),
            data({}, "message_stop"),
        ],
        ["a"],
    ),
    "a ping that is not JSON": ([START, b"event: ping\ndata: hi\n\n", text(0, "a"), *END], ["a"]),
    "a start without a block": (
        [START, start(0) | {"content_block": None}, text(0, "a"), *END],
        ["a"],
    ),
    "empty deltas": (
        [START, raw_delta(None), raw_delta({}), text(0, None), text(0, "a"), *END],
        ["a"],
    ),
    "a delta without a type": ([START, start(0), raw_delta({"text": "a"}), *END], ["a"]),
    "an index as a string": ([START, start("0"), start("1"), text("0", "a"), *END], ["a", ""]),
    "a delta under a wrong index": ([START, start(0), text(5, "a"), *END], ["a"]),
    "a stray stop": ([START, stop(3), start(0), text(0, "a"), *END], ["a"]),
    "a block after an implied one": (
        [START, text(0, "a"), start(1), text(1, "b"), *END],
        ["a", "b"],
    ),
    "one index for two types": (
        [START, start(0, "thinking"), *SIGNED, start(0), text(0, "a"), *END],
        ["x", "a"],
    ),
    "thinking after signed thinking": (
        [START, start(0, "thinking"), *SIGNED, stop(0), start(0, "thinking"), *SIGNED, *END],
        ["x", "x"],
    ),
    "a block without deltas twice": ([START, REDACTED, REDACTED, *END], [None]),
    "content as a string": ([json.dumps(WHOLE | {"content": "a"}).encode()], ["a"]),
    "a message in a frame": ([data(WHOLE)], ["a"]),
    "a message in a frame, untyped": ([data(untyped(WHOLE))], ["a"]),
    "a message in a frame, after a start": ([START, start(0), text(0, "z"), data(WHOLE)], ["a"]),
    "a bare message as the start": (
        [data(START["message"], "message_start"), text(0, "a"), *END],
        ["a"],
    ),
    "a summary after the stop": ([START, text(0, "b"), reason(), data(WHOLE), STOP], ["b"]),
    "a summary without content": (
        [START, text(0, "b"), data(WHOLE | {"content": []}), *END],
        ["b"],
    ),
}


@pytest.mark.parametrize(("sent", "meant"), READ_AS.values(), ids=READ_AS)
def test_an_odd_form_is_read(sent, meant):
    message = shell(*sent).run()
    assert [block.get(block.type) for block in message.content] == meant
    assert message.stop_reason == "end_turn"


CUTS = {
    "has no type": [START, data({"index": 0})],
    "a block has no type": [START, start(0) | {"content_block": {"text": ""}}],
    "is not an object": [START, start(0), raw_delta("a")],
    "is not a string": [START, start(0), text(0, 5)],
    "belongs to no block": [START, delta(0, "novel_delta")],
    "started over": [START, start(0), text(0, "a"), START, start(0), text(0, "a")],
    "withdrawn after later": [START, start(0), call(1), stop(0, incomplete=True)],
    "JSON body does not decode": [json.dumps(WHOLE).encode()[:-9]],
}


@pytest.mark.parametrize(("named", "sent"), CUTS.items(), ids=CUTS)
def test_a_form_that_has_lost_its_meaning_is_a_cut(named, sent):
    error = shell(*sent, max_retries=0).error()
    assert isinstance(error, rillet.APIConnectionError)
    assert named in str(error)


OTHER_APIS = {
    "Chat Completions": [data({"object": "chat.completion.chunk", "choices": []})],
    "Responses": [data({"type": "response.created"}, "response.created")],
    "Gemini": [data({"candidates": []})],
    "JSON lines": [b'{"response": "a"}\n{"response": "b"}\n'],
    "JSON lines, not": ['\ufeff{"response": "a"}\n{"response": "b"}\n'.encode()],
    "some other API": [data({"type": "text-start"}), data({"type": "text-delta"})],
    "is not a message": [b'{"choices": []}'],
}


@pytest.mark.parametrize(("named", "sent"), OTHER_APIS.items(), ids=OTHER_APIS)
def test_another_apis_format_fails_at_once_and_points_to_the_base_url(named, sent):
    error = shell(*sent).error()
    assert isinstance(error, rillet.APIResponseValidationError)
    assert named in str(error)
    assert "base URL" in str(error)


@pytest.mark.parametrize(
    "frame",
    [
        data({"type": "overloaded_error", "message": "Busy now"}, "error"),
        data({"error": "Busy now"}),
        data({"message": "Busy now"}, "error"),
        b"event: error\ndata: Busy now\n\n",
    ],
)
def test_an_error_is_one_whatever_its_envelope(frame):
    error = shell(START, frame, max_retries=0).error()
    assert isinstance(error, rillet.InternalServerError)
    assert "Busy now" in str(error)


def test_a_servers_event_cannot_pass_for_one_of_ours():
    reader = shell(START, text(0, "a"), {"type": "rewind", "index": 0}, *END)
    assert reader.run().text == "a"
    assert of_type(reader.events, "unknown")[0]["event"] == {"type": "rewind", "index": 0}


def test_an_encoded_event_is_one_frame_whatever_its_type_holds():
    event = {"type": "odd\n\ndata: {}", "text": "a\nb"}
    ((_, payload),) = SSEDecoder().feed(encode_frame(event))
    assert json.loads(payload) == event
