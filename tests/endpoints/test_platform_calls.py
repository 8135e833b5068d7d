"""Every kind of call and of recovery, on each platform and through each shell."""

import pytest
from support.platforms import ARGUMENTS, ARN, is_signed, platform
from support.shells import SHELLS
from support.wire import ASK, STORY, folded_text

import rillet
from rillet.testing import Cut, ErrorEvent, Reply, Stall, Status, Thinking, ToolCall

every_platform = pytest.mark.parametrize("name", ARGUMENTS)


@every_platform
def test_a_stream_a_whole_message_and_a_count(connect, server, name):
    server.add(Reply(Thinking("Hm."), STORY), Reply("Grüße 🙂"))
    messages = connect(platform=platform(name)).messages
    with messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY
        assert stream.get_final_message().attempts[0].request_id == "req_fake_1"
    assert messages.create(**ASK).text == "Grüße 🙂"
    prompt = {"model": "m", "messages": ASK["messages"]}
    count = messages.count_tokens(**prompt).input_tokens
    with server.client() as direct:
        assert count == direct.messages.count_tokens(**prompt).input_tokens > 0


@every_platform
def test_a_tool_loop_with_a_cut_call_runs_the_tool_once(connect, server, name):
    ran = []

    @rillet.tool
    def save(text: str) -> str:
        """Save a text."""
        ran.append(text)
        return "saved"

    server.add(Cut(after="two counties"), Reply("Saving.", ToolCall("save", {"text": STORY})))
    server.add(Reply("Done."))
    with connect(platform=platform(name)).messages.run_tools(**ASK, tools=[save]) as run:
        assert run.get_final_message().text == "Done."
    assert (ran, len(server.received)) == ([STORY], 3)


@every_platform
@pytest.mark.parametrize("recovery", ["continue", "prefill", "restart"])
def test_each_way_to_recover_from_each_fault(server, name, recovery):
    faults = [Cut(after="March"), Cut(after="grey", clean=True), ErrorEvent(after="mills")]
    server.add(Status(503), *faults, Reply(STORY))
    retry = rillet.Retry(5, network_delay=0, status_delay=0)
    client = server.client(platform=platform(name), recovery=recovery, retry=retry)
    with client.messages.stream(**ASK) as stream:
        assert folded_text(stream.events()) == STORY
    turns = {"continue": 3, "prefill": 2, "restart": 1}[recovery]
    assert (len(server.received), len(server.received[-1].body["messages"])) == (5, turns)


def test_pings_in_frames_are_no_progress(server):
    server.add(Stall(after="March", ping_every=0.01), Reply(STORY))
    client = server.client(platform=platform("Bedrock"), timeouts=rillet.Timeouts(progress=0.3))
    with client.messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY
        assert stream.get_final_message().attempts[0].outcome == "timeout"


@pytest.mark.parametrize("connect", SHELLS, indirect=True)
@pytest.mark.parametrize("model", [ARN, "a b;c+d@é"])
def test_botocore_verifies_a_first_request_and_its_continuation(connect, server, model):
    server.add(Cut(after="March"), Reply(STORY))
    client = connect(platform=platform("Bedrock"), default_query={"team": "a b:c/d"})
    with client.messages.stream(**ASK | {"model": model}) as stream:
        assert "".join(stream.text_stream) == STORY
    first, continuation = server.received
    assert first.body != continuation.body
    assert is_signed(first) and is_signed(continuation)
    assert not is_signed(first, "another secret")


@every_platform
def test_anthropics_credentials_and_address_stay_out_of_it(server, monkeypatch, name):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-variable")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "sk-ant-token")
    server.add(Reply("One"), Reply("Two"))
    with rillet.Client(platform=platform(name), base_url=server.url) as client:
        client.messages.create(**ASK)
    anthropic = server.client(api_key="sk-ant-argument", base_url=f"{server.url}/anthropic")
    anthropic.with_options(platform=platform(name, base_url=server.url)).messages.create(**ASK)
    assert [request.path.startswith("/anthropic") for request in server.received] == [False] * 2
    assert "sk-ant" not in repr(server.received)


@every_platform
def test_there_is_no_model_list(server, name):
    with pytest.raises(rillet.UsageError, match=f"{name} has no model list"):
        server.client(platform=platform(name)).models.list()
    assert not server.received


@every_platform
@pytest.mark.parametrize("model", ["", ".", "..", "..;x", None])
def test_a_model_that_would_change_the_path_is_refused(server, name, model):
    with pytest.raises(rillet.UsageError, match="model must be"):
        server.client(platform=platform(name)).messages.create(**ASK | {"model": model})
