"""What is particular to the transports."""

import asyncio
import gc
import subprocess
import sys
import weakref

import anthropic
import httpx2
import pytest
from proxy_harness import KEY, STREAMED, TURN
from support import wire
from support.shells import eventually, in_thread, quick_retry
from support.wire import ASK, STORY

import rillet
from rillet._proxy import relay
from rillet.testing import Cut, Reply, Stall, Status

transports = pytest.mark.parametrize("way", ["transport", "async-transport"], indirect=True)


@transports
def test_the_sdks_timeout_applies(server, way):
    server.add(Stall(after="hills"), Reply(STORY))
    with way.sdk().messages.stream(**ASK, timeout=httpx2.Timeout(30, read=0.3)) as answer:
        assert answer.get_final_text() == STORY


@transports
def test_given_timeouts_replace_the_sdks(server, way):
    server.add(Stall(after="hills", seconds=0.3), Reply(STORY))
    sdk = way.sdk(timeouts=rillet.Timeouts(), max_retries=0)
    with sdk.messages.stream(**ASK, timeout=0.01) as answer:
        assert answer.get_final_text() == STORY


@transports
def test_a_timeout_is_the_sdks_timeout_error(server, way):
    server.add(Stall(before_headers=True), Reply(STORY))
    sdk = way.sdk(timeouts=rillet.Timeouts(total=0.1)).with_options(max_retries=0)
    with pytest.raises(anthropic.APITimeoutError, match=r"timed out$") as raised:
        sdk.messages.create(**ASK)
    assert "total timeout of 0.1 s" in str(raised.value.__cause__)


@transports
def test_no_connection_is_the_sdks_connection_error(way, closed_url):
    with pytest.raises(anthropic.APIConnectionError, match="Could not connect"):
        way.sdk(closed_url).with_options(max_retries=0).messages.create(**ASK)


@transports
def test_a_body_that_is_not_json_is_for_the_server_to_refuse(server, way):
    assert way.http().post("/v1/messages", content=b"{").status_code == 400
    assert len(server.requests) == 1


@transports
def test_a_long_thought_gives_a_response_that_can_be_closed(server, way, monkeypatch):
    monkeypatch.setattr(relay, "PING_SECONDS", 0)
    server.add(Stall(after="towns"), TURN)
    way.sdk().messages.create(**STREAMED).close()
    eventually(lambda: not server.open_connections)


@pytest.mark.parametrize("way", ["transport"], indirect=True)
def test_another_thread_can_close_a_response_that_is_being_read(server, way):
    server.add(Stall(after="hills"), Reply(STORY))
    answer, events = way.sdk().messages.create(**STREAMED), []
    reading = in_thread(lambda: events.extend(answer))
    eventually(lambda: events)
    answer.close()
    assert isinstance(reading.exception(20), anthropic.APIError)
    eventually(lambda: not server.open_connections)


@transports
def test_closing_the_client_is_no_clean_end_for_its_streams(server, way):
    server.add(Stall(after="hills"), Reply(STORY))
    sdk = way.sdk()
    answer = sdk.messages.create(**STREAMED)
    sdk.close()
    with pytest.raises(anthropic.APIError, match="closed before the answer was complete"):
        list(answer)


def test_one_transport_serves_one_client_after_another(server):
    transport = rillet.Transport()
    for _ in range(2):
        server.add(Reply(STORY))
        http = httpx2.Client(transport=transport)
        with anthropic.Anthropic(api_key=KEY, base_url=server.url, http_client=http) as sdk:
            assert sdk.messages.create(**ASK).content[0].text == STORY
            assert sdk.models.list().data


def test_the_async_sdk_recovers_and_can_be_cancelled(server):
    async def main():
        http = httpx2.AsyncClient(transport=rillet.AsyncTransport(retry=quick_retry()))
        async with anthropic.AsyncAnthropic(
            api_key=KEY, base_url=server.url, http_client=http
        ) as sdk:
            async with sdk.messages.stream(**ASK) as answer:
                assert await answer.get_final_text() == STORY
            waiting = asyncio.create_task(sdk.messages.create(**STREAMED))
            await asyncio.to_thread(eventually, lambda: len(server.requests) == 4)
            waiting.cancel()
            await asyncio.to_thread(eventually, lambda: not server.open_connections)

    server.add(Status(529), Cut(after="mills"), Reply(STORY), Stall(after="towns"), TURN)
    asyncio.run(main())


