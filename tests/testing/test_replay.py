"""A recording replays to the answer that it gave when it was made."""

import io
import json
from contextlib import suppress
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
