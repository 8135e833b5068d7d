"""An answer goes on past `max_tokens` in one stream, by a resumption token or as after a cut."""

import io
import json
from dataclasses import dataclass

import pytest
from support.wire import (
    ASK,
    CITATION,
    START,
    STOP,
    STORY,
    delta,
    folded_text,
    of_type,
    reason,
    sse,
    start,
    stop,
    text,
)

import rillet
from rillet.testing import Cut, FakeServer, Raw, Reply, Stall, Status, Thinking, ToolCall, replay

LONG = " ".join(f"Sentence {number} tells of the river." for number in range(40))  # 310 tokens
ENABLED = {"resumption": {"type": "enabled"}}
GOES_ON = ASK | {"max_answer_tokens": 2000}
SAVE = ToolCall("save", {"text": LONG})
either_way = pytest.mark.parametrize("way", [{}, ENABLED], ids=["anchor", "token"])


@pytest.fixture
def server():
    with FakeServer(cuts_at_max_tokens=True) as fake:
        yield fake


def sent(server, name):
    return [request.body.get(name) for request in server.requests]


def tokens(server):
    return [bool((field or {}).get("token")) for field in sent(server, "resumption")]


def assert_one_stream(events, blocks):
    types = [event.type for event in events if event.type != "content_block_delta"]
    middle = ["content_block_start", "content_block_stop"] * blocks
    assert types == ["message_start", *middle, "message_delta", "message_stop"]


@either_way
@pytest.mark.parametrize("hold", ["auto", "all", "nothing"])
def test_every_reader_gets_one_whole_answer(server, connect, way, hold):
    server.add(*[Reply(Thinking("Hm."), LONG)] * 5)
    messages = connect(hold=hold, max_retries=0).messages
    request = GOES_ON | way
    assert "".join(messages.stream(**request).text_stream) == LONG
    assert "".join(event.text for event in of_type(messages.stream(**request), "text")) == LONG
    revisable = list(messages.stream(**request).events())
    for events in (revisable, list(messages.create(**request, stream=True))):
        assert_one_stream(events, blocks=2)
        assert folded_text(events) == LONG
    message = messages.create(**request)
    assert (message.text, message.stop_reason) == (LONG, "end_turn")
    assert not message.incomplete_content and len(message.content) == 2
    assert message.id == message.attempts[0].message_id
    assert set(sent(server, "max_tokens")) == {100} and any(tokens(server)) == bool(way)
    assert "max_answer_tokens" not in server.requests[0].body


@either_way
def test_it_uses_up_no_retries(server, way):
    server.add(Reply(LONG), Status(529), Status(529))
    retry = rillet.Retry(2, 0, 0, max_requests=3)
    request = GOES_ON | way | {"max_tokens": 30}
    message = server.client(retry=retry).messages.stream(**request).get_final_message()
    assert message.text == LONG and len(message.attempts) > 6


@either_way
def test_it_ends_at_the_limit(server, way):
    server.add(Reply(LONG))
    stream = server.client().messages.stream(**ASK, **way, max_answer_tokens=250)
    shown = "".join(stream.text_stream)
    message = stream.get_final_message()
    assert sent(server, "max_tokens") == [100, 100, 50]
    assert (message.stop_reason, message.total_usage.output_tokens) == ("max_tokens", 250)
    assert message.text == shown and LONG.startswith(shown) and len(shown) > 850


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("part", "kind", "field", "whole"),
    [
        (LONG, "text", "text", LONG),
        (Thinking(LONG), "thinking", "thinking", LONG),
        (SAVE, "tool_use", "partial_json", json.dumps(SAVE.input)),
    ],
    ids=["text", "thinking", "call"],
)
def test_without_the_option_the_cut_block_is_kept_apart(server, streamed, part, kind, field, whole):
    server.add(Reply("Well.", part))
    messages = server.client().messages
    message = (
        messages.stream(**ASK, **ENABLED).get_final_message()
        if streamed
        else messages.create(**ASK, **ENABLED)
    )
    (cut,) = message.incomplete_content
    assert (cut.type, cut[field]) == (f"incomplete_{kind}", whole[:395])
    assert message.text == "Well." + (LONG[:395] if kind == "text" else "")
    assert message.to_param()["content"] == [{"type": "text", "text": "Well."}]
    assert rillet.Message.from_dict(message.to_dict()).text == message.text
    assert len(server.requests) == 1


