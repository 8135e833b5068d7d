"""What making the same call again does, in each status."""

import asyncio
import gc
import threading
from contextlib import suppress
from dataclasses import dataclass

import pytest
from support.journals import (
    HALF,
    QUESTION,
    REQUEST,
    Deploy,
    deploying,
    read_until,
    read_up_to,
    results_in,
)
from support.shells import eventually, in_thread
from support.wire import STORY

import rillet
from rillet.testing import Cut, FakeServer, Reply, Stall, Status, Thinking, ToolCall

CALL = REQUEST | {"run_id": "order-17"}


def status(client):
    return client.runs.get("order-17").status


def interrupt_in_text(client, server, **fields):
    server.add(Stall(after=HALF), Reply(STORY))
    with client.messages.stream(**CALL | fields) as stream:
        read_until(stream, HALF)


def test_a_run_that_is_done_is_replayed(process, server):
    deploy = Deploy()
    server.add(Status(529), deploying("web"), Cut(after=HALF), Reply(STORY))
    seen = []
    for _ in range(2):
        with process().messages.run_tools(**CALL, tools=[deploy.tool]) as run:
            events = [event.to_dict() for event in run.events()]
            message = run.get_final_message()
            seen.append((events, run.messages, message, message.attempts, run.total_usage))
    assert seen[0] == seen[1]
    assert (message.text, deploy.runs, len(server.requests)) == (STORY, ["web"], 4)
    stored = process().runs.get("order-17")
    assert (stored.status, stored.messages) == ("done", run.messages)
    assert stored.total_usage == run.total_usage


def test_a_replayed_retry_keeps_its_cause_apart_from_its_advice(process, server):
    server.add(Status(429), Reply(STORY))
    with process().messages.stream(**CALL) as stream:
        live = read_up_to(stream, "retry").error
        stream.until_done()
    with process().messages.stream(**CALL) as stream:
        replayed = read_up_to(stream, "retry").error
    assert (replayed.cause, replayed.remedy, str(replayed)) == (live.cause, "slow_down", str(live))


def test_create_and_parse_are_paid_for_once(process, server):
    @dataclass
    class City:
        name: str

    server.add(Reply("Hi", ToolCall("own", id="toolu_1")), Reply('{"name": "Oslo"}'))
    for _ in range(2):
        client = process()
        assert client.messages.create(**CALL).tool_calls[0].id == "toolu_1"
        parsed = client.messages.parse(**REQUEST, run_id="city", output_format=City)
        assert parsed.parsed_output == City("Oslo")
    assert [request.body.get("stream") for request in server.requests] == [None, None]
    assert results_in(client.runs.get("order-17").messages) == []  # they are the caller's to give
    resumed = client.runs.resume("city", output_format=City).get_final_message()
    assert resumed.parsed_output == City("Oslo")


def test_another_process_finishes_the_sentence(process, server):
    interrupt_in_text(process(), server)
    client = process()
    stored = client.runs.get("order-17")
    assert (stored.status, stored.messages[-1]["content"][0]["text"]) == ("interrupted", HALF)
    with client.messages.stream(**CALL) as stream:
        assert "".join(stream.text_stream) == STORY
        message = stream.get_final_message()
    assert server.requests[1].body["messages"][1]["content"][0]["text"] == HALF
    assert [attempt.outcome for attempt in message.attempts] == ["closed", "complete"]
    assert message.id == message.attempts[0].message_id
    assert status(client) == "done"


def test_the_fake_server_goes_on_with_a_reply_whose_client_left(process, server):
    server.add(Reply(STORY, delay=0.05), Reply("For the next question."))
    for text in (STORY[:40], HALF):
        with process().messages.stream(**CALL) as stream:
            read_until(stream, text)
    assert process().messages.create(**CALL).text == STORY
    assert process().messages.create(**REQUEST).text == "For the next question."


def test_the_sdks_events_go_on_as_one_message(process, server):
    interrupt_in_text(process(), server)
    with process().messages.create(**CALL, stream=True) as stream:
        kinds = [event.type for event in stream if "delta" not in event.type]
    whole = ["message_start", "content_block_start", "content_block_stop", "message_stop"]
    assert [kind for kind in kinds if kind != "retry"] == whole


