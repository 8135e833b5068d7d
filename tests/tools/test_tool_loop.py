import asyncio
import contextvars
import threading

import pytest
from support.wire import ASK, STORY, of_type

import rillet
from rillet.testing import Cut, Reply, Status, Thinking, ToolCall

DONE = Reply("Done")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(ran):
    @rillet.tool
    def note(word: str):
        ran.append(word)
        if word == "fail":
            raise OSError("The disk is full")
        return word.upper()

    return note


def calling(*words, **options):
    return Reply(*[ToolCall("note", {"word": word}) for word in words], **options)


def results(turn):
    return [(block["content"], block.get("is_error", False)) for block in turn["content"]]


def test_a_run_reads_like_a_stream_and_runs_each_call_once(server, connect, note, ran):
    calls = calling("a", "b").content
    first = Reply(Thinking("Hm", "sig"), STORY, *calls, usage={"output_tokens": 10})
    last = Reply("Done", usage={"output_tokens": 5})
    server.add(Cut(after='"b'), first, Status(529), last)
    search = {"type": "web_search_20250305", "name": "web_search"}
    with connect().messages.run_tools(**ASK, tools=[note, search]) as run:
        events = list(run)
        assert run.get_final_text() == "Done"
    assert sorted(ran) == ["a", "b"]
    assert "".join(event.text for event in of_type(events, "text")) == STORY + "Done"
    assert sorted(event.content for event in of_type(events, "tool_result")) == ["A", "B"]
    sent = server.requests[-1].body
    assert sent["tools"] == [note.to_param(), search]
    assert sent["messages"][1]["content"][0]["signature"] == "sig"
    assert results(sent["messages"][2]) == [("A", False), ("B", False)]
    assert run.messages[:3] == sent["messages"]
    assert run.total_usage.output_tokens == 1 + 10 + 5


@pytest.mark.parametrize(
    ("call", "told", "runs"),
    [
        (ToolCall("note", {"word": "fail"}), "OSError: The disk is full", True),
        (ToolCall("other"), "no tool 'other'", False),
        (ToolCall("note", '{"word": "a'), "truncated", False),
        (ToolCall("note", '{"word": a}'), "INVALID_JSON", False),
        (ToolCall("note", '{"word": 1e999}'), "out of range", False),
        (ToolCall("note", {"word": 1}), "schema", False),
    ],
)
def test_a_failed_call_goes_back_as_an_error(server, connect, note, ran, call, told, runs):
    server.add(Reply(call), DONE)
    assert connect().messages.run_tools(**ASK, tools=[note]).get_final_text() == "Done"
    ((content, is_error),) = results(server.requests[1].body["messages"][2])
    assert told in content
    assert (is_error, bool(ran)) == (True, runs)


def test_a_repaired_input_runs_for_a_tool_that_opted_in(server, note, ran):
    server.add(Reply(ToolCall("note", '{"word": "ab'), stop_reason="max_tokens"), DONE)
    tool = rillet.Tool(note.function, accept_repaired=True)
    server.client().messages.run_tools(**ASK, tools=[tool]).until_done()
    assert ran == ["ab"]


def test_async_tools_and_plain_definitions(server, connect):
    async def later(word):
        await asyncio.sleep(0)
        return word * 2

    tool = {"name": "note", "input_schema": {"type": "object"}, "function": later}
    server.add(calling("a"), DONE)
    connect().messages.run_tools(**ASK, tools=[tool]).until_done()
    assert results(server.requests[1].body["messages"][2]) == [("aa", False)]


def test_the_approval_hook(server, connect, note, ran):
    server.add(calling("a", "b", "c"), DONE)
    verdicts = {"a": True, "b": False, "c": "Not today."}
    connect().messages.run_tools(
        **ASK, tools=[note], approve=lambda call: verdicts[call.input["word"]]
    ).until_done()
    allowed, refused, told_why = results(server.requests[1].body["messages"][2])
    assert (ran, allowed, refused[1]) == (["a"], ("A", False), True)
    assert "Not today." in told_why[0]


