"""A real uvicorn is told to stop."""

import signal
import socket
from contextlib import ExitStack

import httpx2
import pytest
from support.journals import HALF, results_in
from support.shells import eventually
from support.wire import STORY
from ui_stream import after, frames_in, frames_of, read_until, text_of
from workers import HERE, Workers

import rillet
from rillet.testing import FakeServer, Reply, Stall, ToolCall


def model(request):
    first, *later = request.body["messages"]
    if "long" in str(first):
        return Reply("word " * 2_000_000, delta_size=100_000)
    if "nap" in str(first) and not later:
        return Reply(HALF, ToolCall("nap", {"seconds": int(first["content"].removeprefix("nap"))}))
    if "Hello" in str(first):
        return Stall(after=HALF, seconds=2), Reply(STORY)
    return Reply(STORY) if later else (Stall(after=HALF), Reply(STORY))


@pytest.fixture
def upstream():
    with FakeServer(respond=model) as server:
        yield server


@pytest.fixture
def workers(tmp_path, upstream):
    with Workers(tmp_path, HERE, "deployed:app", upstream) as workers:
        yield workers


@pytest.fixture
def runs(tmp_path, upstream):
    return upstream.client(journal=rillet.Journal(tmp_path / "runs.db")).runs


def begin(stack, workers, query):
    response = stack.enter_context(httpx2.stream("POST", f"{workers.url}/{query}", timeout=30))
    frames = frames_in(response.iter_lines())
    return read_until(frames, HALF), frames


# With two workers each run has one reader, as a second might take it over before its worker ends.
@pytest.mark.parametrize(
    ("count", "ids"), [("1", "aabbc"), pytest.param("2", "abcdef", marks=pytest.mark.slow)]
)
def test_the_next_worker_goes_on_at_once(upstream, workers, runs, count, ids):
    workers.start("--workers", count)
    with ExitStack() as stack:
        readers = [begin(stack, workers, f"?id={id}") for id in ids]
        unstored, rest = begin(stack, workers, "")
        workers.terminate()
        for _, frames in readers:
            with pytest.raises(httpx2.TransportError):
                next(frames)
        assert text_of([*unstored, *rest]) == STORY
    assert [run.status for run in runs.list()] == ["interrupted"] * len({*ids})
    assert "ERROR" not in workers.log

    workers.start("--workers", count)
    for id, (shown, _) in zip(ids, readers, strict=True):
        response = httpx2.get(f"{workers.url}/?id={id}", headers=after(shown[-1]), timeout=30)
        assert text_of(shown + frames_of(response)) == STORY
    assert len(upstream.requests) == 1 + 2 * len({*ids})


def test_a_run_with_no_reader_is_given_up_too(workers, runs):
    workers.start()
    with ExitStack() as stack:
        begin(stack, workers, "?id=a")
    workers.process.send_signal(signal.SIGINT)
    workers.process.wait(30)
    assert runs.get("a").status == "interrupted"


def test_a_tool_in_a_thread_gets_a_moment_but_cannot_keep_the_lease(upstream, workers, runs):
    workers.start()
    with ExitStack() as stack:
        begin(stack, workers, "?id=nap3600")
        eventually(lambda: "Napping" in workers.log)
        begin(stack, workers, "?id=nap1")
        eventually(lambda: workers.log.count("Napping") == 2)
        workers.terminate()
    assert [run.status for run in runs.list()] == ["interrupted"] * 2

    workers.start()
    for id in ("nap1", "nap3600"):
        assert text_of(frames_of(httpx2.get(f"{workers.url}/?id={id}"))) == HALF + STORY
    quick, endless = (results_in(request.body["messages"]) for request in upstream.requests[2:])
    assert (quick, "interrupted" in endless[0]) == (["Rested."], True)
    assert workers.log.count("Napping") == 2


def test_a_stalled_reader_does_not_keep_the_worker_alive(workers, runs):
    workers.start()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", workers.port))
        stalled.sendall(b"POST /?id=long HTTP/1.1\r\nhost: here\r\ncontent-length: 0\r\n\r\n")
        eventually(lambda: runs.list(status="done"), 60)
        workers.terminate()
    assert "ERROR" not in workers.log
