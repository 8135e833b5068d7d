"""When a call runs, and when it must not: order, approval, time limits, stopping, withdrawal."""

import asyncio
import functools
import io
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.shells import eventually
from support.wire import ASK

import rillet
from rillet.testing import Reply, ToolCall

DONE = Reply("Done")
only_async = pytest.mark.parametrize("connect", ["async"], indirect=True)
both_clients = pytest.mark.parametrize("connect", ["sync", "async"], indirect=True)


@pytest.fixture
def log():
    return []


@pytest.fixture
def logged(log):
    """Makes a tool that logs its start and its end, with time for another to come between."""

    def make(name, **options):
        def work():
            log.append(f"<{name}")
            time.sleep(0.02)
            log.append(f"{name}>")
            return name

        return rillet.Tool(work, name=name, **options)

    return make


def calls(*names):
    return Reply(*map(ToolCall, names))


def results(run, turn=2):
    return [(block["content"], "is_error" in block) for block in run.messages[turn]["content"]]


def finished(server, connect, reply, tools, **options):
    server.add(reply, DONE)
    run = connect().messages.run_tools(**ASK | options, tools=tools)
    assert run.get_final_text() == "Done"
    return run


@both_clients
@pytest.mark.parametrize("is_async", [False, True])
def test_a_turns_edits_all_reach_the_file(server, connect, tmp_path, is_async):
    file = tmp_path / "file"
    file.write_text("")

    def add(word: str):
        before = file.read_text()
        time.sleep(0.01)
        file.write_text(before + word)

    async def add_later(word: str):
        await asyncio.to_thread(add, word)

    tool = rillet.Tool(add_later if is_async else add, name="add")
    finished(server, connect, Reply(*(ToolCall("add", {"word": w}) for w in "abc")), [tool])
    assert file.read_text() == "abc"


@only_async
def test_only_neighbours_that_read_run_together(server, connect, log, logged):
    pair = threading.Barrier(2, timeout=20)

    @rillet.tool(read_only=True)
    def look():
        log.append("<look")
        pair.wait()
        time.sleep(0.02)
        log.append("look>")

    reply = calls("look", "look", "edit", "edit", "look", "look")
    run = finished(server, connect, reply, [look, logged("edit", idempotent=True)])
    looks = ["<look", "<look", "look>", "look>"]
    assert log == [*looks, "<edit", "edit>", "<edit", "edit>", *looks]
    assert [content for content, _ in results(run)] == ["", "", "edit", "edit", "", ""]


@pytest.mark.parametrize(
    ("connect", "sequential"),
    [("async", True), ("sync", None), ("sync", False)],
    indirect=["connect"],
)
def test_where_even_readers_take_turns(server, connect, log, logged, sequential):
    tools = [logged("look", read_only=True)]
    finished(server, connect, calls("look", "look"), tools, sequential=sequential)
    assert log == ["<look", "look>", "<look", "look>"]


OPTIONS = {"read_only": True, "idempotent": True, "requires_approval": True, "timeout": 9}


def test_the_options_are_attributes_and_stay_out_of_the_request(server, logged):
    plain, guarded = logged("plain"), logged("guarded", **OPTIONS)
    assert [getattr(plain, name) for name in OPTIONS] == [False, False, False, None]
    assert {name: getattr(guarded, name) for name in OPTIONS} == OPTIONS
    assert logged("look", read_only=True).idempotent
    as_dict = {"name": "other", "function": plain.function, **OPTIONS}
    finished(server, server.client, calls("other"), [guarded, as_dict], approve=lambda _: True)
    assert [set(tool) for tool in server.requests[0].body["tools"]] == [
        {"name", "input_schema"}
    ] * 2


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("require_approval", "requires_approval"),
        ("needs_approval", "requires_approval"),
        ("requiresAproval", "requires_approval"),
        ("readonly", "read_only"),
        ("readOnlyHint", "read_only"),
        ("idempotant", "idempotent"),
        ("timeout_seconds", "timeout"),
        ("timout", "timeout"),
    ],
)
def test_a_misspelt_option_is_refused(server, logged, written, meant):
    with pytest.raises(rillet.UsageError, match=f"Did you mean {meant}"):
        logged("deploy", **{written: True})
    for function in ({"function": lambda: None}, {}):
        with pytest.raises(rillet.UsageError, match=f"Did you mean {meant}"):
            server.client().messages.run_tools(**ASK, tools=[{"name": "a", written: 1, **function}])