def test_text_that_was_taken_back_long_ago_is_not_shown(process, server):
    server.add(Cut(after=HALF), Reply(STORY, on_restart=Reply("Another answer.")))
    process(recovery="restart").messages.stream(**CALL).until_done()
    assert "".join(process().messages.stream(**CALL).text_stream) == "Another answer."
    assert "rewind" in [event.type for event in process().messages.stream(**CALL).events()]


def test_a_second_caller_follows_and_then_takes_over(process, server):
    server.add(Stall(after=HALF), Reply(STORY))
    with process().messages.stream(**CALL) as first, process().messages.stream(**CALL) as second:
        read_until(first, HALF)
        assert read_until(second, HALF) == HALF
        assert (status(process()), len(server.requests)) == ("running", 1)
        first.close()
        assert HALF + "".join(second.text_stream) == STORY


def test_of_many_callers_at_once_one_sends(process, server):
    deploy = Deploy()
    server.add(deploying("web"), Reply(STORY, delay=0.005))
    runs = [process().messages.run_tools(**CALL, tools=[deploy.tool]) for _ in range(6)]
    answers = [in_thread(run.get_final_text) for run in runs]
    assert {answer.result(30) for answer in answers} == {STORY}
    assert (deploy.runs, len(server.requests)) == (["web"], 2)


def test_a_failed_run_goes_on_and_its_follower_gets_the_error(process, server):
    server.add(Stall(after=HALF, seconds=0.5), Reply(STORY), Status(401), Reply("Done."))
    second = process()
    with process().messages.run_tools(**CALL) as run:
        read_up_to(run, "turn_end")
        run.messages.append({"role": "user", "content": "And then?"})
        follower = second.messages.run_tools(**CALL).__enter__()
        with pytest.raises(rillet.AuthenticationError):
            run.until_done()
    with pytest.raises(rillet.AuthenticationError) as caught:
        follower.until_done()
    assert (caught.value.status_code, caught.value.remedy) == (401, "check_key")
    assert type(second.runs.get("order-17").error) is rillet.AuthenticationError
    assert second.runs.resume("order-17").get_final_text() == "Done."
    assert server.requests[-1].body == server.requests[-2].body


def test_a_tool_with_a_result_never_runs_again(process, server):
    deploy = Deploy()
    server.add(deploying("web", "api"), Reply("Done."))
    with process().messages.run_tools(**CALL, tools=[deploy.tool]) as run:
        read_up_to(run, "tool_result")
    with process().runs.resume("order-17", tools=[deploy.tool]) as run:
        run.until_done()
    assert deploy.runs == ["web", "api"]
    assert results_in(server.requests[-1].body["messages"]) == ["web is live", "api is live"]


def test_a_tools_start_is_stored_before_it_begins(process, server):
    looker, found = process(), []
    deploy = Deploy(lambda: found.extend(results_in(looker.runs.get("order-17").messages)))
    server.add(deploying("web"), Reply("Done."))
    process().messages.run_tools(**CALL, tools=[deploy.tool]).until_done()
    assert "may or may not" in found[0]


def test_a_tool_that_was_announced_but_not_begun_is_run_by_the_next_owner(process, server):
    deploy = Deploy()
    server.add(deploying("web", "api"), Reply("Done."))
    with process().messages.run_tools(**CALL, tools=[deploy.tool]) as run:
        read_up_to(run, "tool_start")
    assert not deploy.runs
    assert process().runs.get("order-17").messages == run.messages
    process().runs.resume("order-17", tools=[deploy.tool]).until_done()
    assert deploy.runs == ["web", "api"]


def test_the_calls_after_one_that_timed_out_are_refused_for_the_next_owner_too(process, server):
    deploy = Deploy((release := threading.Event()).wait, timeout=0.05)
    server.add(deploying("web", "api"), Reply("Done."))
    with process().messages.run_tools(**CALL, tools=[deploy.tool]) as run:
        read_up_to(run, "tool_result")
    process().runs.resume("order-17", tools=[deploy.tool]).until_done()
    release.set()
    assert deploy.runs == ["web"]


