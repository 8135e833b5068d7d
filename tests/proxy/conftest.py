import socket

import pytest
from proxy_harness import WAYS, Way
from support.shells import eventually


@pytest.fixture(params=WAYS)
def way(request, server):
    """The test runs once through each transport, and once through the proxy."""
    way = Way(request.param, server.url)
    yield way
    way.close()
    eventually(lambda: not server.open_connections)


@pytest.fixture
def closed_url():
    """A port of our own that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
