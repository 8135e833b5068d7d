import os

import pytest
from hypothesis import settings
from support.shells import SHELLS, Shell

from rillet.testing import FakeServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# At import, so that no fixture of any scope and no child process sees the machine's settings.
for name in list(os.environ):
    if name.startswith("ANTHROPIC_") or name.upper().endswith("_PROXY"):
        del os.environ[name]


@pytest.fixture
def server():
    with FakeServer() as fake:
        yield fake


@pytest.fixture(params=SHELLS)
def connect(request, server):
    """Makes a client for `server`. The test runs once for each shell and transport."""
    shell = Shell(request.param, server)
    yield shell
    shell.close()
