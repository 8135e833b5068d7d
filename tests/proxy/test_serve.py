"""What is particular to the proxy."""

import gzip
import json
import logging
import socket
import ssl
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme
from proxy_harness import KEY, STREAMED, TURN, events_in, read_stream, text_in
from support import wire
from support.shells import eventually
from support.wire import ASK, STORY

from rillet._proxy import downstream, relay
from rillet._proxy.server import listen, url_of
from rillet.testing import Cut, FakeServer, Raw, Reply, Stall, Status

pytestmark = pytest.mark.parametrize("way", ["proxy"], indirect=True)


def connect_to(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)


def status_for(url, head):
    with connect_to(url) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode("latin-1"))
        return int(connection.recv(1 << 16).split()[1])


def error_of(response):
    assert response.json()["type"] == "error"
    return response.status_code, response.json()["error"]["type"]


def test_the_health_route_asks_nothing_of_the_upstream(server, way):
    assert way.http().get("/health").json() == {"status": "ok"}
    assert not server.requests


def test_messages_is_served_without_v1_and_under_the_upstreams_path(server, way):
    server.add(Cut(), Reply(STORY))
    response = way.http(f"{server.url}/gateway").post("/messages", json=ASK)
    assert response.json()["content"][0]["text"] == STORY
    assert server.requests[0].path == "/gateway/v1/messages"


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=len)
def test_a_body_that_is_not_a_json_object_is_refused(server, way, content):
    response = way.http().post("/v1/messages", content=content)
    assert error_of(response) == (400, "invalid_request_error")
    assert not server.requests


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(way):
    way.http()
    head = "POST /v1/messages HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ncontent-length"
    assert status_for(way.url, f"{head}: {(128 << 20) + 1}") == 413
    assert status_for(way.url, f"{head}: {128 << 20}") == 100


def test_the_limit_holds_for_a_body_of_unknown_length(way, monkeypatch):
    monkeypatch.setattr(downstream, "MAX_REQUEST_BYTES", 1000)
    http, packed = way.http(), gzip.compress(b" " * 1001)
    chunked = http.post("/v1/messages", content=iter([b" " * 1001]))
    compressed = http.post("/v1/messages", content=packed, headers={"content-encoding": "gzip"})
    assert error_of(chunked) == error_of(compressed) == (413, "request_too_large")


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/files"])
def test_an_upstream_that_is_down_is_a_502(way, closed_url, path):
    response = way.http(closed_url).post(path, json=ASK)
    assert error_of(response) == (502, "api_error")
    assert closed_url in response.text


def test_a_download_that_is_cut_does_not_end_cleanly(server, way):
    server.add(Raw(b"half a file", ending="drop"))
    with pytest.raises(httpx2.RemoteProtocolError):
        way.http().get("/v1/files/1/content")


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]", 200), ("site.test", 403), ("127.0.0.1.test", 403), ("[", 403)],
)
def test_a_foreign_host_is_refused(way, host, status):
    assert way.http().get("/v1/models", headers={"host": host}).status_code == status


def test_no_path_or_header_leads_to_another_host(server, way):
    with FakeServer() as other:
        http, place = way.http(), other.url.removeprefix("http://")
        paths = [
            f"{start}{place}/v1/models" for start in ("http://", "//", "/@", "@", "/\\", "/../")
        ]
        heads = [f"GET {path} HTTP/1.1\r\nhost: localhost" for path in paths]
        heads += [f"CONNECT {place} HTTP/1.1\r\nhost: {place}"]
        heads += [f"GET /v1/models HTTP/1.1\r\nhost: {place}\r\nx-forwarded-host: {place}"]
        statuses = [status_for(way.url, head) for head in heads]
        assert statuses == [400, 200, 200, 400, 200, 400, 400, 200]
        server.add(*[Raw(status=307, headers={"location": f"{other.url}/v1/messages"})] * 2)
        assert http.post("/v1/messages", json=ASK).status_code == 307
        assert http.get("/v1/models").status_code == 307
        assert not other.connections


