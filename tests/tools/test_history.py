"""A run's history is true, and can be sent, at whatever moment it is saved or the run ends."""

import copy
import itertools
import json

import msgspec
import pytest
from support.wire import ASK, STORY, of_type

import rillet
from rillet.testing import Cut, FakeServer, Reply, Stall, Thinking, ToolCall

DONE = Reply("Done")
QUESTION = {"role": "user", "content": "And then?"}
UNKNOWN, NOT_RUN = "may or may not have had its effect", "was not run"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def deploy(ran):
    @rillet.tool
    def deploy(site: str):
        ran.append(site)
        return f"{site} is up"

    return deploy


def deploying(*sites):
    return Reply(*(ToolCall("deploy", {"site": site}, f"toolu_{site}") for site in sites))


def results(messages):
    return [block["content"] for block in messages[-1]["content"]]


def stored(messages):
    return json.loads(json.dumps(messages))


@pytest.mark.parametrize("reader", ["events", "text_and_events", "__iter__"])
def test_each_tool_is_announced_before_it_begins(server, connect, deploy, ran, reader):
    server.add(deploying("a", "b"), DONE)
    with connect().messages.run_tools(**ASK, tools=[deploy]) as run:
        seen = [
            (event.type, event.tool_use_id, event.call.input["site"], len(ran))
            for event in getattr(run, reader)()
            if isinstance(event, rillet.ToolStartEvent | rillet.ToolResultEvent)
        ]
    assert seen == [
        ("tool_start", "toolu_a", "a", 0),
        ("tool_result", "toolu_a", "a", 1),
        ("tool_start", "toolu_b", "b", 1),
        ("tool_result", "toolu_b", "b", 2),
    ]


def test_a_call_that_will_not_run_is_not_announced(server, connect, deploy):
    odd = ToolCall("unknown"), ToolCall("deploy", {"site": 1})
    server.add(Reply(*odd, *deploying("refused", "allowed").content), DONE)
    run = connect().messages.run_tools(
        **ASK, tools=[deploy], approve=lambda call: call.input["site"] == "allowed"
    )
    events = list(run.events())
    assert [event.tool_use_id for event in of_type(events, "tool_start")] == ["toolu_allowed"]
    assert len(of_type(events, "tool_result")) == 4


def test_a_history_saved_at_a_tools_start_says_that_its_outcome_is_unknown(
    server, connect, deploy, ran
):
    server.add(deploying("a", "b", "c"), DONE, DONE)
    client = connect()
    with client.messages.run_tools(**ASK, tools=[deploy]) as run:
        saved = [stored(run.messages) for event in run.events() if event.type == "tool_start"]
    finished, started, pending = results(saved[1])
    assert finished == "a is up" and UNKNOWN in started and NOT_RUN in pending

    after_a_crash = client.messages.run_tools(**ASK | {"messages": saved[1]}, tools=[deploy])
    assert (after_a_crash.get_final_text(), ran) == ("Done", ["a", "b", "c"])
    assert server.requests[-1].body["messages"] == saved[1]


@pytest.mark.parametrize("connect", ["async"], indirect=True)
def test_calls_that_run_together_are_all_announced_before_any_begins(server, connect, deploy, ran):
    server.add(deploying("a", "b"), DONE)
    with connect().messages.run_tools(**ASK, tools=[deploy], sequential=False) as run:
        starts = (event for event in run.events() if event.type == "tool_start")
        seen = [([UNKNOWN in text for text in results(run.messages)], len(ran)) for _ in starts]
    assert seen == [([True, False], 0), ([True, True], 0)]


@pytest.mark.parametrize("ending", ["stop", "close"])
def test_a_run_that_is_ended_at_a_tools_start_does_not_run_it(server, connect, deploy, ran, ending):
    server.add(deploying("a", "b"))
    with connect().messages.run_tools(**ASK, tools=[deploy]) as run:
        for event in run.events():
            if event.type == "tool_start":
                getattr(run, ending)()
    assert (ran, [NOT_RUN in text for text in results(run.messages)]) == ([], [True, True])


def test_a_history_that_ends_in_unanswered_calls_says_what_to_do(server, connect, deploy, ran):
    server.add(deploying("a", "b"))
    client = connect()
    history = [*ASK["messages"], client.messages.create(**ASK).to_param()]
    with pytest.raises(rillet.UsageError, match=r"toolu_a, toolu_b.*Add a user turn.*or remove"):
        client.messages.run_tools(**ASK | {"messages": history}, tools=[deploy])
    assert (ran, len(server.requests)) == ([], 1)


