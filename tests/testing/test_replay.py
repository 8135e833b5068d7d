"""A recording replays to the answer that it gave when it was made."""

import io
import json
import re
from contextlib import closing, suppress
from pathlib import Path

import pytest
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

import rillet
from rillet._core.join import anchor_of
from rillet.testing import Cut, Reply, Status, ToolCall, replay

RELEASED = Path(__file__).parents[1] / "released"
OTHER = Reply("Another answer.")


def replayed(recording):
    answers = []
    for stream in replay(recording):
        try:
            answers.append(stream.get_final_message().to_dict()["content"])
        except rillet.Error:
            answers.append(None)
    return answers


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.sse")))
def test_a_released_recording_opens_whole(name):
    expected = json.loads((RELEASED / f"{name}.content.json").read_bytes())
    assert replayed((RELEASED / f"{name}.sse").read_bytes()) == [expected]


REJECTED = "continuation_rejected"


@pytest.mark.parametrize(
    ("name", "then", "by_format_3"),
    [
        ("format-2-doubted", ["cut", REJECTED, REJECTED, "complete"], "complete"),
        ("format-2-joined-a-remark", ["cut", "complete"], REJECTED),
    ],
)
def test_a_format_2_reply_is_judged_as_it_was_when_it_was_recorded(name, then, by_format_3):
    def outcomes(recording):
        stream = next(calls := replay(recording))
        with closing(calls), suppress(rillet.APIConnectionError):
            stream.until_done()
        return [attempt.outcome for attempt in stream.snapshot.attempts]

    recording, mark = (RELEASED / f"{name}.sse").read_bytes(), b": rillet request anchor\n"
    assert outcomes(recording) == then
    assert outcomes(recording.replace(mark, mark + b": rillet format 3\n"))[1] == by_format_3


def test_a_recording_names_each_kind_of_request_and_the_rules_for_an_anchor(server):
    unsupported = Status(400, error_code="thread_unsupported_request")
    server.add(Status(529), unsupported, Cut(after="mills"), Reply(STORY))
    recorder, thread = rillet.Recorder(file := io.BytesIO()), {"type": "create"}
    server.client().messages.stream(**ASK, thread=thread, recorder=recorder).until_done()
    assert re.findall(r"^: rillet (.*)", file.getvalue().decode(), re.MULTILINE) == [
        *("response 529", "response 400"),
        *("response 200", "request again"),
        *("response 200", "request anchor", "format 3"),
    ]
    assert replayed(file.getvalue()) == [[{"type": "text", "text": STORY}]]


def test_format_1_asked_for_a_cut_call_through_the_anchor():
    cut = sse(START, start(0), text(0, STORY), stop(0), call(1), fragment(1, "{"))
    again = saying(anchor_of(STORY) + " Sorry.")[:-2]
    reply = sse(*again, call(1, "toolu_2"), stop(1), reason("tool_use"), STOP)
    (content,) = replayed(cut + b"\n: rillet response 200\n" + reply)
    assert [block.get("text") or block["id"] for block in content] == [STORY, " Sorry.", "toolu_2"]


@pytest.mark.parametrize(
    ("recovery", "script"),
    [
        ("prefill", [Cut(), Reply(STORY)]),
        ("prefill", [Cut(), Status(400), Reply(STORY)]),
        ("restart", [Cut(), Reply(STORY, on_restart=OTHER)]),
        ("continue", [Cut(), Status(400), Reply(STORY, on_restart=OTHER)]),
        ("continue", [Cut(), Reply(STORY, on_continue=OTHER, on_restart=OTHER)]),
        ("continue", [Cut(after="pom"), Reply(STORY, ToolCall("Read", {"path": "pom.xml"}))]),
    ],
)
def test_every_kind_of_follow_up(server, recovery, script):
    server.add(*script)
    file = io.BytesIO()
    stream = server.client(recovery=recovery).messages.stream(**ASK, recorder=rillet.Recorder(file))
    live = stream.get_final_message().to_dict()["content"]
    assert replayed(file.getvalue()) == [live]


def test_the_call_after_a_failed_one_is_not_taken_for_its_retry(server):
    server.add(Cut(), Reply(STORY))
    recorder = rillet.Recorder(file := io.BytesIO())
    for _ in range(2):
        with suppress(rillet.APIConnectionError):
            server.client(max_retries=0).messages.stream(**ASK, recorder=recorder).until_done()
    assert replayed(file.getvalue()) == [None, [{"type": "text", "text": STORY}]]
