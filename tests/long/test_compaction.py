"""A history that grows too long has its older turns summarised."""

import io
import json
from decimal import Decimal

import pytest
from support.long_runs import (
    ENDING,
    JOB,
    asks_for_summary,
    failing,
    pages_read,
    read,
    reader,
    summary,
)
from support.platforms import PlatformServer, platform
from support.wire import FOUND, STORY, of_type

import rillet
from rillet.testing import Cut, FakeServer, Raw, Reply, Status, Thinking, ToolCall

QUESTION = JOB["messages"][0]


def start(server, compact_at=5000, client=None, **fields):
    request = JOB | {"tools": [read], "compact_at": compact_at} | fields
    return (client or server.client()).messages.run_tools(**request)


def summaries(server):
    return [request for request in server.requests if asks_for_summary(request)]


def history_of(pages):
    with FakeServer(respond=reader(pages)) as server:
        run = start(server, None, max_turns=None)
        run.until_done()
    return run.messages[:-1]


def test_a_run_outlasts_its_window(connect):
    with FakeServer(respond=reader(20), context_window=7000) as server:
        with start(server, client=connect(server)) as run:
            events = list(run.events())
        assert run.get_final_text() == ENDING
    assert [event.call.input["page"] for event in of_type(events, "tool_start")] == [*range(1, 21)]
    assert [event.turn for event in of_type(events, "turn_end")] == [*range(1, 22)]
    assert len(of_type(events, "message_start")) == 21 and not of_type(events, "retry")
    compactions = of_type(events, "compaction")
    assert len(compactions) == len(summaries(server)) == 4
    assert run.messages[0] == QUESTION and compactions[-1].summary in str(run.messages[1])
    turns = [event.message for event in of_type(events, "turn_end")]
    assert run.cost > sum(turn.cost for turn in turns)
    assert run.total_usage.output_tokens > sum(turn.usage for turn in turns).output_tokens


def test_the_latest_turns_stay_and_the_summary_reads_the_cache():
    with FakeServer(respond=reader(45)) as server:
        run = start(server, 40_000)
        for event in run.events():
            if event.type == "turn_end":
                before, spent = [*run.messages], run.total_usage
            elif event.type == "compaction":
                break
        assert run.messages[3:] == before[1 + event.replaced :] and len(run.messages[3:]) == 6
        assert server.requests[-1].body["messages"][:-1] == before[: 1 + event.replaced]
        assert run.total_usage.cache_read_input_tokens - spent.cache_read_input_tokens > 35_000
        assert run.total_usage.cache_creation_input_tokens - spent.cache_creation_input_tokens < 200


def test_it_works_on_a_platform():
    with PlatformServer(respond=reader(8), context_window=7000) as server:
        client = server.client(platform=platform("Bedrock"))
        assert start(server, client=client).get_final_text() == ENDING


@pytest.mark.parametrize("hold", ["auto", "all"])
def test_an_overflow_is_compacted_too(hold):
    with FakeServer(respond=reader(12), context_window=5000) as server:
        run = start(server, 150_000, server.client(hold=hold, max_retries=0))
        assert "".join(run.text_stream).endswith(ENDING)
    assert list(map(pages_read, summaries(server))) == [4, 8]  # the fifth page overflows


@pytest.mark.parametrize("hold", ["auto", "all"])
def test_an_answer_that_fills_the_window_goes_on_after_a_summary(hold):
    long = " ".join(f"Line {number} of the report." for number in range(200))
    respond = lambda sent: summary(sent) if asks_for_summary(sent) else Reply(long)  # noqa: E731
    with FakeServer(respond=respond, context_window=5000) as server:
        run = start(server, 150_000, server.client(hold=hold), messages=history_of(4))
        assert "".join(run.text_stream) == run.get_final_text() == long
    assert len(server.requests) == 3 and run.messages[-1]["content"][0]["text"] == long


