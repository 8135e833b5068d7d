import socket

import pytest
from support.platforms import PlatformServer
from support.shells import Shell


@pytest.fixture
def server():
    with PlatformServer() as fake:
        yield fake


@pytest.fixture(params=["sync", "async"])
def connect(request, server):
    """The other shells differ only in how they send a request, which one test here covers."""
    shell = Shell(request.param, server)
    yield shell
    shell.close()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Should a credential library ever call out, the test fails before a packet leaves."""
    resolve, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError("tests stay on loopback")
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others
