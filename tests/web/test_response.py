"""`RunResponse` under a uvicorn that runs in a thread."""

import asyncio
import gc
import json
import socket
import subprocess
import sys
import threading
import tracemalloc
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from support import long_runs, wire
from support.journals import HALF, REQUEST, Deploy, deploying
from support.redis_server import RedisServer
from support.shells import eventually
from support.wire import STORY
from ui_stream import after, chunks_of, frames_in, frames_of, read_until, text_of

import rillet
from rillet.testing import Cut, FakeServer, Raw, Reply, Stall, Status, Thinking, ToolCall
from rillet.web import RunResponse, _feed, _response


class Site:
    """POST makes the call, and GET resumes it. Two clients play two workers on one journal."""

    def __init__(self, server, location):
        self.tools, self.options, self.params = [], {}, {"run_id": "chat"}
        self.clients = [server.async_client(journal=rillet.Journal(location)) for _ in range(2)]
        self.client = server.client(journal=rillet.Journal(location))
        self.runs = self.client.runs

    async def respond(self, request):
        client = self.clients["other" in request.query_params]
        if "watch" in request.query_params:
            run = client.runs.events("chat")
        elif request.method == "GET" and self.params.get("run_id"):
            run = client.runs.resume("chat", tools=self.tools)
        elif self.tools:
            run = client.messages.run_tools(**REQUEST | self.params, tools=self.tools)
        else:
            run = client.messages.stream(**REQUEST | self.params)
        return RunResponse(run, **self.options)

    @asynccontextmanager
    async def lifespan(self, app):
        yield
        for client in self.clients:
            await client.close()

    @contextmanager
    def served(self):
        app = Starlette(
            routes=[Route("/", self.respond, methods=["GET", "POST"])],
            exception_handlers={rillet.Error: lambda _, error: PlainTextResponse(str(error), 409)},
            lifespan=self.lifespan,
        )
        web = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=web.run, args=[[listener]])
            thread.start()
            try:
                with httpx2.Client(base_url=url, timeout=30) as self.http:
                    yield self
            finally:
                web.should_exit = True
                thread.join()
        eventually(lambda: not _feed._callers)

    @contextmanager
    def reading(self, method="POST", url="/", **options):
        with self.http.stream(method, url, **options) as response:
            yield frames_in(response.iter_lines())

    def reaches(self, status):
        eventually(lambda: self.runs.get("chat").status == status)


@pytest.fixture
def site(server, tmp_path):
    with Site(server, tmp_path / "runs.db").served() as site:
        yield site


@pytest.fixture(params=["journal", "no journal"])
def either(request, site):
    if request.param == "no journal":
        site.params = {}
    return site


def types(chunks):
    return [chunk["type"] for chunk in chunks]


def statuses(frames):
    return [chunk["data"]["state"] for _, chunk in frames if chunk["type"] == "data-status"]


def test_an_answer(server, either):
    server.add(Reply(Thinking("Hm.", "the-signature"), "Yes,\n\ndata: no", delta_size=20))
    ran = []
    either.options = {
        "message_id": "m1",
        "headers": {"Cache-Control": "no-store"},
        "background": BackgroundTask(ran.append, True),
    }
    response = either.http.post("/")
    assert chunks_of(response) == [
        {"type": "start", "messageId": "m1"},
        {"type": "start-step"},
        {"type": "reasoning-start", "id": "1-0"},
        {"type": "reasoning-delta", "id": "1-0", "delta": "Hm."},
        {"type": "reasoning-end", "id": "1-0"},
        {"type": "text-start", "id": "1-1"},
        {"type": "text-delta", "id": "1-1", "delta": "Yes,\n\ndata: no"},
        {"type": "text-end", "id": "1-1"},
        {"type": "finish-step"},
        {"type": "finish", "finishReason": "stop"},
    ]
    names = "content-type", "cache-control", "x-vercel-ai-ui-message-stream", "x-accel-buffering"
    assert [response.headers[n] for n in names] == ["text/event-stream", "no-store", "v1", "no"]
    eventually(lambda: ran)


@pytest.mark.parametrize(
    ("stop_reason", "reason"),
    [("max_tokens", "length"), ("refusal", "content-filter"), ("novel", "other")],
)
def test_an_answer_that_stops_early_says_why(server, site, stop_reason, reason):
    server.add(Reply("So", stop_reason=stop_reason))
    assert chunks_of(site.http.post("/"))[-1] == {"type": "finish", "finishReason": reason}