def test_text_that_was_withdrawn_without_a_token_is_no_error(server):
    cut = sse(
        START, start(0), text(0, "Half"), stop(0, incomplete=True), reason("max_tokens"), STOP
    )
    server.add(Raw(cut))
    stream = server.client().messages.stream(**ASK)
    assert "".join(stream.text_stream) == stream.get_final_text() == "Half"


def test_refused_text_is_not_in_the_text(server):
    server.add(
        Raw(sse(START, start(0), text(0, "No"), stop(0, incomplete=True), reason("refusal")))
    )
    message = server.client().messages.stream(**GOES_ON).get_final_message()
    assert (message.text, message.incomplete_content[0].text) == ("", "No")


@either_way
@pytest.mark.parametrize("before", [[], [STORY], [Thinking("Hm."), STORY, ToolCall("save", {})]])
def test_a_cut_call_runs_once_and_whole(server, way, before):
    saved = []

    def save(text: str = "") -> str:
        saved.append(text)
        return "saved"

    server.add(Reply(*before, SAVE), Reply("Done"))
    run = server.client().messages.run_tools(**GOES_ON, **way, tools=[save])
    assert "".join(run.text_stream) == (STORY if before else "") + "Done"
    assert saved == ([""] if len(before) > 1 else []) + [LONG]
    assert way or sent(server, "max_tokens") == [100, 1900, 100]


@either_way
def test_a_call_that_is_not_streamed_gets_room_too(server, way):
    server.add(Reply(STORY, SAVE))
    message = server.client().messages.create(**GOES_ON, **way)
    assert (message.text, [call.input for call in message.tool_calls]) == (STORY, [SAVE.input])


def test_a_call_that_has_no_room_stays_truncated(server):
    server.add(Reply(STORY, SAVE))
    message = server.client().messages.stream(**ASK, max_answer_tokens=300).get_final_message()
    assert sent(server, "max_tokens") == [100, 200]
    assert (message.stop_reason, message.tool_calls[0].status) == ("max_tokens", "truncated")


def test_room_that_the_model_does_not_take_is_halved():
    def respond(request):
        most = request.body["max_tokens"]
        return Status(400, f"max_tokens: {most} > 500, the maximum") if most > 500 else Reply(SAVE)

    with FakeServer(respond=respond, cuts_at_max_tokens=True) as server:
        message = server.client(max_retries=0).messages.stream(**GOES_ON).get_final_message()
    assert sent(server, "max_tokens") == [100, 1900, 950, 475]
    assert message.tool_calls[0].input == SAVE.input


@dataclass
class Essay:
    text: str


@either_way
def test_parsed_output_is_whole(server, way):
    server.add(Reply(json.dumps({"text": LONG})))
    message = server.client().messages.parse(**GOES_ON, **way, output_format=Essay)
    assert message.parsed_output == Essay(LONG)


@pytest.mark.parametrize(
    "fault", [Status(529), Cut(at=0), Cut(after="Sentence 3"), Cut(after="Sentence 17")]
)
@pytest.mark.parametrize("part", [LONG, Thinking(LONG)], ids=["text", "thinking"])
def test_a_fault_while_resuming_costs_no_restart(server, fault, part):
    server.add(Reply(part, "End."), fault)
    stream = server.client().messages.stream(**GOES_ON, **ENABLED)
    assert "".join(stream.text_stream) == (LONG if part == LONG else "") + "End."
    first = stream.get_final_message().content[0]
    assert first[first.type] == LONG
    assert [
        len(turns) > 1 or token
        for turns, token in zip(sent(server, "messages"), tokens(server), strict=True)
    ].count(False) == 1