def closed_in_an_answer(client, deploy):
    """The run, and the text that it showed of its last answer."""
    shown = ""
    with client.messages.run_tools(**ASK, tools=[deploy]) as run:
        for text in run.text_stream:
            shown += text
            if "hills" in shown:
                run.close()
    assert STORY.startswith(shown) and shown != STORY
    return run, shown


@pytest.mark.parametrize("keep", [list, copy.deepcopy], ids=["as it is", "copied"])
def test_after_a_close_the_history_has_the_shown_text_and_can_be_sent(
    server, connect, deploy, ran, keep
):
    server.add(deploying("a"), Reply(Thinking("Hm."), STORY), DONE, DONE)
    client = connect()
    run, shown = closed_in_an_answer(client, deploy)
    *finished, last = history = keep(run.messages)
    assert [block["type"] for block in last["content"]] == ["thinking", "text"]
    assert (last["role"], last["content"][1]["text"]) == ("assistant", shown)

    for given, sent in [(history, finished), ([*history, QUESTION], [*history, QUESTION])]:
        again = client.messages.run_tools(**ASK | {"messages": given}, tools=[deploy])
        assert again.get_final_text() == "Done"
        assert server.requests[-1].body["messages"] == sent == again.messages[:-1]
    assert ran == ["a"]


def test_a_close_keeps_the_paused_turn_that_the_answer_went_on_from(server, deploy):
    server.add(Reply("The", stop_reason="pause_turn"), Reply(STORY[3:]), DONE)
    client = server.client()
    run, shown = closed_in_an_answer(client, deploy)
    _, turn = run.messages
    assert "".join(block["text"] for block in turn["content"]) == shown
    client.messages.create(**ASK | {"messages": run.messages})
    assert server.requests[-1].body["messages"] == server.requests[1].body["messages"]


def test_a_close_in_the_middle_of_a_call_keeps_the_text_without_the_call(server, connect, deploy):
    server.add(Stall(after='{"site"'), Reply(STORY, *deploying("a").content))
    with connect().messages.run_tools(**ASK, tools=[deploy]) as run:
        next(event for event in run if event.type == "input_json")
    said = {"role": "assistant", "content": [{"type": "text", "text": STORY}]}
    assert run.messages == [*ASK["messages"], said]


@pytest.mark.parametrize("hold", ["auto", "all"])
@pytest.mark.parametrize("recovery", ["continue", "restart"])
def test_wherever_a_run_is_closed_its_history_has_the_shown_text_and_is_accepted(
    deploy, recovery, hold
):
    first = Reply(Thinking("Hm."), STORY, *deploying("a", "b").content, delta_size=60)
    script = [Cut(after="mills"), first, Reply(STORY, delta_size=60)]
    for count in itertools.count(1):
        with FakeServer(*script, respond=lambda request: DONE) as server:
            messages = server.client(recovery=recovery, hold=hold).messages
            with messages.run_tools(**ASK, tools=[deploy]) as run:
                items = list(itertools.islice(run.text_and_events(), count))
            said = [block for turn in run.messages[1::2] for block in turn["content"]]
            shown = "".join(item for item in items if isinstance(item, str))
            assert "".join(block.get("text", "") for block in said) == shown
            for history in (run.messages, [*run.messages, QUESTION]):
                messages.create(**ASK | {"messages": history})  # a broken one gets a 400
        if len(items) < count:
            break
    assert shown == STORY * 2


@pytest.mark.parametrize("reads_messages", [False, True])
def test_a_run_encodes_only_its_new_turns(server, monkeypatch, deploy, reads_messages):
    """A caller who takes `run.messages` may change it, so then each turn is looked at anew."""
    encode, encodings = msgspec.json.encode, []

    def counting(value):
        encodings.append(repr(value).count("The first question"))  # encoded text has no such repr
        return encode(value)

    monkeypatch.setattr(msgspec.json, "encode", counting)
    server.add(*map(deploying, "abcd"), DONE)
    first = [{"role": "user", "content": "The first question"}]
    run = server.client().messages.run_tools(**ASK | {"messages": first}, tools=[deploy])
    assert not reads_messages or run.messages == first
    run.until_done()
    assert [request.body["messages"][:1] for request in server.requests] == [first] * 5
    assert sum(encodings) > 1 if reads_messages else sum(encodings) == 1
