"""The fake model obeys a request to go on, unless it is scripted not to."""

import pytest
from support.wire import ASK, STORY

import rillet
from rillet.testing import Cut, FakeServer, Reply, Thinking, ToolCall

REWORDED = Reply("It reached the sea.")


def final(server, **options):
    return server.client(**options).messages.stream(**ASK).get_final_message()


@pytest.mark.parametrize("recovery", ["continue", "prefill"])
def test_it_goes_on_across_blocks_blank_ones_included(server, recovery):
    server.add(Cut(after="counties"), Reply("\n", "First. ", " ", STORY, on_restart=REWORDED))
    assert final(server, recovery=recovery).text == "\nFirst.  " + STORY
    assert len(server.requests) == 2


def test_it_makes_the_calls_that_were_cut(server):
    calls = ToolCall("Read", {"path": "a"}), ToolCall("Write", {"path": "somewhere else"})
    server.add(Cut(after="somew"), Reply(Thinking("Hm."), STORY, *calls, on_restart=REWORDED))
    message = final(server)
    assert (message.text, len(server.requests)) == (STORY, 2)
    assert [call.input for call in message.tool_calls] == [call.input for call in calls]


def test_each_restart_can_be_worded_anew(server):
    second = Reply("Second. " + STORY, on_restart=REWORDED)
    server.add(Cut(), Cut(), Reply(STORY, on_restart=second))
    assert final(server, recovery="restart").text == "It reached the sea."


def test_a_disobedient_reply_answers_until_its_turn_is_over(server):
    cues = []

    def chats(anchor, rest):
        cues.append(anchor + rest)
        return Reply("How can I help?")

    server.add(Cut(after="counties"), Reply(STORY, on_continue=chats, on_restart=REWORDED))
    server.add(Reply("The next answer."))
    stream = server.client().messages.stream(**ASK)
    with pytest.raises(rillet.RewindError):
        list(stream.text_stream)
    assert stream.get_final_text() == "It reached the sea."
    assert cues
    assert all(STORY.endswith(cue) and "counties" in cue for cue in cues)
    assert final(server).text == "The next answer."


def test_a_function_can_script_it_too():
    def respond(_):
        reply = Reply(STORY, on_continue=Reply("What?"), on_restart=REWORDED)
        return (Cut(after="counties"), reply) if len(server.requests) == 1 else reply

    with FakeServer(respond=respond) as server:
        assert final(server).text == "It reached the sea."


@pytest.mark.parametrize("faults", [[], [Cut()]])
@pytest.mark.parametrize("resumption", ["enabled", "disabled"])
def test_a_reply_that_met_a_limit_leaves_the_next_call_its_own(faults, resumption):
    essay = " ".join(f"Bend {number} travels downstream." for number in range(30))
    request = ASK | {"max_tokens": 100, "resumption": {"type": resumption}}
    first = Reply(essay, on_restart=Reply(essay))
    with FakeServer(*faults, first, REWORDED, cuts_at_max_tokens=True) as server:
        stream = server.client().messages.stream
        texts = [stream(**request, max_answer_tokens=1000).get_final_text() for _ in range(2)]
    assert texts == [essay, "It reached the sea."]
