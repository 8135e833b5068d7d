"""Connections that die, servers that answer early, and clients that fail, on every transport."""

import asyncio
import errno
import gc
import gzip
import json
import re
import socket
import threading
import time
import tracemalloc
from contextlib import suppress

import aiohttp
import httpx2
import pytest
from loopback import MESSAGE, read_body, read_exactly, read_head, read_until_closed, respond
from support.shells import aiohttp_session, eventually, in_thread, quick_retry
from support.wire import ASK, STORY

import rillet
from rillet._http import connections
from rillet.testing import Cut, Reply, Stall

TOO_LARGE = {"type": "error", "error": {"type": "request_too_large", "message": "Over the limit"}}


def failing_hook(kind, when, error):
    """The options for an HTTP client whose "request" or "response" hook raises `error`."""

    def fail(*_):
        raise error

    async def fail_later(*_):
        raise error

    if kind == "aiohttp":
        hooks = aiohttp.TraceConfig()
        (hooks.on_request_start if when == "request" else hooks.on_request_end).append(fail_later)
        return {"trace_configs": [hooks]}
    return {"event_hooks": {when: [fail if kind == "sync-callers" else fail_later]}}


@pytest.mark.parametrize("call", ["create", "models"])
def test_eight_stale_connections_do_not_fail_a_call(listen, client_for, call):
    together = threading.Barrier(8)

    def answer_once(sock):
        head = read_head(sock)
        read_body(sock, head)
        if server.connections <= 8:
            together.wait(20)
        respond(sock, body=MESSAGE if head.startswith(b"POST") else {"data": [{"id": "Hi"}]})
        read_head(sock)  # as after a NAT has forgotten it, only a request shows that it is dead

    server = listen(answer_once)
    client = client_for(server.url, retry=rillet.Retry(max_retries=0))
    for warming in [in_thread(lambda: client.messages.create(**ASK)) for _ in range(8)]:
        warming.result(20)
    if call == "create":
        assert client.messages.create(**ASK).text == "Hi"
    else:
        assert [model.id for model in client.models.list()] == ["Hi"]
    assert server.connections == 9


@pytest.mark.parametrize("client_for", ["sync"], indirect=True)
def test_one_calls_deadline_does_not_reach_the_next_on_its_connection(listen, client_for):
    def answer(sock):
        for delay in (0, 0.6):
            read_body(sock, read_head(sock))
            time.sleep(delay)
            respond(sock)

    messages = client_for(listen(answer).url, retry=rillet.Retry(max_retries=0)).messages
    with suppress(rillet.APITimeoutError):  # on a loaded machine
        messages.create(**ASK, timeout=rillet.Timeouts(total=0.5))
    assert messages.create(**ASK).text == "Hi"


@pytest.mark.parametrize("client_for", ["sync", "sync-callers"], indirect=True)
def test_the_total_timeout_ends_a_wait_for_headers_on_a_reused_connection(server, client_for):
    server.add(Reply("One"), Stall(before_headers=True), Reply("Two"))
    messages = client_for(server.url).messages
    messages.create(**ASK)
    calling = in_thread(lambda: messages.create(**ASK, timeout=rillet.Timeouts(total=0.2)))
    assert "total timeout" in str(calling.exception(20))
    assert server.connections == 1


@pytest.mark.parametrize("client_for", ["sync", "async"], indirect=True)
def test_an_idle_connection_that_the_server_has_closed_costs_no_attempt(listen, client_for):
    hang_up, hung_up = threading.Event(), threading.Event()

    def answer_once(sock):
        read_body(sock, read_head(sock))
        respond(sock)
        hang_up.wait(20)
        sock.close()
        hung_up.set()

    messages = client_for(listen(answer_once).url).messages
    messages.create(**ASK)
    hang_up.set()
    assert hung_up.wait(20)
    assert len(messages.create(**ASK).attempts) == 1


@pytest.mark.parametrize("client_for", ["sync", "async"], indirect=True)
def test_no_cookie_is_carried_to_the_next_call(server, client_for):
    server.add(Reply("One", headers={"set-cookie": "session=1"}), Reply("Two"))
    messages = client_for(server.url).messages
    assert [messages.create(**ASK).text for _ in range(2)] == ["One", "Two"]
    assert "cookie" not in server.requests[1].headers
    assert server.connections == 1