def test_the_apis_own_fields_and_new_ones_go_through(logged):
    names = "cache_control defer_loading eager_input_streaming allowed_callers input_examples"
    fields = dict.fromkeys([*names.split(), "max_results", "max_characters", "a_new_field"], 1)
    assert logged("a", **fields).to_param().items() >= fields.items()


@pytest.mark.parametrize("timeout", [0, -1, "5", float("nan"), float("inf")])
def test_a_timeout_is_a_number_of_seconds(logged, timeout):
    with pytest.raises(rillet.UsageError, match="timeout"):
        logged("a", timeout=timeout)


def decorated(tool):
    return functools.wraps(tool, updated=())(lambda: tool())


GUARDED_FORMS = {
    "a tool": lambda tool: tool,
    "a dict": lambda tool: {"name": "a", "function": tool.function, "requires_approval": True},
    "a tool in a dict": lambda tool: {"name": "a", "function": tool},
    "a partial": lambda tool: rillet.Tool(functools.partial(tool), name="a"),
    "a decorated tool": decorated,
    "a server's tool": lambda _: {"type": "web_fetch_20250910", "requires_approval": True},
}


@both_clients
@pytest.mark.parametrize("form", GUARDED_FORMS.values(), ids=GUARDED_FORMS)
def test_a_tool_that_requires_approval_needs_someone_to_ask(server, connect, logged, form):
    with pytest.raises(rillet.UsageError, match="approval"):
        connect().messages.run_tools(**ASK, tools=[form(logged("a", requires_approval=True))])
    assert server.requests == []


@both_clients
def test_such_a_tool_cannot_join_the_run_later_either(server, connect, log, logged):
    server.add(calls("look"), calls("deploy"), DONE)
    run = connect().messages.run_tools(**ASK, tools=[logged("look")])
    with pytest.raises(rillet.UsageError, match="deploy requires approval"):
        for _ in run.turns():
            run.params["tools"].append(logged("deploy", requires_approval=True))
    assert log == ["<look", "look>"]


@both_clients
def test_approve_is_asked_about_every_call(server, connect, log, logged):
    asked = []

    def approve(call):
        asked.append(call.name)
        return call.name == "yes"

    tools = [logged(name, requires_approval=True) for name in ("yes", "no")]
    tools.append(logged("look", read_only=True))
    finished(server, connect, calls("no", "look", "yes"), tools, approve=approve)
    assert (asked, log) == (["no", "look", "yes"], ["<yes", "yes>"])


@both_clients
@pytest.mark.parametrize("error", [OSError, StopIteration])
def test_an_approve_that_fails_allows_nothing(server, connect, log, logged, error):
    def approve(call):
        raise error

    with pytest.raises((error, RuntimeError)):
        finished(server, connect, calls("a"), [logged("a")], approve=approve)
    assert log == []


def test_a_sync_approve_leaves_the_event_loop_free(server, log, logged):
    async def main():
        loop = asyncio.get_running_loop()

        def approve(call):
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, True), loop).result(20)

        async with server.async_client() as client:
            await client.messages.run_tools(**ASK, tools=[logged("a")], approve=approve).result()

    server.add(calls("a"), DONE)
    asyncio.run(main())
    assert log == ["<a", "a>"]


@pytest.fixture
def stuck(log):
    """Makes a tool that returns only once its `release` is set."""
    release = threading.Event()

    def make(**options):
        def work():
            release.wait(60)
            log.append("late")
            return "late"

        return rillet.Tool(work, name="stuck", timeout=0.2, **options)

    make.release = release
    yield make
    release.set()


@both_clients
def test_a_tool_past_its_timeout_gives_an_error_that_stands(server, connect, stuck, log):
    server.add(calls("stuck"), DONE)
    run = connect().messages.run_tools(**ASK, tools=[stuck()])
    (event,) = [event for event in run.events() if event.type == "tool_result"]
    assert isinstance(event.error, TimeoutError)
    assert "may or may not have had its effect" in event.content
    stuck.release.set()
    eventually(lambda: "rillet-tool" not in [thread.name for thread in threading.enumerate()])
    assert (log, results(run)) == (["late"], [(event.content, True)])