@pytest.mark.parametrize("name", ["api_key", "base_url", "hold", "colour"])
def test_a_wrong_option_is_named(name):
    with pytest.raises(rillet.UsageError, match=name):
        rillet.Transport(**{name: "something"})


class Counting(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """A transport of the user's, which notes each request that it carries."""

    def __init__(self):
        self.paths, self.closings = [], 0
        self._sync, self._async = httpx2.HTTPTransport(), httpx2.AsyncHTTPTransport()

    def handle_request(self, request):
        self.paths.append(request.url.path)
        return self._sync.handle_request(request)

    async def handle_async_request(self, request):
        self.paths.append(request.url.path)
        return await self._async.handle_async_request(request)

    def close(self):
        self.closings += 1
        self._sync.close()

    async def aclose(self):
        self.closings += 1
        await self._async.aclose()


@transports
def test_a_wrapped_transport_carries_every_route_and_is_closed(server, way):
    server.add(Cut(after="mills"), Reply(STORY))
    inner = Counting()
    with way.sdk(transport=inner) as sdk:
        with sdk.messages.stream(**ASK) as answer:
            assert answer.get_final_text() == STORY
        assert sdk.models.list().data
        assert not inner.closings
    assert (inner.paths, inner.closings) == (["/v1/messages", "/v1/messages", "/v1/models"], 1)


def test_a_wrapped_transport_needs_no_socket(closed_url):
    replies = [httpx2.Response(529), httpx2.Response(200, content=wire.sse(*wire.saying(STORY)))]
    transport = rillet.Transport(
        httpx2.MockTransport(lambda _: replies.pop(0)), retry=quick_retry()
    )
    http = httpx2.Client(transport=transport)
    sdk = anthropic.Anthropic(api_key=KEY, base_url=closed_url, http_client=http, max_retries=0)
    with sdk.messages.stream(**ASK) as answer:
        assert answer.get_final_text() == STORY


def test_a_transport_of_the_wrong_kind_is_named():
    with pytest.raises(rillet.UsageError, match=r"httpx2\.BaseTransport, not .*AsyncHTTPTransport"):
        rillet.Transport(httpx2.AsyncHTTPTransport())
    with pytest.raises(rillet.UsageError, match=r"httpx2\.AsyncBaseTransport, not .*HTTPTransport"):
        rillet.AsyncTransport(transport=httpx2.HTTPTransport())


def test_the_blocking_transport_loads_nothing_of_asyncio():
    code = "import sys, rillet; rillet.Transport(); print({'asyncio', 'aiohttp'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_refused_body_is_let_go_without_a_collection(server):
    server.add(Status(400))
    gc.disable()
    try:
        with rillet.Transport() as transport:
            request = httpx2.Request("POST", f"{server.url}/v1/messages", json=ASK)
            assert transport.handle_request(request).status_code == 400
            gone = weakref.ref(request)
            del request
            assert gone() is None
    finally:
        gc.enable()


@transports
def test_the_sdk_may_retry_a_timeout_where_no_server_tool_can_have_run(server, way):
    server.add(Stall(before_headers=True), *[Reply(STORY)] * 2)
    assert way.sdk().messages.create(**ASK, timeout=1).content[0].text == STORY


def test_the_sdks_timeout_bounds_a_wait_in_the_queue(server):
    server.add(Reply("Hi"))
    transport = rillet.Transport(limiter=rillet.Limiter(requests_per_minute=0.1))
    options = {"base_url": server.url, "api_key": "dummy", "timeout": 30, "max_retries": 0}
    with anthropic.Anthropic(http_client=httpx2.Client(transport=transport), **options) as sdk:
        sdk.messages.create(**ASK)
        with pytest.raises(anthropic.APITimeoutError):
            sdk.messages.create(**ASK)
    assert len(server.requests) == 1
