"""Replies that once got into an answer, in the simulation or from a real model."""

import json

import pytest
from support.wire import ASK, START, STORY, reason, saying, sse, start, stop, text

from rillet._core.join import anchor_of
from rillet.testing import Raw, Reply

KEPT = STORY[:90]
SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
]


def streamed(*blocks):
    events = [START]
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            events += [start(index), text(index, block), stop(index)]
        else:
            events += [start(index, **block), stop(index)]
    return events


def cut(*blocks):
    return Raw(sse(*streamed(*blocks)[:-1]), ending="drop")


def whole(*blocks):
    return Raw(sse(*streamed(*blocks), reason(), {"type": "message_stop"}))


def answer(server, recovery):
    message = server.client(recovery=recovery).messages.stream(**ASK).get_final_message()
    return message, [attempt.outcome for attempt in message.attempts]


@pytest.mark.parametrize("opening", [[], ["\n"], ["Looking."]], ids=repr)
def test_a_prefill_reply_that_starts_over_with_a_server_call(server, opening):
    again = whole(*opening, *SEARCH, STORY)
    server.add(cut(*opening, *SEARCH, KEPT), again, again, again)
    message, outcomes = answer(server, "prefill")
    assert message.text == "".join([*opening, STORY])
    assert outcomes == ["dropped", "continuation_rejected", "continuation_rejected", "complete"]


def test_a_prefill_reply_may_still_go_on_with_another_server_call(server):
    server.add(cut("Looking.", *SEARCH, KEPT), whole(*SEARCH, "Done."))
    message, outcomes = answer(server, "prefill")
    assert (message.text, outcomes) == (f"Looking.{KEPT}Done.", ["dropped", "complete"])


def test_citations_in_the_start_of_the_block_at_the_seam(server):
    cited = {"type": "text", "text": STORY, "citations": [{"type": "char_location"}]}
    document = START["message"] | {"content": [cited], "stop_reason": "end_turn"}
    server.add(cut(KEPT), *[Raw(json.dumps(document).encode())] * 2, Reply(cited))
    message, outcomes = answer(server, "continue")
    assert message.to_dict()["content"] == [cited]
    assert outcomes == ["dropped", "continuation_rejected", "continuation_rejected", "complete"]


@pytest.mark.parametrize("preamble", ["", "<anchor>\n"], ids=repr)
@pytest.mark.parametrize("pieces", [list, lambda reply: [reply]], ids=["by letter", "whole"])
def test_the_closing_tag_of_our_request_stays_out_of_the_answer(server, preamble, pieces):
    echo = f"{preamble}{anchor_of(KEPT)}\n</anchor>\n\nBegin your reply"
    server.add(cut(KEPT), Raw(sse(*saying(*pieces(echo)))), Reply(STORY))
    message, outcomes = answer(server, "continue")
    assert (message.text, outcomes) == (STORY, ["dropped", "continuation_rejected", "complete"])


@pytest.mark.parametrize("rest", ["</a> and on", "</a"], ids=repr)
def test_text_that_only_begins_like_that_tag_is_delivered(server, rest):
    server.add(cut(KEPT), Raw(sse(*saying(*anchor_of(KEPT), *rest))))
    assert answer(server, "continue")[0].text == KEPT + rest