@pytest.mark.parametrize("compact_at", [5000, 150_000])
def test_a_history_too_long_to_summarise_goes_piece_by_piece(connect, compact_at):
    seen = set()

    def summarise(request):
        seen.update(page for page in range(30) if f"Page {page}. rain" in json.dumps(request.body))
        return summary(request)

    with FakeServer(respond=reader(30, summarise=summarise), context_window=7000) as server:
        with start(server, compact_at, connect(server), messages=history_of(30)) as run:
            assert len(of_type(run.events(), "compaction")) == 1
        assert run.get_final_text() == ENDING
    kept = {page for page in range(31) if f"Page {page}. rain" in json.dumps(run.messages)}
    assert seen | kept == {*range(1, 31)}


def test_one_huge_latest_turn_is_an_error_after_one_try():
    def read(page: int) -> str:
        return f"Page {page}. " + "rain " * (10_000 if page == 3 else 10)

    with FakeServer(respond=reader(5), context_window=7000) as server:
        run = start(server, tools=[read])
        with pytest.raises(rillet.ContextOverflowError):
            run.until_done()
        assert len(summaries(server)) == 1
        run.messages[-1]["content"][0]["content"] = "Page 3. Too long."
        assert start(server, tools=[read], messages=run.messages).get_final_text() == ENDING


def test_a_compaction_that_gains_little_is_not_repeated_at_each_turn():
    def read(page: int) -> str:
        return f"Page {page}."

    with FakeServer(respond=reader(20)) as server:
        start(server, tools=[read], system="Be brief. " * 3000).until_done()
    assert len(summaries(server)) == 1


@pytest.mark.parametrize(
    "outcome",
    [
        Status(500),
        Reply("Half a summ", stop_reason="max_tokens"),
        Reply("No.", stop_reason="refusal"),
        Reply(" "),
        Reply("I can't help with that."),
        Reply("I\u2019m sorry, but there is nothing to sum up."),
        Reply("First this.", ToolCall("read", {"page": 99})),
    ],
)
def test_if_the_summary_fails_the_history_stays(outcome):
    with FakeServer(respond=reader(9, summarise=lambda _: outcome), context_window=7000) as server:
        run, events = start(server), []
        with pytest.raises(rillet.ContextOverflowError, match="No summary"):
            events.extend(run.events())
    assert {event.kind for event in of_type(events, "notice")} == {"compaction_failed"}
    assert not of_type(events, "compaction")
    assert len(run.messages) == 15 and pages_read(server.requests[-1]) < 99


def test_a_summary_is_retried_and_continued_out_of_the_readers_sight():
    faults = {6: Status(529), 7: Cut(after="Nothing else")}
    with FakeServer(respond=failing(reader(6), faults)) as server:
        events = list(start(server).events())
    assert len(of_type(events, "retry")) == 2
    (compaction,) = of_type(events, "compaction")
    assert compaction.summary == "I have read up to Page 4. Nothing else has happened so far."
    assert "Nothing" not in "".join(str(event) for event in events if event is not compaction)


def test_a_model_that_calls_a_tool_instead_is_forbidden_to():
    def summarise(request):
        is_forbidden = request.body.get("tool_choice") == {"type": "none"}
        return summary(request) if is_forbidden else Reply(ToolCall("read", {"page": 99}))

    with FakeServer(respond=reader(6, summarise=summarise)) as server:
        assert len(of_type(start(server).events(), "compaction")) == 1


def test_a_summary_has_no_format_and_can_have_no_effects():
    fields = {
        "mcp_servers": [{"type": "url", "url": "http://127.0.0.1", "name": "s"}],
        "output_config": {"format": {"type": "json_schema", "schema": {}}, "effort": "low"},
        "stop_sequences": ["Page"],
    }
    with FakeServer(respond=reader(6)) as server:
        start(server, **fields).until_done()
    (body,) = (request.body for request in summaries(server))
    assert (body["tool_choice"], body["output_config"]) == ({"type": "none"}, {"effort": "low"})
    assert "stop_sequences" not in body


@pytest.mark.parametrize(
    ("model", "thinking"),
    [("claude-opus-5-5", {"type": "adaptive"}), ("m", {"type": "enabled", "budget_tokens": 100})],
)
def test_no_request_is_refused_for_its_thinking(model, thinking):
    with FakeServer(respond=reader(12, thinks=True)) as server:
        events = list(start(server, model=model, thinking=thinking).events())
    assert of_type(events, "compaction") and not of_type(events, "notice")


