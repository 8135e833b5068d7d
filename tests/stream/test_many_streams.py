import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.wire import ASK, STORY

from rillet.testing import Cut, FakeServer, Reply

STREAMS = 500


@pytest.fixture
def server():
    """Cuts every third answer, and begins none until all have been asked for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, STREAMS * 4), hard))
    all_open = threading.Barrier(STREAMS)

    def respond(request):
        turns = request.body["messages"]
        number = int(turns[0]["content"])
        reply = Reply(f"{number}: {STORY}", delta_size=20)
        if len(turns) > 1:
            return reply
        all_open.wait(60)
        return reply if number % 3 else (Cut(after="grey"), reply)

    with FakeServer(respond=respond) as fake:
        yield fake


def question(number):
    return ASK | {"messages": [{"role": "user", "content": str(number)}]}


@pytest.mark.slow
def test_every_stream_on_one_client_ends_right(server, connect):
    client = connect()

    def read(number):
        with client.messages.stream(**question(number)) as stream:
            return "".join(stream.text_stream)

    with ThreadPoolExecutor(STREAMS) as threads:
        answers = list(threads.map(read, range(STREAMS)))
    assert answers == [f"{number}: {STORY}" for number in range(STREAMS)]
    assert len(server.requests) == STREAMS + len(range(0, STREAMS, 3))
