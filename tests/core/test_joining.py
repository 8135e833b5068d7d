"""Which replies to a request to go on are joined to the answer, and which are turned down."""

import pytest
from support.fake_time import Answer, FakeTime, status
from support.wire import (
    ASK,
    START,
    STOP,
    STORY,
    call,
    fragment,
    reason,
    saying,
    sse,
    start,
    stop,
    text,
)

from rillet._core.join import anchor_of

KEPT, REST = STORY[:90], STORY[90:]
ANCHOR = anchor_of(KEPT)
CODE = "Here it is:\n\n```python\ndef total(items):\n    result = 0\n    for item in items:\n"
MORE_CODE = "        result += item\n```\n\nAnd to run it:\n\n```sh\npython total.py\n```"
ROW = "| https://rivers.example/gauges/station | "
AFRESH = Answer([sse(*saying("Another answer."))])
whole_or_by_letter = pytest.mark.parametrize(
    "split", [lambda s: [s], list], ids=["whole", "letters"]
)


def cut(*events):
    return Answer([sse(START, *events), "dropped"])


def cut_text(*pieces):
    return cut(start(0), *[text(0, piece) for piece in pieces])


def said(*pieces):
    return Answer([sse(*saying(*pieces))])


def block(index, part):
    """A text, or a call as its name and input."""
    if isinstance(part, str):
        return [start(index), text(index, part), stop(index)]
    return [call(index, f"toolu_{index}", part[0]), fragment(index, part[1]), stop(index)]


def blocks(*parts):
    return [event for index, part in enumerate(parts) for event in block(index, part)]


def turn(*parts, stop_reason="tool_use"):
    return Answer([sse(START, *blocks(*parts), reason(stop_reason), STOP)])


def content(message):
    return [b.text if b.type == "text" else (b.name, b.raw_input) for b in message.content]


def turns_sent(shell):
    return [len(body["messages"]) for body in shell.bodies]


@whole_or_by_letter
@pytest.mark.parametrize(
    ("kept", "reply"),
    [
        (KEPT, f"Going on:\n{ANCHOR}{REST}"),
        (KEPT, f"```\n{ANCHOR}{REST}\n```"),
        (KEPT, f"{ANCHOR}\n"),
        (KEPT, ANCHOR + " " * 500),
        (KEPT, f"{ANCHOR}\n\n{ANCHOR}{REST}"),
        (KEPT, f"{ANCHOR}\n\n{STORY}"),
        (KEPT, f"{ANCHOR}\n\nMy apologies.{REST}"),
        (KEPT, f"{ANCHOR} (I was cut off here){REST}"),
        (KEPT, f"{ANCHOR}{REST[:30]}</anchor>{REST[30:]}"),
        (CODE, f"{anchor_of(CODE)}```python\n{MORE_CODE}"),
        (KEPT, f"{ANCHOR}... {ANCHOR}{REST}"),
        (KEPT, f"{ANCHOR}\n\nLet me continue: {ANCHOR}{REST}"),
        (KEPT, f"{ANCHOR} It looks like my last message was cut off.{REST}"),
        (KEPT, f"{ANCHOR} [continued]{REST}"),
        ("It rains.", "It rains. Sorry, I got cut off there. It pours."),
        ("The", "The The river"),
        ("I", "I apologize for the interruption. I think so."),
        ("I", "I was cut off. I think so."),
    ],
)
def test_a_doubted_reply_is_asked_for_once_more_and_then_the_answer_restarts(kept, reply, split):
    shell = FakeTime(cut_text(kept), said(*split(reply)), said(*split(reply)), AFRESH)
    assert shell.run().text == "Another answer."
    assert turns_sent(shell) == [1, 3, 3, 1]
    shown = [event.delta.text for event in shell.events if event.type == "content_block_delta"]
    assert shown == [kept, "Another answer."]