def test_a_withdrawn_tool_stays_withdrawn():
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "pay"}}
    system, paid = {"role": "system", "content": [removal]}, []
    history = history_of(6)
    history.insert(3, system)
    with FakeServer(Reply("A summary"), Reply(ToolCall("pay")), Reply("Done")) as server:
        pay = rillet.Tool(lambda: paid.append(1), name="pay")
        run = start(server, messages=history, tools=[read, pay])
        assert len(of_type(run.events(), "compaction")) == 1
    assert run.messages[1] == system and not paid


def test_a_server_side_call_is_not_parted_from_its_result():
    search = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
    history = history_of(6)
    history[-2]["content"].append(search)
    history += [{"role": "assistant", "content": [FOUND, {"type": "text", "text": STORY}]}]
    history += [{"role": "user", "content": "And then?"}]
    with FakeServer(respond=reader(6)) as server:
        start(server, messages=history).until_done()
    for request in server.requests:
        assert json.dumps(request.body).count("srv_1") in (0, 2)
    assert len(summaries(server)) == 1


def test_a_new_question_is_still_answered():
    with FakeServer(respond=reader(4)) as server:
        run = start(server)
        for turn in run.turns():
            if turn.text == ENDING and not summaries(server):
                run.messages.append({"role": "user", "content": "Again. " * 800})
    assert len(summaries(server)) == 1
    assert server.requests[-1].body["messages"][-1]["content"].startswith("Again.")


def test_a_thread_begins_anew_after_it():
    script = [
        Reply(ToolCall("read", {"page": n}), usage={"input_tokens": n * 2500}) for n in (1, 2)
    ]
    with FakeServer(*script, Reply("A summary"), Reply("Done")) as server:
        start(server, thread={"type": "create"}).until_done()
        kinds = [request.body.get("thread", {}).get("type") for request in server.requests]
        assert kinds == ["create", "continue", None, "create"]
        with pytest.raises(rillet.UsageError, match="whole history"):
            start(server, thread={"type": "continue", "previous_message_id": "m"})


def test_without_the_option_an_overflow_can_be_shortened_and_sent_again(connect):
    with FakeServer(respond=reader(9), context_window=7000) as server:
        run = start(server, None, connect(server))
        with pytest.raises(rillet.ContextOverflowError) as raised:
            run.until_done()
        assert raised.value.remedy == "shorten_conversation" and not summaries(server)
        shorter = [QUESTION, *run.messages[-2:]]
        assert start(server, None, messages=shorter).get_final_text() == ENDING


def test_an_overflow_in_a_gateways_words_does_not_cost_the_cache():
    overflow = Raw(b"This model's maximum context length is 4096 tokens.", status=400)
    respond, left = reader(5), [overflow]
    with FakeServer(
        respond=lambda sent: left.pop() if left and pages_read(sent) == 3 else respond(sent)
    ) as server:
        events = list(start(server, 150_000).events())
    assert len(of_type(events, "compaction")) == 1
    assert all("cache_control" in request.body for request in server.requests)


@pytest.mark.parametrize("compact_at", [3000, 150_000])
def test_a_run_that_compacts_can_be_recorded(compact_at):
    with FakeServer(respond=reader(6), context_window=5000) as server:
        run = start(server, compact_at, recorder=rillet.Recorder(file := io.BytesIO()))
        assert run.get_final_text() == ENDING
    assert file.getvalue().count(b"event: message_stop") == 7 + len(summaries(server))


@pytest.mark.parametrize("compact_at", [5000, 150_000])
def test_another_owner_goes_on_from_the_summary(tmp_path, compact_at):
    with FakeServer(respond=reader(9), context_window=7000) as server:
        first, second = (server.client(journal=rillet.Journal(tmp_path / "db")) for _ in range(2))
        with start(server, compact_at, first, run_id="book", max_cost=Decimal(5)) as run:
            next(event for event in run.events() if event.type == "compaction")
        assert second.runs.get("book").cost == run.cost > 0
        sent, resumed = len(server.requests), second.runs.resume("book", tools=[read])
        assert resumed.get_final_text() == ENDING and resumed.cost > run.cost
    assert server.requests[sent].body["messages"] == run.messages


