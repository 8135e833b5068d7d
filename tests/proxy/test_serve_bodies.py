"""How much of a request's body the proxy holds, and for how long."""

import gc
import gzip
import json
import logging
import socket
import tracemalloc
import zlib
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest
from proxy_harness import STREAMED
from support import wire
from support.shells import eventually, in_thread
from support.wire import ASK, STORY

import rillet
from rillet._proxy import downstream
from rillet.testing import Cut, Raw, Reply, Stall, Status

pytestmark = pytest.mark.parametrize("way", ["proxy"], indirect=True)

MIB = 1 << 20
PLAIN = json.dumps(ASK).encode()
ROUTES = ["/v1/messages", "/v1/files"]
LIMITS = [rillet.Timeouts(read=0.3), rillet.Timeouts(total=0.3)]


def body_of(size, ask=STREAMED):
    return json.dumps(ask | {"padding": "x" * size}).encode()


def begin_post(way, content, path="/v1/messages", length=None):
    """The socket of a request whose response nobody reads."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(way.url).port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length or len(content)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + content)
    return connection


def read_to_the_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(MIB):
            data += chunk
    return data


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "rillet.serve")
    return lambda: [line for line in caplog.messages if line.startswith("POST")]


@pytest.mark.parametrize(
    ("names", "content"),
    [
        (["gzip"], gzip.compress(PLAIN)),
        (["GZIP"], gzip.compress(PLAIN)),
        (["X-Gzip"], gzip.compress(PLAIN)),
        (["identity ,\tgzip,"], gzip.compress(PLAIN)),
        (["identity", "gzip"], gzip.compress(PLAIN)),
        (["gzip"], gzip.compress(PLAIN[:20]) + gzip.compress(PLAIN[20:])),
        (["Deflate"], zlib.compress(PLAIN)),
        (["deflate"], zlib.compress(PLAIN, wbits=-15)),
        (["Identity"], PLAIN),
    ],
    ids=range(9),
)
def test_a_compressed_body_has_recovery(server, way, names, content):
    server.add(Status(529), Reply(STORY))
    headers = [("content-encoding", name) for name in names]
    assert way.http().post("/v1/messages", content=content, headers=headers).is_success
    assert server.requests[-1].body == ASK
    assert "content-encoding" not in server.requests[-1].headers


@pytest.mark.parametrize("content", [PLAIN, gzip.compress(PLAIN)[:-12]], ids=["plain", "cut"])
def test_a_body_that_does_not_decompress_is_refused(server, way, content):
    headers = {"content-encoding": "gzip"}
    assert way.http().post("/v1/messages", content=content, headers=headers).status_code == 400
    assert not server.requests


@pytest.mark.parametrize("coding", ["zstd", "gzip, gzip"])
def test_another_compression_is_for_the_upstream_to_undo(server, way, coding):
    way.http().post("/v1/messages", content=b"packed", headers={"content-encoding": coding})
    [request] = server.requests
    assert (request.headers["content-encoding"], request.headers["content-length"]) == (coding, "6")


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": [[]] * 2000}},
        {"numbers": [0] * 2000},
        {f"key{number}": 0 for number in range(2000)},
        {"nests": [json.loads('{"a":' * 50 + "0" + "}" * 50)] * 40},
        {"after": ['\\"', "\\", *[[]] * 2000]},
    ],
    ids=["lists", "numbers", "keys", "nesting", "escapes"],
)
def test_a_dense_body_goes_on_once_without_being_parsed(server, way, monkeypatch, fields):
    monkeypatch.setattr(downstream, "MAX_JSON_VALUES", 1000)
    server.add(Status(529), Reply(STORY))
    content = gzip.compress(json.dumps(ASK | fields).encode())
    http, headers = way.http(), {"content-encoding": "gzip"}
    assert http.post("/v1/messages", content=content, headers=headers).status_code == 529
    [request] = server.requests
    assert request.body == ASK | fields and "content-encoding" not in request.headers


def test_punctuation_in_a_text_is_not_density(server, way, monkeypatch):
    monkeypatch.setattr(downstream, "MAX_JSON_VALUES", 1000)
    server.add(Status(529), Reply(STORY))
    assert way.http().post("/v1/messages", json=ASK | {"system": '[{"a",\\' * 2000}).is_success


def test_past_the_budget_a_request_may_be_tried_again(server, way, log):
    server.add(Stall(after="hills"), *[Reply(STORY)] * 3)
    http, large = way.http(budget=MIB), body_of(700_000)
    with begin_post(way, large):
        eventually(lambda: server.requests)
        packed = {"content": gzip.compress(large), "headers": {"content-encoding": "gzip"}}
        many_values = {"json": ASK | {"numbers": [0] * 20_000}}
        for upload in ({"content": large}, {"content": iter([large])}, packed, many_values):
            refusal = http.post("/v1/messages", **upload)
            assert refusal.status_code == 503 and "--body-budget" in refusal.text
            assert "x-should-retry" not in refusal.headers
        assert http.post("/v1/messages", content=body_of(300_000)).is_success
    eventually(lambda: len(log()) == 6)
    assert http.post("/v1/messages", content=large).is_success


def test_a_lone_body_always_fits_and_small_calls_go_on_beside_it(server, way):
    server.add(Stall(after="hills"), *[Reply(STORY)] * 2)
    http = way.http(budget=MIB)
    with begin_post(way, body_of(3 * MIB)):
        eventually(lambda: server.requests)
        assert http.post("/v1/messages", content=body_of(50_000)).is_success


def test_a_length_that_is_only_announced_takes_no_room(server, way):
    server.add(Reply(STORY))
    http = way.http(budget=MIB)
    with begin_post(way, b"{", length=100 * MIB):
        http.get("/health")
        assert http.post("/v1/messages", content=body_of(700_000)).is_success


@pytest.mark.slow
def test_the_largest_body_and_a_crowd_fit_the_default_budget(server, way):
    server.add(*[Stall(after="hills")] * 101, *[Reply(STORY)] * 101)
    way.http()
    largest = body_of(downstream.MAX_REQUEST_BYTES - len(body_of(0)))
    with ExitStack() as stack:
        for content in (largest, *[body_of(MIB)] * 100):
            stack.enter_context(begin_post(way, content))
        eventually(lambda: len(server.requests) == 101, seconds=60)


@pytest.mark.parametrize("ending", ["refused", "cut", "failed", "abandoned", "unreachable"])
def test_a_body_is_let_go_however_its_call_ends(server, way, closed_url, log, monkeypatch, ending):
    script = {
        "refused": [Status(400)],
        "cut": [Cut(after="mills"), Reply(STORY), Reply(STORY)],
        "failed": [Raw(wire.sse(*wire.saying(STORY)[:3]), ending="drop"), Status(401)],
        "abandoned": [Raw(wire.sse(*wire.saying(STORY)[:3]), ending="silence")],
        "unreachable": [],
    }[ending]
    monkeypatch.setattr(downstream, "_MAX_GARBAGE_BYTES", MIB)
    way.http(None if script else closed_url)
    content = body_of(2 * MIB)

    def bytes_held():
        ours = tracemalloc.Filter(True, "*/rillet/_*")
        snapshot = tracemalloc.take_snapshot().filter_traces([ours])
        return sum(trace.size for trace in snapshot.traces if trace.size > MIB)

    gc.disable()
    tracemalloc.start()
    try:
        server.add(*script)
        with begin_post(way, content) as connection, closing(HTTPResponse(connection)) as response:
            response.begin()
            if ending == "abandoned":
                assert bytes_held()
            else:
                eventually(log)
        eventually(log)
        eventually(lambda: not bytes_held(), seconds=5)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("timeouts", LIMITS, ids=["read", "total"])
@pytest.mark.parametrize("path", ROUTES)
def test_a_stalled_upload_ends(server, way, path, timeouts):
    server.add(Raw(b"{}"))
    way.http(timeouts=timeouts)
    with begin_post(way, b'{"model":', path, length=1000) as connection:
        response = HTTPResponse(connection)
        response.begin()
        # On another route, the total timeout also ends the request to the upstream.
        assert response.status == 408 or (timeouts.total and response.status == 504)
        response.close()
    eventually(lambda: not server.open_connections)


def test_a_request_that_stalls_in_its_headers_ends(way):
    way.http(timeouts=rillet.Timeouts(read=0.3))
    with socket.create_connection(("127.0.0.1", urlsplit(way.url).port), timeout=30) as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nhost: local")
        assert read_to_the_end(connection) == b""


@pytest.mark.parametrize("timeouts", [LIMITS[0], rillet.Timeouts(total=1)], ids=["read", "total"])
@pytest.mark.parametrize("path", ROUTES)
def test_a_stalled_reader_is_dropped(server, way, log, path, timeouts):
    def endless():
        yield wire.sse(wire.START, wire.start(0))
        while True:
            yield wire.sse(wire.text(0, "x" * 100_000))

    server.add(Raw(endless()))
    way.http(timeouts=timeouts)
    with begin_post(way, body_of(0), path) as connection:
        eventually(log)
        assert "ended=the_client_stopped_reading" in log()[0]
        eventually(lambda: not server.open_connections)
        assert not read_to_the_end(connection).endswith(b"0\r\n\r\n")


def test_a_stalled_reader_of_a_whole_message_is_dropped(server, way, log):
    server.add(Raw(json.dumps(wire.START["message"] | whole_text(12 * MIB)).encode()))
    way.http(timeouts=rillet.Timeouts(read=1))
    with begin_post(way, PLAIN):
        eventually(log)
    assert "status=200" in log()[0] and "ended=the_client_stopped_reading" in log()[0]


def whole_text(size):
    return {"content": [{"type": "text", "text": "x" * size}], "stop_reason": "end_turn"}


def test_an_upstream_that_stops_reading_an_upload_is_a_504(way):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        way.http(f"http://127.0.0.1:{deaf.getsockname()[1]}", timeouts=rillet.Timeouts(write=0.3))
        with begin_post(way, b"x", "/v1/files", length=32 * MIB + 1) as connection:
            sending = in_thread(lambda: connection.sendall(bytes(32 * MIB)))
            assert connection.recv(MIB).startswith(b"HTTP/1.1 504")
            sending.exception(30)
