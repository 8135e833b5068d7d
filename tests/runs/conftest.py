import pytest
from support.redis_server import RedisServer
from support.shells import Shell

import rillet


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    redis = request.getfixturevalue("redis")
    redis.client.flushall()
    return redis.url


@pytest.fixture(params=["sync", "async"])
def process(request, server, location):
    """Makes a client with a journal of its own on the one store, as another process has."""
    shell = Shell(request.param, server)

    def make(lease=10, keep=3600, **options):
        return shell(journal=rillet.Journal(location, lease, keep), **options)

    yield make
    shell.close()
