"""An answer that moves between Anthropic's API and a platform."""

import anthropic
import httpx2
import pytest
from support.platforms import ARGUMENTS, ARN, is_signed, platform
from support.shells import quick_retry
from support.wire import ASK, STORY

import rillet
from rillet.testing import Cut, FakeServer, Reply, Status, Thinking


@pytest.fixture
def failing():
    """Its answer is cut, and then it is overloaded."""
    script = Cut(after="two counties"), Status(529), Reply(Thinking("Hm."), STORY)
    with FakeServer(*script) as fake:
        yield fake


def test_a_cut_on_anthropics_api_is_continued_on_bedrock(connect, failing, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-variable")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-gateway-key: sk-ant-gateway")
    server.add(Reply(STORY))
    route = rillet.Route(platform=platform("Bedrock"), base_url=server.url, model=ARN)
    client = connect(failing, api_key="sk-ant-argument", failover=[route])
    with client.messages.stream(**ASK, extra_headers={"x-api-key": "sk-ant-call"}) as stream:
        assert "".join(stream.text_stream) == STORY
        attempts = stream.get_final_message().attempts
    assert [attempt.base_url for attempt in attempts] == [failing.url, failing.url, server.url]
    [request] = server.received
    thought, kept = request.body["messages"][1]["content"]
    assert thought["thinking"] == "Hm."
    assert "two counties" in kept["text"]
    assert is_signed(request) and "sk-ant" not in repr(request)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_cut_on_a_platform_is_continued_on_anthropics_api(server, name):
    server.add(Cut(after="two counties"), Status(503), Reply(STORY))
    with FakeServer(Reply(STORY)) as direct:
        route = rillet.Route(base_url=direct.url, api_key="sk-ant-route")
        client = server.client(platform=platform(name), failover=[route])
        with client.messages.stream(**ASK) as stream:
            assert "".join(stream.text_stream) == STORY
    [request] = direct.requests
    assert (request.headers["x-api-key"], len(request.body["messages"])) == ("sk-ant-route", 3)
    assert "dummy" not in repr(request).lower()


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_official_sdk_fails_over_to_a_platform_through_the_transport(failing, server, name):
    server.add(Reply(STORY))
    route = rillet.Route(platform=platform(name), base_url=server.url, model="theirs")
    http = httpx2.Client(transport=rillet.Transport(failover=[route], retry=quick_retry()))
    sdk = anthropic.Anthropic(base_url=failing.url, api_key="sk-ant-sdk", http_client=http)
    with sdk, sdk.beta.messages.stream(**ASK, betas=["a-beta"]) as stream:
        assert "".join(stream.text_stream) == STORY
    [request] = server.received
    assert "sk-ant" not in repr(request) and "?" not in request.path
    assert "a-beta" in (request.headers.get("anthropic-beta") or request.body["anthropic_beta"])
    assert name != "Bedrock" or is_signed(request)


@pytest.mark.parametrize(
    ("name", "model", "pinned", "sent"),
    [
        ("Bedrock", "claude-opus-5", "2023-06-01", "bedrock-2023-05-31"),
        ("Vertex", "claude-opus-5", "2023-06-01", "vertex-2023-10-16"),
        ("Vertex", "claude-sonnet-4-6", "2026-10-21", "2026-10-21"),
        ("Bedrock", ARN, "2026-10-21", "2026-10-21"),
        ("Bedrock", "claude-sonnet-4-6", "2026-10-21", "bedrock-2023-05-31"),  # it takes no other
    ],
)
def test_a_pinned_api_version_goes_along(failing, server, name, model, pinned, sent):
    server.add(Reply(STORY))
    route = rillet.Route(platform=platform(name), base_url=server.url, model=model)
    client = failing.client(failover=[route], default_headers={"anthropic-version": pinned})
    client.messages.stream(**ASK).until_done()
    assert server.received[0].body["anthropic_version"] == sent