def test_the_bodies_of_failed_requests_do_not_wait_for_a_garbage_collection(listen):
    size, retry = 2_000_000, quick_retry(max_retries=8)
    client = rillet.Client(base_url=listen(read_head).url, api_key="dummy-key", retry=retry)
    gc.disable()
    tracemalloc.start()
    try:
        with client, pytest.raises(rillet.APIConnectionError, match="after 9 requests"):
            client.messages.create(**ASK, system="x" * size)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 6 * size


def test_the_bodies_of_cut_requests_do_not_wait_for_a_garbage_collection(server, connect):
    size, client = 2_000_000, connect(retry=quick_retry(max_retries=8))
    server.add(Cut(after="mills"), *[Cut(at=400), Cut(at=400, clean=True)] * 3, Reply(STORY))
    ours = [tracemalloc.Filter(True, "*/rillet/_core/spec.py")]
    gc.disable()
    tracemalloc.start()
    try:
        with client.messages.stream(**ASK, system="x" * size) as stream:
            assert stream.get_final_text() == STORY
        held = tracemalloc.take_snapshot().filter_traces(ours).traces
    finally:
        tracemalloc.stop()
        gc.enable()
    assert len(server.requests) == 8 and sum(trace.size > size for trace in held) <= 1


@pytest.mark.parametrize("loop", ["own cause", "two causes", "context", "group"])
@pytest.mark.parametrize("client_for", ["sync-callers", "async-callers", "aiohttp"], indirect=True)
def test_a_loop_in_an_errors_causes_does_not_hang_the_call(server, client_for, loop):
    error, other = ConnectionError("no route"), OSError("down")
    if loop == "context":
        error.__context__, other.__context__ = other, error
    else:
        group = ExceptionGroup("all failed", [other, error])
        error.__cause__ = {"own cause": error, "two causes": other, "group": group}[loop]
        other.__cause__ = error
    client = client_for(server.url, http_options=failing_hook(client_for.kind, "request", error))
    calling = in_thread(lambda: client.messages.create(**ASK))
    assert isinstance(calling.exception(20), rillet.APIConnectionError)


def test_a_new_connection_that_dies_is_counted(listen, client_for):
    server = listen(read_head)
    with pytest.raises(rillet.APIConnectionError) as caught:
        client_for(server.url).messages.create(**ASK)
    assert [attempt.outcome for attempt in caught.value.attempts] == ["dropped"] * 4


def test_a_reused_connection_that_dies_after_the_headers_is_counted(listen, client_for):
    def cut_the_second(sock):
        read_body(sock, read_head(sock))
        respond(sock)
        read_body(sock, read_head(sock))
        sock.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\n")

    client = client_for(listen(cut_the_second).url, retry=rillet.Retry(max_retries=0))
    client.messages.create(**ASK)
    with pytest.raises(rillet.APIConnectionError):
        client.messages.create(**ASK)


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
@pytest.mark.parametrize(
    ("client_for", "then"),
    [  # wherever the HTTP library hears it, and so the official SDK does
        *[(kind, "reads on") for kind in ("sync", "sync-callers", "async", "async-callers")],
        *[(kind, "closes") for kind in ("sync", "sync-callers")],
        *[("aiohttp", then) for then in ("reads on", "closes", "stops reading")],
    ],
    indirect=["client_for"],
)
def test_a_413_before_the_upload_ends_is_a_413(listen, tls, client_for, secure, then):
    finished = threading.Event()

    def refuse(sock):
        # Else the close would discard the response's body, which waits for the head's ACK.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read_head(sock)
        read_exactly(sock, 100_000)
        respond(sock, "413 Payload Too Large", TOO_LARGE)
        if then == "reads on":
            read_until_closed(sock)
        elif then == "stops reading":
            finished.wait(60)

    server = listen(refuse, tls if secure else None)
    client = client_for(server.url, timeouts=rillet.Timeouts(write=None, total=30))
    with pytest.raises(rillet.APIStatusError, match="Over the limit") as caught:
        client.messages.create(**ASK, system="x" * 12_000_000)
    finished.set()
    assert caught.value.status_code == 413


@pytest.mark.slow
def test_a_slow_upload_may_take_longer_than_the_write_timeout(listen, tls, client_for):
    def read_slowly(sock):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        left = int(re.search(rb"(?i)content-length: (\d+)", read_head(sock))[1])
        while left:
            left -= len(read_exactly(sock, min(left, 1 << 19)))
            time.sleep(0.05)
        respond(sock)

    url, timeouts = listen(read_slowly, tls).url, rillet.Timeouts(write=1)
    client = client_for(url, timeouts=timeouts, retry=rillet.Retry(max_retries=0))
    assert client.messages.create(**ASK, system="x" * 30_000_000).text == "Hi"