def test_a_stored_run_that_overflowed_goes_on_with_compact_at(tmp_path):
    with FakeServer(respond=reader(9), context_window=7000) as server:
        client = server.client(journal=rillet.Journal(tmp_path / "db"))
        with pytest.raises(rillet.ContextOverflowError):
            start(server, None, client, run_id="book").until_done()
        run = client.runs.resume("book", tools=[read], compact_at=5000)
        assert run.get_final_text() == ENDING
        stored, events = client.runs.get("book"), list(client.runs.events("book"))
    assert (stored.messages, stored.cost) == (run.messages, run.cost)
    assert len(of_type(events, "tool_result")) == 9 and "Page 1. rain" not in str(stored.messages)


BLOCK = {"type": "compaction", "content": "So far, rain."}
SUMMARIZE = {"type": "summarize"}


@pytest.mark.parametrize("block", [BLOCK, BLOCK | {"content": None}])
@pytest.mark.parametrize("run_id", [None, "book"])
def test_the_servers_own_compaction_is_asked_for_once(server, tmp_path, block, run_id):
    call = Reply(ToolCall("read", {"page": 1}))
    server.add(call, Reply(block, stop_reason="compaction"), call, Reply("Done"))
    client = server.client(journal=rillet.Journal(tmp_path / "db"))
    run = start(server, None, client, stop_sequences=["x"], run_id=run_id)
    next(run.turns())
    run.params["compaction"] = SUMMARIZE
    assert run.get_final_text() == "Done"
    bodies = [request.body for request in server.requests]
    assert [body.get("compaction") for body in bodies] == [None, SUMMARIZE, None, None]
    assert ["stop_sequences" in body for body in bodies] == [True, False, True, True]
    summarised = [{"role": "assistant", "content": [BLOCK]}]
    assert bodies[2]["messages"] == (summarised if block["content"] else bodies[1]["messages"])


@pytest.mark.parametrize(
    "given", [{"compaction": SUMMARIZE}, {"extra_body": {"compaction": SUMMARIZE}}]
)
def test_a_run_may_begin_with_the_servers_compaction(server, given):
    server.add(Reply(BLOCK, stop_reason="compaction"), Reply("Done"))
    run = start(server, None, **given)
    run.until_done()
    assert [request.body.get("compaction") for request in server.requests] == [SUMMARIZE, None]
    assert run.messages[0]["content"][0] == BLOCK


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "added",
    [
        [user("Use metric units.")],
        [user("Why? " * 400), user("Be brief.")],
        [{"role": "system", "content": "Be brief."}, user("Why?")],
    ],
)
def test_what_has_no_answer_yet_stays_with_its_call(added):
    history = [QUESTION, user("The task."), *history_of(6)[1:], *added]
    with FakeServer(respond=reader(6)) as server:
        start(server, messages=history).until_done()
    sent, latest = server.requests[-1].body["messages"], 2 + len(added)
    assert len(summaries(server)) == 1 and "Page 5. rain" not in str(sent)
    assert sent[:2] == history[:2] and sent[-latest:] == history[-latest:]


def test_a_question_of_two_messages_stays_whole():
    question = [user("Why? " * 800), user("Be brief.")]
    history = [*history_of(6), {"role": "assistant", "content": ENDING}, *question]
    with FakeServer(respond=reader(6)) as server:
        start(server, messages=history).until_done()
    assert len(summaries(server)) == 1 and server.requests[-1].body["messages"][2:] == question


@pytest.mark.parametrize(
    ("text", "is_taken"),
    [
        ("rain " * 6000, False),
        ("Unfortunately, I cannot do that.", False),
        ("I could not open page 3, and read the rest.", True),
        ("I can't say much yet. " + "Each page is about rain. " * 20, True),
    ],
    ids=["too long", "refusal", "past tense", "long"],
)
def test_only_a_summary_that_shortens_the_history_is_taken(text, is_taken):
    with FakeServer(Reply(text), Reply("Done")) as server:
        events = list(start(server, messages=history_of(6)).events())
    assert len(of_type(events, "compaction")) == is_taken != len(of_type(events, "notice"))
    assert ("Page 1. rain" in str(server.requests[-1].body)) != is_taken


