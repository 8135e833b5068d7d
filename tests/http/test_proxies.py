import socket
import sys
import threading

import httpx2
import pytest
from loopback import read_exactly, read_head, read_until_closed, respond, socks, tunnel
from support.shells import eventually, in_thread
from support.wire import ASK

import rillet
from rillet._http.connections import network_settings
from rillet.testing import FakeServer, Reply, Stall

HTTPX = ["sync", "sync-callers", "async", "async-callers"]
with_socks = pytest.mark.parametrize("client_for", HTTPX, indirect=True)
own_transports = pytest.mark.parametrize("client_for", ["sync", "async"], indirect=True)

ENTRIES = """* corp.example .corp.example *.corp.example *corp.example CORP.example rp.example
    corp.example:8443 corp.example:443 https://corp.example http://corp.example all://*.example
    localhost localhost:8443 10.1.2.3 10.1.2.3:8443 10.0.0.0/8 10.9.9.9/8 10.0.0.0/99 ::1 [::1]
    [::1]:8443 fd00::/8 corp.example/path bad:port <local> other.example,,10.1.2.3"""
HOSTS = """corp.example api.corp.example api.corp.example:8443 notcorp.example localhost
    a.localhost localhost:8443 10.1.2.3 10.1.2.3:8443 11.1.2.3 [::1] [::1]:8443 [fd00::5]"""


def test_no_proxy_means_to_rillet_serve_what_it_means_to_httpx2(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid")
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: pytest.fail("it connects"))
    monkeypatch.setattr(httpx2, "create_ssl_context", lambda: None)  # which is slow
    verdicts = set()
    for entry in ENTRIES.split():
        monkeypatch.setenv("NO_PROXY", f" {entry} ")
        with httpx2.Client(verify=False) as reference:
            for host in HOSTS.split():
                url = httpx2.URL(f"https://{host}")
                is_direct = reference._transport_for_url(url) is reference._transport
                assert (network_settings(str(url))[0] is None) == is_direct, (entry, host)
                verdicts.add(is_direct)
    assert verdicts == {True, False}


@own_transports
def test_a_range_in_no_proxy_is_reached_directly(server, listen, client_for, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    proxy = listen(read_until_closed)
    server.add(Reply("Direct"))
    assert client_for(server.url, proxy.url).messages.create(**ASK).text == "Direct"
    assert not proxy.connections


@with_socks
@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_answers_come_through_one_tunnel(listen, tls, client_for, scheme):
    proxy = listen(socks if scheme == "socks5" else tunnel, tls if scheme == "https" else None)
    with FakeServer(Reply("One"), Reply("Two"), tls=tls) as server:
        messages = client_for(server.url, f"{scheme}://{proxy.address}").messages
        assert messages.create(**ASK, system="x" * 1_000_000).text == "One"
        assert messages.stream(**ASK).get_final_text() == "Two"
        assert len(server.requests[0].body["system"]) == 1_000_000
    assert proxy.connections == 1


def test_the_read_timeout_applies_once_the_tunnel_is_made(listen, tls, client_for):
    with FakeServer(Stall(before_headers=True), Reply("Hi"), tls=tls) as server:
        timeouts = rillet.Timeouts(connect=None, read=0.2)
        client = client_for(server.url, listen(tunnel).url, timeouts=timeouts)
        assert client.messages.stream(**ASK).get_final_text() == "Hi"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_silent_proxy_meets_the_connect_timeout(listen, client_for, scheme):
    if (client_for.kind, scheme) == ("aiohttp", "socks5"):
        scheme = "https"  # it has no SOCKS, so this one is silent in its TLS handshake
    silent = listen(read_until_closed)
    timeouts = rillet.Timeouts(connect=0.1)
    proxy = f"{scheme}://{silent.address}"
    client = client_for("https://127.0.0.1:1", proxy, timeouts=timeouts, retry=rillet.Retry(0))
    with pytest.raises(rillet.APITimeoutError, match="connect timeout"):
        client.messages.create(**ASK)


def failure_through(client_for, proxy, scheme="https"):
    client = client_for(f"{scheme}://127.0.0.1:1", proxy.replace("//", "//user:secret-word@"))
    with pytest.raises(rillet.APIConnectionError) as caught:
        client.messages.create(**ASK)
    assert proxy.partition("//")[2] in str(caught.value)
    assert "secret-word" not in str(caught.value)
    return [attempt.outcome for attempt in caught.value.attempts]


def refusing_with(status):
    def refuse(sock):
        read_head(sock)
        respond(sock, status, {})
        read_until_closed(sock)

    return refuse


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_407_is_final_and_names_the_proxy(listen, client_for, scheme):
    proxy = listen(refusing_with("407 Proxy Authentication Required"))
    assert failure_through(client_for, proxy.url, scheme) == ["proxy_auth"]


def test_a_proxy_that_fails_is_retried_and_named(listen, client_for):
    assert (
        failure_through(client_for, listen(refusing_with("502 Bad Gateway")).url) == ["proxy"] * 4
    )
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert failure_through(client_for, proxy) == ["proxy"] * 4


@with_socks
@pytest.mark.parametrize(
    ("replies", "outcomes"),
    [
        ([b"HTTP/1.1 400 Bad Request\r\n\r\n"], ["proxy"] * 4),
        ([b"\x05\xff"], ["proxy_auth"]),
        ([b"\x05\x02", b"\x01\x01"], ["proxy_auth"]),
        ([b"\x05\x02", b"\x01\x00", b"\x05\x05\x00\x01" + bytes(6)], ["proxy"] * 4),
    ],
    ids=["not SOCKS", "no such login", "wrong login", "refused"],
)
def test_errors_of_a_socks_proxy(listen, client_for, replies, outcomes):
    closed = []

    def answer(sock):
        for reply in replies:
            sock.recv(1000)
            sock.sendall(reply)
        read_until_closed(sock)
        closed.append(sock)

    assert failure_through(client_for, f"socks5://{listen(answer).address}") == outcomes
    eventually(lambda: len(closed) == len(outcomes))


@own_transports
@pytest.mark.parametrize("phase", ["outer handshake", "CONNECT", "inner handshake", "answer"])
def test_close_interrupts_each_phase_behind_an_https_proxy(listen, tls, client_for, phase):
    blocked, closed = threading.Event(), threading.Event()

    def stall(sock):
        read_exactly(sock, 1)
        blocked.set()
        try:
            read_until_closed(sock)
        finally:
            closed.set()

    server = listen(stall, tls if phase == "answer" else None)
    handle = stall if phase in ("outer handshake", "CONNECT") else tunnel
    proxy = listen(handle, None if phase == "outer handshake" else tls)
    client = client_for(f"https://{server.address}", f"https://{proxy.address}")
    stream = client.messages.stream(**ASK)
    reading = in_thread(stream.until_done)
    assert blocked.wait(20)
    stream.close()
    assert isinstance(reading.exception(20), rillet.StreamClosedError)
    assert closed.wait(20)


@own_transports
def test_a_bad_proxy_address_is_refused_without_its_password(server, client_for):
    with pytest.raises(rillet.UsageError, match="not a proxy's URL") as caught:
        client_for(server.url, "ftp://user:secret-word@127.0.0.1").messages.create(**ASK)
    assert "secret-word" not in str(caught.value)


@own_transports
def test_a_socks_proxy_without_its_package_says_what_to_install(server, client_for, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(rillet.UsageError, match=r"httpx2\[socks\]"):
        client_for(server.url, server.url.replace("http", "socks5")).messages.create(**ASK)
