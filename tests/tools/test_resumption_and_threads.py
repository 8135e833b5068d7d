"""What a run sends after the server has stopped a turn, and on a thread that the server holds."""

import pytest
from support.wire import ASK, STORY, of_type

import rillet
from rillet.testing import Cut, Reply, Status, Thinking, ToolCall

ENABLED = {"type": "enabled"}
DONE = Reply("Done")
CALL = Reply(ToolCall("look"))


def look():
    return "rain"


def stopped(*content, token="t", reason="server_timeout"):
    details = {"resumption": {"type": "available", "token": token}}
    return Reply(*content, stop_reason=reason, stop_details=details)


def start(server, *replies, **fields):
    server.add(*replies)
    return server.client().messages.run_tools(**ASK, tools=[look], **fields)


def sent(server, name):
    return [request.body.get(name) for request in server.requests]


def shape(messages):
    return [
        [block["type"] for block in turn["content"]] if isinstance(turn["content"], list) else "ask"
        for turn in messages
    ]


def test_a_token_is_sent_when_no_block_was_complete(server):
    start(server, stopped(), CALL, DONE, resumption=ENABLED).until_done()
    assert sent(server, "resumption") == [ENABLED, ENABLED | {"token": "t"}, ENABLED]
    assert sent(server, "messages")[1] == ASK["messages"]


def test_a_resumed_turn_goes_back_with_every_complete_block(server):
    run = start(server, stopped("A", Thinking("Hm")), stopped(token="u"), CALL, DONE)
    turns = run.turns()
    next(turns)
    assert shape(run.messages) == ["ask", ["text"]]
    run.until_done()
    assert [(r or {}).get("token") for r in sent(server, "resumption")] == [None, "t", "u", None]
    assert list(map(shape, sent(server, "messages")))[1:] == [
        ["ask", ["text", "thinking"]],
        ["ask", ["text", "thinking"]],
        ["ask", ["text", "thinking", "tool_use"], ["tool_result"]],
    ]


def test_a_pause_without_a_token_turns_resumption_off_for_one_request(server):
    start(server, Reply("A", stop_reason="pause_turn"), CALL, DONE, resumption=ENABLED).until_done()
    assert sent(server, "resumption") == [ENABLED, {"type": "disabled"}, ENABLED]


def test_the_callers_own_token_is_used_once(server):
    own = ENABLED | {"token": "own"}
    start(server, CALL, DONE, extra_body={"resumption": own}).until_done()
    assert sent(server, "resumption") == [own, ENABLED]


def test_a_token_is_dropped_when_the_caller_adds_a_turn(server):
    run = start(server, stopped("A"), DONE)
    next(run.turns())
    run.messages.append({"role": "user", "content": "Never mind."})
    run.until_done()
    assert sent(server, "resumption") == [None, None]


def following(message_id):
    return {"type": "continue", "previous_message_id": message_id}


@pytest.mark.parametrize("first", [{"type": "create"}, following("msg_0")])
def test_a_thread_goes_on_from_each_reply(server, first):
    paused = Reply("A", stop_reason="pause_turn")
    run = start(server, Cut(), CALL, paused, CALL, DONE, thread=first, system="Be brief.")
    ids = [message.attempts[-1].message_id for message in run.turns()]
    assert len(set(ids)) == 4
    assert sent(server, "thread") == [first, first, *map(following, ids[:3])]
    new = [["tool_result"]]
    assert list(map(shape, sent(server, "messages"))) == [["ask"], ["ask"], new, [], new]
    creates = [thread["type"] == "create" for thread in sent(server, "thread")]
    assert (
        list(map(bool, sent(server, "tools"))) == list(map(bool, sent(server, "system"))) == creates
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run.messages[0].update(content="Other"),
        lambda run: run.params.update(system="Other"),
    ],
)
def test_a_changed_history_starts_a_new_thread_or_says_why_not(server, change):
    run = start(server, CALL, DONE, thread={"type": "create"})
    next(run.turns())
    change(run)
    run.until_done()
    assert sent(server, "thread") == [{"type": "create"}] * 2
    assert len(sent(server, "messages")[1]) == 3

    run = start(server, CALL, thread=following("msg_0"))
    next(run.turns())
    change(run)
    with pytest.raises(rillet.UsageError, match="holds this thread"):
        run.until_done()