def searching(result):
    cited = {"url": "https://b.example", "title": "B", "encrypted_index": "SECRET"}
    return Raw(
        wire.sse(
            wire.START,
            wire.start(0, "redacted_thinking", data="SECRET"),
            wire.stop(0),
            wire.call(1, "srv_1", "web_search", "server_tool_use"),
            wire.fragment(1, '{"query": "rain"}'),
            wire.stop(1),
            wire.start(2, "web_search_tool_result", tool_use_id="srv_1", content=result),
            wire.stop(2),
            wire.start(3, "web_search_tool_result", tool_use_id="srv_0", content=result),
            wire.stop(3),
            {"type": "forecast", "odds": "SECRET"},
            wire.start(4),
            wire.delta(4, "citations_delta", citation=cited),
            wire.delta(4, "citations_delta", citation=cited),
            wire.delta(4, "citations_delta", citation={"url": "javascript:alert(1)"}),
            wire.text(4, "It rains."),
            wire.stop(4),
            wire.reason(),
            wire.STOP,
        )
    )


FOUND = [{"url": "https://a.example", "encrypted_content": "SECRET"}]


def test_a_server_tool_and_its_sources(server, site):
    server.add(searching(FOUND))
    response = site.http.post("/")
    by_type = {chunk["type"]: chunk for chunk in chunks_of(response)}
    assert by_type["tool-input-available"]["input"] == {"query": "rain"}
    assert by_type["tool-input-available"]["providerExecuted"]
    assert by_type["tool-output-available"]["output"] == [{"url": "https://a.example"}]
    sources = [(c["url"], c.get("title")) for c in chunks_of(response) if "sourceId" in c]
    assert sources == [("https://a.example", None), ("https://b.example", "B")]
    assert not any(word in response.text for word in ("SECRET", "srv_0", "javascript"))

    site.options = {"show_tool": lambda name: False}
    hidden = site.http.get("/").text
    assert "b.example" in hidden
    assert not any(word in hidden for word in ("query", "a.example"))


def test_a_server_tool_that_fails(server, site):
    server.add(searching({"type": "web_search_tool_result_error", "error_code": "unavailable"}))
    assert "tool-output-error" in types(chunks_of(site.http.post("/")))


def test_tools_show_no_exception_and_nothing_that_is_kept_back(server, either):
    def public(city: str) -> str:
        return "sunny"

    def private(key: str) -> str:
        return "SECRET"

    def broken() -> str:
        raise RuntimeError("SECRET")

    def refused() -> str:
        raise AssertionError

    either.tools = [public, private, broken, refused]
    either.params["approve"] = lambda call: call.name != "refused" or "SECRET"
    either.options = {"show_tool": lambda name: name != "private"}
    inputs = {"public": {"city": "Oslo"}, "private": {"key": "SECRET"}, "broken": {}, "refused": {}}
    calls = [ToolCall(name, value, id=name) for name, value in inputs.items()]
    cut = ToolCall("private", '{"key": "SECRET', id="cut")
    server.add(Reply(*calls, cut, stop_reason="max_tokens", delta_size=99), Reply("Done."))
    response = either.http.post("/")
    assert "SECRET" not in response.text

    def about(id):
        chunks = [chunk for chunk in chunks_of(response) if chunk.get("toolCallId") == id]
        return [(c["type"].removeprefix("tool-"), c.get("input", c.get("output"))) for c in chunks]

    assert about("public") == [
        ("input-start", None),
        ("input-delta", None),
        ("input-available", {"city": "Oslo"}),
        ("output-available", "sunny"),
    ]
    assert about("private")[1:] == [("input-available", {}), ("output-available", None)]
    assert about("broken")[-1] == ("output-error", None)
    assert about("refused")[-1] == ("output-denied", None)
    assert about("cut")[1:] == [("input-error", {}), ("output-error", None)]
    assert statuses(frames_of(response)) == ["waiting", "answering"] * 2


def test_a_retry_is_a_status_that_names_no_server(server, either):
    server.add(Status(529, "SECRET"), Cut(after="hills"), Reply(STORY))
    response = either.http.post("/")
    frames = frames_of(response)
    assert text_of(frames) == STORY
    assert statuses(frames) == ["waiting", "retrying", "answering", "retrying", "answering"]
    assert not any(word in response.text for word in ("SECRET", "127.0.0.1", "reset-step"))