@both_clients
def test_nothing_else_in_the_turn_overlaps_a_tool_that_timed_out(server, connect, stuck, logged):
    server.add(calls("edit", "stuck", "edit"))
    run = finished(server, connect, calls("edit"), [stuck(), logged("edit")])
    before, _, (after, _) = results(run)
    assert "not run: an earlier call timed out" in after
    assert before == ("edit", False)
    assert "is still running" in results(run, 4)[0][0]


def test_nor_in_the_sync_client_which_cannot_run_calls_together(server, stuck, logged):
    tools = [stuck(), logged("edit")]
    run = finished(server, server.client, calls("stuck", "edit"), tools, sequential=False)
    assert "not run: an earlier call timed out" in results(run)[1][0]


@both_clients
def test_a_reader_that_timed_out_holds_nothing_up(server, connect, stuck, logged):
    run = finished(server, connect, calls("stuck", "edit"), [stuck(read_only=True), logged("edit")])
    assert [is_error for _, is_error in results(run)] == [True, False]


@both_clients
def test_an_async_tool_past_its_timeout_is_cancelled(server, connect, log):
    async def wait():
        try:
            await asyncio.sleep(60)
        finally:
            log.append("cleaned up")

    run = finished(server, connect, calls("wait"), [{"function": wait, "timeout": 0.2}])
    assert "timed out after 0.2 seconds" in results(run)[0][0]
    eventually(lambda: log == ["cleaned up"])


@both_clients
def test_within_its_timeout_a_tool_is_like_any_other(server, connect, logged):
    @rillet.tool(timeout=60)
    async def fetch():
        raise TimeoutError("of its own")

    run = finished(server, connect, calls("fetch", "a"), [fetch, logged("a", timeout=60)])
    assert results(run) == [("TimeoutError: of its own", True), ("a", False)]


PROGRAM = """
import asyncio, sys, threading, rillet
from rillet.testing import FakeServer, Reply, ToolCall

def ask(call):
    print("asking", flush=True)
    return sys.stdin.readline()

kind, *asks = sys.argv[1:]
hang = rillet.Tool(lambda: threading.Event().wait(), name="hang", timeout=0.1)
request = dict(model="m", max_tokens=9, messages=[{"role": "user", "content": "Go"}], tools=[hang])

async def main():
    async with server.async_client() as client:
        run = client.messages.run_tools(**request, approve=ask if asks else None)
        return await run.get_final_text()

with FakeServer(Reply(ToolCall("hang")), Reply("Done")) as server:
    if kind == "sync":
        print(server.client().messages.run_tools(**request).get_final_text())
    else:
        print(asyncio.run(main()))
"""


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_tool_that_never_returns_lets_the_process_exit(kind):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, kind], timeout=60) == b"Done\n"


def test_ctrl_c_ends_a_process_that_waits_for_approval():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM, "async", "ask"], **pipes) as process:
        assert process.stdout.readline() == b"asking\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


@both_clients
@pytest.mark.parametrize("ending", ["stop", "close"])
@pytest.mark.parametrize(("at", "ran"), [("message_stop", 0), ("tool_result", 1)])
def test_a_run_that_its_reader_ends_starts_no_more(server, connect, log, logged, ending, at, ran):
    server.add(calls("a", "a", "a"))
    with connect().messages.run_tools(**ASK, tools=[logged("a")]) as run:
        for event in run.events():
            if event.type == at:
                getattr(run, ending)()
    assert log == ["<a", "a>"] * ran
    assert ["not run" in content for content, _ in results(run)] == [not ran, True, True]
    assert len(server.requests) == 1


@both_clients
@pytest.mark.parametrize("stopper", ["tool", "approve"])
def test_a_tool_or_approve_may_stop_the_run(server, connect, log, logged, stopper):
    async def quit():
        stop()

    def approve(call):
        if stopper == "approve" and call.name == "a":
            stop()
        return True

    server.add(calls("quit", "a"))
    tools = [quit, logged("a")]
    run = connect().messages.run_tools(**ASK, tools=tools, approve=approve, sequential=False)
    stop = getattr(run, "_inner", run).stop
    run.until_done()
    assert (log, [is_error for _, is_error in results(run)]) == ([], [stopper == "approve", True])


