"""Replies that are turned down: for a remark in mid-sentence, and where a tool may have run."""

import pytest
from support.fake_time import Answer, FakeTime, status
from support.wire import START, STOP, call, reason, saying, sse, start, stop, text

import rillet
from rillet._core.join import anchor_of

KEPT, REST = "Rivers bend because the outer bank wears aw", "ay faster than the inner one."
BANK = {"mcp_servers": [{"type": "url", "name": "bank", "url": "https://bank.invalid"}]}
WAYWARD = sse(START, start(0), text(0, "Paying the supplier now."), stop(0))
PAYMENT = sse(call(1, "mcptoolu_1", "pay", "mcp_tool_use"), stop(1))
END = sse(reason(), STOP)


def cut_after(words):
    return Answer([sse(START, start(0), text(0, words)), "dropped"])


def going_on(rest, kept=KEPT, split=lambda words: [words]):
    return Answer([sse(*saying(*split(anchor_of(kept) + rest)))])


@pytest.mark.parametrize(
    "rest",
    [[PAYMENT, END], [PAYMENT, "dropped"], ["dropped"], [9999]],
    ids=["pays", "pays and is cut", "is cut", "stalls"],
)
def test_nothing_follows_a_doubted_reply_that_may_have_run_a_tool(rest):
    script = cut_after(KEPT), Answer([WAYWARD, *rest]), going_on(REST)
    error = FakeTime(*script).error(**BANK)
    assert (len(error.attempts), error.remedy) == (2, "allow_server_tool_rerun")
    assert error.partial.text == KEPT

    allowed = FakeTime(*script, retry=rillet.Retry(rerun_server_tools=True))
    assert (allowed.run(**BANK).text, allowed.now) == (KEPT + REST, 1)


@pytest.mark.parametrize(("fields", "seconds"), [(BANK, 61), ({}, 1)])
def test_a_doubted_reply_is_read_to_its_end_only_if_it_may_run_a_tool(fields, seconds):
    shell = FakeTime(cut_after(KEPT), Answer([WAYWARD, 60, END]), going_on(REST))
    message = shell.run(**fields)
    assert (message.text, shell.now) == (KEPT + REST, seconds)
    assert message.attempts[1].outcome == "continuation_rejected"


@pytest.mark.parametrize("split", [lambda words: [words], list], ids=["whole", "letters"])
@pytest.mark.parametrize(
    "remark",
    [
        "\n\nIt looks like your connection dropped. No problem! ",
        "\n\nHere is the rest of my answer:\n\n",
        "\n\nVoici la suite de ma réponse :\n\n...",
        "...\n\n*(Die Verbindung wurde unterbrochen.)*\n\n",
        "\n\nСвязь прервалась, продолжаю. ",
    ],
)
def test_a_paragraph_in_the_middle_of_a_sentence_is_doubted(remark, split):
    shell = FakeTime(cut_after(KEPT), going_on(remark + REST, split=split), going_on(REST))
    assert shell.run().text == KEPT + REST


def test_such_a_paragraph_is_not_kept_at_a_new_cut():
    script = cut_after(KEPT), cut_after(f"{anchor_of(KEPT)}\n\nVoici la"), status(401)
    assert FakeTime(*script).error().partial.text == KEPT


@pytest.mark.parametrize(
    ("kept", "rest"),
    [
        ("A short history of the river", "\n\nIt has two parts: source and mouth, e.g. a delta."),
        ("A short history of the river", "\n\nIt is long. iPhones show it. numpy.sum adds it."),
        ("How to put it on a server", "\n\nRun this:\n\n```\npip install river\n```"),
        ("## How to put it on a server", "\n\nRun this:\n\npip install river"),
        ("- the last of all the items", "\n\nThen run:\n\npip install river"),
        ("Getting started", "\n\nRun this:\n\npip install river"),
        ("and the light went round again", "\n\nand round! and round it went"),
        ("The light went round and round again", "\nO keeper! how the night is long"),
        ("```\nThe text of a file goes here", "\n\nSecond part:\n\nmore of it\n```"),
        ("I thought about it for a while", "... maybe not."),
        ("It is all in line with the", " theory."),
    ],
)
def test_text_of_a_like_shape_is_joined(kept, rest):
    assert FakeTime(cut_after(kept), going_on(rest, kept)).run().text == kept + rest