def test_a_restart_replaces_the_text(server, either):
    wayward = Reply(STORY, on_continue=Reply("Sorry, what?"), on_restart=Reply("Another story."))
    server.add(Cut(after="hills"), wayward)
    assert text_of(frames_of(either.http.post("/"))) == "Another story."


def test_a_block_that_grows_after_its_stop_is_sent_again_once(server, either):
    first = [wire.start(0), wire.text(0, "One"), wire.stop(0)]
    second = [wire.start(1), wire.text(1, " four"), wire.stop(1)]
    late = [wire.text(0, " two"), wire.text(0, " three"), wire.text(1, ".")]
    server.add(Raw(wire.sse(wire.START, *first, *second, *late, wire.reason(), wire.STOP)))
    chunks = chunks_of(either.http.post("/"))
    again = chunks[types(chunks).index("reset-step") + 1 : -2]
    assert [(chunk["id"], chunk.get("delta", chunk["type"])) for chunk in again] == [
        ("1-0", "text-start"),
        ("1-0", "One two"),
        ("1-1", "text-start"),
        ("1-1", " four"),
        ("1-0", " three"),
        ("1-1", "."),
        ("1-0", "text-end"),
        ("1-1", "text-end"),
    ]


def eventful_run(server, site):
    """A cut takes back a call, and leaves the thinking and the text before it."""
    site.tools = [Deploy().tool]
    first = Reply(Thinking("Hm."), *deploying("the-web-service", "db").content)
    server.add(Cut(after='"the-web'), first, Reply(STORY))
    return frames_of(site.http.post("/"))


def test_a_rewind_sends_the_parts_that_stay_again(server, site):
    frames = eventful_run(server, site)
    kinds = types(chunk for _, chunk in frames)
    assert kinds[kinds.index("reset-step") + 1 :][:6] == [
        f"{kind}-{stage}" for kind in ("reasoning", "text") for stage in ("start", "delta", "end")
    ]
    assert text_of(frames) == "I will deploy." + STORY
    assert kinds.count("tool-input-available") == 2


@pytest.mark.parametrize("url", ["/?other", "/?watch"])
@pytest.mark.parametrize("kept", [3, 512], ids=["from the journal", "from memory"])
def test_every_id_resumes_exactly(server, site, monkeypatch, kept, url):
    monkeypatch.setattr(_feed, "EVENTS_KEPT", kept)
    frames = eventful_run(server, site)
    assert len(dict(frames)) == len(frames)
    assert frames_of(site.http.get(url)) == frames
    for count, frame in enumerate(frames[:-1], 1):
        assert frames_of(site.http.get(url, headers=after(frame))) == frames[count:]
    assert site.http.get(url, headers=after(frames[-1])).status_code == 204
    assert len(server.requests) == 3


def test_a_summary_is_no_part_of_the_message(tmp_path, monkeypatch):
    monkeypatch.setattr(_feed, "EVENTS_KEPT", 3)
    with (
        FakeServer(respond=long_runs.reader(8)) as server,
        Site(server, tmp_path / "runs.db").served() as site,
    ):
        site.tools = [long_runs.read]
        site.params |= long_runs.JOB | {"compact_at": 5000}
        frames = frames_of(site.http.post("/"))
        assert frames_of(site.http.get("/?other", headers=after(frames[3]))) == frames[4:]
    assert any(map(long_runs.asks_for_summary, server.requests))
    assert types(chunk for _, chunk in frames).count("start-step") == 9
    assert text_of(frames).endswith(long_runs.ENDING)