def test_a_tool_that_outlasts_its_cancelled_task_keeps_the_run_until_it_ends(server, location):
    deploy = Deploy((release := threading.Event()).wait)
    server.add(deploying("web"), Reply("Done."))

    async def main():
        async with server.async_client(journal=rillet.Journal(location)) as client:
            run = client.messages.run_tools(**CALL, tools=[deploy.tool])
            task = asyncio.create_task(run.until_done())
            while not deploy.runs:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            found = (await client.runs.get("order-17")).status
            release.set()
            await client.runs.resume("order-17", tools=[deploy.tool]).until_done()
            return found

    assert asyncio.run(main()) == "running"
    assert results_in(server.requests[-1].body["messages"]) == ["web is live"]


def test_a_loop_that_is_left_at_its_last_turn_can_still_add_a_question(process, server):
    server.add(Reply("Wrong."), Reply("Right."))
    with process().messages.run_tools(**CALL) as run:
        read_up_to(run, "turn_end")
    with process().messages.run_tools(**CALL) as run:
        for message in run.turns():
            if message.text == "Wrong.":
                run.messages.append({"role": "user", "content": "Check that."})
    assert message.text == "Right."


def test_a_follower_keeps_to_its_total_timeout(process, server):
    server.add(Stall(after=HALF), Reply(STORY))
    with process().messages.stream(**CALL) as stream:
        read_until(stream, HALF)
        with pytest.raises(rillet.APITimeoutError) as caught:
            process(timeouts=rillet.Timeouts(total=0.2)).messages.create(**CALL)
        assert (caught.value.partial.text, status(process())) == (HALF, "running")


def text_of_events(stream):
    return "".join(e.delta.text for e in stream if e.type == "content_block_delta")


TEXT_READERS = {
    "text_stream": lambda messages: "".join(messages.stream(**CALL).text_stream),
    "loop": lambda messages: text_of_events(messages.stream(**CALL)),
    "create": lambda messages: text_of_events(messages.create(**CALL, stream=True)),
}


@pytest.mark.parametrize("read", TEXT_READERS.values(), ids=TEXT_READERS)
def test_a_model_that_will_not_go_on_costs_the_next_owner_no_rewind_error(process, server, read):
    other = Reply("In other words.")
    server.add(Stall(after=HALF), Reply(STORY, on_continue=other, on_restart=other))
    with process().messages.stream(**CALL) as stream:
        read_until(stream, HALF)
    assert [read(process().messages) for _ in range(2)] == ["In other words."] * 2


def test_stored_text_is_given_even_if_the_answer_cannot_go_on(process, server):
    server.add(Stall(after=HALF), Reply(STORY))
    with process().messages.stream(**CALL) as stream:
        read_until(stream, HALF)
    with FakeServer(Status(401)) as refusing, pytest.raises(rillet.AuthenticationError):
        pieces = []
        pieces += process(base_url=refusing.url).messages.stream(**CALL).text_stream
    assert "".join(pieces) == HALF


@pytest.mark.parametrize("fault", ["rewind", "retry"])
def test_a_stream_that_is_dropped_after_an_error_gives_up_its_lease(server, location, fault):
    client = server.client(journal=rillet.Journal(location), recovery="restart")
    slow = Reply("In other words, " * 3, delay=0.05)
    server.add(Cut(after=HALF), Reply(STORY, on_restart=slow, delay=0.02))
    with suppress(rillet.RewindError):
        for event in client.messages.create(**CALL, stream=True):
            if event.type == fault:
                break
    del event
    eventually(lambda: gc.collect() is None or status(client) == "interrupted")


def test_the_lease_is_renewed_in_a_long_tool(process, server):
    looker, statuses = process(), []

    def wait():
        threading.Event().wait(2.2)
        statuses.append(status(looker))

    server.add(deploying("web"), Reply("Done."))
    process(lease=1).messages.run_tools(**CALL, tools=[Deploy(wait).tool]).until_done()
    assert statuses == ["running"]


