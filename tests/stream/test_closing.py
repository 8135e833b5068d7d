"""A call ends at once in every phase. The `connect` fixture checks that nothing is left behind."""

import asyncio
import gc
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import anyio
import httpx2
import pytest
from support.shells import aiohttp_session, eventually, in_thread
from support.wire import ASK, STORY, saying, sse

import rillet
from rillet.testing import Raw, Reply, Stall, Status

# Far below every timeout and wait that these calls have, so only an interruption meets it.
PATIENCE = 20
PHASES = {
    "before the headers": Stall(before_headers=True),
    "after the headers": Stall(at=0),
    "in the answer": Stall(after="hills"),
    "waiting to retry": Status(429, retry_after=200),
}
every_phase = pytest.mark.parametrize("phase", PHASES.values(), ids=PHASES)


def read_all(stream):
    with stream:
        return list(stream.text_stream)


def rillets_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rillet")]


def once_blocked(ready):
    eventually(ready)
    time.sleep(0.05)


def close_in_mid_call(stream, ready, close):
    reading = in_thread(lambda: read_all(stream))
    once_blocked(ready)
    close()
    error = reading.exception(PATIENCE)
    assert isinstance(error, rillet.StreamClosedError)
    return error


@every_phase
def test_close_from_elsewhere(server, connect, phase):
    server.add(phase, Reply(STORY))
    stream = connect().messages.stream(**ASK)
    error = close_in_mid_call(stream, lambda: server.requests, stream.close)
    arrived = STORY[:24] if phase is PHASES["in the answer"] else None
    assert (error.partial and error.partial.text) == arrived
    if isinstance(phase, Stall):
        eventually(lambda: not server.open_connections)
    assert len(server.requests) == 1


def test_closing_the_client_ends_its_calls(server, connect):
    server.add(Stall(), Reply(STORY))
    client = connect()
    close_in_mid_call(client.messages.stream(**ASK), lambda: server.requests, client.close)


@pytest.mark.parametrize("connect", ["sync", "async", "aiohttp"], indirect=True)
def test_close_before_the_headers_on_a_reused_connection(server, connect):
    server.add(Reply("One"), Stall(before_headers=True), Reply("Two"))
    client = connect()
    client.messages.create(**ASK)
    stream = client.messages.stream(**ASK)
    close_in_mid_call(stream, lambda: len(server.requests) == 2, stream.close)
    assert server.connections == 1
    eventually(lambda: not server.open_connections)


@contextmanager
def deaf_port(backlog_full):
    """It never accepts. With its backlog full, a new connection is not even answered."""
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(3 * backlog_full):
            filler = sockets.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


@pytest.mark.parametrize("connect", ["sync", "async", "aiohttp"], indirect=True)
@pytest.mark.parametrize("phase", ["connecting", "handshake", "writing"])
def test_close_before_the_request_has_gone(connect, phase):
    with deaf_port(backlog_full=phase == "connecting") as port:
        url = f"{'https' if phase == 'handshake' else 'http'}://127.0.0.1:{port}"
        system = "x" * (30_000_000 if phase == "writing" else 1)
        stream = connect(base_url=url).messages.stream(**ASK, system=system)
        close_in_mid_call(stream, lambda: time.sleep(0.2) or True, stream.close)


@pytest.mark.parametrize("is_first_call", [True, False], ids=["first", "after a hang-up"])
@pytest.mark.parametrize("ending", ["close", "total"])
def test_a_connection_that_comes_too_late_carries_nothing(monkeypatch, is_first_call, ending):
    look_up, looking, may_go_on = socket.getaddrinfo, threading.Event(), threading.Event()

    def look_up_slowly(*address):
        looking.set()
        may_go_on.wait(PATIENCE * 2)
        return look_up(*address)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        client = rillet.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        if not is_first_call:
            listing = in_thread(client.models.list)
            with listener.accept()[0] as sock:
                sock.recv(1 << 16)
                sock.sendall(b'HTTP/1.1 200 OK\r\ncontent-length: 11\r\n\r\n{"data":[]}')
                listing.result(PATIENCE)
        monkeypatch.setattr(socket, "getaddrinfo", look_up_slowly)
        if ending == "close":
            stream = client.messages.stream(**ASK)
            close_in_mid_call(stream, looking.is_set, stream.close)
        else:
            stream = client.messages.stream(**ASK, timeout=rillet.Timeouts(total=0.5))
            assert "total timeout" in str(in_thread(stream.until_done).exception(PATIENCE))
        may_go_on.set()
        with listener.accept()[0] as sock:
            sock.settimeout(PATIENCE)
            assert sock.recv(1) == b""
    eventually(lambda: not rillets_threads())