def test_an_answer_that_goes_on_past_max_tokens_is_one_text(tmp_path):
    with (
        FakeServer(Reply(STORY), cuts_at_max_tokens=True) as server,
        Site(server, tmp_path / "runs.db").served() as site,
    ):
        site.params |= {"max_tokens": len(STORY) // 5, "max_answer_tokens": 1000}
        frames = frames_of(site.http.post("/"))
        assert frames_of(site.http.get("/?other")) == frames
    assert (text_of(frames), frames[-1][1]["finishReason"]) == (STORY, "stop")
    assert len(server.requests) > 1


def test_a_reader_that_falls_behind_on_redis(server, tmp_path, monkeypatch):
    monkeypatch.setattr(_feed, "EVENTS_KEPT", 1)
    server.add(Reply(STORY, delta_size=2, delay=0.01))
    with RedisServer(tmp_path) as redis, Site(server, redis.url).served() as site:
        frames = frames_of(site.http.post("/"))
        assert text_of(frames) == STORY
        assert frames_of(site.http.get("/?other")) == frames


def test_a_failure_is_an_error_in_plain_words(server, either, caplog):
    server.add(Status(401, "SECRET"), Status(401, "SECRET"))
    last = chunks_of(either.http.post("/"))[-1]
    assert last == {"type": "error", "errorText": "The answer could not be finished."}
    assert "SECRET" in caplog.text
    either.options = {"error_text": lambda error: f"Code {error.status_code}"}
    assert chunks_of(either.http.post("/"))[-1]["errorText"] == "Code 401"


def test_a_reconnect_never_pays_for_a_failed_run_but_a_reload_goes_on(server, site):
    server.add(Raw(wire.sse(*wire.saying(HALF)[:3]), ending="drop"), Status(401), Reply(STORY))
    failed = frames_of(site.http.post("/"))
    assert (text_of(failed), failed[-1][1]["type"]) == (HALF, "error")
    for method in ("GET", "POST"):
        assert site.http.request(method, "/", headers=after(failed[-1])).status_code == 204
        assert frames_of(site.http.request(method, "/", headers=after(failed[2]))) == failed[3:]
    assert frames_of(site.http.get("/?watch")) == failed
    assert len(server.requests) == 2

    whole = frames_of(site.http.get("/?other"))
    assert text_of(whole) == STORY
    assert failed[:-1] + frames_of(site.http.get("/", headers=after(failed[-1]))) == whole


def test_approvals(server, site):
    deploy = Deploy(requires_approval=True)
    site.tools = [deploy.tool]
    server.add(deploying("web", "db"), Reply("Half done."))
    waiting = frames_of(site.http.post("/"))
    *shown, web, db, finish = waiting
    assert [web[1]["approvalId"], db[1]["toolCallId"]] == ["toolu_web", "toolu_db"]
    assert finish[1] == {"type": "finish", "finishReason": "tool-calls"}
    assert frames_of(site.http.get("/?other")) == waiting
    assert frames_of(site.http.get("/", headers=after(web))) == [db, finish]
    assert site.http.get("/", headers=after(finish)).status_code == 204

    site.runs.approve("chat", "toolu_web", True)
    assert frames_of(site.http.get("/", headers=after(web))) == [db, finish]
    site.runs.approve("chat", "toolu_db", False)
    rest = frames_of(site.http.get("/?other", headers=after(finish)))
    assert {"tool-output-available", "tool-output-denied"} < {c["type"] for _, c in rest}
    assert shown + rest == frames_of(site.http.get("/"))
    assert deploy.runs == ["web"]


def test_a_cancel_reaches_every_reader_and_a_reload(server, site):
    server.add(Stall(after=HALF), Reply(STORY))
    with site.reading() as first:
        frames = read_until(first, HALF)
        with site.reading("GET", "/?other", headers=after(frames[-1])) as second:
            site.runs.cancel("chat")
            assert [*second] == (ending := [*first])
    assert (statuses(ending), ending[-1][1]) == (["stopped"], {"type": "abort"})
    assert frames_of(site.http.get("/")) == frames + ending
    assert site.http.get("/", headers=after(ending[-1])).status_code == 204
    assert len(server.requests) == 1


def test_a_run_that_is_deleted_meanwhile_ends_in_an_error(server, site):
    server.add(Stall(after=HALF), Reply(STORY))
    with site.reading() as frames:
        read_until(frames, HALF)
        site.runs.delete("chat")
        (last,) = frames
    assert last[1]["type"] == "error"
    assert site.http.post("/", headers=after(last)).status_code == 204
    assert len(server.requests) == 1


def test_what_starts_no_run(server, site):
    assert site.http.get("/").status_code == 204
    assert site.http.get("/?watch").status_code == 204
    assert site.http.head("/").status_code == 200
    assert site.http.post("/", headers={"last-event-id": "soon"}).status_code == 400
    assert not server.requests


def test_a_bad_id_is_a_400(server, site):
    server.add(Reply("One."), Reply("Two."))
    of_an_earlier_run = frames_of(site.http.post("/"))[3][0]
    site.runs.delete("chat")
    nonce = frames_of(site.http.post("/"))[0][0].partition("-")[0]
    ours = [f"{nonce}-{rest}" for rest in ("99-0", "99-done", "1-x", "-1-0", "9" * 5000 + "-0")]
    for id in ["7", "-1", "²".encode(), of_an_earlier_run, *ours]:
        assert site.http.get("/", headers={"last-event-id": id}).status_code == 400


@pytest.mark.parametrize("first", [[Reply(STORY)], [Stall(after=HALF), Reply(STORY)]])
def test_other_messages_under_the_id_raise_in_the_application(server, site, first):
    server.add(*first)
    with site.reading() as frames:
        read_until(frames, HALF)
    site.params["messages"] = [{"role": "user", "content": "Something else."}]
    response = site.http.post("/")
    assert (response.status_code, "other messages" in response.text) == (409, True)


def test_posts_at_the_same_moment_share_one_run(server, site):
    server.add(Reply(STORY, delay=0.005))

    async def post_at_once():
        async with httpx2.AsyncClient(base_url=site.http.base_url, timeout=30) as http:
            return await asyncio.gather(*(http.post(url) for url in ["/", "/?other"] * 4))

    first, *others = map(frames_of, asyncio.run(post_at_once()))
    assert (text_of(first), others, len(server.requests)) == (STORY, [first] * 7, 1)


def test_the_run_goes_on_when_the_browser_leaves(server, site):
    has_left = threading.Event()
    site.tools = [Deploy(during=has_left.wait).tool]
    server.add(deploying("web"), Reply(STORY))
    with site.reading() as frames:
        read_until(frames, "I will")
    assert site.http.head("/").status_code == 200
    gc.collect()
    has_left.set()
    site.reaches("done")
    assert len(server.requests) == 2


def test_reloads_leave_one_call_behind_and_it_takes_over(server, site):
    server.add(Stall(after=HALF), Reply(STORY))
    with site.client.messages.stream(**REQUEST, run_id="chat") as owner:
        next(text for text in owner.text_stream if owner.snapshot.text == HALF)
        for _ in range(20):
            with site.reading("GET") as frames:
                read_until(frames, HALF)
        eventually(lambda: [len(calls) for calls in [*_feed._callers.values()]] == [1])
        eventually(lambda: len(site.clients[0]._settings.journal._worker._watches) == 1)
    site.reaches("done")


def test_without_a_journal_a_browser_that_leaves_ends_the_run(server, site):
    site.params = {}
    server.add(Stall(after=HALF), Reply(STORY))
    with site.reading() as frames:
        read = read_until(frames, HALF)
        assert server.open_connections == 1
    eventually(lambda: not server.open_connections)
    assert site.http.get("/", headers=after(read[-1])).status_code == 400

    whole = frames_of(site.http.get("/"))
    assert site.http.get("/", headers=after(whole[-1])).status_code == 204
    assert len(server.requests) == 2


def test_comments_keep_a_silent_connection_open(server, either, monkeypatch):
    assert _response.PING_SECONDS <= 15
    monkeypatch.setattr(_response, "PING_SECONDS", 0.01)
    server.add(Stall(before_headers=True), Reply(STORY))
    with either.http.stream("POST", "/") as response:
        comments = (line for line in response.iter_lines() if line.startswith(":"))
        assert len([next(comments) for _ in range(5)]) == 5


class Reader:
    """A connection that takes nothing until it is told to."""

    def __init__(self, run):
        self.may_read, self.body = asyncio.Event(), b""
        scope = {"type": "http", "method": "GET", "headers": []}
        self.task = asyncio.create_task(RunResponse(run)(scope, asyncio.Event().wait, self._send))

    async def _send(self, message):
        if message["type"] == "http.response.body":
            await self.may_read.wait()
            self.body += message["body"]

    async def text(self):
        self.may_read.set()
        await self.task
        return text_of(frames_in(self.body.decode().split("\n")))


LONG = STORY * 1500


def test_a_stalled_reader_holds_back_nobody_and_keeps_little(server, tmp_path):
    server.add(Reply(LONG))

    async def main():
        async with server.async_client(journal=rillet.Journal(tmp_path / "runs.db")) as client:
            stalled = Reader(client.messages.stream(**REQUEST, run_id="chat"))
            assert await Reader(client.messages.stream(**REQUEST, run_id="chat")).text() == LONG
            tracemalloc.start()
            late = Reader(client.runs.resume("chat"))
            await asyncio.sleep(0.01)
            while _feed._callers:
                await asyncio.sleep(0.01)
            gc.collect()
            kept, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert kept < 2 * len(LONG)  # the message once; all its events take ten times that
            assert [await stalled.text(), await late.text()] == [LONG, LONG]

    asyncio.run(main())


def test_without_a_journal_a_stalled_reader_loses_nothing(server):
    server.add(Reply(LONG))

    async def main():
        async with server.async_client() as client:
            stalled = Reader(stream := client.messages.stream(**REQUEST))
            while not stream.snapshot.text:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)
            assert len(stream.snapshot.text) <= 8 * _feed.EVENTS_KEPT
            assert await stalled.text() == LONG

    asyncio.run(main())