def test_a_run_that_is_dropped_gives_up_its_lease(server, location):
    client = server.client(journal=rillet.Journal(location))
    server.add(deploying("web"))
    gc.disable()
    try:
        for event in client.messages.run_tools(**CALL, tools=[Deploy().tool]).events():
            if event.type == "message_stop":
                break
        eventually(lambda: status(client) == "interrupted")
    finally:
        gc.enable()


def test_leaving_at_the_last_event_finishes_the_run(process, server):
    server.add(Reply("Hi"))
    for _ in range(2):
        with process().messages.stream(**CALL) as stream:
            read_up_to(stream, "message_stop")
        assert (stream.get_final_text(), status(process())) == ("Hi", "done")


def test_a_cancel_stops_a_silent_stream_and_keeps_its_text(process, server):
    server.add(Stall(after=HALF), Reply(STORY))
    other = process()
    for is_owner in (True, False):
        with process().messages.run_tools(**CALL) as run:
            read_until(run, HALF)
            assert not is_owner or other.runs.cancel("order-17")
            with pytest.raises(rillet.StreamClosedError, match="cancelled") as caught:
                run.until_done()
        assert caught.value.partial.text == run.messages[-1]["content"][0]["text"] == HALF
    assert (status(other), len(server.requests)) == ("cancelled", 1)
    assert other.runs.get("order-17").messages == run.messages


def test_a_cancel_ends_a_wait_and_comes_before_the_next_tool(process, server):
    client, deploy = process(), Deploy()
    server.add(Status(429, retry_after=200), deploying("web"))
    for run_id, at in (("waits", "retry"), ("deploys", "tool_start")):
        with process().messages.run_tools(**REQUEST, run_id=run_id, tools=[deploy.tool]) as run:
            read_up_to(run, at)
            client.runs.cancel(run_id)
            with pytest.raises(rillet.StreamClosedError):
                run.until_done()
    assert not deploy.runs


def test_cancel_and_delete_say_whether_they_did_anything(process, server):
    client = process()
    server.add(Reply("One"), Reply("Two"))
    client.messages.create(**CALL)
    assert not (
        client.runs.cancel("order-17") or client.runs.cancel("x") or client.runs.delete("x")
    )
    assert client.runs.delete("order-17")
    assert client.runs.get("order-17") is None
    assert client.messages.create(**CALL).text == "Two"


def test_deleting_a_run_stops_its_owner(process, server):
    server.add(Stall(after=HALF), Reply(STORY))
    with process().messages.stream(**CALL) as stream:
        read_until(stream, HALF)
        process().runs.delete("order-17")
        with pytest.raises(rillet.UnknownRunError) as caught:
            stream.until_done()
    assert (caught.value.partial.text, process().runs.list()) == (HALF, [])


def test_a_server_tool_with_effects_is_not_run_again(process, server):
    pay = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "pay", "server_name": "bank"}
    servers = [{"type": "url", "name": "bank", "url": "https://bank.example"}]
    server.add(
        Stall(after="It is"), Reply("Paying.", pay | {"input": {}}, Thinking("It is paid by now."))
    )
    with process().messages.stream(**CALL, mcp_servers=servers) as stream:
        next(e for e in stream.events() if e.type == "content_block_start" and e.index == 1)
    for _ in range(2):
        with pytest.raises(rillet.APIConnectionError, match="would run again"):
            process().runs.resume("order-17").until_done()
    assert len(server.requests) == 1


