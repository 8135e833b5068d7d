"""A real redis-server on loopback, which a test can kill, freeze and start again."""

import shutil
import signal
import socket
import subprocess

import pytest
import redis

from support.shells import eventually

PASSWORD = "dummy-password"


class RedisServer:
    def __init__(self, folder):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not on the PATH; run the tests under .ci/with-redis")
        self._folder = folder
        # Held throughout, so that no other program gets the port while Redis is down.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": PASSWORD}
        arguments = [part for name, value in settings.items() for part in (f"--{name}", str(value))]
        command = ["redis-server", *arguments]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(self._listens)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def limits(self):
        return self.client.keys("rillet:limit:*:" + "[0-9a-f]" * 32)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._reserved.close()