def test_a_summary_that_is_a_call_is_said_to_be_one():
    call = Reply("First this.", ToolCall("read", {"page": 99}), stop_reason="end_turn")
    with FakeServer(call, call, Reply("Done")) as server:
        (notice,) = of_type(start(server, messages=history_of(6)).events(), "notice")
    assert "called a tool" in notice.message


def test_a_turn_that_has_lost_its_opening_thinking_goes_on_without():
    enabled = {"type": "enabled", "budget_tokens": 100}
    opening = Reply(Thinking("Plan."), ToolCall("read", {"page": 1}))
    with FakeServer(opening, respond=reader(12)) as server:
        run = start(server, thinking=enabled)
        events = list(run.events())
        assert len(of_type(events, "compaction")) > 1 and not of_type(events, "notice")
        assert "thinking" not in server.requests[-1].body
        start(server, thinking=enabled, messages=[*run.messages, user("And?")]).until_done()
        assert server.requests[-1].body["thinking"] == enabled


def searched(number):
    call = {"type": "server_tool_use", "id": f"srv_{number}", "name": "web_search", "input": {}}
    found = [{"type": "web_search_result", "encrypted_content": "e" * 3000}]
    return call, {"type": "web_search_tool_result", "tool_use_id": call["id"], "content": found}


@pytest.mark.parametrize("compact_at", [3000, 150_000])
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("chain", ["paused", "paused in a call", "beside a client call"])
def test_a_chain_of_server_side_calls_is_summarised(chain, thinks, compact_at):
    replies, due = [], []
    for number in range(15):
        call, result = searched(number)
        said = [*due, *([Thinking("Hm.", f"signature-{number}")] if thinks else []), call]
        due = [] if chain == "paused" else [result]
        if chain == "beside a client call":
            replies.append(Reply(*said, ToolCall("look")))
        else:
            replies.append(Reply(*said, *([] if due else [result]), stop_reason="pause_turn"))
    replies.append(Reply(*due, ENDING))
    respond = lambda sent: summary(sent) if asks_for_summary(sent) else replies.pop(0)  # noqa: E731
    with FakeServer(respond=respond, context_window=6000) as server:
        run = start(server, compact_at, tools=[rillet.Tool(lambda: "rain", name="look")])
        events = list(run.events())
    assert run.get_final_text() == ENDING
    assert of_type(events, "compaction") and not of_type(events, "notice")
    for request in server.requests:
        sent = json.dumps(request.body)
        for number in range(15):
            assert f'"tool_use_id": "srv_{number}"' not in sent or f'"id": "srv_{number}"' in sent


def test_an_overflow_says_why_there_is_no_summary():
    with (
        FakeServer(respond=reader(3), context_window=500) as server,
        pytest.raises(rillet.ContextOverflowError, match=r"No summary.*no older turns"),
    ):
        start(server).until_done()


def test_a_model_that_starts_again_after_a_full_window_is_a_rewind():
    def respond(sent):
        lines = (f"Line {number} of report {len(server.requests)}." for number in range(200))
        return summary(sent) if asks_for_summary(sent) else Reply(" ".join(lines))

    with FakeServer(respond=respond, context_window=5000) as server:
        with pytest.raises(rillet.RewindError):
            list(start(server, 150_000, messages=history_of(4)).text_stream)
        assert "<anchor>" in str(server.requests[2].body["messages"][-1])
        run = start(server, 150_000, server.client(hold="all"), messages=history_of(4))
        assert "".join(run.text_stream) == run.get_final_text()


def test_an_abandoned_server_side_call_does_not_prevent_a_summary():
    history = history_of(6)
    history[1]["content"].insert(
        0, {"type": "server_tool_use", "id": "srv_1", "name": "web_search"}
    )
    with FakeServer(respond=reader(6)) as server:
        start(server, messages=history).until_done()
    assert len(summaries(server)) == 1
    assert "srv_1" not in json.dumps(server.requests[-1].body)
