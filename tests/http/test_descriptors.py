"""A call that lacks a file descriptor waits for one, and the wait counts for nothing."""

import errno
import json
import os
import socket
import ssl
import subprocess
import sys
import time
from itertools import chain, repeat
from pathlib import Path

import httpx2
import pytest
from loopback import MESSAGE, socks
from support.shells import eventually, in_thread
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Raw, Reply, ToolCall

every_kind = pytest.mark.parametrize(
    "kind", ["sync", "sync-callers", "async", "async-callers", "aiohttp"]
)
own_kinds = pytest.mark.parametrize("kind", ["sync", "async"])
WORDS = os.strerror(errno.EMFILE)


@pytest.fixture(autouse=True)
def no_earlier_shortage(monkeypatch):
    monkeypatch.setattr("rillet._http.connections._short_until", 0.0)


def run(*arguments):
    command = [sys.executable, Path(__file__).with_name("short_of_descriptors.py"), *arguments]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=100))


def answer_slowly(request):
    time.sleep(0.1)
    return Reply("Hi")


@every_kind
def test_more_calls_than_descriptors(tls, kind):
    with FakeServer(respond=answer_slowly, tls=tls) as server:
        assert run("crowd", kind, server.url, "48") == ["complete"] * 48
        assert len(server.requests) == 48


@every_kind
def test_a_name_lookup_and_the_first_imports_wait(server, kind):
    server.add(Reply("Hi"))
    assert run("none_at_first", kind, server.url.replace("127.0.0.1", "localhost")) == ["complete"]


@own_kinds
def test_the_certificates_and_a_proxys_package_wait(listen, tls, monkeypatch, kind):
    proxy = listen(socks)
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy.address}")
    with FakeServer(Reply("Hi"), tls=tls) as server:
        assert run("none_at_first", kind, server.url) == ["complete"]
    assert proxy.connections == 1


@pytest.mark.parametrize(("kind", "limit"), [("sync", "total"), ("async", "max_wait")])
def test_the_wait_ends_with_an_error_that_says_what_to_do(server, kind, limit):
    name, text, attempts = run("none_ever", kind, server.url, limit)
    assert (name, attempts) == ("APIConnectionError", 1)
    assert "no file descriptor" in text
    assert "ulimit -n" in text


@own_kinds
@pytest.mark.parametrize("idle_kind", ["sync", "async"])
def test_another_clients_idle_connections_make_room(idle_kind, kind):
    with FakeServer(respond=answer_slowly) as server:
        assert run("idle_elsewhere", idle_kind, kind, server.url) == ["complete"]


def test_reading_an_answer_needs_no_descriptor(server):
    """By then the call cannot wait, so no module or codec may be loaded that late."""
    half_a_pair = json.dumps(MESSAGE | {"content": [{"type": "text", "text": "\ud83d"}]})
    page = "<html><title>Down &amp; out</title></html>"
    server.add(
        Raw(half_a_pair.encode(), headers={"content-type": "application/json"}),
        Reply("Two"),
        Reply("Three"),
        Reply(ToolCall("add", '{"a": 1'), stop_reason="max_tokens"),
        Raw(page.encode(), status=502),
    )
    *said, error = run("read_with_the_last_one", server.url)
    assert said == ["\ufffd", "Two", "message_stop", "truncated"]
    assert "Down & out" in error


def client_that_fails(errors):
    """With each of `errors` in turn. Returns the client, and the list of its tries."""
    tries, errors = [], iter(errors)

    def handle(request):
        tries.append(request)
        if error := next(errors, None):
            raise httpx2.ConnectError("All connection attempts failed") from error
        return httpx2.Response(200, json=MESSAGE)

    http = httpx2.Client(transport=httpx2.MockTransport(handle))
    return rillet.Client(base_url="http://127.0.0.1:1", http_client=http, max_retries=0), tries


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENFILE, "The system's table is full"),
        ExceptionGroup("two addresses", [ConnectionRefusedError(), OSError(errno.EMFILE, "")]),
        OSError(f"Multiple exceptions: [Errno 24] {WORDS}, [Errno 111] Connection refused"),
        ImportError(f"cannot open shared object file: {WORDS}"),
    ],
    ids=["ENFILE", "group", "sum", "C module"],
)
def test_each_form_of_the_lack_is_waited_out_in_silence(error):
    client, tries = client_that_fails([error, error])
    stream = client.messages.stream(**ASK)
    assert "retry" not in [event.type for event in stream.events()]
    assert (len(tries), len(stream.get_final_message().attempts)) == (3, 1)


@pytest.mark.parametrize(
    "error", [socket.gaierror(socket.EAI_NONAME, "Not known"), ssl.SSLCertVerificationError()]
)
def test_an_error_that_may_hide_a_lack_is_doubted_only_during_one(monkeypatch, error):
    with pytest.raises(rillet.APIConnectionError):
        client_that_fails([error])[0].messages.create(**ASK)
    lack = OSError(errno.EMFILE, WORDS)
    assert client_that_fails([lack, error])[0].messages.create(**ASK).text == "Hi"
    monkeypatch.setattr("rillet._http.connections._SHORTAGE_SECONDS", 0.2)
    with pytest.raises(rillet.APIConnectionError, match=r"Could not connect|is not trusted"):
        client_that_fails(chain([lack], repeat(error)))[0].messages.create(**ASK)


def test_close_ends_the_wait():
    client, tries = client_that_fails(repeat(OSError(errno.EMFILE, WORDS)))
    stream = client.messages.stream(**ASK)
    reading = in_thread(stream.until_done)
    eventually(lambda: len(tries) > 1)
    stream.close()
    assert isinstance(reading.exception(20), rillet.StreamClosedError)
