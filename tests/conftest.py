import compileall
import os
import signal

import pytest
from hypothesis import settings
from support.shells import SHELLS, Shell

import rillet
from rillet._core.pace import Pace
from rillet.testing import FakeServer

# Where Python is told to write no bytecode, each child process would compile the package anew.
compileall.compile_dir(os.path.dirname(rillet.__file__), quiet=2)

# A shell's background job ignores Ctrl-C, and the tests' child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# At import, so that no fixture of any scope and no child process sees the machine's settings.
for name in list(os.environ):
    prefixes = ("ANTHROPIC_", "AWS_", "GOOGLE_", "GCLOUD_", "CLOUD_ML_", "CLOUDSDK_")
    if name.startswith(prefixes) or name.upper().endswith("_PROXY"):
        del os.environ[name]
# Without these, botocore and google-auth would read the user's files and try a metadata address.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": os.devnull,
}


@pytest.fixture
def server():
    with FakeServer() as fake:
        yield fake


@pytest.fixture
def no_probes(monkeypatch):
    """A pause then holds back every call, which shows plainly who shares it."""
    paused_until = Pace.paused_until
    monkeypatch.setattr(Pace, "paused_until", lambda pace, is_retry=True: paused_until(pace))


@pytest.fixture(params=SHELLS)
def connect(request, server):
    """Makes a client for `server`. The test runs once for each shell and transport."""
    shell = Shell(request.param, server)
    yield shell
    shell.close()