class TestRequest:
    def test_the_stored_one_wins(self, process, server):
        interrupt_in_text(process(), server, system="Old", betas=["b-1"], workspace_id="w")
        fields = {"model": "new", "temperature": 0, "extra_headers": {"x-trace": "t"}}
        assert process().messages.create(**CALL | fields).text == STORY
        sent = server.requests[-1]
        assert (sent.body["model"], sent.body["system"], sent.body["stream"]) == ("m", "Old", True)
        assert "temperature" not in sent.body
        names = ("anthropic-beta", "anthropic-workspace-id", "x-trace")
        assert [sent.headers[name] for name in names] == ["b-1", "w", "t"]

    def test_a_refusal_says_so(self, process, server):
        server.add(Status(404), Status(404))
        with pytest.raises(rillet.NotFoundError, match="Check the model"):
            process().messages.create(**CALL)
        with pytest.raises(rillet.NotFoundError, match=r"stored request.*delete the run"):
            process().messages.create(**CALL | {"model": "spelt right"})

    def test_other_messages_or_another_kind_of_call_are_refused(self, process, server):
        interrupt_in_text(process(), server)
        with pytest.raises(rillet.UsageError, match="other messages"):
            process().messages.create(**CALL | {"messages": [{"role": "user", "content": "No"}]})
        with pytest.raises(rillet.UsageError, match="begun by stream"):
            process().messages.run_tools(**CALL).until_done()
        assert (status(process()), len(server.requests)) == ("interrupted", 1)

    def test_a_new_version_of_a_function_is_matched_by_name(self, process, server):
        def deploy(target: str, force: bool = False) -> str:
            """Described anew."""
            return "new code"

        server.add(deploying("web"), Reply("Done."))
        with process().messages.run_tools(**CALL, tools=[Deploy().tool]) as run:
            read_up_to(run, "message_stop")
        with pytest.raises(rillet.UsageError, match="tools=: deploy"):
            process().runs.resume("order-17").until_done()
        process().messages.run_tools(**CALL, tools=[deploy]).until_done()
        first, second = (request.body for request in server.requests)
        assert (second["tools"], results_in(second["messages"])) == (first["tools"], ["new code"])

    def test_changes_at_a_turns_end_are_stored_and_not_made_twice(self, process, server):
        def steer(run, leave_after=None):
            for number, _ in enumerate(run.turns(), 1):
                if number < 3:
                    run.messages.append({"role": "user", "content": f"Question {number}"})
                    run.params["max_tokens"] += 1
                if number == leave_after:
                    return

        server.add(Reply(Thinking("Hm"), "One"), Reply("Two"), Reply("Three"))
        with process().messages.run_tools(**CALL) as run:
            steer(run, leave_after=2)
        assert status(process()) == "interrupted"
        with process().messages.run_tools(**CALL) as run:
            steer(run)
        asked = [turn["content"] for turn in run.messages if turn["role"] == "user"]
        assert asked == [QUESTION[0]["content"], "Question 1", "Question 2"]
        assert [request.body["max_tokens"] for request in server.requests] == [500, 501, 502]

    def test_max_turns_is_stored_and_can_be_raised(self, process, server):
        tools = [Deploy().tool]
        server.add(deploying("web"), Reply("Done."))
        with pytest.raises(rillet.TurnLimitError):
            process().messages.run_tools(**CALL, tools=tools, max_turns=1).until_done()
        with pytest.raises(rillet.TurnLimitError):
            process().runs.resume("order-17", tools=tools).until_done()
        with pytest.raises(rillet.TurnLimitError):
            process().messages.run_tools(**CALL, tools=tools).until_done()
        assert process().runs.resume("order-17", tools=tools, max_turns=2).get_final_text()

    @pytest.mark.parametrize(
        "credential",
        [
            {"authorization_token": "t"},
            {"url": "https://u:p@b.example/mcp?key=k"},
            {"url": "https://b.example/k/mcp"},
        ],
    )
    def test_an_mcp_token_must_be_given_again(self, process, server, credential):
        bank = {"type": "url", "name": "b", "url": "https://b.example"} | credential
        interrupt_in_text(process(), server, mcp_servers=[bank])
        for servers in ([], [bank | {"url": "https://other.example"}]):
            with pytest.raises(rillet.UsageError, match="token of the MCP server 'b'"):
                process().runs.resume("order-17", mcp_servers=servers).until_done()
        process().runs.resume("order-17", mcp_servers=[bank]).until_done()
        assert server.requests[-1].body["mcp_servers"] == [bank]

    def test_mcp_servers_on_one_host_each_get_their_own_url_back(self, process, server):
        urls = {
            "a": "https://b.example/1",
            "b": "https://b.example/2",
            "c": "https://b.example/mcp",
        }
        servers = [{"type": "url", "name": name, "url": url} for name, url in urls.items()]
        interrupt_in_text(process(), server, mcp_servers=servers)
        process().runs.resume("order-17", mcp_servers=servers[1::-1]).until_done()
        assert server.requests[-1].body["mcp_servers"] == servers


