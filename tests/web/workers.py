"""Real uvicorn processes, one after another on the same port."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from support.shells import eventually

HERE = Path(__file__).parent
CHAT = HERE.parents[1] / "examples/chat"


def require(is_installed, name):
    if not is_installed:
        stop = pytest.fail if os.environ.get("RILLET_REQUIRE_CLIENTS") else pytest.skip
        stop(f"{name} is not installed: see the web tests in .ci/run")


class Workers:
    def __init__(self, folder, app_dir, app, upstream=None):
        """With no `upstream` there is no key."""
        self.folder, self._arguments = folder, ["--app-dir", app_dir, app]
        self._env = dict(os.environ)
        if upstream:
            self._env |= {"ANTHROPIC_BASE_URL": upstream.url, "ANTHROPIC_API_KEY": "dummy-key"}
        # Bound but not listening, it keeps the port ours while no worker is up.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None

    def start(self, *options):
        command = [sys.executable, "-m", "uvicorn", *self._arguments, "--port", str(self.port)]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*command, *options], env=self._env, cwd=self.folder, stdout=log, stderr=log
            )
        eventually(self._is_up, 60)
        return self

    def _is_up(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self.port)):
                return False
        return httpx2.get(f"{self.url}/nothing", timeout=60).status_code == 404

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def terminate(self):
        self.process.terminate()
        self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            if self.process:
                self.terminate()  # which ends its own workers too
        finally:
            if self.process:
                self.kill()
            self._reserved.close()