@whole_or_by_letter
@pytest.mark.parametrize(
    ("kept", "opening", "rest"),
    [
        (KEPT, f"\n{ANCHOR}", REST),
        (KEPT, KEPT, REST),
        (KEPT, ANCHOR, "."),
        (KEPT, ANCHOR, " and so on," * 30 + " until it was cut off."),
        (CODE, anchor_of(CODE), MORE_CODE),
        (CODE, f"```python\n{anchor_of(CODE)}", MORE_CODE),
        ("A storm cut off the town,", "A storm cut off the town,", " after an interruption."),
        ("a", "a", " wide bank"),
        ("The", "The", " river bends. The bank wears away."),
        (KEPT, ANCHOR, "d. In time the loop is cut off, and the flow is interrupted."),
        ("In time the loop is", "In time the loop is", " cut off from the river."),
        ('Then he said, "', 'Then he said, "', 'Sorry, I was cut off." She hung up.'),
        ("Dear Sam,\n\n", "Dear Sam,\n\n", "Sorry for the interruption to your service."),
        ("It came late, and", "It came late, and", " I apologize. My last message had the date."),
        ("For a year", "For a year", " I was cut off, and wrote to nobody."),
        (ROW + "1 |\n", ROW + "1 |\n", f"{ROW}2 |\n{ROW}3 |\n"),
    ],
)
def test_a_sound_reply_is_joined(kept, opening, rest, split):
    shell = FakeTime(cut_text(kept), said(*split(opening + rest)))
    assert shell.run().text == kept + rest


def test_junk_in_a_second_text_block_is_checked_too():
    junk = turn(ANCHOR, "Sorry about that.", stop_reason="end_turn")
    assert FakeTime(cut_text(KEPT), junk, said(ANCHOR + REST)).run().text == STORY


def test_a_refrain_makes_the_anchor_longer():
    refrain = "and the light went round, and round again it went.\n"
    kept = f"The keeper climbed the stair,\n{refrain}The boats came home,\n{refrain}"
    anchor = anchor_of(kept, 80)
    shell = FakeTime(cut_text(kept), said(f"{anchor}The end."))
    assert shell.run().text == f"{kept}The end."
    assert "came home" in shell.bodies[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("held", "kept"),
    [("d three mills", "d three mills"), ("\n\nSor", ""), ("d three</anc", "d three"), ("\n", "")],
)
def test_at_a_new_cut_the_held_text_is_kept_but_for_a_doubtful_end(held, kept):
    error = FakeTime(cut_text(KEPT), cut_text(ANCHOR, *held), status(401)).error()
    assert error.partial.text == KEPT + kept


def test_at_a_new_cut_nothing_is_kept_on_the_word_of_a_tiny_anchor():
    error = FakeTime(cut_text("I"), cut_text("I was "), status(401)).error()
    assert error.partial.text == "I"


READ, WRITE, OTHER_WRITE = ("Read", '{"a": 1}'), ("Write", '{"b": 2}'), ("Write", '{"b": 3}')
IN_THE_THIRD_CALL = cut(*blocks(KEPT, WRITE, READ, OTHER_WRITE)[:-2])


@pytest.mark.parametrize("chat", [[], ["Again, then."], [ANCHOR]])
def test_cut_calls_are_asked_for_by_name(chat):
    shell = FakeTime(IN_THE_THIRD_CALL, turn(*chat, READ, WRITE, OTHER_WRITE))
    assert content(shell.run()) == [KEPT, READ, WRITE, OTHER_WRITE]
    so_far, ask = shell.bodies[1]["messages"][1:]
    assert so_far["content"] == [{"type": "text", "text": KEPT}]
    assert ask["content"].endswith("Write, Write, Read.") and "anchor" not in ask["content"]


@pytest.mark.parametrize(
    "wayward",
    [turn("One moment.", stop_reason="end_turn"), turn(WRITE, READ), turn(READ, READ, WRITE)],
)
def test_a_reply_that_lacks_a_call_is_turned_down(wayward):
    shell = FakeTime(IN_THE_THIRD_CALL, wayward, wayward, turn("Anew.", READ))
    assert content(shell.run()) == ["Anew.", READ]
    assert turns_sent(shell) == [1, 3, 3, 1]


def test_calls_stay_due_when_the_follow_up_is_cut_too():
    shell = FakeTime(IN_THE_THIRD_CALL, cut(call(0)), turn(READ), turn(WRITE, OTHER_WRITE, READ))
    assert content(shell.run()) == [KEPT, WRITE, OTHER_WRITE, READ]