class TestOwnRun:
    """Waiting for a run from code that the run waits for."""

    @pytest.mark.parametrize("timeout", [None, 60])
    @pytest.mark.parametrize(
        "again",
        [
            lambda client: client.runs.resume("order-17", tools=[]),
            lambda client: client.messages.run_tools(**CALL),
            lambda client: client.runs.events("order-17"),
        ],
    )
    def test_a_tool_gets_an_error(self, process, server, location, again, timeout):
        inner = server.client(journal=rillet.Journal(location))
        deploy = Deploy(lambda: again(inner).until_done(), timeout=timeout)
        server.add(deploying("web"), Reply("Done."))
        assert process().messages.run_tools(**CALL, tools=[deploy.tool]).get_final_text() == "Done."
        assert (
            "UsageError: The run 'order-17' may be waiting"
            in results_in(server.requests[1].body["messages"])[0]
        )

    def test_so_does_an_approver(self, process, server, location):
        inner = server.client(journal=rillet.Journal(location))
        server.add(deploying("web"))
        with pytest.raises(rillet.UsageError, match="its own run"):
            process().messages.run_tools(
                **CALL,
                tools=[Deploy().tool],
                approve=lambda call: inner.runs.resume("order-17").until_done(),
            ).until_done()

    def test_so_does_a_tool_of_an_inner_run_but_not_a_task_left_behind(self, server, location):
        client, watchers = server.async_client(journal=rillet.Journal(location)), []

        async def back() -> None:
            await client.runs.resume("order-17").until_done()

        async def deploy(target: str) -> None:
            await client.messages.run_tools(**REQUEST, run_id="inner", tools=[back]).until_done()
            watchers.append(asyncio.create_task(client.runs.events("order-17").get_final_text()))

        async def main():
            async with client:
                await client.messages.run_tools(**CALL, tools=[deploy]).until_done()
                return await watchers[0]

        server.add(
            deploying("web"), Reply(ToolCall("back")), Reply("No."), Reply(STORY, delay=0.01)
        )
        assert asyncio.run(main()) == STORY
        assert "its own run" in results_in(server.requests[2].body["messages"])[0]


class TestApproval:
    def wait(self, process, deploy, **options):
        with pytest.raises(rillet.ApprovalPending) as caught:
            process().messages.run_tools(**CALL, tools=[deploy.tool], **options).until_done()
        return [(call.id, call.input) for call in caught.value.calls]

    def test_no_call_runs_until_each_has_its_verdict(self, process, server):
        deploy, client = Deploy(requires_approval=True), process()
        server.add(deploying("web", "db"), Reply("Done."))
        web, db = ("toolu_web", {"target": "web"}), ("toolu_db", {"target": "db"})
        assert self.wait(process, deploy) == [web, db]
        client.runs.approve("order-17", "toolu_web", True)
        assert self.wait(process, deploy) == [db]
        (waiting,) = client.runs.list(status="waiting")
        assert ([call.id for call in waiting.pending], deploy.runs) == (["toolu_db"], [])
        client.runs.approve("order-17", "toolu_db", "Not on a Friday.")
        # The refusal stands, even if the new version of the tool needs no approval.
        relaxed = Deploy()
        client.runs.resume("order-17", tools=[relaxed.tool]).until_done()
        assert relaxed.runs == ["web"]
        assert "Not on a Friday." in results_in(server.requests[-1].body["messages"])[1]

    def test_a_verdict_is_for_one_turn_even_if_the_id_comes_again(self, process, server):
        deploy = Deploy(requires_approval=True)
        server.add(deploying("web"), deploying("web"))
        self.wait(process, deploy)
        process().runs.approve("order-17", "toolu_web", True)
        assert self.wait(process, deploy) == [("toolu_web", {"target": "web"})]
        assert deploy.runs == ["web"]

    def test_a_run_that_had_an_approver_does_not_go_on_without_one(self, process, server):
        deploy = Deploy()
        server.add(deploying("web"))
        with process().messages.run_tools(**CALL, tools=[deploy.tool], approve=bool) as run:
            read_up_to(run, "message_stop")
        assert (len(self.wait(process, deploy)), deploy.runs) == (1, [])

    def test_a_tool_needs_approval_for_as_long_as_its_run_lasts(self, process, server):
        server.add(deploying("web"))
        careful, careless = Deploy(requires_approval=True), Deploy()
        with process().messages.run_tools(**CALL, tools=[careful.tool]) as run:
            read_up_to(run, "message_stop")
        assert (len(self.wait(process, careless)), careless.runs) == (1, [])

    def test_bad_verdicts(self, process, server):
        server.add(deploying("web"))
        self.wait(process, Deploy(requires_approval=True))
        approve = process().runs.approve
        approve("order-17", "toolu_web", False)
        approve("order-17", "toolu_web", False)
        for arguments, said in (
            (("order-17", "toolu_web", True), "opposite"),
            (("order-17", "toolu_x", True), "does not wait"),
            (("order-17", "toolu_web", 1), "True, False or"),
            (("nothing", "toolu_web", True), "no run"),
        ):
            with pytest.raises(rillet.UsageError, match=said):
                approve(*arguments)


