import ssl

import aiohttp
import httpx2
import pytest
import trustme
from loopback import Listener
from support.shells import Blocking, Loop, quick_retry

import rillet

TRANSPORTS = ["sync", "sync-callers", "async", "async-callers", "aiohttp"]


@pytest.fixture(scope="session")
def authority():
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    with ca.cert_pem.tempfile() as path:
        yield path, context


@pytest.fixture
def tls(authority, monkeypatch):
    """A server's context, whose certificate the clients trust."""
    monkeypatch.setenv("SSL_CERT_FILE", authority[0])
    return authority[1]


@pytest.fixture
def listen():
    listeners = []

    def start(handle, tls=None):
        listeners.append(Listener(handle, tls))
        return listeners[-1]

    yield start
    for listener in listeners:
        listener.close()


@pytest.fixture(params=TRANSPORTS)
def client_for(request, authority, tls, monkeypatch):
    """Makes a client for a URL. The test runs once for each transport."""
    kind, loop, closers = request.param, Loop(), []
    trusting = ssl.create_default_context(cafile=authority[0])

    def aiohttp_session(**options):
        connector = aiohttp.TCPConnector(ssl=trusting)
        return aiohttp.ClientSession(connector=connector, **options)

    def make(url, proxy=None, http_options=(), **options):
        http, http_options = None, dict(http_options, proxy=proxy)
        if kind == "sync-callers":
            http = httpx2.Client(**http_options)
            closers.append(http.close)
        elif kind == "async-callers":
            http = httpx2.AsyncClient(**http_options)
            closers.append(lambda: loop.call(http.aclose))
        elif kind == "aiohttp":
            http = loop.call(aiohttp_session, **http_options)
            closers.append(lambda: loop.call(http.close))
        elif proxy:
            monkeypatch.setenv("ALL_PROXY", proxy)
        options = {"base_url": url, "api_key": "dummy-key", "retry": quick_retry()} | options
        if kind.startswith("sync"):
            client = rillet.Client(http_client=http, **options)
        else:
            client = Blocking(loop, rillet.AsyncClient(http_client=http, **options))
        closers.append(client.close)
        return client

    make.kind = kind
    yield make
    for close in reversed(closers):
        close()
    assert not loop.close()
