"""The two transports and the proxy behind one blocking face, so that a test runs through each."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import anthropic
import httpx2
from support.shells import Loop, eventually, quick_retry
from support.wire import ASK, STORY

import rillet
from rillet._cli.commands.serve import DEFAULT_BODY_BUDGET_MIB
from rillet._client.settings import Policy
from rillet._proxy import server
from rillet._proxy.app import ProxyOptions
from rillet.testing import Reply, Thinking, ToolCall

WAYS = ["transport", "async-transport", "proxy"]
KEY = "sk-dummy-of-the-caller-7Qx2Lm9Zt4"
BUDGET = DEFAULT_BODY_BUDGET_MIB << 20
STREAMED = ASK | {"stream": True}

THOUGHT = "The user wants the weather in two towns, so I need two calls."
CALLS = [{"city": "Paris", "days": 10}, {"city": "Oslo", "days": 25}]
TURN = Reply(Thinking(THOUGHT), STORY, *(ToolCall("weather", call) for call in CALLS), delta_size=1)
CUTS = {"thinking": "in two towns", "text": "three mills", "second-call": '"Oslo", "days": 2'}


class Way:
    def __init__(self, kind, upstream):
        self.kind = kind
        self.url = self._upstream = upstream
        self._cleanup = ExitStack()
        self._loop = Loop()

    def http(self, upstream=None, **options):
        """A client whose requests reach the upstream through rillet."""
        self.url = upstream or self._upstream
        options = {"retry": quick_retry(), **options}
        if self.kind == "transport":
            transport = rillet.Transport(**options)
        elif self.kind == "async-transport":
            transport = _Blocking(self._loop, rillet.AsyncTransport(**options))
        else:
            transport, self.url = None, self.start_proxy(self.url, **options)
        client = httpx2.Client(transport=transport, base_url=self.url, timeout=60, verify=False)
        return self._cleanup.enter_context(client)

    def sdk(self, upstream=None, **options):
        http = self.http(upstream, **options)
        return anthropic.Anthropic(api_key=KEY, base_url=self.url, http_client=http)

    def start_proxy(self, upstream, listener=None, origins=(), budget=BUDGET, **options):
        listener = listener or server.listen("127.0.0.1", 0)
        url, signalled = server.url_of(listener), asyncio.Event()
        given = ProxyOptions(upstream, Policy(options), origins, budget, 0)
        serving = server.serve(listener, given, signalled)
        (task,) = self._loop.call(lambda: [asyncio.create_task(serving)])
        self._cleanup.callback(self._loop.call, lambda: signalled.set() or task)
        return url

    def stop(self):
        self._cleanup.close()

    def close(self):
        self.stop()
        assert not self._loop.close()


class _Blocking(httpx2.BaseTransport):
    def __init__(self, loop, inner):
        self._loop, self._inner = loop, inner

    def handle_request(self, request):
        response = self._loop.call(self._inner.handle_async_request, request)
        stream = _BlockingStream(self._loop, response.stream)
        return httpx2.Response(response.status_code, headers=response.headers, stream=stream)

    def close(self):
        self._loop.call(self._inner.aclose)


class _BlockingStream(httpx2.SyncByteStream):
    def __init__(self, loop, inner):
        self._loop, self._inner, self._chunks = loop, inner, aiter(inner)

    def __iter__(self):
        while (chunk := self._loop.call(anext, self._chunks, None)) is not None:
            yield chunk

    def close(self):
        self._loop.call(self._inner.aclose)
        if not self._chunks.ag_running:
            self._loop.call(self._chunks.aclose)


def events_in(data):
    frames = re.findall(rb"event: (.*)\ndata: (.*)\n\n", data)
    assert b"".join(b"event: %b\ndata: %b\n\n" % frame for frame in frames) == data
    events = [json.loads(body) for _, body in frames]
    assert [event["type"].encode() for event in events] == [name for name, _ in frames]
    return events


def read_stream(response):
    """The events, and whether the body ended cleanly."""
    data = b""
    try:
        for chunk in response.iter_bytes():
            data += chunk
    except httpx2.RemoteProtocolError:
        return events_in(data), False
    return events_in(data), True


def text_in(events):
    return "".join(event.get("delta", {}).get("text", "") for event in events)


@contextmanager
def command(upstream, folder, *flags):
    """`rillet serve` as a process, with its `url`, and `log()` for its stderr so far."""
    path = folder / "serve.log"
    arguments = [sys.executable, "-m", "rillet", "serve", "--port", "0", "--upstream", upstream]
    with path.open("w") as log, subprocess.Popen([*arguments, *flags], stderr=log) as process:
        try:
            process.log = path.read_text
            eventually(lambda: "\n" in process.log(), seconds=60)
            process.url = re.search(r"https?://127\.0\.0\.1:\d+", process.log().split("\n")[0])[0]
            yield process
        finally:
            process.kill()
