import asyncio
import socket
import ssl
import subprocess
import sys

import pytest
import trustme
from support.shells import quick_retry
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, Status


@pytest.fixture(params=["sync", "async"])
def ask(request):
    """Through rillet's own transports, which read the environment."""

    def blocking(**options):
        with rillet.Client(**options) as client:
            return client.messages.create(**ASK).text

    async def awaiting(**options):
        async with rillet.AsyncClient(**options) as client:
            return (await client.messages.create(**ASK)).text

    return blocking if request.param == "sync" else lambda **o: asyncio.run(awaiting(**o))


@pytest.fixture
def private_ca(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with FakeServer(Reply("Secure"), tls=context) as server:
        yield server, str(tmp_path / "ca.pem")


def test_a_private_ca_is_trusted_once_named(private_ca, monkeypatch, ask):
    server, path = private_ca
    monkeypatch.setenv("SSL_CERT_FILE", path)
    assert ask(base_url=server.url) == "Secure"


def test_a_bad_certificate_is_not_retried(private_ca, ask):
    with pytest.raises(rillet.APIConnectionError, match="SSL_CERT_FILE") as caught:
        ask(base_url=private_ca[0].url)
    assert len(caught.value.attempts) == 1


def test_proxy_variables_are_obeyed(server, monkeypatch, ask):
    with FakeServer(Reply("By proxy")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//user:word@"))
        assert ask(base_url=server.url) == "By proxy"
        assert proxy.requests[0].path == f"{server.url}/v1/messages"
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic dXNlcjp3b3Jk"
        monkeypatch.setenv("NO_PROXY", "example.invalid,127.0.0.1")
        server.add(Reply("Direct"))
        assert ask(base_url=server.url) == "Direct"


def test_a_refused_connection_is_retried_and_then_names_the_url(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(rillet.APIConnectionError, match=f"connect to {url}") as caught:
            connect(base_url=url, retry=quick_retry(max_retries=2)).messages.create(**ASK)
    assert [attempt.outcome for attempt in caught.value.attempts] == ["unreachable"] * 3


def test_a_url_that_httpx2_cannot_parse_is_a_usage_error(ask):
    with pytest.raises(rillet.UsageError, match="Invalid IPv4"):
        ask(base_url="http://127.0.0.999", api_key="dummy-key")


def test_a_connection_is_reused_after_a_finished_answer(server, connect, monkeypatch):
    # On a loaded machine the body's end may come later than the usual moment.
    monkeypatch.setattr("rillet._core.attempt._LINGER_SECONDS", 10)
    server.add(Reply("One"), Status(500), Reply("Two"), Reply("Three"))
    client = connect()
    for _ in range(2):
        with client.messages.stream(**ASK) as stream:
            list(stream.text_stream)
    client.messages.create(**ASK)
    assert (len(server.requests), server.connections) == (4, 1)


def test_redirects_are_not_followed(server, connect):
    with FakeServer() as elsewhere:
        server.add(Status(307, headers={"location": f"{elsewhere.url}/v1/messages"}))
        with pytest.raises(rillet.APIStatusError, match="Redirects are not followed"):
            connect().messages.create(**ASK)
        assert not elsewhere.connections


def test_sockets_have_keep_alive(server, monkeypatch, ask):
    options = []
    original = socket.socket.setsockopt

    def note(self, *option):
        options.append(option)
        original(self, *option)

    monkeypatch.setattr(socket.socket, "setsockopt", note)
    server.add(Reply("Hi"))
    ask(base_url=server.url)
    assert (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1) in options


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # the first loop's idle connection
def test_an_async_client_outlives_an_event_loop(server):
    server.add(Reply("One"), Reply("Two"))
    client = server.async_client()
    assert [asyncio.run(client.messages.create(**ASK)).text for _ in range(2)] == ["One", "Two"]


def test_a_forked_process_makes_a_connection_of_its_own(server):
    server.add(Reply("Parent"), Reply("Child"), Reply("Parent again"))
    program = f"""
import os, rillet
client = rillet.Client(base_url={server.url!r})
ask = lambda: print(client.messages.create(**{ASK!r}).text, flush=True)
ask()
if os.fork():
    os.wait()
ask()
client.close()
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert (said, server.connections) == ("Parent\nChild\nParent again\n", 2)


def test_no_certificates_are_loaded_for_plain_http(server, monkeypatch, ask, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    server.add(Reply("Hi"))
    assert ask(base_url=server.url) == "Hi"
    with pytest.raises(rillet.UsageError, match="SSL_CERT_FILE"):
        ask(base_url=server.url.replace("http", "https"))