def test_no_cookie_or_login_is_lent(server, way, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login someone password dummy")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.add(Reply("One", headers={"set-cookie": "session=1"}), Reply("Two"))
    http = way.http(server.url.replace("127.0.0.1", "localhost"))
    http.post("/v1/messages", json=ASK)
    http.cookies.clear()
    http.post("/v1/messages", json=ASK)
    http.get("/v1/models")
    assert not any({"cookie", "authorization"} & sent.headers.keys() for sent in server.requests)


def test_a_private_ca_is_trusted_only_through_the_environment(way, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with FakeServer(Reply(STORY), tls=tls) as secure:
        refusal = way.http(secure.url).post("/v1/messages", json=ASK)
        assert refusal.status_code == 502 and "SSL_CERT_FILE" in refusal.text
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert way.http(secure.url).post("/v1/messages", json=ASK).is_success


def test_the_upstream_is_reached_through_the_environments_proxy(
    server, way, closed_url, monkeypatch
):
    server.add(Reply(STORY))
    monkeypatch.setenv("HTTP_PROXY", server.url.replace("//", "//me:pass@"))
    url = way.start_proxy(closed_url)
    assert httpx2.post(f"{url}/v1/messages", json=ASK, trust_env=False).is_success
    assert server.requests[0].path == f"{closed_url}/v1/messages"
    assert server.requests[0].headers["proxy-authorization"] == "Basic bWU6cGFzcw=="


def test_a_header_that_is_not_ascii_does_no_harm(server, way):
    server.add(Reply(STORY, headers={"x-from": "Zoë"}))
    response = way.http().post("/v1/messages", json=ASK, headers={"x-to": "Zoë".encode()})
    assert response.headers["x-from"] == "Zoë"
    assert server.requests[0].headers["x-to"].encode("latin-1") == "Zoë".encode()


def test_an_upstream_that_leads_back_is_named(way):
    listener = listen("127.0.0.1", 0)
    http = way.http(url_of(listener))
    way.start_proxy(way.url, listener)
    response = http.post("/v1/messages", json=ASK)
    assert response.status_code == 508 and "leads back to the proxy" in response.text


def test_pings_cover_a_wait_and_a_failure_then_comes_as_an_event(server, way, monkeypatch):
    monkeypatch.setattr(relay, "PING_SECONDS", 0.01)
    server.add(Status(429, retry_after=0.5), Status(401))
    with way.http().stream("POST", "/v1/messages", json=STREAMED) as response:
        (*pings, last), is_whole = read_stream(response)
    assert response.status_code == 200 and "retry-after" not in response.headers
    assert pings and all(ping == wire.PING for ping in pings)
    assert last["error"]["type"] == "authentication_error" and not is_whole


def test_a_turn_that_was_let_go_still_ends_whole(server, way, monkeypatch):
    for name in ("PING_SECONDS", "HOLD_SECONDS"):
        monkeypatch.setattr(relay, name, 0.01)
    server.add(Stall(after="towns", seconds=0.3), TURN)
    events = events_in(way.http().post("/v1/messages", json=STREAMED).content)
    assert text_in(events) == STORY and events[-1] == wire.STOP


@pytest.mark.parametrize("request_body", [ASK, STREAMED], ids=["plain", "streamed"])
def test_a_client_that_leaves_before_any_output_ends_the_call(server, way, request_body):
    server.add(Stall(before_headers=True), TURN)
    way.http()
    content = json.dumps(request_body)
    head = f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}"
    with connect_to(way.url) as connection:
        connection.sendall(f"{head}\r\n\r\n{content}".encode())
        eventually(lambda: server.requests)
    eventually(lambda: not server.open_connections)


def test_a_slow_client_slows_the_upstream(server, way):
    piece, sent = wire.sse(wire.text(0, "x" * 100_000)), []

    def endless():
        yield wire.sse(wire.START, wire.start(0))
        while True:
            sent.append(len(piece))
            yield piece

    def has_stopped():
        before = len(sent)
        for _ in range(30):  # each is a turn of the proxy's loop, however busy the machine is
            http.get("/health")
        return len(sent) == before

    server.add(Raw(endless()))
    http = way.http()
    with http.stream("POST", "/v1/messages", json=STREAMED):
        eventually(has_stopped)
        assert sum(sent) < 64 << 20  # what the sockets' buffers hold
        assert server.open_connections == 1


def test_the_log_has_one_line_for_a_call_and_no_secret(server, way, caplog):
    caplog.set_level(logging.INFO, "rillet.serve")
    usage = {"input_tokens": 11, "output_tokens": 22}
    server.add(Status(529), Reply(STORY, usage=usage), Status(400, "Hello is a bad prompt"))
    http, headers = way.http(), {"x-api-key": KEY}
    http.post(f"/v1/messages?key={KEY}", json=STREAMED, headers=headers)
    http.post("/v1/messages", json=ASK | {"model": f"a\n\x1b{KEY}"}, headers=headers)
    assert status_for(way.url, f"GET / HTTP/1.1\r\nx-api-key : {KEY}") == 400

    def lines():
        return [r.message for r in caplog.records if r.name.startswith(("rillet.serve", "aiohttp"))]

    eventually(lambda: len(lines()) == 3)
    _, first, second = lines()
    assert first.startswith("POST /v1/messages model=m status=200 requests=2 time=")
    assert "input_tokens=11 output_tokens=22 failures=status_529" in first
    assert "incomplete" not in first + second
    assert "status=400" in second and second.isprintable()
    assert KEY not in first + second and "Hello" not in second


def test_the_log_says_when_a_count_is_incomplete(server, way, caplog):
    caplog.set_level(logging.INFO, "rillet.serve")
    server.add(Cut(after="mills"), Reply(STORY))
    way.http().post("/v1/messages", json=STREAMED)
    eventually(lambda: "usage=incomplete failures=dropped" in caplog.text)
