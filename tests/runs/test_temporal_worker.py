"""examples/temporal_worker.py, with a real Temporal server."""

import asyncio
import os
import shutil
import socket
import subprocess

import pytest
from support.journals import HALF, results_in
from support.programs import Example
from support.shells import eventually
from support.wire import STORY

import rillet
from rillet.testing import Reply, Stall, Status, ToolCall

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not shutil.which("temporal"):
        pytest.skip("temporal is not on the PATH; run the tests under .ci/with-temporal")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    command += ["--port", str(port), "--disable-config-file", "--disable-config-env"]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    home = str(tmp_path_factory.mktemp("temporal"))
    env = {"PATH": os.environ["PATH"], "HOME": home, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as temporal:
        try:
            assert any(f":{port}" in line for line in temporal.stdout), "Temporal did not start"
            yield f"127.0.0.1:{port}"
        finally:
            temporal.kill()


@pytest.fixture
def example(server, tmp_path):
    with Example("temporal_worker.py", server, tmp_path) as example:
        yield example


async def attempt_after_some_heartbeats(address):
    from temporalio.client import Client

    temporal, beats = await Client.connect(address), set()
    (running,) = [each async for each in temporal.list_workflows("ExecutionStatus='Running'")]
    async with asyncio.timeout(30):
        while len(beats) < 3:
            described = await temporal.get_workflow_handle(running.id).describe()
            (activity,) = described.raw_description.pending_activities
            beats.add(activity.last_heartbeat_time.ToNanoseconds())
            await asyncio.sleep(0.2)
    return activity.attempt


def test_a_second_worker_finishes_the_answer(address, example, server, tmp_path):
    server.add(Reply(ToolCall("refund", {"order": 17})), Stall(after=HALF), Reply(STORY))
    runs = server.client(journal=rillet.Journal(tmp_path / "runs.db")).runs
    first = example.start("--temporal", address)
    asker = example.start("--temporal", address, "--ask", "Refund order 17.")
    eventually(lambda: any(HALF in str(runs.get(run.id).messages) for run in runs.list()), 60)
    second = example.start("--temporal", address)
    assert asyncio.run(attempt_after_some_heartbeats(address)) == 1
    first.kill()

    assert asker.communicate(timeout=60)[0] == f"{STORY}\n"
    second.kill()
    assert (first.stdout.read(), second.stdout.read()) == ("Refunded order 17.\n", "")
    *_, last = (request.body["messages"] for request in server.requests)
    assert (len(server.requests), last[3]["content"][0]["text"]) == (3, HALF)
    assert results_in(last) == ["The refund is on its way."]


def test_only_a_transient_error_is_tried_again(address, example, server):
    example.start("--temporal", address)
    server.add(Status(529, headers={"x-should-retry": "false"}), Status(401), Reply("Too late."))
    done = example.run("--temporal", address, "--ask", "Hello")
    assert (done.returncode, len(server.requests)) == (1, 2)
    assert "AuthenticationError" in done.stderr and "Check the API key" in done.stderr