def test_a_sync_stream_that_is_dropped_leaves_no_thread(server):
    server.add(Stall(after="hills"), Reply(STORY))
    stream = server.client(timeouts=rillet.Timeouts(progress=1)).messages.stream(**ASK)
    next(stream.text_stream)
    del stream
    gc.collect()
    eventually(lambda: not (rillets_threads() or server.open_connections))


@pytest.mark.parametrize("limit", ["connect", "write"])
def test_a_deaf_server_meets_its_limit(connect, limit):
    with deaf_port(backlog_full=limit == "connect") as port:
        timeouts = rillet.Timeouts(**{limit: 0.15})
        client = connect(base_url=f"http://127.0.0.1:{port}", timeouts=timeouts, max_retries=0)
        with pytest.raises(rillet.APITimeoutError, match=f"the {limit} timeout"):
            client.messages.create(**ASK, system="x" * 30_000_000)


@pytest.mark.parametrize("road", ["break", "exception", "close"])
def test_leaving_early_closes_the_connection(server, connect, road):
    server.add(Stall(after="hills"), Reply(STORY))
    with suppress(KeyError), connect().messages.stream(**ASK) as stream:
        for _ in stream.text_stream:
            if road == "break":
                break
            if road == "exception":
                raise KeyError
            stream.close()
    eventually(lambda: not server.open_connections)
    with pytest.raises(rillet.StreamClosedError) as caught:
        stream.get_final_message()
    assert caught.value.partial.text == STORY[:8]


def test_a_body_that_stays_open_after_message_stop_does_not_hold_the_answer(server, connect):
    server.add(Raw(sse(*saying("Hi")), ending="silence"))
    stream = connect().messages.stream(**ASK)
    assert in_thread(lambda: read_all(stream)).result(PATIENCE) == ["Hi"]
    assert stream.get_final_text() == "Hi"


@every_phase
def test_ctrl_c(server, phase):
    server.add(phase, Reply(STORY))
    client = server.client()
    in_thread(lambda: once_blocked(lambda: server.requests) or os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        client.messages.stream(**ASK).until_done()
    if isinstance(phase, Stall):
        eventually(lambda: not server.open_connections)
    assert not rillets_threads()


@every_phase
@pytest.mark.parametrize("transport", ["default", "aiohttp"])
@pytest.mark.parametrize("streamed", [True, False])
def test_cancellation(server, phase, transport, streamed):
    server.add(phase, Reply(STORY))

    async def main():
        async with aiohttp_session() as session:
            http = session if transport == "aiohttp" else None
            async with server.async_client(http_client=http) as client:
                messages = client.messages
                call = messages.stream(**ASK).until_done() if streamed else messages.create(**ASK)
                task = asyncio.create_task(call)
                await asyncio.to_thread(once_blocked, lambda: server.requests)
                task.cancel()
                await asyncio.wait([task], timeout=PATIENCE)
                assert task.cancelled()
                if isinstance(phase, Stall):
                    await asyncio.to_thread(eventually, lambda: not server.open_connections)
                assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


@pytest.mark.parametrize("swallowed", [False, True])
def test_close_meets_a_cancellation_of_the_http_librarys_own(swallowed):
    async def main():
        async def connect_slowly(request):
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                await asyncio.sleep(PATIENCE)
            await asyncio.sleep(PATIENCE)
            raise AssertionError("the wait was not interrupted")

        scopes = []
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(connect_slowly))
        stream = rillet.AsyncClient(
            base_url="http://127.0.0.1:1", http_client=http
        ).messages.stream(**ASK)
        reading = asyncio.create_task(stream.until_done())
        while not scopes:
            await asyncio.sleep(0)
        if swallowed:
            scopes[0].cancel()
        else:
            asyncio.get_running_loop().call_soon(scopes[0].cancel)
        await stream.close()
        with pytest.raises(rillet.StreamClosedError):
            await reading

    asyncio.run(main())


def test_a_call_made_while_handling_a_cancellation_keeps_its_time_limit(server):
    server.add(Stall(), Reply(STORY))

    async def main():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(PATIENCE)
        async with server.async_client(timeouts=rillet.Timeouts(total=0.1)) as client:
            with pytest.raises(rillet.APITimeoutError):
                await client.messages.stream(**ASK).until_done()

    asyncio.run(main())
