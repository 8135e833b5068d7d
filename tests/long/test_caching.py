"""A run marks its requests for the prompt cache, and each begins with the one before it."""

import json
from itertools import pairwise

import pytest
from support.long_runs import ENDING, JOB, failing, read, reader
from support.platforms import PlatformServer, platform
from support.wire import of_type

import rillet
from rillet.testing import Cut, FakeServer, Raw, Reply, Status

MARK = {"type": "ephemeral"}


def marks(request):
    return json.dumps(request.body).count('"cache_control"')


def assert_each_turn_reads_the_last(turns):
    for earlier, later in pairwise(turn.attempts[0].usage for turn in turns[1:]):
        whole = earlier.cache_read_input_tokens + earlier.cache_creation_input_tokens
        assert later.cache_read_input_tokens == whole > 0


def assert_each_begins_with_the_last(requests):
    def text(request):
        return json.dumps([request.body[name] for name in ("model", "tools", "messages")])

    for earlier, later in pairwise(map(text, requests)):
        assert later.startswith(earlier.removesuffix("]]"))


def test_each_turn_reads_all_of_the_one_before(connect):
    with FakeServer(respond=reader(5)) as server:
        run = connect(server).messages.run_tools(**JOB, tools=[read])
        assert_each_turn_reads_the_last(list(run.turns()))
    assert_each_begins_with_the_last(server.requests)
    assert [request.body["cache_control"] for request in server.requests] == [MARK] * 6
    assert "cache_control" not in json.dumps([run.messages, [*run.params]])


@pytest.mark.parametrize("name", ["Bedrock", "Vertex", "Foundry"])
@pytest.mark.parametrize("at_once", [1, 9, 10, 30])
def test_on_each_platform_however_many_calls_a_turn_has(name, at_once):
    with PlatformServer(respond=reader(4 * at_once, at_once)) as server:
        run = server.client(platform=platform(name)).messages.run_tools(**JOB, tools=[read])
        assert_each_turn_reads_the_last(list(run.turns()))
    assert all(("cache_control" in r.body) == (name != "Bedrock") for r in server.requests)
    assert marks(server.requests[-1]) == (2 if at_once >= 10 else 1)


def test_a_fallback_gets_the_form_that_it_takes():
    with FakeServer(respond=lambda _: Status(529)) as first, PlatformServer(Reply("Hi")) as second:
        route = rillet.Route(platform=platform("Bedrock"), base_url=second.url)
        first.client(failover=[route]).messages.run_tools(**JOB, tools=[read]).until_done()
    assert first.requests[0].body["cache_control"] == MARK
    assert "cache_control" not in second.requests[0].body and marks(second.requests[0]) == 1


def test_a_cut_loses_nothing_of_the_cache():
    with FakeServer(respond=failing(reader(5), {4: Cut(after="the next")})) as server:
        turns = list(server.client().messages.run_tools(**JOB, tools=[read]).turns())
    assert_each_turn_reads_the_last(turns)
    cut, continued = (attempt.usage for attempt in turns[3].attempts)
    assert continued.cache_creation_input_tokens == 0
    assert continued.cache_read_input_tokens > cut.cache_read_input_tokens
    del server.requests[4]
    assert_each_begins_with_the_last(server.requests)


def test_after_a_mend_the_requests_go_on_from_the_mended_one():
    refusal = Status(400, "messages.1.content.0: Invalid signature in thinking block")
    with FakeServer(respond=failing(reader(6, thinks=True), {3: refusal})) as server:
        turns = list(server.client().messages.run_tools(**JOB, tools=[read]).turns())
    assert_each_begins_with_the_last(server.requests[3:])
    assert_each_turn_reads_the_last(turns[2:])


def test_another_owner_sends_the_same_beginning(tmp_path):
    job = JOB | {"run_id": "book", "tools": [read], "system": "Bé brief. 1e3 \u2028"}
    with FakeServer(respond=reader(5)) as server:
        with server.client(journal=rillet.Journal(tmp_path / "db")).messages.run_tools(
            **job
        ) as run:
            next(turn for turn in run.turns() if "page 2" in turn.text)
        other = server.client(journal=rillet.Journal(tmp_path / "db"))
        assert_each_turn_reads_the_last(list(other.runs.resume("book", tools=[read]).turns()))
    assert_each_begins_with_the_last(server.requests)