def test_a_reply_may_go_straight_to_a_call_only_once_the_text_has_closed():
    assert content(FakeTime(cut(*blocks(KEPT)), turn(READ)).run()) == [KEPT, READ]
    shell = FakeTime(cut_text(KEPT), turn(READ), turn(ANCHOR + REST, READ))
    assert content(shell.run()) == [STORY, READ]


def test_the_id_is_that_of_the_response_that_began_the_answer():
    def named(id, *events):
        return sse(START | {"message": START["message"] | {"id": id}}, *events)

    thinking = Answer([named("one", start(0, "thinking")), "dropped"])
    restarted = Answer([named("two", start(0), text(0, KEPT)), "dropped"])
    rest = Answer([named("three", *saying(ANCHOR + REST)[1:])])
    assert FakeTime(thinking, restarted, rest).run().id == "two"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 1000}, 978),
        ({"max_tokens": 70}, 64),
        ({"max_tokens": 30}, 30),
        ({"max_tokens": 1030, "thinking": {"type": "enabled", "budget_tokens": 1024}}, 1030),
    ],
)
def test_a_continuation_asks_for_fewer_tokens_but_never_too_few(fields, expected):
    shell = FakeTime(cut_text(KEPT), said(ANCHOR + REST))
    shell.run(**fields)
    assert shell.bodies[1]["max_tokens"] == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, "c_1"), ({"container": {"skills": []}}, {"skills": [], "id": "c_1"})],
)
def test_a_continuation_reuses_the_container(fields, expected):
    begun = START | {"message": START["message"] | {"container": {"id": "c_1"}}}
    shell = FakeTime(Answer([sse(begun, start(0), text(0, KEPT))]), said(ANCHOR + REST))
    shell.run(**fields)
    assert shell.bodies[1]["container"] == expected


def test_a_continuation_leaves_out_what_is_bound_to_the_first_request():
    shell = FakeTime(cut_text(KEPT), said(ANCHOR + REST))
    resumption = {"type": "enabled", "token": "t"}
    shell.run(fallback_credit_token="c", resumption=resumption, thread={"type": "create"})
    assert not shell.bodies[1].keys() & {"fallback_credit_token", "thread"}
    assert shell.bodies[1]["resumption"] == {"type": "enabled"}


def test_a_continuation_keeps_the_cache_breakpoint_where_it_was():
    shell, mark = FakeTime(cut_text(KEPT), said(ANCHOR + REST)), {"type": "ephemeral", "ttl": "1h"}
    shell.run(cache_control=mark)
    question = {"type": "text", "text": "Hello", "cache_control": mark}
    assert shell.bodies[1]["messages"][0]["content"] == [question]
    assert str(shell.bodies[1]).count("cache_control") == 1


PASSING = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}


@pytest.mark.parametrize(
    ("fields", "restarts"),
    [
        ({"thread": {"type": "create"}}, False),
        ({"messages": [*ASK["messages"], PASSING]}, True),
        ({"messages": [*ASK["messages"], PASSING, *ASK["messages"]]}, False),
    ],
)
def test_what_a_new_turn_would_change_can_only_restart(fields, restarts):
    shell = FakeTime(cut_text(KEPT), said(STORY))
    assert shell.run(**fields).text == STORY
    assert (shell.bodies[0] == shell.bodies[1]) == restarts


def test_code_that_only_filters_a_search_may_run_again():
    filtering = cut(call(0, "s", "code_execution", "server_tool_use"))
    search, code = {"type": "web_search_20260209"}, {"type": "code_execution_20260120"}
    assert FakeTime(filtering, AFRESH).run(tools=[search]).text == "Another answer."
    error = FakeTime(filtering, AFRESH).error(tools=[search, code])
    assert error.remedy == "allow_server_tool_rerun"


def test_a_throttle_under_status_400_is_no_refusal_to_go_on():
    throttle = Answer([b'{"message": "Too many requests"}'], 400)
    shell = FakeTime(cut_text(KEPT), throttle, said(ANCHOR + REST))
    assert (shell.run().text, turns_sent(shell)) == (STORY, [1, 3, 3])
