"""The error of a closed stream carries what was being held back."""

import pytest
from support.shells import eventually, in_thread
from support.wire import ASK, STORY

import rillet
from rillet.testing import Reply, Stall


@pytest.mark.parametrize("items", [lambda stream: stream.text_stream, iter], ids=["text", "events"])
def test_held_text_is_in_the_error(server, connect, items):
    server.add(Stall(after="counties"), Reply(STORY, delta_size=1))
    stream = connect(hold="all").messages.stream(**ASK)
    reading = in_thread(lambda: list(items(stream)))
    eventually(lambda: len([*stream._state.log.held()]) == 2 + STORY.index(" under"))
    stream.close()
    error = reading.exception(20)
    assert isinstance(error, rillet.StreamClosedError)
    assert error.partial.text == STORY.partition(" under")[0]