def test_an_interim_response_does_not_end_the_upload(listen, client_for):
    sizes = []

    def answer(sock):
        head = read_head(sock)
        sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        time.sleep(0.12)
        sizes.append(len(json.loads(read_body(sock, head))["system"]))
        respond(sock)

    client = client_for(listen(answer).url)
    assert client.messages.create(**ASK, system="x" * 8_000_000).text == "Hi"
    assert sizes == [8_000_000]


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_a_compressed_chunked_body_in_any_pieces_leaves_its_connection_usable(listen, piece):
    body = gzip.compress(json.dumps(MESSAGE).encode())
    response = (
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
        b"content-encoding: gzip\r\ntransfer-encoding: chunked\r\n\r\n"
        b"9\r\n%b\r\n%x;note\r\n%b\r\n0\r\ntrailer: 1\r\n\r\n" % (body[:9], len(body) - 9, body[9:])
    )

    def answer(sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            read_body(sock, read_head(sock))
            for start in range(0, len(response), piece):
                sock.sendall(response[start : start + piece])
                time.sleep(0.0001)

    server = listen(answer)
    with rillet.Client(base_url=server.url, api_key="dummy-key", max_retries=0) as client:
        assert [client.messages.create(**ASK).text for _ in range(2)] == ["Hi", "Hi"]
    assert server.connections == 1


@pytest.mark.parametrize("client_for", ["sync-callers", "async-callers", "aiohttp"], indirect=True)
@pytest.mark.parametrize("when", ["request", "response"])
@pytest.mark.parametrize("error", [KeyError("token"), FileNotFoundError("token")], ids=repr)
def test_an_error_in_the_callers_hook_is_final(server, client_for, when, error):
    options = failing_hook(client_for.kind, when, error)
    server.add(Reply("Hi"))
    with pytest.raises(rillet.Error, match=type(error).__name__) as caught:
        client_for(server.url, http_options=options).messages.create(**ASK)
    assert caught.value.__cause__ is error
    assert len(caught.value.attempts) == 1


@pytest.mark.parametrize("client_for", ["sync-callers", "async-callers", "aiohttp"], indirect=True)
def test_a_request_that_has_gone_is_not_sent_again_for_want_of_a_descriptor(server, client_for):
    server.add(Reply("One"), Reply("Two"))
    options = failing_hook(client_for.kind, "response", OSError(errno.EMFILE, "No more files"))
    with pytest.raises(rillet.APIConnectionError, match="No more files"):
        client_for(server.url, http_options=options).messages.create(**ASK)
    assert len(server.requests) == 1


def test_an_error_in_the_callers_transport_in_mid_body_is_a_rillet_error():
    def body():
        yield b": hello\n\n"
        raise LookupError("cassette")

    http = httpx2.Client(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=body()))
    )
    client = rillet.Client(base_url="http://127.0.0.1:1", api_key="dummy-key", http_client=http)
    with pytest.raises(rillet.Error, match="LookupError: cassette"):
        client.messages.stream(**ASK).until_done()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("transport", ["default", "aiohttp"])
def test_an_async_stream_that_is_dropped_closes_its_socket(server, transport):
    server.add(Stall(after="hills"), Reply(STORY))

    async def main():
        async with aiohttp_session() as session:
            http = session if transport == "aiohttp" else None
            async with server.async_client(http_client=http) as client:
                await anext(client.messages.stream(**ASK).text_stream)
                assert server.open_connections
                async with asyncio.timeout(20):
                    while server.open_connections:
                        gc.collect()
                        await asyncio.sleep(0.01)

    asyncio.run(main())


@pytest.mark.parametrize("client_for", ["sync", "async"], indirect=True)
def test_surplus_idle_connections_are_closed(server, client_for, monkeypatch):
    monkeypatch.setattr(connections, "_MOST_IDLE", 2)
    server.add(*[Reply("Hi")] * 5)
    client = client_for(server.url)
    streams = [client.messages.stream(**ASK).__enter__() for _ in range(5)]
    assert server.open_connections == 5
    assert [stream.get_final_text() for stream in streams] == ["Hi"] * 5
    eventually(lambda: server.open_connections <= 2)
    client.close()
    eventually(lambda: not server.open_connections)
