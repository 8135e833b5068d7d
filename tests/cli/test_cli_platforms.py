"""`--platform`, and the replay of what a platform sent."""

import pytest
from cli_harness import KEY
from support.platforms import PlatformServer, chunk, is_signed
from support.wire import STORY, saying

from rillet.testing import Cut, Reply


@pytest.fixture
def server():
    with PlatformServer() as fake:
        yield fake


def test_a_cut_answer_on_bedrock_is_continued_recorded_and_replayed(server, run):
    server.add(Cut(after="March"), Reply(STORY))
    aws = {"AWS_REGION": "r", "AWS_ACCESS_KEY_ID": "KEY", "AWS_SECRET_ACCESS_KEY": "secret"}
    aws["ANTHROPIC_BEDROCK_BASE_URL"] = server.url
    done = run("--platform", "bedrock", "--record", "r.sse", "hi", **aws)
    assert (done.returncode, done.stdout) == (0, STORY + "\n")
    assert server.received[0].path.startswith("/model/global.anthropic.claude-")
    assert [is_signed(request, "secret") for request in server.received] == [True, True]
    assert KEY not in repr(server.received)
    assert run("replay", "r.sse").stdout == STORY + "\n"


def test_a_binary_body_replays(run):
    done = run("replay", "-", stdin=b"".join(map(chunk, saying("Héllo"))))
    assert (done.returncode, done.stdout, done.stderr) == (0, "Héllo\n", "")


def test_a_missing_setting_is_named_as_a_variable(run):
    done = run("--platform", "vertex", "hi")
    assert done.returncode == 2
    assert "Set the environment variable CLOUD_ML_REGION." in done.stderr