def test_a_client_that_is_closed_breaks_the_body_off(server, tmp_path):
    server.add(Stall(after=HALF), Reply(STORY))

    async def main():
        client = server.async_client(journal=rillet.Journal(tmp_path / "runs.db"))
        reader = Reader(client.messages.stream(**REQUEST, run_id="chat"))
        reader.may_read.set()
        while json.dumps(HALF[-8:]).encode() not in reader.body:
            await asyncio.sleep(0.01)
        await client.close()
        assert await reader.text() == HALF
        assert not any(word in reader.body for word in (b"[DONE]", b'"error"', b'"abort"'))

    asyncio.run(main())


def test_a_wrong_argument_is_named(server):
    with pytest.raises(rillet.UsageError, match=r"AsyncClient's .* not a Stream"):
        RunResponse(server.client().messages.stream(**REQUEST))
    server.add(Reply(STORY))

    async def main():
        async with server.async_client() as client:
            async with client.messages.stream(**REQUEST) as stream:
                with pytest.raises(rillet.UsageError, match="take a function"):
                    RunResponse(stream, show_tool={"search"})
                reader = Reader(stream)
                stream._state.close()  # as leaving the block does, before a route has returned
            with pytest.raises(rillet.UsageError, match="no `async with` block"):
                await reader.task

    asyncio.run(main())