@both_clients
def test_a_run_that_is_closed_during_approval_runs_nothing(server, connect, log, logged):
    def approve(call):
        closer = threading.Thread(target=run.close)
        closer.start()
        closer.join()
        return True

    server.add(calls("a"))
    run = connect().messages.run_tools(**ASK, tools=[logged("a")], approve=approve)
    with pytest.raises(rillet.StreamClosedError):
        run.until_done()
    assert (log, "not run" in results(run)[0][0]) == ([], True)


def test_iterators_and_files_last_the_run(server, logged):
    text = {"type": "text", "text": "Be brief."}
    pdf = {"type": "base64", "media_type": "application/pdf", "data": io.BytesIO(b"%PDF-")}
    tools = [
        logged("a", allowed_callers=iter(["direct"])),
        {"name": "b", "function": lambda: None, "input_examples": iter([{}])},
        {"type": "web_search_20250305", "name": "web_search", "allowed_domains": iter(["a.test"])},
    ]
    server.add(*[calls("a")] * 2, DONE)
    run = server.client().messages.run_tools(
        **ASK,
        tools=iter(tools),
        system=iter([text]),
        betas=iter(["new"]),
        context_management={"edits": (edit for edit in [{"type": "x"}])},
        extra_body={"more": map(str, [1])},
    )
    for number, _ in enumerate(run.turns()):
        if number == 0:
            run.params["stop_sequences"] = iter(["END"])
            run.params["tools"] = filter(None, run.params["tools"])
            run.messages.append({"role": "user", "content": iter([text])})
            run.messages.append({"role": "user", "content": [{"type": "document", "source": pdf}]})
    first, second, last = (request.body for request in server.requests)
    assert last["tools"][0]["allowed_callers"] == ["direct"]
    assert all(last[name] == first[name] for name in first.keys() - {"messages"})
    assert (last["stop_sequences"], last["messages"][:5]) == (["END"], second["messages"])
    assert server.requests[2].headers["anthropic-beta"] == "new"


@both_clients
@pytest.mark.parametrize("toolset", ["browser", None])
def test_a_toolsets_call_runs_no_tool_of_the_same_name(server, connect, log, logged, toolset):
    call = {"type": "tool_use", "id": "t", "name": "go", "input": {}, "toolset_name": toolset}
    run = finished(server, connect, Reply(call), [logged("go")])
    assert (bool(log), results(run)[0][1]) == (not toolset, bool(toolset))


WIPE = {"type": "tool_reference", "name": "wipe"}
REMOVAL = {"type": "tool_removal", "tool": WIPE}
ADDITION = {"type": "tool_addition", "tool": WIPE}
DEFINED = ADDITION | {"tool": {"type": "tool_definition", "definition": {"name": "wipe"}}}
ELSEWHERE = {"type": "mcp_tool_reference", "name": "wipe", "server_name": "s"}


@pytest.mark.parametrize("where", ["at the start", "between turns", "in a compaction"])
@pytest.mark.parametrize(
    ("changes", "runs"),
    [
        ([REMOVAL], False),
        ([REMOVAL, ADDITION], True),
        ([REMOVAL, DEFINED], True),
        ([REMOVAL, ADDITION, REMOVAL], False),
        ([REMOVAL | {"tool": ELSEWHERE}], True),
        ([REMOVAL, ADDITION | {"tool": ELSEWHERE}], False),
    ],
)
def test_a_withdrawn_tool_runs_only_once_it_is_back(server, log, logged, where, changes, runs):
    told = [{"role": "system", "content": [change]} for change in changes]
    summary = {"type": "compaction", "content": "So far.", "tool_changes": changes}
    first = Reply(summary, ToolCall("look")) if where == "in a compaction" else calls("look")
    server.add(first, calls("wipe"), DONE)
    messages = ASK["messages"] + (told if where == "at the start" else [])
    tools = [logged("look"), logged("wipe")]
    run = server.client().messages.run_tools(**ASK | {"messages": messages}, tools=tools)
    next(run.turns())
    run.messages.extend(told if where == "between turns" else [])
    assert (run.get_final_text(), "<wipe" in log) == ("Done", runs)
