"""A real redis-server on loopback, which a test can kill, freeze and start again."""

import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import redis

from support.shells import eventually

PASSWORD = "dummy-password"


def _reserved_port():
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved


@contextmanager
def redis_cluster(folder):
    """Three nodes, each with a third of the slots."""
    with ExitStack() as stack:
        nodes, buses = [], [stack.enter_context(_reserved_port()).getsockname()[1] for _ in "abc"]
        for number, bus in enumerate(buses):
            settings = {"enabled": "yes", "port": bus, "config-file": f"node-{number}.conf"}
            settings = {f"cluster-{name}": value for name, value in settings.items()}
            nodes.append(node := stack.enter_context(RedisServer(folder, **settings)))
            slots = 16384 * number // 3, 16384 * (number + 1) // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        eventually(lambda: all(map(_is_in_cluster, nodes)), seconds=60)
        yield nodes


def _is_in_cluster(node):
    return node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok"


class RedisServer:
    def __init__(self, folder, **settings):
        self._settings = settings
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not on the PATH; run the tests under .ci/with-redis")
        self._folder = folder
        # Held throughout, so that no other program gets the port while Redis is down.
        self._reserved = _reserved_port()
        self.port = self._reserved.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": PASSWORD}
        settings |= self._settings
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