def test_a_turn_that_a_fallback_model_wrote_starts_a_new_thread(server):
    fallback = Reply({"type": "fallback", "to": {"model": "other"}}, *CALL.content)
    start(server, CALL, fallback, DONE, thread={"type": "create"}).until_done()
    assert [thread["type"] for thread in sent(server, "thread")] == ["create", "continue", "create"]
    assert len(sent(server, "messages")[2]) == 5


CREATE = {"type": "create"}
LOST_THREADS = {
    "thread_not_found": 404,
    "thread_already_continued": 400,
    "thread_continue_in_flight": 400,
}


def kinds_and_lengths(server):
    """Of each request: its kind of thread, and how many turns it has."""
    threads = [(thread or {}).get("type") for thread in sent(server, "thread")]
    return list(zip(threads, map(len, sent(server, "messages")), strict=True))


def notices(run):
    events = list(run.events())
    assert run.get_final_text() == "Done"
    return [event.kind for event in of_type(events, "notice")]


@pytest.mark.parametrize(("code", "status"), LOST_THREADS.items())
def test_a_thread_that_cannot_be_continued_is_replayed_for_the_rest_of_the_run(
    server, connect, code, status
):
    server.add(CALL, Status(status, error_code=code), CALL, CALL, DONE)
    run = connect().messages.run_tools(**ASK, tools=[look], thread=CREATE, system="Be brief.")
    assert notices(run) == ["thread_replayed"]
    whole = [("create", 3), ("create", 5), ("create", 7)]
    assert kinds_and_lengths(server) == [("create", 1), ("continue", 1), *whole]
    assert sent(server, "messages")[-1] == run.messages[:-1]
    for name in ("system", "tools"):
        assert sent(server, name)[2:] == sent(server, name)[:1] * 3


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        ([], [("create", 1), (None, 1), (None, 3)]),
        ([CALL], [("create", 1), ("continue", 1), (None, 3), (None, 5)]),
    ],
    ids=["at the start", "in a later turn"],
)
def test_a_thread_that_is_not_supported_stays_out_of_the_rest_of_the_run(
    server, accepted, expected
):
    refusal = Status(400, error_code="thread_unsupported_request")
    run = start(server, *accepted, refusal, CALL, DONE, thread=CREATE)
    assert notices(run) == ["thread_left_out"]
    assert kinds_and_lengths(server) == expected
    assert all(sent(server, "tools")[-2:])


@pytest.mark.parametrize(
    ("code", "status"), [*LOST_THREADS.items(), ("thread_unsupported_request", 400)]
)
def test_a_run_that_lacks_the_whole_history_does_not_pass_its_part_off_as_that(
    server, code, status
):
    run = start(server, CALL, Status(status, error_code=code), DONE, thread=following("msg_0"))
    with pytest.raises(rillet.APIStatusError) as raised:
        run.until_done()
    assert raised.value.error_code == code
    assert kinds_and_lengths(server) == [("continue", 1)] * 2


@pytest.mark.parametrize("cut", ["three mills", '{"where"'], ids=["in text", "in a call"])
@pytest.mark.parametrize("turns_before", [0, 1])
def test_the_turn_after_a_continuation_sends_the_whole_history(server, cut, turns_before):
    told = Reply(STORY, ToolCall("look", {"where": "up"}))
    run = start(server, *[CALL] * turns_before, Cut(after=cut), told, CALL, DONE, thread=CREATE)
    assert notices(run) == []
    known = 1 + 2 * turns_before
    assert kinds_and_lengths(server)[turns_before:] == [
        ("continue" if turns_before else "create", 1),
        (None, known + 2),
        ("create", known + 2),
        ("continue", 1),
    ]
    assert sent(server, "messages")[-2] == run.messages[: known + 2]
    assert run.messages[known]["content"][0]["text"] == STORY