def test_a_token_that_is_refused_gives_way_to_the_anchor(server):
    server.add(Reply(LONG), Status(400, error_code="resumption_token_invalid"))
    assert "".join(server.client().messages.stream(**GOES_ON, **ENABLED).text_stream) == LONG
    assert tokens(server)[:3] == [False, True, False] and sum(tokens(server)) == 1


def stopped(*events):
    offer = {"stop_details": {"resumption": {"type": "available", "token": "t"}}}
    ending = reason("max_tokens")
    return Raw(sse(START, *events, ending | {"delta": ending["delta"] | offer}, STOP))


def test_a_replay_that_differs_is_a_rewind(server):
    server.add(stopped(start(0), text(0, "Half"), stop(0, incomplete=True)), Reply("Hello there"))
    events = list(server.client().messages.stream(**GOES_ON).events())
    assert len(of_type(events, "rewind")) == 1 and folded_text(events) == "Hello there"


def test_a_replayed_citation_is_given_once(server):
    half = [start(0), delta(0, "citations_delta", citation=CITATION), text(0, "Half")]
    again = [event | {"replayed": True} for event in half]
    whole = sse(START, *again, half[1], text(0, " more"), stop(0), reason(), STOP)
    server.add(stopped(*half, stop(0, incomplete=True)), Raw(whole))
    (block,) = server.client().messages.stream(**GOES_ON).get_final_message().content
    assert (block.text, len(block.citations)) == ("Half more", 2)


def test_a_resumed_reply_may_only_end_the_turn_for_an_earlier_call(server):
    call = [start(0, "tool_use", id="a", name="save", input={}), stop(0)]
    server.add(stopped(*call), Raw(sse(START, reason("tool_use"), STOP)))
    message = server.client().messages.stream(**GOES_ON).get_final_message()
    assert (message.stop_reason, message.tool_calls[0].input) == ("tool_use", {})


def test_a_model_that_disobeys_is_asked_afresh_with_room(server):
    other = LONG.replace("river", "brook")
    apology = Reply("Sorry, I was cut off. Where was I?")
    server.add(Reply(LONG, on_continue=apology, on_restart=Reply(other)))
    stream = server.client().messages.stream(**GOES_ON)
    assert folded_text(stream.events()) == stream.get_final_text() == other


def test_without_room_to_start_again_what_came_stays(server):
    server.add(Reply(LONG, on_continue=Reply("Sorry, I was cut off. Where was I?")))
    stream = server.client().messages.stream(**ASK, max_answer_tokens=200)
    assert "".join(stream.text_stream) == stream.get_final_text() == LONG[:400]
    assert stream.get_final_message().stop_reason == "max_tokens"


def test_a_server_side_effect_is_not_repeated_to_go_on(server):
    ran = {"type": "mcp_tool_use", "id": "m", "name": "pay", "server_name": "s", "input": {}}
    server.add(Reply(ran, {"type": "mcp_tool_result", "tool_use_id": "m"}, Thinking(LONG)))
    message = server.client().messages.stream(**GOES_ON).get_final_message()
    assert (message.stop_reason, len(server.requests)) == ("max_tokens", 1)


def test_a_server_that_reports_no_output_cannot_keep_it_going():
    with FakeServer(respond=lambda _: stopped(start(0), stop(0, incomplete=True))) as server:
        server.client().messages.stream(**ASK, max_answer_tokens=90).until_done()
    assert len(server.requests) == 10  # each reports 9


@either_way
def test_a_recording_replays_it(server, way):
    server.add(Reply(LONG, SAVE), Reply(LONG), Reply("Next"))
    recorder, messages = rillet.Recorder(file := io.BytesIO()), server.client().messages
    live = [
        messages.stream(**request, **way, recorder=recorder).get_final_message().to_dict()
        for request in (GOES_ON, ASK, ASK)
    ]
    assert [stream.get_final_message().to_dict() for stream in replay(file.getvalue())] == live