def test_the_caller_steers_between_turns(server, connect, note):
    server.add(calling("a"), DONE, calling("b"), DONE)
    with connect().messages.run_tools(**ASK, tools=[note]) as run:
        for number, _ in enumerate(run.turns(), 1):
            if number == 1:
                run.params["model"] = "smaller"
            elif number == 2:
                run.messages.append({"role": "user", "content": "One more"})
            else:
                run.stop()
    assert [request.body["model"] for request in server.requests] == ["m", "smaller", "smaller"]
    assert results(run.messages[-1]) == [("B", False)]


@pytest.mark.parametrize(
    ("ending", "error"), [(Status(400), rillet.BadRequestError), (None, rillet.TurnLimitError)]
)
def test_after_an_error_the_history_goes_on(server, connect, note, ran, ending, error):
    server.add(calling("a"), calling("b"), *[ending] * bool(ending), DONE)
    client = connect()
    run = client.messages.run_tools(**ASK, tools=[note], max_turns=None if ending else 2)
    with pytest.raises(error):
        run.until_done()
    again = client.messages.run_tools(**ASK | {"messages": run.messages}, tools=[note])
    assert (again.get_final_text(), ran) == ("Done", ["a", "b"])


def test_a_runaway_loop_ends_by_default(server, note):
    server.add(*[calling("a")] * 60)
    with pytest.raises(rillet.TurnLimitError, match="50 turns"):
        server.client().messages.run_tools(**ASK, tools=[note]).until_done()


TOKEN = {"resumption": {"type": "available", "token": "t"}}


@pytest.mark.parametrize(
    ("stop_reason", "has_call", "runs", "requests", "kept"),
    [
        ("end_turn", False, False, 1, True),
        ("end_turn", True, True, 2, True),
        ("tool_use", True, True, 2, True),
        ("stop_sequence", True, False, 1, True),
        ("max_tokens", False, False, 1, True),
        ("max_tokens", True, True, 2, True),
        ("pause_turn", False, False, 2, True),
        ("compaction", False, False, 2, True),
        ("server_timeout", False, False, 2, True),
        ("model_context_window_exceeded", True, False, 1, True),
        ("refusal", True, False, 1, False),
        ("schema_enforcement_failed", True, False, 1, False),
        ("a_new_reason", True, False, 1, True),
    ],
)
def test_every_stop_reason(server, note, ran, stop_reason, has_call, runs, requests, kept):
    content = [*calling("a").content * has_call, "So far."]
    details = TOKEN if stop_reason == "server_timeout" else None
    server.add(Reply(*content, stop_reason=stop_reason, stop_details=details), DONE)
    run = server.client().messages.run_tools(**ASK, tools=[note])
    final = run.get_final_message()
    assert final.stop_reason == (stop_reason if requests == 1 else "end_turn")
    assert (bool(ran), len(server.requests), len(run.messages) > 1) == (runs, requests, kept)
    assert ("resumption" in server.requests[-1].body) == bool(details)


def test_ctrl_c_in_a_tool_keeps_the_results_so_far(server):
    @rillet.tool
    def note(word: str):
        if word == "b":
            raise KeyboardInterrupt
        return word

    server.add(calling("a", "b", "c"), DONE)
    client = server.client()
    run = client.messages.run_tools(**ASK, tools=[note])
    with pytest.raises(KeyboardInterrupt):
        run.until_done()
    done, interrupted, not_begun = results(run.messages[-1])
    assert done == ("a", False)
    assert "interrupted" in interrupted[0]
    assert "not run" in not_begun[0]
    assert client.messages.create(**ASK | {"messages": run.messages}).text == "Done"


@pytest.mark.parametrize("connect", ["async", "aiohttp"], indirect=True)
def test_calls_that_all_run_together_are_answered_in_order(server, connect):
    together = threading.Barrier(3)

    @rillet.tool
    def note(word: str):
        together.wait(20)
        return word

    @rillet.tool
    async def slow():
        await asyncio.to_thread(together.wait, 20)
        await asyncio.sleep(0.05)
        return "last"

    server.add(Reply(ToolCall("slow"), *calling("a", "b").content), DONE)
    connect().messages.run_tools(**ASK, tools=[note, slow], sequential=False).until_done()
    sent = results(server.requests[1].body["messages"][2])
    assert sent == [("last", False), ("a", False), ("b", False)]


