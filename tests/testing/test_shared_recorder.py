"""A recorder serves one call at a time."""

import io

import pytest
from support.wire import ASK, STORY

import rillet
from rillet.testing import Reply, replay


def test_a_second_call_is_refused_and_leaves_the_recording_whole(server):
    server.add(Reply(STORY), Reply("Next"))
    file = io.BytesIO()
    messages, recorder = server.client().messages, rillet.Recorder(file)
    with messages.stream(**ASK, recorder=recorder) as first:
        for _ in range(2):
            with pytest.raises(rillet.UsageError, match="Another call is using this recorder"):
                messages.create(**ASK, recorder=recorder)
        first.until_done()
    messages.stream(**ASK, recorder=recorder).until_done()
    assert [stream.get_final_text() for stream in replay(file.getvalue())] == [STORY, "Next"]


def test_a_call_that_was_closed_or_only_counted_gives_the_recorder_back(server):
    server.add(Reply(STORY), Reply("Next"))
    messages, recorder = server.client().messages, rillet.Recorder(io.BytesIO())
    with messages.stream(**ASK, recorder=recorder):
        pass
    messages.count_tokens(model="m", messages=ASK["messages"], recorder=recorder)
    assert messages.create(**ASK, recorder=recorder).text == "Next"