def test_another_owner_has_the_token(server, tmp_path):
    server.add(Reply(Thinking(LONG), "End."), Stall(at=0))
    first, second = (server.client(journal=rillet.Journal(tmp_path / "db")) for _ in range(2))
    timeouts = rillet.Timeouts(read=0.2)
    with pytest.raises(rillet.APITimeoutError):
        stalling = first.with_options(timeouts=timeouts, max_retries=0)
        stalling.messages.stream(**GOES_ON, **ENABLED, run_id="a").until_done()
    message = second.runs.resume("a").get_final_message()
    assert (message.content[0].thinking, message.text) == (LONG, "End.")
    assert tokens(server) == [False, True, True, True, True]


@either_way
def test_a_stored_answer_that_the_budget_stopped_goes_on_under_a_higher_one(server, tmp_path, way):
    server.add(Reply(LONG))
    client = server.client(journal=rillet.Journal(tmp_path / "db"))
    request = GOES_ON | way | {"model": "claude-sonnet-4-6", "run_id": "a"}
    with pytest.raises(rillet.BudgetError):
        client.messages.run_tools(**request, max_cost=0.001).until_done()
    assert len(server.requests) == 1
    assert "".join(client.runs.resume("a", max_cost=1).text_stream) == LONG
    assert "".join(client.runs.events("a").text_stream) == LONG


@pytest.mark.parametrize("value", [0, -1, 1.5, "9", True])
def test_a_limit_that_is_no_count_is_refused(server, value):
    with pytest.raises(rillet.UsageError, match="max_answer_tokens"):
        server.client().messages.stream(**ASK, max_answer_tokens=value)


@pytest.mark.parametrize("limit", [{}, {"max_answer_tokens": 200}])
def test_a_whole_call_before_the_one_that_was_left_out_runs(server, limit):
    saved = []

    def save(text: str) -> str:
        saved.append(text)
        return "saved"

    reply = Reply(ToolCall("save", {"text": "Short."}), SAVE)
    server.add(reply, reply, Reply("Done"))
    messages = server.client().messages
    (call,) = messages.create(**ASK, **ENABLED, **limit).tool_calls
    assert (call.status, call.input) == ("complete", {"text": "Short."})
    next(messages.run_tools(**ASK, **ENABLED, **limit, tools=[save]).turns())
    assert saved == ["Short."]


@pytest.mark.parametrize("limit", [{}, {"max_answer_tokens": 250}])
def test_text_that_was_left_out_is_in_the_events_and_the_history(server, limit):
    server.add(Reply("Well.", LONG))
    run = server.client().messages.run_tools(**ASK, **ENABLED, **limit)
    events = list(run.events())
    (cut,) = of_type(events, "message_delta")[0].delta.incomplete_content
    assert of_type(events, "rewind")[0].withdrawn
    assert folded_text(events) + cut.text == run.get_final_text()
    assert [block["text"] for block in run.messages[-1]["content"]] == ["Well.", cut.text]
    with FakeServer(Reply("Yes."), Reply("Yes.")) as other:
        for more in ([], [{"role": "user", "content": "Go on."}]):
            other.client().messages.create(**ASK | {"messages": run.messages + more})
    assert [len(turns[1]["content"]) for turns in sent(other, "messages")] == [1, 2]


@either_way
@pytest.mark.parametrize("hold", ["auto", "all"])
def test_text_that_the_budget_stopped_stays_in_the_history(server, way, hold):
    server.add(Reply(LONG))
    request = GOES_ON | way | {"model": "claude-sonnet-4-6"}
    run = server.client(hold=hold).messages.run_tools(**request, max_cost=0.002)
    with pytest.raises(rillet.BudgetError) as raised:
        list(run.text_stream)
    paid = raised.value.partial.text
    assert len(paid) > 400 and run.messages[1:] == [
        {"role": "assistant", "content": [{"type": "text", "text": paid}]}
    ]


@either_way
def test_the_fake_server_finishes_a_scripted_reply_before_it_asks_respond(way):
    with FakeServer(Reply(LONG), respond=lambda _: Reply("Next"), cuts_at_max_tokens=True) as fake:
        answers = [fake.client().messages.create(**GOES_ON, **way).text for _ in range(2)]
    assert answers == [LONG, "Next"]
