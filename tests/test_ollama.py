"""A real server with a real, small model; `.ci/with-ollama` starts one.

The model's words vary, so each answer is compared with what the relay saw pass.
"""

import os

import pytest
from support.relay import Relay
from support.shells import quick_retry
from support.wire import folded_text, of_type

import rillet

URL, MODEL = os.environ.get("RILLET_OLLAMA_URL"), os.environ.get("RILLET_OLLAMA_MODEL")
ASK = {
    "model": MODEL,
    "max_tokens": 48,
    "temperature": 0,
    "messages": [{"role": "user", "content": "Tell a long story about a river."}],
}
CUTS = (60, 75, 90, 105, 120)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (URL and MODEL), reason="no Ollama server: run the tests under .ci/with-ollama"
    ),
]


def read_through(relay, connect, **options):
    client = connect(base_url=relay.url, retry=quick_retry(), **options)
    with client.messages.stream(**ASK) as stream:
        events = list(stream.events())
        message = stream.get_final_message()
    assert message.stop_reason in ("end_turn", "max_tokens")
    assert folded_text(events) == message.text
    return message, events


def test_an_answer_streams(connect):
    with Relay(URL) as relay:
        message, events = read_through(relay, connect)
    assert [message.text] == [exchange.text for exchange in relay.exchanges]
    assert len(of_type(events, "content_block_delta")) > 1
    assert not of_type(events, "notice")
    assert message.usage.input_tokens > 0 and message.usage.output_tokens > 1


def test_the_server_is_reached_directly_streamed_or_not():
    with rillet.Client(base_url=URL, api_key="dummy") as client:
        with client.messages.stream(**ASK) as stream:
            assert "".join(stream.text_stream) == stream.get_final_text() != ""
        assert client.messages.create(**ASK).text


def test_an_unknown_model_is_a_clear_error(connect):
    with pytest.raises(rillet.NotFoundError, match=r"no-such-model.*Check the model's name"):
        connect(base_url=URL).messages.create(**ASK | {"model": "no-such-model"})


def test_a_cut_answer_is_continued_by_prefill(connect):
    for cut_after in CUTS:
        with Relay(URL, cut_after) as relay:
            message, events = read_through(relay, connect, recovery="prefill")
        if len(relay.exchanges) == 2:
            break
        # Now and then the model ends before the cut, or says nothing after it.
        assert message.text == relay.exchanges[-1].text
    cut, rest = relay.exchanges
    prefill = {"role": "assistant", "content": [{"type": "text", "text": cut.text.rstrip()}]}
    assert rest.request["messages"] == [*ASK["messages"], prefill]
    assert [attempt.outcome for attempt in message.attempts] == ["dropped", "complete"]
    assert not of_type(events, "rewind")
    # Where the cut fell after white space, the caller's stands in place of the reply's.
    assert message.text.startswith(cut.text)
    assert message.text.split() == (cut.text + rest.text).split()


def test_a_cut_answer_ends_whole_by_default(connect):
    with Relay(URL, CUTS[0]) as relay:
        message, events = read_through(relay, connect)
    cut, *_, last = relay.exchanges
    assert message.attempts[0].outcome == "dropped"
    if last.request == cut.request:  # so small a model seldom keeps to the anchor
        assert [event.index for event in of_type(events, "rewind")] == [0]
        assert message.text == last.text
    else:
        assert message.text.startswith(cut.text)
        assert last.text.endswith(cut.text[-20:] + message.text.removeprefix(cut.text))


def test_text_stream_shows_one_answer_or_says_why_not(connect):
    shown = ""
    with (
        Relay(URL, CUTS[0]) as relay,
        connect(base_url=relay.url).messages.stream(**ASK | {"temperature": 1}) as stream,
    ):
        try:
            for text in stream.text_stream:
                shown += text
        except rillet.RewindError as error:
            assert error.partial.text == shown == relay.exchanges[0].text
            assert stream.get_final_text() == relay.exchanges[-1].text
        else:
            assert shown == stream.get_final_text()
