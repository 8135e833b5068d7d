"""The log's events are plain data, and a delta's way from the socket to the reader is short."""

import io
import json
import re
import sys
from pathlib import Path
from queue import SimpleQueue
from typing import get_args

import pytest
from support.wire import ASK, EVERYTHING, STORY, of_type, saying, sse

import rillet
from rillet._runs.follower import RunStarted
from rillet._tools.history import RequestChanged, StartWithdrawn
from rillet._types.events import Event, Note, event_from_dict
from rillet.testing import Cut, Raw, Reply, Status, ToolCall

ROOT = Path(rillet.__file__).parent
MOST_FILES_FOR_A_DELTA = 11


def restored(event):
    return event_from_dict(json.loads(json.dumps(event.to_dict())))


def test_every_kind_of_event_comes_back_from_its_json(server):
    unsupported = Status(400, error_code="thread_unsupported_request")
    server.add(unsupported, Raw(sse(*EVERYTHING)), Cut(), Reply(STORY, ToolCall("Read", "{")))
    server.add(Reply("A summary"), Reply(STORY, stop_reason="max_tokens"), Reply("Done"))
    run = server.client(recovery="restart").messages.run_tools(
        **ASK,
        tools=[rillet.Tool(lambda path: ["A line", {"n": 1}], name="Read")],
        thread={"type": "create"},
        compact_at=200,
        max_answer_tokens=1000,
        recorder=rillet.Recorder(io.BytesIO()),
    )
    run._state.log.observers.append((events := []).append)
    for _ in run.turns():
        run.messages[0]["content"] = "Edited"
    events += [RunStarted({"messages": []}), RequestChanged({}), StartWithdrawn({})]  # a journal's
    assert set(map(type, events)) == {*get_args(Event), *Note.__subclasses__()}
    for event in events:
        assert (type(restored(event)), restored(event)) == (type(event), event)


@pytest.mark.parametrize("kind", ["tool_start", "rillet.HistoryEdited"])
def test_a_servers_event_cannot_pass_for_one_of_ours_once_it_is_stored(server, kind):
    opening, *rest = saying("Hi")
    server.add(Raw(sse(opening, {"type": kind, "keep": 0, "turns": [], "index": 0}, *rest)))
    events = list(server.client().messages.stream(**ASK).events())
    assert [type(restored(event)) for event in events] == list(map(type, events))
    assert not of_type(events, kind)


READERS = {
    "text_stream": lambda messages: messages.stream(**ASK).text_stream,
    "events": lambda messages: messages.stream(**ASK).events(),
    "create": lambda messages: messages.create(**ASK, stream=True),
    "run": lambda messages: messages.run_tools(**ASK).text_stream,
    "loop": lambda messages: messages.stream(**ASK),
}


def calls_for_a_delta(server, connect, reader):
    """Each file and function of rillet that is entered for a delta in the middle of an answer."""
    entered, permits = [], SimpleQueue()

    def note(frame, event, _):
        if event == "call":
            entered.append((Path(frame.f_code.co_filename), frame.f_code.co_qualname))

    def body():
        frames = saying(*"abcd")
        yield sse(*frames[:4])
        for frame in frames[4:]:
            permits.get(timeout=20)
            yield sse(frame)

    def read_up_to(text):
        next(item for item in items if item == text or _text_of(item) == text)

    server.add(Raw(body()))
    items = iter(READERS[reader](connect().messages))
    read_up_to("b")
    connect.in_its_thread(sys.setprofile, note)
    try:
        permits.put(None)
        read_up_to("c")
    finally:
        connect.in_its_thread(sys.setprofile, None)
        for _ in range(4):
            permits.put(None)
    list(items)
    ours = ((path, name) for path, name in entered if path.is_relative_to(ROOT))
    return [(path.relative_to(ROOT).as_posix(), name) for path, name in ours]


def _text_of(item):
    return item.delta.text if getattr(item, "type", None) == "content_block_delta" else None


@pytest.mark.parametrize("reader", READERS)
def test_a_delta_enters_few_files(server, connect, reader):
    files = {file for file, _ in calls_for_a_delta(server, connect, reader)}
    assert {"_core/attempt.py", "_core/log.py", "_types/builder.py"} <= files
    if reader == "loop":  # it adds the official SDK's helper events to what `events()` does
        files.remove("_stream/sdk_events.py")
    assert len(files) <= MOST_FILES_FOR_A_DELTA, sorted(files)


@pytest.mark.parametrize("connect", ["sync"], indirect=True)
def test_a_delta_takes_the_way_that_the_design_page_gives(server, connect):
    page = (Path(__file__).parents[2] / "docs/design.md").read_text()
    documented = re.findall(r"^\| `(\S+\.py)` \| `(\w+\.\w+)` \|", page, re.MULTILINE)
    calls = calls_for_a_delta(server, connect, "text_stream")
    assert {file for file, _ in documented} == {file for file, _ in calls}
    later_calls = iter(calls)
    assert [call for call in documented if call not in later_calls] == [], "missing or out of order"