def test_cancellation_keeps_the_results_so_far(server):
    server.add(calling("a", "hang"), DONE)

    async def main():
        hanging = asyncio.Event()

        @rillet.tool
        async def note(word: str):
            if word == "hang":
                hanging.set()
                await asyncio.Event().wait()
            return word

        async with server.async_client() as client:
            run = client.messages.run_tools(**ASK, tools=[note])
            task = asyncio.create_task(run.until_done())
            await hanging.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            assert asyncio.all_tasks() == {asyncio.current_task()}
            assert [is_error for _, is_error in results(run.messages[-1])] == [False, True]
            assert (await client.messages.create(**ASK | {"messages": run.messages})).text == "Done"

    asyncio.run(main())


async def awaits_a_cancelled_task():
    task = asyncio.create_task(asyncio.sleep(20))
    task.cancel()
    await task


async def cancels_its_own_task():
    asyncio.current_task().cancel()
    await asyncio.sleep(20)


def raises_it_in_a_thread():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    "tool", [awaits_a_cancelled_task, cancels_its_own_task, raises_it_in_a_thread]
)
def test_a_tools_own_cancelled_error_is_an_error_result(server, connect, note, tool):
    server.add(Reply(ToolCall(tool.__name__), *calling("a").content), DONE)
    assert connect().messages.run_tools(**ASK, tools=[tool, note]).get_final_text() == "Done"
    (content, is_error), other = results(server.requests[1].body["messages"][2])
    assert ("CancelledError" in content, is_error, other) == (True, True, ("A", False))


def test_the_sync_client_runs_async_tools_and_hooks_inside_a_running_loop(server):
    user = contextvars.ContextVar("user")

    async def note(word: str):
        await asyncio.sleep(0)
        return user.get() + word

    async def approve(call):
        return True

    async def cell():
        user.set("ann:")
        server.client().messages.run_tools(**ASK, tools=[note], approve=approve).until_done()

    server.add(calling("a"), DONE)
    asyncio.run(cell())
    assert results(server.requests[1].body["messages"][2]) == [("ann:a", False)]


def test_sequential_calls_run_one_after_another(server, connect, ran):
    async def note(word: str):
        ran.append(f"begin {word}")
        await asyncio.sleep(0.01)
        ran.append(f"end {word}")

    server.add(calling("a", "b"), DONE)
    connect().messages.run_tools(**ASK, tools=[note], sequential=True).until_done()
    assert ran == ["begin a", "end a", "begin b", "end b"]


INVALID = Reply(ToolCall("note", '{"word": "a"}]'))
TRUNCATED = Reply(ToolCall("note", '{"word": "a'), stop_reason="max_tokens")


@pytest.mark.parametrize(
    ("reply", "cause"), [(INVALID, "'note' is invalid"), (TRUNCATED, "Raise max_tokens")]
)
def test_three_turns_of_input_that_does_not_parse_end_the_run(server, connect, note, reply, cause):
    partly = Reply(*calling("a").content, *INVALID.content)
    server.add(reply, reply, partly, reply, reply, reply, DONE)
    client = connect()
    run = client.messages.run_tools(**ASK, tools=[note], max_turns=None)
    with pytest.raises(rillet.TurnLimitError, match=f"3 turns in a row.*{cause}"):
        run.until_done()
    assert len(server.requests) == 6
    assert client.messages.create(**ASK | {"messages": run.messages}).text == "Done"


@pytest.mark.parametrize(("choice", "forced"), [("any", True), ("tool", True), ("auto", False)])
def test_the_turn_limit_names_a_forced_tool_choice(server, note, choice, forced):
    server.add(calling("a"), calling("b"))
    request = ASK | {"tools": [note], "tool_choice": {"type": choice}}
    with pytest.raises(rillet.TurnLimitError, match="max_turns") as raised:
        server.client().messages.run_tools(**request, max_turns=2).until_done()
    assert ("tool_choice" in str(raised.value)) == forced