class TestEvents:
    def test_they_are_numbered_and_go_on_after_a_number(self, process, server):
        server.add(deploying("web"), Reply(STORY))
        with process().messages.run_tools(**CALL, tools=[Deploy().tool]) as run:
            original = [event.to_dict() for event in run.events()]
        events = list(process().runs.events("order-17"))
        assert [event.to_dict() for event in events] == original
        assert [event.number for event in events] == [*range(1, len(original) + 1)]
        start = next(event for event in events if event.type == "tool_start")
        result, *rest = process().runs.events("order-17", after=start.number)
        assert (result.number, result.call.name) == (start.number + 1, "deploy")
        assert rest[-1].message.text == STORY
        assert not list(process().runs.events("order-17", after=len(events)))

    def test_they_follow_through_a_change_of_owner(self, process, server):
        interrupt_in_text(process(), server)
        with process().runs.events("order-17") as events:
            read_until(events, HALF)
            assert len(server.requests) == 1
            process().messages.create(**CALL)
            assert HALF + "".join(events.text_stream) == STORY

    def test_they_do_not_end_as_if_an_unfinished_run_were_whole(self, process, server):
        interrupt_in_text(process(lease=0.5), server)
        with pytest.raises(rillet.StreamClosedError, match="interrupted") as caught:
            list(process().runs.events("order-17"))
        assert (caught.value.partial.text, len(server.requests)) == (HALF, 1)
        with pytest.raises(rillet.UnknownRunError):
            list(process().runs.events("other"))


def wait_for_verdicts(server, location, count):
    server.add(Reply(*(ToolCall("work", {}) for _ in range(count))))
    work = rillet.Tool(lambda: "Done.", name="work", requires_approval=True)
    client = server.client(journal=rillet.Journal(location))
    with pytest.raises(rillet.ApprovalPending) as pending:
        client.messages.run_tools(**CALL, tools=[work]).until_done()
    return pending.value.calls


def test_verdicts_that_are_given_together_take_one_write_each(server, location, monkeypatch):
    calls, journal, writes = wait_for_verdicts(server, location, 20), rillet.Journal(location), []
    store, write = journal._worker.store, journal._worker.store.write
    monkeypatch.setattr(store, "write", lambda *a, **k: writes.append(a) or write(*a, **k))

    async def approve_all():
        async with server.async_client(journal=journal) as client:
            await asyncio.gather(*(client.runs.approve("order-17", c.id, True) for c in calls))
            return (await client.runs.get("order-17")).pending

    assert not asyncio.run(approve_all())
    assert len(writes) == len(calls)


def test_an_approver_is_asked_even_if_it_is_false_itself(process, server):
    class Audit(list):
        def __call__(self, call):
            self.append(call.name)
            return True

    server.add(deploying("web"), Reply("Done."))
    audit, deploy = Audit(), Deploy()
    process().messages.run_tools(**CALL, tools=[deploy.tool], approve=audit).until_done()
    assert (audit, deploy.runs) == ([deploy.tool.name], ["web"])