def test_a_message_is_sent_only_from_its_start(server, tmp_path):
    client = server.async_client(journal=rillet.Journal(tmp_path / "runs.db"))
    with pytest.raises(rillet.UsageError, match="no after="):
        RunResponse(client.runs.events("chat", after=3))


def test_without_the_extra_the_error_says_what_to_install():
    program = "import sys; sys.modules['starlette'] = None; import rillet.web"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "rillet[web]"' in done.stderr


def test_an_option_that_raises_hides_the_tool_and_keeps_the_ending(server, site, caplog):
    site.tools = [Deploy().tool]
    site.options = {"show_tool": {}.__getitem__, "error_text": lambda error: 1 / 0}
    server.add(deploying("secret"), Status(400))
    response = site.http.post("/")
    assert "secret is live" not in response.text and '"target"' not in response.text
    assert chunks_of(response)[-1]["errorText"] == "The answer could not be finished."
    assert "ZeroDivisionError" in caplog.text and "KeyError" in caplog.text


def test_keys_that_the_ai_sdk_refuses_are_spelled_apart(server, site):
    given, got = {"__proto__": 1, "__proto__ ": 2, "a": [{"constructor": {"prototype": 3}}]}, []

    def store(data: dict) -> None:
        got.append(data)

    site.tools = [store]
    server.add(Reply(ToolCall("store", {"data": given})), Reply("Done."))
    (shown,) = (c["input"] for c in chunks_of(site.http.post("/")) if "input" in c)
    safe = {"__proto__  ": 1, "__proto__ ": 2, "a": [{"constructor ": {"prototype": 3}}]}
    assert (shown, got) == ({"data": safe}, [given])


def test_a_tool_that_may_have_had_its_effect_is_no_flat_failure(server, site):
    finish = threading.Event()
    site.tools = [Deploy(lambda: finish.wait(30), timeout=0.01).tool]
    server.add(deploying("web"), Reply("Unknown."))
    chunks = chunks_of(site.http.post("/"))
    finish.set()
    (text,) = (chunk["errorText"] for chunk in chunks if chunk["type"] == "tool-output-error")
    assert text == "The tool did not finish. It may or may not have had its effect."