def block(**more):
    return [{"type": "text", "text": "Read all.", **more}]


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"cache_control": None}, 0),
        ({"extra_body": {"cache_control": None}}, 0),
        ({"cache_control": MARK | {"ttl": "1h"}}, 1),
        ({"system": block(cache_control=MARK) * 4}, 4),
        ({"messages": [{"role": "user", "content": block(cache_control=MARK)}]}, 1),
        ({"tools": [rillet.Tool(read, cache_control=MARK)]}, 1),
    ],
)
def test_the_callers_own_choice_stands(fields, count):
    with FakeServer(respond=reader(2)) as server:
        server.client().messages.run_tools(**JOB | {"tools": [read]} | fields).until_done()
    assert list(map(marks, server.requests)) == [count] * 3


def test_what_only_looks_like_a_mark_is_none(server):
    def configure(cache_control: dict) -> str:
        return json.dumps({"cache_control": MARK})

    server.add(Reply(rillet.testing.ToolCall("configure", {"cache_control": MARK})), Reply("Done"))
    server.client().messages.run_tools(**JOB, tools=[configure]).until_done()
    assert [request.body["cache_control"] for request in server.requests] == [MARK] * 2


def test_a_plain_call_is_marked_only_if_it_asks(server):
    server.add(Reply("One"), Reply("Two"))
    server.client().messages.create(**JOB)
    server.client().messages.create(**JOB, cache_control="auto")
    assert [request.body.get("cache_control") for request in server.requests] == [None, MARK]


@pytest.mark.parametrize(
    "refusal",
    [
        Status(400, "cache_control: Extra inputs are not permitted"),
        Status(403, "Your request did not allow prompt caching."),
        Status(422, "Unknown field in the request"),
        Status(400, "Invalid API parameter, please check the documentation."),
        Raw(b"Bad Request", status=400),
    ],
)
def test_a_mark_that_is_refused_is_left_out(refusal):
    respond = reader(2)
    with FakeServer(respond=lambda sent: refusal if marks(sent) else respond(sent)) as server:
        run = server.client(max_retries=0).messages.run_tools(**JOB, tools=[read])
        assert [event.kind for event in of_type(run.events(), "notice")] == ["cache_mark_left_out"]
    assert run.get_final_text() == ENDING
    assert list(map(marks, server.requests)) == [1, 0, 0, 0]


@pytest.mark.parametrize("own", [{"cache_control": MARK}, {"system": block(cache_control=MARK)}])
def test_the_callers_own_mark_is_never_left_out(server, own):
    server.add(Status(400, "cache_control: Extra inputs are not permitted"))
    with pytest.raises(rillet.BadRequestError, match="Extra inputs"):
        server.client().messages.run_tools(**JOB, **own).until_done()
    assert len(server.requests) == 1


HOUR = MARK | {"ttl": "1h"}


@pytest.mark.parametrize(("at_once", "count"), [(9, 1), (12, 2)])
def test_the_callers_top_level_mark_reaches_back_over_a_wide_turn(at_once, count):
    with FakeServer(respond=reader(4 * at_once, at_once)) as server:
        run = server.client().messages.run_tools(**JOB, tools=[read], cache_control=HOUR)
        assert_each_turn_reads_the_last(list(run.turns()))
        assert marks(server.requests[-1]) == json.dumps(server.requests[-1].body).count('"1h"')
        assert marks(server.requests[-1]) == count
        server.client().messages.create(**JOB | {"messages": run.messages[:-1]}, cache_control=HOUR)
        assert marks(server.requests[-1]) == 1


def test_a_wide_turn_gets_no_mark_beside_the_callers_marks_on_blocks():
    own = {"system": block(cache_control=HOUR) * 3, "cache_control": HOUR}
    with FakeServer(respond=reader(24, 12)) as server:
        server.client().messages.run_tools(**JOB, **own, tools=[read]).until_done()
    assert list(map(marks, server.requests)) == [4] * 3


def test_a_call_without_a_mark_leaves_its_history_unparsed(server, monkeypatch):
    monkeypatch.setattr("rillet._core.spec._split_list", lambda turns: pytest.fail("parsed"))
    server.add(Reply("Hello"))
    asked = [{"role": "user", "content": "Hi"}]
    with server.client().messages.stream(model="m", max_tokens=9, messages=asked) as stream:
        assert stream.get_final_text() == "Hello"
